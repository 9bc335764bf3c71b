"""How each of our ops calls its Ascend kernel. `limits.py` says when it may.

Weights are passed as they are, so a matrix keeps its NZ format.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile import ops
from ascend_compile.devices.ascend.limits import rope_layout
from ascend_compile.fx.sizes import static
from ascend_compile.ops import Args, Op, Results
from ascend_compile.ops.rotary import widen

npu = torch.ops.npu


@dataclass(frozen=True)
class Group:
    """One of vLLM's process groups, as the fused collectives address it."""

    communicator: str
    ranks: int
    mode: str


@dataclass(frozen=True)
class Lowering:
    name: str
    """The torch op that it calls, as `namespace::name`."""
    op: Op
    run: Callable[..., Results]
    covers: Callable[[Args], bool] = lambda args: True


def _gamma(weight: Tensor, offset: float) -> Tensor:
    return weight + offset if offset else weight


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: None) -> Results:
    return (npu.npu_rms_norm(x, _gamma(weight, offset), eps)[0],)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: None
) -> Results:
    y, _, total = npu.npu_add_rms_norm(x, residual, _gamma(weight, offset), eps)
    return y, total


def add_rms_norm_bias(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: Tensor
) -> Results:
    y, _, total = torch.ops._C_ascend.npu_add_rms_norm_bias(x, residual, _gamma(weight, offset), bias, eps)
    return y, total


def add_rms_norm_cast(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: None
) -> Results:
    wide, y, _, total = npu.npu_add_rms_norm_cast(x, residual, _gamma(weight, offset), eps)
    return y, total, wide


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Results:
    y, _, _, total = npu.npu_add_layer_norm(x, residual, weight, bias, eps, additional_output=True)
    return y, total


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
        x, residual, _gamma(weight, offset), scale, zero, bias, epsilon=eps
    )
    return y, None, total


def norm_dynamic_quant(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, bias: Any, **_: Any
) -> Results:
    y, _, total, scales, _ = npu.npu_add_rms_norm_dynamic_quant(
        x, residual, _gamma(weight, offset), beta=bias, epsilon=eps, output_mask=[True, False]
    )
    return y, scales, total


def norm_mx_quant(
    x: Tensor, residual: Any, weight: Tensor, eps: float, offset: float, bias: Any, scale_alg: int, **_: Any
) -> Results:
    how = {"beta": bias, "epsilon": eps, "scale_alg": scale_alg, "dst_type": torch.float8_e4m3fn}
    if residual is None:
        y, scales, _ = npu.npu_rms_norm_dynamic_mx_quant(x, _gamma(weight, offset), **how)
        return y, scales, None
    y, total, scales, _ = npu.npu_add_rms_norm_dynamic_mx_quant(x, residual, _gamma(weight, offset), **how)
    return y, scales, total


def swiglu(x: Tensor, up: None) -> Results:
    return (npu.npu_swiglu(x),)


def swiglu_static_quant(x: Tensor, reciprocal: Tensor, zero: Tensor, **_: Any) -> Results:
    y, _ = npu.npu_swiglu_quant(
        x,
        smooth_scales=reciprocal.float()[None],
        offsets=zero.float()[None],
        activate_left=True,
        quant_mode=0,
    )
    return y, None


def swiglu_dynamic_quant(x: Tensor, **_: Any) -> Results:
    # Not npu_swiglu_quant: by its own test, that returns 127 / max, the inverse of what a matmul takes.
    y, scales = npu.npu_dequant_swiglu_quant(_rows(x), activate_left=True, quant_mode=1)
    return y, scales


def gelu_mul(x: Tensor, up: None, approximate: str) -> Results:
    return (npu.npu_gelu_mul(x, approximate=approximate),)


def geglu(x: Tensor, up: None, approximate: str) -> Results:
    return (npu.npu_geglu(x, -1, int(approximate == "tanh"), activate_left=True)[0],)


def scale_add(x: Tensor, y: Tensor, scale: float) -> Results:
    return (torch.add(y, x, alpha=scale),)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Results:
    order = rope_layout(x, cos)
    assert order
    if cos.shape[-1] != x.shape[-1]:
        cos, sin = widen(cos, interleaved), widen(sin, interleaved)
    by_token = [t[(None,) * (x.ndim - t.ndim)].permute(order) for t in (x, cos, sin)]
    y = npu.npu_rotary_mul(*by_token, "interleave" if interleaved else "half")
    return (y.permute([order.index(dim) for dim in range(x.ndim)]),)


def rope_lookup(
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    table: Tensor,
    head_size: int,
    interleaved: bool,
    sections: Sequence[int] | None,
) -> Results:
    how = {"mrope_section": sections or [0, 0, 0], "rotary_mode": "interleave" if interleaved else "half"}
    # CANN reads the positions as contiguous int64, and follows only the row strides of q and k.
    q, k = (x if static(x.stride(-1)) == 1 else x.contiguous() for x in (q.flatten(1), k.flatten(1)))
    return tuple(npu.npu_mrope(positions.long().contiguous(), q, k, table, head_size, **how))


