"""Streams, which are queues of tasks, and the clock. A task holds addresses and scalars, never a tensor."""

import collections
import contextlib
import ctypes
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ascend_compile.frames import vllms_line
from ascend_compile.standin import settings
from ascend_compile.standin.cann.abi import INTERNAL_ERROR, DeviceError, handles, new, on_the_cpu, put
from ascend_compile.standin.cann.clock import Clock, TimedLaunch, is_tracing, trace
from ascend_compile.timing.machine import BETWEEN_STREAMS_US, EVENT_US, CpuCall
from ascend_compile.timing.work import LaunchedTensor

STREAM_IS_CAPTURED = 107027
_SECONDS_TO_WAIT_FOR_A_RANK = 600


@dataclass(eq=False)
class Task:
    """One piece of work on a stream."""

    name: str
    run: Callable[["Stream"], object] | None = None
    is_ready: Callable[[], bool] | None = None
    launches: int = 0
    waits_for: "Callable[[], Stream | None] | None" = None
    """The stream that will make it ready, where that is known."""
    involves_ranks: bool = False
    is_captured: bool = False
    cpu_call: CpuCall | None = None
    """What the CPU must do to issue it, unless that is part of another task's call."""
    issued: tuple[int, float] = 0, 0
    """The number of the call that issued it, and when that ended."""


@dataclass(eq=False)
class Stream:
    """A queue of tasks, with its own clock."""

    queue: collections.deque[Task] = field(default_factory=collections.deque)
    clock: float = 0.0
    """When its latest task ended, in microseconds."""
    diverted: list[Task] | None = None
    """Where its tasks go instead of the queue, in a capture or an update."""
    capture: object = None
    number: int = field(default_factory=itertools.count().__next__)
    is_urgent: bool = False
    """Other ranks wait for its queue, so it cannot wait for this rank's CPU."""


class _Device:
    """The streams of this process."""

    def __init__(self) -> None:
        self.default_stream = Stream()
        self.busy: dict[Stream, None] = {}
        self.capturing_threads: dict[object, int] = {}
        self.clock, self.latest_call, self.latest_end = Clock(), 0, 0.0
        self.fault: DeviceError | None = None
        self.lock = threading.RLock()


device = _Device()
news_from_ranks = threading.Condition()


def kernel_task(
    name: str,
    compute: Callable[[], int | None] | None,
    operands: Sequence[tuple[int, LaunchedTensor]] = (),
    ranks: int = 1,
) -> Task:
    """One launch, with its tensors. `compute` may return the bytes that it really moved."""
    launch, source = TimedLaunch(name, operands, ranks), vllms_line() if settings.notes_sources() else None

    def run(stream: Stream) -> None:
        stream.clock = device.clock.end_of(launch, stream.clock, compute() if compute else None)
        if is_tracing():
            _trace("launch", name, task, stream, source=source, **launch.described())

    task = Task(name, run, launches=1, cpu_call="launch")
    return task


@dataclass(eq=False)
class Signal:
    """When an event was set, and by which stream."""

    time: float | None = None
    setter: int = 0
    name: str = field(default_factory=map(str, itertools.count()).__next__)

    def setting(self, also: Callable[[], object] = tuple) -> Task:
        def run(stream: Stream) -> None:
            stream.clock += EVENT_US
            self.time, self.setter = stream.clock, stream.number
            _trace("record", self.name, task, stream)
            also()

        task = Task("record an event", run, cpu_call="event")
        return task

    def waiting(self, is_set: Callable[[], bool], setter: Callable[[], Stream | None] | None = None) -> Task:
        def run(stream: Stream) -> None:
            seen = (self.time or 0) + BETWEEN_STREAMS_US * (self.setter != stream.number)
            stream.clock = max(stream.clock + EVENT_US, seen)
            _trace("wait", self.name, task, stream)

        task = Task("wait for an event", run, is_set, waits_for=setter, cpu_call="event")
        return task


def _trace(action: str, name: str, task: Task, stream: Stream, **facts: object) -> None:
    trace(action, name, stream=stream.number, call=task.issued[0], is_replayed=task.is_captured, **facts)


def start(stream: Stream | None, tasks: Iterable[Task]) -> None:
    """Submits the tasks, and logs those that are launches."""
    for i, task in enumerate(tasks):
        if task.launches:
            settings.log(task.name)
        task.cpu_call = None if i else task.cpu_call
        submit(stream, task)


@contextlib.contextmanager
def status_is_ignored() -> Iterator[None]:
    """Surrounds a call whose caller drops its status. As on a device, the CPU's next wait fails."""
    try:
        yield
    except Exception as error:
        if not device.fault:  # not every wait passes the message on
            print(f"stand-in NPU: {error}", file=sys.stderr)
            device.fault = DeviceError(str(error), getattr(error, "code", INTERNAL_ERROR))


