"""Runs a forward as it is, and records it."""

import sys
from collections.abc import Callable, Collection, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef

from ascend_compile.graph_capture.follower import Crossing, Follower, Treatment, value_of
from ascend_compile.graph_capture.observer import is_copy_onto_itself
from ascend_compile.graph_capture.record import Fence, Origin, Record, Ref, Step
from ascend_compile.ops.effects import CallArgs, CallKwargs


class Rehearsal(Follower):
    """Fills `record`. `is_source(path, is_inside_an_op)` picks the frame that a step is said to come from."""

    def __init__(
        self,
        device_type: str,
        treatment: Callable[[Any], Treatment],
        is_source: Callable[[str, bool], bool],
        tokens: int,
        attributes: Collection[int],
    ) -> None:
        """`attributes` has the ids of the tensors that modules hold beside their parameters."""
        super().__init__(device_type, treatment)
        self.record = Record((tokens, tokens))
        self._is_source, self._attributes, self._era = is_source, attributes, 0
        self._storages: dict[int, StorageWeakRef] = {}
        """A weak reference keeps each storage's id unique."""
        self._buffers: dict[int, int] = {}
        self._exposed: set[int] = set()
        self._shared: dict[Any, Any] = {}
        """Equal layouts and origins are kept once, because every size's record stays until its capture."""

    def cross(self, name: str, crossing: Crossing, tensors: Sequence[Tensor]) -> None:
        super().cross(name, crossing, tensors)
        record = self.record
        given = {known[0].value for tensor in tensors if (known := self._known.get(tensor._cdata))}
        (record.lent if crossing is Crossing.BREAK else record.escaped).update(given)
        self._exposed.update(map(self._storage, tensors))
        self._era += crossing in (Crossing.STREAM, Crossing.BREAK)
        # A break is crossed once for each tensor that it borrows, and then once to be made.
        if crossing in (Crossing.OP, Crossing.KERNEL) or (crossing is Crossing.BREAK and not tensors):
            record.fences.append(Fence(name, crossing.value, self._origin()))

    def _step(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, tensors: list[Tensor]) -> Any:
        record, call = self.record, self._call(op, args, kwargs)
        if is_copy_onto_itself(op, args):
            record.idle.add(len(record.steps))
        result = op(*args, **kwargs)
        record.steps.append(Step._make((*call, self._encode(result))))
        record.origins.append(self._origin())
        self._has_steps = True
        return result

    def _meet(self, ref: Ref, tensor: Tensor) -> None:
        value = value_of(tensor)
        self.record.values.append(self._shared.setdefault(value, value))
        self.record.buffers.append(self._buffers.setdefault(self._storage(tensor), ref.value))
        if isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._attributes:
            self.record.weights[ref.value] = tensor

    def _close(self) -> None:
        self.record.eras.append(self._era)

    def _finish(self) -> None:
        record = self.record
        record.kept = {ref.value for ref, weak in self._known.values() if not weak.expired()}
        record.exposed = {self._buffers[storage] for storage in self._exposed & self._buffers.keys()}

    def _storage(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._storages:
            self._storages[key] = StorageWeakRef(storage)
        return key

    def _origin(self) -> Origin:
        frame: FrameType | None = sys._getframe(3)
        is_inside, place = self._inside is not None, None
        while frame and not (path := frame.f_code.co_filename).startswith("<eval_with_key>"):
            if self._is_source(path, is_inside):
                place = path, frame.f_lineno
                break
            frame = frame.f_back
        origin = Origin(place, self._inside)
        return self._shared.setdefault(origin, origin)
