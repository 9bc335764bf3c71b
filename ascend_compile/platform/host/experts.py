"""Mixture-of-experts layers on the host. Every token is routed alone, so no expert has a capacity."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.triton_utils.dispatcher import register_kernels

from ascend_compile.devices.host.experts import route, routed_linear, weighted_sum

_ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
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
        experts, inputs = local.to(torch.int32).contiguous(), x.contiguous()[:, None]
        hidden = x.new_empty(*experts.shape, layer.w13_weight.shape[1])
        results = x.new_empty(*experts.shape, layer.w2_weight.shape[1])
        routed_linear(hidden, inputs.expand(-1, experts.shape[1], -1), layer.w13_weight, experts)
        gate, up = hidden.chunk(2, -1)
        routed_linear(results, _ACTIVATIONS[layer.activation.value](gate) * up, layer.w2_weight, experts)
        weighted_sum(y := x.new_empty(len(x), results.shape[-1]), results, topk_weights.contiguous())
        return y


def register() -> None:
    UnquantizedFusedMoEMethod.register_oot(HostExperts)
    routers = "vllm.model_executor.layers.fused_moe.router"
    for module in "fused_topk_router", "fused_topk_bias_router":
        for score in "softmax", "sigmoid":
            register_kernels({f"{routers}.{module}.vllm_topk_{score}": partial(_route, score == "sigmoid")})


def _route(
    is_sigmoid: bool,
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    weights, experts = (torch.empty_like(topk_indices, dtype=each) for each in (torch.float32, torch.int32))
    how = int(is_sigmoid), int(renormalize), routed_scaling_factor
    route(weights, experts, gating_output.contiguous(), e_score_correction_bias, *how)
    return weights, experts.to(topk_indices.dtype)
