"""Two generated kernels that need no model, so that `doctor` can try Triton's whole tool chain."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ascend_compile import ops
from ascend_compile.codegen import formulas
from ascend_compile.codegen.builder import Builder, RowValue
from ascend_compile.codegen.call import ROWS, Generator
from ascend_compile.codegen.program import Operand, Store, coalesce, dtype_name
from ascend_compile.ops import Args, Results
from ascend_compile.ops.kernel import Kernel, Site, require

Declare = Callable[[str, str], int]
"""Takes the name of one of the op's arguments and a kind, and gives the operand."""


def samples(generator: Generator) -> list[Kernel]:
    def is_installed(args: Args, site: Site) -> None:
        require(generator.version, "it needs triton-ascend, and it is not installed")

    def sample(op: ops.Op, formula: Any, covers: Callable[[Args], bool]) -> Kernel:
        run = functools.partial(_run, generator, formula)
        return Kernel(op, run, "ascend", f"generated {op}", (), [is_installed], covers, confirmed=False)

    return [
        sample(ops.rope_lookup, _rope, lambda args: not args["sections"]),
        sample(ops.swiglu_quant, _swiglu_quant, lambda args: args["scheme"] == "dynamic"),
    ]


def _rope(builder: Builder, declare: Declare, args: Args) -> Sequence[RowValue]:
    position = builder.load(declare("positions", "rows"), [1])
    angles = formulas.angles([builder.lookup(declare("table", "table"), position)])
    q, k = (builder.load(declare(name, "rows"), args[name].shape[1:]) for name in "qk")
    return [
        formulas.rotate_heads(x, args["head_size"], angles, args["interleaved"]).to(x.dtype) for x in (q, k)
    ]


def _swiglu_quant(builder: Builder, declare: Declare, args: Args) -> Sequence[RowValue]:
    gate, up = builder.load(declare("x", "rows"), args["x"].shape[1:]).halves()
    return formulas.quantise_by_row(formulas.silu(gate) * up)


def _run(
    generator: Generator, formula: Callable[[Builder, Declare, Args], Sequence[RowValue]], **args: Any
) -> Results:
    builder, tensors = Builder(), dict[int, Tensor]()

    def declare(name: str, kind: str) -> int:
        tensor = args[name]
        dims = coalesce(zip(tensor.shape[1:], tensor.stride()[1:], strict=True))
        tensors[index := builder.operand(Operand(name, kind, dtype_name(tensor.dtype), dims))] = tensor
        return index

    stores = [
        Store(builder.result(value.dtype, value.width), value.index)
        for value in formula(builder, declare, args)
    ]
    program, used = builder.program(["sample"], stores)
    inputs = [tensors[index] for index in used if index in tensors]
    return list(ROWS(inputs, [], program.text, generator.buffer_bytes, generator.cores))
