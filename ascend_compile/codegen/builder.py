"""Writes a row program in the manner of torch code. A value has its tensor's shape for one token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ascend_compile.codegen.program import COMPARISONS, FLOATS, Operand, RowProgram, RowStep, Store, coalesce
from ascend_compile.ops.kernel import require

Shape = tuple[int, ...]
_LONGEST_CHAIN = 80
"""Every walk over a program is recursive."""


class Builder:
    """Collects steps, each once. Those that no store needs are left out of the program."""

    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.steps: list[RowStep] = []
        self.labels: dict[int, str] = {}
        self._known: dict[RowStep, int] = {}
        self._depths: list[int] = []

    def operand(self, operand: Operand) -> int:
        self.operands.append(operand)
        return len(self.operands) - 1

    def result(self, dtype: str, width: int) -> int:
        return self.operand(Operand("out", "result", dtype, coalesce([(width, 1)])))

    def step(
        self, op: str, dtype: str, shape: Sequence[int], args: Sequence["RowValue"] = (), numbers: Any = ()
    ) -> "RowValue":
        step = RowStep(op, dtype, math.prod(shape), tuple(arg.index for arg in args), tuple(numbers))
        if (index := self._known.setdefault(step, len(self.steps))) == len(self.steps):
            self.steps.append(step)
            self._depths.append(1 + max((self._depths[arg] for arg in step.args), default=0))
        require(self._depths[index] <= _LONGEST_CHAIN, "the chain of ops is too long for one kernel")
        return RowValue(self, index, tuple(shape))

    def load(self, operand: int, shape: Sequence[int]) -> "RowValue":
        return self.step("load", self.operands[operand].dtype, shape, numbers=[operand])

    def lookup(self, table: int, index: "RowValue") -> "RowValue":
        require(index.width == 1 and index.dtype in ("int32", "int64"), "a token has several indices")
        found = self.operands[table]
        return self.step("lookup", found.dtype, [found.width], [index], [table])

    def arange(self, count: int) -> "RowValue":
        return self.step("arange", "int32", [count])

    def map(self, op: str, *args: "RowValue | float") -> "RowValue":
        """An elementwise op. Its arguments broadcast, and are all floats or all of one integer type."""
        values = [arg for arg in args if isinstance(arg, RowValue)]
        rank = max(len(value.shape) for value in values)
        shape = tuple(map(max, zip(*(_padded(value.shape, rank) for value in values), strict=True)))
        operands = args[1:] if op == "where" else args
        kinds = {_computed_in(arg.dtype) for arg in operands if isinstance(arg, RowValue)} or {"float32"}
        dtype = kinds.pop()
        require(not kinds and dtype not in ("int8", "bool"), f"{op} mixes dtypes, or is of a narrow integer")
        number = float if dtype == "float32" else int
        spread = [
            arg.expand(shape)
            if isinstance(arg, RowValue)
            else self.step("constant", dtype, shape, numbers=[number(arg)])
            for arg in args
        ]
        return self.step(op, "bool" if op in COMPARISONS else dtype, shape, spread)

    def cat(self, values: Sequence["RowValue"], dim: int = -1) -> "RowValue":
        first = values[0]
        dim %= len(first.shape)
        if len(values) == 1:
            return first
        dtypes = {value.dtype for value in values}
        require(len(dtypes) == 1 or dtypes <= set(FLOATS), "cat mixes dtypes")
        dtype = first.dtype if len(dtypes) == 1 else "float32"
        shape = (*first.shape[:dim], sum(value.shape[dim] for value in values), *first.shape[dim + 1 :])
        runs = math.prod(shape[:dim])
        if runs > 1 and [value.width for value in values] == [runs, runs]:
            return self.step("interleave", dtype, shape, values)
        return self.step("cat", dtype, shape, values, [runs])

    def replay(self, program: RowProgram, given: dict[int, "RowValue | int"]) -> list["RowValue"]:
        """Another program's steps. `given` has a value for each operand that it loads, or else our table."""
        values: list[RowValue] = []
        for step, label in zip(program.steps, program.labels, strict=True):
            args = [values[i] for i in step.args]
            source = given[step.numbers[0]] if step.op in ("load", "lookup") else None
            if isinstance(source, RowValue):
                value = source.reshape([step.width])
            else:
                numbers = step.numbers if source is None else [source]
                value = self.step(step.op, step.dtype, [step.width], args, numbers)
            values.append(value.named(label) if label else value)
        return values

    def program(self, topics: Sequence[str], stores: Sequence[Store]) -> tuple[RowProgram, list[int]]:
        """The program of these stores, and which of our operands it has. Their order alone sets its own."""
        renumbered: dict[int, int] = {}
        used: dict[int, int] = {}
        steps: list[RowStep] = []

        def visit(index: int) -> int:
            if index not in renumbered:
                step = self.steps[index]
                step = step._replace(args=tuple(map(visit, step.args)))
                if step.op in ("load", "lookup"):
                    step = step._replace(numbers=(used.setdefault(step.numbers[0], len(used)),))
                renumbered[index] = len(steps)
                steps.append(step)
            return renumbered[index]

        places = [(visit(value), None if slot is None else visit(slot)) for _, value, slot in stores]
        made = [
            Store(used.setdefault(store.operand, len(used)), *place)
            for store, place in zip(stores, places, strict=True)
        ]
        operands = tuple(self.operands[i] for i in used)
        labels = tuple(self.labels.get(index, "") for index in renumbered)
        return RowProgram(tuple(topics), operands, tuple(steps), labels, tuple(made)), list(used)


