"""A row program, and its text.

Every value is one token's share of a tensor, flattened. So nothing here depends on the number of tokens.
The text may come from the cache, and becomes source code, so reading it accepts only numbers and plain words.
"""

import functools
import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

Dims = tuple[tuple[int, int], ...]
"""The size and the stride of each dimension, outermost first."""

FLOATS = ("float32", "float16", "bfloat16")
DTYPES = (*FLOATS, "int8", "int32", "int64", "bool")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
ELEMENTWISE = (
    *("add", "sub", "mul", "div", "maximum", "minimum", "where", "cast", *COMPARISONS),
    *("neg", "abs", "exp", "log", "sqrt", "rsqrt", "sigmoid", "erf", "floor"),
)
REDUCTIONS = ("sum", "max")
_OTHERS = ("load", "lookup", "constant", "arange", "view", "cat", "even", "odd", "interleave")
READ = ("rows", "shared", "table")


class Operand(NamedTuple):
    """A tensor that the kernel is given."""

    name: str
    kind: str
    """`rows` has a row for each token, `shared` one for all, and `table` rows that an index picks.

    The kernel writes the rest: a new `result`, and a paged `cache`.
    """
    dtype: str
    dims: Dims
    """Of one row. The distance between rows is a run-time argument."""
    page_rows: int = 0

    @property
    def width(self) -> int:
        return math.prod(size for size, _ in self.dims)


class RowStep(NamedTuple):
    """One value, from earlier ones. Floats are computed in fp32, and only a `cast` rounds them."""

    op: str
    dtype: str
    width: int
    args: tuple[int, ...] = ()
    numbers: tuple[Any, ...] = ()
    """The operand of a `load` or `lookup`; a `constant`; the runs that a `cat` takes from each argument; or a
    `view`'s offset, and then each size and stride."""


class Store(NamedTuple):
    """Writes a step to an operand. A cache's row is the step `slot`, and a negative one writes nothing."""

    operand: int
    value: int
    slot: int | None = None


@dataclass(frozen=True)
class RowProgram:
    """All that a kernel computes for one token."""

    topics: tuple[str, ...]
    """What it does, in words, for its name."""
    operands: tuple[Operand, ...]
    steps: tuple[RowStep, ...]
    labels: tuple[str, ...]
    """For each step, a name for the source to use, or nothing."""
    stores: tuple[Store, ...]
    takes_tiles: bool = False
    """Whether a large batch gets a second kernel, which takes several tokens at once."""
    expert_ranks: int = 0
    """If not 0, the last operand is a list of groups, and the kernel stops at its total.

    That is about one row in this many.
    """

    @functools.cached_property
    def text(self) -> str:
        parts = self.topics, self.operands, self.steps, self.labels, self.stores
        form = [self.takes_tiles, self.expert_ranks] if self.takes_tiles or self.expert_ranks else []
        return json.dumps([*parts, *form], separators=(",", ":"))

    @functools.cached_property
    def name(self) -> str:
        if self.takes_tiles:
            return f"{replace(self, takes_tiles=False).name}_tiles"
        return "_".join([*self.topics[:4], hashlib.sha256(self.text.encode()).hexdigest()[:8]])

    @property
    def dtypes(self) -> set[str]:
        return {each.dtype for each in self.operands} | {each.dtype for each in self.steps}

    def of_kind(self, *kinds: str) -> list[Operand]:
        return [operand for operand in self.operands if operand.kind in kinds]


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> RowProgram:
    topics, operands, steps, labels, stores, *form = _tuples(json.loads(text))
    program = RowProgram(
        topics,
        tuple(Operand(*each) for each in operands),
        tuple(RowStep(*each) for each in steps),
        labels,
        tuple(Store(*each) for each in stores),
        *form,
    )
    if not _is_plain(program):
        raise ValueError("the row program is malformed")
    return program


def _tuples(value: object) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _is_plain(program: RowProgram) -> bool:
    words = [*program.topics, *filter(None, program.labels), *(each.name for each in program.operands)]
    whole = [n for each in program.operands for dim in (*each.dims, [each.page_rows]) for n in dim]
    whole.append(program.expert_ranks)
    for step in program.steps:
        whole += [step.width, *(n for n in step.numbers if step.op != "constant" or type(n) is not float)]
    return (
        all(re.fullmatch(r"[a-z][a-z0-9_]*", word) for word in words)
        and all(type(number) is int for number in whole)
        and all(each.kind in (*READ, "result", "cache") for each in program.operands)
        and program.dtypes <= set(DTYPES)
        and all(step.op in (*ELEMENTWISE, *REDUCTIONS, *_OTHERS) for step in program.steps)
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def coalesce(dims: Iterable[tuple[int, int]]) -> Dims:
    """The fewest dimensions that reach the same elements in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in dims:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size != 1:
            merged.append((size, stride))
    return tuple(dim for dim in merged if dim[0] != 1)


@functools.lru_cache(maxsize=4096)
def as_rows(shape: Sequence[int], strides: Sequence[int], width: int) -> tuple[int, Dims] | None:
    """A tensor as rows of `width` elements: the distance between them, and one's layout. None if uneven."""
    outer, inner = list(coalesce(zip(shape, strides, strict=True))), list[tuple[int, int]]()
    while width > 1:
        size, stride = outer.pop()
        taken = min(size, width)
        if size % taken or width % taken:
            return None
        inner.insert(0, (taken, stride))
        outer += [(size // taken, stride * taken)] if size > taken else []
        width //= taken
    return None if len(outer) > 1 else (outer[0][1] if outer else 0, tuple(inner))
