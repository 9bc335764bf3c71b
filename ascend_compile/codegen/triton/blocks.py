"""Resolves a row program's views and concatenations, which leaves arithmetic on blocks of heads by columns.

A store asks for a window of its value. The request passes down through each view until it reaches memory, so
a slice of a computed value is computed from slices. Where no one window answers it, as across the seam of a
`cat`, the store's window is split and each part asks again. No block is ever indexed, so nothing is a gather.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ascend_compile.codegen.program import ELEMENTWISE, FLOATS, REDUCTIONS, RowProgram, RowStep
from ascend_compile.ops.kernel import require

HEADS, COLUMNS = 0, 1
_MOST_PARTS = 16


class Window(NamedTuple):
    """The elements `offset + head * steps[HEADS] + column * steps[COLUMNS]` of a flat row."""

    offset: int
    counts: tuple[int, int]
    steps: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        """Its counts, without those that only repeat."""
        return self.counts[HEADS] if self.steps[HEADS] else 1, self.counts[COLUMNS] if self.steps[
            COLUMNS
        ] else 1


def window(offset: int, counts: Sequence[int], steps: Sequence[int]) -> Window:
    return Window(offset, (counts[0], counts[1]), (steps[0] * (counts[0] > 1), steps[1] * (counts[1] > 1)))


_FIRST = window(0, (1, 1), (0, 0))


@dataclass(eq=False)
class Block:
    """One value of the kernel. A size of 1 in its shape broadcasts."""

    op: str
    dtype: str
    shape: tuple[int, int]
    args: tuple["Block", ...]
    detail: Any
    """A constant; the operand and window of a load; the window of an `arange`; or how a `total` reduces."""
    label: str = ""


class Write(NamedTuple):
    """Stores a block in a window of an operand's row."""

    operand: int
    window: Window
    value: Block
    slot: Block | None


