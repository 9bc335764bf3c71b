"""Mixture-of-experts layers on the host. Every token is routed alone, so no expert has a capacity."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.triton_utils.dispatcher import register_kernels

from ascend_compile.devices.host.experts import routed_linear

_ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


class HostExperts(UnquantizedFusedMoEMethod):
    """Runs a layer's experts as one op, which a graph can record."""

    is_monolithic = False

    def process_weights_after_loading(self, layer: Any) -> None:
        features = {
            "biases": self.moe.has_bias,
            f"the activation {layer.activation.value}": layer.activation.value not in _ACTIVATIONS,
            "a clamped SwiGLU": getattr(layer, "swiglu_limit", None),
            "router weights on their input": layer.apply_router_weight_on_input,
        }
        if found := [name for name, present in features.items() if present]:
            raise ValueError(f"ascend_compile's host experts do not support {' or '.join(found)}")

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: object, **__: object
    ) -> Tensor:
        local = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        experts = local.to(torch.int32)
        inputs = x.contiguous()[:, None].expand(-1, experts.shape[1], -1)
        gate, up = routed_linear(inputs, layer.w13_weight, experts).chunk(2, -1)
        results = routed_linear(_ACTIVATIONS[layer.activation.value](gate) * up, layer.w2_weight, experts)
        return (results * topk_weights[..., None]).sum(1).to(x.dtype)


def register() -> None:
    UnquantizedFusedMoEMethod.register_oot(HostExperts)
    routers = "vllm.model_executor.layers.fused_moe.router"
    register_kernels(
        {
            f"{routers}.{module}.vllm_topk_{name}": _router(score)
            for module in ("fused_topk_router", "fused_topk_bias_router")
            for name, score in (("softmax", lambda x: x.softmax(-1)), ("sigmoid", torch.sigmoid))
        }
    )


def _router(score: Any) -> Any:
    def route(
        topk_weights: Tensor,
        topk_indices: Tensor,
        token_expert_indices: Tensor,
        gating_output: Tensor,
        renormalize: bool = False,
        e_score_correction_bias: Tensor | None = None,
        routed_scaling_factor: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """Picks each token's experts. Even a row of NaN gets distinct ones that exist."""
        scores = score(gating_output.float())
        ranked = scores if e_score_correction_bias is None else scores + e_score_correction_bias
        experts = ranked.topk(topk_indices.shape[1]).indices
        weights = scores.gather(-1, experts)
        if renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights * routed_scaling_factor, experts.to(topk_indices.dtype)

    return route
