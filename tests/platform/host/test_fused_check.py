"""`check=true` on graphs that are fused at capture, where fused kernels round otherwise than the model."""

import contextlib

import pytest
import torch

from ascend_compile.checks.choices import Choices
from ascend_compile.checks.replay import CheckFailure
from tests.support.engines import PROMPTS, failing
from tests.support.fused_checks import SIZES, explained, wrong_segment
from tests.support.workloads import QWEN3_MOE, slow
from tools.forked import Forked
from tools.host import generate, start, write_tiny_model


def start_checked(folder):
    model = write_tiny_model("qwen3_moe", folder / "model", **QWEN3_MOE)
    config, env = SIZES, {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
    return start(folder, model, {"check": True}, dtype="bfloat16", compilation_config=config, env=env)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with contextlib.closing(Forked(start_checked, tmp_path_factory.mktemp("engine"))) as engine:
        yield engine


def test_a_right_engine_passes_even_where_each_replay_must_be_explained(llm):
    usual = generate(llm, PROMPTS, 3)
    assert llm.reset_prefix_cache()
    with explained() as graphs:
        assert generate(llm, PROMPTS, 3) == usual
    assert set(graphs) == {"The FULL graph for 4 tokens", "The PIECEWISE graph for 48 tokens"}


@pytest.mark.parametrize("mode", ["FULL", pytest.param("PIECEWISE", marks=slow)])
def test_a_segment_that_went_wrong_after_the_self_check(llm, mode):
    finding = rf"The {mode} graph .*the fused segment from .*\.py:\d+ .*a wrong rule or kernel"
    with wrong_segment(llm, mode), failing(llm, CheckFailure, finding):
        generate(llm, [[3] * 9], 2)


@slow
def test_a_graph_that_holds_other_launches_than_its_plans(llm):
    with wrong_segment(llm, "FULL", only_at_capture=True), failing(llm, CheckFailure, "aten.mul"):
        generate(llm, [[3] * 9], 2)


def test_a_near_tie_falls_the_same_way_in_both_runs_and_a_wrong_score_does_not():
    first = torch.tensor([[1.0, 0.999, 0.2], [1.0, 0.5, 0.2]])
    second = torch.tensor([[0.999, 1.0, 0.2], [0.5, 1.0, 0.2]])
    with Choices("cpu") as choices:
        first.flip(1).topk(1)
        first.topk(1)
        choices.pinned = True
        chosen = second.topk(1).indices
    assert chosen.tolist() == [[0], [1]]
