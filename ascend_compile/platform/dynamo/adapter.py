"""Our compiler and pass manager, as vLLM calls them: once for each piece between attention ops."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from vllm.compilation.compiler_interface import CompilerInterface
from vllm.ir.op import IrOp
from vllm.platforms import current_platform

from ascend_compile.cache import source_digest
from ascend_compile.frontends.dynamo.piece import PieceJob, compile_piece
from ascend_compile.fx.nodes import placeholders
from ascend_compile.platform.dynamo.absent_weights import absent_weights
from ascend_compile.platform.session import session_of
from ascend_compile.platform.vllm_types import CompileRange, Method, VllmConfig


class PassManager:
    """Carries the worker's session, and the user's own passes, to the compiler."""

    def __init__(self) -> None:
        self.passes: list[Callable[[Graph], None]] = []

    def configure(self, vllm_config: VllmConfig) -> None:
        self.session = session_of(vllm_config)

    def add(self, graph_pass: Callable[[Graph], None]) -> None:
        self.passes.append(graph_pass)

    def __call__(self, graph: Graph) -> None:
        for graph_pass in self.passes:
            graph_pass(graph)


class AscendCompiler(CompilerInterface):
    """Compiles each piece that vLLM cuts from a model."""

    name = "ascend_compile"

    def compile_factors(self, vllm_config: VllmConfig) -> dict[str, object]:
        return {"ascend_compile": source_digest()}

    def compile(
        self,
        graph: GraphModule,
        example_inputs: list[object],
        compiler_config: dict[str, Any],
        compile_range: CompileRange,
        key: str | None = None,
    ) -> tuple[Method, None]:
        """Compiles one piece. It gives vLLM no handle, because our own cache decides what is still valid."""
        manager: PassManager = compiler_config[current_platform.pass_key]
        session = manager.session
        # By Dynamo's names for them, since a graph from vLLM's AOT cache has only plain tensors.
        inputs = zip(placeholders(graph.graph), example_inputs, strict=True)
        names = {i: node.name for i, (node, value) in enumerate(inputs) if isinstance(value, torch.Tensor)}
        weights = [i for i, name in names.items() if "_parameters_" in name]
        attributes = [i for i, name in names.items() if "_modules_" in name and i not in weights]
        tokens = compile_range.start, compile_range.end
        absent = absent_weights(graph.graph, session.target())
        job = PieceJob(
            graph,
            example_inputs,
            absent,
            weights=weights,
            attributes=attributes,
            tokens=tokens,
            indices_are_valid=True,
            body_of=_native_body,
            extra_pass=manager if manager.passes else None,
        )
        program = compile_piece(session.compiler, job)
        if session.is_weightless:  # only Dynamo's graph can give the later pieces fake results
            return session.dump.noting_its_caller(graph.forward) if session.dump else graph.forward, None
        if session.options.executor == "torchair":
            program = copy.copy(program)
            program.run = session.integration.through_torchair(program, example_inputs, compile_range)
        return session.dump.noting_its_caller(program) if session.dump else program, None


def _native_body(target: Any) -> Method | None:
    is_ir = getattr(target, "namespace", None) == "vllm_ir"
    return IrOp.registry[target._opname].impls["native"].impl_fn if is_ir else None
