"""Removes work whose results nothing reads. Dynamo leaves it in its graphs."""

from collections.abc import Collection

from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from ascend_compile.fx.nodes import erase_unused, op_name, val
from ascend_compile.ops.effects import draws_random_numbers
from ascend_compile.passes import aliasing


def remove_dead_code(graph: Graph, known: Collection[object]) -> None:
    """`known` names the ops, beside torch's own, that do nothing but give results. Others may communicate."""
    erase_unused(node for node in graph.nodes if _only_gives_results(node, known))


def _only_gives_results(node: Node, known: Collection[object]) -> bool:
    target = node.target
    if not isinstance(target, OpOverload) or not (target.namespace == "aten" or op_name(node) in known):
        return False
    gives_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(val(node)))  # an assertion does not
    return gives_tensors and not (
        aliasing.written(node) or draws_random_numbers(target, node.args, node.kwargs)
    )
