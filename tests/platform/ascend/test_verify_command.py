"""`verify` and `doctor` on the simulated NPU."""

from tests.support.commands import ascend_compile
from tests.support.workloads import slow
from tools.forked import private_vllm_cache
from tools.null_npu.checkpoints import write_checkpoint

FLAGS = ["-O3", "--skip-tokenizer-init", "--max-num-seqs=4", "--max-model-len=128"]
FLAGS += ["--kv-cache-memory-bytes=16M", '--additional-config={"enable_cpu_binding":false}']


def verify(folder, *flags):
    model = write_checkpoint("qwen3", folder / "model", num_hidden_layers=2)
    cache = private_vllm_cache(folder / "cache")
    return ascend_compile(
        "verify", model, *FLAGS, *flags, cwd=folder, NULL_NPU_COMPUTE="1", VLLM_CACHE_ROOT=cache
    )


@slow
def test_float16_runs_every_graph_with_little_rounding(tmp_path):
    (tmp_path / "prompts").write_text("one two three\n")
    result = verify(tmp_path, "--dtype=float16", "--prompts", tmp_path / "prompts", "--json").json
    print(result)
    assert (result["fault"], result["finest_dtype"], result["fused_at_capture"]) == (None, "float16", True)
    assert result["error"] < 0.01 and result["graphs_run"] == result["graphs_captured"] > 0


@slow
def test_float32_is_refused_with_the_remedy(tmp_path):
    done = verify(tmp_path, "--dtype=float32")
    assert done.status == 2 and "--dtype float16" in done.err and "Traceback" not in done.err


@slow
def test_doctor_with_two_replicas_of_two_ranks_times_both_of_hccls_modes(tmp_path):
    model = write_checkpoint("qwen3-moe", tmp_path / "model", num_hidden_layers=1)
    flags = "-dp=2", "-tp=2", "-ep", "-O2", "-cc.cudagraph_mode=FULL_DECODE_ONLY", "--json"
    env = {
        "NULL_NPU_COMPUTE": "1",
        "NULL_NPU_DEVICES": "4",
        "VLLM_CACHE_ROOT": private_vllm_cache(tmp_path / "cache"),
    }
    done = ascend_compile("doctor", model, *FLAGS, *flags, cwd=tmp_path, **env)
    model = done.json["model"]
    assert (done.status, model["serves"], model["data_parallel_size"]) == (0, True, 2), done.json["findings"]
    assert all(20 < model["all_reduce"][mode]["us"] < 100 for mode in ("default", "AIV")), model["all_reduce"]
    assert "all-reduce in the AIV mode" in done.json["issue"]["body"]
