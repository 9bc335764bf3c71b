"""Lowers a graph's peak memory, beyond the reuse of freed blocks that every graph pool does by itself."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from ascend_compile.fx.facts import note
from ascend_compile.fx.nodes import first_input, is_aten, is_item, val
from ascend_compile.fx.sizes import is_dense, same_layout, same_shape
from ascend_compile.passes import aliasing
from ascend_compile.passes.aliasing import Memory
from ascend_compile.passes.matching import is_reshape, is_tensor

_REORDERINGS = ("t", "transpose", "permute")
_ELEMENTWISE = ("add", "sub", "mul", "div", "neg", "silu", "gelu", "relu", "sigmoid", "tanh")


def plan_memory(graph: Graph) -> None:
    """Have each elementwise op write over its first operand, if that dies there."""
    memory, is_ours = Memory(graph), dict[Node, bool]()
    for node in graph.nodes:
        # A custom op may return a buffer that it keeps, so only memory from a torch op is known to be ours.
        is_known = node.op == "call_function" and aliasing.has_trusted_schema(node)
        shared = aliasing.aliased(node)
        # A part of a buffer would give the result an offset that it has not in eager.
        is_whole = (
            not shared
            or is_item(node)
            or is_reshape(node)
            or is_aten(node, *_REORDERINGS)
            or bool(aliasing.written(node))
        )
        is_ours[node] = is_known and is_whole and all(is_ours[source] for source in shared)
    for node in graph.nodes:
        in_place = is_aten(node, *_ELEMENTWISE) and _in_place_form(node)
        if in_place and is_ours[first_input(node)] and _dies_at(node, memory):
            node.target = in_place
            note(node, is_view=True)


def _in_place_form(node: Node) -> OpOverload | None:
    target: Any = node.target
    if target._schema.is_mutable or not is_tensor(node.args[0]):
        return None
    before, after = val(first_input(node)), val(node)
    alike = (before.dtype, before.device) == (after.dtype, after.device) and same_shape(
        before.shape, after.shape
    )
    if not (alike and is_dense(before) and same_layout(before, after)):
        return None
    return getattr(getattr(torch.ops.aten, target._opname + "_"), target._overloadname, None)


def _dies_at(node: Node, memory: Memory) -> bool:
    operand = first_input(node)
    buffers = memory.buffers([operand])
    others = memory.buffers(source for source in node.all_input_nodes if source is not operand)
    if buffers & others:
        return False
    return all(isinstance(owner, Node) and memory.last_reader[owner] is node for owner in buffers)
