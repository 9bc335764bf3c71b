"""Has the ops that make the parts of a `cat` write them into its result, which saves the `cat`'s launch."""

import math

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ascend_compile.fx.facts import note_origin
from ascend_compile.fx.nodes import arguments, is_aten, val
from ascend_compile.fx.sizes import static
from ascend_compile.passes import aliasing
from ascend_compile.passes.aliasing import Memory
from ascend_compile.passes.matching import is_tensor

aten = torch.ops.aten
_PASS_OUT_ON = ("linear", "matmul", "softmax", "log_softmax", "square")
"""These have no kernel of their own, and give `out` to an op that has."""


def cat_in_place(graph: Graph) -> None:
    """`cat([f(x), g(y)])` -> `whole = empty(...); f(x, out=whole[:n]); g(y, out=whole[n:])`"""
    for cat in [node for node in graph.nodes if is_aten(node, "cat", "concat")]:
        if _parts_are_blocks(cat) and _parts_may_share(cat):
            _rewrite(cat)


def _parts_are_blocks(cat: Node) -> bool:
    """Whether each part is one block of the result, and its op has an NPU kernel that could write there."""
    named, whole = arguments(cat), val(cat)
    if whole.device.type != "npu" or "out" in named or not whole.is_contiguous():
        return False

    def fits(part: Tensor) -> bool:
        return part.is_contiguous() and (part.dtype, part.ndim, part.device) == (
            whole.dtype,
            whole.ndim,
            whole.device,
        )

    is_outermost = static(math.prod(whole.shape[: named["dim"]])) == 1
    return is_outermost and all(_out_form(part) and fits(val(part)) for part in named["tensors"])


def _parts_may_share(cat: Node) -> bool:
    """Whether nothing could tell the parts from separate buffers."""
    parts, memory = arguments(cat)["tensors"], Memory(cat.graph)
    if len(set(parts)) < len(parts) or any(memory.writers(memory.buffers(parts))):
        return False
    is_read_later = any(memory.last_reader[part] is not cat for part in parts)
    if is_read_later and any(memory.writers([cat])):
        return False
    # The result is made before the first part, so its size must not come from data that is read later.
    is_sized = not has_free_unbacked_symbols(val(cat))
    return is_sized and not any(memory.is_returned(part) or part in memory.layout_reader for part in parts)


def _out_form(node: Node) -> OpOverload | None:
    """The op's overload with `out=`. Without an NPU kernel, that would copy, or fall back to the CPU."""
    target = node.target
    if not isinstance(target, OpOverload) or not is_tensor(node) or aliasing.aliased(node):
        return None
    adds_in_a_second_launch = is_aten(node, "linear") and arguments(node)["bias"] and val(node).ndim != 2
    if target.namespace != "aten" or adds_in_a_second_launch:
        return None

    def signature(op: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in op._schema.arguments]

    packet = target.overloadpacket
    for form in (getattr(packet, name) for name in packet.overloads()):
        if signature(form) == [*signature(target), ("out", "Tensor")]:
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(form.name(), "PrivateUse1")
            return form if has_kernel or is_aten(node, *_PASS_OUT_ON) else None
    return None


def _rewrite(cat: Node) -> None:
    graph, named, value = cat.graph, arguments(cat), val(cat)
    with graph.inserting_before(min(named["tensors"])):
        how = {"dtype": value.dtype, "device": value.device}
        whole = graph.call_function(aten.empty.memory_format, (list(value.shape),), how)
    whole.meta["val"] = value
    note_origin(whole, cat)
    start = 0
    for part in named["tensors"]:
        size, form = val(part).shape[named["dim"]], _out_form(part)
        assert form
        with graph.inserting_before(part):
            place = graph.call_function(aten.narrow.default, (whole, named["dim"], start, size))
        place.meta["val"] = val(part)
        note_origin(place, part, is_view=True)
        part.target, part.kwargs = form, {**part.kwargs, "out": place}
        start += size
    cat.replace_all_uses_with(whole)
    graph.erase_node(cat)
