"""Collectives that a host graph can hold. Each is built on one all-reduce, which a replay repeats."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import GroupName, _resolve_process_group
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from ascend_compile.devices.host.native import recorded_whole
from ascend_compile.platform.patching import patch


@recorded_whole
def sum_over_ranks(x: Tensor, group: str) -> None:
    torch.distributed.all_reduce(x, group=_resolve_process_group(GroupName(group)))


class HostCommunicator(CpuCommunicator):
    """vLLM's CPU communicator, with collectives that a graph can record."""

    def all_reduce(self, input_: Tensor) -> Tensor:
        total = input_.clone(memory_format=torch.contiguous_format)
        sum_over_ranks(total, self.device_group.group_name)
        return total

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self.all_gatherv(input_, dim)

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(input_, list):
            return [self.all_gatherv(x, dim, sizes) for x in input_]
        shape, sizes = list(input_.shape), sizes or [input_.shape[dim]] * self.world_size
        shape[dim] = sum(sizes)
        whole = input_.new_zeros(shape)
        whole.split(sizes, dim)[self.rank_in_group].copy_(input_)
        sum_over_ranks(whole, self.device_group.group_name)
        return whole

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self.reduce_scatterv(input_, dim)

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
        parts = self.all_reduce(input_).split(sizes or input_.shape[dim] // self.world_size, dim)
        return parts[self.rank_in_group].clone(memory_format=torch.contiguous_format)


@patch(
    "vllm.distributed.parallel_state:GroupCoordinator.graph_capture",
    "vLLM's method asserts that the communicator is CUDA's or XPU's.",
)
def plain_graph_capture(original: object) -> object:
    @contextlib.contextmanager
    def graph_capture(group: object, context: object) -> Iterator[object]:
        yield context

    return graph_capture
