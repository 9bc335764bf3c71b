"""Which nodes may share memory, and which write to it. Every doubt counts as a yes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from ascend_compile.fx.nodes import is_item, val
from ascend_compile.ops import Op
from ascend_compile.ops.effects import written_arguments

# Libraries whose schemas we trust. Other custom ops are known to return an input without saying so.
_HONEST = ("aten", "npu", "_C_ascend", "vllm_ir", "ascend_compile_host")
_HONEST_VLLM = ("unquantized_gemm", "quantize", "qkv_rmsnorm_rope", "npu_rotary_embedding")


def written(node: Node) -> list[Node]:
    """The inputs that the node may write to."""
    if node.op != "call_function" or is_item(node) or isinstance(node.target, Op):
        return []
    if isinstance(node.target, OpOverload):
        leaves = tree_leaves(written_arguments(node.target, node.args, node.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, Node)]
    return _tensor_inputs(node)


def is_understood(node: Node) -> bool:
    """Whether the node's result is either fresh or a view that we know of."""
    target = node.target
    if isinstance(target, OpOverload):
        return target.namespace in _HONEST or target._opname.startswith(_HONEST_VLLM)
    return isinstance(target, Op) or is_item(node)


def aliased(node: Node) -> list[Node]:
    """The inputs whose memory the node's result may share."""
    target = node.target
    if node.op != "call_function" or isinstance(target, Op):
        return []
    if not isinstance(target, OpOverload) or not is_understood(node):
        return _tensor_inputs(node)
    if target.is_view:
        return _tensor_inputs(node)[:1]
    if node.meta.get("is_view") or torch.Tag.maybe_aliasing_or_mutating in target.tags:
        return written(node) or _tensor_inputs(node)
    return written(node)


def owners(nodes: Iterable[Node]) -> set[Node]:
    """The nodes that may have brought these values' memory into the graph."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += aliased(node)
    return found


def buffers(nodes: Iterable[Node]) -> set[Any]:
    """Like `owners`, for testing overlap. A caller may pass one tensor as any two inputs."""
    return {"inputs" if node.op == "placeholder" else node for node in owners(nodes)}


def writers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if written(node)]


def writes_to(writer: Node, memory: set[Any]) -> bool:
    return not memory.isdisjoint(buffers(written(writer)))


def readers(node: Node) -> set[Node]:
    """Every node that may see the memory that `node` owns."""
    found: set[Node] = set()
    pending = [node]
    while pending:
        source = pending.pop()
        for user in source.users.keys() - found:
            found.add(user)
            if source in aliased(user):
                pending.append(user)
    return found


def _tensor_inputs(node: Node) -> list[Node]:
    return [
        source
        for source in node.all_input_nodes
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(val(source)))
    ]
