"""Runs a forward as it is, and records it."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ascend_compile.frames import is_generated, traced_line
from ascend_compile.frontends.capture.following.follower import (
    Crossing,
    Follower,
    Treatment,
    value_of,
    watched,
)
from ascend_compile.frontends.capture.following.ordering import Ordering
from ascend_compile.frontends.capture.following.tails import TailFinder, is_collective
from ascend_compile.frontends.capture.record import Fence, Origin, Record, Ref, Step, Surroundings
from ascend_compile.graph_capture.observer import is_copy_onto_itself, storage_id, tensors_in
from ascend_compile.ops.effects import CallArgs, CallKwargs, only_allocates
from ascend_compile.vendor.table import written_arguments

_NEW_ERA = (Crossing.STREAM, Crossing.SWITCH, Crossing.BREAK, Crossing.PIECE)


class Rehearsal(Follower):
    """Fills `record`. `is_source(path, is_inside_an_op)` picks the frame that a step is said to come from."""

    def __init__(
        self,
        device_type: str,
        treatment: Callable[[object], Treatment],
        is_source: Callable[[str, bool], bool],
        tokens: int,
        attributes: Collection[int],
    ) -> None:
        """`attributes` has the ids of the tensors that modules hold beside their parameters."""
        super().__init__(device_type, treatment)
        self.record = Record((tokens, tokens))
        self._is_source, self._attributes = is_source, attributes
        self._buffers: dict[int, int] = {}
        self._makers: dict[int, tuple[int, int]] = {}
        """For each storage that a step allocated, that step and its result."""
        self._exposed: set[int] = set()
        self._unnamed: set[int] = set()
        """The storages that Python reaches by a name that no op gave it, such as `.data`."""
        self._is_result = self._era_ends = self._epoch_ends = False
        self._ordering, self._tails = Ordering(), TailFinder()
        self._shared: dict[Hashable, Any] = {}
        """Equal layouts and origins are kept once, because every size's record stays until its capture."""

    def note_storage_read(self, tensor: Tensor) -> None:
        self._note_unnamed(self._storage(tensor))

    def note_watched_call(self) -> None:
        self.record.needs_watching = True

    def _watching(self) -> contextlib.AbstractContextManager[None]:
        return watched()

    def _note_fence(self, name: str, crossing: Crossing, tensors: Sequence[Tensor], is_sealed: bool) -> None:
        record, storages = self.record, [*map(self._storage, tensors)]
        for tensor, storage in zip(tensors, storages, strict=True):
            if ref := self._ref_of(tensor):
                (record.lent if crossing is Crossing.BREAK else record.escaped).add(ref.value)
            else:
                self._note_unnamed(storage)
        self._exposed.update(storages)
        self._tails.note_fence(tensors, crossing in (Crossing.BREAK, Crossing.PIECE))
        self._era_ends |= crossing in _NEW_ERA
        self._epoch_ends |= crossing in _NEW_ERA or not is_sealed
        record.needs_watching |= crossing is Crossing.SWITCH
        if crossing is Crossing.STREAM:
            self._ordering.note_call()
        self._ordering.note_use(self._stream, storages, ())
        # A break is crossed once for each tensor that it borrows, and then once to be made.
        if crossing in (Crossing.OP, Crossing.KERNEL) or (crossing is Crossing.BREAK and not tensors):
            record.fences.append(Fence(name, crossing.value, self._origin()))

    def _step(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, tensors: list[Tensor]) -> object:
        record, call = self.record, self._call(op, args, kwargs)
        if is_copy_onto_itself(op, args):
            record.idle.add(len(record.steps))
        result, self._is_result = op(*args, **kwargs), True
        step, self._is_result = Step._make((*call, self._encode(result))), False
        self._tails.note_step(len(record.steps), step, args, kwargs, tensors, result)
        record.steps.append(step)
        record.origins.append(self._origin())
        self._has_steps = True
        reads = {*map(self._storage, tensors)}
        writes = {*map(self._storage, tensors_in(result))} - reads
        writes.update(map(self._storage, tensors_in(written_arguments(op, args, kwargs))))
        if writes and not only_allocates(op):
            self._ordering.note_step(self._stream, reads, writes)
        return result

    def _has_run(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, result: object) -> None:
        if is_collective(op):
            self._tails.note_collective(op, args, self._stream)

    def _meet(self, ref: Ref, tensor: Tensor) -> None:
        value, storage = value_of(tensor), self._storage(tensor)
        if not self._is_result:
            self._note_unnamed(storage)
        elif storage not in self._buffers:
            self._makers[storage] = len(self.record.steps), ref.value
        if storage in self._makers:
            value = value._replace(offset=tensor.storage_offset())
        self.record.values.append(self._shared.setdefault(value, value))
        self.record.buffers.append(self._buffers.setdefault(storage, ref.value))
        if isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._attributes:
            self.record.weights[ref.value] = tensor

    def _note_unnamed(self, storage: int) -> None:
        """A name that comes after a fence had the memory is taken to be that fence's. The trial run tells."""
        if storage in self._makers and storage not in self._exposed:
            self._unnamed.add(storage)

    def _close(self) -> None:
        era, epoch, _ = self.record.settings[-1] if self.record.settings else (0, 0, 0)
        self.record.settings.append(
            Surroundings(era + self._era_ends, epoch + self._epoch_ends, self._stream)
        )
        self._era_ends = self._epoch_ends = False

    def _finish(self) -> None:
        self._ordering.finish()
        record = self.record
        record.kept = {ref.value for ref, weak, _ in self._known.values() if not weak.expired()}
        record.exposed = {self._buffers[storage] for storage in self._exposed & self._buffers.keys()}
        names = Counter(place[0] for _, weak, place in self._known.values() if not weak.expired())
        for storage in self._makers:
            if not self._storages[storage].expired() and _tensors_on(storage) > names[storage]:
                self._note_unnamed(storage)
        for step, value in map(self._makers.__getitem__, self._unnamed):
            record.cuts.add(step)
            record.kept.add(value)
        if record.cuts:
            self._cut()
        else:
            record.tails = self._tails.tails(lambda storage: not self._storages[storage].expired())

    def _cut(self) -> None:
        """A name that we never saw cannot be given a plan's result, so its memory is real from the start."""
        record, settings, last = self.record, list[Surroundings](), None
        for i, step in enumerate(record.steps):
            if step.segment != last or i - 1 in record.cuts:
                settings.append(record.settings[last := step.segment])
            record.steps[i] = step._replace(segment=len(settings) - 1)
        record.settings = settings

    def _origin(self) -> Origin:
        frame: FrameType | None = sys._getframe(3)
        is_inside, place = self._inside is not None, None
        while frame and not is_generated(frame):
            if self._is_source(path := frame.f_code.co_filename, is_inside):
                place = path, frame.f_lineno
                break
            frame = frame.f_back
        origin = Origin(place, self._inside, traced_line(frame) if frame and not place else None)
        return self._shared.setdefault(origin, origin)


def _tensors_on(storage: int) -> int:
    """Whether a storage's Python object counts among its users depends on torch's version."""
    alone = torch.empty(1, device="meta")
    return 1 + torch._C._storage_Use_Count(storage) - torch._C._storage_Use_Count(storage_id(alone))
