"""Each workload serves traffic on the null NPU, with no more launches than vllm-ascend alone."""

import functools
from collections import Counter

import pytest

from tests.support.compiling import Outcome
from tests.support.engines import PROMPTS, settings_in
from tests.support.listings import assert_listed
from tests.support.vision_models import gemma3, qwen2_5_vl, words_tokenizer
from tests.support.workloads import slow
from tools.forked import ForkedError, run_forked
from tools.host import generate
from tools.null_npu.engine import SERVER_FLAGS, TRUSTING, run_engine, start
from tools.null_npu.log import LaunchLog
from tools.null_npu.models import FLEET, fleet_folder, write_model
from tools.null_npu.traffic import requests, serve_traffic_over_http
from tools.served import serve

pytestmark = slow
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
NGRAM = {"method": "ngram_gpu", "prompt_lookup_max": 2, "num_speculative_tokens": 1}
MTP = {"method": "mtp", "num_speculative_tokens": 1}
DECODE_ONLY = {"cudagraph_mode": "FULL_DECODE_ONLY"}
STOCKS_SIZES = {"disable": "prompt_graphs"}
CONNECTOR = {
    "kv_connector": "LayerHooks",
    "kv_connector_module_path": "tests.support.connectors",
    "kv_role": "kv_both",
}
SEQUENCE_PARALLEL = {
    "tensor_parallel_size": 2,
    "enable_expert_parallel": True,
    "additional_config": {"enable_flashcomm1": True},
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
    "sequence_parallel": ("qwen3-moe", SEQUENCE_PARALLEL),
    "breakable": ("qwen3", {"env": {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}}),
}


@pytest.fixture
def compare(tmp_path):
    def compare(listed_as, model, env=None, traffic=True, redone=0, **engine_args):
        """`redone` graphs are captured twice, since their sizes are unlike the rehearsed neighbours."""
        engine_args["options"] = STOCKS_SIZES
        peer, ours = (
            run_engine(
                tmp_path / choice, model, {"ASCEND_COMPILE": choice, **(env or {})}, traffic, **engine_args
            )
            for choice in ("off", "auto")
        )
        assert len(ours.log.graphs()) - redone <= len(peer.log.graphs()) and ours.report["graphs"]
        assert not Outcome(ours.report).why("compile") and "Capturing the graphs again" not in ours.output
        assert "captured without capture-time fusion" not in ours.output
        if traffic:
            assert [len(answer.tokens) for answer in ours.served.answers] == [
                each.length for each in requests()
            ]
            # With sequence parallelism we pad to a multiple of the ranks, so only the modes must agree.
            modes = [Counter(mode for mode, _ in run.served.steps.elements()) for run in (ours, peer)]
            assert modes[0] == modes[1]
            assert len(ours.served.sizes("FULL") | ours.served.sizes("PIECEWISE")) > 1
        if ours.log.full_graphs():
            assert len(ours.log.layer()) <= len(peer.log.layer())
        assert_listed(listed_as, ours.log, peer.log.captured())
        return ours

    return compare


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize("name", FLEET)
def test_fleet(compare, name, level):
    ours = compare(
        f"{name}/O{level}", fleet_folder(name), traffic=level == 3, optimization_level=level, **FLEET[name]
    )
    assert sum(graph["launches"] for graph in ours.report["graphs"]) == ours.log.captured()


@pytest.mark.parametrize("name", ["qwen3-w8a8", "qwen3-w8a8-dynamic", "deepseek-v3"])
def test_first_level(compare, name):
    compare(f"{name}/O1", name, optimization_level=1)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(compare, name):
    model, engine_args = WORKLOADS[name]
    compare(f"{model}/{name}", model, **engine_args)


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_pooling(compare, tmp_path, name):
    model = write_model(name, tmp_path / "model")
    words_tokenizer([]).save_pretrained(model)
    compare(
        f"{name}/pooling",
        model,
        traffic=False,
        runner="pooling",
        enable_chunked_prefill=name == "qwen3",
        skip_tokenizer_init=False,
    )


@pytest.mark.parametrize(
    ("choice", "cause"), [("off", "107027"), ("auto", r"causal_conv1d.py:\d+ reads a value back to the CPU")]
)
def test_vllm_ascends_mamba2_cannot_be_in_a_full_graph(tmp_path, choice, cause):
    with pytest.raises(ForkedError, match=cause):
        run_engine(tmp_path, "mamba2", {"ASCEND_COMPILE": choice}, compilation_config=DECODE_ONLY)