def _qk_norm_rope(kernel: str) -> Callable[..., Results]:
    def run(qkv: Tensor, q_size: int, head_size: int, offset: float, table: Tensor, **rest: Any) -> Results:
        q, k, v = getattr(torch.ops.vllm, kernel)(
            input=_rows(qkv).contiguous(),
            cos_sin_cache=table.contiguous(),
            positions=rest["positions"].contiguous(),
            q_hidden_size=q_size,
            kv_hidden_size=(qkv.shape[-1] - q_size) // 2,
            head_dim=head_size,
            **{name: _gamma(rest[name], offset) for name in ("q_weight", "k_weight")},
            **{name: rest[name] for name in ("eps", "q_bias", "k_bias")},
        )
        if rest["v_weight"] is not None:  # the kernel's norm of v has no weight, and ours may not be all ones
            v = (v.unflatten(-1, (-1, head_size)) * _gamma(rest["v_weight"], offset)).flatten(-2)
        return q, k, v

    return run


def matmul_all_reduce(x: Tensor, weight: Tensor, bias: None, group: Group) -> Results:
    return (npu.npu_mm_all_reduce_base(_rows(x), weight.t(), group.communicator),)


def matmul_reduce_scatter(
    x: Tensor, weight: Tensor, bias: None, group: Group, ranks: int, padded: bool
) -> Results:
    x = _rows(x)
    if padded:
        x = F.pad(x, (0, 0, 0, -x.shape[0] % ranks))
    return (npu.npu_mm_reduce_scatter_base(x, weight.t(), group.communicator, ranks, comm_mode=group.mode),)


def all_gather_matmul(x: Tensor, weight: Tensor, bias: None, group: Group, ranks: int) -> Results:
    how = {"gather_output": True, "comm_mode": group.mode}
    return tuple(npu.npu_all_gather_base_mm(x, weight.t(), group.communicator, ranks, **how))


def _scheme(name: str, residual: bool = True) -> Callable[[Args], bool]:
    return lambda args: args["scheme"] == name and (args.get("residual", True) is not None) == residual


def _has(name: str, present: bool = True) -> Callable[[Args], bool]:
    return lambda args: (args[name] is not None) == present


def _normalises_v(does: bool) -> Callable[[Args], bool]:
    return lambda args: args["v_norm"] == does


LOWERINGS = (
    Lowering("npu::npu_rms_norm", ops.rms_norm, rms_norm),
    Lowering("npu::npu_add_rms_norm", ops.add_rms_norm, add_rms_norm, _has("bias", False)),
    Lowering("_C_ascend::npu_add_rms_norm_bias", ops.add_rms_norm, add_rms_norm_bias, _has("bias")),
    Lowering("npu::npu_add_rms_norm_cast", ops.add_rms_norm_cast, add_rms_norm_cast),
    Lowering("npu::npu_add_layer_norm", ops.add_layer_norm, add_layer_norm),
    Lowering("npu::npu_add_rms_norm_quant", ops.norm_quant, norm_static_quant, _scheme("static")),
    Lowering("npu::npu_add_rms_norm_dynamic_quant", ops.norm_quant, norm_dynamic_quant, _scheme("dynamic")),
    Lowering("npu::npu_add_rms_norm_dynamic_mx_quant", ops.norm_quant, norm_mx_quant, _scheme("mx")),
    Lowering(
        "npu::npu_rms_norm_dynamic_mx_quant", ops.norm_quant, norm_mx_quant, _scheme("mx", residual=False)
    ),
    Lowering("npu::npu_swiglu", ops.swiglu, swiglu),
    Lowering("npu::npu_swiglu_quant", ops.swiglu_quant, swiglu_static_quant, _scheme("static")),
    Lowering("npu::npu_dequant_swiglu_quant", ops.swiglu_quant, swiglu_dynamic_quant, _scheme("dynamic")),
    Lowering("npu::npu_gelu_mul", ops.geglu, gelu_mul),
    Lowering("npu::npu_geglu", ops.geglu, geglu),
    Lowering("aten::add", ops.scale_add, scale_add),
    Lowering("npu::npu_rotary_mul", ops.rope, rope),
    Lowering("npu::npu_mrope", ops.rope_lookup, rope_lookup),
    *(
        Lowering(f"vllm::{kernel}", ops.qk_norm_rope, _qk_norm_rope(kernel), _normalises_v("vnorm" in kernel))
        for kernel in ("qkv_rmsnorm_rope", "qkv_rmsnorm_rope_simt", "qkv_rmsnorm_rope_vnorm")
    ),
    Lowering("npu::npu_mm_all_reduce_base", ops.matmul_all_reduce, matmul_all_reduce),
    Lowering("npu::npu_mm_reduce_scatter_base", ops.matmul_reduce_scatter, matmul_reduce_scatter),
    Lowering("npu::npu_all_gather_base_mm", ops.all_gather_matmul, all_gather_matmul),
)
