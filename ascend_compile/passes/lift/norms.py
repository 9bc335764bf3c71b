"""Spellings of RMSNorm and LayerNorm."""

from typing import Any

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.fx.nodes import arguments, first_input, is_aten, op_name, results, val
from ascend_compile.fx.sizes import same_size
from ascend_compile.ops.kernel import Declined, require
from ascend_compile.passes.matching import (
    is_cast,
    is_last,
    is_number,
    is_tensor,
    is_upcast,
    only_user,
    operands,
    skip_views,
)
from ascend_compile.passes.rule import Context, Rewrite, lift, rewrite

_GEMMA_KERNELS = ("npu::npu_gemma_rms_norm", "_C_ascend::npu_gemma_rms_norm")


@lift("rms_norm", "vllm_ir::rms_norm", "npu::npu_rms_norm", "aten::rms_norm", *_GEMMA_KERNELS)
def rms_norm_op(node: Node, context: Context) -> Rewrite | None:
    """`npu_rms_norm(x, w)`, `F.rms_norm` and the like -> `rms_norm(x, w)`"""
    named, x = arguments(node), first_input(node)
    weight = named.get("weight") or named.get("gamma")
    _require_whole_rows(named, weight)
    eps = named.get("epsilon", named.get("eps"))
    require(eps is not None, "epsilon is left to torch's default; pass one")
    offset = float(op_name(node) in _GEMMA_KERNELS)
    weight, offset = (weight, offset) if offset else _weight_and_offset(weight)
    return rewrite(ops.rms_norm, results(node)[:1], x=x, weight=weight, eps=_constant(eps), offset=offset)


@lift("rms_norm", "aten::rsqrt", "aten::sqrt", "aten::pow")
def rms_norm_arithmetic(root: Node, context: Context) -> Rewrite | None:
    """`x * rsqrt(mean(x ** 2) + eps) * w`, with casts anywhere -> `rms_norm(x, w)`"""
    if is_aten(root, "pow") and root.args[1] != -0.5:
        return None
    terms = [(skip_views(a), b) for a, b in operands(root.args[0], "add") if is_aten(skip_views(a), "mean")]
    if not terms or not (x := _squared(first_input(terms[0][0]))):
        return None
    mean, eps = terms[0]
    named = arguments(mean)
    dims = named.get("dim") or []
    require(
        len(dims) == 1 and is_last(dims[0], x) and named["keepdim"], "the mean is not over the last dimension"
    )

    scaling = "div" if is_aten(root, "sqrt") else "mul"
    scaled = [
        u for u in root.users for a, b in operands(u, scaling) if b is root and skip_views(a, is_upcast) is x
    ]
    require(scaled, "the root mean square does not scale the tensor that it was taken from")
    result, weight = _tail(scaled[0], x)
    weight, offset = _weight_and_offset(weight)
    dtype = None if val(result).dtype == val(x).dtype else val(result).dtype
    return rewrite(ops.rms_norm, [result], x=x, weight=weight, eps=_constant(eps), offset=offset, dtype=dtype)


@lift(
    "add_rms_norm", "vllm_ir::fused_add_rms_norm", "npu::npu_add_rms_norm", "_C_ascend::npu_add_rms_norm_bias"
)
def add_rms_norm_op(node: Node, context: Context) -> Rewrite | None:
    """`npu_add_rms_norm(x, r, w)` and the like -> `add_rms_norm(x, r, w)`"""
    named, outputs = arguments(node), results(node)
    x, residual, weight = list(named.values())[:3]
    _require_whole_rows(named, weight)
    weight, offset = _weight_and_offset(weight)
    return rewrite(
        ops.add_rms_norm,
        [outputs[0], outputs[-1]],
        x=x,
        residual=residual,
        weight=weight,
        eps=_constant(named["epsilon"]),
        offset=offset,
        bias=named.get("beta"),
    )


@lift("layer_norm", "aten::layer_norm")
def layer_norm_op(node: Node, context: Context) -> Rewrite | None:
    """`F.layer_norm(x, w, b)` over the last dimension -> `layer_norm(x, w, b)`"""
    named = arguments(node)
    if len(named["normalized_shape"]) != 1 or not is_number(named["eps"]):
        return None
    return rewrite(
        ops.layer_norm, [node], x=named["input"], weight=named["weight"], bias=named["bias"], eps=named["eps"]
    )


def _constant(eps: Any) -> float:
    if not is_number(eps):
        raise Declined("epsilon is not a constant")
    return float(eps)


def _require_whole_rows(named: dict[str, Any], weight: Node | None) -> None:
    require(named.get("variance_size") is None, "the variance covers only part of each row")
    one_dimension = len(named.get("normalized_shape", [0])) == 1 and (not weight or val(weight).ndim == 1)
    require(one_dimension, "the norm covers more than the last dimension")


def _squared(node: Node) -> Node | None:
    node = skip_views(node)
    if is_aten(node, "square") or (is_aten(node, "pow") and node.args[1] == 2):
        return skip_views(node.args[0], is_upcast)
    for a, b in operands(node, "mul"):
        if skip_views(a, is_upcast) is skip_views(b, is_upcast):
            return skip_views(a, is_upcast)
    return None


def _tail(node: Node, x: Node) -> tuple[Node, Node | None]:
    """Follow casts and one weight. Stop at the last node of x's dtype, unless the weight comes later."""
    weight = None
    chain: list[tuple[Node, Node | None]] = [(node, None)]
    while user := only_user(node):
        factors = [b for a, b in operands(user, "mul") if a is node and _is_row_of(b, x)]
        if factors and weight is None:
            weight = factors[0]
        else:
            widest = val(node).dtype.itemsize if weight else 8
            if not (is_cast(user) and first_input(user) is node and 2 <= val(user).dtype.itemsize <= widest):
                break
        is_rounded = val(node).dtype != val(x).dtype and val(node).dtype.itemsize <= val(x).dtype.itemsize
        if is_rounded and val(user).dtype != val(node).dtype:
            return chain[-1]  # one kernel would skip a rounding that shows in the wider result
        chain.append((node := user, weight))
    ends = [link for link in chain if val(link[0]).dtype == val(x).dtype and link[1] is weight]
    return chain[-1] if val(node).dtype.itemsize < val(x).dtype.itemsize else (ends or chain)[-1]


def _is_row_of(node: Any, x: Node) -> bool:
    if not is_tensor(node) or val(node).ndim != 1 or not val(node).is_floating_point():
        return False
    return same_size(val(node).shape[0], val(x).shape[-1])


def _weight_and_offset(weight: Node | None) -> tuple[Node | None, float]:
    """Gemma's `1 + weight` as the weight and the 1."""
    weight = skip_views(weight, is_upcast)
    for base, offset in operands(weight, "add"):
        if weight and is_tensor(base) and is_number(offset) and only_user(weight):
            return skip_views(base, is_upcast), float(offset)
    return weight, 0.0
