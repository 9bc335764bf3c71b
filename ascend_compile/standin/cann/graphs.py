"""Capture and replay. A graph is the tasks of its streams, with the addresses and scalars that they had."""

import ctypes
import itertools
import threading
from dataclasses import dataclass, field

from ascend_compile.standin import settings
from ascend_compile.standin.cann.abi import DeviceError, handles, new, put, require
from ascend_compile.standin.cann.streams import (
    STREAM_IS_CAPTURED,
    Signal,
    Stream,
    Task,
    device,
    enqueue,
    start,
    submit,
)

_OUT_OF_STREAMS, _STREAM_NOT_JOINED = 207008, 107025
_captures = itertools.count()


@dataclass(eq=False)
class Mark(Signal):
    """One record of an event: a point in a stream that others can wait for."""

    stream: Stream | None = None
    capture: "Capture | None" = None
    after: dict[Stream, int] = field(default_factory=dict)
    """In a capture, how many of each stream's launches lie before it."""
    queries: int = 0

    def is_reached(self) -> bool:
        return self.time is not None

    def wait(self) -> Task:
        return self.waiting(self.is_reached, lambda: self.stream)


class Capture:
    """A graph. Streams that join it keep their own lanes, so a replay can still run one of them late."""

    def __init__(self, origin: Stream, number: int) -> None:
        self.origin, self.is_open, self.handle, self.number = origin, True, new(self), number
        self.lanes: dict[Stream, list[Task]] = {}
        self._marks: list[tuple[Mark, Stream]] = []
        self._seen: dict[Stream, dict[Stream, int]] = {}
        self._add(origin)

    def mark(self, stream: Stream) -> Mark:
        mark = Mark(capture=self, after={**self._seen[stream], stream: _launches(self.lanes[stream])})
        self._marks.append((mark, stream))
        return mark

    def join(self, stream: Stream, mark: Mark) -> None:
        if stream not in self.lanes:
            require(not stream.capture, "a stream cannot be in two captures")
            self._add(stream)
        seen = self._seen[stream]
        seen |= {other: max(count, seen.get(other, 0)) for other, count in mark.after.items()}

    def close(self) -> None:
        self.is_open = False
        for stream in self.lanes:
            stream.capture = stream.diverted = None
        sides = self.lanes.keys() - {self.origin}
        if any(self._seen[self.origin].get(side, 0) < _launches(self.lanes[side]) for side in sides):
            raise DeviceError("a stream that joined the capture was never waited for", _STREAM_NOT_JOINED)
        tasks = [task for lane in self.lanes.values() for task in lane]
        self._involves_ranks = any(task.involves_ranks for task in tasks)

    def replay(self) -> Task:
        return Task("replay", self._start, involves_ranks=self._involves_ranks)

    def _add(self, stream: Stream) -> None:
        stream.capture, self._seen[stream] = self, {}
        stream.diverted = self.lanes[stream] = []

    def _start(self, stream: Stream) -> None:
        device.clock.drift()
        runners = {lane: Stream(clock=stream.clock, number=lane.number) for lane in self.lanes}
        runners[self.origin] = stream
        for mark, lane in self._marks:
            mark.time, mark.stream = None, runners[lane]
        for lane, tasks in self.lanes.items():
            # A side lane may end with a wait or a record that nothing needs. It must not outlive the replay.
            needed = tasks if lane is self.origin else tasks[: self._needed_length(tasks)]
            enqueue(runners[lane], needed, first=True)

    @staticmethod
    def _needed_length(tasks: list[Task]) -> int:
        return max((i + 1 for i, task in enumerate(tasks) if not task.is_ready), default=0)


@dataclass(eq=False)
class TaskGroup:
    """Captured launches whose arguments an update replaces."""

    tasks: list[Task]

    def start(self, stream: Stream) -> None:
        # They are read only now, so an update that the CPU issued after the replay is still seen.
        enqueue(stream, self.tasks, first=True)


_updating: dict[Stream, TaskGroup] = {}


def _launches(tasks: list[Task]) -> int:
    return sum(task.launches for task in tasks)


@handles()
def aclmdlRICaptureBegin(stream: Stream) -> None:
    if stream.capture:
        raise DeviceError("the stream is being captured already", STREAM_IS_CAPTURED)
    if (number := next(_captures)) >= settings.max_graphs():
        raise DeviceError("stream resources are insufficient", _OUT_OF_STREAMS)
    device.capturing_threads[Capture(stream, number)] = threading.get_ident()
    settings.log("aclmdlRICaptureBegin")


@handles()
def aclmdlRICaptureGetInfo(stream: Stream | None, status: int, out: int) -> None:
    capture = (stream or device.default_stream).capture
    put(status, bool(capture), ctypes.c_int32)
    put(out, capture.handle if isinstance(capture, Capture) else 0)


@handles()
def aclmdlRIGetId(capture: Capture, out: int) -> None:
    put(out, capture.number, ctypes.c_uint32)


@handles()
def aclmdlRICaptureEnd(stream: Stream, out: int) -> None:
    capture = stream.capture
    if not isinstance(capture, Capture) or capture.origin is not stream:
        raise DeviceError("no capture began on this stream")
    del device.capturing_threads[capture]
    put(out, capture.handle)
    settings.log("aclmdlRICaptureEnd")
    capture.close()


@handles()
def aclmdlRIExecuteAsync(graph: Capture, stream: Stream | None) -> None:
    if (stream or device.default_stream).capture:
        raise DeviceError("a replay during a capture", STREAM_IS_CAPTURED)
    settings.log("aclmdlRIExecuteAsync")
    begin = Signal().setting()  # so that a trace shows the graph wait for its call
    begin.cpu_call = "replay"
    start(stream, [begin, graph.replay()])


@handles()
def aclmdlRICaptureTaskGrpBegin(stream: Stream) -> None:
    require(stream.capture, "a task group outside a capture")
    stream.diverted = []
    settings.log("aclmdlRICaptureTaskGrpBegin")


@handles()
def aclmdlRICaptureTaskGrpEnd(stream: Stream, out: int) -> None:
    assert isinstance(stream.capture, Capture) and stream.diverted is not None
    group, stream.diverted = TaskGroup(stream.diverted), stream.capture.lanes[stream]
    submit(stream, Task("a task group", group.start, launches=_launches(group.tasks)))
    put(out, new(group))
    settings.log("aclmdlRICaptureTaskGrpEnd")


@handles()
def aclmdlRICaptureTaskUpdateBegin(stream: Stream, group: TaskGroup) -> None:
    stream.diverted, _updating[stream] = [], group
    settings.log("aclmdlRICaptureTaskUpdateBegin")


@handles()
def aclmdlRICaptureTaskUpdateEnd(stream: Stream) -> None:
    group, tasks, stream.diverted = _updating.pop(stream), stream.diverted or [], None
    before, after = ([task.name for task in some] for some in (group.tasks, tasks))
    require(before == after, f"an update must launch what was captured: {before} became {after}")
    submit(stream, Task("update a task group", lambda _: setattr(group, "tasks", tasks), cpu_call="update"))
    settings.log("aclmdlRICaptureTaskUpdateEnd")


# A super kernel joins a graph's launches and changes no result, so these only check their order.


@handles()
def aclskScopeBegin(name: str, stream: Stream | None) -> None:
    settings.log("aclskScopeBegin")


@handles()
def aclskScopeEnd(name: str, stream: Stream | None) -> None:
    settings.log("aclskScopeEnd")


@handles()
def aclskOptimize(graph: Capture) -> None:
    require(not graph.is_open, "the graph is still being captured")
    settings.log("aclskOptimize")
