"""Spellings of rotary position embeddings."""

from typing import Any

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.fx.nodes import arguments, first_input, is_aten, op_name, results, val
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
from ascend_compile.passes.rule import Context, Rewrite, lift, rewrite


@lift("rope", "vllm_ir::rotary_embedding", "vllm::npu_rotary_embedding", "npu::npu_mrope")
def rope_op(node: Node, context: Context) -> Rewrite | None:
    """`rotary_embedding(positions, q, k, table)` and the like -> `rope_lookup(positions, q, k, table)`"""
    named = arguments(node)
    table, sections = named["cos_sin_cache"], named.get("mrope_section")
    require(
        named.get("offsets") is None and named.get("out_dtype") is None, "RoPE has offsets or its own dtype"
    )
    require(named.get("cache_mode") in (None, "default"), "the multimodal sections are interleaved")
    require(named.get("rotary_dim", width(table)) == width(table), "RoPE uses only part of its table")
    if op_name(node) == "npu::npu_mrope":
        interleaved = named["rotary_mode"] not in (None, "half")
    else:
        interleaved = not named.get("is_neox", named.get("is_neox_style"))
    return rewrite(
        ops.rope_lookup,
        results(node),
        positions=skip_views(named["positions"]),
        q=skip_views(named["query"]),
        k=skip_views(named["key"]),
        table=skip_views(table),
        head_size=named["head_size"],
        interleaved=interleaved,
        sections=list(sections) if sections and any(sections) else None,
    )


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


def _joined(node: Any) -> tuple[Node, Node, bool] | None:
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


def _rope(result: Node, x: Node, cos: Any, sin: Any, interleaved: bool, angles: int | None) -> Rewrite:
    for factor in cos, sin:
        require(is_tensor(factor) and width(factor) == angles, "cos and sin do not have one value per column")
    require(same_shape(val(result).shape, val(x).shape), "cos and sin broadcast the result beyond x's shape")
    return rewrite(ops.rope, [result], x=x, cos=cos, sin=sin, interleaved=interleaved)