@dataclass(frozen=True)
class RowValue:
    """A step, seen in some shape."""

    builder: Builder
    index: int
    shape: Shape

    @property
    def dtype(self) -> str:
        return self.builder.steps[self.index].dtype

    @property
    def width(self) -> int:
        return self.builder.steps[self.index].width

    def named(self, label: str) -> "RowValue":
        self.builder.labels.setdefault(self.index, label)
        return self

    def map(self, op: str, *others: "RowValue | float") -> "RowValue":
        return self.builder.map(op, self, *others)

    def __add__(self, other: "RowValue | float") -> "RowValue":
        return self.map("add", other)

    def __sub__(self, other: "RowValue | float") -> "RowValue":
        return self.map("sub", other)

    def __mul__(self, other: "RowValue | float") -> "RowValue":
        return self.map("mul", other)

    def __truediv__(self, other: "RowValue | float") -> "RowValue":
        return self.map("div", other)

    def to(self, dtype: str) -> "RowValue":
        if dtype in (self.dtype, _computed_in(self.dtype)):
            return self
        return self.builder.step("cast", dtype, self.shape, [self])

    def reduce(self, op: str) -> "RowValue":
        """Over the last dimension, which stays."""
        require(self.dtype in FLOATS, f"{op} is of integers")
        return self.builder.step(op, "float32", (*self.shape[:-1], 1), [self])

    def mean(self) -> "RowValue":
        return self.reduce("sum") / self.shape[-1]

    def reshape(self, shape: Sequence[int]) -> "RowValue":
        known = math.prod(size for size in shape if size != -1)
        sizes = tuple(self.width // known if size == -1 else size for size in shape)
        require(math.prod(sizes) == self.width, "a reshape mixes the rows of different tokens")
        return RowValue(self.builder, self.index, sizes)

    def expand(self, shape: Sequence[int]) -> "RowValue":
        own = self.reshape(_padded(self.shape, len(shape)))
        pairs = list(zip(own.shape, shape, strict=True))
        require(all(size in (1, wanted) for size, wanted in pairs), "a broadcast runs across tokens")
        return own._view(shape, [step * (a == b) for step, (a, b) in zip(own._strides(), pairs, strict=True)])

    def permute(self, order: Sequence[int]) -> "RowValue":
        strides = self._strides()
        return self._view([self.shape[dim] for dim in order], [strides[dim] for dim in order])

    def slice(self, dim: int, start: int | None, stop: int | None, step: int = 1) -> "RowValue":
        picked, shape, strides = range(self.shape[dim])[start:stop:step], list(self.shape), self._strides()
        require(picked, "a slice is empty")
        shape[dim] = len(picked)
        is_half = strides[dim] == 1 and 2 * len(picked) == self.shape[dim] and self.width > 2
        if is_half and (step == 2 or len(picked) == 1):
            return self.builder.step(("even", "odd")[picked.start], self.dtype, shape, [self])
        offset = picked.start * strides[dim]
        strides[dim] *= step
        return self._view(shape, strides, offset)

    def split(self, *sizes: int) -> list["RowValue"]:
        """Along the last dimension."""
        return [self.slice(-1, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]

    def halves(self) -> list["RowValue"]:
        require(self.shape[-1] % 2 == 0, "a row of odd width has no halves")
        return self.split(self.shape[-1] // 2, self.shape[-1] // 2)

    def _strides(self) -> list[int]:
        return [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]

    def _view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "RowValue":
        dims = coalesce(zip(shape, strides, strict=True))
        if dims == coalesce([(self.width, 1)]):
            return self.reshape(shape)
        return self.builder.step("view", self.dtype, shape, [self], [offset, *(n for d in dims for n in d)])


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _computed_in(dtype: str) -> str:
    return "float32" if dtype in FLOATS else dtype


def without_a_term(program: RowProgram, operand: int) -> tuple[RowProgram, list[int], int, float] | None:
    """For a program that only reads an operand to add `scale * term` to it: one that is given that sum.

    It comes with the operands that it keeps, the term's operand, and the scale.
    """
    steps, stored = program.steps, {store.value for store in program.stores}

    def only_user(index: int) -> int | None:
        users = [i for i, step in enumerate(steps) for arg in step.args if arg == index]
        return users[0] if len(users) == 1 and index not in stored else None

    def loaded(index: int) -> int | None:
        is_rows = steps[index].op == "load" and program.operands[steps[index].numbers[0]].kind == "rows"
        return steps[index].numbers[0] if is_rows and only_user(index) is not None else None

    load = next((i for i in range(len(steps)) if loaded(i) == operand), None)
    if load is None or (total := only_user(load)) is None or steps[total].op != "add":
        return None
    (other,), scale = {*steps[total].args} - {load}, 1.0
    if steps[other].op == "mul" and steps[steps[other].args[1]].op == "constant":
        other, scale = steps[other].args[0], steps[steps[other].args[1]].numbers[0]
    rounded = total if (user := only_user(total)) is None or steps[user].op != "cast" else user
    if (term := loaded(other)) is None or rounded in stored:  # a sum that is stored is a residual
        return None
    builder = Builder()
    builder.operands, builder.labels = [*program.operands], dict(enumerate(program.labels))
    builder.steps = [x._replace(args=tuple(load if i == total else i for i in x.args)) for x in steps]
    topics = [topic for topic in program.topics if topic != "scale_add"] or ["copy"]
    rest, kept = builder.program(topics, program.stores)
    return None if term in kept else (replace(rest, takes_tiles=program.takes_tiles), kept, term, scale)
