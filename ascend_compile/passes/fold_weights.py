"""Moves work that depends on one weight alone out of the graph, such as Gemma's `1 + weight`."""

from collections.abc import Collection
from dataclasses import dataclass

from torch.fx import Graph, Node
from torch.types import py_sym_types
from torch.utils._pytree import tree_leaves

from ascend_compile.fx import aliasing
from ascend_compile.fx.fragment import Fragment, between
from ascend_compile.fx.nodes import erase_unused, is_aten, is_launch, op_name, placeholders, val
from ascend_compile.fx.sizes import static
from ascend_compile.passes.matching import is_cast, is_reshape


@dataclass(frozen=True)
class Fold:
    """How to compute one new input, which follows the others, from the weight at `source`."""

    source: int
    recipe: Graph


def fold_weights(graph: Graph, weights: Collection[Node]) -> list[Fold]:
    inputs = placeholders(graph)
    written, memory = aliasing.written_owners(graph), aliasing.Memory(graph)
    origin = {weight: weight for weight in weights}
    for node in graph.nodes:
        sources = node.all_input_nodes
        if len(sources) == 1 and sources[0] in origin and _foldable(node) and node not in written:
            origin[node] = origin[sources[0]]

    folds, last_input = [], inputs[-1] if inputs else None
    for node in sorted(origin):
        steps = between([origin[node]], [node])
        escapes = memory.is_returned(node) or node in memory.layout_reader
        if escapes or not any(map(is_launch, steps)) or all(user in origin for user in node.users):
            continue
        folds.append(Fold(inputs.index(origin[node]), Fragment.cut([origin[node]], [node]).graph))
        with graph.inserting_after(last_input):
            last_input = graph.placeholder(f"folded_{len(folds)}")
        last_input.meta["val"] = val(node)
        node.replace_all_uses_with(last_input, delete_user_cb=lambda user: user not in origin)
    erase_unused(origin)
    return folds


def _foldable(node: Node) -> bool:
    """Whether the node may be computed ahead. Only a lowering may ask for a second copy of a matrix."""
    if op_name(node) == "ascend_compile_host::pack":
        return True
    if not (is_cast(node) or is_reshape(node) or is_aten(node, "add", "mul")):
        return False
    sizes = [static(size) for size in val(node).shape]
    constant = not any(isinstance(arg, py_sym_types) for arg in tree_leaves((node.args, node.kwargs)))
    return constant and None not in sizes and sum(size != 1 for size in sizes) <= 1
