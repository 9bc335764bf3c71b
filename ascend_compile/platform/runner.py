"""Keeps a model runner's graphs true to its weights and buffers. `patches.py` places each function."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from ascend_compile.graph_capture.graph import StaleGraphError
from ascend_compile.platform import patches
from ascend_compile.platform.capture_sizes import fit_capture_sizes
from ascend_compile.platform.graph_inputs import Buffers, ModelState
from ascend_compile.platform.session import Session, first_of_any_rank
from ascend_compile.platform.step_check import StepChecker

logger = logging.getLogger(__name__)

Method = Callable[..., Any]


class GuardedRunner:
    def __init__(self, session: Session, runner: Any) -> None:
        self.session, self.runner = session, runner
        self.weights_may_have_changed = False
        self.checker: StepChecker | None = None
        self.buffers: Buffers | None = None
        self.state: ModelState | None = None
        self.sizes_are_planned = False

    def note_graph_inputs(self) -> None:
        session, runner = self.session, self.runner
        full = runner.cudagraph_manager.graphs
        session.full_graphs = {batch: graph.ascend_compile for batch, graph in full.items()}
        used = {
            storage for watches in session.watches().values() for watch in watches for storage in watch.used
        }
        self.state = ModelState(runner.get_model(), runner.compilation_config.static_forward_context, used)
        self.buffers = Buffers(runner)

    def follow_weights(self) -> None:
        """Runs between steps, which is the one time when capturing again is safe."""
        announced, self.weights_may_have_changed = self.weights_may_have_changed, False
        derived = self.session.compiler.derived
        derived.refresh(everything=announced and not self.session.integration.device.stamps.sees_every_write)
        if self.state is None:
            return
        changes = "; ".join(self.state.changes(thorough=announced)[:4]) or None
        if announced:
            changes = first_of_any_rank(changes)
        if not changes:
            return
        parallel = self.session.vllm_config.parallel_config
        # Capture runs collectives, so ranks may start it only when they all know to.
        if parallel.world_size_across_dp > (parallel.tensor_parallel_size if announced else 1):
            raise StaleGraphError(
                f"The graphs cannot replay, and the other ranks would not join in a new capture: {changes}"
            )
        logger.warning("Capturing the graphs again, because %s", changes)
        self.recapture()

    def recapture(self) -> None:
        runner = self.runner
        for wrapper in self.session.wrappers:
            wrapper.clear_graphs()
        # A pool whose graphs have all gone may not be used again.
        type(current_platform)._global_graph_pool = None
        for manager in runner.cudagraph_manager, *getattr(runner.speculator, "__dict__", {}).values():
            if isinstance(manager, CudaGraphManager):
                manager.release_graphs()
                manager.pool = current_platform.get_global_graph_pool()
        self.session.full_graphs = {}
        runner.capture_model()
        self.session.write_report()


def plan_and_wrap_manager(guarded: GuardedRunner, original: Method) -> Method:
    def initialize_kv_cache(*args: Any, **kwargs: Any) -> Any:
        session, runner = guarded.session, guarded.runner
        if not guarded.sizes_are_planned:
            integration, variants = session.integration, len(runner.lora_capture_cases or [0])
            pieces = len(session.wrappers)
            fit_capture_sizes(
                session.vllm_config,
                pieces,
                integration.token_multiple,
                integration.device.graph_limit,
                variants,
            )
            guarded.sizes_are_planned = True
        guarded.state = None
        result = original(*args, **kwargs)
        patches.apply(patches.GRAPH_MANAGER, guarded, to=runner.cudagraph_manager)
        if guarded.checker:
            patches.apply(patches.WITH_CHECK, guarded.checker, to=runner)
        return result

    return initialize_kv_cache


def capture_model(guarded: GuardedRunner, original: Method) -> Method:
    def capture(*args: Any, **kwargs: Any) -> Any:
        guarded.state = None
        with (
            patches.applied(patches.DURING_CAPTURE, guarded.session),
            guarded.checker.capturing() if guarded.checker else contextlib.nullcontext(),
        ):
            result = original(*args, **kwargs)
        if not kwargs.get("profile_only"):
            guarded.note_graph_inputs()
        return result

    return capture


def watch_full_captures(session: Session, original: Method) -> Method:
    def capture(*args: Any, **kwargs: Any) -> Any:
        with patches.applied(patches.DURING_FULL_CAPTURE, session):
            return original(*args, **kwargs)

    return capture


def watched_capture(session: Session, original: Method) -> Method:
    @contextlib.contextmanager
    def graph(device_graph: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with session.integration.capture_full(
            original, session.options.check, device_graph, *args, **kwargs
        ) as captured:
            yield
        device_graph.ascend_compile = captured

    return graph


def before_each_step(guarded: GuardedRunner, original: Method) -> Method:
    @functools.wraps(original)
    def execute_model(*args: Any, **kwargs: Any) -> Any:
        guarded.follow_weights()
        return original(*args, **kwargs)

    return execute_model


def note_new_weights(guarded: GuardedRunner, original: Method) -> Method:
    @functools.wraps(original)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        guarded.weights_may_have_changed = True
        return original(*args, **kwargs)

    return load_weights


def checked_full_replay(guarded: GuardedRunner, original: Method) -> Method:
    def run_fullgraph(batch: Any) -> Any:
        # This step's values are already in the new buffer, and we cannot tell who else holds the old one.
        if guarded.buffers and guarded.state and (changes := guarded.buffers.changes()):
            raise StaleGraphError(
                f"The FULL graph for {batch.num_tokens} tokens cannot replay: {'; '.join(changes)}"
            )
        return original(batch)

    return run_fullgraph
