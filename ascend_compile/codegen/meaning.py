"""What an op does to a row, as a function from its arguments to values of a row program."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from ascend_compile.codegen.builder import RowValue
from ascend_compile.codegen.reader import Reader
from ascend_compile.fx.nodes import call_with_arguments_of, describe, op_name, val
from ascend_compile.ops import Op
from ascend_compile.ops.kernel import Declined
from ascend_compile.vendor import table

Values = Sequence[RowValue | None]
Computed = RowValue | Values | None
"""A value for each of a node's results, or None for one that a row program cannot give."""


@dataclass(frozen=True)
class Meaning:
    """How to compute the nodes of some torch ops."""

    ops: Collection[str]
    compute: Callable[[Reader, Node], Computed]
    topic: str | None
    """For the kernel's name. An op that only moves or casts its values has none."""


def means(*ops: str, topic: str | None = None) -> Callable[[Callable[..., Computed]], Meaning]:
    """The function takes a reader, the node, and then the call's arguments."""
    return lambda formula: Meaning(
        ops, lambda reader, node: call_with_arguments_of(node, formula, reader), topic
    )


def computes(op: Op, topic: str) -> Callable[[Callable[..., Values]], Meaning]:
    """The function takes a reader and the arguments of our op. It serves each vendor op that is one."""

    def compute(formula: Callable[..., Values], reader: Reader, node: Node) -> Computed:
        known, fakes = table.OPS[op_name(node)], val(node)
        if not (args := known.arguments(node)):
            raise Declined(f"{describe(node)} is not row-wise")
        values = formula(reader, **args)
        if isinstance(fakes, Tensor):
            return values[0]
        placed: list[RowValue | None] = [None] * len(fakes)
        for value, at in zip(values, known.results, strict=True):
            if value and at is not None:  # a vendor's scales for each row may have no last dimension
                placed[at] = value.reshape(value.shape[:-1]) if len(value.shape) > fakes[at].ndim else value
        return placed

    names = [name for name, known in table.OPS.items() if known.op is op]
    return lambda formula: Meaning(names, lambda reader, node: compute(formula, reader, node), topic)
