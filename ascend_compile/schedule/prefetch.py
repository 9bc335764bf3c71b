"""The rule `prefetch`: while a launch leaves the memory idle, fetches a later matmul's weight into the L2."""

import dataclasses
from collections import defaultdict

from ascend_compile.schedule.step import Launch, Prefetch, Schedule, Spot, StepGraph
from ascend_compile.timing.chips import CURVES, L2_BYTES, Chip, launch_us
from ascend_compile.timing.machine import BETWEEN_STREAMS_US, EVENT_US

_ALIGNMENT = 1 << 16
_ROOM = L2_BYTES * 2 // 3
"""For a prefetch, and for all that passes through the cache until its matmul."""


@dataclasses.dataclass
class _Window:
    """What is left of one launch's idle time, and of the cache's room since."""

    spot: Spot
    idle_us: float
    room: float = _ROOM


def prefetch(graph: StepGraph, chip: Chip, base: Schedule, share: float) -> Schedule:
    """Adds to `base`, and counts on this `share` of each idle time.

    No prefetch outlasts the launch that it starts with, since the next would have to share the memory.
    """
    curve, found, saved = CURVES["prefetch"], defaultdict[Spot, list[Prefetch]](list), 0.0
    rate, windows = chip.memory * curve.memory_share * share, list[_Window]()

    def fits(window: _Window) -> int:
        return int(min((window.idle_us - curve.fixed_us) * rate, window.room)) // _ALIGNMENT * _ALIGNMENT

    for launch in (each for each in graph.launches if each.spot not in base.moved):
        if launch.weight is not None and windows:
            window = max(windows, key=fits)
            nbytes = max(min(fits(window), launch.weight.nbytes), 0)
            warm = dataclasses.replace(launch.work, cached=min(nbytes, launch.work.nbytes))
            if (gain := launch_us(launch.work, chip) - launch_us(warm, chip) - 2 * EVENT_US) > 0:
                found[window.spot].append(Prefetch(launch.weight, nbytes))
                window.idle_us, saved = window.idle_us - curve.fixed_us - nbytes / rate, saved + gain
        for window in windows:
            window.room -= launch.work.nbytes
        windows = [window for window in windows if fits(window) > 0]
        windows += [_Window(launch.spot, _idle_us(launch, chip))] if launch.takes_an_event else []
    return dataclasses.replace(base, prefetches=dict(found), saved_us=saved)


def _idle_us(launch: Launch, chip: Chip) -> float:
    """A prefetch starts late, on its own stream. So does HCCL's kernel."""
    work, late = launch.work, 0 if launch.work.units == ("links",) else BETWEEN_STREAMS_US
    return launch_us(work, chip) - CURVES[work.curve].memory_us(work, chip) - late
