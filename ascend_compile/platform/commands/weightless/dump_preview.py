"""Says whether the host can preview a model for an Ascend chip, with no vllm-ascend to build it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ascend_compile.files import InputError
from ascend_compile.report import Remark

# vllm-ascend's forms of these layers lift to the ops that vLLM's own do, so the same rules fire or miss.
# tests/cli/test_dump.py compares the two.
_BUILT_ALIKE = (
    "RMSNorm",
    "SiluAndMul",
    "RotaryEmbedding",
    "Llama3RotaryEmbedding",
    "ApplyRotaryEmb",
    "UnquantizedFusedMoEMethod",
)
_ONE_KERNEL_IN_STOCK = ("rms_norm", "add_rms_norm", "swiglu")


def require_unquantised(engine_args: Any) -> None:
    if engine_args.quantization or Path(engine_args.model, "quant_model_description.json").exists():
        raise InputError("its quantised layers are vllm-ascend's own")


def require_built_alike(model: torch.nn.Module, config: Any) -> None:
    from vllm.model_executor.custom_op import CustomOp

    if config.quant_config:
        raise InputError("its quantised layers are vllm-ascend's own")
    if config.model_config.use_mla or config.model_config.is_hybrid:
        raise InputError("its latent or linear attention is vllm-ascend's own")
    layers = {type(module).__name__ for module in model.modules() if isinstance(module, CustomOp)}
    if others := sorted(layers - set(_BUILT_ALIKE)):
        raise InputError(f"vllm-ascend may build {', '.join(others)} in a way of its own")


def against_stock(remarks: Sequence[Remark]) -> list[Remark]:
    """The host's norms and activations are chains of ops, but vllm-ascend runs each as one kernel.

    So a miss has no price here: it would be that of the chain.
    """
    return [
        dataclasses.replace(remark, is_kept=remark.rule in _ONE_KERNEL_IN_STOCK and not remark.includes)
        if remark.status == "fused"
        else dataclasses.replace(remark, cost=None, cost_us=None)
        for remark in remarks
    ]
