"""Tensors that have a layout and no memory, which Python is given until a plan has run."""

import gc
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Parameter

from ascend_compile.frontends.capture.record import Value, span
from ascend_compile.graph_capture.observer import storage_id

_ESCAPE = "This tensor was fused away at capture, and code that the rehearsal did not see now reads it"


class StandIns:
    """Those of one run. Each buffer has its own storage, which lives for as long as any name for it does."""

    def __init__(self, device: torch.device, forbid: Callable[[int, str], None]) -> None:
        self._device, self._forbid = device, forbid
        self._bases: dict[tuple[int, torch.dtype], Tensor] = {}
        self._storages: dict[int, StorageWeakRef] = {}

    def like(self, value: Value, buffer: int) -> Tensor:
        if (base := self._bases.get((buffer, value.dtype))) is None:
            with torch._C._DisableTorchDispatch():
                base = self._bases[buffer, value.dtype] = torch.empty(
                    0, dtype=value.dtype, device=self._device
                )
            storage = base.untyped_storage()
            self._storages[storage._cdata] = StorageWeakRef(storage)
            self._forbid(storage._cdata, _ESCAPE)
        return _reinterpret_tensor(base, value.shape, value.stride, value.offset or 0)

    def __contains__(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._storages

    def are_in_use(self) -> bool:
        """Whether Python can still reach one, once the run is over."""
        # The oldest generation may hold a dead graph, and to free one inside a capture ends that capture.
        for generation in self._generations(2):
            gc.collect(generation)
        return not self._are_all_gone()

    def give_memory(self, tensors: Iterable[Tensor]) -> None:
        """Lets a run whose results will be thrown away go on. Zeros are in range as indices."""
        for tensor in filter(self.__contains__, tensors):
            shape, stride = tensor.shape, tensor.stride()
            memory = torch.zeros(span(shape, stride), dtype=tensor.dtype, device=self._device)
            point(tensor, memory.as_strided(shape, stride))

    def give_memory_to_all(self) -> None:
        """Only the garbage collector knows of a name that no op gave."""
        for generation in self._generations(3):
            # Allocating may move objects to an older generation, which is why the young come first.
            tensors = [each for each in gc.get_objects(generation) if type(each) in (Tensor, Parameter)]
            self.give_memory(filter(torch._C._has_storage, tensors))

    def _generations(self, count: int) -> Iterator[int]:
        """The garbage collector's youngest, for as long as a stand-in lives."""
        self._bases.clear()
        return (generation for generation in range(count) if not self._are_all_gone())

    def _are_all_gone(self) -> bool:
        return all(storage.expired() for storage in self._storages.values())


def point(stand_in: Tensor, real: Tensor) -> None:
    """Has Python's own object, and every reference to it, show the real memory."""
    with torch._C._DisableTorchDispatch():
        stand_in.data = real
