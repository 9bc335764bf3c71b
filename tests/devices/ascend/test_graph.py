"""`torch.compile` on NPU tensors, with torch_npu alone."""

import gc
import sys

import pytest
import torch

from ascend_compile.frontends.dynamo import torch_compile
from tests.support.compiling import Block, Trial, assert_same, assert_same_memory, rms
from tools.null_npu.log import LaunchLog


@pytest.fixture
def run(trial, monkeypatch):
    @torch.no_grad()
    def run(**options):
        model, x = Block().bfloat16().npu(), torch.randn(3, 64).bfloat16()
        compiled, args = trial.compile(model, **options), (x.npu(), x.npu())
        monkeypatch.setenv("NULL_NPU_LOG", str(trial.folder))
        assert [compiled(*args)[0].shape for _ in range(4)] == [(3, 64)] * 4
        return LaunchLog.read(trial.folder)

    return run


def test_our_kernels_are_captured_and_replayed(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_ascend", None)
    log = run(self_check=False)
    assert log.piecewise_graphs() == [["Adds", "AddRmsNorm", "Matmul", "SwiGlu", "Addmm"]]
    assert log.lines.count("aclmdlRIExecuteAsync") == 3


def test_a_failed_capture_leaves_advice_and_runs_uncaptured(run, trial, monkeypatch):
    monkeypatch.setenv("NULL_NPU_MAX_GRAPHS", "0")
    assert run(self_check=False).lines.count("aclnnSwiGlu") == 4
    assert "no streams left" in trial.outcome.why("capture")


def test_a_missing_torchair_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu.dynamo", None)
    with pytest.raises(Exception, match="torchair could not be imported"):
        run(self_check=False, executor="torchair")


def test_ge_is_given_only_ops_that_torchair_can_convert(trial, monkeypatch):
    """The stand-in has no GE, so this is as far as it reaches."""

    def layers(x, w):
        gate, up = rms(x + x, w).chunk(2, -1)
        return torch.nn.functional.gelu(gate) * up, torch.nn.functional.layer_norm(x + x, [64], w, w)

    given, args = [], (torch.ones(4, 64).half().npu(), torch.ones(64).half().npu())
    hand_over = torch_compile.run_with_torchair
    monkeypatch.setattr(torch_compile, "run_with_torchair", lambda *x: given.append(x[0]) or hand_over(*x))
    with pytest.raises(Exception, match="torchair failed to"), torch.no_grad():
        trial.compile(layers, executor="torchair", self_check="trust")(*args)
    from torchair._ge_concrete_graph.fx2ge_converter import _get_converter

    nodes = given[0].compilation.module.graph.nodes
    vendors = [node.target for node in nodes if getattr(node.target, "namespace", "") == "npu"]
    assert torch.ops.npu.npu_add_rms_norm.default in vendors and all(map(_get_converter, vendors))


def small_layer(x):
    return rms(x, x[0]).sin()


def follows_eager(compiled, function, device="npu", rows=4):
    for x in torch.randn(4, rows, 64):
        assert_same(compiled(x.to(device)).cpu(), function(x))


def test_tensors_on_another_card_are_captured_there(simulated, tmp_path):
    trial = Trial(tmp_path)
    torch._dynamo.reset()
    torch.npu.set_device(0)
    follows_eager(trial.compile(small_layer), small_layer, "npu:1")
    assert trial.outcome.report["graphs"] and not trial.outcome.why("capture")


@pytest.mark.parametrize("warm_ups", [0, 1, 3])
def test_the_callers_own_capture_holds_our_kernels(simulated, tmp_path, warm_ups):
    torch._dynamo.reset()
    compiled, x, graph = Trial(tmp_path).compile(small_layer), torch.ones(4, 64).npu(), torch.npu.NPUGraph()
    for _ in range(warm_ups):
        compiled(x)
    with torch.npu.graph(graph):
        y = compiled(x)
    x.copy_(fresh := torch.randn(4, 64))
    graph.replay()
    assert_same(y.cpu(), small_layer(fresh))


def test_a_capture_after_every_graph_was_evicted(simulated, tmp_path):
    trial = Trial(tmp_path)
    torch._dynamo.reset()
    compiled = trial.compile(small_layer, dynamic=True, max_graphs=1)
    for rows in 4, 5:
        follows_eager(compiled, small_layer, rows=rows)
        gc.collect()
    assert len(trial.outcome.report["graphs"]) == 2 and not trial.outcome.why("capture")


def test_a_stream_switch_is_not_dropped(simulated, tmp_path):
    side, trial = torch.npu.Stream(), Trial(tmp_path)

    def on_the_side(x):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = small_layer(x)
        torch.npu.current_stream().wait_stream(side)
        return y + 1

    torch._dynamo.reset()
    follows_eager(trial.compile(on_the_side), lambda x: small_layer(x) + 1)
    assert "a mode or a stream" in trial.outcome.why("compile")


def test_a_replayed_result_keeps_its_strides_and_its_offset(simulated, tmp_path):
    def views(x):
        return (x[0] + 1).expand(9, 64), (x * 2)[1:, ::3], (x * 3).t()

    torch._dynamo.reset()
    trial = Trial(tmp_path)
    compiled = trial.compile(views)
    for x in (x.npu() for x in torch.randn(4, 4, 64)):
        got, want = compiled(x), views(x)
        assert_same([each.cpu() for each in got], [each.cpu() for each in want])
        assert_same_memory(got, want)
    assert trial.outcome.report["graphs"]


def test_a_function_that_writes_to_fresh_inputs_says_why_it_has_no_graph(simulated, tmp_path):
    def overwrite(x, mask, rows):
        x[mask] = rows
        return x * 2

    torch._dynamo.reset()
    trial = Trial(tmp_path)
    compiled, mask, rows = trial.compile(overwrite), torch.tensor([True, False]).npu(), torch.ones(1, 2).npu()
    for x in [torch.zeros(2, 2).npu() for _ in range(3)]:
        assert compiled(x, mask, rows).tolist() == [[2, 2], [0, 0]]
    assert not trial.outcome.report["graphs"] and "at a new address" in trial.outcome.why("capture")


def test_outside_vllm_an_index_past_the_table_is_left_to_torchs_own_kernel(simulated, trial):
    table, look_up = (
        torch.randn(8, 64).npu(),
        lambda index, table: torch.nn.functional.embedding(index, table) * 2 + 1,
    )
    compiled = trial.compile(lambda *args: look_up(*args).sigmoid() * 3, level=3)
    compiled(torch.tensor([1, 7, 2]).npu(), table)
    assert "nothing bounds its index" in trial.outcome.why("generate")
    with pytest.raises((RuntimeError, IndexError)):
        compiled(torch.tensor([1, 8, 2]).npu(), table).cpu()


def test_a_graph_may_hold_a_copy_into_pinned_memory(simulated):
    from ascend_compile.devices.ascend.graph import AclGraphPool

    x, pinned = torch.ones(8).npu(), torch.zeros(8).pin_memory()
    with AclGraphPool(x.device).capture() as graph:
        pinned.copy_(x * 2, non_blocking=True)
    x.fill_(3)
    graph.replay()
    torch.npu.synchronize()
    assert pinned.tolist() == [6] * 8
