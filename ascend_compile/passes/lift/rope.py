"""Spellings of rotary position embeddings."""

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.fx.nodes import arguments, first_input, is_aten, val
from ascend_compile.fx.sizes import same_shape
from ascend_compile.ops.kernel import require
from ascend_compile.passes.matching import (
    halves_of,
    is_last,
    is_reshape,
    is_tensor,
    operands,
    skip_views,
    width,
)
from ascend_compile.passes.rule import Context, Rewrite, as_our_op, lift, rewrite
from ascend_compile.vendor.table import lifted_to


@lift("rope", *lifted_to(ops.rope_lookup))
def rope_op(node: Node, context: Context) -> Rewrite | None:
    """`rotary_embedding(positions, q, k, table)` and the like -> `rope_lookup(positions, q, k, table)`"""
    if lookup := as_our_op(node):
        lookup.args.update({name: skip_views(lookup.args[name]) for name in ("positions", "q", "k", "table")})
    return lookup


@lift("rope", "aten::add")
def rope_by_columns(node: Node, context: Context) -> Rewrite | None:
    """`x * cos + rotate(x) * sin`, as transformers writes it -> `rope(x, cos, sin)`"""
    for straight, turned in operands(node, "add"):
        for rotated, sin in operands(turned, "mul"):
            if not (joined := _joined(rotated)) or not is_aten(negated := skip_views(joined[0]), "neg"):
                continue
            if x := halves_of(joined[1], first_input(negated), interleaved=joined[2]):
                cosines = [cos for same, cos in operands(straight, "mul") if skip_views(same) is x]
                require(cosines, "the cosine does not multiply the tensor that is rotated")
                return _rope(node, x, cosines[0], sin, joined[2], width(x))
    return None


@lift("rope", "aten::cat", "aten::concat", "aten::flatten", "aten::view", "aten::reshape")
def rope_by_pairs(node: Node, context: Context) -> Rewrite | None:
    """`cat(x1 * cos - x2 * sin, x2 * cos + x1 * sin)`, as vLLM writes it -> `rope(x, cos, sin)`"""
    if not (joined := _joined(node)):
        return None
    for minuend, subtrahend in operands(joined[0], "sub"):
        for x1, cos in operands(minuend, "mul"):
            for x2, sin in operands(subtrahend, "mul"):
                if x := halves_of(x1, x2, interleaved=joined[2]):
                    terms = [
                        ({*a}, {*b})
                        for first, second in operands(joined[1], "add")
                        for a in operands(first, "mul")
                        for b in operands(second, "mul")
                    ]
                    require(({x2, cos}, {x1, sin}) in terms, "the second half is not the matching rotation")
                    return _rope(node, x, cos, sin, joined[2], width(x1))
    return None


def _joined(node: object) -> tuple[Node, Node, bool] | None:
    """Two tensors put side by side, or interleaved (True), along the last dimension."""
    if not is_tensor(node):
        return None
    join = skip_views(node, is_reshape)
    if not is_aten(join, "cat", "concat", "stack"):
        return None
    named = arguments(join)
    if len(named["tensors"]) != 2 or not is_last(named["dim"], join):
        return None
    a, b = named["tensors"]
    if not val(a).ndim or not same_shape(val(node).shape, [*val(a).shape[:-1], 2 * val(a).shape[-1]]):
        return None
    return a, b, is_aten(join, "stack")


def _rope(result: Node, x: Node, cos: object, sin: object, interleaved: bool, angles: int | None) -> Rewrite:
    for factor in cos, sin:
        require(is_tensor(factor) and width(factor) == angles, "cos and sin do not have one value per column")
    require(same_shape(val(result).shape, val(x).shape), "cos and sin broadcast the result beyond x's shape")
    return rewrite(ops.rope, [result], x=x, cos=cos, sin=sin, interleaved=interleaved)
