"""Prints estimated decode steps. No time is shown without its range."""

from collections.abc import Sequence

from ascend_compile.cli.terminal import print_table
from ascend_compile.timing.step import DecodeStep, StepComparison, StepPart, range_of


def milliseconds(us: float, ends: Sequence[float]) -> str:
    digits = 2 if abs(us) < 1000 else 1
    middle, low, high = (
        f"{round(each / 1000, digits) + 0:.{digits}f}" for each in (us, min([us, *ends]), max([us, *ends]))
    )
    return f"{middle} ({low} to {high})"


def step_time(step: DecodeStep) -> str:
    return milliseconds(step.step_us, step.range_us)


def print_steps(steps: Sequence[StepComparison], names: tuple[str, str] = ("stock", "ours")) -> None:
    rows = [
        (
            step.requests,
            step.baseline.launches,
            step.ours.launches,
            step_time(step.baseline),
            step_time(step.ours),
            milliseconds(step.saved_us, step.saved_range_us),
            f"{step.saved_us / step.baseline.step_us:.0%}" if step.baseline.step_us else "",
        )
        for step in steps
    ]
    print_table([("Batch", *_headings(*names), "Saved", ""), *rows], text=())


def print_kinds(step: StepComparison) -> None:
    def time(kind: str, part: StepPart) -> str:
        return milliseconds(part.us, range_of({kind: part.us})) if part.us else ""

    rows = []
    for kind in {**step.baseline.kinds, **step.ours.kinds}:
        theirs, ours = (side.kinds.get(kind, StepPart()) for side in (step.baseline, step.ours))
        rows.append((kind, theirs.launches, ours.launches, time(kind, theirs), time(kind, ours)))
    print_table([("Kernels", *_headings("stock", "ours")), *rows])


def _headings(first: str, second: str) -> tuple[str, ...]:
    return f"Launches, {first}", second, f"Estimated ms, {first}", second
