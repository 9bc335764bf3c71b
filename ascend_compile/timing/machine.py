"""What a chip's streams and its CPU share. `estimate` and the stand-in's clock both keep time by it."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from ascend_compile.timing.chips import CURVES, L2_BYTES, Chip, wait_us
from ascend_compile.timing.work import LaunchedTensor, Work

CpuCall = Literal["launch", "event", "replay", "update"]
CPU_US: dict[str, float] = {"launch": 41, "event": 12.1, "replay": 23.7, "update": 184}
"""The CPU's time for one call, with the Python round it. docs/estimate.md has each figure's source."""
EVENT_US, BETWEEN_STREAMS_US = 0.7, 3.0
"""Two guesses: what a record or a wait takes on its stream, and how much later another stream sees it."""
_MOST_BOOKINGS = 512


class _Calendar:
    """When one resource is taken. Launches may be booked in any order, and the first to book goes first."""

    def __init__(self) -> None:
        self._edges: list[float] = []
        """Each booking's start and then its end."""

    def book(self, start: float, length: float) -> float:
        """Takes the first free `length` from `start` on, in as many parts as need be, and gives its end."""
        edges = self._edges
        first = last = bisect.bisect_right(edges, start)
        now = start
        while last < len(edges) and (last % 2 or now + length > edges[last]):
            length -= 0 if last % 2 else edges[last] - now
            now, last = edges[last], last + 1
        edges[first:last] = [now + length] if first % 2 else [start, now + length]
        del edges[: -2 * _MOST_BOOKINGS]
        return now + length


class Machine:
    """One chip's cube cores, vector cores, memory and links."""

    def __init__(self, chip: Chip) -> None:
        self._chip, self._calendars = chip, defaultdict[str, _Calendar](_Calendar)

    def run(self, work: Work, ready: float, factor: float = 1) -> float:
        """When a launch ends whose stream is ready for it at `ready`. It takes `factor` times the usual."""
        curve, start = CURVES[work.curve], ready + wait_us(work)
        alone, moving = (factor * us(work, self._chip) for us in (curve.us, curve.memory_us))
        ends = [self._calendars[unit].book(start, alone) for unit in work.units]
        return max([*ends, self._calendars["memory"].book(start + alone - moving, moving)])


class L2:
    """Remembers the weights that were read or prefetched, until a cache's worth of other bytes has passed."""

    def __init__(self) -> None:
        self._passed = 0.0
        self._kept: dict[int, tuple[float, float]] = {}
        """By a weight's address: how many bytes had passed before it, and how many of its own came."""

    def serve(self, work: Work, operands: Sequence[tuple[int, LaunchedTensor]]) -> float:
        """The bytes of this launch's weight that the cache holds."""
        cached = 0.0
        if operands and (work.kind.endswith("matmul") or work.kind == "prefetch"):
            address, weight = max(operands, key=lambda operand: operand[1].nbytes)
            before, size = self._kept.get(address, (0, 0))
            cached = min(size, weight.nbytes, work.nbytes) if self._passed - before <= L2_BYTES else 0
            self._kept[address] = self._passed, weight.nbytes
        self._passed += work.nbytes - cached
        return cached
