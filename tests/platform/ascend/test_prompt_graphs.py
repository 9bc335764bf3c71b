"""The graphs for steps with a prompt: fused at capture, and used only where they beat running without."""

import re

from tests.platform.ascend.tokens.test_tokens import assert_right
from tests.support.compiling import Outcome
from tests.support.engines import report_in
from tests.support.simulated import plain, serve_and_judge
from tests.support.workloads import slow
from tools.null_npu.engine import run_engine

TIMED = {"self_check": "time"}
SLOW_DEVICE = {"NULL_NPU_SLOW": "*=50"}
TWO_LAYERS = {"config": {"num_hidden_layers": 2}}


def races(report):
    return [each for each in report["timings"] if each["rule"] == "prompt_graphs"]


def test_a_step_is_not_padded_where_the_device_is_faster_without(tmp_path):
    run = run_engine(tmp_path, "qwen3", SLOW_DEVICE, traffic=True, options=TIMED, **TWO_LAYERS)
    lost = [each for each in run.report["remarks"] if each["rule"] == "prompt_graphs"]
    unpadded = {n for each in lost for n in range(each["tokens"][0], each["tokens"][1] + 1)}
    assert run.served.sizes("NONE") and run.served.sizes("NONE") <= unpadded
    assert not unpadded & {1, 8, 64, 128, 192, 256} and not any(each["has_failed"] for each in lost)
    for each in races(run.report)[1:]:  # the first is of the largest graph against the fewest tokens
        assert (each["kernel_us"] > 1.01 * each["original_us"]) == (each["tokens"] in unpadded)
    assert re.search(
        r"Steps of 9 to \d+ tokens run without a graph, because the one for 64 takes", run.output
    )


@slow
def test_a_slow_cpu_keeps_every_graph(tmp_path):
    env = {**SLOW_DEVICE, "NULL_NPU_SLOW_CPU": "200"}
    run = run_engine(tmp_path, "qwen3", env, traffic=True, options=TIMED, **TWO_LAYERS)
    assert [(each["kernel"], each["tokens"]) for each in races(run.report)] == [
        ("the graphs for 256 tokens", 9)
    ]
    assert not run.served.sizes("NONE")


@slow
def test_enable_keeps_graphs_that_would_lose(tmp_path):
    options = {**TIMED, "enable": "prompt_graphs"}
    run = run_engine(tmp_path, "qwen3", SLOW_DEVICE, traffic=True, options=options, **TWO_LAYERS)
    assert not races(run.report) and not run.served.sizes("NONE")


@slow
def test_the_experts_are_fused_inside_the_pieces(tmp_path):
    def launches(is_on):
        run = run_engine(tmp_path / str(is_on), "deepseek-v3", options={"capture_fusion": is_on})
        return {x["tokens"]: x["launches"] for x in run.report["graphs"] if x["mode"] == "PIECEWISE"}

    fused, unfused = launches(True), launches(False)
    assert 192 in fused and all(fused[tokens] < unfused[tokens] for tokens in unfused)


def do_more_in_the_capture_of_one_size():
    from vllm_ascend.ops.fused_moe.moe_comm_method import MoECommMethod

    from ascend_compile.graph_capture.observer import active_observer

    original = MoECommMethod.fused_experts

    def fused_experts(self, fused_experts_input, *args, **kwargs):
        x = fused_experts_input.hidden_states
        if len(x) == 128 and (observer := active_observer()) and observer.capturing:
            x.neg()
        return original(self, fused_experts_input, *args, **kwargs)

    MoECommMethod.fused_experts = fused_experts


@slow
def test_pieces_that_leave_their_rehearsal_are_captured_again_unfused(tmp_path):
    served, verdict = serve_and_judge(
        tmp_path, plain("qwen3-moe"), prepare=do_more_in_the_capture_of_one_size
    )
    assert_right(verdict)
    why = Outcome(report_in(tmp_path / "auto")).why("capture_fusion")
    assert re.findall(r"the (\w+) graphs for (\d+) tokens are captured without", why) == [
        ("PIECEWISE", "128")
    ]
    assert {64, 128} <= served.sizes("PIECEWISE")
