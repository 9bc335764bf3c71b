"""Takes one graph through every stage."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.types import py_sym_types

from ascend_compile.backend.compilation import Compilation, KernelCheck
from ascend_compile.devices.base import Device
from ascend_compile.fx import aliasing, codec, sizes
from ascend_compile.fx.liveness import peak_bytes
from ascend_compile.fx.nodes import describe, is_aten, placeholders, val
from ascend_compile.fx.trace import fake_inputs, trace
from ascend_compile.ops import Args, Layout, Op, quantise
from ascend_compile.ops.effects import draws_random_numbers
from ascend_compile.ops.kernel import Declined, Kernel, Site, require
from ascend_compile.passes import driver
from ascend_compile.passes.fold_weights import fold_weights
from ascend_compile.passes.lower import Lowered, lower
from ascend_compile.passes.noops import remove_noops
from ascend_compile.passes.plan_memory import plan_memory
from ascend_compile.passes.rule import Context
from ascend_compile.passes.rules import RULES
from ascend_compile.report import Remark

# Enough rows to fill a kernel's tiles and to divide among ranks, and few enough to be quick.
_CHECK_TOKENS = 32


@dataclass(frozen=True)
class Job:
    dynamo: GraphModule
    inputs: Sequence[Any]
    """Dynamo's fake inputs."""
    weights: Collection[int] = ()
    """The inputs from which values may be derived ahead of time."""
    tokens: tuple[int, int] | None = None
    """The range of every symbolic size, where the caller knows it."""
    attributes: Collection[int] = ()
    """Other tensors that modules hold. They count as weights only where they are quantisation scales."""


@dataclass
class Pipeline:
    device: Device
    rules: Collection[str]
    self_check: bool
    rejected: Mapping[str, str] = field(default_factory=dict)
    """The kernels that failed their self-check, and how."""
    extra_pass: Callable[[Graph], None] | None = None
    on_stage: Callable[[str, Graph], None] = lambda name, graph: None

    def run(self, job: Job) -> Compilation:
        with fake_inputs(job.inputs) as inputs:
            module = trace(job.dynamo, inputs)
            graph = module.graph
            self.on_stage("aten", graph)
            nodes = placeholders(graph)
            written = aliasing.owners(
                node for writer in aliasing.writers(graph) for node in aliasing.written(writer)
            )
            if "noops" in self.rules:
                remove_noops(graph)
            remarks = self._apply("lift", graph, Context(self))
            self.on_stage("lifted", graph)
            weights = _weights(graph, job) - written if "fold_weights" in self.rules else set()
            context = Context(self, weights, job.tokens)
            remarks += self._apply("fuse", graph, context)
            self.on_stage("fused", graph)
            uses, lowering_remarks = lower(graph, context)
            if "noops" in self.rules:
                remove_noops(graph)
            folds = fold_weights(graph, weights)

            most = job.tokens and job.tokens[1]
            before = peak_bytes(graph, most)
            if "plan_memory" in self.rules:
                plan_memory(graph)
            peaks = before, peak_bytes(graph, most)
            uncapturable = self._why_uncapturable(graph)
            sizes.bind(graph)
            if self.extra_pass:
                self.extra_pass(graph)
            graph.lint()
            self.on_stage("lowered", graph)
            module.recompile()
            return Compilation(
                module,
                [(fold.source, codec.encode(GraphModule({}, fold.recipe))) for fold in folds],
                remarks + lowering_remarks,
                _kernel_checks(uses, job.tokens and _CHECK_TOKENS),
                [i for i, node in enumerate(nodes) if node in written],
                uncapturable,
                peaks,
            )

    def _apply(self, kind: str, graph: Graph, context: Context) -> list[Remark]:
        rules = [rule for rule in RULES if rule.kind == kind and rule.name in self.rules]
        return [miss for rule in rules for miss in driver.apply(rule, graph, context)]

    # The device as the rules see it: without the kernels that this compilation may not use.

    def offers(self, op: Op) -> bool:
        return self.device.offers(op)

    def is_best_kernel(self, target: Any) -> bool:
        return self.device.is_best_kernel(target)

    def select(self, op: Op, args: Args, site: Site) -> Kernel:
        kernel = self.device.select(op, args, site)
        if kernel.name in self.rejected:
            raise Declined(self.rejected[kernel.name])
        require(
            kernel.confirmed or self.self_check, f"{kernel.name} is unconfirmed, and needs self_check=true"
        )
        return kernel

    def _why_uncapturable(self, graph: Graph) -> str | None:
        for node in graph.nodes:
            value, target = val(node), node.target
            if isinstance(value, torch.Tensor) and value.device.type != self.device.torch_device.type:
                return f"{describe(node)} is on {value.device}, so a graph would freeze its value"
            if node.op != "call_function" or (
                isinstance(value, py_sym_types) and not isinstance(target, OpOverload)
            ):
                continue
            if not aliasing.is_understood(node):
                return f"{describe(node)} may do work in Python that a replay would skip"
            if isinstance(target, OpOverload) and draws_random_numbers(target, node.args, node.kwargs):
                return f"{describe(node)} draws random numbers"
            if is_aten(node, "as_strided", "as_strided_copy", "as_strided_scatter"):
                return f"{describe(node)} depends on where its input lies in memory"
            if is_aten(node, "item", "_local_scalar_dense"):
                return f"{describe(node)} reads a value on the host"
        return None


def _weights(graph: Graph, job: Job) -> set[Node]:
    inputs = placeholders(graph)
    calls = graph.find_nodes(op="call_function", target=quantise)
    scales = {call.kwargs[name] for call in calls for name in ("scale", "reciprocal", "zero")}
    return {inputs[i] for i in job.weights} | ({inputs[i] for i in job.attributes} & scales)


def _kernel_checks(uses: Sequence[Lowered], symbols: int | None) -> list[KernelCheck]:
    """One check for each kernel and shape."""

    def layout(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        shape, stride = ([sizes.evaluate(n, symbols) for n in part] for part in (value.shape, value.stride()))
        return Layout(shape, value.dtype, stride)

    checks = {}
    for use in uses:
        layouts = {name: layout(value) for name, value in use.args.items()}
        if (key := (use.kernel.name, repr(layouts))) not in checks:
            original = codec.encode(GraphModule({}, use.original.specialised(symbols)))
            checks[key] = KernelCheck(use.rule, use.kernel.name, layouts, original, use.repeats)
    return list(checks.values())
