"""Compile time and memory for 3 and for 30 layers, as vLLM's pieces and as one whole graph.

tools/run host python -m tools.benchmarks.scaling
"""

import resource
import tempfile
from pathlib import Path
from typing import Any

from tools.forked import run_forked
from tools.host import start, write_tiny_model

MODES = {"pieces": {}, "one graph": {"cudagraph_mode": "FULL_DECODE_ONLY", "splitting_ops": []}}


def measure(folder: Path, model: Path, config: dict[str, Any]) -> tuple[float, float, float]:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    llm = start(folder, model, {"dump_dir": None}, kv_cache_memory_bytes=4 << 20, compilation_config=config)
    report = llm.llm_engine.model_executor.driver_worker.worker.ascend_compile.session.report
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return report.compile_cpu_seconds, grown / 1024, report.memory.pool / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, config in MODES.items():
            for layers in 3, 30:
                folder = Path(scratch, f"{name} {layers}")
                model = write_tiny_model("llama", folder / "model", num_hidden_layers=layers)
                seconds, memory, pool = run_forked(measure, folder, model, config).result
                print(
                    f"{name}, {layers} layers: {seconds:.2f} s, {memory:.0f} MiB, pool {pool:.0f} KiB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
