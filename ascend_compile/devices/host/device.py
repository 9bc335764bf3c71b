"""The host device: the same compiler and graphs as on Ascend, on this machine's CPU."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.devices.base import Device
from ascend_compile.devices.host import lowerings
from ascend_compile.devices.host.build import library
from ascend_compile.devices.host.graph import HostPool
from ascend_compile.devices.host.memory import Arena
from ascend_compile.devices.host.native import constant
from ascend_compile.graph_capture.derived import TorchVersions
from ascend_compile.graph_capture.graph import GraphPool
from ascend_compile.ops import declared_in
from ascend_compile.ops.kernel import Kernel

_WORTH_HUGE_PAGES = 256 << 10


class CopyOnWriteVersions(TorchVersions):
    """Sees writes through `.data` too, which leave the version counter alone.

    A lazy clone marks the weight's storage copy-on-write, and torch clears that mark before any write. The
    clone is dropped at once, so nothing is ever copied and the address stays. A marked storage cannot be
    resized.
    """

    sees_every_write = True

    def version(self, weight: Tensor) -> Any:
        storage: Any = weight.untyped_storage()
        if not torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
            if not storage.resizable() or storage.is_shared():
                return None  # a file, NumPy or another process can write to it
            torch._lazy_clone(weight.detach())
            storage.ascend_compile_epoch = object()  # on the storage, which other compilations may share
        return super().version(weight), getattr(storage, "ascend_compile_epoch", None)

    def untouched(self, weights: Sequence[Tensor]) -> bool:
        return all(map(torch._C._is_cow_tensor, weights))  # type: ignore[attr-defined]


class HostDevice(Device):
    """The host device: C kernels, and graphs that we record ourselves."""

    name = "host"
    torch_device = torch.device("cpu")

    def __init__(
        self, batch_invariant: bool = False, owns_weights: bool = False, extra_kernels: Iterable[Kernel] = ()
    ) -> None:
        """`owns_weights` allows marks on the weights, which an engine's can bear and a user's cannot."""
        self.weight_versions = CopyOnWriteVersions() if owns_weights else TorchVersions()
        self.batch_invariant, self._packed = batch_invariant, Arena(huge_pages=True)
        self.kernels = [kernel for kernel in extra_kernels if kernel.device == "host"]
        for kernel in declared_in([lowerings], Kernel):
            bound = {"any_rows": batch_invariant} if kernel.op in (ops.linear, ops.packed_linear) else {}
            self.kernels.append(replace(kernel, run=functools.partial(kernel.run, **bound)))

    def factors(self) -> Mapping[str, Any]:
        return {
            "device": self.name,
            "availability of the C kernels": library() is not None,
            "vector width": constant("panel_width"),
            "VLLM_BATCH_INVARIANT": self.batch_invariant,
        }

    def new_pool(self) -> GraphPool:
        return HostPool()

    def keep(self, derived: Tensor) -> Tensor:
        """A step streams through every packed weight, and in huge pages that is about 7% faster."""
        return self._packed.like(derived).copy_(derived) if derived.nbytes >= _WORTH_HUGE_PAGES else derived

    def synchronize(self) -> None:
        """Host ops are done when they return."""
