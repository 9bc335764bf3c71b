"""Writes a row program as Triton source: one program on each core, which strides over the tokens.

Every tile is exact, so there are no masks, and a row's arithmetic is the same in any batch.
"""

import itertools
import keyword
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_compile.codegen.program import Operand, RowProgram
from ascend_compile.codegen.triton.blocks import COLUMNS, HEADS, Block, Window, Write
from ascend_compile.codegen.triton.buffer import BufferUse, peak_bytes

_COMPARES, _ADDS, _MULTIPLIES, _NEGATES, _ATOM = range(5)
_OPERATORS = {
    "add": ("+", _ADDS),
    "sub": ("-", _ADDS),
    "mul": ("*", _MULTIPLIES),
    "div": ("/", _MULTIPLIES),
    "lt": ("<", _COMPARES),
    "le": ("<=", _COMPARES),
    "gt": (">", _COMPARES),
    "ge": (">=", _COMPARES),
    "eq": ("==", _COMPARES),
    "ne": ("!=", _COMPARES),
}
_TYPES = {
    "float32": ("fp32", 4),
    "float16": ("fp16", 2),
    "bfloat16": ("bf16", 2),
    "int64": ("i64", 8),
    "int32": ("i32", 4),
    "int8": ("i8", 1),
    "bool": ("i1", 1),
}
"""Triton's name for each dtype, and its size."""
_ROLES = {
    "rows": "its row",
    "shared": "the same for all",
    "table": "the row that its index picks",
    "result": "its result",
    "cache": "its slot, unless that is negative",
}
_STRIDES = {"shared": (), "result": (), "table": ("rows", "stride"), "cache": ("page_stride", "stride")}
"""The run-time arguments that follow a pointer, where that is not one stride."""
_RESERVED = (
    "tl",
    "triton",
    "range",
    "float",
    "token",
    "head",
    "start",
    "tile",
    "first",
    "lane",
    "one",
    "routed",
    *keyword.kwlist,
)
_NAMES = {"add": "total", "mul": "product", "div": "quotient", "sub": "difference", "where": "chosen"}
_LONGEST_TERM = 56
_WIDEST_KEPT = 512
"""A weight up to this wide is loaded once, ahead of the tokens. A wider one would crowd the buffer."""
_ALIGNMENT = 32
_PADDING_OF_PAIRS = 4
"""On the A2 and A3, interleaving gives each pair of floats 32 bytes."""


class Tiling(NamedTuple):
    """How a kernel takes a row that may be too wide for one block."""

    elements: int
    """The most in a block, unless one head has more."""
    keeps_row: bool = False
    """Whether the tiles are written out and stay in the buffer, in the room that double buffering would take.

    Otherwise a loop sweeps them, once for each reduction over the row and once for the stores.
    """
    tokens: int = 1
    """Above 1, whole rows of so many tokens are one block, and the batch must have at least that many."""


@dataclass(frozen=True)
class Source:
    """A kernel's function."""

    name: str
    text: str
    tiling: Tiling
    buffer_bytes: int
    """An estimate of the unified buffer that it needs."""
    tiles_reduced: int
    """The most tiles that a reduction runs over."""
    sweeps: bool
    """Whether some row is too wide for one block."""


def write_source(program: RowProgram, writes: Sequence[Write], tiling: Tiling) -> Source:
    return _SourceWriter(program, writes, tiling).source()


@dataclass(eq=False)
class _Scope:
    """The body of the kernel, of the loop over tokens, or of a sweep over one axis of a row."""

    axis: int | None = None
    extent: int = 1
    """The whole count along that axis."""
    tile: int = 1
    position: str | int = 0
    """The loop's variable, or where its only tile starts."""
    lines: list[str] = field(default_factory=list)
    uses: list[BufferUse] = field(default_factory=list)
    names: dict[Block, str] = field(default_factory=dict)
    halves: dict[Block, list[str]] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)

    def sweeps(self, block: Block) -> bool:
        return self.axis is not None and block.shape[self.axis] > 1

    def counts(self, shape: tuple[int, int]) -> tuple[int, int]:
        """A block's shape in one tile. Pairs of columns make blocks of half or twice the sweep's width."""
        heads, columns = (
            size * self.tile // self.extent if axis == self.axis and size > 1 else size
            for axis, size in enumerate(shape)
        )
        return heads, columns


