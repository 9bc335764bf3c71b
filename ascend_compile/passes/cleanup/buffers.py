"""Removes the work of a buffer that is made only to be written over, as opaque ops do for their results."""

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from ascend_compile.fx.facts import facts, note_origin
from ascend_compile.fx.nodes import erase_unused, val
from ascend_compile.fx.sizes import same_layout, same_shape
from ascend_compile.ops.effects import only_allocates, only_fills
from ascend_compile.passes import aliasing
from ascend_compile.passes.matching import is_reshape, is_tensor, skip_views

aten = torch.ops.aten


def forward_copies(graph: Graph, exact_results: bool = False) -> None:
    """`buffer = empty(...); buffer[:] = y` -> `y`"""
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        source = copy.args[1]
        if not (views := _overwritten(copy)) or not _may_take_over(source, copy):
            continue
        for old in *views, copy:
            if any(user > copy for user in old.users):
                with graph.inserting_before(copy):
                    new = graph.call_function(aten.view.default, (source, list(val(old).shape)))
                new.meta["val"] = val(old)
                note_origin(new, copy, is_view=True)
                old.replace_all_uses_with(new, delete_user_cb=copy.__lt__)
        erase_unused([*views, copy])


def drop_dead_fills(graph: Graph, exact_results: bool = False) -> None:
    """`buffer = zeros(...); buffer[:] = y` -> `buffer = empty(...); buffer[:] = y`"""
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if (views := _overwritten(copy)) and only_fills((buffer := views[0]).target):  # type: ignore[arg-type]
            like = val(buffer)
            buffer.target, buffer.args = aten.empty.memory_format, (list(like.shape),)
            buffer.kwargs = {"dtype": like.dtype, "device": like.device}


def _overwritten(copy: Node) -> list[Node]:
    """A fresh buffer and its reshapes, if this copy writes all of it and nothing has used it before."""
    buffer = skip_views(copy.args[0], _is_whole_view)
    makes = isinstance(buffer.target, OpOverload) and (
        only_allocates(buffer.target) or only_fills(buffer.target)
    )
    if not makes or aliasing.written(buffer) or not _is_plain(buffer) or buffer.kwargs.get("pin_memory"):
        return []
    earlier = sorted(node for node in aliasing.readers(buffer) if node < copy)
    is_unused = all(_is_whole_view(node) and len(node.all_input_nodes) == 1 for node in earlier)
    return [buffer, *earlier] if is_unused and copy.args[1] not in (buffer, *earlier) else []


def _may_take_over(source: Node, copy: Node) -> bool:
    """Whether `source` is the whole of a buffer of this graph's, laid out as the copy, that dies there."""
    if not is_tensor(source) or not _is_plain(source):
        return False
    a, b = val(source), val(copy)
    if (
        (a.dtype, a.device) != (b.dtype, b.device)
        or not same_shape(a.shape, b.shape)
        or not same_layout(a, b)
    ):
        return False
    whole = skip_views(source, _is_whole_view)
    return aliasing.is_fresh(whole) and max(aliasing.readers(whole)) is copy


def _is_plain(node: Node) -> bool:
    value = val(node)
    return (
        isinstance(value, torch.Tensor)
        and value.is_contiguous()
        and not value.is_conj()
        and not value.is_neg()
    )


def _is_whole_view(node: Node) -> bool:
    return is_reshape(node) and facts(node).is_view and _is_plain(node)
