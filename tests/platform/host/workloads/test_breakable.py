"""Breakable graphs get the same capture, checks, report and metrics, with no Dynamo graph."""

from ascend_compile.checks.replay import CheckFailure
from tests.support.engines import FAULT, PROMPTS, failing, plant_op, replaced, runner_of, warnings_logged
from tests.support.workloads import greedy, serve
from tools.host import expected_tokens, generate


def healthy_and_then_faulty(llm):
    tokens = greedy(llm)
    with replaced(FAULT, "scale", 2.0), failing(llm, CheckFailure, "PIECEWISE graph for 48.*a frozen scalar"):
        generate(llm, [[3] * 9], 1)
    buffers = runner_of(llm).input_buffers
    buffers.positions = buffers.positions.clone()
    with warnings_logged() as warnings:
        assert llm.reset_prefix_cache() and greedy(llm) == tokens
    assert len(warnings) == 1 and "again, because input_buffers.positions changed its address" in warnings[0]
    return tokens


def plant():
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    plant_op(Qwen3MLP)


def test_breakable_graphs(tmp_path, qwen3):
    env = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
    served = serve(tmp_path, qwen3, 3, healthy_and_then_faulty, prepare=plant, env=env)
    assert served.result == expected_tokens(qwen3, PROMPTS, 6) and served.replayed(3)
    assert served.report["pieces"] == 0
    graphs = [graph for graph in served.report["graphs"] if graph["mode"] == "PIECEWISE"]
    assert sorted(graph["tokens"] for graph in graphs) == [4, 48] and all(g["launches"] for g in graphs)
