"""From a step's trace to its estimated time, with a range."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ascend_compile.timing.chips import CURVES, Chip, launch_us
from ascend_compile.timing.machine import CPU_US
from ascend_compile.timing.trace import Span, Stretch, spans

WAITING, OVERLAP = "waiting for the CPU", "streams and L2"
"""Two kinds of time that are no kernel's. The second is what events cost, less what overlap and hits save."""
# With async scheduling the CPU may get so far ahead that the NPU never waits. One server took 90 us a launch.
_RANGES = {WAITING: (0.0, 90 / CPU_US["launch"]), OVERLAP: (0.0, 1.5)}


@dataclass
class StepPart:
    """Some of a step's launches, and their estimated time."""

    launches: int = 0
    us: float = 0


@dataclass(frozen=True)
class DecodeStep:
    """One step on one rank. Times are estimates, in microseconds."""

    launches: int
    replayed: int
    """Those of the launches that graphs hold."""
    step_us: float
    range_us: list[float]
    kinds: dict[str, StepPart] = field(default_factory=dict)
    kernels: dict[str, StepPart] = field(default_factory=dict)
    uncaptured: int = 0
    """Those of the launches that no graph holds."""

    def __post_init__(self) -> None:
        vars(self)["uncaptured"] = self.launches - self.replayed  # an earlier release did not store it


@dataclass(frozen=True)
class StepComparison:
    """A decode step under vllm-ascend alone, and with us."""

    tokens: int
    requests: int
    baseline: DecodeStep
    ours: DecodeStep
    saved_us: float
    saved_range_us: list[float]


def estimate_step(trace: Sequence[Stretch], chip: Chip) -> DecodeStep:
    return step_of([*spans(trace, chip)], chip)


def step_of(timed: Sequence[Span], chip: Chip) -> DecodeStep:
    """Each kernel counts with the time that it would take alone. The kinds add up to the longest path."""
    kinds: dict[str, StepPart] = defaultdict(StepPart)
    kernels: dict[str, StepPart] = defaultdict(StepPart)
    total = replayed = 0
    for entry, work, *_ in timed:
        if work:
            us = 0 if work.kind == "prefetch" else launch_us(replace(work, cached=0), chip)
            is_kernel = work.kind != "prefetch"
            total, replayed = total + is_kernel, replayed + (is_kernel and entry.is_replayed)
            for part in kinds[work.kind], kernels[entry.name.removeprefix("aclnn")]:
                part.launches += 1
                part.us += us
    busy = _covered([(each.start, each.end) for each in timed if each.entry.action not in ("call", "sync")])
    kinds[OVERLAP].us = busy - sum(part.us for part in kinds.values())
    kinds[WAITING].us = max((each.end for each in timed), default=0) - busy
    times = {kind: part.us for kind, part in kinds.items()}
    middle = round(sum(times.values()), 1)
    return DecodeStep(
        total, replayed, middle, range_of(times), _longest_first(kinds), _longest_first(kernels)
    )


def compare(tokens: int, requests: int, baseline: DecodeStep, ours: DecodeStep) -> StepComparison:
    """An error in a kind of kernel that both run alike cancels, so the saving has a range of its own."""
    kinds = {*baseline.kinds, *ours.kinds}
    saved = {
        kind: baseline.kinds.get(kind, StepPart()).us - ours.kinds.get(kind, StepPart()).us for kind in kinds
    }
    return StepComparison(
        tokens, requests, baseline, ours, round(baseline.step_us - ours.step_us, 1), range_of(saved)
    )


def range_of(times: Mapping[str, float]) -> list[float]:
    """For the sum of these times, by kind. Every layer repeats the same kernels, so their errors add up."""
    ranges = {kind: (curve.low, curve.high) for kind, curve in CURVES.items()} | _RANGES
    # A report from a later release may have more kinds.
    ends = [[us * factor for factor in ranges.get(kind, ranges["other"])] for kind, us in times.items()]
    return [round(sum(map(pick, ends)), 1) for pick in (min, max)]


def _covered(periods: list[tuple[float, float]]) -> float:
    """For how long at least one of them lasts."""
    total = reached = 0.0
    for start, end in sorted(periods):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def _longest_first(parts: dict[str, StepPart]) -> dict[str, StepPart]:
    ranked = sorted(parts.items(), key=lambda item: -item[1].us)
    return {name: StepPart(part.launches, round(part.us, 1)) for name, part in ranked}
