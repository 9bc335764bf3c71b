"""Tries a generated kernel. It has no op of ours to give it inputs and a tolerance."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter

from ascend_compile import tolerances
from ascend_compile.checks.cases import KernelCheck
from ascend_compile.checks.guards import Guarded, same_bits
from ascend_compile.codegen.call import ROWS, new_results, token_counts
from ascend_compile.codegen.program import READ, RowProgram, parse
from ascend_compile.codegen.triton.launch import start
from ascend_compile.fx import codec
from ascend_compile.ops import Args, Layout, Op, Results
from ascend_compile.ops.kernel import Kernel

_TABLE_ROWS, _PADDING_EVERY, _FEWEST_PAGES = 64, 5, 4
_GUARDED_TOKENS = 64


class GeneratedTrial:
    """Gives the kernel a few rows of each table and a few pages of each cache, which may fill the device."""

    def __init__(self, check: KernelCheck) -> None:
        assert check.program
        self._check, self._program = check, (program := parse(check.program))
        lookups = [(step.args[0], step.numbers[0]) for step in program.steps if step.op == "lookup"]
        slots = [(slot, cache) for cache, _, slot in program.stores if slot is not None]
        self._pairs = [(_loaded_by(program, index), target) for index, target in lookups + slots]
        """Each operand that holds indices, with the table or the cache that it indexes."""
        self.caches = [check.operands[i] for i in _positions(program, "cache")]
        self._replacement = codec.decode(check.replacement)
        self.binaries: set[str] = set()
        """A digest of each compiled kernel that has run."""

    def at(self, tokens: int | None) -> tuple[Kernel, Args]:
        """The kernel for a batch of this size, and its arguments' layouts."""
        real, names, operands = self._check.layouts(tokens), self._check.operands, self._program.operands
        layouts = dict(real)
        for index, target in self._pairs:
            (length, *rest), slots = real[names[target]].shape, math.prod(real[names[index]].shape)
            pages = max(math.ceil(2 * slots / max(operands[target].page_rows, 1)) + 1, _FEWEST_PAGES)
            most = pages if operands[target].kind == "cache" else _TABLE_ROWS
            layouts[names[target]] = dataclasses.replace(
                real[names[target]], shape=[min(length, most), *rest]
            )
        lengths = {target: real[names[target]].shape[0] for _, target in self._pairs}

        def run(**args: Tensor) -> Results:
            return _Launches(self._replacement, functools.partial(self._launch, lengths)).run(
                tokens, *args.values()
            )

        tolerance = tolerances.of_a_kernel(f"torch.{name}" for name in (*self._program.dtypes, "float32"))
        op = Op(run, (), self._choose_indices, functools.partial(_error, tolerance))
        return Kernel(op, run, "ascend", self._check.kernel), layouts

    def _targets_by_index(self) -> dict[int, list[int]]:
        return {index: [target for each, target in self._pairs if each == index] for index, _ in self._pairs}

    def _choose_indices(self, args: Args) -> None:
        """Each table's first and last row is among them, and so is a cache's, and a padding slot."""
        layouts, names, rng = args["layouts"], self._check.operands, args["rng"]
        for name, layout in layouts.items():
            if not layout.dtype.is_floating_point:
                args[name].random_(*((0, 2) if layout.dtype == torch.bool else (-100, 100)), generator=rng)
            if layout.dtype == torch.bool:  # a small batch must have both values too
                args[name][:1], args[name][1:2] = False, True
        for index, targets in self._targets_by_index().items():
            page_rows = self._program.operands[targets[0]].page_rows
            rows = min(layouts[names[target]].shape[0] for target in targets) * max(page_rows, 1)
            given = args[names[index]].as_strided(
                layouts[names[index]].shape, layouts[names[index]].strides()
            )
            order = torch.cat(
                [torch.tensor([rows - 1, 0]), 1 + torch.randperm(max(rows - 2, 0), generator=rng)]
            )
            chosen = order[:rows].repeat(math.ceil(given.numel() / rows))[: given.numel()].clone()
            if page_rows:
                chosen[2::_PADDING_EVERY], chosen[rows:] = -1, -1
            given.copy_(chosen.view(given.shape))
        if ranks := self._program.expert_ranks:  # the race is then run on an even share
            first = _positions(self._program, "rows")[0]
            rows = math.prod(layouts[names[first]].shape) // self._program.operands[first].width
            args[names[-1]].copy_(self._groups(-(-rows // ranks)))

    def _groups(self, total: int) -> Tensor:
        """A list that spreads so many rows over the experts."""
        groups = self._program.operands[-1]
        ends = torch.arange(groups.width + 1) * total // groups.width
        return (ends[1:] if groups.name == "group_ends" else ends.diff()).to(getattr(torch, groups.dtype))

    def _launch(
        self, lengths: Mapping[int, int], inputs: list[Tensor], caches: list[Tensor], *how: Any
    ) -> list[Tensor]:
        """Into blank results between guard regions, and then again at the far end of each table and cache."""
        tokens = min(token_counts(self._program, inputs))
        given = dict(zip(_positions(self._program, *READ, "cache"), [*inputs, *caches], strict=True))
        if self._program.expert_ranks:
            return self._run_to_each_total(given, tokens, how)
        far = self._far_operands(given, lengths) if tokens <= _GUARDED_TOKENS else {}
        results = self._run(given, tokens, how)
        if far:
            again = self._run(given | {i: tensor for i, (tensor, _) in far.items()}, tokens, how)
            pairs = [*zip(results, again, strict=True)]
            pairs += [(given[i], far[i][1]) for i in _positions(self._program, "cache") if i in far]
            if not all(same_bits(near, other) for near, other in pairs):
                raise RuntimeError("it gives other results at the far end of a table or a cache")
        return results

    def _run_to_each_total(
        self, given: Mapping[int, Tensor], tokens: int, how: tuple[Any, ...]
    ) -> list[Tensor]:
        """Gives all the rows. With a smaller total, the kernel must give the same for the routed ones."""
        last = len(self._program.operands) - 1

        def run(total: int) -> list[Tensor]:
            return self._run({**given, last: self._groups(total).to(given[last].device)}, tokens, how)

        results, some = run(tokens), -(-tokens // self._program.expert_ranks)
        if not all(same_bits(a[:some], b[:some]) for a, b in zip(results, run(some), strict=True)):
            raise RuntimeError(f"it gives other results when {some} rows of {tokens} are routed")
        return results

    def _run(self, given: Mapping[int, Tensor], tokens: int, how: tuple[Any, ...]) -> list[Tensor]:
        program, like = self._program, next(iter(given.values()))
        inputs, caches = ([given[i] for i in _positions(program, *kinds)] for kinds in (READ, ["cache"]))
        blanks = [Guarded.blank(x, like.device) for x in new_results(program, like.to("meta"), tokens)]
        binary = start(inputs, caches, [each.tensor for each in blanks], *how)
        self.binaries.add(hashlib.sha256(binary).hexdigest())
        if not all(each.has_its_guards() for each in blanks):
            raise RuntimeError("it writes outside its results")
        return [each.tensor for each in blanks]

    def _far_operands(
        self, given: Mapping[int, Tensor], lengths: Mapping[int, int]
    ) -> dict[int, tuple[Tensor, Tensor]]:
        """Each index with its tables or caches, moved to the real length. With each, a view of the rows."""
        far: dict[int, tuple[Tensor, Tensor]] = {}
        for index, targets in self._targets_by_index().items():
            short, long = (min(map(size, targets)) for size in (lambda i: len(given[i]), lengths.__getitem__))
            if long < 2 * short or not _only_indexes(self._program, index):
                continue
            gap = (long // short - 1) | 1  # odd, so that every bit of an index varies
            first, unit = long - 1 - gap * (short - 1), max(self._program.operands[targets[0]].page_rows, 1)
            far |= {target: _spread(given[target][:short], long, first, gap) for target in targets}
            near = given[index].cpu().long()
            moved = ((first + near // unit * gap) * unit + near % unit).where(near >= 0, near)
            far[index] = torch.empty_like(given[index]).copy_(moved), near
        is_whole = all(index in far for index, target in self._pairs if target in far)
        return far if is_whole else {}


class _Launches(Interpreter):
    """Runs a graph, and hands each generated kernel's call to `launch`."""

    def __init__(self, module: torch.fx.GraphModule, launch: Callable[..., object]) -> None:
        super().__init__(module)
        self._launch, self.extra_traceback = launch, False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> object:
        return self._launch(*args) if target is ROWS else super().call_function(target, args, kwargs)


def _spread(short: Tensor, length: int, first: int, gap: int) -> tuple[Tensor, Tensor]:
    """A tensor of `length` rows, with `short`'s at every `gap`-th from `first`, and a view of those.

    Its rows overlap, so it takes little memory. Only the chosen ones are sure not to.
    """
    reach = 1 + sum((size - 1) * step for size, step in zip(short.shape[1:], short.stride()[1:], strict=True))
    step, inner = -(-reach // (32 * gap)) * 32, short.stride()[1:]
    memory = torch.zeros(length * step + reach, dtype=short.dtype)
    memory.as_strided(short.shape, (gap * step, *inner), first * step).copy_(short.cpu())
    memory = memory.to(short.device)
    whole = memory.as_strided((length, *short.shape[1:]), (step, *inner))
    return whole, memory.as_strided(short.shape, (gap * step, *inner), first * step)


def _positions(program: RowProgram, *kinds: str) -> list[int]:
    """Inputs first, and then caches, as a launch takes them."""
    found = [i for i, operand in enumerate(program.operands) if operand.kind in kinds]
    return sorted(found, key=lambda i: program.operands[i].kind == "cache")


def _loaded_by(program: RowProgram, index: int) -> int:
    while (step := program.steps[index]).op != "load":
        index = step.args[0]
    return int(step.numbers[0])


def _only_indexes(program: RowProgram, operand: int) -> bool:
    """Whether no stored value depends on this operand, other than by the rows that it picks."""
    tainted: set[int] = set()
    for i, step in enumerate(program.steps):
        if (step.op, step.numbers[:1]) == ("load", (operand,)) or (
            step.op != "lookup" and tainted & {*step.args}
        ):
            tainted.add(i)
    return tainted.isdisjoint(store.value for store in program.stores)


def _error(tolerance: float, layouts: dict[str, Layout], got: Results, want: Results) -> float:
    def share(a: Tensor, b: Tensor) -> float:
        agreed = ~b.isfinite() & ((a == b) | (a.isnan() & b.isnan()))  # such as the root of a negative input
        a, b = a.masked_fill(agreed, 0), b.masked_fill(agreed, 0)
        return tolerances.share_of(tolerance, a, b, tolerances.MEAN_INT8_STEPS)

    return max(share(a, b) for a, b in zip(got, want, strict=True) if a is not None and b is not None)
