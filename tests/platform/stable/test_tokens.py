"""The stable vllm-ascend, on vLLM's first model runner, gives transformers' tokens with all of -O3 on."""

import contextlib

import pytest

from tests.platform.ascend import test_prompt_graphs as prompts
from tests.platform.ascend.tokens import test_families
from tests.platform.ascend.tokens.test_families import FAMILIES, SPAWN, assert_fused_and_replayed
from tests.platform.ascend.tokens.test_tokens import (
    CASES,
    assert_no_kernel_failed_its_check,
    assert_replayed,
    assert_right,
)
from tests.support import families
from tests.support.commands import ascend_compile
from tests.support.compiling import Outcome
from tests.support.engines import report_in, runner_of, warnings_logged
from tests.support.simulated import serve_and_judge
from tools.estimate_fleet import DEPLOYMENTS, launches_in_the_readme, steps_of
from tools.forked import Forked
from tools.null_npu.checkpoints import write_checkpoint
from tools.null_npu.engine import SERVER_FLAGS, SIMULATED, run_engine, start
from tools.null_npu.judge import judge
from tools.null_npu.models import write_model
from tools.null_npu.traffic import serve_traffic

pytestmark = pytest.mark.slow
# In one process, 0.30 gives DeepSeek-V4's worker the scheduler's block size, with or without us.
IN_A_WORKER = {"distributed_executor_backend": "mp"}


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3-w8a8", "qwen3-moe", "deepseek-v3", "mtp", "tensor_parallel"]
)
def test_tokens(tmp_path, name):
    write, modes = CASES[name]
    served, verdict = serve_and_judge(tmp_path, write, env=SPAWN)
    assert_right(verdict)
    assert_replayed(served, modes)
    assert_no_kernel_failed_its_check(tmp_path / "auto")
    report = report_in(tmp_path / "auto")
    assert report["segments"] and Outcome(report).fused["generate"]


@pytest.mark.parametrize("name", FAMILIES)
def test_todays_families(tmp_path, name):
    how = IN_A_WORKER if name == "deepseek-v4" else {}
    served, verdict = serve_and_judge(tmp_path, FAMILIES[name], env=SPAWN, **how)
    assert_right(verdict)
    assert_fused_and_replayed(served, tmp_path)


@pytest.mark.parametrize("name", ["w8a8", "minimax-m3"])
def test_two_ranks_with_flashcomm_and_overlap(tmp_path, name):
    test_families.test_two_ranks_with_flashcomm_and_overlap(tmp_path, name)


def test_a_step_is_not_padded_where_the_device_is_faster_without(tmp_path):
    prompts.test_a_step_is_not_padded_where_the_device_is_faster_without(tmp_path)


def test_embeddings(tmp_path):
    _, (error, bf16_error) = serve_and_judge(tmp_path, families.embedder)
    assert error <= 1.25 * bf16_error


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_readmes_launches(tmp_path, name):
    assert [step.launches for step, _ in steps_of(name, tmp_path)] == launches_in_the_readme(name)


@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe", "deepseek-v3"])
def test_a_layer_has_fewer_launches_than_stocks(tmp_path, name):
    stock, ours = (
        run_engine(tmp_path / each, name, {"ASCEND_COMPILE": each}, options={"disable": "prompt_graphs"})
        for each in ("off", "auto")
    )
    print(f"{name}: {len(ours.log.layer())} launches, for {len(stock.log.layer())}")
    assert len(ours.log.layer()) < len(stock.log.layer()) and ours.log.captured() < stock.log.captured()


@pytest.fixture
def llm(tmp_path):
    model = write_checkpoint("deepseek-v3", tmp_path / "model")
    with contextlib.closing(Forked(start, tmp_path, model, env=SIMULATED)) as engine:
        yield engine


def test_a_weight_that_moves_while_requests_run_is_captured_again(llm, tmp_path):
    engine, weight, steps = llm.llm_engine, runner_of(llm).get_model().model.norm.weight, []
    step = engine.step

    def step_and_move():
        steps.append(None)
        if len(steps) == 9:
            old, weight.data = weight.data, weight.data.clone()
            old.zero_()
        return step()

    engine.step = step_and_move
    with warnings_logged() as warnings:
        served = serve_traffic(llm)
    assert len(warnings) == 1 and "Capturing the graphs again, because model.norm.weight" in warnings[0]
    later = serve_traffic(llm)
    verdicts = [judge(tmp_path / "model", each.answers) for each in (served, later)]
    assert [verdict.wrong for verdict in verdicts] == [0, 0] and later.sizes("FULL"), verdicts


def test_verify(tmp_path):
    model = write_checkpoint("qwen3", tmp_path / "model", num_hidden_layers=1)
    flags = "-O3", *SERVER_FLAGS[1:], "--max-model-len=64", "--max-num-batched-tokens=64", "--json"
    result = ascend_compile("verify", model, *flags, cwd=tmp_path, NULL_NPU_COMPUTE="1").json
    assert not result["fault"] and result["fused_at_capture"] and not result["graphs_not_run"]


def test_estimate(tmp_path):
    model = write_model("deepseek-v3", tmp_path / "model")
    result = ascend_compile("estimate", model, "-tp=2", "-ep", "--batches=8", "--json").json
    (step,) = result["batches"]
    assert result["versions"]["vllm-ascend"].startswith("0.30")
    assert step["baseline"]["launches"] > step["ours"]["launches"] > step["ours"]["replayed"] > 0
