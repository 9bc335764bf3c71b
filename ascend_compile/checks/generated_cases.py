"""What the self-check tries of a generated kernel. It has no op of ours to give it inputs and a tolerance."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_compile import tolerances
from ascend_compile.checks.cases import (
    MOST_TIMED_TOKENS,
    ODD_TOKENS,
    Case,
    GeneratedFacts,
    KernelCheck,
    case_of,
)
from ascend_compile.codegen.program import RowProgram
from ascend_compile.codegen.rewrite import RULE, Generated
from ascend_compile.fx import codec
from ascend_compile.ops import Args, Layout, Op, Results
from ascend_compile.ops.kernel import Kernel

_TABLE_ROWS = 64
_PADDING_EVERY = 5


def generated_checks(uses: Sequence[Generated], tokens: tuple[int, int] | None) -> list[KernelCheck]:
    """One check for each kernel. Each batch is timed: with one token, all but one core are idle."""
    counts: Sequence[int | None] = [None]
    if tokens:
        counts = [
            *dict.fromkeys(min(max(n, tokens[0]), tokens[1]) for n in (ODD_TOKENS, 1, MOST_TIMED_TOKENS))
        ]
    checks = []
    for name, use in {use.program.name: use for use in uses}.items():
        facts = GeneratedFacts(
            tolerances.of_a_kernel(f"torch.{name}" for name in (*use.program.dtypes, "float32")),
            [(use.operands[index], use.operands[table]) for index, table in _lookups(use.program)],
            [(use.operands[index], use.operands[cache]) for index, cache in _slots(use.program)],
        )
        cases = [_shrunk(case_of(use, count, is_timed=True), facts) for count in counts]
        checks.append(KernelCheck(RULE, name, cases, {}, [], facts))
    return checks


def as_kernel(check: KernelCheck) -> Kernel:
    assert check.generated and check.cases[0].replacement
    replacement, facts = codec.decode(check.cases[0].replacement), check.generated

    def run(**args: Tensor) -> Results:
        return replacement(*args.values())

    op = Op(run, (), functools.partial(_choose_indices, facts), functools.partial(_error, facts.tolerance))
    return Kernel(op, run, "ascend", check.kernel)


def _lookups(program: RowProgram) -> list[tuple[int, int]]:
    steps = (step for step in program.steps if step.op == "lookup")
    return [(_loaded_by(program, step.args[0]), step.numbers[0]) for step in steps]


def _slots(program: RowProgram) -> list[tuple[int, int]]:
    return [(_loaded_by(program, slot), cache) for cache, _, slot in program.stores if slot is not None]


def _loaded_by(program: RowProgram, index: int) -> int:
    while (step := program.steps[index]).op != "load":
        index = step.args[0]
    return int(step.numbers[0])


def _shrunk(case: Case, facts: GeneratedFacts) -> Case:
    """A few rows of each table and a few pages of each cache, which may fill most of the device."""
    layouts, lengths = dict(case.layouts), {table: _TABLE_ROWS for _, table in facts.lookups}
    for slots, cache in facts.slots:
        lengths[cache] = math.ceil(2 * math.prod(layouts[slots].shape) / layouts[cache].shape[1]) + 1
    for name, most in lengths.items():
        length, *rest = layouts[name].shape
        layouts[name] = dataclasses.replace(layouts[name], shape=[min(length, most), *rest])
    return dataclasses.replace(case, layouts=layouts)


def _choose_indices(facts: GeneratedFacts, args: Args) -> None:
    layouts: dict[str, Layout] = args["layouts"]
    for name, layout in layouts.items():
        if not layout.dtype.is_floating_point:
            args[name].random_(
                *((0, 2) if layout.dtype == torch.bool else (-100, 100)), generator=args["rng"]
            )
    for index, _ in facts.lookups:
        rows = min(layouts[table].shape[0] for each, table in facts.lookups if each == index)
        args[index].random_(rows, generator=args["rng"])
    for index, cache in facts.slots:
        slots = args[index].as_strided(layouts[index].shape, layouts[index].strides())
        rows = math.prod(layouts[cache].shape[:2])
        chosen = torch.randperm(max(rows, slots.numel()), generator=args["rng"])[: slots.numel()]
        chosen[1::_PADDING_EVERY] = -1
        slots.copy_(chosen.where(chosen < rows, -1).view(slots.shape))


def _error(tolerance: float, layouts: Args, got: Results, want: Results) -> float:
    def share(a: Tensor, b: Tensor) -> float:
        agreed = ~b.isfinite() & ((a == b) | (a.isnan() & b.isnan()))  # such as the root of a negative input
        a, b = a.masked_fill(agreed, 0), b.masked_fill(agreed, 0)
        return tolerances.share_of(tolerance, a, b, tolerances.MEAN_INT8_STEPS)

    return max(share(a, b) for a, b in zip(got, want, strict=True) if a is not None and b is not None)
