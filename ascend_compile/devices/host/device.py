"""The host device: the same compiler and graphs as on Ascend, on this machine's CPU."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.devices.base import Device
from ascend_compile.devices.host import kernels, lowerings
from ascend_compile.devices.host.build import library
from ascend_compile.devices.host.graph import HostPool
from ascend_compile.devices.host.memory import Arena
from ascend_compile.devices.host.native import constant
from ascend_compile.devices.packing import PackedWeights
from ascend_compile.graph_capture.graph import GraphPool
from ascend_compile.ops import declared_in
from ascend_compile.ops.kernel import Kernel

_WORTH_HUGE_PAGES = 256 << 10


class HostDevice(Device):
    """The host device: C kernels, and graphs that we record ourselves."""

    name = "host"
    torch_device = torch.device("cpu")

    def __init__(
        self, batch_invariant: bool = False, owns_weights: bool = False, extra_kernels: Iterable[Kernel] = ()
    ) -> None:
        """`owns_weights` allows marks on the weights, which an engine's can bear and a user's cannot."""
        self.packed = PackedWeights(
            kernels.pack, functools.partial(_kept, Arena(huge_pages=True)), owns_weights
        )
        self.batch_invariant = batch_invariant
        self.kernels = [kernel for kernel in extra_kernels if kernel.device == "host"]
        for kernel in declared_in([lowerings], Kernel):
            bound = {"any_rows": batch_invariant} if kernel.op in (ops.linear, ops.packed_linear) else {}
            self.kernels.append(replace(kernel, run=functools.partial(kernel.run, **bound)))

    def factors(self) -> Mapping[str, object]:
        return {
            "device": self.name,
            "availability of the C kernels": library() is not None,
            "vector width": constant("panel_width"),
            "VLLM_BATCH_INVARIANT": self.batch_invariant,
        }

    def new_pool(self) -> GraphPool:
        return HostPool()

    def synchronize(self) -> None:
        """Host ops are done when they return."""


def _kept(arena: Arena, packed: Tensor) -> Tensor:
    """A step streams through every packed weight, and in huge pages that is about 7% faster."""
    return arena.like(packed).copy_(packed) if packed.nbytes >= _WORTH_HUGE_PAGES else packed
