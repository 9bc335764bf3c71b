"""Fusion at capture under vLLM on the host: tokens, the ways back to an unfused graph, and no trace."""

import contextlib
from unittest import mock

import pytest
import torch

from ascend_compile.cache import Cache
from ascend_compile.graph_capture.observer import active_observer
from tests.support.compiling import Outcome
from tests.support.engines import (
    FAULT,
    PROMPTS,
    plant_op,
    report_in,
    runner_of,
    settings_in,
    warnings_logged,
    worker_of,
)
from tests.support.workloads import slow
from tools.forked import Forked, run_forked
from tools.host import expected_tokens, generate, start

SIZES = [1, 2, 3, 4, 5, 6, 7, 8]
NO_DYNAMO = {"mode": 0, "cudagraph_capture_sizes": SIZES}


def _start(folder, model):
    from vllm.model_executor.layers.activation import SiluAndMul

    plant_op(SiluAndMul)
    return start(folder, model, compilation_config=NO_DYNAMO)


@pytest.fixture(scope="module")
def engine(tmp_path_factory, qwen3):
    with contextlib.closing(Forked(_start, tmp_path_factory.mktemp("engine"), qwen3)) as engine:
        yield engine


def launches_after_capturing_again(llm, during_capture=lambda x: None):
    guard = worker_of(llm).ascend_compile
    FAULT.during_capture = during_capture
    with warnings_logged() as warnings, torch.inference_mode():
        guard.recapture()
    FAULT.during_capture = lambda x: None
    return {graph.tokens: graph.launches for graph in guard.session.report.graphs}, " ".join(warnings)


def test_it_fuses_with_no_dynamo_and_gives_transformers_tokens(engine, qwen3):
    report = worker_of(engine).ascend_compile.session.report
    fused = report.count("fused", lambda remark: [remark.rule])
    assert (report.pieces, fused["add_rms_norm"], fused["swiglu"], fused["linear"]) == (0, 4, 2, 8)
    assert {each.inside for each in report.opaque} >= {"vllm::unified_attention_with_output"}
    assert generate(engine, PROMPTS, 8) == expected_tokens(qwen3, PROMPTS, 8)


def test_the_self_check_writes_the_kv_cache_and_leaves_no_trace(engine):
    layers = runner_of(engine).compilation_config.static_forward_context.values()
    caches, changed = [layer.kv_cache for layer in layers], []
    before = [cache.clone() for cache in caches]

    def look(x):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            changed.append(not torch.equal(caches[0], before[0]))

    with mock.patch.object(Cache, "has_passed", return_value=False):  # or a second capture would skip it
        launches_after_capturing_again(engine, look)
    assert any(changed) and all(map(torch.equal, caches, before))


def test_a_size_unlike_its_neighbours_is_rehearsed_and_captured_again(engine, qwen3):
    usual, _ = launches_after_capturing_again(engine)
    launches, warnings = launches_after_capturing_again(engine, lambda x: len(x) == 3 and x.neg())
    assert launches == usual | {3: usual[3] + 2} and not warnings
    assert generate(engine, PROMPTS, 8) == expected_tokens(qwen3, PROMPTS, 8)


def test_a_capture_that_leaves_its_rehearsal_is_made_again_unfused(engine, qwen3):
    usual, _ = launches_after_capturing_again(engine)
    launches, warnings = launches_after_capturing_again(
        engine, lambda x: len(x) == 3 and active_observer() and x.neg()
    )
    assert launches.pop(3) > usual.pop(3) + 10 and launches == usual
    assert "for 3 tokens are captured without capture-time fusion, because the second run left" in warnings
    assert generate(engine, PROMPTS, 8) == expected_tokens(qwen3, PROMPTS, 8)


def _serve(folder, model, engine_args):
    return generate(start(folder, model, **engine_args), PROMPTS, 8)


@slow
def test_it_can_be_off(tmp_path, llama):
    run_forked(
        _serve, tmp_path, llama, {"compilation_config": NO_DYNAMO, "options": {"capture_fusion": False}}
    )
    _, effective, reason = settings_in(report_in(tmp_path))["capture_fusion"]
    assert not report_in(tmp_path)["remarks"] and effective is False
    assert reason is None


def test_breakable_graphs_fuse_from_the_first_level(tmp_path, llama):
    engine_args = {"optimization_level": 1, "env": {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}}
    assert run_forked(_serve, tmp_path, llama, engine_args).result == expected_tokens(llama, PROMPTS, 8)
    report = report_in(tmp_path)
    assert {graph["mode"] for graph in report["graphs"]} == {"PIECEWISE"}
    assert Outcome(report).fused["add_rms_norm"] and not Outcome(report).why("capture_fusion")
