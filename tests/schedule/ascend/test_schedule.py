"""A second stream and prefetches on the simulated NPU, with late streams and poisoned memory."""

import os
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from ascend_compile.cache import Cache
from ascend_compile.checks.replay import Snapshot
from ascend_compile.devices.ascend.device import AscendDevice
from ascend_compile.frontends.capture import tuning
from ascend_compile.graph_capture.observer import storage_id
from ascend_compile.options import SelfCheck
from ascend_compile.schedule.scheduler import Scheduler
from ascend_compile.schedule.step import Call, Prefetch, Schedule, Spot
from tests.support.guessing import WIDTH, Captured, Forward, kernel, opaque

SIZES, WIDE = (6, 8), 2048
BOTH = frozenset({"overlap", "prefetch"})


class Layers(torch.nn.Module):
    """Each has a branch of vector kernels, and a matmul that does not need it."""

    def __init__(self):
        super().__init__()
        shapes = (WIDE, WIDTH), (WIDE, WIDE), (WIDE, WIDE)
        self.weights = torch.nn.ParameterList(torch.randn(shape).npu() / shape[1] ** 0.5 for shape in shapes)
        self.last = torch.nn.Parameter(torch.randn(12 * WIDE, WIDE).npu() / WIDE**0.5)

    def forward(self, x):
        x = F.linear(x, self.weights[0])
        for weight in self.weights[1:]:
            routed = opaque(x.repeat(1, 16).cumsum(-1).sin().cumsum(-1))[:, :WIDE]
            kernel(lambda routed=routed: routed.mul_(0.01), routed)
            x = F.linear(x, weight).tanh() + routed
        return F.linear(x.cumsum(-1).sin(), self.last)


def captured(model=None, function=None, **options):
    model, device = model or Layers(), AscendDevice("A2", torch.device("npu", 0))
    options = {"self_check": True, "disable": frozenset({"generate"})} | options
    with mock.patch.object(tuning, "_SHARES", (1.0, 1.0)):
        return Captured(device, function or model, SIZES, model=model, **options)


def sealed(function):
    """Our test's opaque op writes to nothing else, which only a library of kernels can promise."""
    return mock.patch("ascend_compile.vendor.table.SEALED_LIBRARIES", ("aten", "guess_test"))(function)


def remarks(done, status):
    return {
        each.rule: each.reason for each in done.report.remarks if each.status == status and each.rule in BOTH
    }


@sealed
def test_both_rules_win_their_race_and_change_no_result(simulated):
    with mock.patch.dict(os.environ, NULL_NPU_LATE="0"):  # a late prefetch comes after its matmul
        done = captured()
    done.assert_right()
    assert remarks(done, "fused").keys() == BOTH, done.report.timings
    assert all(each.kernel_us < each.original_us for each in done.report.timings[:2])


@sealed
def test_a_race_copies_only_what_its_batch_can_change_of_a_cache(simulated):
    """A real cache fills the device."""
    model, cache, copied = Layers(), torch.zeros(1000, WIDTH).npu(), []

    def forward(x):
        cache.add_(1)
        return model(x)

    def visible(self, tensor):
        return tensor[:1] if storage_id(tensor) == storage_id(cache) else tensor

    def snapshot(tensors):
        copied.extend(len(x) for x in tensors.values() if x.data_ptr() == cache.data_ptr())
        return Snapshot(tensors)

    with mock.patch.object(Forward, "visible", visible), mock.patch.object(tuning, "Snapshot", snapshot):
        captured(model, forward, self_check=SelfCheck.TIME, enable=frozenset({"prefetch"}))
    assert set(copied) == {1}


@sealed
def test_a_rule_that_loses_is_off_with_both_times_and_a_restart_chooses_alike(simulated, tmp_path):
    model, only = Layers(), frozenset({"generate", "overlap"})
    with mock.patch.dict(os.environ, NULL_NPU_SLOW="aclrtCmoAsync=20", NULL_NPU_LATE="0"):
        first = captured(model, disable=only, cache=Cache(tmp_path, "layers", {}))
    again = captured(model, disable=only, cache=Cache(tmp_path, "layers", {}))
    assert not remarks(first, "fused") and "ms against" in remarks(first, "missed")["prefetch"]
    assert remarks(again, "missed") == remarks(first, "missed")
    again.assert_right()


