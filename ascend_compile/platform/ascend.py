"""The seam with vllm-ascend. Its platform, worker, attention and FULL graphs all stay its own."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from ascend_compile.devices.ascend.launches import AclWatch
from ascend_compile.devices.base import Device
from ascend_compile.graph_capture.graph import Graph
from ascend_compile.platform import patches, request
from ascend_compile.platform.kernel_libraries import fla_imports
from ascend_compile.platform.request import request_of

Hook = Callable[..., Any]


def compile_backend(original: Hook) -> Any:
    return classmethod(lambda cls: request.COMPILER)


def pass_manager(original: Hook) -> Any:
    return classmethod(lambda cls: request.PASS_MANAGER)


def graph_wrapper(original: Hook) -> Any:
    return classmethod(lambda cls: request.GRAPH_WRAPPER)


def config_defaults(original: Hook) -> Any:
    def apply_config_platform_defaults(cls: type, vllm_config: Any) -> None:
        request.use_our_compiler(vllm_config)
        config, asked = vllm_config.compilation_config, request_of(vllm_config)
        if asked.options.executor == "torchair" and config.cudagraph_mode != CUDAGraphMode.NONE:
            asked.reasons["cudagraph_mode"] = "torchair runs its own graphs, which aclgraph cannot capture"
            config.cudagraph_mode = CUDAGraphMode.NONE
        original(vllm_config)

    return classmethod(apply_config_platform_defaults)


def config_update(original: Hook) -> Any:
    def check_and_update_config(cls: type, vllm_config: Any) -> None:
        config, asked = vllm_config.compilation_config, request_of(vllm_config)
        mode = config.mode
        if asked.ascend_config.get("enable_static_kernel"):
            switches = vllm_config.additional_config["ascend_compilation_config"]
            switches.update(enable_static_kernel=False, enable_super_kernel=False)
        original(vllm_config)
        if vllm_config.model_config is None:
            return
        # vllm-ascend turns compilation off with the graphs. Ours is worth having without them.
        if mode == CompilationMode.VLLM_COMPILE and not vllm_config.model_config.enforce_eager:
            config.mode = mode
        give_prefill_its_own_range(vllm_config)
        request.use_our_worker(vllm_config)

    return classmethod(check_and_update_config)


def give_prefill_its_own_range(vllm_config: Any) -> None:
    """The fused matmul and all-reduce suits large batches only, and a compile range has one kernel."""
    from ascend_compile.devices.ascend.limits import PREFILL_TOKENS
    from ascend_compile.platform.settings import choose_rules

    config = vllm_config.compilation_config
    wanted = "matmul_all_reduce" in choose_rules(request_of(vllm_config)) and not envs.VLLM_BATCH_INVARIANT
    sharded = vllm_config.parallel_config.tensor_parallel_size > 1
    if wanted and sharded and vllm_config.scheduler_config.max_num_batched_tokens > PREFILL_TOKENS:
        config.compile_ranges_endpoints = sorted({*(config.compile_ranges_endpoints or ()), PREFILL_TOKENS})


def load_kernels() -> None:
    """Register vllm-ascend's kernels without an engine, as its worker would."""
    import vllm_ascend.ops  # noqa: F401
    from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton
    from vllm_ascend.utils import enable_custom_op

    enable_custom_op()
    init_device_properties_triton()


class AscendIntegration:
    def __init__(self, vllm_config: Any, torch_device: torch.device) -> None:
        from vllm.distributed import get_tp_group
        from vllm_ascend.utils import enable_custom_op, enable_sp

        from ascend_compile.devices.ascend.device import AscendDevice
        from ascend_compile.devices.ascend.graph import AclGraphPool

        enable_custom_op()  # loads `_C_ascend`, whose presence is part of the cache key
        group, groups = get_tp_group(), {}
        if group.world_size > 1:
            backend = group.device_group._get_backend(torch.device("npu"))
            groups[group.unique_name] = backend.get_hccl_comm_name(group.rank_in_group), group.world_size
        self.device: Device = AscendDevice.detect(
            torch_device, groups=groups, batch_invariant=envs.VLLM_BATCH_INVARIANT
        )
        self.pool = AclGraphPool(torch_device, current_platform.get_global_graph_pool)
        self.token_multiple = group.world_size if enable_sp(vllm_config) else 1
        self.versions = {"vllm-ascend": version("vllm-ascend")}

    @contextlib.contextmanager
    def capture_full(
        self, original: Hook, check: bool, npu_graph: Any, *args: Any, **kwargs: Any
    ) -> Iterator[Graph]:
        from ascend_compile.devices.ascend.graph import advice

        with advice(), original(npu_graph, *args, **kwargs), AclWatch(check) as watch:
            yield Graph(npu_graph.replay, watch)

    def watch_kernel_libraries(self) -> None:
        if HAS_TRITON:
            patches.apply([patches.TRITON])
        patches.apply([dataclasses.replace(patches.FLA_NPU, target=target) for target in fla_imports()])

    def adopt(self, wrapper: Any) -> None:
        from vllm_ascend.compilation.acl_graph import _acl_graph_wrappers

        _acl_graph_wrappers.add(wrapper)
