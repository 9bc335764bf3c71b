"""`check=true` on the simulated NPU, in bf16, with fusion at capture and generated kernels."""

import pytest

from ascend_compile.checks.replay import CheckFailure
from tests.support.compiling import Outcome
from tests.support.engines import PROMPTS, failing, report_in
from tests.support.fused_checks import SIZES, explained, wrong_segment
from tools.forked import run_forked
from tools.host import generate
from tools.null_npu.checkpoints import write_checkpoint
from tools.null_npu.engine import SIMULATED, start

pytestmark = pytest.mark.slow


def serve_checked(folder, name, scenario, breakable):
    env = {**SIMULATED, "VLLM_USE_BREAKABLE_CUDAGRAPH": str(int(breakable))}
    return run_forked(_serve, folder, name, scenario, env=env).result


def _serve(folder, name, scenario):
    model = write_checkpoint(name, folder / "model", num_hidden_layers=2)
    return scenario(start(folder, model, options={"check": True}, compilation_config=SIZES))


def explain_each_replay(llm):
    with explained() as graphs:
        generate(llm, PROMPTS, 4)
    return {name.split()[1] for name in graphs}


@pytest.mark.parametrize(
    ("name", "breakable"),
    [("qwen3-w8a8", True), ("qwen3-moe", False), ("deepseek-v3", True), ("llama", False)],
)
def test_a_right_engine_has_no_findings(tmp_path, name, breakable):
    modes = serve_checked(tmp_path, name, explain_each_replay, breakable)
    assert modes == ({"FULL", "PIECEWISE"} if breakable else {"FULL"})
    assert "captured without" not in Outcome(report_in(tmp_path)).why("capture_fusion")


def plant_a_wrong_segment(llm):
    with wrong_segment(llm, "FULL"), failing(llm, CheckFailure, "The FULL graph .*a wrong rule or kernel"):
        generate(llm, [[3] * 9], 2)


def test_a_segment_that_went_wrong_after_the_self_check(tmp_path):
    serve_checked(tmp_path, "qwen3", plant_a_wrong_segment, breakable=False)


def skip_the_update_of_attention(llm):
    from vllm_ascend.compilation.updatable_graph import GraphUpdateTask

    GraphUpdateTask.bind = lambda task, params: task
    with failing(llm, CheckFailure, "The FULL graph .*differs from an eager run"):
        generate(llm, PROMPTS, 2)


def test_attention_that_replays_with_the_lengths_of_its_capture(tmp_path):
    serve_checked(tmp_path, "qwen3", skip_the_update_of_attention, breakable=False)
