"""Our counters on vLLM's `/metrics`."""

import functools
from collections.abc import Callable
from typing import Any

from prometheus_client import Counter, Histogram

from ascend_compile.graph_capture.size_planner import BUCKETS, HISTOGRAM
from ascend_compile.platform.patching import patch
from ascend_compile.platform.vllm_types import ModelRunner


class _Metrics:
    """Our counters and our histogram."""

    def __init__(self) -> None:
        steps = Counter("ascend_compile_steps", "Engine steps, by the kind of graph that ran them.", ["mode"])
        self.steps = {mode: steps.labels(mode) for mode in ("FULL", "PIECEWISE", "NONE")}
        self.padded = Counter(
            "ascend_compile_padded_tokens", "Tokens added to batches to fill a capture size."
        )
        self.sizes = Histogram(HISTOGRAM, "Tokens in each step before padding.", buckets=BUCKETS)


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
    def record(logger: object, scheduler_stats: Any, *args: object, **kwargs: object) -> None:
        original(logger, scheduler_stats, *args, **kwargs)
        metrics = _metrics()
        if scheduler_stats is not None and (step := scheduler_stats.cudagraph_stats):
            metrics.steps[step.runtime_mode].inc()
            metrics.padded.inc(step.num_paddings)
            metrics.sizes.observe(step.num_unpadded_tokens)

    return record


@patch(":pool", "vLLM drops a pooling step's graph mode and padding.")
def keep_step_statistics(runner: ModelRunner, original: Callable[[], object]) -> Callable[[], object]:
    def pool() -> object:
        step, output = runner.execute_model_state, original()
        if hasattr(output, "model_runner_output"):
            output.model_runner_output.cudagraph_stats = step.cudagraph_stats
        return output

    return pool
