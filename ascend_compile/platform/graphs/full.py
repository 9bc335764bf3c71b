"""Observes the capture of FULL graphs, and checks each replay. The graphs stay in vLLM's graph managers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

from ascend_compile.graph_capture.errors import StaleGraphError
from ascend_compile.platform import compat
from ascend_compile.platform.graphs import fusion, step_check
from ascend_compile.platform.graphs.breakable import our_breakable_graphs
from ascend_compile.platform.graphs.kv_connector import layer_hooks
from ascend_compile.platform.graphs.prompt_race import PromptRace, races_prompts
from ascend_compile.platform.graphs.trial_batch import ManagersTrial
from ascend_compile.platform.patching import applied, apply, patch
from ascend_compile.platform.selection import active_platform
from ascend_compile.platform.session import Session
from ascend_compile.platform.vllm_types import BatchDescriptor, Feature, GraphManager, Method, ModelRunner

MovedBuffers = Callable[[], list[str]]
"""Describes each per-step buffer that is no longer where the graphs read it."""


@patch(
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.capture",
    "Only here is every graph manager seen, and after vllm-ascend has rebound `torch.cuda.graph`.",
)
def adopt_manager(
    session: Session,
    checker: step_check.StepChecker | None,
    moved: MovedBuffers,
    runner: ModelRunner | None,
    original: Method,
) -> Method:
    """Without a `runner`, the graphs are only being measured, and are not fused."""

    def capture(manager: GraphManager, create_forward_fn: Method, *args: object, **kwargs: object) -> None:
        is_target = isinstance(manager, ModelCudaGraphManager)
        session.capturing_for = "target" if is_target else "drafter"
        if manager not in session.managers:
            session.managers[manager] = session.capturing_for
            if is_target and checker:
                apply([step_check.check_full_step, step_check.check_piecewise_step], checker, to=manager)
            apply([checked_replay], session, moved, is_target, to=manager)
            if manager.breakable_cg_runner:
                apply([our_breakable_graphs], to=manager)

        def capture_with(create: Method) -> None:
            original(manager, create, *args, **kwargs)

        why_not = functools.partial(compat.why_without, Feature.FUSION, active_platform())
        with applied([observed_capture], session):
            if runner and fusion.fuses_at_capture(session, fusion.model_of(session, runner), why_not):
                fused_capture = fusion.FusedCapture(session, runner, manager, create_forward_fn)
                fused_capture.run(capture_with)
                if checker:
                    checker.fused |= fused_capture.fused
            else:
                capture_with(create_forward_fn)
        if runner and is_target and races_prompts(session) and not why_not():
            _race_prompts(session, runner, manager, create_forward_fn)

    return capture


@torch.inference_mode()
def _race_prompts(session: Session, runner: ModelRunner, manager: GraphManager, create: Method) -> None:
    if not (batches := manager._capture_descs.get(CUDAGraphMode.PIECEWISE)):
        return

    def prepare(tokens: int, has_graphs: bool, run: Method) -> None:
        batch = dataclasses.replace(batches[0], num_tokens=tokens)  # type: ignore[type-var]
        run(functools.partial(create(batch), CUDAGraphMode.PIECEWISE if has_graphs else CUDAGraphMode.NONE))

    unpadded = PromptRace(session, ManagersTrial(runner, False), prepare).sooner_without_graphs(batches)
    for (tokens, _), choices in manager._candidates.items():
        choices[:] = [x for x in choices if tokens not in unpadded or x.cg_mode != CUDAGraphMode.PIECEWISE]


@patch("torch.cuda:graph", "FULL capture names this function, and bypasses the platform.")
def observed_capture(session: Session, original: Method) -> Method:
    @contextlib.contextmanager
    def graph(device_graph: Any, *args: object, **kwargs: object) -> Iterator[None]:
        with session.integration.capture_full(
            original, session.options.check, device_graph, *args, **kwargs
        ) as captured:
            yield
        device_graph.ascend_compile = captured

    return graph


@patch(":run_fullgraph", "FULL replay has no hook.")
def checked_replay(session: Session, moved: MovedBuffers, is_target: bool, original: Method) -> Method:
    def run_fullgraph(batch: BatchDescriptor, *args: object, **kwargs: object) -> object:
        if changes := moved():
            raise moved_in_mid_step(batch, changes)
        with layer_hooks(session.vllm_config, session.step.metadata if is_target else None):
            return original(batch, *args, **kwargs)

    return run_fullgraph


@patch(":prepare_attn", "A KV connector and `check` need the step's metadata, which a replay is not given.")
def remember_step(session: Session, original: Method) -> Method:
    @functools.wraps(original)
    def prepare_attn(batch: object, *args: object, **kwargs: object) -> object:
        session.step.batch, session.step.metadata = batch, original(batch, *args, **kwargs)
        return session.step.metadata

    return prepare_attn


def moved_in_mid_step(batch: BatchDescriptor, changes: list[str]) -> StaleGraphError:
    """The error for a buffer that moved after vLLM chose the graph, when no safe way on is left."""
    return StaleGraphError(
        f"The FULL graph for {batch.num_tokens} tokens cannot replay, because in this very step "
        f"{'; '.join(changes)}. Write to such a tensor in place, or start with -cc.cudagraph_mode=PIECEWISE"
    )
