"""Removes views, casts and copies that change nothing, and in-place writes that nothing can observe.

`contiguous` and `reshape` always stay. They are free at run time when they have nothing to do, and only
then do we know: fake tensors do not predict an NPU's strides.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ascend_compile.fx.facts import facts, note, note_origin
from ascend_compile.fx.nodes import arguments, erase_unused, first_input, is_aten, is_item, is_last, val
from ascend_compile.fx.sizes import is_dense, same_layout, same_shape
from ascend_compile.passes import aliasing
from ascend_compile.passes.aliasing import Memory
from ascend_compile.passes.matching import (
    is_cast,
    is_identity,
    is_number,
    is_reshape,
    is_upcast,
    only_user,
    skip_views,
)

aten = torch.ops.aten
_FUNCTIONAL = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.silu_.default: aten.silu.default,
}
_WITHOUT_A_MODEL = {
    aten.new_zeros.default: aten.zeros.default,
    aten.new_empty.default: aten.empty.memory_format,
}


def remove_noops(graph: Graph, exact_results: bool = False) -> None:
    """Removes what changes nothing. With `exact_results`, the graph's results keep their strides."""
    for node in graph.nodes:
        if node.target in _FUNCTIONAL and _is_private(first_input(node), node) and _keeps_dtype(node):
            node.target = _FUNCTIONAL[node.target]
            note(node, is_view=False)
        elif node.target in _WITHOUT_A_MODEL:
            _forget_the_model(node)
        elif is_aten(node, "chunk", "split"):
            _clamp_out_of_place(node)
    if copies := graph.find_nodes(op="call_function", target=aten.copy_.default):
        memory = Memory(graph, exact_results)
        for node in copies:
            _forward_copy(node, memory)
    memory = Memory(graph)
    for node in list(graph.nodes):
        if node._erased:
            continue
        if source := _same_tensor(node, memory) or _same_values(node, memory):
            inputs = node.all_input_nodes
            node.replace_all_uses_with(source)
            memory.note_replacement(node, source)
            erase_unused([node, *filter(is_cast, inputs)])
        elif _copies_only_to_be_contiguous(node, memory):
            node.target, node.kwargs = aten.contiguous.default, {}
            note(node, is_view=True)
        elif is_aten(node, "contiguous") and _reshapes_a_kernels_block(node):
            note(node, is_view=True)
        elif is_aten(node, "view") and _is_plain_view(node) and _is_plain_view(inner := first_input(node)):
            node.update_arg(0, first_input(inner))
            erase_unused([inner])


def _forget_the_model(node: Node) -> None:
    """`x.new_zeros(n)` -> `zeros(n)`, so that it does not count as a reader of `x`."""
    like = val(node)
    node.target, node.args = _WITHOUT_A_MODEL[node.target], node.args[1:]  # type: ignore[index]
    node.kwargs = {**node.kwargs, "dtype": like.dtype, "device": like.device}


def _clamp_out_of_place(split: Node) -> None:
    """`a, b = split(x); a.clamp_(); b.clamp_(); f(x)` -> `f(cat(a.clamp(), b.clamp()))`, for a rule to read.

    An NPU copies each such strided part out and back, so this is fewer launches even where no rule follows.
    """
    whole, parts = first_input(split), sorted(split.users, key=lambda item: item.args[1:])
    writes: list[Any] = [only_user(part) for part in parts]
    if len(parts) != len(val(split)) or len(whole.users) != 2 or not is_last(arguments(split)["dim"], whole):
        return
    (reader,) = whole.users.keys() - {split}
    if not all(x and x.target is aten.clamp_.default and not x.users and x < reader for x in writes):
        return
    if not (aliasing.is_fresh(whole) and val(whole).is_contiguous()):
        return
    if aliasing.aliased(reader) or reader.op == "output":
        return
    if not aliasing.has_trusted_schema(reader) or aliasing.written(reader):
        return
    for write in writes:
        write.target = aten.clamp.default
        write.meta["val"] = aten.clone(val(write), memory_format=torch.contiguous_format)
        note(write, is_view=False, storage=None)
    with split.graph.inserting_before(reader):
        joined = split.graph.call_function(aten.cat.default, (writes, -1))
    joined.meta["val"] = val(whole)
    note_origin(joined, writes[0], is_view=False)
    reader.replace_input_with(whole, joined)


def _is_plain_view(node: Node) -> bool:
    return node.target is aten.view.default


def _reshapes_a_kernels_block(node: Node) -> bool:
    """A kernel may give in one block what the model had as a strided view, which then needs no copy."""
    source = skip_views(first_input(node), is_reshape)
    return facts(source).fusion is not None and val(source).is_contiguous()


