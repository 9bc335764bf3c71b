"""Reading FX nodes."""

import operator
import re
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any, TypeVar

from torch._ops import OpOverload
from torch.fx import Graph, Node

from ascend_compile.fx.facts import facts
from ascend_compile.ops import Op
from ascend_compile.ops.effects import arguments_by_name, only_allocates
from ascend_compile.ops.kernel import require

T = TypeVar("T")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LIST_ITEM = re.compile(r"(\w*?)(?:'\])?(?:\._modules)?(?:\.|\['?)(\d+)\b")
# Code that every model shares. The line that calls into it says more.
_PLUMBING = re.compile(
    r"/(torch|torch_npu|vllm_ascend/(?!models/|patch/)\w+|vllm/(?!model_executor/|models/)\w+"
    r"|vllm/model_executor/(layers|kernels|models/transformers))/|/(custom_op|activations)\.py$"
)


def val(node: Node) -> Any:
    """The node's result as a fake tensor, a tuple of them, or a scalar."""
    return node.meta.get("val")


def op_name(node: object) -> str:
    """The name of the node's torch op, such as `aten::add`, or else an empty string."""
    return node.target._schema.name if isinstance(node, Node) and isinstance(node.target, OpOverload) else ""


def is_aten(node: object, *names: str) -> bool:
    namespace, _, name = op_name(node).partition("::")
    return namespace == "aten" and name in names


def arguments(node: Node) -> dict[str, Any]:
    if isinstance(node.target, OpOverload):
        return arguments_by_name(node.target, node.args, node.kwargs)
    return dict(node.kwargs)


def call_with_arguments_of(node: Node, function: Callable[..., T], *leading: object) -> T:
    """Calls `function(*leading, node, ...)` with as many of the node's arguments as it has parameters.

    Each that it neither takes in order nor names as a keyword must have its default, so that an option which
    is new to us is never ignored.
    """
    code, named = function.__code__, arguments(node)
    count = code.co_argcount - len(leading) - 1
    keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    for argument in node.target._schema.arguments[count:]:  # type: ignore[union-attr]
        is_covered = argument.name in keywords or named[argument.name] == argument.default_value
        require(is_covered, f"{describe(node)} is given {argument.name}")
    return function(
        *leading, node, *[*named.values()][:count], **{k: named[k] for k in keywords if k in named}
    )


def is_last(dim: object, node: Node) -> bool:
    return dim in (-1, val(node).ndim - 1)


def first_input(node: Node) -> Node:
    source = node.args[0]
    assert isinstance(source, Node)
    return source


def is_item(node: object) -> bool:
    return isinstance(node, Node) and node.target is operator.getitem


def results(node: Node) -> list[Node | None]:
    """The node that stands for each result of a call; None where one is not used."""
    if not isinstance(val(node), tuple | list):
        return [node]
    items = {user.args[1]: user for user in node.users if is_item(user) and user.users}
    return [items.get(i) for i in range(len(val(node)))]


def is_launch(node: Node) -> bool:
    """Whether the node computes something, as opposed to naming or reserving memory."""
    if isinstance(node.target, OpOverload):
        only_names = facts(node).is_view and not node.target._schema.is_mutable
        return not (only_names or only_allocates(node.target))
    return node.op == "call_function" and not is_item(node)


def describe(node: Node) -> str:
    if node.op == "output":
        return "the graph's output (the next piece, or the caller)"
    name = node.target.__name__ if isinstance(node.target, Op) else op_name(node) or node.name
    source = facts(node).source
    return f"{name} at {source}" if source else name


def is_model_code(path: str) -> bool:
    return not _PLUMBING.search(path)


def source_frame(stack_trace: str | None) -> tuple[str, int] | None:
    """The path and line of the innermost frame of model code in a Dynamo stack trace."""
    frames = _FRAME.findall(stack_trace or "")
    in_model = [frame for frame in frames if is_model_code(frame[0])] or frames
    return (in_model[-1][0], int(in_model[-1][1])) if in_model else None


def source_line(stack_trace: str | None) -> str | None:
    frame = source_frame(stack_trace)
    return frame and f"{PurePath(frame[0]).name}:{frame[1]}"


def layer_of(dynamo_node: Node) -> str | None:
    """The outermost item of a module list that the node is in, such as `layers.3`."""
    paths = (path for path, _ in dynamo_node.meta.get("nn_module_stack", {}).values())
    found = next(filter(None, map(_LIST_ITEM.search, paths)), None)
    return found and f"{found[1]}.{found[2]}"


def input_name(dynamo_node: Node) -> str:
    """Shortens Dynamo's `l_self_modules_norm_parameters_weight_` to `norm.weight`."""
    dotted = re.sub(r"_+(modules|parameters|buffers)_", ".", dynamo_node.name)
    return re.sub(r"^l_(self\.|args_0\.)?|_$", "", dotted)


def placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def reachable(start: Iterable[Node], next_from: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The nodes in `start`, and all that `next_from` leads to from them."""
    found: set[Node] = set()
    pending = list(start)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += next_from(node)
    return found


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase these nodes, which must have no side effects, as far as nothing uses them."""
    for node in sorted(set(nodes), reverse=True):
        for item in [user for user in node.users if is_item(user) and not user.users]:
            node.graph.erase_node(item)
        if not node.users and node.op == "call_function" and not node._erased:
            node.graph.erase_node(node)
