"""Norms, alone and fused with the add before them or the quantisation after them."""

import functools
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.devices.ascend.limits import (
    A2,
    A3,
    A950,
    CHIPS,
    DIMENSIONS,
    FLOATS,
    HALF,
    NO_BIAS,
    NOT_310P,
    P310,
    SMALL_OFFSET,
    at_least,
    one_of,
    per_column,
    presence,
    scheme,
    vendor_kernel,
    width,
)
from ascend_compile.ops import Args, Results
from ascend_compile.ops.kernel import Site

npu = torch.ops.npu
_NORM = presence("weight", "present"), DIMENSIONS, SMALL_OFFSET
_THEIR_PASS = "vllm_ascend/compilation/passes/norm_quant_fusion_pass.py"
# vllm_ascend/batch_invariant.py splits the add from the norm, since these kernels are not batch-invariant.
_add_norm = functools.partial(vendor_kernel, batch_invariant=False)


def with_offset(weight: Tensor, offset: float) -> Tensor:
    return weight + offset if offset else weight


def _static_dtypes(args: Args, site: Site) -> str:
    native = args["x"].dtype == args["scale"].dtype == args["zero"].dtype == torch.bfloat16
    return "usable" if native or {"scale", "zero"} <= set(site.weights) else "converted at every step"


@vendor_kernel(
    ops.rms_norm,
    "npu::npu_rms_norm",
    CHIPS,
    FLOATS,
    *_NORM,
    one_of("the result's dtype", lambda args, site: args["dtype"] or "x's", "x's"),
    source="docs; vllm_ascend/ops/layernorm.py calls it on every chip",
)
def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: None) -> Results:
    return (npu.npu_rms_norm(x, with_offset(weight, offset), eps)[0],)


@_add_norm(
    ops.add_rms_norm,
    "npu::npu_add_rms_norm",
    CHIPS,
    FLOATS,
    *_NORM,
    covers=lambda args: args["bias"] is None,
    source="docs",
)
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: None
) -> Results:
    y, _, total = npu.npu_add_rms_norm(x, residual, with_offset(weight, offset), eps)
    return y, total


@_add_norm(
    ops.add_rms_norm,
    "_C_ascend::npu_add_rms_norm_bias",
    (A2, A3),
    FLOATS,
    *_NORM,
    covers=lambda args: args["bias"] is not None,
    source="vllm_ascend/ops/layernorm.py",
)
def add_rms_norm_bias(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: Tensor
) -> Results:
    y, _, total = torch.ops._C_ascend.npu_add_rms_norm_bias(
        x, residual, with_offset(weight, offset), bias, eps
    )
    return y, total


@_add_norm(
    ops.add_rms_norm_cast, "npu::npu_add_rms_norm_cast", NOT_310P, HALF, *_NORM, NO_BIAS, source="ops-nn"
)
def add_rms_norm_cast(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: None
) -> Results:
    wide, y, _, total = npu.npu_add_rms_norm_cast(x, residual, with_offset(weight, offset), eps)
    return y, total, wide


@_add_norm(
    ops.add_layer_norm,
    "npu::npu_add_layer_norm",
    NOT_310P,
    FLOATS,
    *_NORM[:2],
    presence("bias", "present"),
    source="ops-nn",
)
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Results:
    y, _, _, total = npu.npu_add_layer_norm(x, residual, weight, bias, eps, additional_output=True)
    return y, total


@_add_norm(
    ops.norm_quant,
    "npu::npu_add_rms_norm_quant",
    CHIPS,
    HALF,
    *_NORM,
    per_column(lambda columns: columns),
    one_of("the scale", _static_dtypes, "usable"),
    at_least("the last dimension", width("x"), 32, (P310,)),
    covers=scheme("static"),
    source=f"docs; for the 950, {_THEIR_PASS}",
)
def norm_static_quant(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    bias: Any,
    scale: Tensor,
    zero: Tensor,
    **_: Any,
) -> Results:
    half = x.dtype == torch.float16
    scale, zero = scale.to(torch.float32 if half else x.dtype), zero.to(torch.int32 if half else x.dtype)
    y, _, total = npu.npu_add_rms_norm_quant(
        x, residual, with_offset(weight, offset), scale, zero, bias, epsilon=eps
    )
    return y, None, total


@_add_norm(
    ops.norm_quant,
    "npu::npu_add_rms_norm_dynamic_quant",
    NOT_310P,
    HALF,
    *_NORM,
    covers=scheme("dynamic"),
    source=f"docs; for the 950, {_THEIR_PASS}",
)
def norm_dynamic_quant(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: Any, **_: Any
) -> Results:
    y, _, total, scales, _ = npu.npu_add_rms_norm_dynamic_quant(
        x, residual, with_offset(weight, offset), beta=bias, epsilon=eps, output_mask=[True, False]
    )
    return y, scales, total


def _norm_mx_quant(
    x: Tensor, residual: Any, weight: Tensor, eps: float, offset: float, bias: Any, scale_alg: int, **_: Any
) -> Results:
    how = {"beta": bias, "epsilon": eps, "scale_alg": scale_alg, "dst_type": torch.float8_e4m3fn}
    if residual is None:
        y, scales, _ = npu.npu_rms_norm_dynamic_mx_quant(x, with_offset(weight, offset), **how)
        return y, scales, None
    y, total, scales, _ = npu.npu_add_rms_norm_dynamic_mx_quant(
        x, residual, with_offset(weight, offset), **how
    )
    return y, scales, total


_MX = (A950,), HALF, *_NORM
add_norm_mx_quant = _add_norm(
    ops.norm_quant, "npu::npu_add_rms_norm_dynamic_mx_quant", *_MX, covers=scheme("mx"), source=_THEIR_PASS
)(_norm_mx_quant)
norm_mx_quant = vendor_kernel(
    ops.norm_quant, "npu::npu_rms_norm_dynamic_mx_quant", *_MX, covers=scheme("mx", False), source=_THEIR_PASS
)(_norm_mx_quant)
