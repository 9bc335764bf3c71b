"""How much activation memory a graph needs at once."""

import math
from collections import Counter

from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from ascend_compile.fx.facts import facts
from ascend_compile.fx.nodes import is_item, val
from ascend_compile.fx.sizes import evaluate
from ascend_compile.passes.aliasing import Memory


def allocates(node: Node) -> bool:
    return node.op == "call_function" and not facts(node).is_view and not is_item(node)


def allocated_bytes(node: Node, symbols: int | None) -> int:
    tensors = [leaf for leaf in tree_leaves(val(node)) if isinstance(leaf, Tensor) and allocates(node)]
    return sum(math.prod(evaluate(n, symbols) for n in t.shape) * t.dtype.itemsize for t in tensors)


def peak_bytes(graph: Graph, symbols: int | None) -> int:
    """The peak, if each buffer lives from its making to its last reader. Inputs do not count."""
    released: Counter[Node] = Counter()
    last_reader = Memory(graph).last_reader
    live = peak = 0
    for node in graph.nodes:
        if allocates(node):
            size = allocated_bytes(node, symbols)
            released[last_reader[node]] += size
            live += size
            peak = max(peak, live)
        live -= released[node]
    return peak
