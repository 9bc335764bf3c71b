"""Says what a fused forward still launches inside each opaque op, and why."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Graph, Node

from ascend_compile.frontends.capture.record import Fence
from ascend_compile.frontends.capture.segment_job import source_of
from ascend_compile.fx.facts import facts
from ascend_compile.fx.nodes import is_aten, is_launch, op_name
from ascend_compile.ops.effects import only_fills
from ascend_compile.passes.pricing import own_us
from ascend_compile.report import Leftover, Remark

_MATMULS = ("linear", "mm", "addmm", "bmm", "matmul")
_KERNEL = "it is one of the device's own kernels"


def leftovers(graphs: Sequence[Graph], fences: Sequence[Fence]) -> list[Leftover]:
    """`graphs` has the compiled graph of each segment of one forward."""
    found = Counter(
        (facts(node).inside, _name(node), facts(node).source, _why(node)) for node in _inside(graphs)
    )
    found.update(
        (fence.origin.inside, fence.name, source_of(fence.origin), fence.why)
        for fence in fences
        if not fence.name.endswith("workspace")  # a question about sizes, which launches nothing
    )
    return [Leftover(inside, op, source, why, n) for (inside, op, source, why), n in found.items() if inside]


def misses(graph: Graph, chip: str, tokens: tuple[int, int]) -> list[Remark]:
    """A remark for each small launch inside an opaque op, which a fusion might have saved."""
    return [
        Remark(
            "capture_fusion", "missed", reason, facts(node).source, cost=1, cost_us=own_us(node, chip, tokens)
        )
        for node in _inside([graph])
        if is_aten(node, op_name(node).partition("::")[2]) and (why := _why(node)) != _KERNEL
        for reason in [f"{_name(node)} stays inside {facts(node).inside}: {why}"]
    ]


def _inside(graphs: Sequence[Graph]) -> Iterator[Node]:
    return (node for graph in graphs for node in graph.nodes if facts(node).inside and is_launch(node))


def _name(node: Node) -> str:
    return op_name(node).replace("::", ".") or node.name


def _why(node: Node) -> str:
    target = node.target
    if (
        not isinstance(target, torch._ops.OpOverload)
        or target.namespace != "aten"
        or is_aten(node, *_MATMULS)
    ):
        return _KERNEL
    if facts(node).fusion:
        return _KERNEL
    if is_aten(node, "contiguous", "clone", "reshape"):
        return "the next kernel needs its input in one block"
    if is_aten(node, "copy_"):
        return "it writes to a buffer that other code holds, or to a part of one"
    if only_fills(target) or is_aten(node, "fill_", "zero_"):
        return "we cannot see that all of its result is written over"
    return "no rule joins it to a neighbouring kernel"
