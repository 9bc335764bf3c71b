"""The rule `overlap`: runs a branch of the step on a second stream, beside launches that it does not need."""

import itertools
from collections.abc import Iterable, Sequence

from ascend_compile.schedule.step import Launch, Schedule, Spot, StepGraph
from ascend_compile.timing.chips import Chip
from ascend_compile.timing.machine import BETWEEN_STREAMS_US, EVENT_US, Machine

_LEAST_GAIN_US, _FURTHEST_BACK = 3, 40


def overlap(graph: StepGraph, chip: Chip) -> Schedule:
    """One branch runs at a time. Collectives stay on the forward's stream, in their order."""
    launches, forks, moved, saved = graph.launches, set[Spot](), set[Spot](), 0.0
    free = start = 0
    while start < len(launches):
        earliest = max(max(graph.order.predecessors(start)) + 1, free, start - _FURTHEST_BACK)
        fork = next((i for i in range(earliest, start) if launches[i].takes_an_event), start)
        ends = _ends(graph, fork, start) if fork < start else ()
        gains = ((_gain(launches[fork:start], launches[start:end], chip), end) for end in ends)
        gain, end = max(gains, default=(0, start))
        if gain < _LEAST_GAIN_US:
            start += 1
            continue
        forks.add(launches[fork].spot)
        moved.update(each.spot for each in launches[start:end])
        saved, free, start = saved + gain, end, end
    return Schedule(forks, moved, saved_us=saved)


def _ends(graph: StepGraph, fork: int, start: int) -> Iterable[int]:
    """Where a branch from `start` could end, if it is to need nothing from `fork` on."""

    def fits(i: int) -> bool:
        launch, is_free = graph.launches[i], all(not fork <= n < start for n in graph.order.predecessors(i))
        return launch.is_movable and is_free and all(maker >= start for maker in launch.updates)

    return (i + 1 for i in itertools.takewhile(fits, range(start, len(graph.launches))))


def _gain(passed: Sequence[Launch], branch: Sequence[Launch], chip: Chip) -> float:
    def end(machine: Machine, launches: Iterable[Launch], now: float) -> float:
        for launch in launches:
            now = machine.run(launch.work, now)
        return now

    shared, hop = Machine(chip), EVENT_US + BETWEEN_STREAMS_US
    side_by_side = max(end(shared, passed, EVENT_US) + EVENT_US, end(shared, branch, hop) + hop)
    return end(Machine(chip), [*passed, *branch], 0) - side_by_side
