"""The simulated NPU is as strict as a device. Each test runs in a process that has one."""

import contextlib
import os
from pathlib import Path

import pytest
import torch

from ascend_compile.timing.chips import CHIPS, launch_us
from ascend_compile.timing.work import Work
from tools.null_npu.log import LaunchLog, kernels


def on_npu(*shape):
    return torch.randn(shape).bfloat16().npu()


def launches_of(action):
    folder = Path(os.environ["NULL_NPU_LOG"])
    before = len(LaunchLog.read(folder).lines)
    action()
    return kernels(LaunchLog.read(folder).lines[before:])


@contextlib.contextmanager
def capturing():
    graph = torch.npu.NPUGraph()
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin()
        try:
            yield graph
        finally:
            graph.capture_end()


def test_a_capture_computes_nothing_and_freezes_addresses_and_scalars(simulated):
    x, y, scale = torch.ones(4).npu(), torch.zeros(4).npu(), [2.0]
    torch.npu.synchronize()
    with capturing() as graph:
        y.copy_(x * scale[0])
    assert y.tolist() == [0] * 4
    old, x, scale[0] = x, torch.full((4,), 5.0).npu(), 7.0
    old.fill_(3)
    graph.replay()
    assert y.tolist() == [6] * 4


def test_a_capture_refuses_a_wait_and_a_replay(simulated):
    x = torch.ones(4).npu()
    with capturing() as inner:
        x.add_(1)
    for refused in lambda: torch.npu.current_stream().synchronize(), inner.replay:
        with capturing(), pytest.raises(RuntimeError, match="107027"):
            refused()


@pytest.mark.parametrize(("waits", "seen"), [(True, 1), (False, 0)])
def test_a_missing_wait_shows(simulated, waits, seen):
    x, side = torch.zeros(4).npu(), torch.npu.Stream()
    torch.npu.synchronize()
    with torch.npu.stream(side):
        x.add_(1)
    if waits:
        torch.npu.current_stream().wait_stream(side)
    assert (x + 0).tolist() == [seen] * 4
    torch.npu.synchronize()


def test_fresh_memory_is_poisoned(simulated):
    torch.npu.empty_cache()
    assert torch.empty(8 << 20, device="npu")[-4:].cpu().isnan().all()


def test_a_kernel_with_no_reference_fails_by_name(simulated):
    with pytest.raises(RuntimeError, match="aclnnErfinv has no reference"):
        torch.ones(4).npu().erfinv()


def test_a_reference_refuses_what_the_vendors_kernel_misreads(simulated):
    def rotate(positions):
        q, k, table = on_npu(5, 256), on_npu(5, 128), on_npu(16, 128)
        rotated, _ = torch.ops.npu.npu_mrope(positions, q, k, table, 128, mrope_section=[16, 24, 24])
        torch.npu.synchronize()
        return rotated.cpu()

    positions = torch.randint(16, (3, 8)).npu()[:, :5]
    assert rotate(positions.contiguous()).isfinite().all()
    with pytest.raises(RuntimeError, match="positions"):
        rotate(positions)


def test_the_clock_is_the_time_model(simulated):
    def microseconds(action):
        start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
        start.record()
        action()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end)

    x = on_npu(1000, 1000)
    negation, product = Work("elementwise", 4e6), Work("matmul", 6e6, flops=2e9)
    for action, works in (lambda: x.neg().neg(), [negation] * 2), (lambda: x @ x, [product]):
        assert microseconds(action) == pytest.approx(sum(launch_us(w, CHIPS["A2"]) for w in works), abs=0.1)


def test_launches_are_counted_as_cann_makes_them(simulated):
    x = on_npu(4, 8)
    assert launches_of(lambda: x.copy_(x[:])) == []
    assert launches_of(lambda: x[:, :4].neg()) == ["cann:Copy", "Neg"]
    assert launches_of(lambda: x @ x.t()) == launches_of(lambda: x[:, :4].contiguous() @ x)[1:]
