"""Decides which groups become kernels, and edits the graph."""

import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ascend_compile.codegen.call import ROWS, Generator
from ascend_compile.codegen.group import Group, is_view, meaning_of, tokens_at
from ascend_compile.codegen.program import READ, RowProgram, Store, coalesce, dtype_name, parse
from ascend_compile.codegen.reader import Given, Reader, is_leading
from ascend_compile.codegen.routed import ROUTED_ROWS, groups_that_bound, leads_to_a_grouped_matmul
from ascend_compile.fx.facts import facts, note, note_origin
from ascend_compile.fx.fragment import Fragment
from ascend_compile.fx.nodes import (
    arguments,
    erase_unused,
    is_launch,
    op_name,
    placeholders,
    reachable,
    results,
    val,
)
from ascend_compile.fx.sizes import evaluate, static
from ascend_compile.ops import Args
from ascend_compile.ops.kernel import UNSET_BATCH_INVARIANCE, Declined, require
from ascend_compile.passes.aliasing import Memory
from ascend_compile.passes.folds import find_folds, weight_of
from ascend_compile.passes.rule import Context
from ascend_compile.report import Refusal, Remark
from ascend_compile.vendor import table

RULE = "generate"
_ONLY_WHEN_CAPTURED = "Nothing: with capture_fusion=true, vLLM's captured sizes still get this kernel."
aten = torch.ops.aten


@dataclass(frozen=True)
class Terms:
    """On what terms this graph may have generated kernels."""

    generator: Generator
    refusal: Callable[[str], Refusal | None]
    """Why the kernel of this name may not be used."""
    captured: bool
    batch_invariant: bool
    folds: bool
    """Whether a kernel may take in the arithmetic on the weights that it reads."""
    indices_are_valid: bool
    expert_ranks: int = 1
    """Above 1, a kernel among the experts may stop at the routed rows."""


@dataclass(frozen=True)
class Generated:
    """One use of a generated kernel. Both fragments take `args`, and give the results and then the caches."""

    program: RowProgram
    args: Args
    operands: Sequence[str]
    """The argument that each of the program's operands comes from, if any."""
    original: Fragment
    replacement: Fragment

    @property
    def name(self) -> str:
        return self.program.name


@dataclass(frozen=True)
class _Plan:
    """Some launches, and the kernel that could replace them."""

    members: Sequence[Node]
    program: RowProgram
    tiling: Hashable
    given: Sequence[Given | None]
    """For each operand. A result has none."""
    outputs: dict[Node, int]
    """The nodes that the results stand for, each with the dimension of its tokens."""
    folds: Collection[Node]
    """The arithmetic on weights that the kernel does too."""

    @property
    def inputs(self) -> list[Node]:
        """Every tensor that the launches take, even one that the kernel does not need."""
        inside = self.nodes()
        taken = [x for node in inside for x in node.all_input_nodes]
        taken += [each.node for each in self.given[-1:] if each and self.program.expert_ranks]
        return [*dict.fromkeys(x for x in taken if x not in inside)]

    def nodes(self) -> dict[Node, None]:
        """The launches with their folds, and the views of their results that stand before the last."""
        views = {*_with_views(self.members), *self.folds}
        last = self.members[-1]
        return dict.fromkeys(sorted(node for node in views if node <= last or node in self.outputs))


def generate(
    graph: Graph, context: Context, terms: Terms, fixed: Collection[Node]
) -> tuple[list[Generated], list[Remark]]:
    """`fixed` are the inputs that belong to the model, and so have no tokens."""
    uses, remarks, chosen = [], list[Remark](), []
    for plan in _plans(graph, context, terms, fixed, remarks):
        plan = plan if plan.program.expert_ranks else _with_tiles(plan, terms, context.tokens)
        name, source = plan.program.name, _source(plan.members)
        # A fold is worth the launcher, since in a kernel it needs no value to be kept.
        if not (plan.folds or terms.captured) and (reason := _launcher_costs_more(plan, terms.generator)):
            remarks.append(Remark.miss(RULE, Refusal(reason, _ONLY_WHEN_CAPTURED), source))
            continue
        if refusal := _refusal(plan, terms):
            remarks.append(
                context.miss(RULE, refusal, source, [*filter(is_launch, plan.folds), *plan.members])
            )
            continue
        use = _use_of(plan, terms.generator)
        if context.gate(RULE, f"{source} ({name})" if source else name, use.original):
            rules = [made["rule"] for node in plan.members if (made := facts(node).fusion)]
            rules += ["fold_weights"] * bool(plan.folds) + [ROUTED_ROWS] * bool(plan.program.expert_ranks)
            lines = sorted({line for node in plan.members if (line := facts(node).source)})
            includes = [*dict.fromkeys(rules)]
            remarks.append(Remark(RULE, "fused", None, source, name, includes=includes, lines=lines))
            uses.append(use)
            chosen.append(plan)
    for plan in reversed(chosen):  # so that no plan's inputs have been replaced yet
        _commit(plan, terms.generator)
    return uses, remarks


