"""From a decode step's launches to its estimated time, with a range."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ascend_compile.timing.chips import CURVES, Chip, launch_us
from ascend_compile.timing.work import Work

# The CPU's time for a launch outside a graph. Triton's launcher measures 23.7 us, and eager kernels under the
# profiler lie 41 us apart. With async scheduling, the CPU may get so far ahead that the NPU never waits.
_CPU_US, _CPU_RANGE = 23.7, (0.0, 41 / 23.7)
_WAITING = "waiting for the CPU"


@dataclass(frozen=True)
class Launch:
    """One launch of a traced step."""

    kernel: str
    work: Work
    is_replayed: bool
    count: int = 1
    """How many layers it stands for."""


@dataclass
class StepPart:
    """Some of a step's launches, and their estimated time."""

    launches: int = 0
    us: float = 0


@dataclass(frozen=True)
class DecodeStep:
    """One decode step on one rank. Times are estimates, in microseconds."""

    launches: int
    replayed: int
    """Those of the launches that graphs hold."""
    step_us: float
    range_us: list[float]
    kinds: dict[str, StepPart] = field(default_factory=dict)
    kernels: dict[str, StepPart] = field(default_factory=dict)


@dataclass(frozen=True)
class StepComparison:
    """A decode step under vllm-ascend alone, and with us."""

    tokens: int
    requests: int
    baseline: DecodeStep
    ours: DecodeStep
    saved_us: float
    saved_range_us: list[float]


def estimate_step(launches: Iterable[Launch], chip: Chip) -> DecodeStep:
    """A launch outside a graph lasts at least as long as the CPU takes to issue the next."""
    kinds: dict[str, StepPart] = defaultdict(StepPart)
    kernels: dict[str, StepPart] = defaultdict(StepPart)
    total = replayed = 0
    for launch in launches:
        us, total = launch_us(launch.work, chip), total + launch.count
        for part in kinds[launch.work.kind], kernels[launch.kernel]:
            part.launches += launch.count
            part.us += launch.count * us
        if launch.is_replayed:
            replayed += launch.count
        else:
            kinds[_WAITING].us += launch.count * max(_CPU_US - us, 0)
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
    ranges = {kind: (curve.low, curve.high) for kind, curve in CURVES.items()} | {_WAITING: _CPU_RANGE}
    # A report from a later release may have more kinds.
    ends = [[us * factor for factor in ranges.get(kind, ranges["other"])] for kind, us in times.items()]
    return [round(sum(map(pick, ends)), 1) for pick in (min, max)]


def _longest_first(parts: dict[str, StepPart]) -> dict[str, StepPart]:
    ranked = sorted(parts.items(), key=lambda item: -item[1].us)
    return {name: StepPart(part.launches, round(part.us, 1)) for name, part in ranked}