@sealed
def test_a_dropped_wait_is_caught(simulated):
    def forget(scheduler):
        scheduler._reads, scheduler._writes = set(), set()

    def finish(scheduler, original=Scheduler.finish):
        scheduler._own.wait_stream(scheduler._second) if scheduler._results else None
        original(scheduler)

    with mock.patch.object(Scheduler, "_join", forget), mock.patch.object(Scheduler, "finish", finish):
        done = captured()
    assert "failed its self-check: its error is" in remarks(done, "missed")["overlap"]
    done.assert_right()


def moved_by(schedule_of, function):
    """Forces a schedule, demands the right result, and names the launches that took the second stream."""

    def schedule(tuner, model):
        return schedule_of([launch.spot for launch in tuner._listen(model).launches])

    counted = mock.patch.object(
        Scheduler, "_on_the_second_stream", autospec=True, side_effect=Scheduler._on_the_second_stream
    )
    with mock.patch.object(tuning.Tuner, "schedule", schedule), counted as moved:
        captured(torch.nn.Module(), function).assert_right()
    return [call.args[1].spot for call in moved.call_args_list]


@pytest.mark.parametrize("seed", range(6))
@sealed
def test_any_schedule_at_all_gives_the_right_result(simulated, seed):
    """The function updates, frees and reuses memory, which a careless second stream would trip over."""
    rng, weight = random.Random(seed), torch.randn(WIDTH, WIDTH).npu() / 6
    program = [(rng.randrange(6), rng.random(), rng.random()) for _ in range(60)]

    def function(x):
        live = [x.sin(), x.cos(), x * 0.5]
        for choice, first, second in program:
            a, b = (live[int(each * len(live))] for each in (first, second))
            if choice == 0:
                kernel(lambda a=a: a.mul_(-0.5), a)
            elif choice == 1:
                a.add_(b.tanh())
            else:
                live.append([opaque, torch.sin, weight.__rmatmul__, b.sub][choice - 2](a).tanh())
                live.pop(int(second * 3))
        return torch.cat(live)

    def any_schedule(spots):
        forks, moved = ({each for each in spots if rng.random() < share} for share in (0.15, 0.7))
        return Schedule(forks, moved, {rng.choice(spots): [Prefetch(weight, 512)]}, saved_us=1)

    assert len(moved_by(any_schedule, function)) > 3


@sealed
def test_a_launch_neither_runs_ahead_of_its_input_nor_loses_it_to_an_update(simulated):
    def function(x):
        before = x.sin()
        after = x.exp()
        needs_after, needs_before = after.cos(), before.cos()
        before.mul_(3)
        return needs_after + needs_before + before

    def careless(spots):
        def named(*kernels):
            return {each for each in spots if each.kernel.removeprefix("aten::") in kernels}

        return Schedule(named("exp"), named("cos"), {}, saved_us=1)

    assert {(each.kernel, each.number) for each in moved_by(careless, function)} == {("aten::cos", 2)}


def test_a_moved_launch_keeps_its_input_from_the_allocator(simulated):
    """Python drops the input, and the forward's own stream would then be given its memory."""
    x, fork, moved = torch.randn(64, WIDTH).npu(), Spot(0, "aten::neg", 1), Spot(0, "aten::cos", 1)
    scheduler = Scheduler(Schedule({fork}, {moved}), AscendDevice("A2", x.device))
    held = [x.sin()]
    scheduler.launch(Call(fork, [x], [], True), x.neg)
    result = scheduler.launch(Call(moved, held[:], [], True), held[0].cos)
    held.clear()
    _later = [torch.ones_like(x) for _ in range(4)]
    torch.npu.current_stream().synchronize()
    scheduler.finish()
    torch.testing.assert_close(result.cpu(), x.cpu().sin().cos())
