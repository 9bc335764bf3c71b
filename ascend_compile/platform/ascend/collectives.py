"""Decides which fusions of a matmul with a collective a deployment can bear, and for which batches."""

from vllm import envs

from ascend_compile import ops
from ascend_compile.platform.config.effective import choose_rules
from ascend_compile.platform.config.user_settings import user_settings
from ascend_compile.platform.vllm_types import VllmConfig
from ascend_compile.report import Refusal
from ascend_compile.vendor import matmuls
from ascend_compile.vendor.limits import A2, A950, HALF, P310

_NOT_IN_VLLM_ASCEND = ops.matmul_all_reduce, ops.all_gather_matmul


def ruled_out(vllm_config: VllmConfig, chip: str) -> dict[ops.Op, Refusal]:
    """The fused collectives that must not be used, and why."""
    parallel = vllm_config.parallel_config
    if _uses_mega_moe():
        reason = Refusal(
            "MegaMoe holds the AI CPU's communication resources, so a second fused collective would fail",
            "Nothing, while enable_fused_mc2 is on: MegaMoe already fuses the MoE layer's collectives.",
        )
        return dict.fromkeys((*_NOT_IN_VLLM_ASCEND, ops.matmul_reduce_scatter), reason)
    if parallel.tensor_parallel_size > parallel.local_world_size:
        reason = Refusal(
            "the ranks span several nodes, and CANN wants a full mesh of HCCS links",
            "Keep each tensor-parallel group on one node.",
        )
    elif (
        chip == A2
        and parallel.enable_expert_parallel
        and parallel.data_parallel_size * parallel.tensor_parallel_size >= 16
    ):
        reason = Refusal(
            "on the A2 a model's fused collectives share one communicator, and MoE dispatch has its own"
        )
    else:
        return {}
    return dict.fromkeys(_NOT_IN_VLLM_ASCEND, reason)


def give_prefill_its_own_range(
    vllm_config: VllmConfig, chip: str, is_sequence_parallel: bool = False
) -> None:
    """Adds a compile range for large batches, which alone suit two of the fusions.

    Each range compiles the model again, so a rule gets one only if `enable` names it and it can fire.
    """
    request, model = user_settings(vllm_config), vllm_config.model_config
    config, ranks = vllm_config.compilation_config, vllm_config.parallel_config.tensor_parallel_size
    if is_sequence_parallel:
        kernel, end = matmuls.all_gather_matmul, matmuls.GATHERED_ROWS * ranks - 1
    else:
        kernel, end = matmuls.matmul_all_reduce, matmuls.PREFILL_TOKENS
    if (
        str(kernel.op) in request.options.enable & choose_rules(request)
        and chip in kernel.chips
        and ranks in (2, 4, 8)
        and model.dtype in HALF
        and not (model.quantization or envs.VLLM_BATCH_INVARIANT)
        and vllm_config.scheduler_config.max_num_batched_tokens > end
        and kernel.op not in ruled_out(vllm_config, chip)
    ):
        config.compile_ranges_endpoints = sorted({*(config.compile_ranges_endpoints or ()), end})


def built_for_chip() -> str:
    """The chip that vllm-ascend was built for, which a process can ask without opening a device."""
    from vllm_ascend.utils import get_ascend_device_type

    name = str(get_ascend_device_type().name)
    return {"_310P": P310, "A5": A950}.get(name, name)


def _uses_mega_moe() -> bool:
    from vllm_ascend import ascend_config

    is_supported = getattr(ascend_config, "is_mega_moe_supported", None)  # 0.23 has no MegaMoe
    return bool(is_supported and ascend_config.get_ascend_config().enable_fused_mc2 and is_supported())
