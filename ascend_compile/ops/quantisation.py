"""Activation quantisation, alone and fused into the op before it.

Each op returns the quantised values and then their scales, which the static scheme does not have.

- `static`: `round(x * reciprocal + zero)` in int8. `scale` is `1 / reciprocal`, and a model gives either or
  both. `zero` may be absent.
- `dynamic`: int8, with one scale for each row.
- `smoothed`: `dynamic`, of `x * reciprocal`.
- `mx`: fp8, with one power-of-two scale for each 32 columns, chosen by algorithm `scale_alg`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile import tolerances
from ascend_compile.ops.activations import gate_and_up
from ascend_compile.ops.base import Args, Layout, Results, default_error, op
from ascend_compile.ops.norms import EPS, ROWS, WEIGHT, normalise

MX_BLOCK = 32
_FP8_MAX, _EXPONENT_BIAS = 448.0, 127
_STATIC = {"scheme": "static", "scale": WEIGHT, "reciprocal": WEIGHT, "zero": WEIGHT}
_SCHEMES: list[Args] = [_STATIC, {"scheme": "dynamic"}, {"scheme": "mx"}]
_SMOOTHED = {"scheme": "smoothed", "reciprocal": WEIGHT}
_NORM = {"x": ROWS, "residual": ROWS, "weight": WEIGHT, "eps": EPS}


def _valid_scales(args: Args) -> None:
    if args["scheme"] == "static":
        given = {name: args[name] for name in ("scale", "reciprocal") if args.get(name) is not None}
        # Powers of two have exact reciprocals in every dtype.
        reciprocal = 2 ** next(iter(given.values())).float().clamp(-1, 1).round() * 8
        for name, factor in given.items():
            factor.copy_(1 / reciprocal if name == "scale" else reciprocal)
        if (zero := args.get("zero")) is not None:
            zero.copy_(torch.randn(zero.shape, generator=args["rng"]).mul(4).round())


def _mx_values(values: Tensor, exponents: Tensor) -> Tensor:
    scales = 2.0 ** (exponents.cpu().view(torch.uint8).flatten(-2).float() - _EXPONENT_BIAS)
    columns = values.shape[-1]
    by_column = scales.repeat_interleave(MX_BLOCK, -1)[..., :columns]
    return values.cpu().float().reshape(-1, columns) * by_column.reshape(-1, columns)


def _error(args: Args, got: Results, want: Results) -> float:
    if args["scheme"] != "mx":
        return default_error(args, got, want)
    # A block's exponent may differ by one where its largest value rounds across a power of two.
    values = [_mx_values(*results[:2]) for results in (got, want)]  # type: ignore[arg-type]
    rest = default_error(args, got[2:], want[2:]) if args.get("residual") is not None else 0.0
    return max(tolerances.relative_error(*values) / tolerances.FP8, rest)


def _quantise_mx(x: Tensor, scale_alg: int) -> Results:
    blocks = F.pad(x, (0, -x.shape[-1] % (2 * MX_BLOCK))).unflatten(-1, (-1, MX_BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True)
    exponents = (largest / _FP8_MAX).log2().ceil() if scale_alg else largest.log2().floor() - 8
    exponents = exponents.clamp(-_EXPONENT_BIAS, _EXPONENT_BIAS)
    values = (blocks / 2**exponents).clamp(-_FP8_MAX, _FP8_MAX).flatten(-2)[..., : x.shape[-1]]
    scales = (exponents + _EXPONENT_BIAS).to(torch.uint8).reshape(*x.shape[:-1], -1, 2)
    return values.to(torch.float8_e4m3fn), scales


@op(*({"x": ROWS, **scheme} for scheme in _SCHEMES), adjust=_valid_scales, error=_error)
def quantise(
    x: Tensor,
    scheme: str,
    scale: Tensor | None = None,
    reciprocal: Tensor | None = None,
    zero: Tensor | None = None,
    scale_alg: int = 0,
) -> Results:
    x = x.float()
    if scheme == "mx":
        return _quantise_mx(x, scale_alg)
    if reciprocal is not None:
        x = x * reciprocal
    elif scale is not None:
        x = x / scale
    if scheme != "static":
        scales = x.abs().amax(-1) / 127
        return (x / scales[..., None]).round().to(torch.int8), scales
    return (x if zero is None else x + zero).round().clamp(-128, 127).to(torch.int8), None


@op(
    *({**_NORM, **scheme, **bias} for scheme in _SCHEMES for bias in ({}, {"bias": WEIGHT})),
    {**_NORM, "residual": None, "scheme": "mx"},
    {**_NORM, **_SMOOTHED},
    adjust=_valid_scales,
    error=_error,
)
def norm_quant(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    scheme: str,
    offset: float = 0.0,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    reciprocal: Tensor | None = None,
    zero: Tensor | None = None,
    scale_alg: int = 0,
) -> Results:
    """RMSNorm and then quantisation. The third result is `x + residual`, if there is a residual."""
    total = None if residual is None else x + residual
    y = normalise(x if total is None else total, weight, eps, offset, bias)
    return *quantise.reference(y, scheme, scale, reciprocal, zero, scale_alg), total


@op(*({"x": Layout((16, 2048)), **scheme} for scheme in _SCHEMES[:2]), adjust=_valid_scales, error=_error)
def swiglu_quant(
    x: Tensor,
    scheme: str,
    up: Tensor | None = None,
    scale: Tensor | None = None,
    reciprocal: Tensor | None = None,
    zero: Tensor | None = None,
    scale_alg: int = 0,
) -> Results:
    gate, up = gate_and_up(x, up)
    return quantise.reference(F.silu(gate.float()) * up, scheme, scale, reciprocal, zero, scale_alg)
