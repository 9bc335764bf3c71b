"""Fusions of a matmul with the collective or the transposes next to it, or with the packing of its weight."""

from typing import Any

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.fx.nodes import (
    arguments,
    describe,
    first_input,
    is_aten,
    is_launch,
    op_name,
    results,
    val,
)
from ascend_compile.fx.sizes import evaluate, same_size, static
from ascend_compile.ops.kernel import Declined, require
from ascend_compile.passes.matching import is_reshape, is_row_view, only_user, skip_views, stride_reader
from ascend_compile.passes.rule import OPT_IN, Context, Rewrite, fuse, producer, rewrite
from ascend_compile.vendor.opaque import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER


@fuse("matmul_all_reduce", *ALL_REDUCE.names, level=OPT_IN)
def matmul_all_reduce(reduce: Node, context: Context) -> Rewrite | None:
    """`all_reduce(linear(x, w))` -> `matmul_all_reduce(x, w)`"""
    if not (linear := producer(first_input(reduce), ops.linear)):
        return None
    return rewrite(
        ops.matmul_all_reduce, [reduce], **arguments(linear), group=arguments(reduce)["group_name"]
    )


@fuse("matmul_reduce_scatter", *REDUCE_SCATTER.names, level=1)
def matmul_reduce_scatter(scatter: Node, context: Context) -> Rewrite | None:
    """`reduce_scatter(pad(linear(x, w)))` -> `matmul_reduce_scatter(x, w)`"""
    named, rows = arguments(scatter), skip_views(first_input(scatter))
    unpadded = _without_zero_rows(rows)
    if not (linear := producer(unpadded or rows, ops.linear)):
        return None
    ranks, zero_rows = named["world_size"], 0
    require(named["dim"] == 0 and val(rows).ndim == 2, "the scatter is not over the rows of a matrix")
    if unpadded:
        before, after = val(unpadded).shape[0], val(rows).shape[0]
        rounds_up = all(
            evaluate(after, n) == -(-evaluate(before, n) // ranks) * ranks for n in range(1, 2 * ranks + 1)
        )
        if not rounds_up:
            is_fixed = None not in (static(before), static(after))
            require(is_fixed, "the padding does not just round the rows up to a multiple of the ranks")
            zero_rows = evaluate(after - before)
    return rewrite(
        ops.matmul_reduce_scatter,
        [scatter],
        **arguments(linear),
        group=named["group_name"],
        ranks=ranks,
        padded=bool(unpadded) and not zero_rows,
        zero_rows=zero_rows,
    )


@fuse("all_gather_matmul", ops.linear, level=3)
def all_gather_matmul(linear: Node, context: Context) -> Rewrite | None:
    """`linear(all_gather(x), w)` -> `all_gather_matmul(x, w)`"""
    named = arguments(linear)
    gather = skip_views(named.pop("x"), is_row_view)
    if op_name(gather) not in ALL_GATHER.names:
        return None
    how = arguments(gather)
    require(how["dim"] == 0 and val(gather).ndim == 2, "the gather is not over the rows of a matrix")
    return rewrite(
        ops.all_gather_matmul,
        [*results(linear), gather],
        x=first_input(gather),
        **named,
        group=how["group_name"],
        ranks=how["world_size"],
    )


@fuse("batch_matmul", "aten::transpose", "aten::permute", level=1)
def batch_matmul(turn: Node, context: Context) -> Rewrite | None:
    """`bmm(x.transpose(0, 1), w).transpose(0, 1).contiguous()` -> `batch_matmul(x, w)`"""
    product = skip_views(_swapped(turn))
    if not is_aten(product, "bmm", "matmul") or not context.target.offers(ops.batch_matmul):
        return None
    if len(arguments(product)) > 2 or val(turn).is_contiguous():
        return None
    x, weight = product.args
    if not val(x).ndim == val(weight).ndim == 3 or not same_size(val(x).shape[0], val(weight).shape[0]):
        return None
    by_token = _swapped(skip_views(x))
    args = ops.batch_matmul.bind(x=by_token or x, weight=weight, by_head=not by_token)
    if copy := _copy_of(turn):
        return Rewrite(ops.batch_matmul, args, [copy])
    # The model makes no copy, but CANN makes one for each kernel that reads the transposed product.
    if reader := stride_reader(turn, context.exact_results):
        raise Declined(
            f"the product must stay transposed in memory, for {describe(reader)}",
            "Call .contiguous() on the transposed product.",
        )
    return Rewrite(ops.batch_matmul, args, [turn], is_contiguous=True)


@fuse("pack_weights", ops.linear, level=OPT_IN)
def pack_weights(linear: Node, context: Context) -> Rewrite | None:
    """`linear(x, w)` -> `packed_linear(x, w)`, for which a device may keep `w` in a layout of its own"""
    if not context.target.offers(ops.packed_linear):
        return None
    return rewrite(ops.packed_linear, results(linear), **arguments(linear))


def _swapped(node: Any) -> Node | None:
    """The tensor of which `node` is a transpose of the first two of three dimensions."""
    if is_aten(node, "transpose") and val(node).ndim == 3 and {dim % 3 for dim in node.args[1:]} == {0, 1}:
        return first_input(node)
    if is_aten(node, "permute") and [dim % 3 for dim in node.args[1]] == [1, 0, 2]:
        return first_input(node)
    return None


def _copy_of(node: Node) -> Node | None:
    """The contiguous copy through which alone `node` is read."""
    while (user := only_user(node)) and (is_reshape(user) or is_aten(user, "clone")):
        if is_launch(node := user):
            return node if val(node).is_contiguous() else None
    return None


def _without_zero_rows(node: Any) -> Node | None:
    """The matrix to which `node` appends rows of zeros."""
    if is_aten(node, "pad", "constant_pad_nd"):
        named = arguments(node)
        at_end = len(named["pad"]) == 4 and all(isinstance(n, int) and n == 0 for n in named["pad"][:3])
        return (
            first_input(node)
            if at_end and named.get("mode", "constant") == "constant" and not named["value"]
            else None
        )
    if is_aten(node, "cat") and len(parts := arguments(node)["tensors"]) == 2 and arguments(node)["dim"] == 0:
        is_filled = is_aten(parts[1], "full", "new_full") and arguments(parts[1])["fill_value"] == 0
        return parts[0] if is_filled or is_aten(parts[1], "zeros", "new_zeros") else None
    return None
