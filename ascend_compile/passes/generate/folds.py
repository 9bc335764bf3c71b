"""Arithmetic on one weight alone, such as Gemma's `1 + weight`, which a kernel does as it loads the weight.

Nothing is computed ahead of the step, so there is no value that a change of the weight could leave stale.
"""

from collections.abc import Collection

from torch.fx import Graph, Node

from ascend_compile.fx.aliasing import Memory
from ascend_compile.fx.nodes import arguments, first_input, is_aten, is_launch, val
from ascend_compile.fx.sizes import static
from ascend_compile.ops.rows.builder import Value
from ascend_compile.ops.rows.program import FLOATS, dtype_name
from ascend_compile.passes.matching import is_cast, is_number, is_reshape, is_tensor


def find_folds(graph: Graph, fixed: Collection[Node], memory: Memory) -> set[Node]:
    """The nodes that each of their readers may compute for itself. `fixed` are the model's own tensors."""
    folds = set[Node]()
    for node in graph.nodes:
        if len(sources := node.all_input_nodes) != 1 or not _is_simple(node):
            continue
        if sources[0] in folds or (sources[0] in fixed and is_launch(node)):
            weight = weight_of(sources[0], folds)
            if not memory.may_change([weight, node], node, memory.last_reader[node]):
                folds.add(node)
    return folds


def weight_of(node: Node, folds: Collection[Node]) -> Node:
    while node in folds:
        node = first_input(node)
    return node


def compute_fold(node: Node, source: Value) -> Value:
    if is_aten(node, "add"):
        source += arguments(node)["other"] * arguments(node)["alpha"]
    elif is_aten(node, "mul"):
        source *= arguments(node)["other"]
    return source.to(dtype_name(val(node).dtype)).reshape(val(node).shape)


def _is_simple(node: Node) -> bool:
    """Whether the node is a cast, a reshape, or a sum or product with a number, of a vector of floats."""
    is_arithmetic = is_aten(node, "add", "mul") and all(map(is_number, [*arguments(node).values()][1:]))
    if not (is_arithmetic or is_cast(node) or is_reshape(node)) or not is_tensor(node):
        return False
    sizes = [static(size) for size in val(node).shape]
    are_floats = all(dtype_name(val(each).dtype) in FLOATS for each in (node, first_input(node)))
    return are_floats and all(sizes) and sum(size != 1 for size in sizes) <= 1