def submit(stream: Stream | None, task: Task) -> None:
    stream = stream or device.default_stream
    if stream.diverted is not None:
        task.is_captured = True
        if stream.capture and task.cpu_call:
            device.clock.call(task.cpu_call)
        stream.diverted.append(task)
        return
    with device.lock:
        device.latest_call = device.clock.call(task.cpu_call) if task.cpu_call else device.latest_call
        task.issued = device.latest_call, device.clock.cpu
        enqueue(stream, [task])
        stream.is_urgent |= task.involves_ranks
        if settings.streams_run_late():
            run_urgent_streams()
        else:
            _run_until(lambda: not device.busy)


def enqueue(stream: Stream, tasks: Iterable[Task], first: bool = False) -> None:
    if first:
        stream.queue.extendleft(reversed(list(tasks)))
    else:
        stream.queue.extend(tasks)
    if stream.queue:
        device.busy[stream] = None


def run_urgent_streams() -> None:
    with device.lock:
        for stream in [stream for stream in device.busy if stream.is_urgent]:
            _run_until(lambda stream=stream: not stream.queue, stream)  # type: ignore[misc]


def _step(stream: Stream) -> bool:
    if not stream.queue or (stream.queue[0].is_ready and not stream.queue[0].is_ready()):
        return False
    task = stream.queue.popleft()
    stream.clock = max(stream.clock, task.issued[1])
    try:
        if task.run:
            task.run(stream)
    except DeviceError as refusal:
        raise DeviceError(f"{task.name} refuses its arguments: {refusal}", refusal.code) from refusal
    except Exception as error:
        raise DeviceError(
            f"{task.name} failed: {''.join(traceback.format_exception(error, limit=-4))}"
        ) from error
    finally:
        device.latest_end = max(device.latest_end, stream.clock)
        if not stream.queue:
            stream.is_urgent = False
            del device.busy[stream]
    return True


def _run_until(is_done: Callable[[], bool], wanted: Stream | None = None) -> bool:
    """Runs `wanted` as far as it can go, and of the other streams as little as it must."""
    with device.lock, on_the_cpu():
        while not is_done():
            if not any(map(_step, _in_order_of_need(wanted))):
                return False
    return True


def _in_order_of_need(stream: Stream | None) -> Iterable[Stream]:
    seen = []
    while stream and stream.queue and stream not in seen:
        yield stream
        seen.append(stream)
        waits_for = stream.queue[0].waits_for
        stream = waits_for() if waits_for else None
    yield from (
        list(device.busy) if settings.streams_run_late() else sorted(device.busy, key=lambda s: s.clock)
    )


def wait_until(is_done: Callable[[], bool], wanted: Stream | None = None) -> None:
    """The CPU waits. CANN allows no wait of any kind during a capture."""
    if threading.get_ident() in device.capturing_threads.values():
        raise DeviceError("the CPU waits for the device during a capture", STREAM_IS_CAPTURED)
    for _ in range(_SECONDS_TO_WAIT_FOR_A_RANK * 100):
        with device.lock:
            if fault := device.fault:
                device.fault = None
                raise fault
            if _run_until(is_done, wanted):
                return
            heads = [stream.queue[0] for stream in device.busy]
        if not any(head.involves_ranks for head in heads):
            break
        with news_from_ranks:
            news_from_ranks.wait(0.01)
    raise DeviceError(f"deadlock: the CPU waits, and so does every stream: {[head.name for head in heads]}")


def poll(is_done: Callable[[], bool], wanted: Stream | None) -> bool:
    """The CPU asks whether work has ended. It may ask for ever, so late streams must make way."""
    return _run_until(is_done, wanted)


def finish(stream: Stream | None) -> None:
    wanted = stream or device.default_stream
    wait_until(lambda: not wanted.queue, wanted)
    device.clock.cpu = max(device.clock.cpu, wanted.clock)
    trace("sync", "", stream=wanted.number)


def finish_all() -> None:
    wait_until(lambda: not device.busy)
    device.clock.cpu = max(device.clock.cpu, device.latest_end)


@handles("aclrtCreateStreamWithConfig")
def aclrtCreateStream(out: int) -> None:
    put(out, new(Stream()))


@handles()
def aclrtSynchronizeStream(stream: Stream | None) -> None:
    finish(stream)
    settings.log("aclrtSynchronizeStream")


@handles()
def aclrtSynchronizeStreamWithTimeout(stream: Stream | None) -> None:
    finish(stream)
    settings.log("aclrtSynchronizeStreamWithTimeout")


@handles("aclrtSynchronizeDevice")
def aclrtSynchronizeDeviceWithTimeout() -> None:
    finish_all()
    settings.log("aclrtSynchronizeDeviceWithTimeout")


@handles()
def aclrtStreamQuery(stream: Stream | None, out: int) -> None:
    wanted = stream or device.default_stream
    put(out, not poll(lambda: not wanted.queue, wanted), ctypes.c_int32)
