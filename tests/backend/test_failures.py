"""A failure of the compiler costs a pass or a graph, on all ranks together, and never the model."""

import dataclasses
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from ascend_compile import ops
from ascend_compile.backend import pipeline
from ascend_compile.backend.compiler import Compiler
from ascend_compile.cache import Cache
from ascend_compile.checks.trial import DeviceFault, alone
from ascend_compile.devices.host.device import HostDevice
from ascend_compile.frontends.capture import fuser as capture_fusion
from ascend_compile.frontends.capture import leftovers, sampling
from ascend_compile.frontends.capture.fuser import CaptureFuser
from ascend_compile.options import Options
from ascend_compile.passes import driver
from ascend_compile.report import Report
from tests.frontends.capture.test_fuser import WEIGHT, WIDTH, Forward, kernel, norm
from tests.support.compiling import Block

ROWS = torch.randn(3, 64), torch.randn(3, 64)


@pytest.fixture
def crash_in_swiglu(monkeypatch):
    """Call it with a test of whether this rank is to crash."""
    commit = driver._commit

    def plant(applies=lambda: True):
        def crash(proposal, record, *args):
            return 1 / 0 if record.rule == "swiglu" and applies() else commit(proposal, record, *args)

        monkeypatch.setattr(driver, "_commit", crash)

    return plant


def test_a_pass_that_crashes_is_left_out_and_its_graph_is_saved(trial, crash_in_swiglu, caplog):
    crash_in_swiglu()
    outcome = trial(Block(), *ROWS, level=3)
    assert outcome.fused["add_rms_norm"] and not outcome.fused["swiglu"] and not outcome.why("compile")
    (saved,) = trial.dump.glob("crash_*")
    assert re.fullmatch(rf"the pass swiglu crashed with ZeroDivisionError.* {saved}", outcome.why("swiglu"))
    assert "Going on without swiglu" in caplog.text and "silu" in (saved / "dynamo_graph.py").read_text()
    assert json.loads((saved / "options.json").read_text())["options"]["level"] == 3


@pytest.mark.parametrize("part", ["lower", "kernel_checks", "peak_bytes"])
def test_a_graph_runs_unchanged_if_a_part_that_it_needs_crashes(trial, monkeypatch, part):
    monkeypatch.setattr(pipeline, part, lambda *args: 1 / 0)
    outcome = trial(Block(), *ROWS)
    (saved,) = trial.dump.glob("crash_*")
    assert not outcome.fused and str(saved) in outcome.why("compile")
    assert "ZeroDivisionError" in (saved / "traceback.txt").read_text()


def layer(x):
    kernel(y := F.silu(x) * x.flip(0))
    return norm(y)


@dataclasses.dataclass
class Rank:
    report: Report
    sizes_fused: int

    def count(self, rule):
        return self.report.count("fused", lambda remark: [remark.rule])[rule]

    def why(self, rule):
        return " ".join(r.reason for r in self.report.remarks if (r.rule, r.status) == (rule, "missed"))


@torch.inference_mode()
def plan(function, folder, agree=alone, device=None, cache=None):
    report = Report("host")
    compiler = Compiler(Options(dump_dir=folder), device or HostDevice(), report, cache, agree=agree)
    forwards = [Forward(function, n, lambda n: torch.randn(n, WIDTH)) for n in (2, 4, 7)]
    return Rank(report, len(CaptureFuser(compiler, agree).plan("the graphs", forwards, torch.nn.Module())))


def test_the_same_holds_at_capture(tmp_path, crash_in_swiglu):
    crash_in_swiglu()
    rank = plan(layer, tmp_path)
    assert (rank.sizes_fused, rank.count("rms_norm"), rank.count("swiglu")) == (3, 1, 0)
    (saved,) = tmp_path.glob("crash_*")
    assert str(saved) in rank.why("swiglu") and "silu" in (saved / "segment.txt").read_text()