def test_data_parallel(tmp_path):
    def launches(choice):
        (folder := tmp_path / choice).mkdir()
        flags = ["-O3", "-dp=2", "--enable-expert-parallel", "--api-server-count=1", *SERVER_FLAGS]
        flags += ["--max-model-len=256", "--max-num-batched-tokens=256"]
        flags += [TRUSTING, TRUSTING.replace("self_check=trust", "disable=prompt_graphs")] * (
            choice == "auto"
        )
        env = {"NULL_NPU_LOG": str(folder), "ASCEND_COMPILE": choice}
        with serve(
            ["vllm", "serve", write_model("qwen3-moe", folder / "model"), *flags], folder, env
        ) as server:
            answers = serve_traffic_over_http(server, logprobs=False)
            assert [len(answer.tokens) for answer in answers] == [each.length for each in requests()]
            return LaunchLog.read(folder)

    assert_listed("qwen3-moe/data_parallel", launches("auto"), launches("off").captured())


def test_eagle_with_async_scheduling(compare, tmp_path):
    drafter = write_model("llama", tmp_path / "drafter", num_hidden_layers=1)
    config = {"method": "eagle", "model": str(drafter), "num_speculative_tokens": 1}
    report = compare("llama/eagle", "llama", speculative_config=config, async_scheduling=True).report
    assert {graph["model"] for graph in report["graphs"]} == {"target", "drafter"}


@pytest.mark.parametrize(
    ("name", "write"), [("qwen2.5-vl", functools.partial(qwen2_5_vl, head_dim=64)), ("gemma3", gemma3)]
)
def test_multimodal(compare, tmp_path, name, write):
    write(tmp_path / "model", max_position_embeddings=256)
    limits = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "skip_mm_profiling": True}
    compare(f"{name}/images", tmp_path / "model", skip_tokenizer_init=False, dtype="bfloat16", **limits)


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
    first, second = run_forked(replays_around_sleep, tmp_path).result
    assert first == second > 0


def test_sequence_parallelism_with_a_dense_drafter(compare, tmp_path):
    changes = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 1024}
    config = {"method": "eagle3", "model": str(write_model("llama", tmp_path / "drafter", **changes))}
    engine_args = {
        "speculative_config": config | {"num_speculative_tokens": 3},
        "compilation_config": DECODE_ONLY,
    }
    # The drafter pads 3 and 5 tokens to a multiple of the ranks.
    ours = compare(
        "qwen3-moe/dense_drafter",
        "qwen3-moe",
        redone=2,
        config={"num_hidden_layers": 7},
        **engine_args,
        **SEQUENCE_PARALLEL,
    )
    assert len(ours.report["graphs"]) == len(ours.log.graphs()) - 2


@pytest.mark.parametrize("breakable", [False, True])
def test_static_and_super_kernels(tmp_path, breakable):
    """vllm-ascend's worker builds them as it does without npugraph_ex. Only CANN could compile one."""

    def run(choice, **switches):
        env = {"ASCEND_COMPILE": choice, "VLLM_USE_BREAKABLE_CUDAGRAPH": str(int(breakable))}
        switches = {"ascend_compilation_config": {"enable_static_kernel": True, **switches}}
        return run_engine(
            tmp_path / choice, "qwen3", env, True, additional_config=switches, options=STOCKS_SIZES
        )

    peer, ours = run("off", enable_npugraph_ex=False), run("auto")
    calls = [[line for line in each.log.lines if line.startswith("aclsk")] for each in (peer, ours)]
    assert calls[0] == calls[1] and calls[1].count("aclskOptimize") == len(ours.log.graphs()) > 0
    assert (ours.folder / "static_kernel_compile_outputs").exists()
    assert settings_in(ours.report)["ascend_compilation_config.enable_static_kernel"] == (True, True, None)


def test_static_kernels_under_pipeline_parallelism_are_built_by_torchair(tmp_path):
    switches = {"ascend_compilation_config": {"enable_static_kernel": True}}
    run = run_engine(tmp_path, "qwen3", pipeline_parallel_size=2, additional_config=switches)
    assert "executor=aclgraph became torchair: only torchair builds static kernels" in run.output
    assert settings_in(run.report)["ascend_compilation_config.enable_static_kernel"] == (True, True, None)
