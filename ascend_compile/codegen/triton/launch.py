"""Runs `ascend_compile::rows` on an NPU."""

import functools
import linecache
from typing import Any

import torch
from torch import Tensor

from ascend_compile.codegen.call import LIBRARY, new_results, token_counts
from ascend_compile.codegen.program import READ, Operand, as_rows, parse
from ascend_compile.codegen.triton.source import Source
from ascend_compile.codegen.triton.tiling import module_of, sources_of


@torch.library.impl(LIBRARY, "rows", "PrivateUse1")
def _launch(
    inputs: list[Tensor], caches: list[Tensor], text: str, buffer_bytes: int, cores: int
) -> list[Tensor]:
    results = new_results(parse(text), inputs[0], min(token_counts(parse(text), inputs)))
    start(inputs, caches, results, text, buffer_bytes, cores)
    return results


def start(
    inputs: list[Tensor],
    caches: list[Tensor],
    results: list[Tensor],
    text: str,
    buffer_bytes: int,
    cores: int,
) -> bytes:
    """Launches the kernel, and gives the machine code that Triton chose."""
    program = parse(text)
    if not (tokens := min(token_counts(program, inputs))):
        return b""
    given = {**dict.fromkeys(READ, iter(inputs)), "cache": iter(caches), "result": iter(results)}
    arguments = [x for each in program.operands for x in _arguments(each, next(given[each.kind]))]
    sources = _sources(text, buffer_bytes)
    has_a_tile_for_each_core = tokens >= sources[-1].tiling.tokens * cores
    kernel, options = _kernel(sources[-1] if has_a_tile_for_each_core else sources[0])
    return kernel[(min(tokens, cores),)](*arguments, tokens, **options).kernel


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
def _sources(text: str, buffer_bytes: int) -> list[Source]:
    return sources_of(parse(text), buffer_bytes)


@functools.cache
def _kernel(source: Source) -> tuple[Any, dict[str, object]]:
    """Triton's function, and the options to launch it with."""
    code, path = module_of([source]), f"<generated {source.name} with {source.tiling}>"
    linecache.cache[path] = len(code), None, code.splitlines(keepends=True), path  # Triton reads it
    module: dict[str, object] = {"__name__": __name__}
    exec(compile(code, path, "exec"), module)
    return module[source.name], {"multibuffer": False} if source.tiling.keeps_row else {}
