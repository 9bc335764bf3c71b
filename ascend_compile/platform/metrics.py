"""Our counters on vLLM's `/metrics`."""

import functools
import time
from collections.abc import Callable
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from ascend_compile.graph_capture.size_planner import BUCKETS, HISTOGRAM
from ascend_compile.platform.patching import patch
from ascend_compile.platform.status import EngineStatus
from ascend_compile.platform.vllm_types import ModelRunner, StatLogger

_SECONDS_BETWEEN_READINGS = 1


class _Metrics:
    """Our counters and our histogram."""

    def __init__(self) -> None:
        steps = Counter("ascend_compile_steps", "Engine steps, by the kind of graph that ran them.", ["mode"])
        self.steps = {mode: steps.labels(mode) for mode in ("FULL", "PIECEWISE", "NONE")}
        self.padded = Counter(
            "ascend_compile_padded_tokens", "Tokens added to batches to fill a capture size."
        )
        self.sizes = Histogram(HISTOGRAM, "Tokens in each step before padding.", buckets=BUCKETS)

        def gauge(name: str, meaning: str, *more: str) -> Gauge:
            labels = "model_name", "engine", *more
            return Gauge(f"ascend_compile_{name}", meaning, labels, multiprocess_mode="mostrecent")

        self.info = gauge("info", "Is 1 for each engine that we run in.", "version", "device", "level")
        self.rules_off = gauge("rules_off", "Rules that a crash or a wrong result has turned off.")
        # Each API server reads the same count, which a counter would add up.
        self.recaptures = gauge("recaptures_total", "Times that the graphs were captured again.")
        self._next_reading = 0.0

    def read_the_engines(self, logger: StatLogger) -> None:
        if time.monotonic() < self._next_reading:
            return
        self._next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
        for engine, labels in logger.per_engine_labelvalues.items():
            if status := EngineStatus.read(logger.vllm_config, engine):
                self.info.labels(*labels, status.version, status.device, status.level).set(1)
                self.rules_off.labels(*labels).set(status.rules_off)
                self.recaptures.labels(*labels).set(status.recaptures)


@functools.cache
def _metrics() -> _Metrics:
    """The process's one set of metrics. Prometheus's registry takes each name only once."""
    return _Metrics()


@patch(
    "vllm.v1.metrics.loggers:PrometheusStatLogger.record",
    "A stat-logger entry point turns statistics on for everyone, even with ASCEND_COMPILE=off.",
)
def count_steps(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def record(logger: StatLogger, scheduler_stats: Any, *args: object, **kwargs: object) -> None:
        original(logger, scheduler_stats, *args, **kwargs)
        metrics = _metrics()
        metrics.read_the_engines(logger)
        if scheduler_stats is not None and (step := scheduler_stats.cudagraph_stats):
            metrics.steps[step.runtime_mode].inc()
            metrics.padded.inc(step.num_paddings)
            metrics.sizes.observe(step.num_unpadded_tokens)

    return record


@patch(
    "vllm.v1.metrics.loggers:PrometheusStatLogger.log_engine_initialized",
    "An idle server records nothing, and is scraped all the same.",
)
def describe_the_engines(original: Callable[..., None]) -> Callable[..., None]:
    def log_engine_initialized(logger: StatLogger) -> None:
        original(logger)
        _metrics().read_the_engines(logger)

    return log_engine_initialized


@patch(":pool", "vLLM drops a pooling step's graph mode and padding.")
def keep_step_statistics(runner: ModelRunner, original: Callable[[], object]) -> Callable[[], object]:
    def pool() -> object:
        step, output = runner.execute_model_state, original()
        if hasattr(output, "model_runner_output"):
            output.model_runner_output.cudagraph_stats = step.cudagraph_stats
        return output

    return pool
