"""Starts a model as a server would, and runs overlapping requests, for `ascend-compile doctor MODEL`."""

import dataclasses
from collections.abc import Sequence

from ascend_compile.checks.cases import KernelCheck
from ascend_compile.files import Json
from ascend_compile.ops import Layout
from ascend_compile.platform.commands.engine import OfflineEngine
from ascend_compile.platform.commands.flags import our_options, parse_engine_flags, without_caches
from ascend_compile.platform.commands.traffic import SCHEDULE
from ascend_compile.platform.commands.verify import switch
from ascend_compile.platform.commands.vllm_types import Worker
from ascend_compile.platform.selection import active_platform


class ExaminedModel:
    """Checks the flags at once, and touches the device only when it is started."""

    def __init__(self, model: str, flags: Sequence[str]) -> None:
        without_caches()  # a stored verdict would shorten the self-check
        self._args = parse_engine_flags(model, flags)
        self._engine: OfflineEngine | None = None

    def start(self, device_computes: bool) -> Json:
        """Gives the model's description, and what the start found."""
        if active_platform() and not device_computes:
            our_options(self._args)["self_check"] = False  # no kernel may then be shown as passed
        self._engine = engine = OfflineEngine(self._args)
        model, parallel = engine.config.model_config, engine.config.parallel_config
        return {
            "architecture": model.architecture,
            "dtype": str(model.dtype).removeprefix("torch."),
            "quantization": model.quantization,
            "tensor_parallel_size": parallel.tensor_parallel_size,
            "data_parallel_size": parallel.data_parallel_size,
            "hidden_size": model.get_hidden_size(),
            "level": int(engine.config.optimization_level),
            "start_seconds": round(engine.start_seconds, 1),
            **engine.in_workers(_findings),
        }

    def serve(self, device_computes: bool) -> Json:
        """Gives what ran."""
        engine = self._engine
        assert engine
        engine.in_workers(_graphs_run)
        steps = engine.serve_overlapping_requests(logprobs=device_computes)
        return {"requests": len(SCHEDULE), "steps": steps, "graphs_run": engine.in_workers(_graphs_run)}

    def close(self) -> None:
        if self._engine:
            self._engine.close()


def _findings(worker: Worker) -> Json:
    if not hasattr(worker, "ascend_compile"):
        return {"summary": None, "settings": [], "kernels": [], "timings": []}
    session = worker.ascend_compile.session
    report, kernels = session.report, {}
    for check, failure in session.compiler.verdicts():
        kernels[check.kernel, str(_shapes(check))] = {
            "rule": check.rule,
            "kernel": check.kernel,
            "shapes": _shapes(check),
            "tokens": check.batches(session.compiler.captured_sizes()),
            "status": "passed" if not failure else "slower" if failure.kind == "slower" else "failed",
            "reason": failure and failure.reason,
        }
    return {
        "summary": report.summary(),
        "settings": [dataclasses.asdict(each) for each in report.settings if each.reason],
        "kernels": list(kernels.values()),
        "timings": [dataclasses.asdict(each) for each in report.timings],
    }


def _shapes(check: KernelCheck) -> dict[str, list[int]]:
    """At the first of the check's batch sizes."""
    layouts = check.layouts(check.batches()[0])
    return {name: list(value.shape) for name, value in layouts.items() if isinstance(value, Layout)}


def _graphs_run(worker: Worker) -> list[Json] | None:
    """Since the first call. None where we are off."""
    if not hasattr(worker, "ascend_compile"):
        return None
    return [{"mode": mode, "tokens": tokens} for mode, tokens, *_ in sorted(switch(worker, "take_used"))]
