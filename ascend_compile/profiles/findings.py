"""Where one rank's time went."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ascend_compile.profiles.reading import Profile
from ascend_compile.profiles.savings import Saving, is_ours, savings
from ascend_compile.timing.step import StepPart
from ascend_compile.timing.timeline import CPU_LANE, Bar

_SHORTEST_WAIT_US, _LONGEST_WAIT_US = 5, 500_000
"""A graph's own gaps are shorter than the first. After the second, the server had no request."""
_MOST_IN_A_LAYER = 1000


@dataclass(frozen=True)
class Findings:
    """What `profile --json` says of one rank. Times are microseconds, over the whole file."""

    name: str
    launches: int
    device_us: float
    """The sum of the kernels' times."""
    kinds: dict[str, StepPart]
    kernels: dict[str, StepPart]
    waiting_for_host_us: float
    waiting_for_ranks_us: float
    """It is a part of `device_us`: what each collective took beyond its quickest run in the same place."""
    waiting_for_ranks: dict[str, float]
    outside_graphs: StepPart | None
    steps: int
    layers: int
    """How often the repeating layer occurs."""
    layer: list[Bar]
    is_ours: bool
    saving_us: float
    """Those of `savings` that rest on this device's own times."""
    savings: list[Saving]
    notes: list[str]


def examine(profile: Profile) -> Findings:
    counts, times = Counter(profile.kernel), defaultdict[int, float](float)
    for kernel, us in zip(profile.kernel, profile.us, strict=True):
        times[kernel] += us

    def totals(by: str) -> dict[str, StepPart]:
        found = defaultdict[str, StepPart](StepPart)
        for number, kernel in enumerate(profile.kernels):
            found[getattr(kernel, by)].launches += counts[number]
            found[getattr(kernel, by)].us += times[number]
        ranked = sorted(found.items(), key=lambda item: -item[1].us)
        return {name: StepPart(part.launches, round(part.us, 3)) for name, part in ranked}

    quickest, (layers, layer) = _quickest_collectives(profile), _repeating_layer(profile)
    for_ranks = defaultdict[str, float](float)
    for i, least in quickest.items():
        for_ranks[profile.kernels[profile.kernel[i]].name] += profile.us[i] - least
    saved = [] if is_ours(profile) else savings(profile, quickest)
    return Findings(
        name=profile.name,
        launches=len(profile.us),
        device_us=round(sum(profile.us), 3),
        kinds=totals("kind"),
        kernels=totals("name"),
        waiting_for_host_us=round(
            sum(us for _, us in _waits_for_the_host(profile, range(len(profile.us)))), 3
        ),
        waiting_for_ranks_us=round(sum(for_ranks.values()), 3),
        waiting_for_ranks={name: round(us, 3) for name, us in for_ranks.items()},
        outside_graphs=_outside_graphs(profile),
        steps=len(profile.steps) or _count_steps(profile),
        layers=layers,
        layer=_bars(profile, layer),
        is_ours=is_ours(profile),
        saving_us=round(sum(each.us for each in saved if not each.is_modelled), 3),
        savings=saved,
        notes=profile.notes,
    )


def _waits_for_the_host(profile: Profile, rows: range) -> Iterator[tuple[float, float]]:
    """The start and the length of each time in which no stream had a kernel."""
    busy_until = profile.start[rows[0]] if rows else 0
    for i in rows:
        if _SHORTEST_WAIT_US < (gap := profile.start[i] - busy_until) < _LONGEST_WAIT_US:
            yield busy_until, gap
        busy_until = max(busy_until, profile.start[i] + profile.us[i])


def _quickest_collectives(profile: Profile) -> Mapping[int, float]:
    """For each collective's row, the least time of its like. HCCL gives no sizes; the last matmul does."""
    kinds, places, latest = [each.kind for each in profile.kernels], defaultdict(list), -1
    for i, kernel in enumerate(profile.kernel):
        if kinds[kernel] == "collectives":
            places[kernel, -1 if profile.kernels[kernel].inputs else latest].append(i)
        elif kinds[kernel] in ("matmul", "experts"):
            latest = kernel
    least = {place: min(map(profile.us.__getitem__, rows)) for place, rows in places.items()}
    return {i: least[place] for place, rows in places.items() for i in rows}


def _outside_graphs(profile: Profile) -> StepPart | None:
    if (inside := profile.graph_streams) is None:
        return None
    times = [us for us, stream in zip(profile.us, profile.stream, strict=True) if stream not in inside]
    return StepPart(len(times), round(sum(times), 3))


def _count_steps(profile: Profile) -> int:
    """A forward starts by looking up its tokens. A drafter's has far fewer matmuls than the model's."""
    matmuls, kernels = [0], profile.kernels
    for kernel in map(kernels.__getitem__, profile.kernel):
        if kernel.name.startswith(("GatherV2", "Embedding")) and matmuls[-1]:
            matmuls.append(0)
        matmuls[-1] += kernel.kind == "matmul"
    return sum(2 * count > max(matmuls) for count in matmuls) or 1


def _repeating_layer(profile: Profile) -> tuple[int, range]:
    """The commonest run from one attention's last matmul to the next's, and its instance of median length."""
    kinds, starts, matmul = [each.kind for each in profile.kernels], list[int](), None
    for i, kernel in enumerate(profile.kernel):
        if kinds[kernel] == "matmul":
            matmul = i
        elif kinds[kernel] == "attention" and matmul is not None:
            starts.append(matmul)
            matmul = None
    alike = defaultdict[int, list[range]](list)
    for first, end in itertools.pairwise(starts):
        alike[hash(tuple(sorted(profile.kernel[first:end])))].append(range(first, end))
    if not (runs := max(alike.values(), key=lambda each: (len(each), -len(each[0])), default=None)):
        return 0, range(min(len(profile.us), _MOST_IN_A_LAYER))
    runs.sort(key=lambda rows: profile.start[rows.stop] - profile.start[rows.start])
    return len(runs), runs[(len(runs) - 1) // 2][:_MOST_IN_A_LAYER]


def _bars(profile: Profile, rows: range) -> list[Bar]:
    origin, inside = profile.start[rows[0]], profile.graph_streams
    streams = [stream for stream, _ in Counter(map(profile.stream.__getitem__, rows)).most_common()]
    bars = [
        Bar(
            f"Stream {streams.index(profile.stream[i]) + 1}",
            (kernel := profile.kernels[profile.kernel[i]]).name,
            kernel.kind,
            round(profile.start[i] - origin, 1),
            profile.us[i],
            kernel.inputs.strip(";").replace(";", "; "),
            is_replayed=None if inside is None else profile.stream[i] in inside,
        )
        for i in rows
    ]
    waits = _waits_for_the_host(profile, rows)
    return bars + [
        Bar(CPU_LANE, "the NPU waits", "call", round(at - origin, 1), round(us, 1)) for at, us in waits
    ]