@dataclass(frozen=True)
class _Term:
    """An expression, and how tightly it binds."""

    text: str
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


class _SourceWriter:
    """Writes one kernel. Each value goes to the outermost scope in which it is the same."""

    def __init__(self, program: RowProgram, writes: Sequence[Write], tiling: Tiling) -> None:
        self._program, self._writes, self._tiling, self._tiles_reduced = program, writes, tiling, 1
        self._kept: dict[tuple[int, int, int], list[_Scope]] = {}
        self._pointers, seen = [], Counter[str]()
        for operand in program.operands:
            seen[operand.name] += 1
            self._pointers.append(operand.name + (f"_{seen[operand.name]}" if seen[operand.name] > 1 else ""))
        self._arguments = [
            f"{name}_{suffix}"
            for name, operand in zip(self._pointers, program.operands, strict=True)
            for suffix in ("ptr", *_STRIDES.get(operand.kind, ("stride",)))
        ] + ["tokens"]
        self._outer, self._inner = {*_RESERVED, *self._arguments}, set[str]()
        self._top, self._row = _Scope(), _Scope()
        self._lanes: dict[int, _Scope] = {}
        self._grids: dict[str, str] = {}
        self._rows: dict[tuple[int, Block | None, _Scope], str] = {}
        self._readers: Counter[Block] = Counter()
        self._by_token: set[Block] = set()
        self._of_a_token: set[Block] = set()
        """Those that differ between tokens. A wide weight does not, and is still loaded for each."""
        self._token, self._tokens, self._sweeps = "token", 1, False
        for write in self._writes:
            for block in filter(None, (write.value, write.slot, write.slot)):
                self._survey(block)

    def source(self) -> Source:
        body = self._tiles() if self._tiling.tokens > 1 else self._each_token()
        signature = textwrap.wrap(", ".join(self._arguments) + ",", 100)
        lines = [
            "# Nothing is specialised, so that the binary which was checked serves every batch.",
            f"@triton.jit(do_not_specialize=range({len(self._arguments)}))",
            f"def {self._program.name}(",
            *_indented(signature),
            "):",
            *_indented(self._docstring()),
            *_indented([*self._top.lines, *body]),
        ]
        kept = BufferUse(None, 0, [use.name for use in self._top.uses if use.name])
        size = peak_bytes([*self._top.uses, *self._row.uses, kept], is_doubled=not self._tiling.keeps_row)
        return Source(
            self._program.name, "\n".join(lines) + "\n", self._tiling, size, self._tiles_reduced, self._sweeps
        )

    def _each_token(self) -> list[str]:
        self._store_all(self._writes)
        routed, end = self._routed(), "tl.minimum(routed, tokens)" if self._program.expert_ranks else "tokens"
        loop = f"for token in range(tl.program_id(0).to(tl.int64), {end}, tl.num_programs(0)):"
        return [*routed, loop, *_indented(self._row.lines)]

    def _routed(self) -> list[str]:
        if not self._program.expert_ranks:
            return []
        groups, pointer = self._program.operands[-1], f"{self._pointers[-1]}_ptr"
        if groups.name == "group_ends" or groups.width == 1:
            return [f"routed = tl.load({pointer} + {groups.width - 1}).to(tl.int64)"]
        counts = f"tl.load({pointer} + tl.arange(0, {groups.width})).to(tl.float32)"  # the vector unit's sum
        return [f"routed = tl.sum({counts}, 0).to(tl.int64)"]

    def _tiles(self) -> list[str]:
        """The last tile starts early, so it needs no mask. A cache's slots lie apart, and go one by one."""
        count, tile = self._tiling.tokens, self._row
        self._tokens = count
        self._store_all([write for write in self._writes if not write.slot])
        self._tokens, self._row = 1, _Scope()
        self._store_all([write for write in self._writes if write.slot])
        each, self._row.uses = self._row.lines, [*tile.uses, *self._row.uses]
        body = [f"first = tl.minimum(tile * {count}, tokens - {count})", "token = first + lane", *tile.lines]
        body += [f"for one in range(first, first + {count}):", *_indented(each)] if each else []
        tiles = f"(tokens + {count - 1}) // {count}"
        loop = f"for tile in range(tl.program_id(0).to(tl.int64), {tiles}, tl.num_programs(0)):"
        return [f"lane = tl.arange(0, {count})[:, None, None]", loop, *_indented(body)]

    def _store_all(self, writes: Sequence[Write]) -> None:
        self._token = "one" if self._tokens < self._tiling.tokens else "token"
        sweeps: dict[tuple[int, int], list[Write]] = defaultdict(list)
        for write in writes:
            sweeps[_swept(write.window.counts)].append(write)
        for (axis, extent), alike in sweeps.items():
            widths = [write.window.counts[COLUMNS] for write in alike]
            for scope in self._sweep(axis, extent, [write.value for write in alike], max(widths)):
                for write in alike:
                    self._store(write, scope)

    def _in_tile(self, block: Block) -> bool:
        """Whether the block has the tile's tokens as the first of three dimensions."""
        return self._tokens > 1 and block in self._of_a_token

    def _looked_up(self, block: Block) -> _Term:
        """Each token's row of a table is a load of its own, since one load of them all would be a gather."""
        tile, count, text = self._row, self._tokens, ""
        for i in range(count):
            self._row = self._lanes.setdefault(i, _Scope())
            self._tokens, self._token = 1, f"(first + {i})"
            row = self._term(block, self._row).text
            text = f"tl.where(lane == {i}, {row}, {text})" if i else row
            tile.lines, tile.uses = tile.lines + self._row.lines, tile.uses + self._row.uses
            self._row.lines, self._row.uses = [], []
        self._row, self._tokens, self._token = tile, count, "token"
        return _Term(text)

    def _docstring(self) -> list[str]:
        note = ["", "Launch it with multibuffer=False."] if self._tiling.keeps_row else []
        return [
            '"""For each token:',
            "",
            *map(_described, self._pointers, self._program.operands),
            *note,
            '"""',
        ]

    def _survey(self, block: Block) -> None:
        self._readers[block] += 1
        if self._readers[block] == 1:
            for arg in block.args:
                self._survey(arg)
            is_of_token = block.op == "load" and self._program.operands[block.detail[0]].kind == "rows"
            is_kept = math.prod(block.shape) <= _WIDEST_KEPT and block.op != "total"
            if is_of_token or not is_kept or not self._by_token.isdisjoint(block.args):
                self._by_token.add(block)
            if is_of_token or not self._of_a_token.isdisjoint(block.args):
                self._of_a_token.add(block)

    def _sweep(self, axis: int, extent: int, blocks: Sequence[Block], width: int) -> Iterator[_Scope]:
        """The scopes that together cover an axis: the row's own, or a loop and then what that leaves."""
        widest = max(width, *map(_widest, blocks))
        elements = self._tiling.elements
        most = max(elements // widest, 1) if axis == HEADS else elements * extent // widest
        if extent <= most:
            yield self._row
            return
        self._sweeps = True
        unit = 1 if axis == HEADS else _ALIGNMENT
        most = max(most - most % unit, unit)
        tile = next((n for n in range(most, most // 2, -unit) if extent % n == 0), most)
        end, variable = extent - extent % tile, ("head", "start")[axis]
        scopes = [_Scope(axis, extent, min(tile, extent - start), start) for start in range(0, extent, tile)]
        if self._tiling.keeps_row:
            scopes = self._kept.setdefault((axis, extent, tile), scopes)
        elif end > tile:
            scopes[: end // tile] = [_Scope(axis, extent, tile, variable)]
        for scope in scopes:
            yield scope
            if isinstance(scope.position, str):
                scope.lines = [f"for {variable} in range(0, {end}, {tile}):", *_indented(scope.lines)]
                inner = {use.name for use in scope.uses}
                scope.uses.append(
                    BufferUse(None, 0, [x for use in scope.uses for x in use.reads if x not in inner])
                )
            self._row.lines += scope.lines
            self._row.uses += scope.uses
            scope.lines, scope.uses = [], []

    def _store(self, write: Write, scope: _Scope) -> None:
        address = self._address(write.operand, write.window, write.slot, scope)
        line = f"tl.store({address}, {self._term(write.value, scope).text})"
        if write.slot:
            guard = f"if {self._term(write.slot, scope).text} >= 0:"
            is_guarded = [line for line in scope.lines if not line.startswith(" ")][-1:] == [guard]
            scope.lines += [f"    {line}"] if is_guarded else [guard, f"    {line}"]
        else:
            scope.lines.append(line)
        size = _bytes(scope.counts(write.window.counts), write.value.dtype) * self._tokens
        scope.uses.append(BufferUse(None, size, [self._key(write.value, scope)], is_transfer=True))

    def _home(self, block: Block, scope: _Scope) -> _Scope:
        if scope.sweeps(block):
            return scope
        return self._row if block in self._by_token else self._top

    def _key(self, block: Block, scope: _Scope) -> tuple[Block, _Scope]:
        return block, self._home(block, scope)

    def _term(self, block: Block, scope: _Scope, is_part_of_a_name: bool = False) -> _Term:
        if block.op == "constant":
            text = repr(block.detail) if math.isfinite(block.detail) else f'float("{block.detail}")'
            return _Term(text, _NEGATES)
        home = self._home(block, scope)
        if block in home.names:
            return _Term(home.names[block])
        term = self._expression(block, home)
        reads = [self._key(arg, home) for arg in block.args]
        size = _bytes(home.counts(block.shape), block.dtype)
        size *= _PADDING_OF_PAIRS if block.op == "interleave" else 1
        size *= self._tokens if self._in_tile(block) else 1
        home.uses.append(BufferUse(self._key(block, home), size, reads, is_transfer=block.op == "load"))
        label = self._label(block)
        is_short = not label and len(term.text) <= _LONGEST_TERM
        if term.text.isidentifier():
            home.names[block] = term.text
        elif self._readers[block] == 1 and home is scope and (is_short or is_part_of_a_name):
            return term
        else:
            home.names[block] = self._name(label or _NAMES.get(block.op, "value"), within=home)
            home.lines.append(f"{home.names[block]} = {term.text}")
        return _Term(home.names[block])

    def _label(self, block: Block) -> str:
        if block.op == "load":
            return block.label or self._program.operands[block.detail[0]].name
        if block.op == "cast" and block.dtype == "float32":
            return block.label or self._label(block.args[0])
        return block.label or (self._label(block.args[0]) if block.op == "cast" else "")

    def _expression(self, block: Block, scope: _Scope) -> _Term:
        if block.op == "load" and block.args and self._in_tile(block):
            return self._looked_up(block)
        if block.op == "load":
            operand, place = block.detail
            load = f"tl.load({self._address(operand, place, next(iter(block.args), None), scope)})"
            return _Term(f"{load}.to(tl.int1)" if block.dtype == "bool" else load)  # 3.2 loads it as int8
        if block.op == "arange":
            return _Term(" + ".join(self._offsets(block.detail, scope)), _ADDS)
        if block.op == "total":
            return self._total(block)
        if block.op in ("even", "odd"):
            return _Term(self._split(block.args[0], scope)[block.op == "odd"])
        args = [self._term(arg, scope, is_part_of_a_name=block.op == "cast") for arg in block.args]
        if block.op in _OPERATORS:
            sign, binding = _OPERATORS[block.op]
            left = args[0].within(max(binding, _ADDS))
            return _Term(f"{left} {sign} {args[1].within(binding + 1)}", binding)
        texts = [arg.text for arg in args]
        match block.op:
            case "cast" if block.dtype == "int8":  # the default wraps round, by way of two transposes
                return _Term(f'{args[0].within(_ATOM)}.cast(tl.int8, overflow_mode="saturate")')
            case "cast":
                return _Term(f"{args[0].within(_ATOM)}.to(tl.{block.dtype.replace('bool', 'int1')})")
            case "neg":
                return _Term(f"-{args[0].within(_ATOM)}", _NEGATES)
            case "sum" | "max" if self._in_tile(block):
                return _Term(f"tl.{block.op}({texts[0]}, 2)[:, :, None]")
            case "sum" | "max":
                return _Term(f"tl.{block.op}({texts[0]}, 1)[:, None]")
            case "maximum" | "minimum" if block.dtype == "float32":  # torch's keep a NaN
                texts.append("tl.PropagateNan.ALL")
        return _Term(f"tl.{block.op}({', '.join(texts)})")

    def _split(self, pairs: Block, scope: _Scope) -> list[str]:
        if pairs not in scope.halves:
            (heads, columns), whole = scope.counts(pairs.shape), self._term(pairs, scope).text
            shape: tuple[int, ...] = (heads, columns // 2, 2) if pairs.shape[HEADS] > 1 else (columns // 2, 2)
            if self._in_tile(pairs):
                shape = self._tokens, heads, columns // 2, 2
            label = self._label(pairs) or "value"
            names = scope.halves[pairs] = [
                self._name(f"{label}_{half}", within=scope) for half in ("even", "odd")
            ]
            scope.lines.append(f"{', '.join(names)} = tl.split(tl.reshape({whole}, {shape}))")
        return scope.halves[pairs]

    def _total(self, block: Block) -> _Term:
        (source,), op, name = block.args, block.detail, ""
        for scope in self._sweep(*_swept(source.shape), [source], 1):
            text = self._term(source, scope).text
            for axis in (2, 1) if self._in_tile(source) else reversed(range(sum(_axes(source.shape)))):
                text = f"tl.{op}({text}, {axis})"
            text += "[:, None, None]" * self._in_tile(source)
            scope.uses.append(BufferUse(None, 0, [self._key(source, scope)]))
            if scope is self._row:
                return _Term(text)
            if not name:
                self._tiles_reduced = max(self._tiles_reduced, math.ceil(scope.extent / scope.tile))
                name = self._name("total" if op == "sum" else "largest")
                self._row.lines.append(f"{name} = " + ("0.0" if op == "sum" else 'float("-inf")'))
            scope.lines.append(f"{name} += {text}" if op == "sum" else f"{name} = tl.maximum({name}, {text})")
        return _Term(name)

    def _address(self, index: int, place: Window, row: Block | None, scope: _Scope) -> str:
        return " + ".join([self._row_pointer(index, row), *self._offsets(place, scope)])

    def _row_pointer(self, index: int, row: Block | None) -> str:
        operand, name = self._program.operands[index], self._pointers[index]
        if operand.kind == "shared":
            return f"{name}_ptr"
        if (key := (index, row, self._row)) not in self._rows:
            at, page = self._term(row, self._row).within(_ATOM) if row else self._token, operand.page_rows
            start = {
                "result": _times(at, operand.width),
                # A wrong index must not fault the device.
                "table": f"tl.minimum(tl.maximum({at}, 0), {name}_rows - 1) * {name}_stride",
                "cache": f"{at} // {page} * {name}_page_stride + {at} % {page} * {name}_stride",
            }.get(operand.kind, f"{at} * {name}_stride")
            if not operand.dims:  # which is used once
                return f"{name}_ptr + {start}"
            self._rows[key] = self._name(f"{name}_row")
            self._row.lines.append(f"{self._rows[key]} = {name}_ptr + {start}")
        return self._rows[key]

    def _offsets(self, place: Window, scope: _Scope) -> list[str]:
        offset, moving = place.offset, []
        if scope.axis is not None and (step := place.steps[scope.axis]):
            times, over = place.counts[scope.axis] * step, scope.extent
            if isinstance(scope.position, int):
                offset += scope.position * times // over
            elif times % over:
                moving.append(f"{scope.position} // {over // times}")
            else:
                moving.append(_times(scope.position, times // over))
        grid = [self._grid(scope.counts(place.shape), place.steps)] if any(place.steps) else []
        return [*([str(offset)] if offset else []), *moving, *grid]

    def _grid(self, counts: tuple[int, int], steps: tuple[int, int]) -> str:
        """A block's offsets, which are the same for every token."""
        heads, columns = (
            _times(f"tl.arange(0, {counts[HEADS]})[:, None]", steps[HEADS]),
            f"tl.arange(0, {counts[COLUMNS]})",
        )
        text = " + ".join(
            [heads] * bool(steps[HEADS]) + [_times(columns, steps[COLUMNS])] * bool(steps[COLUMNS])
        )
        if text not in self._grids:
            wanted = (
                f"heads_{counts[HEADS]}x{counts[COLUMNS]}" if steps[HEADS] else f"columns_{counts[COLUMNS]}"
            )
            self._grids[text] = self._name(wanted)
            self._top.lines.insert(len(self._grids) - 1, f"{self._grids[text]} = {text}")
        return self._grids[text]

    def _name(self, wanted: str, within: _Scope | None = None) -> str:
        """Loops may share a name with each other, but with nothing outside them."""
        is_local = within is not None and isinstance(within.position, str)
        own, others = (within.taken, self._outer) if within and is_local else (self._outer, self._inner)
        names = (wanted if number == 1 else f"{wanted}_{number}" for number in itertools.count(1))
        own.add(name := next(name for name in names if name not in own and name not in others))
        self._inner.add(name)
        return name


def _described(name: str, operand: Operand) -> str:
    shape = ", ".join(str(size) for size, _ in operand.dims) or "1"
    return f"{name}_ptr: {_TYPES[operand.dtype][0]}[{shape}], {_ROLES[operand.kind]}"


def _axes(shape: tuple[int, int]) -> tuple[bool, bool]:
    """Which axes a block has in the source: a block of heads always has columns."""
    return shape[HEADS] > 1, shape != (1, 1)


def _swept(shape: tuple[int, int]) -> tuple[int, int]:
    return (HEADS, shape[HEADS]) if shape[HEADS] > 1 else (COLUMNS, shape[COLUMNS])


def _widest(root: Block) -> int:
    """The most columns of any block that is computed together with this one."""
    seen, pending = {root}, [root]
    while pending:
        block = pending.pop()
        fresh = [arg for arg in block.args if arg not in seen and block.op != "total"]
        seen.update(fresh)
        pending += fresh
    return max(block.shape[COLUMNS] for block in seen)


def _bytes(counts: tuple[int, int], dtype: str) -> int:
    itemsize = _TYPES[dtype][1]
    return counts[HEADS] * math.ceil(counts[COLUMNS] * itemsize / _ALIGNMENT) * _ALIGNMENT


def _times(text: str, factor: int) -> str:
    return text if factor == 1 else f"{text} * {factor}"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}".rstrip() for line in lines]
