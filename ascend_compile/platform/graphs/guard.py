"""Keeps a model runner's graphs true to its weights and buffers, by capturing again when one moves."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from vllm.platforms import current_platform

from ascend_compile.graph_capture.errors import StaleGraphError
from ascend_compile.platform import compat
from ascend_compile.platform.config.capture_sizes import fit_capture_sizes
from ascend_compile.platform.graphs import full
from ascend_compile.platform.graphs.inputs import GraphInputs, runner_slots
from ascend_compile.platform.graphs.piecewise import PiecewiseGraphs
from ascend_compile.platform.graphs.step_check import StepChecker
from ascend_compile.platform.patching import applied, patch
from ascend_compile.platform.session import Session, first_of_any_rank
from ascend_compile.platform.vllm_types import ModelRunner

logger = logging.getLogger(__name__)

Method = Callable[..., Any]
_OF_EVERY_STEP = ("execute_model", "execute_dummy_batch", "sample_tokens", "take_draft_token_ids")


class GraphGuard:
    """Checks before each step that the memory which the graphs read is still the engine's."""

    def __init__(self, session: Session, runner: ModelRunner) -> None:
        self.session, self.runner = session, runner
        self.has_managers = compat.has_graph_managers(runner)
        self.weights_may_have_changed = self.was_called = False
        self.checker: StepChecker | None = None
        self.inputs: GraphInputs | None = None
        """None while there are no graphs to guard."""
        session.target = lambda: runner.model
        self.sizes_are_planned = False

    def moved_buffers(self) -> list[str]:
        return self.inputs.buffers.changes() if self.inputs else []

    @contextlib.contextmanager
    def noting_graph_inputs(self) -> Iterator[None]:
        """Wraps a capture, to guard what its graphs read from then on."""
        ours = GraphGuard, Session, StepChecker, PiecewiseGraphs
        before = runner_slots(self.runner, ours)
        yield
        observers = [observer for observers in self.session.observers().values() for observer in observers]
        read = {storage for observer in observers for storage in observer.used}
        sources = self.session.compiler.derived.weights()
        self.inputs = (
            GraphInputs(before, runner_slots(self.runner, ours), read, sources) if observers else None
        )

    def before_step(self, has_new_requests: bool) -> None:
        """Brings the graphs up to date. Between steps is the one time when capturing again is safe.

        Other code runs in a worker only by a remote call or, with an engine in the caller's own process,
        between generations. So a plain decode step can skip the look at every weight.
        """
        announced, inputs = self.weights_may_have_changed, self.inputs
        changes = self.moved_buffers()
        if has_new_requests or self.was_called or announced:
            derived, weight_versions = (
                self.session.compiler.derived,
                self.session.integration.device.weight_versions,
            )
            if announced or not inputs or not weight_versions.untouched(inputs.sources):
                derived.refresh(everything=announced and not weight_versions.sees_every_write)
            changes += inputs.changed_weights(thorough=announced) if inputs else []
        self.weights_may_have_changed = self.was_called = False
        cause = "; ".join(changes[:4]) or None
        if announced and inputs:
            cause = first_of_any_rank(cause)
        if cause:
            self._replace_stale_graphs(cause, announced)

    def _replace_stale_graphs(self, cause: str, all_ranks_know: bool) -> None:
        """Captures again, or else gives up graphs. Ranks that share collectives can capture only together."""
        parallel = self.session.vllm_config.parallel_config
        replica = parallel.world_size // parallel.pipeline_parallel_size
        if replica > (parallel.tensor_parallel_size if all_ranks_know else 1):
            self.was_called = True  # so that every later step fails too
            raise StaleGraphError(
                f"The graphs cannot replay, and this rank cannot tell the others: {cause}. Write to such a "
                "tensor "
                "in place, or replace it inside apply_model, reload_weights or update_weights"
            )
        if self.has_managers and parallel.data_parallel_size == 1:
            logger.warning("Capturing the graphs again, because %s", cause)
            self.recapture()
            return
        # vLLM has data-parallel ranks agree on each step's mode, so the others follow this one.
        why = (
            "other data-parallel ranks would not join in"
            if self.has_managers
            else "this vLLM captures only once"
        )
        logger.warning("Serving without graphs until a restart, because %s, and %s", cause, why)
        self._release_graphs()
        if not self.has_managers:
            self.runner.cudagraph_dispatcher.keys_initialized = False
        self.session.write_report()

    def recapture(self) -> None:
        self._release_graphs()
        # A pool whose graphs have all gone may not be used again.
        current_platform.reset_global_graph_pool()
        for manager in self.session.managers:
            manager.pool = current_platform.get_global_graph_pool()
        self.runner.capture_model()
        self.session.write_report()

    def _release_graphs(self) -> None:
        self.inputs, self.session.has_skipped_a_graph = None, False
        self.session.wrapped.clear()
        for wrapper in self.session.wrappers:
            wrapper.clear_graphs()
        for manager in self.session.managers:
            manager.release_graphs()


@patch(
    ":initialize_kv_cache",
    "This method builds the graph manager and fixes the sizes, and vLLM's memory profiler calls it too.",
)
def plan_sizes(guard: GraphGuard, original: Method) -> Method:
    def initialize_kv_cache(*args: Any, **kwargs: Any) -> Any:
        session, runner = guard.session, guard.runner
        if not guard.sizes_are_planned:
            integration, variants = session.integration, compat.graphs_per_size_for_lora(runner)
            pieces = len(session.wrappers)
            fit_capture_sizes(
                session.vllm_config,
                pieces,
                integration.token_multiple,
                integration.device.graph_limit,
                variants,
            )
            guard.sizes_are_planned = True
        guard.inputs = None
        session.managers.clear()
        return original(*args, **kwargs)

    return initialize_kv_cache


@patch(":capture_model", "Workers also call this method on their own, after sleep and faults.")
def capture_model(guard: GraphGuard, original: Method) -> Method:
    def capture(*args: Any, **kwargs: Any) -> Any:
        guard.inputs = None
        with (
            guard.session.timing_capture(),
            applied(
                [full.adopt_manager] if guard.has_managers else [],
                guard.session,
                guard.checker,
                guard.moved_buffers,
                None if kwargs.get("profile_only") else guard.runner,
            ),
            guard.checker.capturing() if guard.checker else contextlib.nullcontext(),
            contextlib.nullcontext() if kwargs.get("profile_only") else guard.noting_graph_inputs(),
        ):
            return original(*args, **kwargs)

    return capture


@patch(
    "vllm.v1.worker.worker_base:WorkerWrapperBase.__getattr__",
    "Any remote call may change weights, and nothing announces one.",
)
def note_remote_calls(original: Method) -> Method:
    """Notes each remote call. By name or as a function, it must get something through the wrapper."""

    def __getattr__(wrapper: Any, name: str) -> Any:
        guard = getattr(vars(wrapper).get("worker"), "ascend_compile", None)
        if guard and name not in _OF_EVERY_STEP:
            guard.was_called = True
        return original(wrapper, name)

    return __getattr__


@patch(":load_weights", "Training frameworks call this method without telling the worker.")
def note_new_weights(guard: GraphGuard, original: Method) -> Method:
    @functools.wraps(original)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        guard.weights_may_have_changed = True
        return original(*args, **kwargs)

    return load_weights
