"""A mixture's experts, with shapes that do not depend on the routing, so that a graph can hold them."""

import functools

import torch.nn.functional as F
from torch import Tensor

from ascend_compile.devices.host.native import Native


@functools.partial(Native, outputs=2)
def route(
    weights: Tensor,
    experts: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    sigmoid: int,
    unit: int,
    scale: float,
) -> None:
    """Picks each token's experts, as int32, with weights that sum to `scale` if `unit` is set.

    `bias` counts for the choice alone. Even a row of NaN gets distinct experts that exist.
    """
    scores = logits.float().sigmoid() if sigmoid else logits.float().softmax(-1)
    chosen = (scores if bias is None else scores + bias).topk(experts.shape[1]).indices
    picked = scores.gather(-1, chosen)
    experts.copy_(chosen)
    weights.copy_(picked * scale / (picked.sum(-1, keepdim=True) if unit else 1))


@Native
def routed_linear(y: Tensor, x: Tensor, weights: Tensor, experts: Tensor) -> None:
    """`x[t, k] @ weights[experts[t, k]].T`, and zeros where the expert is -1. `experts` is int32."""
    y.zero_()
    for expert in experts[experts >= 0].unique().tolist():
        y[experts == expert] = F.linear(x[experts == expert], weights[expert])


@Native
def weighted_sum(y: Tensor, results: Tensor, weights: Tensor) -> None:
    y.copy_((results.float() * weights[..., None]).sum(1))
