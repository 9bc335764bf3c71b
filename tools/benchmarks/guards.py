"""The share of a batch-1 decode step that goes to replay safety.

tools/run host python -m tools.benchmarks.guards
"""

import statistics
import tempfile
from pathlib import Path

from ascend_compile.platform.commands.bench_worker import Stopwatch, timed
from tools.host import REAL_MODEL, generate, start

STEPS = 200


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"cudagraph_capture_sizes": [1]}
        llm = start(
            Path(folder),
            REAL_MODEL,
            dtype="bfloat16",
            max_model_len=256,
            kv_cache_memory_bytes=64 << 20,
            compilation_config=sizes,
        )
        guarded = llm.llm_engine.model_executor.driver_worker.worker.ascend_compile
        steps, weights, buffers = Stopwatch(), Stopwatch(), Stopwatch()
        llm.llm_engine.step = timed(steps, llm.llm_engine.step)
        guarded.before_step = timed(weights, guarded.before_step)
        guarded.inputs.buffers.changes = timed(buffers, guarded.inputs.buffers.changes)
        generate(llm, [[1, 2, 3]], STEPS)
    step, *checks = (statistics.median(watch.laps) * 1e3 for watch in (steps, weights, buffers))
    print(
        f"{sum(checks) / step:.2%} of {step:.1f} ms: before the step {checks[0]:.3f} ms, before the replay "
        f"{checks[1]:.3f} ms"
    )


if __name__ == "__main__":
    main()
