"""Each workload starts and captures on the null NPU, with no more launches than under vllm-ascend alone."""

import pytest

from tests.engines import PROMPTS
from tests.vision_models import gemma3, qwen2_5_vl, words_tokenizer
from tests.workloads import slow
from tools.forked import ForkedError, run_forked
from tools.host import generate
from tools.null_npu.engine import NO_SELF_CHECK, SERVER_FLAGS, run_engine, start
from tools.null_npu.log import LaunchLog, kernels
from tools.null_npu.models import write_model
from tools.served import serve

pytestmark = slow
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
NGRAM = {"method": "ngram_gpu", "prompt_lookup_max": 2, "num_speculative_tokens": 1}
MTP = {"method": "mtp", "num_speculative_tokens": 1}
DECODE_ONLY = {"cudagraph_mode": "FULL_DECODE_ONLY"}
CONNECTOR = {
    "kv_connector": "LayerHooks",
    "kv_connector_module_path": "tests.connectors",
    "kv_role": "kv_both",
}
WORKLOADS = {
    "experts": ("qwen3-moe", {}),
    "latent_attention": ("deepseek-v3", {}),
    "scaled_rope": ("qwen2", {"config": {"rope_parameters": YARN}}),
    "sliding_windows": ("gemma3", {}),
    "ngram": ("qwen3", {"speculative_config": NGRAM}),
    "mtp": ("deepseek-v3", {"speculative_config": MTP, "config": {"num_nextn_predict_layers": 1}}),
    "mamba2": ("mamba2", {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}),
    "qwen3_next": ("qwen3-next", {"compilation_config": DECODE_ONLY}),
    "lora": ("qwen3", {"enable_lora": True, "max_lora_rank": 8}),
    "connector": ("qwen3", {"kv_transfer_config": CONNECTOR}),
    "cpu_offload": ("qwen3", {"kv_offloading_size": 0.1}),
    "tensor_parallel": ("qwen3", {"tensor_parallel_size": 2}),
    "pipeline_parallel": ("qwen3", {"pipeline_parallel_size": 2}),
    "expert_parallel": ("qwen3-moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    "prefill_context_parallel": ("deepseek-v3", {"prefill_context_parallel_size": 2}),
    "breakable": ("qwen3", {"env": {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}}),
}


def captured(log):
    return sum(len(kernels(graph)) for graph in log.graphs())


def compare(folder, model, env=None, **engine_args):
    peer, ours = (
        run_engine(folder / choice, model, {"ASCEND_COMPILE": choice, **(env or {})}, **engine_args)
        for choice in ("off", "auto")
    )
    print(f"captured launches: {captured(ours.log)} for the peer's {captured(peer.log)}")
    assert 0 < captured(ours.log) <= captured(peer.log)
    assert len(ours.log.graphs()) == len(peer.log.graphs()) and ours.report["graphs"]
    return ours


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(tmp_path, name):
    model, engine_args = WORKLOADS[name]
    compare(tmp_path, model, **engine_args)


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_pooling(tmp_path, name):
    model = write_model(name, tmp_path / "model")
    words_tokenizer([]).save_pretrained(model)
    compare(
        tmp_path, model, runner="pooling", enable_chunked_prefill=name == "qwen3", skip_tokenizer_init=False
    )


@pytest.mark.parametrize(
    ("choice", "cause"), [("off", "107027"), ("auto", r"causal_conv1d.py:\d+ reads a value on the host")]
)
def test_vllm_ascends_mamba2_cannot_be_in_a_full_graph(tmp_path, choice, cause):
    with pytest.raises(ForkedError, match=cause):
        run_engine(tmp_path, "mamba2", {"ASCEND_COMPILE": choice}, compilation_config=DECODE_ONLY)


def test_data_parallel(tmp_path):
    def launches(choice):
        (folder := tmp_path / choice).mkdir()
        flags = ["-O3", "-dp=2", "--enable-expert-parallel", "--api-server-count=1", *SERVER_FLAGS]
        flags += ["--max-model-len=256", "--max-num-batched-tokens=256", "-cc.cudagraph_capture_sizes=[4]"]
        flags += [NO_SELF_CHECK] * (choice == "auto")
        env = {"NULL_NPU_LOG": str(folder), "ASCEND_COMPILE": choice}
        with serve(["vllm", "serve", write_model("qwen3-moe", folder / "model"), *flags], folder, env):
            return captured(LaunchLog.read(folder))

    assert 0 < launches("auto") <= launches("off")


def test_eagle_with_async_scheduling(tmp_path):
    drafter = write_model("llama", tmp_path / "drafter", num_hidden_layers=1)
    config = {"method": "eagle", "model": str(drafter), "num_speculative_tokens": 1}
    report = compare(tmp_path, "llama", speculative_config=config, async_scheduling=True).report
    assert {graph["model"] for graph in report["graphs"]} == {"target", "drafter"}


@pytest.mark.parametrize("write", [lambda folder: qwen2_5_vl(folder, 64), gemma3], ids=["mrope", "prefix_lm"])
def test_multimodal(tmp_path, write):
    write(tmp_path / "model")
    limits = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "skip_mm_profiling": True}
    compare(
        tmp_path, tmp_path / "model", skip_tokenizer_init=False, max_model_len=128, dtype="bfloat16", **limits
    )


def replays_around_sleep(folder):
    llm, counts = start(folder, "qwen3", enable_sleep_mode=True, additional_config={"weight_nz_mode": 0}), []
    for _ in range(2):
        before = len(LaunchLog.read(folder).lines)
        assert generate(llm, PROMPTS, 3) == [[0] * 3] * 3
        counts.append(LaunchLog.read(folder).lines[before:].count("aclmdlRIExecuteAsync"))
        llm.sleep(level=1)
        llm.wake_up()
    return counts


def test_sleep_and_wake(tmp_path):
    assert run_forked(replays_around_sleep, tmp_path).result == [2, 2]
