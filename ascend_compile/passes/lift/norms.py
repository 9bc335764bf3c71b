"""Spellings of RMSNorm and LayerNorm."""

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.fx.nodes import arguments, first_input, is_aten, val
from ascend_compile.fx.sizes import same_size
from ascend_compile.ops.kernel import require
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
from ascend_compile.passes.rule import Context, Rewrite, as_our_op, lift, rewrite
from ascend_compile.vendor.norms import PASS_A_FLOAT, norm_of
from ascend_compile.vendor.table import lifted_to


@lift("rms_norm", "aten::rms_norm", *lifted_to(ops.rms_norm))
def rms_norm_op(node: Node, context: Context) -> Rewrite | None:
    """`npu_rms_norm(x, w)`, `F.rms_norm` and the like -> `rms_norm(x, w)`"""
    if not is_aten(node, "rms_norm"):
        return _with_offset(as_our_op(node))
    x, shape, weight, eps = arguments(node).values()
    require(len(shape) == 1, "the norm covers more than the last dimension")
    require(eps is not None, "epsilon is left to torch's default; pass one", PASS_A_FLOAT)
    return _with_offset(rewrite(ops.rms_norm, [node], **norm_of(x, weight, eps)))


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
    dtype = None if val(result).dtype == val(x).dtype else val(result).dtype
    return _with_offset(rewrite(ops.rms_norm, [result], **norm_of(x, weight, eps), dtype=dtype))


@lift("add_rms_norm", *lifted_to(ops.add_rms_norm))
def add_rms_norm_op(node: Node, context: Context) -> Rewrite | None:
    """`npu_add_rms_norm(x, r, w)` and the like -> `add_rms_norm(x, r, w)`"""
    return _with_offset(as_our_op(node))


@lift("layer_norm", "aten::layer_norm")
def layer_norm_op(node: Node, context: Context) -> Rewrite | None:
    """`F.layer_norm(x, w, b)` over the last dimension -> `layer_norm(x, w, b)`"""
    named = arguments(node)
    if len(named["normalized_shape"]) != 1 or not is_number(named["eps"]):
        return None
    return rewrite(
        ops.layer_norm, [node], x=named["input"], weight=named["weight"], bias=named["bias"], eps=named["eps"]
    )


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


def _is_row_of(node: object, x: Node) -> bool:
    if not is_tensor(node) or val(node).ndim != 1 or not val(node).is_floating_point():
        return False
    return same_size(val(node).shape[0], val(x).shape[-1])


def _with_offset(norm: Rewrite | None) -> Rewrite | None:
    """Takes Gemma's `1 + weight` as the weight and the 1."""
    if not norm or norm.args["offset"]:
        return norm
    norm.args["weight"] = weight = skip_views(norm.args["weight"], is_upcast)
    for base, offset in operands(weight, "add"):
        if is_tensor(base) and is_number(offset) and only_user(weight):
            norm.args.update(weight=skip_views(base, is_upcast), offset=float(offset))
    return norm
