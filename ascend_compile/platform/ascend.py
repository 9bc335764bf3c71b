"""The seam with vllm-ascend. Its platform, worker, attention and FULL graphs all stay its own."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from ascend_compile.devices.ascend.launches import AclWatch
from ascend_compile.devices.ascend.limits import A950, P310
from ascend_compile.devices.base import Device
from ascend_compile.graph_capture.graph import Graph
from ascend_compile.platform import collectives, patches, request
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
        if asked.ascend_config.get("enable_static_kernel") and vllm_config.model_config:
            _build_static_kernels_at_warm_up(vllm_config)
        original(vllm_config)
        if vllm_config.model_config is None:
            return
        # vllm-ascend turns compilation off with the graphs. Ours is worth having without them.
        if mode == CompilationMode.VLLM_COMPILE and not vllm_config.model_config.enforce_eager:
            config.mode = mode
        if asked.options.enable:
            from vllm_ascend.utils import enable_sp

            collectives.give_prefill_its_own_range(vllm_config, _chip(), enable_sp(vllm_config))
        request.use_our_worker(vllm_config)

    return classmethod(check_and_update_config)


def _build_static_kernels_at_warm_up(vllm_config: Any) -> None:
    """vllm-ascend's worker builds them itself when npugraph_ex, which we replace, is off."""
    switches, asked = vllm_config.additional_config["ascend_compilation_config"], request_of(vllm_config)
    parallel, drafts = vllm_config.parallel_config, vllm_config.speculative_config
    drafter = drafts and not drafts.enforce_eager and drafts.draft_parallel_config
    switches["enable_npugraph_ex"] = False
    if not find_spec("vllm_ascend.compilation.static_kernel"):
        obstacle = "in this release of vllm-ascend"
    elif parallel.pipeline_parallel_size > 1:
        obstacle = "under pipeline parallelism"
    elif drafter and drafter.tensor_parallel_size != parallel.tensor_parallel_size:
        obstacle = "for a drafter on other ranks"
    else:
        return
    for name in "enable_static_kernel", "enable_super_kernel":
        switches[name] = False
        asked.reasons[f"ascend_compilation_config.{name}"] = (
            f"only npugraph_ex builds static kernels {obstacle}; ASCEND_COMPILE=off brings it back"
        )


def _chip() -> str:
    """As vllm-ascend was built for it, which a process can ask without opening a device."""
    from vllm_ascend.utils import get_ascend_device_type

    name = str(get_ascend_device_type().name)
    return {"_310P": P310, "A5": A950}.get(name, name)


def load_kernels() -> None:
    """Register vllm-ascend's kernels without an engine, as its worker would."""
    import vllm_ascend.ops  # noqa: F401
    from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton
    from vllm_ascend.utils import enable_custom_op

    enable_custom_op()
    init_device_properties_triton()


class AscendIntegration:
    replaces = (
        "vllm-ascend's compiler (npugraph_ex) and its fusion passes. Our rules make the same fusions, but "
        "not npugraph_ex's rewrites of cat into out= writes and of batch matmul + transpose"
    )

    def __init__(
        self, vllm_config: Any, torch_device: torch.device, weights: Callable[[], Any] = tuple
    ) -> None:
        from vllm.distributed import get_tp_group
        from vllm_ascend.ascend_config import get_ascend_config
        from vllm_ascend.utils import enable_custom_op, enable_sp

        from ascend_compile.devices.ascend.device import AscendDevice
        from ascend_compile.devices.ascend.graph import AclGraphPool

        enable_custom_op()  # loads `_C_ascend`, whose presence is part of the cache key
        group, groups = get_tp_group(), {}
        if group.world_size > 1:
            backend = group.device_group._get_backend(torch.device("npu"))
            groups[group.unique_name] = backend.get_hccl_comm_name(group.rank_in_group), group.world_size
        self.device: Device = AscendDevice.detect(
            torch_device,
            groups=groups,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            ruled_out=collectives.ruled_out(vllm_config, _chip()),
            weights=weights,
        )
        self._super_kernels = getattr(
            get_ascend_config().ascend_compilation_config, "enable_super_kernel", False
        )
        self.pool = AclGraphPool(torch_device, current_platform.get_global_graph_pool, self._super_kernels)
        self.token_multiple = group.world_size if enable_sp(vllm_config) else 1
        self.versions = {"vllm-ascend": version("vllm-ascend")}

    @contextlib.contextmanager
    def capture_full(
        self, original: Hook, check: bool, npu_graph: Any, *args: Any, **kwargs: Any
    ) -> Iterator[Graph]:
        from ascend_compile.devices.ascend.graph import advice

        with advice(), original(npu_graph, *args, **kwargs), AclWatch(check) as watch:
            yield Graph(npu_graph.replay, watch)

    def piece_scope(self) -> contextlib.AbstractContextManager[Any]:
        if not self._super_kernels:
            return contextlib.nullcontext()
        from vllm_ascend.utils import super_kernel_scope

        return super_kernel_scope("full_model", True)

    def watch_kernel_libraries(self) -> None:
        if HAS_TRITON:
            patches.apply([patches.TRITON])
        patches.apply([dataclasses.replace(patches.FLA_NPU, target=target) for target in fla_imports()])

    def adopt(self, wrapper: Any) -> None:
        from vllm_ascend.compilation.acl_graph import _acl_graph_wrappers

        _acl_graph_wrappers.add(wrapper)