def _is_output(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _same_tensor(node: Node, memory: Memory) -> Node | None:
    """The input, if the node is only another name for it."""
    if not facts(node).is_view or not is_identity(node) or _is_output(node):
        return None
    if is_aten(node, "detach") and memory.is_returned(node):
        return None  # a view of a parameter would require gradients
    may_copy = is_aten(node, "contiguous", "reshape", "reshape_as") or arguments(node).get("memory_format")
    return None if may_copy else first_input(node)


def _same_values(node: Node, memory: Memory) -> Node | None:
    """The source of a copy or of a cast there and back, if nothing can tell the two apart."""
    if _only_copies(node):
        source = first_input(node)
    elif (
        is_aten(node, "cat", "concat") and len(arguments(node)["tensors"]) == 1 and not aliasing.written(node)
    ):
        (source,) = node.all_input_nodes
    elif is_aten(node, "slice_scatter", "copy") and not aliasing.written(node):
        source = arguments(node)["src"]
    elif is_cast(node) and is_cast(inner := first_input(node)) and is_upcast(inner):
        source = first_input(inner)
    else:
        return None
    a, b = val(source), val(node)
    if (
        (a.dtype, a.device) != (b.dtype, b.device)
        or not same_shape(a.shape, b.shape)
        or not same_layout(a, b)
    ):
        return None
    return source if _may_share(source, node, memory) else None


def _only_copies(node: Node) -> bool:
    """Whether the result has the first input's values, given that it has its shape and dtype."""
    if node.target is aten.pow.Tensor_Scalar:
        return bool(is_number(node.args[1]) and node.args[1] == 1)
    if node.target in (aten.ceil.default, aten.floor.default, aten.round.default, aten.trunc.default):
        return not val(node).is_floating_point()
    is_clone = is_aten(node, "clone") and not arguments(node)["memory_format"]
    return is_clone or node.target is aten.repeat.default or _pads_nothing(node)


def _pads_nothing(node: Node) -> bool:
    amounts = arguments(node)["pad"] if is_aten(node, "pad", "constant_pad_nd") else [None]
    return all(isinstance(amount, int) and amount == 0 for amount in amounts)


def _copies_only_to_be_contiguous(node: Node, memory: Memory) -> bool:
    if not is_aten(node, "clone") or arguments(node)["memory_format"] != torch.contiguous_format:
        return False
    return same_layout(val(first_input(node)), val(node)) and _may_share(first_input(node), node, memory)


def _may_share(source: Node, copy: Node, memory: Memory) -> bool:
    """Whether neither the rest of the graph nor its caller could tell a view from the copy."""
    if copy in memory.layout_reader:
        return False
    if any(memory.writers(memory.buffers([source, copy, *copy.all_input_nodes]))):
        return not is_cast(copy) and _is_private(source, copy)
    if memory.hidden_writer([source], copy, memory.last_reader[copy]):
        return False
    if not memory.is_returned(copy):
        return True
    chain = [copy, first_input(copy)] if is_cast(copy) else [copy]
    return _is_private(source, chain[-1]) and all(only_user(inner) is copy for inner in chain[1:])


def _is_private(node: Node, user: Node) -> bool:
    """Whether `user` is the only way to reach the memory of `node`."""
    # The results of one call are separate buffers.
    while only_user(node) is user or (is_item(user) and all(map(is_item, node.users))):
        if not aliasing.has_trusted_schema(node):
            return False
        if not aliasing.aliased(node):
            return True
        if not (is_item(node) or is_reshape(node) or is_aten(node, "transpose", "permute", "t")):
            return False
        node, user = first_input(node), node
    return False


def _keeps_dtype(node: Node) -> bool:
    others: list[Any] = [val(arg) if isinstance(arg, Node) else arg for arg in node.args[1:2]]
    if not all(isinstance(other, torch.Tensor | int | float) for other in others):
        return False
    return is_dense(val(node)) and all(torch.result_type(val(node), x) == val(node).dtype for x in others)


def _forward_copy(copy: Node, memory: Memory) -> None:
    """Read a fresh result directly, rather than after copying it over a part of a split."""
    target, source = copy.args[:2]
    assert isinstance(target, Node)
    if not isinstance(source, Node) or not is_item(target):
        return
    split = first_input(target)
    if not is_aten(split, "split", "split_with_sizes", "chunk") or not _is_private(first_input(split), split):
        return
    a, b = val(target), val(source)
    if (
        (a.dtype, a.device) != (b.dtype, b.device)
        or not same_shape(a.shape, b.shape)
        or not b.is_contiguous()
    ):
        return
    # The new strides decide whether a later `contiguous` or `reshape` copies, which a write would show.
    views = {copy, *aliasing.readers(copy)}
    if copy in memory.layout_reader or any(
        not views.isdisjoint(aliasing.written(node)) for node in views - {copy}
    ):
        return
    if _is_private(source, copy) and max(aliasing.readers(target) - aliasing.readers(copy)) is copy:
        copy.replace_all_uses_with(source)
        copy.graph.erase_node(copy)