def _with_tiles(plan: _Plan, terms: Terms, tokens: tuple[int, int] | None) -> _Plan:
    """If that form is refused, the plain one gets its own check. Their sums may differ in the last bit."""
    tiled = replace(plan.program, takes_tiles=True)
    if terms.batch_invariant or not (tokens and terms.generator.version) or terms.refusal(tiled.name):
        return plan
    return replace(plan, program=tiled) if terms.generator.has_tiles(tiled, tokens[1]) else plan


def _plans(
    graph: Graph, context: Context, terms: Terms, fixed: Collection[Node], misses: list[Remark]
) -> Iterator[_Plan]:
    nodes, memory, generator = list(graph.nodes), Memory(graph), terms.generator
    folds = find_folds(graph, _with_views(fixed), memory)
    fixed, folds = _with_views([*fixed, *folds]), folds if terms.folds else set()
    # A fold that can be hoisted is no reason to give up a vendor's kernel, which is likely to be faster.
    hoistable = _with_views(context.weights)
    costly = {node for node in folds if weight_of(node, folds) not in hoistable}
    tensors = [val(node) for node in placeholders(graph) if isinstance(val(node), Tensor)]
    is_symbolic = any(static(size) is None for tensor in tensors for size in tensor.shape)
    known = context.tokens[0] if context.tokens and context.tokens[0] == context.tokens[1] else None
    done: Node | None = None
    for i, first in enumerate(nodes):
        if (done and first <= done) or is_view(first) or not meaning_of(first):
            continue
        if (tokens := tokens_at(first, known, is_symbolic)) is None:
            continue
        if terms.expert_ranks > 1 and terms.captured and leads_to_a_grouped_matmul(first):
            rows = tokens_at(first, None, is_symbolic) or tokens
            by_row = Group(nodes[i:], Reader(rows, fixed, folds, counts_rows=True), memory)
            if stopping := _stopping(by_row, terms):
                done = stopping.members[-1]
                yield stopping
                continue
        group = Group(nodes[i:], Reader(tokens, fixed, folds), memory)
        for count in range(len(group.members), 0, -1):
            members = group.members[:count]
            if _launches([*members, *_only_for(members, costly)]) < 2:
                break
            try:
                plan = _plan(group, count, generator)
            except Declined as obstacle:
                if count == len(group.members):
                    misses.append(Remark.miss(RULE, obstacle.refusal, _source(members)))
            else:
                done = members[-1]
                yield plan
                break


def _stopping(group: Group, terms: Terms) -> _Plan | None:
    """The longest plan that may stop at the routed rows, even of one launch, unless it has been refused."""
    for count in range(len(group.members), 0, -1):
        try:
            plan = _plan(group, count, terms.generator)
        except Declined:  # the ordinary plan gives the remark
            continue
        program, groups = plan.program, groups_that_bound(plan.outputs, plan.members[-1])
        widths = [math.prod(map(evaluate, val(x).shape[1:])) for x in plan.outputs]
        is_by_row = widths == [each.width for each in program.of_kind("result")] and not any(
            plan.outputs.values()
        )
        if groups and is_by_row and not program.of_kind("table", "cache") and groups.node not in plan.nodes():
            topics, operands = ("routed", *program.topics), (*program.operands, groups.operand)
            program = replace(program, topics=topics, operands=operands, expert_ranks=terms.expert_ranks)
            plan = replace(plan, program=program, given=[*plan.given, Given(groups.node, "shared")])
            return None if _refusal(plan, terms) else plan
    return None


