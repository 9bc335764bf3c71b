"""The Dynamo front end: one of Dynamo's graphs, and how it becomes an ATen graph."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ascend_compile.backend.compiler import Compiler
from ascend_compile.backend.crash import SEND_THE_FOLDER, CompilerError
from ascend_compile.backend.job import Job, TracedGraph
from ascend_compile.backend.program import Program
from ascend_compile.cache import digest
from ascend_compile.frontends.dynamo.admission import admit
from ascend_compile.frontends.dynamo.fingerprint import fingerprint
from ascend_compile.frontends.dynamo.tracing import fake_inputs, trace
from ascend_compile.fx.facts import note
from ascend_compile.fx.nodes import input_name, placeholders, source_frame
from ascend_compile.graph_capture.observer import storage_id
from ascend_compile.report import Refusal, Report


@dataclass(frozen=True)
class PieceJob(Job):
    """One Dynamo graph to compile."""

    dynamo: GraphModule
    inputs: Sequence[Any]
    """Dynamo's fake inputs."""
    absent_weights: Sequence[int] = ()
    """The inputs that stand in for the weight of a norm that has none."""

    @functools.cached_property
    def key(self) -> str:
        inputs = sorted(self.weights), sorted(self.attributes), self.absent_weights, self._storages()
        terms = self.tokens, self.exact_results, self.indices_are_valid
        return digest([fingerprint(self.dynamo, self.inputs), *inputs, *terms])

    def admit(self) -> None:
        admit(self.dynamo)

    def original(self) -> GraphModule:
        return self.dynamo

    def _storages(self) -> list[int]:
        """For each input, the first one that lies in the same storage."""
        first: dict[object, int] = {}
        places = (
            storage_id(x) if isinstance(x, Tensor) and x.layout == torch.strided else object()
            for x in self.inputs
        )
        return [first.setdefault(place, i) for i, place in enumerate(places)]

    def sources(self) -> dict[str, str]:
        return {"dynamo_graph.py": self.dynamo.graph.python_code("self", verbose=True).src}

    @contextlib.contextmanager
    def traced(self, report: Report) -> Iterator[TracedGraph]:
        with fake_inputs(self.inputs) as inputs:
            with report.timed("tracing to ATen"):
                module = trace(self.dynamo, inputs)
            for node, storage in zip(placeholders(module.graph), self._storages(), strict=True):
                note(node, storage=storage)
            for i in self.absent_weights:
                note(placeholders(module.graph)[i], stands_for_no_weight=True)
            traces = {node.meta.get("stack_trace") for node in self.dynamo.graph.nodes}
            names = [input_name(node) for node in placeholders(self.dynamo.graph)]
            yield TracedGraph(module, self, names, set(filter(None, map(source_frame, traces))))


def compile_piece(compiler: Compiler, job: PieceJob) -> Program:
    """Compiles and reports one piece. If that fails, the piece runs as it is."""
    try:
        (program,) = compiler.compile(lambda: [job])
    except CompilerError as error:
        program = Program(job, compiler.unchanged(job, Refusal(str(error), SEND_THE_FOLDER)))
    report, compilation, piece = compiler.report, program.compilation, compiler.report.pieces
    report.pieces = piece + 1
    report.distinct_pieces = sum(
        not each.is_withdrawn for each in {*compiler.programs(captured=False), program}
    )
    report.remarks += [replace(remark, piece=piece, tokens=job.tokens) for remark in compilation.remarks]
    report.memory.before = max(report.memory.before, compilation.peak_bytes[0])
    report.memory.after = max(report.memory.after, compilation.peak_bytes[1])
    if compiler.dump and compilation.history:
        with report.timed("this dump"):
            compiler.dump.add(piece, compilation.history, job.tokens)
    return program
