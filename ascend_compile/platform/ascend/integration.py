"""What a worker needs of Ascend: the device, its graph pool, and a view of vllm-ascend's FULL captures."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any

import torch
from vllm import envs
from vllm.platforms import current_platform

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.program import Program
from ascend_compile.devices.ascend.launches import AclObserver
from ascend_compile.devices.base import Device
from ascend_compile.frontends.dynamo.torchair import run_with_torchair
from ascend_compile.graph_capture.graph import DeviceGraph
from ascend_compile.platform import compat
from ascend_compile.platform.ascend import collectives, fences, gated_delta, kernel_libraries, task_updates
from ascend_compile.platform.ascend.torchair import aclgraph_backend
from ascend_compile.platform.patching import applied
from ascend_compile.platform.vllm_types import CompileRange, Method, VllmConfig


def load_kernels() -> None:
    """Register vllm-ascend's kernels without an engine, as its worker would."""
    import vllm_ascend.ops  # noqa: F401
    from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton
    from vllm_ascend.utils import enable_custom_op

    enable_custom_op()
    init_device_properties_triton()


class AscendIntegration:
    """The `Integration` of a worker under vllm-ascend."""

    replaces = "vllm-ascend's compiler (npugraph_ex) and its fusion passes. Our rules make the same fusions"

    def __init__(
        self, vllm_config: VllmConfig, torch_device: torch.device, weights: Callable[[], object] = tuple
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
            ruled_out=collectives.ruled_out(vllm_config, collectives.built_for_chip()),
            weights=weights,
            extra_kernels=catalogue().kernels,
            expert_ranks=compat.expert_ranks(vllm_config),
        )
        self.device.process_groups = dict.fromkeys(groups, group.device_group)
        self._vllm_config = vllm_config
        self._super_kernels = getattr(
            get_ascend_config().ascend_compilation_config, "enable_super_kernel", False
        )
        self.pool = AclGraphPool(torch_device, current_platform.get_global_graph_pool, self._super_kernels)
        self.token_multiple = group.world_size if enable_sp(vllm_config) else 1
        self.versions = {"vllm-ascend": version("vllm-ascend")}

    @contextlib.contextmanager
    def capture_full(
        self, original: Method, check: bool, npu_graph: Any, *args: Any, **kwargs: Any
    ) -> Iterator[DeviceGraph]:
        from ascend_compile.devices.ascend.graph import advice

        with advice(), original(npu_graph, *args, **kwargs), AclObserver(check) as observer:
            yield DeviceGraph(npu_graph.replay, observer)

    def piece_scope(self) -> contextlib.AbstractContextManager[object]:
        if not self._super_kernels:
            return contextlib.nullcontext()
        from vllm_ascend.utils import super_kernel_scope

        return super_kernel_scope("full_model", True)

    def through_torchair(self, program: Program, inputs: Sequence[object], tokens: CompileRange) -> Method:
        return run_with_torchair(program, inputs, aclgraph_backend(self._vllm_config, tokens))

    def observe_kernel_libraries(self) -> None:
        kernel_libraries.observe()

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        return applied([fences.as_if_capturing])

    def fencing(self) -> contextlib.AbstractContextManager[None]:
        return applied([*fences.PATCHES, *gated_delta.patches()])

    def updating(self, metadata: object) -> contextlib.AbstractContextManager[None]:
        return task_updates.updating(metadata)

    def why_not_rehearse(self) -> str | None:
        from vllm_ascend.ascend_config import get_ascend_config

        config = get_ascend_config()
        if config.ascend_compilation_config.enable_static_kernel:
            return "static kernels are built from the unfused warm-up, and would not match fused graphs"
        if config.sparse_kv_offload_config.enabled:
            return "the KV offload's capture path cannot run outside a capture"
        return None

    def adopt(self, wrapper: Any) -> None:
        from vllm_ascend.compilation.acl_graph import _acl_graph_wrappers

        _acl_graph_wrappers.add(wrapper)
