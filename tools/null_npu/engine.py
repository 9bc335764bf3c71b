"""Starts real vLLM and vllm-ascend on the null NPU, whose tokens mean nothing, or on the simulated NPU."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascend_compile.platform.commands import bench_worker
from ascend_compile.platform.patching import applied
from ascend_compile.standin import settings
from tools.forked import private_vllm_cache, run_forked
from tools.null_npu.log import LaunchLog
from tools.null_npu.models import write_model
from tools.null_npu.traffic import Served, serve_traffic

SIMULATED = {
    "NULL_NPU_COMPUTE": "1",
    "NULL_NPU_LATE": "1",
    "NULL_NPU_POISON": "1",
    "NULL_NPU_SLOW": "triton=4,*=20",
    "NULL_NPU_SLOW_CPU": "40",
}
"""The simulated NPU at its strictest. Each generated kernel and graph wins, and one call fills a lap."""
SERVER_FLAGS = [
    "--load-format=dummy",
    "--skip-tokenizer-init",
    "--max-num-seqs=4",
    "--kv-cache-memory-bytes=64M",
    '--additional-config={"enable_cpu_binding": false}',
]
TRUSTING = "-cc.inductor_compile_config.ascend_compile.self_check=trust"


@dataclass(frozen=True)
class Run:
    folder: Path
    output: str
    served: Served | None = None

    @property
    def log(self) -> LaunchLog:
        return LaunchLog.read(self.folder)

    @property
    def compile_seconds(self) -> float:
        """Of the CPU, for Dynamo's pieces, timed in the same way for both compilers."""
        return float((self.folder / "compile_seconds").read_text())

    @property
    def report(self) -> Any:
        return json.loads((self.folder / "rank_0_dp_0" / "report.json").read_text())


def run_engine(
    folder: Path,
    model: str | Path,
    env: dict[str, str] | None = None,
    traffic: bool = False,
    **engine_args: Any,
) -> Run:
    """Starts an engine in a process of its own. With `traffic`, it then serves overlapping requests."""
    finished = run_forked(_start_and_time, folder, model, traffic, engine_args, env=env)
    return Run(folder, finished.output, finished.result)


def start(
    folder: Path,
    model: str | Path,
    config: Any = None,
    options: Any = None,
    **engine_args: Any,
) -> Any:
    """`model` is a folder or a name in `models.py`, whose config `config` changes. `options` are ours."""
    os.environ |= {"NULL_NPU_LOG": str(folder), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ["VLLM_CACHE_ROOT"] = private_vllm_cache(folder / "cache")
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)  # vllm-ascend writes its run-time settings to the working folder
    from vllm import LLM

    compilation = dict(engine_args.pop("compilation_config", {}))
    if os.environ.get("ASCEND_COMPILE") != "off":
        # On the null NPU there is nothing for the self-check to compare.
        ours = {"self_check": settings.computes() or "trust", "dump_dir": str(folder), **(options or {})}
        compilation["inductor_compile_config"] = {"ascend_compile": ours}
    additional = {"enable_cpu_binding": False, **engine_args.pop("additional_config", {})}
    defaults = {
        "optimization_level": 3,
        "load_format": "auto" if settings.computes() else "dummy",
        "max_model_len": 256,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 256,
        "kv_cache_memory_bytes": 64 << 20,
        "skip_tokenizer_init": True,
        "disable_log_stats": False,
        "cudagraph_metrics": True,
    }
    return LLM(
        str(model if isinstance(model, Path) else write_model(model, folder / "model", **(config or {}))),
        compilation_config=compilation,
        additional_config=additional,
        **defaults | engine_args,
    )


def _start_and_time(
    folder: Path, model: str | Path, traffic: bool, engine_args: dict[str, Any]
) -> Served | None:
    stopwatch = bench_worker.Stopwatch(clock=time.process_time)
    with applied(bench_worker.TIMED_COMPILER, stopwatch):
        llm = start(folder, model, **engine_args)
    (folder / "compile_seconds").write_text(str(sum(stopwatch.laps)))
    return serve_traffic(llm, logprobs=False) if traffic else None
