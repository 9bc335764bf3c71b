"""What every device provides."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch._ops import OpOverload
from torch.distributed import ProcessGroup

from ascend_compile.codegen.call import Generator
from ascend_compile.devices.packing import PackedWeights
from ascend_compile.graph_capture.graph import GraphPool
from ascend_compile.ops import Args, Op
from ascend_compile.ops.kernel import UNSET_BATCH_INVARIANCE, Declined, Kernel, Site, require

Laps = Callable[[Sequence[int]], list[float]]
"""Replays these of a stopwatch's graphs, one straight after the other, and gives each one's microseconds."""
NO_SUCH_KERNEL = (
    "Nothing on this chip, which has no such kernel. An extension can add one: see docs/extending.md."
)


class Device(ABC):
    """Runs our ops with its kernels, and captures graphs."""

    name: str
    torch_device: torch.device
    kernels: list[Kernel]
    """In order of preference. Those of extensions come first."""
    batch_invariant: bool
    packed: PackedWeights | None = None
    graph_limit: int | None = None
    """How many captured graphs the device can hold, where that is known."""
    has_stopwatch = False
    chip = ""
    """An NPU's family, such as A2. Other devices have none."""
    generator: Generator | None = None
    """Writes kernels for what the others leave unfused."""
    expert_ranks: int = 1
    """How many ranks share a layer's experts."""
    process_groups: Mapping[str, ProcessGroup] = MappingProxyType({})
    """Those whose collectives may be merged, by vLLM's names for them."""

    @abstractmethod
    def factors(self) -> Mapping[str, Any]:
        """Everything about this device that can change a compilation, for the cache key."""

    @abstractmethod
    def new_pool(self) -> GraphPool: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    def forbid(self, storage: int, message: str) -> None:
        """Has every use of a storage's memory raise `message`."""
        torch._C._set_storage_data_ptr_access_error_msg(storage, message)

    @functools.cached_property
    def timing_pool(self) -> GraphPool:
        """One for all races. Each pool takes a stream, and torch_npu hands out the same 32 in turn."""
        return self.new_pool()

    @functools.cached_property
    def side_streams(self) -> Sequence[torch.Stream]:
        """One for branches, and one for prefetches."""
        return [torch.get_device_module(self.torch_device).Stream(self.torch_device) for _ in range(2)]

    def laps(self, replays: Sequence[Callable[[], object]], order: Sequence[int]) -> list[float]:
        """Makes these of the replays, one straight after the other, and gives each one's microseconds."""
        module = torch.get_device_module(self.torch_device)
        with module.device(self.torch_device):
            events = [module.Event(enable_timing=True) for _ in range(len(order) + 1)]
            events[0].record()
            for which, end in zip(order, events[1:], strict=True):
                replays[which]()
                end.record()
            events[-1].synchronize()
            return [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]

    def stopwatch(self, contenders: Sequence[Callable[[], object]], calls: int) -> Laps:
        """Captures a graph of so many calls of each."""
        replays = []
        for call in contenders:
            with self.timing_pool.capture() as graph:
                for _ in range(calls):
                    call()
            replays.append(graph.replay)
        return functools.partial(self.laps, replays)

    def prefetch(self, weight: torch.Tensor, nbytes: int) -> None:
        """Starts to bring a weight's first bytes into the cache."""
        raise NotImplementedError(f"{self.name} has no prefetch")

    def like_the_model(self, weight: object) -> object:
        """A generated weight, in the storage format that the model's weights of its shape have."""
        return weight

    def is_best_kernel(self, op: Op, target: OpOverload) -> bool:
        return False

    def offers(self, op: Op) -> bool:
        return any(kernel.op is op for kernel in self.kernels)

    def candidates(self, op: Op, args: Args) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.op is op and kernel.covers(args)]

    def require_usable(self, kernel: Kernel, args: Args, site: Site) -> None:
        """Raises Declined if the kernel cannot take this use on this device."""
        for limit in kernel.limits:
            limit(args, site)
        require(
            kernel.batch_invariant or not self.batch_invariant,
            "VLLM_BATCH_INVARIANT rules it out",
            UNSET_BATCH_INVARIANCE,
        )

    def select(self, op: Op, args: Args, site: Site) -> Kernel:
        for value in args.values():
            if isinstance(value, torch.Tensor) and value.device.type != self.torch_device.type:
                raise Declined(f"an input is on {value.device}, not on {self.torch_device}")
        reasons, advice = [], None
        for kernel in self.candidates(op, args):
            try:
                self.require_usable(kernel, args, site)
            except Declined as declined:
                reasons.append(f"{kernel.name}: {declined}")
                advice = advice or declined.refusal.advice
            else:
                return kernel
        require(not reasons, "; ".join(reasons), advice)
        variant = f" with {args['scheme']} scales" if "scheme" in args else ""
        variant += " and no residual" if args.get("residual", True) is None else ""
        raise Declined(f"{self.name} has no kernel for {op}{variant}", NO_SUCH_KERNEL)