class _Split(Exception):
    """The window must be cut after so many heads or columns, or else folded into heads of so many columns."""

    def __init__(self, axis: int, at: int, fold: bool = False) -> None:
        self.axis, self.at, self.fold = axis, at, fold

    def parts(self, whole: Window) -> list[Window]:
        offset, counts, steps = whole
        if self.fold:
            return [
                window(
                    offset, (counts[COLUMNS] // self.at, self.at), (steps[COLUMNS] * self.at, steps[COLUMNS])
                )
            ]
        first, rest = list(counts), list(counts)
        first[self.axis], rest[self.axis] = self.at, counts[self.axis] - self.at
        return [window(offset, first, steps), window(offset + self.at * steps[self.axis], rest, steps)]


def writes_of(program: RowProgram) -> list[Write]:
    """Raises Declined if the program moves its elements in a way that blocks cannot follow."""
    draft = _Resolver(program, {}, set())
    writes, seams = list(draft.writes()), defaultdict(set)
    for offset, (heads, _), (head_size, _) in (write.window for write in writes):
        if heads > 1 and offset % head_size:
            seams[heads, head_size].add(offset % head_size)
    return list(_Resolver(program, seams, draft.paired).writes()) if seams or draft.paired else writes


class _Resolver:
    """Makes each block of one program once."""

    def __init__(
        self,
        program: RowProgram,
        seams: Mapping[tuple[int, int], Collection[int]],
        paired: set[tuple[int, int]],
    ) -> None:
        """A reduction takes its heads in the parts that other steps load anyway. `seams` are where stores cut
        so many heads of such a size, and `paired` are the shapes that get split into even and odd columns.
        """
        self._program, self._seams, self.paired = program, seams, paired
        self._halves: dict[tuple[Block, str], Block] = {}
        self._blocks: dict[Hashable, Block] = {}
        self._answers: dict[tuple[int, Window], Block] = {}

    def writes(self) -> Iterator[Write]:
        for index, value, slot in self._program.stores:
            operand = self._program.operands[index]
            row = None if slot is None else self._index(slot)
            for part, block in self._parts(value, [window(0, (1, operand.width), (0, 1))], into=index):
                yield Write(index, self._in_memory(index, part), self._cast(block, operand.dtype), row)

    def _parts(
        self, step: int, pending: list[Window], into: int | None = None, keep_heads: bool = False
    ) -> list[tuple[Window, Block]]:
        done: list[tuple[Window, Block]] = []
        while pending:
            require(len(pending) + len(done) <= _MOST_PARTS, "its views cut a row into too many parts")
            part = pending.pop(0)
            try:
                block = self._resolve(step, part)
                if into is not None:
                    self._in_memory(into, part)
                done.append((part, block))
            except _Split as split:
                if keep_heads and split.axis == HEADS:
                    raise
                pending[:0] = split.parts(part)
        return done

    def _resolve(self, index: int, wanted: Window) -> Block:
        if (index, wanted) not in self._answers:
            block = self._answers[index, wanted] = self._compute(self._program.steps[index], wanted)
            block.label = block.label or self._program.labels[index]
        return self._answers[index, wanted]

    def _compute(self, step: RowStep, wanted: Window) -> Block:
        match step.op:
            case "constant":
                return self._block("constant", step.dtype, (1, 1), detail=step.numbers[0])
            case "arange":
                require(wanted.shape != (1, 1), "a range has one element")
                return self._block(
                    "arange", step.dtype, wanted.shape, detail=wanted._replace(counts=wanted.shape)
                )
            case "load" | "lookup":
                place = self._in_memory(step.numbers[0], wanted)
                place = place._replace(counts=place.shape)
                row = [self._index(arg) for arg in step.args]
                return self._block("load", step.dtype, place.shape, row, (step.numbers[0], place))
            case "view":
                offset, *dims = step.numbers
                return self._resolve(step.args[0], _follow(wanted, dims[::2], dims[1::2], offset))
            case "cat":
                return self._of_one_argument(step, wanted)
            case "even" | "odd":
                return self._half(step, wanted)
            case "interleave":
                return self._interleaved(step, wanted)
            case "cast":
                return self._cast(self._resolve(step.args[0], wanted), step.dtype)
            case _ if step.op in REDUCTIONS:
                return self._reduced(step, wanted)
        return self._map(step.op, step.dtype, [self._resolve(arg, wanted) for arg in step.args])

    def _index(self, step: int) -> Block:
        """In 64 bits, since a cache may have more than 2**31 elements."""
        return self._cast(self._resolve(step, _FIRST), "int64")

    def _in_memory(self, operand: int, wanted: Window) -> Window:
        dims = self._program.operands[operand].dims
        place = _follow(wanted, [size for size, _ in dims], [stride for _, stride in dims])
        require(place.steps[COLUMNS] <= 1, "it would move columns that are not next to each other")
        return place

    def _of_one_argument(self, cat: RowStep, wanted: Window) -> Block:
        (runs,) = cat.numbers
        sizes = runs, cat.width // runs
        within = _follow(wanted, sizes, (0, 1))
        start = 0
        for arg in cat.args:
            length = self._program.steps[arg].width // runs
            if within.offset < start + length:
                break
            start += length
        _follow(within._replace(offset=within.offset - start), (length,), (1,), may_fold=False)
        return self._resolve(arg, _follow(wanted, sizes, (length, 1), -start))

    def _half(self, step: RowStep, wanted: Window) -> Block:
        offset, (heads, columns), (head_step, column_step) = wanted
        if not column_step:
            single = window(2 * offset + (step.op == "odd"), wanted.counts, (2 * head_step, 0))
            return self._resolve(step.args[0], single)
        require(column_step == 1, "it would move columns that are not next to each other")
        try:
            pairs = self._resolve(step.args[0], window(2 * offset, (heads, 2 * columns), (2 * head_step, 1)))
        except _Split as split:
            require(split.axis == HEADS or split.at % 2 == 0, "a view parts a pair of columns")
            raise _Split(
                split.axis, split.at // 2 if split.axis == COLUMNS else split.at, split.fold
            ) from None
        return self._halved(pairs, step.op)

    def _halved(self, block: Block, op: str) -> Block:
        """The even or odd columns, from a split of each load.

        If arithmetic precedes a split, the A2's compiler pads every pair, and the 950's crashes.
        """
        heads, columns = block.shape
        if columns == 1:
            return block
        if (block, op) not in self._halves:
            if block.op == "interleave":
                half = block.args[op == "odd"]
            elif block.op in ELEMENTWISE:
                args = [self._halved(arg, op) for arg in block.args]
                half = self._block(block.op, block.dtype, (heads, columns // 2), args)
            else:
                half = self._block(op, block.dtype, (heads, columns // 2), [block])
                self.paired.add(block.shape)
            self._halves[block, op] = half
        return self._halves[block, op]

    def _interleaved(self, step: RowStep, wanted: Window) -> Block:
        offset, (heads, columns), (head_step, column_step) = wanted
        is_of_pairs = column_step == 1 and offset % 2 == columns % 2 == head_step % 2 == 0
        require(is_of_pairs and columns > 2, "a view parts a pair of columns")
        half = window(offset // 2, (heads, columns // 2), (head_step // 2, 1))
        try:
            even, odd = (self._wide(self._resolve(arg, half)) for arg in step.args)
        except _Split as split:
            raise _Split(
                split.axis, split.at * 2 if split.axis == COLUMNS else split.at, split.fold
            ) from None
        require(even.shape == odd.shape and even.shape[COLUMNS] > 1, "it would interleave a broadcast")
        return self._block("interleave", even.dtype, (even.shape[HEADS], columns), [even, odd])

    def _reduced(self, step: RowStep, wanted: Window) -> Block:
        if wanted.steps[COLUMNS]:  # each result needs a head of its own
            raise _Split(COLUMNS, 1, fold=wanted.counts[HEADS] == 1)
        (source,) = step.args
        length, heads = self._program.steps[source].width // step.width, wanted.shape[HEADS]
        edges = itertools.pairwise([0, *sorted(self._seams.get((heads, length), ())), length])
        steps = wanted.steps[HEADS] * length, 1
        whole = [
            window(wanted.offset * length + start, (heads, stop - start), steps) for start, stop in edges
        ]
        result = None
        for part, block in self._reduced_parts(source, whole, heads):
            axes = (COLUMNS,) if heads > 1 else (HEADS, COLUMNS)
            repeats = math.prod(part[axis] // block.shape[axis] for axis in axes)
            if heads > 1 and block.shape[HEADS] > 1:
                if block.shape[COLUMNS] > 1:
                    block = self._block(step.op, "float32", (heads, 1), [block])
            elif block.shape != (1, 1):
                block = self._block("total", "float32", (1, 1), [block], step.op)
            if step.op == "sum" and repeats > 1:
                times = self._block("constant", "float32", (1, 1), detail=float(repeats))
                block = self._map("mul", "float32", [block, times])
            combine = "add" if step.op == "sum" else "maximum"
            result = self._map(combine, "float32", [result, block]) if result else block
        assert result
        return result

    def _reduced_parts(
        self, step: int, whole: list[Window], heads: int
    ) -> Iterator[tuple[Sequence[int], Block]]:
        for part, block in self._parts(step, whole, keep_heads=heads > 1):
            if block.shape in self.paired:
                counts = part.counts[HEADS], part.counts[COLUMNS] // 2
                yield from ((counts, self._halved(self._wide(block), op)) for op in ("even", "odd"))
            else:
                yield part.counts, self._wide(block)

    def _map(self, op: str, dtype: str, args: Sequence[Block]) -> Block:
        heads, columns = (max(arg.shape[axis] for arg in args) for axis in (HEADS, COLUMNS))
        return self._block(op, dtype, (heads, columns), [self._wide(arg) for arg in args])

    def _wide(self, block: Block) -> Block:
        return self._cast(block, "float32") if block.dtype in FLOATS else block

    def _cast(self, block: Block, dtype: str) -> Block:
        if block.dtype == dtype:
            return block
        source = block if dtype == "float32" else self._wide(block)
        return self._block("cast", dtype, block.shape, [source])

    def _block(
        self, op: str, dtype: str, shape: tuple[int, int], args: Sequence[Block] = (), detail: object = None
    ) -> Block:
        key = op, dtype, shape, tuple(args), detail
        return self._blocks.setdefault(key, Block(*key))


def _follow(
    wanted: Window, sizes: Sequence[int], strides: Sequence[int], offset: int = 0, may_fold: bool = True
) -> Window:
    """Where a window of a value of these sizes lies in a source that holds it with these strides."""
    start = _coordinates(wanted.offset, sizes)
    reach, steps = start, [0, 0]
    for axis in COLUMNS, HEADS:
        if not wanted.steps[axis]:
            continue
        count, move = wanted.counts[axis], _coordinates(wanted.steps[axis], sizes)
        moving = [(size, at, by) for size, at, by in zip(sizes, reach, move, strict=True) if by]
        fits = min((size - 1 - at) // by + 1 for size, at, by in moving)
        if fits < count:
            is_whole_run = all(at < by and size == fits * by for size, at, by in moving)
            if not (may_fold and axis == COLUMNS and wanted.counts[HEADS] == 1 and is_whole_run):
                raise _Split(axis, fits)
            raise _Split(axis, count - count % fits) if count % fits else _Split(axis, fits, fold=True)
        reach = [at + by * (count - 1) for at, by in zip(reach, move, strict=True)]
        steps[axis] = _dot(move, strides)
    return window(offset + _dot(start, strides), wanted.counts, steps)


def _coordinates(index: int, sizes: Sequence[int]) -> list[int]:
    found: list[int] = []
    for size in sizes[:0:-1]:
        index, at = divmod(index, size)
        found.insert(0, at)
    return [index, *found] if sizes else []


def _dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))
