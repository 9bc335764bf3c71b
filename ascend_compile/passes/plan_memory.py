"""Lowers a graph's peak memory, beyond the reuse of freed blocks that every graph pool does by itself."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from ascend_compile.fx import aliasing
from ascend_compile.fx.nodes import first_input, is_aten, val
from ascend_compile.fx.sizes import is_dense, same_layout, same_shape
from ascend_compile.passes.spelling import is_tensor

_ELEMENTWISE = ("add", "sub", "mul", "div", "neg", "silu", "gelu", "relu", "sigmoid", "tanh")


def plan_memory(graph: Graph) -> None:
    """Have each elementwise op write over its first operand, if that dies there."""
    for node in graph.nodes:
        if is_aten(node, *_ELEMENTWISE) and (in_place := _in_place_form(node)) and _dies_at(node):
            node.target, node.meta["is_view"] = in_place, True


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


def _dies_at(node: Node) -> bool:
    owners = aliasing.owners([first_input(node)])
    others = [source for source in node.all_input_nodes if source is not first_input(node)]
    if not owners.isdisjoint(aliasing.owners(others)):
        return False
    # A custom op may return a buffer that it keeps, so only memory from a torch op is known to be ours.
    ours = all(owner.op == "call_function" and aliasing.is_understood(owner) for owner in owners)
    return ours and all(max(aliasing.readers(owner)) is node for owner in owners)
