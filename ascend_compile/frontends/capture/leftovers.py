"""Says what a fused forward still launches inside each opaque op, and why."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.fx import Graph, Node

from ascend_compile.codegen.call import ROWS
from ascend_compile.codegen.program import parse
from ascend_compile.frontends.capture.record import Fence, source_of
from ascend_compile.fx.facts import facts
from ascend_compile.fx.nodes import is_aten, is_launch, op_name
from ascend_compile.ops.effects import only_fills
from ascend_compile.passes.pricing import own_us
from ascend_compile.report import Leftover, Refusal, Remark

_MATMULS = ("linear", "mm", "addmm", "bmm", "matmul")
_KERNEL = "it is one of the device's own kernels"
_GENERATED = "it is a kernel that we generated"
_LAUNCH_NOTHING = "workspace", "promote_types", ".set_", "record_stream"
_NO_RULE = "no rule joins it to a neighbouring kernel"
_OWN_RULE = "No flag changes this. A rule of your own could fuse it: see docs/extending.md."


def in_segment(graph: Graph) -> list[Leftover]:
    nodes = ((node, facts(node)) for node in _inside(graph))
    return [Leftover(known.inside or "", _name(node), known.source, _why(node), 1) for node, known in nodes]


def in_forward(segments: Iterable[Sequence[Leftover]], fences: Sequence[Fence]) -> list[Leftover]:
    found = Counter[tuple[str | None, str, str | None, str]](
        (each.inside, each.op, each.source, each.reason) for some in segments for each in some
    )
    found.update(
        (fence.origin.inside, fence.name, source_of(fence.origin), fence.why)
        for fence in fences
        if not fence.name.endswith(_LAUNCH_NOTHING)
    )
    return [Leftover(inside, op, source, why, n) for (inside, op, source, why), n in found.items() if inside]


def misses(graph: Graph, chip: str, tokens: tuple[int, int]) -> list[Remark]:
    """A remark for each small launch inside an opaque op, which a fusion might have saved."""
    remarks = []
    for node in _inside(graph):
        if (why := _why(node)) not in (_KERNEL, _GENERATED):
            inside = facts(node).inside
            advice = (
                _OWN_RULE
                if why == _NO_RULE
                else f"No flag changes this: it needs a change to the code of {inside}."
            )
            refusal = Refusal(f"{_name(node)} stays inside {inside}: {why}", advice)
            price = own_us(node, chip, tokens)
            remarks.append(Remark.miss("capture_fusion", refusal, facts(node).source, cost=1, cost_us=price))
    return remarks


def _inside(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.nodes if facts(node).inside and is_launch(node))


def _name(node: Node) -> str:
    if node.target is ROWS:
        return parse(str(node.args[2])).name
    return op_name(node).replace("::", ".") or node.name


def _why(node: Node) -> str:
    if (target := node.target) is ROWS:
        return _GENERATED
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
    return _NO_RULE
