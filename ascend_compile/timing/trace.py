"""What a step did, in the order that the device did it, and when each part of that would happen."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ascend_compile.timing.chips import Chip
from ascend_compile.timing.machine import BETWEEN_STREAMS_US, CPU_US, EVENT_US, L2, Machine
from ascend_compile.timing.work import LaunchedTensor, Load, Work, work_of

CPU = -1
"""Stands for a stream, in what the CPU does."""


@dataclass(frozen=True)
class TraceEntry:
    """One task of a stream's, one call of the CPU's, or one wait of the CPU's for a stream or an event."""

    action: Literal["launch", "record", "wait", "call", "sync"]
    name: str
    """A kernel, an event or a kind of call."""
    stream: int = 0
    call: int = 0
    """The number of the CPU's call that issued it. A graph's tasks have none, and follow its start."""
    operands: list[LaunchedTensor] = field(default_factory=list)
    addresses: list[int] = field(default_factory=list)
    ranks: int = 1
    is_replayed: bool = False
    source: str | None = None
    """The line that launched it, where that was asked for."""


@dataclass(frozen=True)
class Stretch:
    """A layer, or what comes before or after the layers."""

    entries: list[TraceEntry]
    load: Load
    count: int = 1
    """How many layers it stands for."""
    layer: int | None = None


class Span(NamedTuple):
    """When one entry runs, in microseconds from the start of the step."""

    entry: TraceEntry
    work: Work | None
    stretch: Stretch
    start: float
    end: float


def spans(trace: Sequence[Stretch], chip: Chip) -> Iterator[Span]:
    """The CPU and the device start together. A task waits for its call, stream and event, and the chip."""
    machine, clocks = Machine(chip), defaultdict[int, float](float)
    issued, events = defaultdict[int, float](float), defaultdict[str, tuple[float, int]](lambda: (0, CPU))
    for stretch, works in _with_work(trace):
        for entry, work in [*zip(stretch.entries, works, strict=True)] * stretch.count:
            stream = CPU if entry.action in ("call", "sync") else entry.stream
            start = clocks[stream] if stream == CPU else max(clocks[stream], issued[entry.call])
            if work:
                end = machine.run(work, start)
            elif entry.action == "call":
                end = issued[entry.call] = start + CPU_US[entry.name]
            elif entry.action == "sync":
                start = end = max(start, events[entry.name][0] if entry.name else clocks[entry.stream])
            elif entry.action == "record":
                events[entry.name] = (end := start + EVENT_US), stream
            else:
                recorded, where = events[entry.name]
                start = max(start, recorded)
                end = max(start + EVENT_US, recorded + BETWEEN_STREAMS_US * (where != stream))
            clocks[stream] = end
            yield Span(entry, work, stretch, start, end)


def _with_work(trace: Sequence[Stretch]) -> Iterator[tuple[Stretch, list[Work | None]]]:
    """A layer that stands for others finds in the L2 cache what it found the first time."""
    cache = L2()

    def work(entry: TraceEntry, load: Load) -> Work | None:
        if entry.action != "launch":
            return None
        cold = work_of(entry.name, entry.operands, load, entry.ranks)
        operands = [*zip(entry.addresses, entry.operands, strict=False)]
        return dataclasses.replace(cold, cached=cache.serve(cold, operands))

    for stretch in trace:
        yield stretch, [work(entry, stretch.load) for entry in stretch.entries]
