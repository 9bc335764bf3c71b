"""`verify` on the simulated NPU, in the dtypes that its advice names."""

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
