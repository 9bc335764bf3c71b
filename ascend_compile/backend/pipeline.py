"""Optimises one ATen graph, whichever front end it came from: lift, fuse, lower, generate, plan memory."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.types import py_sym_types

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.compilation import Compilation
from ascend_compile.backend.job import Job, TracedGraph
from ascend_compile.backend.pass_recorder import PassRecorder
from ascend_compile.checks.cases import kernel_checks
from ascend_compile.codegen.rewrite import Generated, Terms, generate
from ascend_compile.codegen.routed import ROUTED_ROWS
from ascend_compile.devices.base import Device
from ascend_compile.fx import sizes
from ascend_compile.fx.nodes import describe, is_aten, is_launch, placeholders, val
from ascend_compile.ops import Args, Op, quantise
from ascend_compile.ops.effects import draws_random_numbers
from ascend_compile.ops.kernel import Declined, Kernel, Site, require
from ascend_compile.passes import aliasing, driver
from ascend_compile.passes.cat_in_place import cat_in_place
from ascend_compile.passes.cleanup.buffers import drop_dead_fills, forward_copies
from ascend_compile.passes.cleanup.dead_code import remove_dead_code
from ascend_compile.passes.cleanup.noops import remove_noops
from ascend_compile.passes.folds import hoist_folds
from ascend_compile.passes.hoist_packing import hoist_packing
from ascend_compile.passes.liveness import peak_bytes
from ascend_compile.passes.lower import lower
from ascend_compile.passes.plan_memory import plan_memory
from ascend_compile.passes.rule import Context, Gate, Rule, open_gate
from ascend_compile.report import Refusal, Report

CUSTOM_PASS = "custom pass"
_SET_SELF_CHECK = "Set self_check=true: this kernel is used once it has passed on your device."
_ACTIVITIES = {"lifted": "lifting", "fused": "fusing", "lowered": "lowering"}
_CLEAN_UPS = {"noops": remove_noops, "forward_copies": forward_copies, "dead_fills": drop_dead_fills}


class PassCrash(Exception):
    """A pass raised. This carries the graph as the pass left it."""

    def __init__(self, name: str, graph: Graph) -> None:
        super().__init__(name)
        self.name, self.graph = name, graph


@dataclass
class Pipeline:
    """The passes, set up for one device and one choice of rules."""

    device: Device
    rules: Collection[str]
    self_check: bool
    report: Report
    """Receives each stage's timing."""
    rejected: Mapping[str, Refusal] = field(default_factory=dict)
    """The kernels that failed their self-check, and how."""
    keeps_history: bool = False
    gate: Gate = open_gate
    hoists: bool = False
    """Whether the caller computes hoisted values for each step."""

    def optimise(self, traced: TracedGraph) -> Compilation:
        module, info = traced.module, traced.info
        graph, most = module.graph, info.tokens and info.tokens[1]
        history = PassRecorder(traced) if self.keeps_history else None
        step = functools.partial(self._step, graph, history)
        context = Context(
            self,
            launches=history.launches if history else is_launch,
            gate=self.gate,
            exact_results=info.exact_results,
            chip=self.device.chip,
            tokens=info.tokens,
        )
        nodes = placeholders(graph)
        written = aliasing.written_owners(graph)
        remarks = []

        # In a rehearsed forward, Python may keep any result.
        if not info.captured and self._runs("dead_code"):
            with step("dead_code", "lifted"):
                lifts = (rule for rule in catalogue().rules if rule.kind == "lift")
                remove_dead_code(graph, {root for rule in lifts for root in rule.roots})
        for name, clean_up in _CLEAN_UPS.items():
            if self._runs(name):
                with step(name, "lifted"):
                    clean_up(graph, info.exact_results)
        for name, spellings in self._rules("lift"):
            with step(name, "lifted"):
                remarks += [miss for rule in spellings for miss in driver.apply(rule, graph, context)]

        folds = self._runs("fold_weights")
        hoistable = _weights(graph, info) - written if folds and self.hoists else set()
        packable = {nodes[i] for i in info.weights} - written if self.device.packed else set()
        context = dataclasses.replace(context, weights=hoistable | packable)
        for name, (rule,) in self._rules("fuse"):
            with step(name, "fused"):
                remarks += driver.apply(rule, graph, context)

        with step("lower", "lowered"):
            uses, lowering_remarks = lower(graph, context)
            if self._runs("noops"):
                remove_noops(graph, info.exact_results)
            packed = hoist_packing(graph)
        generated: list[Generated] = []
        if (generator := self.device.generator) and "generate" in self.rules:
            with step("generate", "lowered"):
                terms = Terms(
                    generator,
                    self._refusal,
                    info.captured,
                    self.device.batch_invariant,
                    folds,
                    info.indices_are_valid,
                    self.device.expert_ranks if ROUTED_ROWS in self.rules else 1,
                )
                fixed = {nodes[i] for i in (*info.weights, *info.attributes)}
                generated, found = generate(graph, context, terms, fixed)
                lowering_remarks += found
        with step("fold_weights", "lowered"):
            hoisted = hoist_folds(graph, hoistable) if hoistable else []
        if self._runs("cat_in_place"):
            with step("cat_in_place", "lowered"):
                cat_in_place(graph)
        before = peak_bytes(graph, most)
        if self._runs("plan_memory"):
            with step("plan_memory", "lowered"):
                plan_memory(graph)
        peaks = before, peak_bytes(graph, most)
        uncapturable = self._why_uncapturable(graph)
        sizes.bind(graph)
        if info.extra_pass:
            with step(CUSTOM_PASS, "lowered"):
                info.extra_pass(graph)
        graph.lint()
        module.recompile()
        checks = kernel_checks([*uses, *generated], info.tokens) if self.self_check else []
        compilation = Compilation(
            module,
            packed,
            hoisted,
            remarks + lowering_remarks,
            checks,
            [i for i, node in enumerate(nodes) if node in written],
            uncapturable,
            peaks,
            history=history.finish() if history else None,
            collectives=[use.kernel.name for use in uses if "group" in use.args],
        )
        return info.described(compilation, self.device.chip)

    def _runs(self, whole_graph_pass: str) -> bool:
        return whole_graph_pass in self.rules and self.gate(whole_graph_pass, None, None)

    def _rules(self, kind: str) -> Iterator[tuple[str, list[Rule]]]:
        chosen = (rule for rule in catalogue().rules if rule.kind == kind and rule.name in self.rules)
        return ((name, list(group)) for name, group in itertools.groupby(chosen, lambda rule: rule.name))

    @contextlib.contextmanager
    def _step(self, graph: Graph, history: PassRecorder | None, name: str, stage: str) -> Iterator[None]:
        try:
            with self.report.timed(_ACTIVITIES[stage]):
                yield
        except Exception as error:
            raise PassCrash(name, graph) from error
        if history:
            with self.report.timed("this dump"):
                history.record(name, stage)

    # The device as the rules see it: without the kernels that this compilation may not use.

    def offers(self, op: Op) -> bool:
        return self.device.offers(op)

    def is_best_kernel(self, op: Op, target: OpOverload) -> bool:
        return self.device.is_best_kernel(op, target)

    def select(self, op: Op, args: Args, site: Site) -> Kernel:
        kernel = self.device.select(op, args, site)
        if kernel.name in self.rejected:
            raise Declined(*self.rejected[kernel.name])
        require(
            kernel.confirmed or self.self_check,
            f"{kernel.name} is unconfirmed, and needs self_check=true",
            _SET_SELF_CHECK,
        )
        return kernel

    def _refusal(self, generated: str) -> Refusal | None:
        if not self.self_check:
            return Refusal("a generated kernel needs self_check=true", _SET_SELF_CHECK)
        return self.rejected.get(generated)

    def _why_uncapturable(self, graph: Graph) -> Refusal | None:
        for node in graph.nodes:
            value, target = val(node), node.target
            if isinstance(value, torch.Tensor) and value.device != self.device.torch_device:
                return Refusal(
                    f"{describe(node)} is on {value.device}, so a graph would freeze its value",
                    "Move that tensor to the model's device before the call.",
                )
            if node.op != "call_function" or (
                isinstance(value, py_sym_types) and not isinstance(target, OpOverload)
            ):
                continue
            if not aliasing.has_trusted_schema(node):
                return Refusal(f"{describe(node)} may do work in Python that a replay would skip")
            if isinstance(target, OpOverload) and draws_random_numbers(target, node.args, node.kwargs):
                return Refusal(
                    f"{describe(node)} draws random numbers",
                    "Draw them outside the compiled function, and pass them in.",
                )
            if aliasing.reads_raw_memory(node):
                return Refusal(f"{describe(node)} depends on where its input lies in memory")
            if is_aten(node, "item", "_local_scalar_dense"):
                return Refusal(
                    f"{describe(node)} reads a value back to the CPU",
                    "Keep the value in a tensor, as torch.where does for a branch.",
                )
        return None


def _weights(graph: Graph, info: Job) -> set[Node]:
    inputs = placeholders(graph)
    calls = graph.find_nodes(op="call_function", target=quantise)
    scales = {call.kwargs[name] for call in calls for name in ("scale", "reciprocal", "zero")}
    return {inputs[i] for i in info.weights} | ({inputs[i] for i in info.attributes} & scales)
