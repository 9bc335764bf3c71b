"""Reading FX nodes."""

import operator
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from torch._ops import OpOverload
from torch.fx import Graph, Node

from ascend_compile.ops import Op
from ascend_compile.ops.effects import arguments_by_name, only_allocates

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_PLUMBING = ("/torch/", "/vllm/ir/", "/vllm/model_executor/custom_op.py")


def val(node: Node) -> Any:
    """The node's result as a fake tensor, a tuple of them, or a scalar."""
    return node.meta.get("val")


def op_name(node: Any) -> str:
    """Such as `aten::add`, whatever the overload; empty for anything but a torch op's node."""
    return node.target._schema.name if isinstance(node, Node) and isinstance(node.target, OpOverload) else ""


def is_aten(node: Any, *names: str) -> bool:
    namespace, _, name = op_name(node).partition("::")
    return namespace == "aten" and name in names


def arguments(node: Node) -> dict[str, Any]:
    if isinstance(node.target, OpOverload):
        return arguments_by_name(node.target, node.args, node.kwargs)
    return dict(node.kwargs)


def first_input(node: Node) -> Node:
    source = node.args[0]
    assert isinstance(source, Node)
    return source


def is_item(node: Any) -> bool:
    return isinstance(node, Node) and node.target is operator.getitem


def results(node: Node) -> list[Node | None]:
    """The node that stands for each result of a call; None where one is not used."""
    if not isinstance(val(node), tuple | list):
        return [node]
    items = {user.args[1]: user for user in node.users if is_item(user) and user.users}
    return [items.get(i) for i in range(len(val(node)))]


def launches(node: Node) -> bool:
    """Whether the node computes something, as opposed to naming or reserving memory."""
    if isinstance(node.target, OpOverload):
        return not (node.meta.get("is_view") or only_allocates(node.target))
    return node.op == "call_function" and not is_item(node)


def describe(node: Node) -> str:
    if node.op == "output":
        return "the graph's output (the next piece, or the caller)"
    name = node.target.__name__ if isinstance(node.target, Op) else op_name(node) or node.name
    source = node.meta.get("source")
    return f"{name} at {source}" if source else name


def source_line(stack_trace: str | None) -> str | None:
    """The innermost frame of model code in a Dynamo stack trace, as `file.py:line`."""
    frames = _FRAME.findall(stack_trace or "")
    in_model = [frame for frame in frames if not any(part in frame[0] for part in _PLUMBING)] or frames
    return f"{PurePath(in_model[-1][0]).name}:{in_model[-1][1]}" if in_model else None


def placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase these nodes, which must have no side effects, as far as nothing uses them."""
    for node in sorted(set(nodes), reverse=True):
        for item in [user for user in node.users if is_item(user) and not user.users]:
            node.graph.erase_node(item)
        if not node.users and node.op == "call_function" and not node._erased:
            node.graph.erase_node(node)
