"""Lets one process play the first rank of any deployment, on the null NPU, whose collectives move nothing."""

import contextlib
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed

from ascend_compile.platform.commands.vllm_types import VllmConfig, Worker
from ascend_compile.platform.patching import applied, patch
from ascend_compile.platform.vllm_types import Method

_NOBODY_ANSWERS = "It would wait for the other ranks, which do not exist."


@patch("torch.distributed:init_process_group", _NOBODY_ANSWERS)
def _meeting_nobody(original: Method) -> Method:
    def init_process_group(**how: object) -> None:
        original(**{**how, "init_method": None, "store": torch.distributed.HashStore()})

    return init_process_group


@patch("torch.distributed:new_group", _NOBODY_ANSWERS)
def _with_fake_cpu_groups(original: Method) -> Method:
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the backend)

    def new_group(*args: object, backend: str | None = None, **how: object) -> object:
        return original(*args, backend="fake" if backend == "gloo" else backend, **how)

    return new_group


@patch(
    "torch.distributed:all_reduce", "The first runner's ranks each fill in one column of a table of batches."
)
def _with_equal_columns(original: Method) -> Method:
    def all_reduce(tensor: torch.Tensor, *args: object, **how: Any) -> object:
        if tensor.is_cpu and tensor.shape[1:] == (torch.distributed.get_world_size(how.get("group")),):
            tensor[:, 1:] = tensor[:, :1]
        return original(tensor, *args, **how)

    return all_reduce


_PATCHES = [
    _with_equal_columns,
    _meeting_nobody,
    _with_fake_cpu_groups,
    patch("vllm.distributed.parallel_state:_node_count", _NOBODY_ANSWERS)(lambda _: lambda group: 1),
    *(
        patch(target, _NOBODY_ANSWERS)(lambda _: lambda *args, **kwargs: None)
        for target in (
            "vllm.distributed.device_communicators.shm_broadcast:MessageQueue.create_from_process_group",
            "vllm.config:ParallelConfig.stateless_init_dp_group",
        )
    ),
]


@contextlib.contextmanager
def alone(config: VllmConfig) -> Iterator[None]:
    """Within this, every other rank seems to have this one's batch."""
    with contextlib.ExitStack() as stack:
        if config.parallel_config.world_size_across_dp > 1:
            stack.enter_context(applied(_PATCHES))
        if config.parallel_config.data_parallel_size > 1:
            from vllm.v1.worker.dp_utils import skip_dp_coordination

            stack.enter_context(skip_dp_coordination())
        yield


def executor_class() -> type:
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    class InThisProcess(UniProcExecutor):
        """The scheduler lowers its block size to the smallest cache's, which a real rank never sees."""

        def determine_available_memory(self) -> object:
            self._block_size = self.vllm_config.cache_config.block_size
            return super().determine_available_memory()

        def initialize_from_config(self, configs: object) -> object:
            cache = self.vllm_config.cache_config
            schedulers, cache.block_size = cache.block_size, self._block_size
            try:
                return super().initialize_from_config(configs)
            finally:
                cache.block_size = schedulers

    return InThisProcess


def first_worker(config: VllmConfig) -> Worker:
    """The worker of rank 0, with its device and its process groups but no model."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    store = Path(tempfile.gettempdir(), f"ascend_compile_{uuid.uuid4().hex}")
    how = {"local_rank": 0, "rank": 0, "is_driver_worker": True, "shared_worker_lock": threading.Lock()}
    wrapper = WorkerWrapperBase(rpc_rank=0)
    wrapper.init_worker([{"vllm_config": config, "distributed_init_method": store.as_uri(), **how}])
    wrapper.init_device()
    return wrapper.worker
