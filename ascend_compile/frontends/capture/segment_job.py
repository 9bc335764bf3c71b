"""The capture front end: one segment of a rehearsed forward, and how it becomes an ATen graph."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ascend_compile.backend.compilation import Compilation
from ascend_compile.backend.job import Job, TracedGraph, Unidentifiable
from ascend_compile.cache import digest
from ascend_compile.frontends.capture import leftovers
from ascend_compile.frontends.capture.record import (
    Exact,
    Free,
    Origin,
    Ref,
    Scaled,
    Value,
    decoded,
    free_places,
    leaves,
    source_of,
    specialised,
)
from ascend_compile.frontends.capture.script import Segment
from ascend_compile.fx.facts import note
from ascend_compile.fx.nodes import first_input, is_aten, val
from ascend_compile.fx.trace import fake_scope
from ascend_compile.report import Report

_PLAIN = (
    *(Ref, Exact, Free, Scaled, int, str, type(None), OpOverload),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
"""What its spelling identifies."""


@dataclass(frozen=True)
class SegmentJob(Job):
    """One segment to compile. Its graph takes the number of tokens, the inputs, and the free floats."""

    segment: Segment
    origins: Sequence[Origin]
    device: torch.device

    @classmethod
    def of(
        cls, segment: Segment, origins: Sequence[Origin], device: torch.device, tokens: tuple[int, int]
    ) -> "SegmentJob":
        return cls(
            *(segment, origins, device),
            weights=[1 + position for position in segment.weights],
            attributes=[1 + position for position in segment.attributes],
            captured=True,
            indices_are_valid=True,
            tokens=tokens,
            exact_results=segment.exact,
        )

    @functools.cached_property
    def key(self) -> str:
        parts = [*leaves((self.segment.steps, self.segment.values))]
        if strange := [part for part in parts if not isinstance(part, _PLAIN)]:
            raise Unidentifiable(f"a segment holds a {type(strange[0]).__name__}")
        schemas = sorted({str(step.op._schema) for step in self.segment.steps})
        # The code that vLLM loads at a restart has lost the lines that it was traced from.
        origins = [origin._replace(traced=None) for origin in self.origins]
        return digest([repr((self.segment, origins, self.tokens, self.device, self.is_plain)), schemas])

    def described(self, compilation: Compilation, chip: str) -> Compilation:
        assert self.tokens
        graph = compilation.module.graph
        # The Dynamo front end has spoken of what it compiled.
        own = {source_of(origin) for origin in self.origins if origin.frame}
        remarks = [
            r for r in compilation.remarks if r.source in own or (r.status == "fused" and not r.is_kept)
        ]
        remarks += leftovers.misses(graph, chip, self.tokens)
        return replace(compilation, remarks=remarks, leftovers=leftovers.in_segment(graph))

    def sources(self) -> dict[str, str]:
        return {"segment.txt": "\n".join(map(str, (*self.segment.steps, *self.segment.values)))}

    @contextlib.contextmanager
    def traced(self, report: Report) -> Iterator[TracedGraph]:
        assert self.tokens
        env, hint = ShapeEnv(), max(self.tokens[1], 2)
        symbol = env.create_symbol(hint, ConstantSource("tokens"), DimDynamic.DYNAMIC)
        tokens = env.create_symintnode(symbol, hint=hint)
        with fake_scope(env) as mode:

            @functools.cache
            def fake(value: Value) -> torch.Tensor:
                dtype, shape, stride, _ = specialised(value, tokens)
                with mode:
                    return torch.empty_strided(shape, stride, dtype=dtype, device=self.device)

            with report.timed("reading the rehearsal"):
                graph = self._graph(env, tokens, fake)
                with mode:
                    _make_results_as_they_are_copied(graph)
            names = [node.name for node in graph.find_nodes(op="placeholder")]
            frames = {origin.frame for origin in self.origins if origin.frame}
            yield TracedGraph(GraphModule({}, graph), self, names, frames)

    def _graph(self, env: ShapeEnv, tokens: object, fake: Callable[[Value], torch.Tensor]) -> Graph:
        graph, segment, nodes = Graph(), self.segment, dict[int, Node]()
        graph.placeholder("tokens").meta["val"] = tokens
        for i in range(segment.inputs):
            nodes[i] = graph.placeholder(f"{'weight' if i in segment.weights else 'input'}_{i}")
            nodes[i].meta["val"] = fake(segment.values[i])
            note(nodes[i], is_read_only=i in segment.weights, storage=segment.storages[i])

        count = sum(len(free_places(step)) for step in segment.steps)
        floats = [graph.placeholder(f"number_{i}") for i in range(count)]
        for node in floats:
            node.meta["val"] = env.create_unbacked_symfloat()

        def number(template: object) -> object:
            return floats.pop(0) if isinstance(template, Free) else specialised(template, tokens)

        def bind(node: Node, result: Any, origin: Origin, is_view: bool) -> None:
            node.meta["val"] = decoded(result, lambda i: fake(segment.values[i]))
            note(node, source=source_of(origin) or origin.traced, inside=origin.inside, is_view=is_view)
            if isinstance(result, Ref):
                nodes[result.value] = node
            for i, item in enumerate(() if isinstance(result, Ref) else result or ()):
                if item is not None:
                    bind(graph.call_function(operator.getitem, (node, i)), item, origin, True)

        for i, (step, origin) in enumerate(zip(segment.steps, self.origins, strict=True)):
            args, kwargs = decoded((step.args, step.kwargs), nodes.__getitem__, number)
            bind(
                graph.call_function(step.op, tuple(args), dict(kwargs)),
                step.result,
                origin,
                i in segment.views,
            )
        graph.output([nodes[i] for i in segment.outputs])
        return graph


def _make_results_as_they_are_copied(graph: Graph) -> None:
    """Asks for a sum in the order that its only reader, a transpose and a copy, would put it in.

    An NPU's plain ops give contiguous results, so a model must then copy. A fused kernel keeps its input's
    order, and would get a second copy to match the record. The copy stays as `contiguous`, which decides at
    run time.
    """
    for copy in graph.nodes:
        is_clone = is_aten(copy, "clone") and copy.kwargs.get("memory_format") == torch.contiguous_format
        if not (is_clone or is_aten(copy, "contiguous")) or not is_aten(
            turn := first_input(copy), "transpose"
        ):
            continue
        if is_aten(result := first_input(turn), "add") and len(result.users) == len(turn.users) == 1:
            turn.meta["val"], result.meta["val"] = val(copy), val(copy).transpose(*turn.args[1:])
            copy.target, copy.kwargs = torch.ops.aten.contiguous.default, {}
            note(copy, is_view=True)
