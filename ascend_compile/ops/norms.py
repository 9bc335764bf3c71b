"""Normalisations over the last dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.ops.base import Layout, Results, op

ROWS, WEIGHT = Layout((16, 1024)), Layout((1024,))
EPS = 2.0
"""In examples. It is large, so that a kernel which loses it is caught."""
_NORM = {"x": ROWS, "weight": WEIGHT, "eps": EPS}
_ADD_NORM = {**_NORM, "residual": ROWS}


def normalise(x: Tensor, weight: Tensor | None, eps: float, offset: float, bias: Tensor | None) -> Tensor:
    x = x.float()
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = y * (weight.float() + offset)
    return y if bias is None else y + bias


@op(_NORM, {**_NORM, "offset": 1.0})
def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0, dtype: torch.dtype | None = None
) -> Results:
    """RMSNorm, scaled by `weight + offset`, as Gemma needs. `dtype` is set if the result's is not x's."""
    return (normalise(x, weight, eps, offset, None).to(dtype or x.dtype),)


@op(_ADD_NORM, {**_ADD_NORM, "offset": 1.0}, {**_ADD_NORM, "bias": WEIGHT})
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    bias: Tensor | None = None,
) -> Results:
    total = x + residual
    return normalise(total, weight, eps, offset, bias).to(x.dtype), total


@op(_ADD_NORM)
def add_rms_norm_cast(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    bias: Tensor | None = None,
) -> Results:
    """`add_rms_norm`, and its first result again in fp32."""
    total = x + residual
    y = normalise(total, weight, eps, offset, bias)
    return y.to(x.dtype), total, y


@op({**_NORM, "bias": WEIGHT})
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Results:
    return (F.layer_norm(x, x.shape[-1:], weight, bias, eps),)


@op({**_ADD_NORM, "bias": WEIGHT})
def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Results:
    total = x + residual
    return F.layer_norm(total, x.shape[-1:], weight, bias, eps), total
