"""`torch.compile` on NPU tensors, with torch_npu alone."""

import sys

import pytest
import torch

from tests.compiling import Block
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