def _plan(group: Group, count: int, generator: Generator) -> _Plan:
    reader, members = group.reader, group.members[:count]
    cache_writes, topics = group.marks[count - 1]
    outputs, stores = {}, []
    for member in members:
        values = reader.inside[member]
        pairs = zip(results(member), values, strict=False) if isinstance(values, list) else [(member, values)]
        for node, value in pairs:
            if node and _escapes(node, members):
                outputs[node] = axis = reader.axis_of(value, val(node))
                require(_is_by_token(val(node), axis, value.shape[axis]), "a result is not laid out by token")
                result = reader.builder.result(dtype_name(val(node).dtype), value.width)
                stores.append(Store(result, value.index))
    stores += reader.cache_writes[:cache_writes]
    program, used = reader.builder.program([*dict.fromkeys(reader.topics[:topics])] or ["copy"], stores)
    require(program.of_kind("rows"), "no input has a row for each token")
    given = {index: each for each, index in reader.given.items()}
    folds = _folds_of(members, reader.folds)
    plan = _Plan(members, program, generator.tiling(program), [given.get(i) for i in used], outputs, folds)
    require(all(isinstance(val(node), Tensor) for node in plan.inputs), "a size depends on the data")
    return plan


def _folds_of(members: Sequence[Node], folds: Collection[Node]) -> list[Node]:
    found = reachable(members, lambda node: (x for x in node.all_input_nodes if x in folds))
    return sorted(found - {*members})


def _only_for(members: Sequence[Node], folds: Collection[Node]) -> list[Node]:
    """The launches among the folds that nothing else needs."""
    gone = {*members}
    for node in reversed(_folds_of(members, folds)):
        gone |= {node} if gone >= node.users.keys() else set()
    return [node for node in gone - {*members} if is_launch(node)]


def _launcher_costs_more(plan: _Plan, generator: Generator) -> str | None:
    cost = sum(generator.launcher_cost if _is_triton(x) else _own_launches(x) for x in plan.members)
    if cost >= generator.launcher_cost:
        return None
    return f"outside a captured graph, Triton's launcher would take longer than {cost} plain launches"


def _refusal(plan: _Plan, terms: Terms) -> Refusal | None:
    if not terms.generator.version:
        return Refusal(
            "a generated kernel needs triton-ascend, and it is not installed",
            "Install triton-ascend, in the version that vllm-ascend asks for.",
        )
    if plan.program.of_kind("table", "cache") and not terms.indices_are_valid:
        return Refusal(
            "nothing bounds its index, and a generated kernel cannot raise an error as torch would"
        )
    keeps_bits = (_keeps_its_bits(node, plan, terms.generator) for node in plan.members)
    if terms.captured and terms.batch_invariant and not all(keeps_bits):
        return Refusal(
            "VLLM_BATCH_INVARIANT rules it out: a batch that is not captured would round differently",
            UNSET_BATCH_INVARIANCE,
        )
    return terms.refusal(plan.program.name)


def _keeps_its_bits(node: Node, plan: _Plan, generator: Generator) -> bool:
    if node.target is ROWS:
        return generator.tiling(parse(arguments(node)["program"])) == plan.tiling
    meaning = meaning_of(node)
    return bool(meaning and meaning.topic in (None, "cache"))


def _is_triton(node: Node) -> bool:
    return node.target is ROWS or (op_name(node) in table.OPS and table.OPS[op_name(node)].is_triton)


def _own_launches(node: Node) -> int:
    return known.launches if (known := table.OPS.get(op_name(node))) else 1


def _launches(members: Sequence[Node]) -> int:
    count = sum(map(_own_launches, members))
    for node in members:
        library, _, name = op_name(node).partition("::")
        if library in table.CANN_LIBRARIES:
            count += table.hidden_copies(name, dict(map_arg(arguments(node), val)))
    return count


def _source(members: Sequence[Node]) -> str | None:
    return next(filter(None, (facts(node).source for node in members)), None)


def _views(user: Node, node: Node) -> bool:
    return is_view(user) and user.args[0] is node


def _with_views(nodes: Iterable[Node]) -> set[Node]:
    return reachable(nodes, lambda node: (user for user in node.users if _views(user, node)))


def _escapes(node: Node, members: Collection[Node]) -> bool:
    outside = (user for user in node.users if user not in members)
    return any(not _views(user, node) or _escapes(user, members) for user in outside)


