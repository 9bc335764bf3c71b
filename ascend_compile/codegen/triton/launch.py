"""Runs `ascend_compile::rows` on an NPU."""

import functools
import linecache
from typing import Any

import torch
from torch import Tensor

from ascend_compile.codegen.call import LIBRARY, new_results, token_counts
from ascend_compile.codegen.program import READ, Operand, as_rows, parse
from ascend_compile.codegen.triton.tiling import module_of, source_of


@torch.library.impl(LIBRARY, "rows", "PrivateUse1")
def _launch(
    inputs: list[Tensor], caches: list[Tensor], text: str, buffer_bytes: int, cores: int
) -> list[Tensor]:
    program = parse(text)
    tokens = min(token_counts(program, inputs))
    results = new_results(program, inputs[0], tokens)
    given = {**dict.fromkeys(READ, iter(inputs)), "cache": iter(caches), "result": iter(results)}
    if tokens:
        arguments = [x for each in program.operands for x in _arguments(each, next(given[each.kind]))]
        kernel, options = _kernel(text, buffer_bytes)
        kernel[(min(tokens, cores),)](*arguments, tokens, **options)
    return results


def _arguments(operand: Operand, tensor: Tensor) -> tuple[object, ...]:
    if operand.kind == "result":
        return (tensor,)
    first = 2 if operand.kind == "cache" else 0
    layout = as_rows(tensor.shape[first:], tensor.stride()[first:], operand.width)
    if not layout or layout[1] != operand.dims:
        if operand.kind == "cache":
            raise RuntimeError(f"a generated kernel was written for another layout of {operand.name}")
        return _arguments(operand, _rearranged(operand, tensor))
    if operand.kind == "cache":
        return tensor, *tensor.stride()[:2]
    if operand.kind == "table":
        return tensor, len(tensor), layout[0]
    return (tensor,) if operand.kind == "shared" else (tensor, layout[0])


def _rearranged(operand: Operand, tensor: Tensor) -> Tensor:
    """A copy with the strides that tracing predicted, which an NPU's own kernels do not always give."""
    rows = tensor.reshape(-1, *(size for size, _ in operand.dims))
    reach = 1 + sum((size - 1) * stride for size, stride in operand.dims)
    copy = tensor.new_empty_strided(rows.shape, (reach, *(stride for _, stride in operand.dims)))
    distinct = tuple(slice(None if stride else 1) for stride in copy.stride())
    copy[distinct] = rows[distinct]
    return copy


@functools.cache
def _kernel(text: str, buffer_bytes: int) -> tuple[Any, dict[str, object]]:
    """Triton's function, and the options to launch it with."""
    program = parse(text)
    source = source_of(program, buffer_bytes)
    code, path = module_of([source]), f"<generated {program.name} for {buffer_bytes} bytes>"
    linecache.cache[path] = len(code), None, code.splitlines(keepends=True), path  # Triton reads it
    module: dict[str, object] = {"__name__": __name__}
    exec(compile(code, path, "exec"), module)
    return module[program.name], {"multibuffer": False} if source.tiling.keeps_row else {}
