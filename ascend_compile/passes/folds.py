"""Arithmetic on one weight alone, such as Gemma's `1 + weight`, which needs no launch of its own.

A generated kernel does it as it loads the weight. What no kernel takes in is *hoisted*: it leaves the graph,
and each step starts by doing it for all layers at once.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ascend_compile.fx.nodes import (
    arguments,
    erase_unused,
    first_input,
    is_aten,
    is_launch,
    placeholders,
    val,
)
from ascend_compile.fx.sizes import static
from ascend_compile.passes.aliasing import Memory
from ascend_compile.passes.matching import is_cast, is_number, is_reshape, is_tensor

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ALIGNMENT = 32
"""Hoisted values lie side by side, and each must start where a vector kernel can load it."""


class Stage(NamedTuple):
    """One elementwise op of a fold: `add` or `mul` with a number, or `to`. The result has `dtype`."""

    op: str
    number: float
    dtype: str


class Hoisted(NamedTuple):
    """How to compute a new input of a graph from the weight among its inputs at `source`."""

    source: int
    stages: tuple[Stage, ...]
    shape: tuple[int, ...]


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


def stage_of(node: Node) -> Stage:
    dtype = str(val(node).dtype).removeprefix("torch.")
    if is_aten(node, "add"):
        return Stage("add", arguments(node)["other"] * arguments(node)["alpha"], dtype)
    return Stage("mul", arguments(node)["other"], dtype) if is_aten(node, "mul") else Stage("to", 0, dtype)


def hoist_folds(graph: Graph, weights: Collection[Node]) -> list[Hoisted]:
    """Makes an input of each fold of these weights. The new inputs follow the others."""
    inputs, memory, hoisted = placeholders(graph), Memory(graph), list[Hoisted]()
    origins = {weight: weight for weight in weights}
    for node in graph.nodes:
        if is_reshape(node) and not is_launch(node) and first_input(node) in origins:
            origins[node] = origins[first_input(node)]
    folds = find_folds(graph, origins, memory)
    for node in sorted(folds):
        escapes = memory.is_returned(node) or node in memory.layout_reader
        if escapes or folds >= node.users.keys() or val(node).nbytes % _ALIGNMENT:
            continue
        source = inputs.index(origins[weight_of(node, folds)])
        hoisted.append(Hoisted(source, _stages(node, folds), tuple(map(int, val(node).shape))))
        with graph.inserting_after(inputs[-1]):
            inputs.append(graph.placeholder(f"hoisted_{len(hoisted)}"))
        inputs[-1].meta["val"] = val(node)
        node.replace_all_uses_with(inputs[-1], delete_user_cb=lambda user: user not in folds)
    erase_unused({*folds, *origins})
    return hoisted


def _stages(node: Node, folds: Collection[Node]) -> tuple[Stage, ...]:
    if node not in folds:
        return ()
    return *_stages(first_input(node), folds), *[stage_of(node)] * is_launch(node)


def _is_simple(node: Node) -> bool:
    """Whether the node is a cast, a reshape, or a sum or product with a number, of a vector of floats."""
    is_arithmetic = is_aten(node, "add", "mul") and all(map(is_number, [*arguments(node).values()][1:]))
    if not (is_arithmetic or is_cast(node) or is_reshape(node)) or not is_tensor(node):
        return False
    sizes = [static(size) for size in val(node).shape]
    are_floats = all(val(each).dtype in _FLOATS for each in (node, first_input(node)))
    return are_floats and all(sizes) and sum(size != 1 for size in sizes) <= 1