def _is_by_token(tensor: Tensor, axis: int, rows_a_token: int) -> bool:
    order = [axis, *(dim for dim in range(tensor.ndim) if dim != axis)]
    dims = coalesce((evaluate(tensor.shape[dim]), evaluate(tensor.stride(dim))) for dim in order)
    return [stride for _, stride in dims] in ([], [1]) and (rows_a_token == 1 or is_leading(tensor, axis))


def _use_of(plan: _Plan, generator: Generator) -> Generated:
    inputs = plan.inputs
    caches = [each.node for each in plan.given if each and each.kind == "cache"]

    def fragment(fill: Callable[[Graph, dict[Node, Node]], Sequence[Node]]) -> Fragment:
        graph, copies = Graph(), {}
        for i, node in enumerate(inputs):
            copies[node] = graph.placeholder(f"input_{i}")
            copies[node].meta = dict(node.meta)
        graph.output([*fill(graph, copies), *(copies[node] for node in caches)])
        return Fragment(graph)

    def original(graph: Graph, copies: dict[Node, Node]) -> list[Node]:
        for node in plan.nodes():
            copies[node] = graph.node_copy(node, copies.__getitem__)
        return [copies[node] for node in plan.outputs]

    return Generated(
        plan.program,
        {f"input_{i}": val(node) for i, node in enumerate(inputs)},
        [f"input_{inputs.index(each.node)}" if each else "" for each in plan.given],
        fragment(original),
        fragment(lambda graph, copies: _call(graph, plan, generator, copies.__getitem__)[1]),
    )


def _call(
    graph: Graph, plan: _Plan, generator: Generator, here: Callable[[Node], Node]
) -> tuple[Node, list[Node]]:
    """Adds the kernel's call between the views that it needs, and gives it and the node for each output."""

    def add(target: Any, *args: Any, value: object = None) -> Node:
        node = graph.call_function(target, args)
        node.meta["val"] = target(*map_arg(args, val)) if value is None else value
        note_origin(node, plan.members[0], is_view=target is not ROWS)
        return node

    def argument(given: Given) -> Node:
        node = here(given.node)
        if given.plane is not None:
            return add(aten.select.int, node, 0, given.plane)
        return node if is_leading(val(node), given.axis) else add(aten.movedim.int, node, given.axis, 0)

    inputs, caches = (
        [argument(x) for x in plan.given if x and x.kind in kinds] for kinds in (READ, ["cache"])
    )
    values = [val(node) for node in plan.outputs]
    call = add(ROWS, inputs, caches, plan.program.text, generator.buffer_bytes, generator.cores, value=values)
    outputs = []
    for i, (node, axis) in enumerate(plan.outputs.items()):
        tensor = val(node)
        shape = [-1 if dim == axis else static(size) for dim, size in enumerate(tensor.shape)]
        result = add(operator.getitem, call, i, value=tensor)
        if not is_leading(tensor, axis):
            by_token = add(
                aten.view.default, result, [shape.pop(axis), *shape], value=tensor.movedim(axis, 0)
            )
            result = add(aten.movedim.int, by_token, 0, axis, value=tensor)
        elif shape != [-1, plan.program.of_kind("result")[i].width]:
            result = add(aten.view.default, result, shape, value=tensor)
        outputs.append(result)
    return call, outputs


def _commit(plan: _Plan, generator: Generator) -> None:
    nodes, graph = plan.nodes(), plan.members[0].graph
    after = plan.members[-1].next
    with graph.inserting_before(after):
        call, outputs = _call(graph, plan, generator, lambda node: node)
    last = after.prev
    covers = [
        name
        for node in (*plan.folds, *plan.members)
        for name in (facts(node).fusion or {"covers": [node.name]})["covers"]
    ]
    kernel = {"program": plan.program.text, "buffer_bytes": generator.buffer_bytes}
    note(call, fusion={"rule": RULE, "id": call.name, "covers": covers, **kernel})
    replaced = _with_views(plan.members)
    for node, output in zip(plan.outputs, outputs, strict=True):
        node.replace_all_uses_with(output)
    erase_unused([*replaced, *plan.folds])
    for view in reversed([node for node in nodes if not node._erased and node not in plan.folds]):
        last.append(view)  # others still read it
