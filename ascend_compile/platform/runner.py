"""Keeps a model runner's graphs true to its weights and buffers. `patches.py` places each function."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

from ascend_compile.graph_capture.graph import StaleGraphError
from ascend_compile.platform import compat, patches
from ascend_compile.platform.breakable import BreakableGraphs
from ascend_compile.platform.capture_sizes import fit_capture_sizes
from ascend_compile.platform.connectors import layer_hooks
from ascend_compile.platform.graph_inputs import GraphInputs, runner_slots
from ascend_compile.platform.piecewise import PiecewiseGraphs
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
        self.inputs: GraphInputs | None = None
        """None while there are no graphs to guard."""
        session.target = lambda: runner.model
        self.sizes_are_planned = False
        self.batch: Any = None
        self.metadata: Any = None
        """This step's, which a replay is not told of."""

    @contextlib.contextmanager
    def noting_graph_inputs(self) -> Iterator[None]:
        """Wraps a capture, to guard what its graphs read from then on."""
        ours = GuardedRunner, Session, StepChecker, PiecewiseGraphs
        before = runner_slots(self.runner, ours)
        yield
        watches = [watch for watches in self.session.watches().values() for watch in watches]
        read = {storage for watch in watches for storage in watch.used}
        sources = self.session.compiler.derived.weights()
        self.inputs = GraphInputs(before, runner_slots(self.runner, ours), read, sources) if watches else None

    def before_step(self, has_new_requests: bool) -> None:
        """Brings the graphs up to date. Between steps is the one time when capturing again is safe.

        Other code runs in a worker only by a remote call or, with an engine in the caller's own process,
        between generations. So a plain decode step can skip the look at every weight.
        """
        announced, inputs = self.weights_may_have_changed, self.inputs
        changes = inputs.buffers.changes() if inputs else []
        if has_new_requests or self.was_called or announced:
            derived, stamps = self.session.compiler.derived, self.session.integration.device.stamps
            if announced or not inputs or not stamps.untouched(inputs.sources):
                derived.refresh(everything=announced and not stamps.sees_every_write)
            changes += inputs.changed_weights(thorough=announced) if inputs else []
        self.weights_may_have_changed = self.was_called = False
        cause = "; ".join(changes[:4]) or None
        if announced and inputs:
            cause = first_of_any_rank(cause)
        if cause:
            self._replace_stale_graphs(cause, announced)

    def _replace_stale_graphs(self, cause: str, all_ranks_know: bool) -> None:
        """Capture runs collectives, so ranks may start it only together. Pipeline stages share none."""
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


def moved_in_mid_step(batch: Any, changes: list[str]) -> StaleGraphError:
    """The step's values are already in the new tensor, and vLLM has chosen the graph."""
    return StaleGraphError(
        f"The FULL graph for {batch.num_tokens} tokens cannot replay, because in this very step "
        f"{'; '.join(changes)}. Write to such a tensor in place, or start with -cc.cudagraph_mode=PIECEWISE"
    )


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
        guarded.inputs = None
        session.managers.clear()
        return original(*args, **kwargs)

    return initialize_kv_cache


def capture_model(guarded: GuardedRunner, original: Method) -> Method:
    def capture(*args: Any, **kwargs: Any) -> Any:
        guarded.inputs = None
        with (
            guarded.session.report.timed("capture"),
            patches.applied(patches.DURING_CAPTURE * guarded.has_managers, guarded),
            guarded.checker.capturing() if guarded.checker else contextlib.nullcontext(),
            contextlib.nullcontext() if kwargs.get("profile_only") else guarded.noting_graph_inputs(),
        ):
            return original(*args, **kwargs)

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
        guarded.before_step(bool(scheduler_output.scheduled_new_reqs))
        return original(scheduler_output, *args, **kwargs)

    return execute_model


def note_remote_calls(original: Method) -> Method:
    """Each call, by name or as a function, has to get something from the worker through its wrapper."""

    def __getattr__(wrapper: Any, name: str) -> Any:
        guarded = getattr(vars(wrapper).get("worker"), "ascend_compile", None)
        if guarded and name not in _OF_EVERY_STEP:
            guarded.was_called = True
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
        if guarded.inputs and (changes := guarded.inputs.buffers.changes()):
            raise moved_in_mid_step(batch, changes)
        with layer_hooks(guarded.session.vllm_config, guarded.metadata if is_target else None):
            return original(batch, *args, **kwargs)

    return run_fullgraph
