"""Fusion at capture's guesses on the simulated NPU, whose streams run as late as they may."""

import contextlib
import functools
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ascend_compile.devices.ascend.device import AscendDevice
from ascend_compile.frontends.capture.following.pointers import makes_pointers
from ascend_compile.platform.ascend import fences
from ascend_compile.platform.patching import applied
from tests.codegen.ascend.generating import load_the_vendors_ops
from tests.support.guessing import NAMES, SIZES, WIDTH, WITH_A_FLOAT, Captured, opaque, random_forward


def captured(function, *args, **how):
    load_the_vendors_ops()
    device = AscendDevice("A2", torch.device("npu", 0))
    return Captured(device, function, *args, fencing=lambda: applied(fences.PATCHES), **how)


def weight():
    return torch.nn.Parameter(torch.linspace(0.5, 1.5, WIDTH).npu(), requires_grad=False)


def block(x):
    return F.silu(x) * x + x


def by_event(make):
    def order(first, then):
        event = make()
        event.record(first)
        return lambda: event.wait(then)

    return order


def by_stream(first, then):
    plain = torch.Stream(then.stream_id, then.device_index, then.device_type)
    plain.wait_stream(first)
    return lambda: None


def unseen(first, then):
    """C calls C here, as in an extension, and Python's hook hears nothing."""
    event = torch.Event("npu")
    functools.partial(event.record, first)()
    return functools.partial(event.wait, then)


@contextlib.contextmanager
def set_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    yield
    torch.accelerator.set_stream(before)


def forked(order, enter=lambda stream: torch.npu.stream(stream), only=None):
    side = torch.npu.Stream()

    def forward(x):
        main, y = torch.npu.current_stream(), block(x)
        if only and len(x) != only:
            return block(y * 2) + block(x * 3)
        wait = order(main, side)
        w = x * 3
        with enter(side):
            wait()
            z = block(y * 2)
            wait = order(side, main)
        meanwhile = block(w)
        wait()
        return z + meanwhile

    return forward


ORDERS = {
    "torch.npu.Event": lambda: forked(by_event(torch.npu.Event)),
    "torch.Event": lambda: forked(by_event(lambda: torch.Event("npu"))),
    "torch.Stream": lambda: forked(
        by_stream, lambda s: torch.Stream(s.stream_id, s.device_index, s.device_type)
    ),
    "torch.accelerator": lambda: forked(by_event(torch.npu.Event), set_stream),
}


@pytest.mark.parametrize("name", ORDERS)
def test_every_way_to_order_streams_stays_fused(simulated, name):
    assert not captured(ORDERS[name](), (2, 4, 8)).assert_right().departures


def test_a_cache_is_read_through_an_older_view_after_it_is_written(simulated):
    k, v = (torch.zeros(4, 16, 1, WIDTH).half().npu() for _ in "kv")
    slots = torch.arange(64, dtype=torch.int32).npu()

    def forward(x):
        flat, rows = k.view(-1, WIDTH), slots[: len(x)]
        new = (opaque(x) * 2).half().view(-1, 1, WIDTH)
        torch.ops.npu.npu_scatter_pa_kv_cache(new, new, k, v, rows, cache_mode="Norm")
        return F.embedding(rows, flat) * 2

    fused = captured(forward, (2, 4, 8), state=(k, v), self_check=True).assert_right()
    kernels = {remark.kernel for remark in fused.report.remarks if remark.rule == "generate"} - {None}
    assert kernels and not [name for name in kernels if "cache" in name and "lookup" in name]


def test_an_ordering_call_that_we_cannot_see_costs_fusion(simulated):
    fused = captured(forked(unseen), (2, 4)).assert_right(unfused=(2, 4))
    assert "we saw no call that orders the two streams" in fused.refusals


def test_a_join_that_we_cannot_see_costs_fusion(simulated):
    side, count = torch.npu.Stream(), torch.zeros(WIDTH).npu()

    def forward(x):
        side.wait_stream(main := torch.npu.current_stream())
        with torch.npu.stream(side):
            count.add_(1)
            unseen(side, main)()
        return block(x)

    assert "leaves work on another stream" in captured(forward, (2,), [count]).assert_right([2]).refusals


