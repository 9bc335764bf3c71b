"""Keeps a model runner's graphs true to its weights and buffers. `patches.py` places each function."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

from ascend_compile.graph_capture.graph import StaleGraphError
from ascend_compile.platform import compat, patches
from ascend_compile.platform.breakable import BreakableGraphs
from ascend_compile.platform.capture_sizes import fit_capture_sizes
from ascend_compile.platform.connectors import layer_hooks
from ascend_compile.platform.graph_inputs import Buffers, ModelState
from ascend_compile.platform.session import Session, first_of_any_rank
from ascend_compile.platform.step_check import StepChecker

logger = logging.getLogger(__name__)

Method = Callable[..., Any]
_OF_EVERY_STEP = ("sample_tokens", "take_draft_token_ids")


class GuardedRunner:
    def __init__(self, session: Session, runner: Any) -> None:
        self.session, self.runner = session, runner
        self.has_managers = compat.has_graph_managers(runner)
        self.weights_may_have_changed = self.was_called = False
        self.checker: StepChecker | None = None
        self.buffers: Buffers | None = None
        self.state: ModelState | None = None
        self._derived_from: list[Any] = []
        self.sizes_are_planned = False
        self.batch: Any = None
        self.metadata: Any = None
        """This step's, which a replay is not told of."""

    def note_graph_inputs(self) -> None:
        watches = [watch for watches in self.session.watches().values() for watch in watches]
        used = {storage for watch in watches for storage in watch.used}
        self.state = ModelState(self.runner, used)
        self._derived_from = self.session.compiler.derived.weights()
        self.buffers = Buffers(self.runner, used) if self.has_managers else None

    def follow_weights(self, has_new_requests: bool) -> None:
        """Runs between steps, which is the one time when capturing again is safe.

        Other code runs in a worker only by a remote call or, with an engine in the caller's own process,
        between generations. So a plain decode step can skip this look at every weight.
        """
        if not (has_new_requests or self.was_called or self.weights_may_have_changed):
            return
        announced = self.weights_may_have_changed
        derived, stamps = self.session.compiler.derived, self.session.integration.device.stamps
        if announced or self.state is None or not stamps.untouched(self._derived_from):
            derived.refresh(everything=announced and not stamps.sees_every_write)
        changes = "; ".join(self.state.changes(thorough=announced)[:4]) or None if self.state else None
        self.weights_may_have_changed = False
        self.was_called = bool(changes)  # so an error below is raised at every step
        if announced and self.state:
            changes = first_of_any_rank(changes)
        if not changes:
            return
        if not self.has_managers:
            raise StaleGraphError(
                f"The graphs cannot replay, and this model runner captures only once: {changes}"
            )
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
        for manager in self.session.managers:
            manager.release_graphs()
            manager.pool = current_platform.get_global_graph_pool()
        runner.capture_model()
        self.session.write_report()


def plan_sizes(guarded: GuardedRunner, original: Method) -> Method:
    def initialize_kv_cache(*args: Any, **kwargs: Any) -> Any:
        session, runner = guarded.session, guarded.runner
        if not guarded.sizes_are_planned:
            integration, variants = session.integration, compat.graphs_per_size_for_lora(runner)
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
        session.managers.clear()
        return original(*args, **kwargs)

    return initialize_kv_cache


def capture_model(guarded: GuardedRunner, original: Method) -> Method:
    def capture(*args: Any, **kwargs: Any) -> Any:
        guarded.state = None
        with (
            guarded.session.report.timed("capture"),
            patches.applied(patches.DURING_CAPTURE * guarded.has_managers, guarded),
            guarded.checker.capturing() if guarded.checker else contextlib.nullcontext(),
        ):
            result = original(*args, **kwargs)
        if not kwargs.get("profile_only"):
            guarded.note_graph_inputs()
        return result

    return capture


def watch_manager(guarded: GuardedRunner, original: Method) -> Method:
    def capture(manager: Any, *args: Any, **kwargs: Any) -> Any:
        session = guarded.session
        is_target = isinstance(manager, ModelCudaGraphManager)
        session.capturing_for = "target" if is_target else "drafter"
        if manager not in session.managers:
            session.managers[manager] = session.capturing_for
            if is_target and guarded.checker:
                patches.apply(patches.WITH_CHECK, guarded.checker, to=manager)
            patches.apply(patches.GRAPH_MANAGER, guarded, is_target, to=manager)
            if manager.breakable_cg_runner:
                manager.breakable_cg_runner = BreakableGraphs(manager.breakable_cg_runner)
        with patches.applied(patches.DURING_FULL_CAPTURE, session):
            return original(manager, *args, **kwargs)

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
    def execute_model(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        guarded.follow_weights(bool(scheduler_output.scheduled_new_reqs))
        return original(scheduler_output, *args, **kwargs)

    return execute_model


def note_remote_calls(guarded: GuardedRunner, original: Method) -> Method:
    """Each call, by name or as a function, has to get something from the worker through its wrapper."""
    alive = weakref.ref(guarded)

    def __getattr__(wrapper: Any, name: str) -> Any:
        if name not in _OF_EVERY_STEP and (runner := alive()):
            runner.was_called = True
        return original(wrapper, name)

    return __getattr__


def keep_step_statistics(guarded: GuardedRunner, original: Method) -> Method:
    def pool() -> Any:
        step, output = guarded.runner.execute_model_state, original()
        if hasattr(output, "model_runner_output"):
            output.model_runner_output.cudagraph_stats = step.cudagraph_stats
        return output

    return pool


def note_new_weights(guarded: GuardedRunner, original: Method) -> Method:
    @functools.wraps(original)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        guarded.weights_may_have_changed = True
        return original(*args, **kwargs)

    return load_weights


def remember_batch(guarded: GuardedRunner, original: Method) -> Method:
    @functools.wraps(original)
    def prepare_attn(batch: Any, *args: Any, **kwargs: Any) -> Any:
        guarded.batch, guarded.metadata = batch, original(batch, *args, **kwargs)
        return guarded.metadata

    return prepare_attn


def checked_full_replay(guarded: GuardedRunner, is_target: bool, original: Method) -> Method:
    def run_fullgraph(batch: Any, *args: Any, **kwargs: Any) -> Any:
        # This step's values are already in the new buffer, and we cannot tell who else holds the old one.
        if guarded.buffers and guarded.state and (changes := guarded.buffers.changes()):
            raise StaleGraphError(
                f"The FULL graph for {batch.num_tokens} tokens cannot replay: {'; '.join(changes)}"
            )
        with layer_hooks(guarded.session.vllm_config, guarded.metadata if is_target else None):
            return original(batch, *args, **kwargs)

    return run_fullgraph
