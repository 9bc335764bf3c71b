"""Adds our session to whichever worker class vLLM was going to use.

`ascend_compile.platform.worker.pkg:module:Worker` names a subclass of `pkg.module.Worker`.
"""

import gc
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname

from ascend_compile.platform import compat, metrics
from ascend_compile.platform.ascend.integration import AscendIntegration
from ascend_compile.platform.config.user_settings import user_settings
from ascend_compile.platform.first_runner import fusion, wrapper
from ascend_compile.platform.first_runner.recapture import WrappedGraphs
from ascend_compile.platform.graphs import full, guard, visitors
from ascend_compile.platform.graphs.step_check import StepChecker
from ascend_compile.platform.patching import apply
from ascend_compile.platform.selection import active_platform
from ascend_compile.platform.session import Integration, Session
from ascend_compile.platform.vllm_types import Feature, SchedulerOutput


def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(name)
    base: Any = resolve_obj_by_qualname(name.replace(":", "."))

    class Worker(base):
        """The platform's worker, with a session and a guard on its graphs."""

        def init_device(self) -> None:
            # What is alive now is mostly modules, which the collector would walk again and again.
            gc.freeze()
            super().init_device()
            session, runner = Session(self.vllm_config, _integration(self)), self.model_runner
            graphs = (
                guard.ManagedGraphs(session) if compat.has_graph_managers(runner) else WrappedGraphs(runner)
            )
            self.ascend_compile = guard.GraphGuard(session, runner, graphs)
            # Each step's mode and padding then reach the front end, for our metrics.
            self.model_runner.observability_config.cudagraph_metrics = True
            apply([visitors.note_direct_calls, visitors.note_queued_calls])
            apply([guard.plan_sizes, guard.capture_model], self.ascend_compile, to=self.model_runner)

        def load_model(self, *args: object, **kwargs: object) -> None:
            super().load_model(*args, **kwargs)
            _attach_to_the_model(self.ascend_compile)

        def compile_or_warm_up_model(self) -> object:
            times = super().compile_or_warm_up_model()
            self.ascend_compile.session.announce()
            return times

        def execute_model(self, scheduler_output: SchedulerOutput, *args: object, **kwargs: object) -> object:
            self.ascend_compile.before_step(bool(scheduler_output.scheduled_new_reqs))
            with self.ascend_compile.with_current_values():
                return super().execute_model(scheduler_output, *args, **kwargs)

        def execute_dummy_batch(self) -> object:
            self.ascend_compile.before_step(has_new_requests=False)
            with self.ascend_compile.with_current_values():
                return super().execute_dummy_batch()

    return type(base.__name__, (Worker,), {})


def _attach_to_the_model(graphs: guard.GraphGuard) -> None:
    session, runner = graphs.session, graphs.runner
    config = session.vllm_config
    session.integration.observe_kernel_libraries()
    if not graphs.has_managers:
        apply([wrapper.checked_call])
        apply([fusion.fused_captures], session, runner, to=runner)
        user_settings(config).reasons["check"] = "this model runner allows it only for PIECEWISE pieces"
        return
    if config.model_config.pooler_config:
        apply([metrics.keep_step_statistics], runner, to=runner)
    if config.kv_transfer_config or session.options.check:
        apply([full.remember_step], session, to=runner.model_state)
    if session.options.check and (lacking := compat.why_without(Feature.CHECK, active_platform())):
        user_settings(config).reasons["check"] = f"{lacking}, so only PIECEWISE pieces are checked"
    elif session.options.check:
        graphs.checker = StepChecker(session, runner)


def _integration(worker: Any) -> Integration:
    if active_platform() == "ascend":
        return AscendIntegration(worker.vllm_config, worker.device, lambda: worker.get_model().parameters())
    from ascend_compile.platform.host.integration import HostIntegration

    return HostIntegration()