def test_a_side_stream_only_at_a_size_between(simulated):
    assert captured(forked(unseen, only=6)).assert_right(unfused=[6]).departures.keys() == {6}


def test_a_profiler_keeps_its_hook(simulated):
    sys.setprofile(hook := lambda *event: None)
    try:
        fused = captured(ORDERS["torch.Event"](), (2,))
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
    fused.assert_right(unfused=[2])


def test_work_that_overlaps_a_collective_is_launched_before_the_wait(simulated):
    group, seen = dist.ProcessGroupGloo(dist.HashStore(), 0, 1), []

    def forward(x):
        work = group.allreduce([torch.ones(1)])
        y = block(x)
        work.wait()
        seen.append(y.data_ptr())  # which raises until `y` is real
        return y * 2

    captured(forward, (2,)).assert_right()
    assert all(seen)


@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_that_python_keeps_under_any_name(simulated, name):
    """Unlike on the host, no mode sees `.data` here."""

    def keeping(sizes):
        def forward(x):
            gate = F.silu(x)
            kept = [NAMES[name](gate)] if len(x) in sizes else []
            return gate * x, kept

        return captured(forward).assert_right()

    assert not keeping(SIZES).departures and keeping([6]).departures.keys() == {6}


def test_a_tensor_that_is_read_and_written_through_its_data(simulated):
    def forward(x):
        y = x * 2
        y.data.add_(1)
        return block(y) + y.data

    assert not captured(forward, (2, 4, 8)).assert_right().departures


def test_a_triton_kernel_that_makes_pointers_may_write_anywhere():
    import triton
    import triton.language as tl

    @triton.jit
    def plain(x):
        tl.store(x, 1.0)

    @triton.jit
    def through_a_table(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)

    caller = eval("lambda table: helper(table)", {"helper": through_a_table})
    assert [*map(makes_pointers, (plain, through_a_table, caller))] == [False, True, True]


def test_the_vendors_shape_rule_for_a_cache_write_spares_the_sizes_between(simulated):
    def ones(*shape):
        return torch.ones(shape, dtype=torch.bfloat16).npu()

    gamma, turns, caches = ones(512), ones(24, 1, 1, 64), [ones(1, 128, 1, 64), ones(1, 128, 1, 512)]
    slots = torch.arange(24).npu()

    def forward(x):
        kv, turn = x.bfloat16().repeat(1, 18).view(-1, 1, 1, 576), turns[: len(x)]
        torch.ops.npu.npu_kv_rmsnorm_rope_cache(
            kv, gamma, turn, turn, slots[: len(x)], *caches, cache_mode="PA"
        )
        return x * 2

    assert len(captured(forward, state=caches).assert_right().rehearsed) == 5


def test_one_row_fewer_and_a_float_get_one_generated_kernel_for_every_size(simulated):
    def forward(x):
        return opaque(block(x[:-1])) * len(x) ** -0.5

    fused = captured(forward, range(2, 30, 3), self_check=True).assert_right()
    assert (fused.report.segments, len(fused.rehearsed), fused.count("generate")) == (2, 5, 1)


def test_no_rule_takes_a_free_float_for_a_tensor_or_a_constant(simulated):
    w = weight()

    def forward(x):
        return [opaque(function(x, w, 1 + 1 / len(x))) for function in WITH_A_FLOAT.values()]

    assert captured(forward, (2, 4, 8), self_check=True).assert_right().report.segments == len(WITH_A_FLOAT)


@pytest.mark.parametrize(
    "seed", [*range(200, 204), *(pytest.param(n, marks=pytest.mark.slow) for n in range(204, 240))]
)
def test_random_forwards_replay_as_they_run(simulated, seed):
    state = torch.randn(WIDTH).npu()
    captured(random_forward(seed, state, weight()), state=[state]).assert_right_and_mostly_fused()
