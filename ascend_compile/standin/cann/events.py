"""Events, by which streams and the CPU wait for each other and read the clock."""

import ctypes
import operator
from collections import defaultdict
from dataclasses import dataclass

from ascend_compile.standin import settings
from ascend_compile.standin.cann.abi import DeviceError, handles, int32, new, put, require
from ascend_compile.standin.cann.clock import trace
from ascend_compile.standin.cann.graphs import Capture, Mark
from ascend_compile.standin.cann.streams import Signal, Stream, Task, device, poll, submit, wait_until

_EXTERNAL, _EVENT_IS_CAPTURED, _DEPENDS_ON_UNCAPTURED_WORK = 0x20, 107028, 107024
_QUERIES_BEFORE_WORK_ENDS = 50
_words: dict[int, Signal] = defaultdict(Signal)


@dataclass
class Event:
    """A point in a stream, which others can wait for."""

    is_external: bool
    """An external event is a flag on the device, which a graph and a stream outside it can share."""
    mark: Mark | None = None
    """Its latest record."""


@handles("aclrtCreateEventExWithFlag")
def aclrtCreateEventWithFlag(out: int, flag: int32) -> None:
    is_external = bool(flag & _EXTERNAL)
    put(out, new(Event(is_external, Mark() if is_external else None)))


@handles()
def aclrtRecordEvent(event: Event, given: Stream | None) -> None:
    stream = given or device.default_stream
    if not (event.is_external and event.mark):
        event.mark = (
            stream.capture.mark(stream) if isinstance(stream.capture, Capture) else Mark(stream=stream)
        )
    submit(stream, event.mark.setting())


@handles()
def aclrtResetEvent(event: Event, stream: Stream | None) -> None:
    if mark := event.is_external and event.mark:
        submit(stream, Task("reset an event", lambda stream: setattr(mark, "time", None)))


@handles()
def aclrtStreamWaitEvent(given: Stream | None, event: Event) -> None:
    stream, mark = given or device.default_stream, event.mark
    if not mark:
        return
    if mark.capture and mark.capture.is_open:
        mark.capture.join(stream, mark)
    elif stream.capture and not event.is_external:
        raise DeviceError("a capture waits for work from outside it", _DEPENDS_ON_UNCAPTURED_WORK)
    elif mark.capture:
        return  # it was recorded in a graph, and has no time of its own
    submit(stream, mark.wait())


@handles()
def aclrtValueWait(address: int, value: int, how: int32, stream: Stream | None) -> None:
    """torch_npu makes an external event of a word in device memory, where CANN has this call."""
    test, word = (operator.ge, operator.eq)[how], ctypes.c_uint64.from_address(address)
    submit(stream, _words[address].waiting(lambda: test(word.value, value)))


@handles()
def aclrtValueWrite(address: int, value: int, flag: int32, stream: Stream | None) -> None:
    submit(stream, (_words[address] if value else Signal()).setting(lambda: put(address, value)))


@handles()
def aclrtSynchronizeEvent(event: Event) -> None:
    if mark := _uncaptured(event):
        wait_until(mark.is_reached, mark.stream)
        device.clock.cpu = max(device.clock.cpu, mark.time or 0)
        trace("sync", mark.name)
    settings.log("aclrtSynchronizeEvent")


@handles()
def aclrtQueryEventStatus(event: Event, out: int) -> None:
    mark = _uncaptured(event)
    if mark and not mark.is_reached():
        mark.queries += 1
        if mark.queries > _QUERIES_BEFORE_WORK_ENDS:
            poll(mark.is_reached, mark.stream)
    put(out, not mark or mark.is_reached(), ctypes.c_int32)


@handles()
def aclrtEventElapsedTime(out: int, start: Event, end: Event) -> None:
    first, last = (mark.time if (mark := _uncaptured(event)) else None for event in (start, end))
    require(first is not None and last is not None, "both events must have been recorded and reached")
    put(out, ((last or 0) - (first or 0)) / 1000, ctypes.c_float)


def _uncaptured(event: Event) -> Mark | None:
    if not (event.mark and event.mark.capture):
        return event.mark
    if event.mark.capture.is_open:
        raise DeviceError("the CPU asks after an event that is being captured", _EVENT_IS_CAPTURED)
    return None


@handles()
def aclrtQueryEventWaitStatus(event: Event, out: int) -> None:
    put(out, 0, ctypes.c_int32)  # complete
