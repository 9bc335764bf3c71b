"""Fusions on one device."""

from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.fx.nodes import arguments, first_input, results, val
from ascend_compile.fx.sizes import same_shape
from ascend_compile.ops.kernel import require
from ascend_compile.passes.rule import Context, Rewrite, fuse, producer, rewrite
from ascend_compile.passes.spelling import (
    Columns,
    behind,
    casts,
    columns,
    is_number,
    is_tensor,
    operands,
    reshapes,
    row_views,
    upcasts,
    width,
)


@fuse("add_rms_norm", ops.rms_norm, level=1)
def add_rms_norm(norm: Node, context: Context) -> Rewrite | None:
    """Add the residual inside the norm."""
    named = arguments(norm)
    total, dtype = behind(named.pop("x"), row_views), named.pop("dtype")
    if not (terms := _residual_terms(total)):
        return None
    if dtype:  # the sum and the norm are in fp32, and each is cast back
        terms = [behind(term, upcasts) for term in terms]
        require({val(term).dtype for term in terms} == {dtype}, f"the norm gives {dtype}, unlike its input")
        total = next((user for user in total.users if casts(user) and val(user).dtype == dtype), None)
    return rewrite(ops.add_rms_norm, [*results(norm), total], x=terms[0], residual=terms[1], **named)


@fuse("add_layer_norm", ops.layer_norm, level=2)
def add_layer_norm(norm: Node, context: Context) -> Rewrite | None:
    named = arguments(norm)
    total = behind(named.pop("x"), row_views)
    if not (terms := _residual_terms(total)):
        return None
    return rewrite(ops.add_layer_norm, [*results(norm), total], x=terms[0], residual=terms[1], **named)


@fuse("norm_quant", ops.quantise, level=1)
def norm_quant(quant: Node, context: Context) -> Rewrite | None:
    """Quantise inside the norm, which saves a round trip of the activations."""
    scheme = arguments(quant)
    if not (norm := producer(scheme.pop("x"), ops.add_rms_norm, ops.rms_norm)):
        return None
    named = {"residual": None, **arguments(norm)}
    require(not named.pop("dtype", None), "the norm changes the dtype")
    total = results(norm)[1] if named["residual"] else None
    return rewrite(ops.norm_quant, [*results(quant), total], **named, **scheme)


@fuse("norm_cast", "aten::to", "aten::_to_copy", "aten::type_as", level=1)
def norm_cast(cast: Node, context: Context) -> Rewrite | None:
    """Have the norm write its result in fp32 as well, as MoE routers need it."""
    if not casts(cast) or not context.target.offers(ops.add_rms_norm_cast):
        return None
    norm = producer(first_input(cast), ops.add_rms_norm)
    if not norm or val(cast).dtype != torch.float32 or val(first_input(cast)).dtype == torch.float32:
        return None
    return rewrite(ops.add_rms_norm_cast, [*results(norm), cast], **arguments(norm))


@fuse("swiglu_quant", ops.quantise, level=2)
def swiglu_quant(quant: Node, context: Context) -> Rewrite | None:
    scheme = arguments(quant)
    if not (swiglu := producer(scheme.pop("x"), ops.swiglu)):
        return None
    return rewrite(ops.swiglu_quant, results(quant), **arguments(swiglu), **scheme)


@fuse("qk_norm_rope", ops.rope_lookup, level=1)
def qk_norm_rope(rope: Node, context: Context) -> Rewrite | None:
    """Split the QKV product, normalise each head of q and k, and rotate them, in one kernel."""
    named = arguments(rope)
    q, k = _head_norm(named["q"]), _head_norm(named["k"])
    if not q or not k:
        return None
    require(not named["sections"], "the positions are multimodal")
    q_part, k_part = (columns(behind(norm["x"], reshapes)) for norm in (q, k))
    require(q_part and k_part, "q and k do not come from a split")
    assert q_part and k_part
    qkv, kv_size = q_part.source, k_part.stop - k_part.start
    v_part = Columns(qkv, k_part.stop, k_part.stop + kv_size)
    in_order = q_part.start == 0 and k_part == Columns(qkv, q_part.stop, k_part.stop)
    require(in_order and q_part.step == 1 and v_part.stop == width(qkv), "the split is not q, k, v")
    v = next((part for user in qkv.users for part in (user, *user.users) if columns(part) == v_part), None)

    norms = [q, k]
    if v and (v_norm := _only_norm_of(v)):
        norms.append(arguments(v_norm))
        (v,) = results(v_norm)
    require(q["weight"] and k["weight"], "the norm of q or k has no weight")
    require(bool(q["bias"]) == bool(k["bias"]), "only one of q and k has a bias")
    for norm in norms:
        require(width(norm["x"]) == named["head_size"], "a norm is not over one head")
        require(not norm["dtype"], "a norm changes the dtype")
        require(
            (norm["eps"], norm["offset"]) == (q["eps"], q["offset"]), "the norms differ in epsilon or form"
        )
    return rewrite(
        ops.qk_norm_rope,
        [*results(rope), v],
        qkv=qkv,
        q_size=q_part.stop,
        q_weight=q["weight"],
        k_weight=k["weight"],
        v_norm=len(norms) > 2,
        v_weight=norms[2]["weight"] if len(norms) > 2 else None,
        q_bias=q["bias"],
        k_bias=k["bias"],
        eps=q["eps"],
        offset=q["offset"],
        **{name: named[name] for name in ("positions", "table", "head_size", "interleaved")},
    )


@fuse("scale_add", "aten::add", level=1)
def scale_add(add: Node, context: Context) -> Rewrite | None:
    for product, y in operands(add, "add"):
        for x, scale in operands(product, "mul"):
            if is_number(scale) and _alike(x, y) and val(x).is_floating_point():
                # A kernel may hold the scale in x's dtype, where a plain multiplication holds it in fp32.
                limits = torch.finfo(val(x).dtype)
                require(
                    limits.tiny <= abs(scale) <= limits.max, f"{limits.dtype} cannot hold the scale {scale}"
                )
                return rewrite(ops.scale_add, [add], x=x, y=y, scale=float(scale))
    return None


@fuse("pack_weights", ops.linear, level=3)
def pack_weights(linear: Node, context: Context) -> Rewrite | None:
    if not context.target.offers(ops.packed_linear):
        return None
    return rewrite(ops.packed_linear, results(linear), **arguments(linear))


def _alike(a: Any, b: Any) -> bool:
    return (
        is_tensor(a)
        and is_tensor(b)
        and val(a).dtype == val(b).dtype
        and same_shape(val(a).shape, val(b).shape)
    )


def _residual_terms(total: Node) -> list[Node] | None:
    for a, b in operands(total, "add"):
        if is_tensor(a) and is_tensor(b):
            require(_alike(a, b), "the add before the norm broadcasts or mixes dtypes")
            return [a, b]
    return None


def _head_norm(node: Node) -> dict[str, Any] | None:
    """The arguments of the norm that made `node`, and the bias that was added after it."""
    node, bias = behind(node, reshapes), None
    for normed, addend in operands(node, "add"):
        if is_tensor(addend) and val(addend).ndim == 1 and width(addend) == width(node):
            node, bias = normed, addend
    norm = producer(node, ops.rms_norm, through=reshapes)
    return {**arguments(norm), "bias": bias} if norm else None


def _only_norm_of(node: Node) -> Node | None:
    while len(node.users) == 1:
        (node,) = node.users
        if not reshapes(node):
            return node if node.target is ops.rms_norm else None
    return None