@pytest.mark.parametrize(
    ("module", "part"),
    [(pipeline, "lower"), (capture_fusion, "write_script"), (sampling, "generalise"), (leftovers, "misses")],
)
def test_graphs_are_captured_unfused_if_a_part_that_they_need_crashes(tmp_path, monkeypatch, module, part):
    monkeypatch.setattr(module, part, lambda *args, **kwargs: 1 / 0)
    rank = plan(layer, tmp_path)
    (saved,) = tmp_path.glob("crash_*")
    assert rank.sizes_fused == 0 and str(saved) in rank.why("capture_fusion")


def on_two_ranks(work):
    """Each rank's result. They take turns to run, and one that waits alone breaks the barrier."""
    barrier, turn, findings = threading.Barrier(2, timeout=60), threading.Lock(), [None, None]

    def rank(i):
        def agree(finding):
            findings[i] = finding
            turn.release()
            try:
                barrier.wait()
                first = next(filter(None, findings), None)
                barrier.wait()
            finally:
                turn.acquire()
            return first

        threading.current_thread().name = f"rank {i}"
        try:
            with turn:
                result = work(i, agree)
                assert agree(None) is None
                return result
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(rank, range(2)))


def is_the_second_rank():
    return threading.current_thread().name == "rank 1"


def test_ranks_whose_ops_differ_agree_equally_often(tmp_path):
    def with_a_bias(x):
        kernel(y := norm(layer(x) + WEIGHT))
        return F.gelu(y) * x

    first, second = on_two_ranks(lambda i, agree: plan([with_a_bias, layer][i], tmp_path, agree))
    assert (first.sizes_fused, second.sizes_fused, first.count("geglu"), second.count("geglu")) == (
        3,
        3,
        1,
        0,
    )


def test_a_pass_that_crashes_on_one_rank_is_left_out_on_both(tmp_path, crash_in_swiglu):
    crash_in_swiglu(is_the_second_rank)
    for rank in on_two_ranks(lambda i, agree: plan(layer, tmp_path, agree)):
        assert (rank.sizes_fused, rank.count("rms_norm"), rank.count("swiglu")) == (3, 1, 0)
        assert "crashed with ZeroDivisionError" in rank.why("swiglu")


@pytest.mark.parametrize(
    ("module", "part"), [(pipeline, "lower"), (sampling, "generalise"), (leftovers, "misses")]
)
def test_graphs_that_one_rank_cannot_compile_are_unfused_on_both(tmp_path, monkeypatch, module, part):
    original = getattr(module, part)
    monkeypatch.setattr(module, part, lambda *args: 1 / 0 if is_the_second_rank() else original(*args))
    assert [rank.sizes_fused for rank in on_two_ranks(lambda i, agree: plan(layer, tmp_path, agree))] == [
        0,
        0,
    ]


def with_swiglu(run):
    device = HostDevice()
    device.kernels = [dataclasses.replace(k, run=run) if k.op is ops.swiglu else k for k in device.kernels]
    return device


def test_a_kernel_that_is_wrong_on_one_rank_is_left_out_on_both(tmp_path):
    devices = [None, with_swiglu(lambda x, up: (x * up,))]
    for rank in on_two_ranks(lambda i, agree: plan(layer, tmp_path, agree, devices[i])):
        assert (rank.sizes_fused, rank.count("swiglu")) == (3, 0) and "self-check" in rank.why("swiglu")


def test_after_a_kernel_faults_the_device_the_next_start_leaves_it_out(tmp_path):
    def start():
        def faulting(x, up):
            if type(x) is torch.Tensor:
                device.synchronize = lambda: 1 / 0
            return (F.silu(x) * up,)

        device = with_swiglu(faulting)
        return plan(layer, tmp_path, device=device, cache=Cache(tmp_path, "model", {}))

    with pytest.raises(DeviceFault, match=r"faulted the device.*Start again"):
        start()
    rank = start()
    assert rank.sizes_fused == 3 and re.search("faulted the device.*Delete .*verdict", rank.why("swiglu"))
