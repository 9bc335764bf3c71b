"""The device's clock, which is the time model of `ascend-compile estimate`, and the trace that it reads."""

import dataclasses
import functools
import json
import os
import random
from collections.abc import Sequence

from ascend_compile.standin import settings
from ascend_compile.timing.chips import CHIPS
from ascend_compile.timing.machine import CPU_US, L2, CpuCall, Machine
from ascend_compile.timing.trace import TraceEntry
from ascend_compile.timing.work import LaunchedTensor, Work, work_of

_JITTER_US = 400
"""With a noise of 1, the CPU's calls are late by this much on average."""


class Clock:
    """The time of one process's CPU and chip, in microseconds."""

    def __init__(self) -> None:
        self.cpu, self._calls, self._drift = 0.0, 0, 1.0
        self._l2, self._random = L2(), random.Random(0)

    @functools.cached_property
    def _machine(self) -> Machine:
        return Machine(CHIPS.get(settings.chip(), CHIPS["A2"]))  # a chip that it lacks keeps an A2's time

    def call(self, kind: CpuCall) -> int:
        """The CPU makes a call. This gives its number."""
        self.cpu += CPU_US[kind] * (settings.launch_slowdown() if kind == "launch" else 1)
        self.cpu += settings.noise() * _JITTER_US * self._random.expovariate(1) ** 2 / 2
        self._calls += 1
        trace("call", kind, call=self._calls)
        return self._calls

    def drift(self) -> None:
        """Noise that each launch had to itself would average out, so all share one factor until the next."""
        self._drift = self._random.lognormvariate(0, settings.noise())

    def end_of(self, launch: "TimedLaunch", ready: float, really_moved: int | None) -> float:
        work = dataclasses.replace(launch.work, nbytes=really_moved) if really_moved else launch.work
        if cached := self._l2.serve(work, launch.operands):
            work = dataclasses.replace(work, cached=cached)
        return self._machine.run(work, ready, settings.slowdown(launch.kernel) * self._drift)


@dataclasses.dataclass(frozen=True)
class TimedLaunch:
    """What is known of a launch without running it."""

    kernel: str
    operands: Sequence[tuple[int, LaunchedTensor]] = ()
    """Each with its address."""
    ranks: int = 1

    @functools.cached_property
    def work(self) -> Work:
        return work_of(self.kernel, [operand for _, operand in self.operands], ranks=self.ranks)

    def described(self) -> dict[str, object]:
        addresses, operands = ([pair[i] for pair in self.operands] for i in range(2))
        return {"operands": operands, "addresses": addresses, "ranks": self.ranks}


def bytes_at(*places: tuple[int, int]) -> list[tuple[int, LaunchedTensor]]:
    """The operands of a launch that has no tensors, from each address and size."""
    return [(address, LaunchedTensor((size,), 1)) for address, size in places]


def is_tracing() -> bool:
    return "NULL_NPU_TRACE" in os.environ


def trace(action: str, name: str, **facts: object) -> None:
    """One line of JSON for each `TraceEntry`. A capture runs nothing, and a replay runs it all."""
    if is_tracing():
        entry = TraceEntry(action, name, **facts)  # type: ignore[arg-type]
        with settings.trace_path().open("a") as file:
            print(json.dumps(dataclasses.asdict(entry)), file=file)
