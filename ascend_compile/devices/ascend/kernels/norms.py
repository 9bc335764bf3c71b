"""Norms, alone and fused with the add before them or the quantisation after them."""

import functools

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.devices.ascend.limits import *
from ascend_compile.ops import Args, Results
from ascend_compile.ops.kernel import Site

npu = torch.ops.npu
_NORM = presence("weight", "present"), DIMENSIONS, SMALL_OFFSET
# vllm_ascend/batch_invariant.py splits the add from the norm, since these kernels are not batch-invariant.
_add_norm = functools.partial(vendor_kernel, batch_invariant=False)


def with_offset(weight: Tensor, offset: float) -> Tensor:
    return weight + offset if offset else weight


def _static_dtypes(args: Args, site: Site) -> str:
    native = args["x"].dtype == args["scale"].dtype == args["zero"].dtype == torch.bfloat16
    return "usable" if native or {"scale", "zero"} <= set(site.weights) else "converted at every step"


@within(*_NORM, one_of("the result's dtype", lambda args, site: args["dtype"] or "x's", "x's"))
@vendor_kernel(ops.rms_norm, "npu::npu_rms_norm", CHIPS, FLOATS)
def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: None) -> Results:
    """Source: docs; vllm_ascend/ops/layernorm.py calls it on every chip."""
    return (npu.npu_rms_norm(x, with_offset(weight, offset), eps)[0],)


@within(*_NORM)
@_add_norm(ops.add_rms_norm, "npu::npu_add_rms_norm", CHIPS, FLOATS, covers=lambda args: args["bias"] is None)
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: None
) -> Results:
    """Source: docs."""
    y, _, total = npu.npu_add_rms_norm(x, residual, with_offset(weight, offset), eps)
    return y, total


@within(*_NORM)
@_add_norm(
    ops.add_rms_norm,
    "_C_ascend::npu_add_rms_norm_bias",
    (A2, A3),
    FLOATS,
    covers=lambda args: args["bias"] is not None,
)
def add_rms_norm_bias(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: Tensor
) -> Results:
    """Source: vllm_ascend/ops/layernorm.py."""
    y, _, total = torch.ops._C_ascend.npu_add_rms_norm_bias(
        x, residual, with_offset(weight, offset), bias, eps
    )
    return y, total


@within(*_NORM, NO_BIAS)
@_add_norm(ops.add_rms_norm_cast, "npu::npu_add_rms_norm_cast", NOT_310P, HALF)
def add_rms_norm_cast(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: None
) -> Results:
    """Source: ops-nn."""
    wide, y, _, total = npu.npu_add_rms_norm_cast(x, residual, with_offset(weight, offset), eps)
    return y, total, wide


@within(*_NORM[:2], presence("bias", "present"))
@_add_norm(ops.add_layer_norm, "npu::npu_add_layer_norm", NOT_310P, FLOATS)
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Results:
    """Source: ops-nn."""
    y, _, _, total = npu.npu_add_layer_norm(x, residual, weight, bias, eps, additional_output=True)
    return y, total


@within(*_NORM, per_column(lambda columns: columns), one_of("the scale", _static_dtypes, "usable"))
@within(at_least("the last dimension", width("x"), 32, (P310,)))
@_add_norm(ops.norm_quant, "npu::npu_add_rms_norm_quant", CHIPS, HALF, covers=scheme("static"))
def norm_static_quant(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    bias: Tensor | None,
    scale: Tensor,
    zero: Tensor,
    **_: object,
) -> Results:
    """Source: docs; for the 950, vllm_ascend/compilation/passes/norm_quant_fusion_pass.py."""
    half = x.dtype == torch.float16
    scale, zero = scale.to(torch.float32 if half else x.dtype), zero.to(torch.int32 if half else x.dtype)
    y, _, total = npu.npu_add_rms_norm_quant(
        x, residual, with_offset(weight, offset), scale, zero, bias, epsilon=eps
    )
    return y, None, total


@within(*_NORM)
@_add_norm(ops.norm_quant, "npu::npu_add_rms_norm_dynamic_quant", NOT_310P, HALF, covers=scheme("dynamic"))
def norm_dynamic_quant(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: Tensor | None, **_: object
) -> Results:
    """Source: docs; for the 950, vllm_ascend/compilation/passes/norm_quant_fusion_pass.py."""
    y, _, total, scales, _ = npu.npu_add_rms_norm_dynamic_quant(
        x, residual, with_offset(weight, offset), beta=bias, epsilon=eps, output_mask=[True, False]
    )
    return y, scales, total


def _norm_mx_quant(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: float,
    bias: Tensor | None,
    scale_alg: int,
    **_: object,
) -> Results:
    """Source: vllm_ascend/compilation/passes/norm_quant_fusion_pass.py."""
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
    ops.norm_quant, "npu::npu_add_rms_norm_dynamic_mx_quant", *_MX, covers=scheme("mx")
)(_norm_mx_quant)
norm_mx_quant = vendor_kernel(
    ops.norm_quant, "npu::npu_rms_norm_dynamic_mx_quant", *_MX, covers=scheme("mx", False)
)(_norm_mx_quant)
