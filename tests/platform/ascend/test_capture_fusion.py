"""Fusion at capture under vllm-ascend, in launches on the null NPU. test_tokens.py has the tokens."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.compiling import Outcome
from tests.support.engines import report_in, settings_in
from tests.support.workloads import slow
from tools.forked import run_forked
from tools.null_npu.engine import SERVER_FLAGS, TRUSTING, run_engine, start
from tools.null_npu.log import LaunchLog
from tools.null_npu.models import write_model
from tools.null_npu.traffic import serve_traffic_over_http
from tools.served import serve

NO_DYNAMO = {"compilation_config": {"mode": 0}}


@slow
@pytest.mark.parametrize(
    ("model", "launches"), [("llama", 14), ("qwen3", 10), ("qwen3-w8a8", 11), ("qwen3-moe", 16)]
)
def test_as_few_launches_as_with_dynamo(tmp_path, model, launches):
    run = run_engine(tmp_path, model, traffic=True, optimization_level=2, **NO_DYNAMO)
    assert len(run.log.layer()) == launches and run.report["pieces"] == 0
    assert sum(graph["launches"] for graph in run.report["graphs"]) == run.log.captured()
    assert len(run.served.sizes("FULL")) > 1


def test_what_stays_inside_deepseeks_opaque_ops_is_named(tmp_path):
    run = run_engine(tmp_path, "deepseek-v3", options={"disable": "generate"}, max_num_seqs=32, **NO_DYNAMO)
    assert {"batch_matmul", "repeated_work"} <= Outcome(run.report).fused.keys()
    assert "aten.abs stays inside vllm::moe_forward_shared" in Outcome(run.report).why("capture_fusion")
    left = [each for each in run.report["opaque"] if each["op"] == "npu.npu_transpose_batchmatmul"]
    assert [(each["inside"], each["count"]) for each in left] == [("vllm::mla_forward", 3)] * 2
    assert len(run.log.full_graphs()) == len(run.report["graphs"]) > 5


@slow
def test_graph_memory_is_no_larger_than_stocks(tmp_path):
    wide = {"max_num_seqs": 256, "max_num_batched_tokens": 512, "config": {"num_hidden_layers": 2}}
    fused, unfused = (
        run_engine(tmp_path / str(on), "qwen3-8b", options={"capture_fusion": on}, **wide, **NO_DYNAMO)
        for on in (True, False)
    )
    assert len(fused.log.layer()) < len(unfused.log.layer())
    assert fused.report["memory"]["pool"] <= unfused.report["memory"]["pool"]


_FORCED_OFF = """
_update = NPUPlatform.check_and_update_config.__func__


def _without_compilation(cls, vllm_config):
    from vllm.config import CompilationMode, CUDAGraphMode

    vllm_config.compilation_config.mode = CompilationMode.NONE
    vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    _update(cls, vllm_config)


NPUPlatform.check_and_update_config = classmethod(_without_compilation)
del NPUPlatform.get_compile_backend, NPUPlatform.get_pass_manager_cls
"""


@slow
def test_a_vllm_ascend_without_its_compiler_starts_and_fuses(tmp_path):
    """As its RFC 21081 describes the next release."""
    copy = tmp_path / "packages" / "vllm_ascend"
    shutil.copytree(Path(find_spec("vllm_ascend").origin).parent, copy, copy_function=os.symlink)
    shutil.rmtree(copy / "compilation" / "passes")
    for name in "compiler_interface", "graph_fusion_pass_manager":
        (copy / "compilation" / f"{name}.py").unlink()
    source = (copy / "platform.py").read_text()
    (copy / "platform.py").unlink()
    (copy / "platform.py").write_text(source + _FORCED_OFF)
    for compiled in copy.glob("__pycache__/platform.*"):
        compiled.unlink()

    flags = ["-O3", *SERVER_FLAGS, TRUSTING, "--max-model-len=256", "-cc.debug_dump_path=."]
    env = {"NULL_NPU_LOG": str(tmp_path), "PYTHONPATH": f"{copy.parent}:{os.environ['PYTHONPATH']}"}
    command = ["vllm", "serve", write_model("qwen3", tmp_path / "model"), *flags]
    with serve(command, tmp_path, env) as server:
        serve_traffic_over_http(server, logprobs=False)
        assert server.metric('ascend_compile_steps_total{mode="FULL"}') > 0
    assert len(LaunchLog.read(tmp_path).layer()) == 9
    assert "no torch.compile path" in settings_in(report_in(tmp_path))["mode"][2]

    command.append("-cc.inductor_compile_config.ascend_compile.executor=torchair")
    refused = pytest.raises(
        RuntimeError, match=r"executor=torchair cannot run, because .*npugraph_ex_compile"
    )
    with refused, serve(command, tmp_path, env):
        pass


@slow
def test_it_is_off_under_batch_invariance(tmp_path):
    run = run_engine(tmp_path, "qwen3", {"VLLM_BATCH_INVARIANT": "1"}, compilation_config={"mode": 0})
    _, effective, reason = settings_in(run.report)["capture_fusion"]
    assert not run.report["remarks"] and effective is False and "VLLM_BATCH_INVARIANT" in reason


@slow
def test_a_second_start_compiles_nothing_and_races_no_graph(tmp_path):
    how = {"options": {"self_check": "time", "dump_dir": None}}
    stored = []
    for _ in range(2):
        run_forked(_start_once, tmp_path, how)
        stored.append({path.name for path in (tmp_path / "cache/ascend_compile").iterdir()})
    assert stored[0] == stored[1] and any(name.startswith("verdict") for name in stored[0])


def _start_once(folder, how):
    start(folder, "qwen3-moe", **how)
