"""One layer of a step, launch by launch, as the page draws it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ascend_compile.timing.chips import Chip
from ascend_compile.timing.step import StepPart, step_of
from ascend_compile.timing.trace import Span, Stretch, spans

CPU_LANE = "CPU"


@dataclass(frozen=True)
class Bar:
    """One launch, or one call of the CPU's. Times are microseconds from the start of the layer."""

    lane: str
    name: str
    kind: str
    start: float
    us: float
    shapes: str = ""
    source: str | None = None
    is_replayed: bool | None = None


@dataclass(frozen=True)
class Timeline:
    """One server's layer, and its whole step's time by kind."""

    title: str
    is_measured: bool
    bars: list[Bar]
    kinds: dict[str, StepPart] = field(default_factory=dict)
    layer: int | None = None


def timeline_of(title: str, trace: Sequence[Stretch], chip: Chip, layer: int | None = None) -> Timeline:
    """Of that layer, or else of one of the commonest kind."""
    shown = next((each for each in trace if each.layer == layer is not None), None) or _commonest(trace)
    timed = [*spans(trace, chip)]
    own = [each for each in timed if each.stretch is shown][: len(shown.entries)]
    launches = [each for each in own if each.work]
    start = min((each.start for each in launches), default=0)
    end = max((each.end for each in launches), default=0)
    calls = [each for each in timed if each.entry.action == "call" and start <= each.start < end]
    streams = [stream for stream, _ in Counter(each.entry.stream for each in launches).most_common()]

    def bar(span: Span) -> Bar:
        entry, times = span.entry, (round(span.start - start, 1), round(min(span.end, end) - span.start, 1))
        if not span.work:
            return Bar(CPU_LANE, entry.name, "call", *times)
        shapes = "; ".join(",".join(map(str, x.sizes)) for x in entry.operands)
        lane, name = f"Stream {streams.index(entry.stream) + 1}", entry.name.removeprefix("aclnn")
        return Bar(lane, name, span.work.kind, *times, shapes, entry.source, entry.is_replayed)

    return Timeline(title, False, [*map(bar, launches + calls)], step_of(timed, chip).kinds, shown.layer)


def _commonest(trace: Sequence[Stretch]) -> Stretch:
    """The first layer starts, and the last ends, unlike the others."""

    def look(stretch: Stretch) -> tuple[str, ...]:
        return tuple(sorted(entry.name for entry in stretch.entries if entry.action == "launch"))

    layers = [stretch for stretch in trace if stretch.layer is not None] or trace
    layers, counts = layers[1:-1] or layers, Counter[tuple[str, ...]]()
    for stretch in layers:
        counts[look(stretch)] += stretch.count
    return max(layers, key=lambda stretch: counts[look(stretch)])
