"""Gated activations and other elementwise ops."""

import torch.nn.functional as F
from torch import Tensor

from ascend_compile.ops.base import Layout, Results, op

_ROWS = Layout((16, 1024))


def gate_and_up(x: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
    """The two factors of a gated activation. Without `up`, they are the left and right halves of `x`."""
    return x.chunk(2, -1) if up is None else (x, up)


@op({"x": _ROWS}, {"x": _ROWS, "up": _ROWS})
def swiglu(x: Tensor, up: Tensor | None = None) -> Results:
    gate, up = gate_and_up(x, up)
    return (F.silu(gate) * up,)


@op({"x": _ROWS, "limit": 1.5}, {"x": _ROWS, "limit": 2.0, "alpha": 1.702, "shift": 1.0})
def clamped_swiglu(x: Tensor, limit: float, alpha: float = 1.0, shift: float = 0.0) -> Results:
    gate, up = (half.float() for half in gate_and_up(x, None))
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ((gate * (alpha * gate).sigmoid() * (up + shift)).to(x.dtype),)


@op({"x": _ROWS}, {"x": _ROWS, "approximate": "tanh"}, {"x": _ROWS, "up": _ROWS})
def geglu(x: Tensor, up: Tensor | None = None, approximate: str = "none") -> Results:
    gate, up = gate_and_up(x, up)
    return (F.gelu(gate, approximate=approximate) * up,)


@op({"x": _ROWS, "y": _ROWS, "scale": 2.5})
def scale_add(x: Tensor, y: Tensor, scale: float) -> Results:
    return (x * scale + y,)
