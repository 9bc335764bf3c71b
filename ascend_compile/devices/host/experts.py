"""A mixture's experts, with shapes that do not depend on the routing, so that a graph can hold them."""

import torch.nn.functional as F
from torch import Tensor

from ascend_compile.devices.host.build import library
from ascend_compile.devices.host.native import launch, recorded_whole


def routed_linear(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """`x[t, k] @ weights[experts[t, k]].T`, and zeros where the expert is -1. `experts` is int32."""
    y = x.new_zeros(*experts.shape, weights.shape[1])
    if library():
        launch("linear", [y.flatten(0, 1)], [x, weights, None, experts.contiguous()], [], [])
    else:
        routed_linear_in_torch(y, x, weights, experts)
    return y


@recorded_whole(writes="y")
def routed_linear_in_torch(y: Tensor, x: Tensor, weights: Tensor, experts: Tensor) -> None:
    for expert in experts[experts >= 0].unique().tolist():
        y[experts == expert] = F.linear(x[experts == expert], weights[expert])
