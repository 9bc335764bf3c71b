"""An out-of-tree platform whose device is the host CPU.

vLLM imports this module while `vllm.config` is half imported, so the hooks import what they need.
"""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform, PlatformEnum

from ascend_compile.platform.vllm_types import VllmConfig

_PACKAGE = "ascend_compile.platform.host"


def _settings() -> Any:
    from ascend_compile.platform.config import user_settings

    return user_settings


class HostPlatform(CpuPlatform):
    """Tells vLLM which worker, attention, compiler and graphs the host has."""

    # Not CPU: that sends layers to `_C` kernels which the official wheel lacks.
    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"
    # vLLM places ranks by an accelerator that Ray knows. `ray start --num-gpus=N` needs no hardware.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels are all for CUDA."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Ours depend on the engine's settings, so the worker registers them."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: object, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_sparse:
            raise ValueError("ascend_compile's host attention does not support sparse attention")
        kind = "Latent" if attn_selector_config.use_mla else "Attention"
        return f"{_PACKAGE}.attention.Host{kind}Backend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{_PACKAGE}.lora.HostPunica"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{_PACKAGE}.collectives.HostCommunicator"

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return True

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def get_cudagraph_capture_defaults(cls, vllm_config: VllmConfig) -> object:
        """Caps the capture sizes where a step is all arithmetic, and a graph would only slow the start."""
        from vllm.config.compilation import CUDAGraphCaptureDefaults

        return CUDAGraphCaptureDefaults(max_prefill_tokens=32, max_decode_requests=64, max_decode_tokens=64)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CUDAGraphMode

        _settings().use_our_compiler(vllm_config)
        config, request = vllm_config.compilation_config, _settings().user_settings(vllm_config)
        if config.backend == "inductor":
            request.reasons["cudagraph_mode"] = "host graphs cannot record Inductor's C++ kernels"
            config.cudagraph_mode = CUDAGraphMode.NONE
            config.inductor_compile_config.update(combo_kernels=False, benchmark_combo_kernel=False)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        from ascend_compile.platform.host.support import refuse_unsupported_engine

        refuse_unsupported_engine(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{_PACKAGE}.worker.HostWorker"
        _settings().use_our_worker(vllm_config)
        parallel.disable_custom_all_reduce = True
        os.environ.setdefault("TORCHINDUCTOR_CPP_DYNAMIC_THREADS", "1")

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def get_compile_backend(cls) -> str:
        return _settings().COMPILER

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        from vllm.config import get_current_vllm_config_or_none

        config = get_current_vllm_config_or_none()
        if config and config.compilation_config.backend == "inductor":
            return f"{_PACKAGE}.inductor.InductorPassManager"
        return _settings().PASS_MANAGER

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def get_static_graph_wrapper_cls(cls) -> str:
        return _settings().GRAPH_WRAPPER

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        """Gives a placeholder, which vLLM only passes around. The pool itself is the worker's."""
        return 0, 1
