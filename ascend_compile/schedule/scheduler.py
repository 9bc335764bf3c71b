"""Makes a forward's launches as a schedule wants them. A wrong schedule can cost time, but never a result.

A launch moves to the second stream only if nothing since the fork has written to what it reads, and if it
writes only to that stream's own memory. The first launch that conflicts with it waits for it.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from ascend_compile.devices.base import Device
from ascend_compile.graph_capture.observer import tensors_in
from ascend_compile.schedule.step import Call, Launcher, Schedule

_Extents = set[tuple[int, int]]
"""Each from an address up to another. Two storages may lie in the same memory."""


class Scheduler(Launcher):
    """Is made on the stream that the forward will run on."""

    def __init__(self, schedule: Schedule, device: Device) -> None:
        super().__init__()
        self._schedule, self._device = schedule, device
        self._streams = torch.get_device_module(device.torch_device)
        self._own, (self._second, self._fetching) = self._streams.current_stream(), device.side_streams
        self._fork: torch.Event | None = None
        self._since_the_fork, self._reads, self._writes = _Extents(), _Extents(), _Extents()
        """What the forward's stream has written, and what the second has read and written since a join."""
        self._inputs: list[UntypedStorage] = []
        self._results: list[UntypedStorage] = []
        """The allocator would hand either out again on its own stream, while the other still uses it."""
        self._collectives, self._has_fetched = 0, False

    def launch(self, call: Call, run: Callable[[], object]) -> object:
        if self._streams.current_stream() != self._own:
            self.barrier()
            return run()
        if call.takes_an_event:
            self._start_beside(call)
        reads, writes = _extents(call.reads), _extents(call.writes)
        is_free = self._fork and writes <= self._writes and not _meet(reads, self._since_the_fork)
        if is_free and call.spot in self._schedule.moved and call.is_movable:
            return self._on_the_second_stream(call, run)
        if _meet(reads | writes, self._writes) or _meet(writes, self._reads):
            self._join()
        result = run()
        self._collectives += call.spot.kernel.startswith("c10d::")
        if self._fork:
            self._since_the_fork |= writes | (_extents(tensors_in(result)) - reads)
        return result

    def barrier(self) -> None:
        self._join()
        self._fork = None

    def note_record(self) -> None:
        self._join()

    def note_wait(self) -> None:
        self._collectives = max(self._collectives - 1, 0)

    def finish(self) -> None:
        self.barrier()
        self._results = []
        if self._has_fetched:
            self._own.wait_stream(self._fetching)
            self._has_fetched = False

    def _start_beside(self, call: Call) -> None:
        prefetches = self._schedule.prefetches.get(call.spot, ())
        forks = call.spot in self._schedule.forks and not self._collectives  # one may still be writing
        if not (prefetches or forks):
            return
        event = self._own.record_event()
        if prefetches:
            self._fetching.wait_event(event)
            with self._streams.stream(self._fetching):
                for weight, nbytes in prefetches:
                    self._device.prefetch(weight, nbytes)
            self._has_fetched = True
        if forks:
            self._join()
            self._fork, self._since_the_fork = event, set()
            self._release_what_only_we_hold()

    def _on_the_second_stream(self, call: Call, run: Callable[[], object]) -> object:
        if self._fork and not self._writes:
            self._second.wait_event(self._fork)
        with self._streams.stream(self._second):
            result = run()
        reads = _extents(call.reads)
        fresh = [x for x in tensors_in(result) if not _extents([x]) <= reads]
        self._reads, self._writes = self._reads | reads, self._writes | _extents(fresh)
        self._inputs += [x.untyped_storage() for x in call.reads]
        self._results += [x.untyped_storage() for x in fresh]
        return result

    def _join(self) -> None:
        if self._reads or self._writes:
            self._own.wait_stream(self._second)
        self._reads, self._writes, self._inputs = set(), set(), []

    def _release_what_only_we_hold(self) -> None:
        """Every use of those lies before the fork, which the second stream's next launch waits for."""
        weak, self._results = [*map(StorageWeakRef, self._results)], []
        self._results = still_there(weak)


def still_there(storages: Iterable[StorageWeakRef]) -> list[UntypedStorage]:
    return [UntypedStorage._new_with_weak_ptr(each.cdata) for each in storages if not each.expired()]


def _extents(tensors: Iterable[Tensor]) -> _Extents:
    storages = (x.untyped_storage() for x in tensors if x.numel())
    return {(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages}


def _meet(these: _Extents, those: _Extents) -> bool:
    return any(
        start < other_end and other_start < end for start, end in these for other_start, other_end in those
    )
