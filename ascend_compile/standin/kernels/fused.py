"""Ascend's fused norms, activations, quantisers and RoPE. `references.py` has their arithmetic.

The limits are those of op-plugin's pages, and of the operators' sources in CANN's ops-nn and ops-transformer.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ascend_compile.standin import references as ref
from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.kernel import computes, kernel, require_dtype

HALF = torch.float16, torch.bfloat16
FLOATS = *HALF, torch.float32

kernel("RmsNorm(input, gamma, double epsilon, out y, out rstd)", ref.rms_norm)
kernel("GemmaRmsNorm(input, gamma, double epsilon, out y, out rstd)", ref.gemma_rms_norm)
kernel("AddRmsNorm(x1, x2, gamma, double epsilon, out y, out rstd, out total)", ref.add_rms_norm)
kernel(
    "AddRmsNormBias(x1, x2, gamma, beta, double epsilon, out y, out rstd, out total)", ref.add_rms_norm_bias
)
kernel(
    "AddRmsNormCast(x1, x2, gamma, double epsilon, out wide, out y, out rstd, out total)",
    ref.add_rms_norm_cast,
)
kernel(
    "AddLayerNorm(x1, x2, gamma, beta, bias, double epsilon, bool additional_output, out y, out mean, out "
    "rstd, "
    "out total)",
    ref.add_layer_norm,
)
kernel(
    "LayerNorm(x, shape, gamma, beta, double epsilon, out y, out mean, out rstd)",
    lambda x, shape, gamma, beta, epsilon: torch.native_layer_norm(x, shape, gamma, beta, epsilon),
)


@computes("RmsNormCast(x, gamma, double epsilon, out y, out wide)")
def _norm_cast(x: Tensor, gamma: Tensor, epsilon: float) -> Any:
    y = ref.rms_norm(x, gamma, epsilon)[0]
    return y, y.float()


@computes(
    "RmsNormDynamicQuant(x, gamma, smooth, smooth2, beta, double epsilon, unused mask, unused int dtype, "
    "out y, out y2, out scale, out scale2)"
)
def _norm_then_dynamic_quant(x: Tensor, gamma: Tensor, smooth: Any, beta: Any, epsilon: float) -> Any:
    y, _, _, scale, _ = _norm_dynamic_quant(x, torch.zeros_like(x), gamma, smooth, beta, epsilon, None)
    return y, None, scale, None


@computes(
    "AddRmsNormQuantV2(x1, x2, gamma, scales, scales2, zeros, zeros2, beta, int axis=-1, double epsilon, "
    "bool divides, out y, out y2, out total, unquantised)"
)
def _norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales: Tensor,
    zeros: Tensor,
    beta: Any,
    epsilon: float,
    divides: bool,
) -> Any:
    require_dtype("x", x1, *HALF)
    return ref.add_rms_norm_quant(x1, x2, gamma, scales, zeros, beta, epsilon, divides)


@computes(
    "AddRmsNormDynamicQuantV2(x1, x2, gamma, smooth, smooth2, beta, double epsilon, mask, out y, out y2, "
    "out total, out scale, out scale2)"
)
def _norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    smooth: Any,
    beta: Any,
    epsilon: float,
    mask: Any,
) -> Any:
    require_dtype("x", x1, *HALF)
    require(x1.ndim >= 2, "x needs at least two dimensions")
    y, _, total, scale, _ = ref.add_rms_norm_dynamic_quant(x1, x2, gamma, smooth, beta, epsilon, mask)
    return y, None, total, scale, None


@computes(
    "AscendQuantV3(x, scale, offset, bool sqrt_mode, str rounding='round', dtype dtype, int32 axis, out y)"
)
def _quantise(x: Tensor, scale: Tensor, offset: Tensor | None, dtype: torch.dtype, axis: int) -> Any:
    require(dtype == torch.int8 and axis % x.ndim == x.ndim - 1, "its reference covers int8 by columns")
    return ref.quantize(x, scale, scale, torch.zeros(()) if offset is None else offset)


@computes("Quantize(x, scales, zeros, dtype dtype, int32 axis, out y)")
def _quantise_by_division(
    x: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype, axis: int
) -> Any:
    require_dtype("scales", scales, torch.float32, torch.bfloat16)
    require_dtype("zeros", zeros, torch.int8, torch.uint8, torch.int32, torch.bfloat16)
    require(dtype == torch.int8, "its reference covers int8")
    return ref.npu_quantize(x, scales, zeros, 1, axis, div_mode=True)


@computes("DynamicQuantV2(x, smooth, groups, dtype dtype, out y, out scale, offset)")
@computes("DynamicQuant(x, smooth, out y, out scale)")
def _dynamic_quant(x: Tensor, smooth: Tensor | None, dtype: torch.dtype = torch.int8) -> Any:
    require_dtype("x", x, *HALF)
    require(x.ndim >= 2 and dtype == torch.int8, "it needs two dimensions, and its reference covers int8")
    return ref.dynamic_quant(x, None, smooth)


@computes("SwiGlu(x, int dim, out y)")
def _swiglu(x: Tensor, dim: int) -> Any:
    require_dtype("x", x, *FLOATS)
    require(x.shape[dim] % 2 == 0, "it needs an even size")
    return ref.swiglu(x.movedim(dim, -1)).movedim(-1, dim)


@computes(
    "SwiGluQuantV2(x, smooth, offsets, groups, bool activate_left, str mode, int list_type, unused dtype "
    "dtype, "
    "out y, out scale)"
)
def _swiglu_quant(x: Tensor, smooth: Tensor, offsets: Tensor, activate_left: bool, mode: str) -> Any:
    require(x.ndim >= 2 and x.shape[-1] <= 8192, "it takes rows of at most 8192 columns")
    return ref.swiglu_quant(x, smooth, offsets, activate_left, mode == "dynamic")


_DEQUANT = "x, weight_scale, x_scale, bias, smooth, offset, groups, bool activate_left, str mode"


@computes(f"DequantSwigluQuant({_DEQUANT}, out y, out scale)")
@computes(
    f"DequantSwigluQuantV2({_DEQUANT}, unused int dtype, unused str rounding, unused int dim, int "
    "swiglu_mode, "
    "double limit, double alpha, double glu_bias, out y, out scale)"
)
def _dequant_swiglu_quant(
    x: Tensor, weight_scale: Tensor | None, x_scale: Tensor | None, groups: Tensor | None,
    activate_left: bool, mode: str, y: Tensor, scale: Tensor, swiglu_mode: int = 0, limit: float = 0,
    alpha: float = 1, glu_bias: float = 0,
) -> None:  # fmt: skip
    require_dtype("x", x, *HALF, torch.int32)
    require(x.shape[-1] % 64 == 0, "the last dimension must be a multiple of 64")
    require(x.ndim == 2 and mode == "dynamic", "its reference covers dynamic quantisation of a matrix")
    counts = torch.tensor([len(x)]) if groups is None else groups
    wide = x[: int(counts.sum())].float()
    if weight_scale is not None:
        wide = wide * weight_scale.view(len(counts), -1).repeat_interleave(counts, 0)
    if x_scale is not None:
        wide = wide * x_scale.view(-1, 1)[: len(wide)]
    gate, up = wide.chunk(2, -1)[:: 1 if activate_left else -1]
    hidden = ref.clamped_swiglu(gate, up, *([limit or torch.inf, alpha, glu_bias] if swiglu_mode else []))
    y[: len(wide)], scale[: len(wide)] = ref.dynamic_quant(hidden, None)


kernel(
    "ClippedSwiglu(x, groups, int dim=-1, double alpha, double limit, double bias, bool interleaved, out y)",
    ref.clipped_swiglu,
)


@computes("GeluMul(x, str approximate, out y)")
def _gelu_mul(x: Tensor, approximate: str) -> Any:
    require(x.ndim >= 2 and x.shape[-1] <= 1024, "it takes rows of at most 1024 columns")
    return ref.gelu_mul(x, approximate)


kernel("GeGluV3(input, int dim=-1, int approximate, bool activate_left, out y, out activated)", ref.geglu)


@computes("RotaryPositionEmbedding(x, cos, sin, int mode, out y)")
@computes("RotaryPositionEmbeddingV2(x, cos, sin, int mode, rotation, out y)")
def _rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Any:
    require(x.shape[-1] % 2 == 0 and x.shape[-1] < 896, "the head size must be even, and below 896")
    require_dtype("cos", cos, x.dtype)
    # Any of the leading dimensions may be the tokens', and the others are the batch and the heads.
    others = sorted(x.shape[:-1])[:-1]
    require(
        (math.prod(others) if mode else max(others, default=1)) < 1000,
        "the batch and the heads must be below 1000",
    )
    require(
        not mode or sum(n > 1 for n in cos.shape[:-1]) <= 1, "interleaved angles may differ by token alone"
    )
    return ref.rotary_mul(x, cos, sin, ("half", "interleave")[mode])


_SECTIONS = [16, 24, 24], [24, 20, 20], [8, 12, 12], [16, 16, 16, 16]
_LOOKUP = "strided positions, strided q, strided k, table angles, sections, int head_size, bool neox"


@computes(f"RopeWithSinCosCache({_LOOKUP}, out q_out, out k_out)")
@computes(f"RopeWithSinCosCacheV2({_LOOKUP}, int cache_mode, out q_out, out k_out)")
def _rope_lookup(
    positions: Tensor, q: Tensor, k: Tensor, angles: Tensor, sections: Any, head_size: int, neox: bool
) -> Any:
    sizes = head_size * q.itemsize, angles.shape[-1] * q.itemsize
    require(all(size % 64 == 0 for size in sizes), "the head and rotary sizes must be multiples of 64 bytes")
    require(not any(sections or ()) or sections in _SECTIONS, f"the sections must be one of {_SECTIONS}")
    return ref.mrope(positions, q, k, angles, head_size, sections, "half" if neox else "interleave")


@computes("InterleaveRope(x, cos, sin, out y)")
def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Reads interleaved pairs, and writes them as two halves."""
    require(x.ndim == 4 and x.shape[-1] == 64, "it takes four dimensions, and a head size of 64")
    require(cos.shape[:2] == (len(x), 1), "the angles need x's batch, and one head")
    first, second = x[..., ::2].float(), x[..., 1::2].float()
    return torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin
