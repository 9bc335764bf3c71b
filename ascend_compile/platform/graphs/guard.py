"""Keeps a model runner's graphs true to its weights and buffers, by capturing again when one moves."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, Protocol

from vllm.platforms import current_platform

from ascend_compile.devices.packing import is_marked
from ascend_compile.graph_capture.errors import StaleGraphError
from ascend_compile.graph_capture.observer import storage_id
from ascend_compile.platform import compat
from ascend_compile.platform.config.capture_sizes import fit_capture_sizes
from ascend_compile.platform.graphs import full
from ascend_compile.platform.graphs.inputs import GraphInputs, runner_slots
from ascend_compile.platform.graphs.piecewise import PiecewiseGraphs
from ascend_compile.platform.graphs.step_check import StepChecker
from ascend_compile.platform.graphs.visitors import Visitors
from ascend_compile.platform.patching import applied, patch
from ascend_compile.platform.session import Session, first_of_any_replica, first_of_the_replica
from ascend_compile.platform.vllm_types import Method, ModelRunner
from ascend_compile.report import Refusal

logger = logging.getLogger(__name__)


class RunnerGraphs(Protocol):
    """What differs between vLLM's two model runners, when their graphs go stale."""

    def why_only_once(self) -> str | None:
        """Why they cannot be captured again."""

    def stop_using(self) -> None: ...

    def capturing_again(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a second capture, once our own graphs are released."""


class ManagedGraphs:
    """The second runner's, which its graph managers keep."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def why_only_once(self) -> None:
        return None

    def stop_using(self) -> None:
        """A manager with no graphs chooses none."""

    @contextlib.contextmanager
    def capturing_again(self) -> Iterator[None]:
        # A pool whose graphs have all gone may not be used again.
        current_platform.reset_global_graph_pool()
        for manager in self._session.managers:
            manager.pool = current_platform.get_global_graph_pool()
        yield


class GraphGuard:
    """Checks before each step that the memory which the graphs read is still the engine's."""

    def __init__(self, session: Session, runner: ModelRunner, graphs: RunnerGraphs) -> None:
        self.session, self.runner, self._graphs = session, runner, graphs
        self.has_managers = compat.has_graph_managers(runner)
        self.visitors, self._must_look = Visitors(), False
        self._packed, self._hoisted = session.integration.device.packed, session.compiler.hoisted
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
        sources = [weight for kept in (self._packed, self._hoisted) if kept for weight in kept.weights()]
        self.inputs = (
            GraphInputs(before, runner_slots(self.runner, ours), read, sources) if observers else None
        )

    def with_current_values(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a step or a capture, and starts it by computing the hoisted values."""
        return self._hoisted.current() if self._hoisted else contextlib.nullcontext()

    @contextlib.contextmanager
    def confirming_hoists(self) -> Iterator[None]:
        """Wraps a capture. If a forward writes to a weight, no arithmetic on it may run ahead of that."""
        if not self._hoisted:
            yield
            return
        with self._hoisted.watching() as changed:
            yield
        seen = (observer for observers in self.session.observers().values() for observer in observers)
        written = {storage for observer in seen for storage in observer.written}
        is_written = not written.isdisjoint(map(storage_id, self._hoisted.weights()))
        why = "the forward writes to a weight" if is_written or changed else None
        if why := first_of_any_replica(why):
            self.session.compiler.go_without(
                "fold_weights", Refusal(why, "Nothing: that arithmetic must run after the write.")
            )
            self._capture_again_or_give_up(why, all_replicas_know=True)

    def before_step(self, has_new_requests: bool) -> None:
        """Brings the graphs up to date. Between steps is the one time when capturing again is safe.

        A write to a weight needs no look, since no value of one outlasts a step. A look at where each one
        lies would cost a small model 3% of its step, so it waits for a sign that one may have moved.
        """
        inputs, (was_called, came_back) = self.inputs, self.visitors.since_last_step()
        looks = was_called or came_back or has_new_requests or self._must_look
        if self._packed and (looks or not inputs or not all(map(is_marked, inputs.sources))):
            self._packed.refresh()
        if not inputs:
            if self._hoisted and (was_called or came_back):
                self._hoisted.clear()  # or it would keep each weight that has been replaced
            return
        changes = inputs.buffers.changes()
        if looks or inputs.has_lost_memory:
            changes += inputs.changed_weights(thorough=was_called or (came_back and has_new_requests))
        cause = "; ".join(changes[:4]) or None
        all_ranks_look = was_called if self.visitors.has_own_process else came_back
        if cause := first_of_the_replica(cause) if all_ranks_look else cause:
            self._replace_stale_graphs(cause, all_ranks_look)

    def _replace_stale_graphs(self, cause: str, all_ranks_know: bool) -> None:
        """Captures again, or else gives up graphs. Ranks that share collectives can capture only together."""
        parallel = self.session.vllm_config.parallel_config
        self._must_look = (
            not all_ranks_know and parallel.tensor_parallel_size * parallel.prefill_context_parallel_size > 1
        )
        if self._must_look:  # so that every later step fails too
            raise StaleGraphError(
                f"The graphs cannot replay, and this rank cannot tell the others: {cause}. Write to such a "
                "tensor in place, or replace it inside collective_rpc"
            )
        self._capture_again_or_give_up(cause, all_replicas_know=parallel.data_parallel_size == 1)

    def _capture_again_or_give_up(self, cause: str, all_replicas_know: bool) -> None:
        # vLLM has data-parallel ranks agree on each step's mode, so the others follow this one.
        why = (
            self._graphs.why_only_once()
            if all_replicas_know
            else "other data-parallel ranks would not join in"
        )
        if not why:
            logger.warning("Capturing the graphs again, because %s", cause)
            self.session.recaptures += 1
            self.recapture()
            return
        logger.warning("Serving without graphs until a restart, because %s, and %s", cause, why)
        self._release_graphs()
        self._graphs.stop_using()
        self.session.write_report()

    def recapture(self) -> None:
        self._release_graphs()
        with self._graphs.capturing_again():
            self.runner.capture_model()
        self.session.write_report()

    def _release_graphs(self) -> None:
        self.session.integration.device.synchronize()  # with async scheduling, a replay may still be running
        self.inputs, self.session.has_skipped_a_graph = None, False
        self.session.wrapped.clear()
        if self._hoisted:
            self._hoisted.clear()
        for wrapper in self.session.wrappers:
            wrapper.clear_graphs()
        for manager in self.session.managers:
            manager.release_graphs()


@patch(
    ":initialize_kv_cache",
    "This method builds the graph manager and fixes the sizes, and vLLM's memory profiler calls it too.",
)
def plan_sizes(guard: GraphGuard, original: Method) -> Method:
    def initialize_kv_cache(*args: object, **kwargs: object) -> object:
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
    def capture(*args: object, **kwargs: object) -> Any:
        guard.inputs = None
        with (
            contextlib.nullcontext() if kwargs.get("profile_only") else guard.confirming_hoists(),
            guard.session.timing_capture(),
            guard.with_current_values(),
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
