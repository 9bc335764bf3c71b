"""Adds our session to whichever worker class vLLM was going to use.

`ascend_compile.platform.workers.pkg:module:Worker` names a subclass of `pkg.module.Worker`.
"""

import gc
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname

from ascend_compile.platform import ascend, patches
from ascend_compile.platform.plugin import active_platform
from ascend_compile.platform.request import request_of
from ascend_compile.platform.runner import GuardedRunner
from ascend_compile.platform.session import Integration, Session
from ascend_compile.platform.step_check import StepChecker


def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(name)
    base: Any = resolve_obj_by_qualname(name.replace(":", "."))

    class Worker(base):
        def init_device(self) -> None:
            # What is alive now is mostly modules, which the collector would walk again and again.
            gc.freeze()
            super().init_device()
            self.ascend_compile = GuardedRunner(
                Session(self.vllm_config, _integration(self)), self.model_runner
            )
            # Each step's mode and padding then reach the front end, for our metrics.
            self.model_runner.observability_config.cudagraph_metrics = True
            patches.apply(patches.WORKER)
            patches.apply(patches.RUNNER, self.ascend_compile, to=self.model_runner)

        def load_model(self, *args: Any, **kwargs: Any) -> None:
            super().load_model(*args, **kwargs)
            guarded = self.ascend_compile
            patches.apply(patches.MODEL, guarded, to=self.model_runner.get_model())
            guarded.session.integration.watch_kernel_libraries()
            if not guarded.has_managers:
                patches.apply(patches.FIRST_RUNNER)
                request_of(self.vllm_config).reasons["check"] = (
                    "this model runner allows it only for PIECEWISE pieces"
                )
                return
            patches.apply(patches.POOLING, guarded, to=self.model_runner)
            patches.apply(patches.MODEL_STATE, guarded, to=self.model_runner.model_state)
            if guarded.session.options.check:
                guarded.checker = StepChecker(guarded)

        def compile_or_warm_up_model(self) -> Any:
            times = super().compile_or_warm_up_model()
            self.ascend_compile.session.announce()
            return times

    def changes_weights(method: str) -> None:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            self.ascend_compile.weights_may_have_changed = True
            return getattr(base, method)(self, *args, **kwargs)

        setattr(Worker, method, call)

    for method in (
        "reload_weights",
        "reset_weights",
        "update_weights",
        "finish_weight_update",
        "wake_up",
        "apply_model",
    ):
        if hasattr(base, method):
            changes_weights(method)
    Worker.__name__ = Worker.__qualname__ = base.__name__
    return Worker


def _integration(worker: Any) -> Integration:
    if active_platform() == "ascend":
        return ascend.AscendIntegration(
            worker.vllm_config, worker.device, lambda: worker.get_model().parameters()
        )
    from ascend_compile.platform.host.graphs import HostIntegration

    return HostIntegration()
