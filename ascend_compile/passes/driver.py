"""Applies rules. Only this module decides whether a rewrite is safe, and only it edits for them."""

import dataclasses
import functools
import operator

from torch.fx import Graph, Node

from ascend_compile.fx.facts import Rewritten, facts, note_origin
from ascend_compile.fx.fragment import Fragment, between, tensor_arguments
from ascend_compile.fx.nodes import describe, erase_unused, is_item, is_launch, op_name, val
from ascend_compile.ops import Op
from ascend_compile.ops.kernel import Declined, require
from ascend_compile.passes.aliasing import Memory
from ascend_compile.passes.matching import is_reshape, is_upcast, widens_past_fp32
from ascend_compile.passes.rule import OUT_OF_PLACE, Context, Rewrite, Rule, fake_arguments
from ascend_compile.report import Remark


def apply(rule: Rule, graph: Graph, context: Context) -> list[Remark]:
    """Rewrite every match, and return the misses. Lowering reports the hits, once they have a kernel."""
    misses = []
    memory = functools.cache(lambda: Memory(graph, context.exact_results))  # most rules match nothing
    for root in list(graph.nodes):
        if root._erased or (root.target if isinstance(root.target, Op) else op_name(root)) not in rule.roots:
            continue
        proposal, source = None, facts(root).source
        try:
            if proposal := rule.match(root, context):
                proposal = _without_pinned_views(proposal, memory())
                region, anchor = _check(proposal, memory())
                if rule.kind == "fuse":
                    context.target.select(
                        proposal.op, fake_arguments(proposal.args), context.site(proposal.args)
                    )
                original = Fragment.cut(tensor_arguments(proposal.args), proposal.results)
                if context.gate(rule.name, source, original):
                    _commit(proposal, _record(rule.name, original, region), memory(), root, anchor)
                    erase_unused(region)
        except Declined as declined:
            found = proposal and between(tensor_arguments(proposal.args), filter(None, proposal.results))
            misses.append(context.miss(rule.name, declined.refusal, source, found or None))
    return misses


def _without_pinned_views(proposal: Rewrite, memory: Memory) -> Rewrite:
    """A result that is only a view of an input stays that view, if anything could tell it from a copy."""
    inputs = tensor_arguments(proposal.args)

    def is_pinned(node: Node | None) -> bool:
        if not node or any(map(is_launch, steps := between(inputs, [node]))) or not steps:
            return False
        return node in memory.layout_reader or any(memory.writers(memory.buffers([node]), steps[0]))

    results = [None if is_pinned(node) else node for node in proposal.results]
    return dataclasses.replace(proposal, results=results)


def _check(proposal: Rewrite, memory: Memory) -> tuple[list[Node], Node]:
    """The nodes that the rewrite covers, and the node before which the new call can stand."""
    inputs = tensor_arguments(proposal.args)
    results = [node for node in proposal.results if node]
    require(results, "nothing uses the result")
    region = between(inputs, results)
    for node in region:
        require(node.op == "call_function", f"the pattern also depends on {node.name}")
    read = {source for node in region for source in node.all_input_nodes}
    require(read >= set(inputs), "an operand is itself a step of the pattern")
    require(
        not widens_past_fp32(inputs, region),
        "the model computes it in torch.float64, and we in fp32",
        "Compute it in float32, if that is precise enough.",
    )
    doomed = set(region) - _survivors(region, inputs, results)

    last = max(results)
    anchor = min([last, *(user for node in results for user in node.users if user not in doomed)])
    for node in inputs:
        require(node < anchor, f"{describe(anchor)} needs a result before {describe(node)} exists")

    # A result that was a view of an input becomes a copy, which any later write would tell apart.
    views = [node for node in results if memory.buffers([node]) & memory.buffers(inputs)]
    within = (node for node in memory.writers(memory.buffers([*inputs, *region]), region[0]) if node <= last)
    if writer := min([*within, *memory.writers(memory.buffers(views), region[0])], default=None):
        raise Declined(f"{describe(writer)} writes in place to a value of the pattern", OUT_OF_PLACE)
    for node in region:
        if call := memory.hidden_writer(node.all_input_nodes, *sorted([node, anchor])):
            raise Declined(f"{describe(call)} may write in place to an input of the pattern")
    for node in views:
        if reader := memory.layout_reader.get(node):
            raise Declined(f"a view would become a copy, which {describe(reader)} could tell apart")
    return region, anchor


def _survivors(region: list[Node], inputs: list[Node], results: list[Node]) -> set[Node]:
    """Inner nodes that others use, and so must stay. That is fine for views and widening casts only."""
    inside, kept = set(region), set()
    for node in region:
        readers = [user for user in node.users if user not in inside and (user.users or not is_item(user))]
        if node in results or not readers:
            continue
        needed = between([*inputs, *results], [node])
        if work := [n for n in needed if is_launch(n) and not is_upcast(n)]:
            raise _also_read(work[-1], readers[0])
        kept.update(needed)
    return kept


def _also_read(node: Node, reader: Node) -> Declined:
    while (is_item(reader) or is_reshape(reader)) and reader.users:
        reader = next(iter(reader.users))
    reason = f"the result of {describe(node)} is also read by {describe(reader)}"
    if not (made := facts(reader).rewritten):
        return Declined(
            reason, "In the model's code, have that reader use the pattern's input or its final result."
        )
    return Declined(
        f"{reason}, which rule {made.rule} made",
        f"Nothing: rule {made.rule} fused the same values first. "
        f"To try this rule instead, set disable={made.rule}.",
    )


def _record(rule: str, original: Fragment, region: list[Node]) -> Rewritten:
    inner = {node: made for node in region if (made := facts(node).rewritten)}
    includes = [name for made in inner.values() for name in (made.rule, *made.includes)]
    covers = [name for node in region for name in (inner[node].covers if node in inner else [node.name])]
    return Rewritten(rule, original.graph, includes, covers)


def _commit(proposal: Rewrite, record: Rewritten, memory: Memory, root: Node, anchor: Node) -> None:
    graph = anchor.graph
    values = [val(node) if node else None for node in proposal.results]
    if proposal.is_contiguous:
        values = [value if value is None else value.contiguous() for value in values]
    with graph.inserting_before(anchor):
        call = graph.call_function(proposal.op, kwargs=proposal.args)
        call.meta["val"] = tuple(values)
        note_origin(call, root, rewritten=record)
        for i, node in enumerate(proposal.results):
            if node:
                item = graph.call_function(operator.getitem, (call, i))
                item.meta["val"] = values[i]
                note_origin(item, root, is_view=True)
                node.replace_all_uses_with(item)
                memory.note_replacement(node, item)
