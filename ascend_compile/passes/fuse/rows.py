"""Fusions on one device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.fx.facts import facts
from ascend_compile.fx.nodes import arguments, describe, first_input, is_aten, is_last, op_name, results, val
from ascend_compile.fx.sizes import same_shape
from ascend_compile.ops.kernel import Declined, require
from ascend_compile.passes.matching import (
    Columns,
    columns,
    halves_of,
    is_cast,
    is_number,
    is_reshape,
    is_row_view,
    is_tensor,
    is_upcast,
    operands,
    skip_views,
    width,
)
from ascend_compile.passes.rule import OUT_OF_PLACE, Context, Rewrite, fuse, producer, rewrite
from ascend_compile.vendor.opaque import CAST


@fuse("add_rms_norm", ops.rms_norm, level=1)
def add_rms_norm(norm: Node, context: Context) -> Rewrite | None:
    """`rms_norm(x + r, w)` -> `add_rms_norm(x, r, w)`, which also gives the sum"""
    named = arguments(norm)
    total, dtype = skip_views(named.pop("x"), is_row_view), named.pop("dtype")
    if not (terms := _residual_terms(total)):
        return None
    if dtype:  # the sum and the norm are in fp32, and each is cast back
        terms = [skip_views(term, is_upcast) for term in terms]
        require({val(term).dtype for term in terms} == {dtype}, f"the norm gives {dtype}, unlike its input")
        total = next((user for user in total.users if is_cast(user) and val(user).dtype == dtype), None)
        require(total or dtype != torch.float16, "the model keeps the sum in fp32, and fp16 may not hold it")
    return rewrite(ops.add_rms_norm, [*results(norm), total], x=terms[0], residual=terms[1], **named)


@fuse("add_layer_norm", ops.layer_norm, level=2)
def add_layer_norm(norm: Node, context: Context) -> Rewrite | None:
    """`layer_norm(x + r, w, b)` -> `add_layer_norm(x, r, w, b)`, which also gives the sum"""
    named = arguments(norm)
    total = skip_views(named.pop("x"), is_row_view)
    if not (terms := _residual_terms(total)):
        return None
    return rewrite(ops.add_layer_norm, [*results(norm), total], x=terms[0], residual=terms[1], **named)


@fuse("clamped_swiglu", ops.swiglu, level=1)
def clamped_swiglu(swiglu: Node, context: Context) -> Rewrite | None:
    """`swiglu(clamp(gate, max=n), clamp(up, -n, n))` -> `clamped_swiglu(x, n)`, for the halves of `x`"""
    if not context.target.offers(ops.clamped_swiglu):
        return None
    named = arguments(swiglu)
    is_joined = is_aten(named["x"], "cat") and is_last(arguments(named["x"])["dim"], named["x"])
    parts = arguments(named["x"])["tensors"] if is_joined and not named["up"] else [named["x"], named["up"]]
    if len(parts) != 2 or not all(is_aten(part, "clamp") for part in parts):
        return None
    gate, up = map(arguments, parts)
    if not (
        is_number(limit := gate["max"]) and (x := halves_of(first_input(parts[0]), first_input(parts[1])))
    ):
        return None
    is_usual = limit > 0 and (gate["min"], up["min"], up["max"]) == (None, -limit, limit)
    require(is_usual, "the gate and the other factor have different limits")
    return rewrite(ops.clamped_swiglu, results(swiglu), x=x, limit=float(limit))


@fuse("qk_norm_rope", ops.rope_lookup, level=1)
def qk_norm_rope(rope: Node, context: Context) -> Rewrite | None:
    """`q, k, v = split(qkv); rope_lookup(rms_norm(q), rms_norm(k))` -> `qk_norm_rope(qkv)`"""
    named = arguments(rope)
    q, k = _head_norm(named["q"]), _head_norm(named["k"])
    if not q or not k:
        return None
    require(not named["sections"], "the positions are multimodal")
    q_part, k_part = (columns(skip_views(norm["x"], is_reshape)) for norm in (q, k))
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
    v_weight = norms[2]["weight"] if len(norms) > 2 else None
    is_unweighted = v_weight and facts(v_weight).stands_for_no_weight and not q["offset"]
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
        v_weight=None if is_unweighted else v_weight,
        ones=v_weight if is_unweighted else None,
        q_bias=q["bias"],
        k_bias=k["bias"],
        eps=q["eps"],
        offset=q["offset"],
        **{name: named[name] for name in ("positions", "table", "head_size", "interleaved")},
    )


@fuse("norm_quant", ops.quantise, level=1)
def norm_quant(quant: Node, context: Context) -> Rewrite | None:
    """`quantise(add_rms_norm(x, r, w))` -> `norm_quant(x, r, w)`"""
    scheme = arguments(quant)
    if not (norm := producer(scheme.pop("x"), ops.add_rms_norm, ops.rms_norm)):
        return None
    named = {"residual": None, **arguments(norm)}
    require(not named.pop("dtype", None), "the norm changes the dtype")
    total = results(norm)[1] if named["residual"] else None
    return rewrite(ops.norm_quant, [*results(quant), total], **named, **scheme)


@fuse("norm_cast", "aten::to", "aten::_to_copy", "aten::type_as", *CAST.names, level=1)
def norm_cast(cast: Node, context: Context) -> Rewrite | None:
    """`add_rms_norm(x, r, w).float()`, as MoE routers need it -> `add_rms_norm_cast(x, r, w)`"""
    if not (is_cast(cast) or op_name(cast) in CAST.names) or not context.target.offers(ops.add_rms_norm_cast):
        return None
    norm = producer(first_input(cast), ops.add_rms_norm)
    if not norm or val(cast).dtype != torch.float32 or val(first_input(cast)).dtype == torch.float32:
        return None
    return rewrite(ops.add_rms_norm_cast, [*results(norm), cast], **arguments(norm))


@fuse("swiglu_quant", ops.quantise, level=2)
def swiglu_quant(quant: Node, context: Context) -> Rewrite | None:
    """`quantise(swiglu(x))` -> `swiglu_quant(x)`"""
    scheme = arguments(quant)
    if not (swiglu := producer(scheme.pop("x"), ops.swiglu)):
        return None
    return rewrite(ops.swiglu_quant, results(quant), **arguments(swiglu), **scheme)


@fuse("scale_add", "aten::add", "aten::_foreach_add", level=1)
def scale_add(add: Node, context: Context) -> Rewrite | None:
    """`x * scale + y` -> `scale_add(x, y, scale)`"""
    for product, y in _addends(add):
        if is_aten(product, "mul_") and is_number(product.args[1]) and _alike(product, y):
            raise Declined(
                f"{describe(product)} writes in place to memory that others may read", OUT_OF_PLACE
            )
        for x, scale in operands(product, "mul"):
            if is_number(scale) and _alike(x, y) and val(x).is_floating_point():
                # A kernel may hold the scale in x's dtype, where a plain multiplication holds it in fp32.
                limits = torch.finfo(val(x).dtype)
                require(
                    limits.tiny <= abs(scale) <= limits.max, f"{limits.dtype} cannot hold the scale {scale}"
                )
                return rewrite(ops.scale_add, results(add), x=x, y=y, scale=float(scale))
    return None


def _addends(add: Node) -> Iterator[tuple[Any, Any]]:
    """As `operands`. For super kernels, vllm-ascend spells the add as a `_foreach_add` of one pair."""
    if add.target is not torch.ops.aten._foreach_add.List:
        yield from operands(add, "add")
    elif (named := arguments(add))["alpha"] == 1 and len(named["self"]) == 1:
        (a,), (b,) = named["self"], named["other"]
        yield from ((a, b), (b, a))


def _alike(a: object, b: object) -> bool:
    return (
        is_tensor(a)
        and is_tensor(b)
        and val(a).dtype == val(b).dtype
        and same_shape(val(a).shape, val(b).shape)
    )


def _residual_terms(total: Node) -> list[Node] | None:
    for a, b in operands(total, "add"):
        if is_tensor(a) and is_tensor(b):
            require(
                _alike(a, b),
                "the add before the norm broadcasts or mixes dtypes",
                "Give both terms of the add one shape and one dtype.",
            )
            return [a, b]
    return None


def _head_norm(node: Node) -> dict[str, Any] | None:
    """The arguments of the norm that made `node`, and the bias that was added after it."""
    node, bias = skip_views(node, is_reshape), None
    for normed, addend in operands(node, "add"):
        if is_tensor(addend) and val(addend).ndim == 1 and width(addend) == width(node):
            node, bias = normed, addend
    norm = producer(node, ops.rms_norm, through=is_reshape)
    return {**arguments(norm), "bias": bias} if norm else None


def _only_norm_of(node: Node) -> Node | None:
    while len(node.users) == 1:
        (node,) = node.users
        if not is_reshape(node):
            return node if node.target is ops.rms_norm else None
    return None
