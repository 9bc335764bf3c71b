"""The oldest vllm-ascend that we support, 0.23, which has vLLM's first model runner."""

import contextlib

import pytest

from tests.support.engines import runner_of, warnings_logged
from tools.forked import Forked
from tools.host import generate
from tools.null_npu.engine import SERVER_FLAGS, TRUSTING, run_engine, start
from tools.null_npu.log import LaunchLog
from tools.null_npu.models import write_model
from tools.null_npu.traffic import serve_traffic
from tools.served import serve

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "launches"), [("llama", (11, 13)), ("qwen3", (10, 10)), ("qwen3-w8a8", (11, 12))]
)
def test_our_launches_and_the_peers(tmp_path, model, launches):
    peer, ours = (
        run_engine(tmp_path / choice, model, {"ASCEND_COMPILE": choice}, traffic=True)
        for choice in ("off", "auto")
    )
    assert ours.served.sizes("FULL") == peer.served.sizes("FULL") and len(ours.served.sizes("FULL")) > 1
    assert (len(ours.log.layer()), len(peer.log.layer())) == launches
    assert {graph["mode"] for graph in ours.report["graphs"]} == {"FULL", "PIECEWISE"}


def test_vllm_serve(tmp_path):
    command = ["vllm", "serve", write_model("qwen3", tmp_path / "model"), "-O3", *SERVER_FLAGS, TRUSTING]
    with serve(command, tmp_path, {"NULL_NPU_LOG": str(tmp_path)}) as server:
        server.complete([1, 2, 3], max_tokens=4, ignore_eos=True)
        steps = [
            server.metric(f'ascend_compile_steps_total{{mode="{mode}"}}') for mode in ("PIECEWISE", "FULL")
        ]
        assert steps == [1, 3] and "ascend_compile on Ascend A2: fused" in server.output
    assert "SwiGlu" in LaunchLog.read(tmp_path).layer()


def test_the_ngram_drafter_builds_a_config_of_its_own(tmp_path):
    drafts = {"method": "ngram_gpu", "prompt_lookup_max": 2, "num_speculative_tokens": 3}
    assert run_engine(tmp_path, "qwen3", config={"num_hidden_layers": 1}, speculative_config=drafts).report[
        "pieces"
    ]


def test_a_size_to_compile_for_goes_with_its_graph(tmp_path):
    sizes = {"cudagraph_capture_sizes": [2, 4, 8], "compile_sizes": [2, 4]}
    run = run_engine(
        tmp_path,
        "qwen3",
        config={"num_hidden_layers": 1},
        options={"max_graphs": 3},
        compilation_config=sizes,
    )
    assert {graph["tokens"] for graph in run.report["graphs"]} == {8}


@pytest.fixture
def llm(tmp_path):
    with contextlib.closing(Forked(start, tmp_path, "qwen3")) as engine:
        yield engine


@pytest.mark.parametrize("moved", ["positions", "model.norm.weight"])
def test_after_a_tensor_moves_the_graphs_are_captured_again(llm, tmp_path, moved):
    runner = runner_of(llm)
    assert serve_traffic(llm, logprobs=False).sizes("FULL")
    tensor = runner.positions if moved == "positions" else runner.get_model().model.norm.weight
    tensor.data = tensor.data.clone()
    before = LaunchLog.read(tmp_path).lines.count("aclmdlRIExecuteAsync")
    with warnings_logged() as warnings:
        assert len(generate(llm, [[1] * 9], 3)[0]) == 3
    assert len(warnings) == 1 and f"Capturing the graphs again, because {moved} changed" in warnings[0]
    assert LaunchLog.read(tmp_path).lines.count("aclmdlRIExecuteAsync") > before
