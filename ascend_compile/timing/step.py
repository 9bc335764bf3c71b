"""From a decode step's launches to its estimated time, with a range."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ascend_compile.timing.chips import CURVES, Chip, launch_us
from ascend_compile.timing.work import Work

# What the CPU spends on a launch outside a graph. Measured: `torch.add`, Triton's launcher, and the least
# gap between eager kernels under the profiler.
_CPU_US_LOW, _CPU_US, _CPU_US_HIGH = 12.1, 23.7, 41.0


@dataclass(frozen=True)
class Launch:
    """One launch of a traced step."""

    kernel: str
    work: Work
    is_replayed: bool
    count: int = 1
    """How many layers it stands for."""


@dataclass
class Part:
    """Some of a step's launches, and their estimated time."""

    launches: int = 0
    us: float = 0


@dataclass(frozen=True)
class Step:
    """One decode step on one rank. Times are estimates, in microseconds."""

    launches: int
    replayed: int
    """Those of the launches that graphs hold."""
    step_us: float
    range_us: list[float]
    is_cpu_bound: bool = False
    kinds: dict[str, Part] = field(default_factory=dict)
    kernels: dict[str, Part] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """A decode step under vllm-ascend alone, and with us."""

    tokens: int
    requests: int
    baseline: Step
    ours: Step
    saved_us: float
    saved_range_us: list[float]


def estimate_step(launches: Iterable[Launch], chip: Chip) -> Step:
    """The CPU launches ahead of the NPU, so the slower of the two sets the pace."""
    kinds: dict[str, Part] = defaultdict(Part)
    kernels: dict[str, Part] = defaultdict(Part)
    total = eager = 0
    for launch in launches:
        total += launch.count
        eager += 0 if launch.is_replayed else launch.count
        for part in kinds[launch.work.kind], kernels[launch.kernel]:
            part.launches += launch.count
            part.us += launch.count * launch_us(launch.work, chip)
    times = {kind: part.us for kind, part in kinds.items()}
    low, high = _bounds(times)
    middle = sum(times.values())
    return Step(
        total,
        total - eager,
        round(max(middle, eager * _CPU_US), 1),
        [round(max(low, eager * _CPU_US_LOW), 1), round(max(high, eager * _CPU_US_HIGH), 1)],
        eager * _CPU_US > middle,
        _longest_first(kinds),
        _longest_first(kernels),
    )


def compare(tokens: int, requests: int, baseline: Step, ours: Step) -> Comparison:
    """An error in a kind of kernel that both run alike cancels, so the saving has a range of its own."""
    saved = baseline.step_us - ours.step_us
    if baseline.is_cpu_bound or ours.is_cpu_bound:
        ends = [
            saved,
            *(theirs - mine for theirs, mine in zip(baseline.range_us, ours.range_us, strict=False)),
        ]
    else:
        kinds = {*baseline.kinds, *ours.kinds}
        ends = _bounds({k: baseline.kinds.get(k, Part()).us - ours.kinds.get(k, Part()).us for k in kinds})
    return Comparison(
        tokens, requests, baseline, ours, round(saved, 1), [round(f(ends), 1) for f in (min, max)]
    )


def _bounds(times: dict[str, float]) -> list[float]:
    """Every layer repeats the same kernels, so their errors add up and do not average out."""
    curves = {kind: CURVES.get(kind, CURVES["other"]) for kind in times}  # a later release may add kinds
    ends = [(us * curves[kind].low, us * curves[kind].high) for kind, us in times.items()]
    return [sum(map(min, ends)), sum(map(max, ends))]


def _longest_first(parts: dict[str, Part]) -> dict[str, Part]:
    ranked = sorted(parts.items(), key=lambda item: -item[1].us)
    return {name: Part(part.launches, round(part.us, 1)) for name, part in ranked}
