"""Replaces each of our ops by a device's kernel or, where that is no gain, by the nodes that it came from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node

from ascend_compile.fx.facts import facts, note, note_origin
from ascend_compile.fx.fragment import Fragment, tensor_arguments
from ascend_compile.fx.nodes import op_name, placeholders, val
from ascend_compile.fx.sizes import is_dense, same_layout, same_shape, static
from ascend_compile.ops import Args
from ascend_compile.ops.kernel import Declined, Kernel, require
from ascend_compile.passes.aliasing import written_owners
from ascend_compile.passes.rule import Context, fake_arguments
from ascend_compile.report import Remark


@dataclass(frozen=True)
class Lowered:
    """One use of a kernel: what the self-check needs to try it."""

    rule: str
    kernel: Kernel
    args: Args
    original: Fragment
    replacement: Fragment
    repeats: dict[str, str]
    weights: Collection[str]


def lower(graph: Graph, context: Context) -> tuple[list[Lowered], list[Remark]]:
    uses, remarks = [], []
    for call, made in [(node, made) for node in graph.nodes if (made := facts(node).rewritten)]:
        op, rule, source, original = call.target, made.rule, facts(call).source, Fragment(made.original)
        steps, includes = original.launching(), made.includes
        replacement: Fragment | None = original
        fusion = {"rule": rule, "id": call.name, "covers": made.covers}
        only = steps[0].target if len(steps) == 1 else None
        if isinstance(only, OpOverload) and context.target.is_best_kernel(op, only):
            if context.target.offers(op):
                remarks.append(
                    Remark(rule, "fused", None, source, op_name(steps[0]), includes=includes, is_kept=True)
                )
                note(steps[0], fusion=fusion)
        elif len(steps) > 1 or context.target.offers(op):
            try:
                args, site = fake_arguments(dict(call.kwargs)), context.site(dict(call.kwargs))
                kernel = context.target.select(op, args, site)
                replacement = _trace(kernel, args, val(call)) if kernel.installed else None
            except Declined as declined:
                remarks.append(context.miss(rule, declined.refusal, source, steps))
            else:
                is_kept = (
                    not site.weights
                    and replacement is not None
                    and _launches(replacement) == _launches(original)
                )
                remarks.append(
                    Remark(rule, "fused", None, source, kernel.name, includes=includes, is_kept=is_kept)
                )
                if replacement is None:
                    note(call, fusion=fusion, kernel=kernel.name)
                    continue
                uses.append(
                    Lowered(rule, kernel, args, original, replacement, _repeats(call.kwargs), site.weights)
                )
                for node in replacement.graph.nodes:
                    note_origin(node, call, fusion=fusion)
        _replace(call, replacement or original)
    return uses, remarks


def _launches(fragment: Fragment) -> list[str]:
    return sorted(map(op_name, fragment.launching()))


def _repeats(arguments: Args) -> dict[str, str]:
    """Each argument that is the same node as an earlier one, and that one."""
    first: dict[Node, str] = {}
    names = {name: first.setdefault(x, name) for name, x in arguments.items() if isinstance(x, Node)}
    return {name: earlier for name, earlier in names.items() if name != earlier}


def _trace(kernel: Kernel, args: Args, wanted: Sequence[Tensor | None]) -> Fragment:
    names = [name for name, value in args.items() if isinstance(value, Tensor)]
    inputs = [args[name] for name in names]

    def run(*tensors: Tensor) -> list[Tensor | None]:
        results = kernel.run(**{**args, **dict(zip(names, tensors, strict=True))})
        return [None if want is None else _fit(got, want) for got, want in zip(results, wanted, strict=True)]

    traced = Fragment.trace(run, inputs)
    is_pure = written_owners(traced.graph).isdisjoint(placeholders(traced.graph))
    require(is_pure, f"{kernel.name} writes to an argument, which no kernel may do")
    return traced


def _fit(result: Any, want: Tensor) -> Tensor:
    """Give a kernel's result the shape and the layout that later views count on."""
    require(result.dtype == want.dtype, f"the kernel gives {result.dtype} where the model has {want.dtype}")
    if not same_shape(result.shape, want.shape):
        fixed = [-1 if (number := static(size)) is None else number for size in want.shape]
        result = result.reshape(fixed if fixed.count(-1) < 2 and 0 not in fixed else want.shape)
    if same_layout(result, want) or (result.is_contiguous() and not is_dense(want)):
        return result
    return torch.empty_strided(want.shape, want.stride(), dtype=want.dtype, device=want.device).copy_(result)


def _replace(call: Node, replacement: Fragment) -> None:
    graph = call.graph
    with graph.inserting_before(call):
        outputs: Any = replacement.paste(graph, tensor_arguments(call.kwargs))
    for item in list(call.users):
        item.replace_all_uses_with(outputs[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(call)
