"""What fusion at capture takes for granted, and how it finds out that it was wrong."""

import gc
import math
import sys

import pytest
import torch
import torch.nn.functional as F

from ascend_compile.devices.host.device import HostDevice
from ascend_compile.frontends.capture.following.follower import Treatment
from ascend_compile.frontends.capture.following.rehearsal import Rehearsal
from ascend_compile.frontends.capture.generalising import generalise
from ascend_compile.frontends.capture.record import Record, Ref, Step
from ascend_compile.frontends.capture.script import write_script
from ascend_compile.frontends.capture.trust import treatment_on
from tests.support.guessing import (
    NAMES,
    SIZES,
    WIDTH,
    WITH_A_FLOAT,
    Captured,
    kernel,
    opaque,
    random_forward,
    rms_norm,
)

WEIGHT = torch.nn.Parameter(torch.linspace(0.5, 1.5, WIDTH), requires_grad=False)
aten = torch.ops.aten


def norm(x):
    return rms_norm(x, WEIGHT)


def captured(function, *args, **how):
    return Captured(HostDevice(owns_weights=True), function, *args, **how)


# Shapes


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (even := (x * 2)[::2]).sum(0) / len(even),
        lambda x: x.sum(0) * len((x * 2).chunk(2)[0]),
        lambda x: x.sum(0) * len(F.avg_pool1d(x.t()[None], 2, ceil_mode=True).mT[0]),
        lambda x: x * (x * 2).chunk(2)[1].storage_offset(),
    ],
    ids=["every other row", "a chunk", "a tensor that nothing reads", "an offset"],
)
def test_a_size_whose_layouts_are_off_the_line_is_rehearsed(function):
    assert captured(function).assert_right().rehearsed == {2, 4, 6, 7, 8, 16, 24}


def test_an_op_with_no_shape_rule_has_every_size_rehearsed():
    def forward(x):
        return torch.histogram(x, bins=4, range=(-9.0, 9.0))[0] + aten.geqrf(x)[0].sum() * 0

    assert captured(forward).assert_right().rehearsed == {*SIZES}


@pytest.mark.parametrize("self_check", [True, False])
def test_python_reads_eagers_storage_offset(self_check):
    def forward(x):
        right = norm(x)[:, 8:]
        before = right.storage_offset()
        return opaque(right) * before + right.storage_offset(), right.as_strided((4,), (1,), before + 1) * 2

    assert not captured(forward, self_check=self_check).assert_right().departures


@pytest.mark.parametrize("change", [torch.Tensor.t_, lambda y: y.set_(y[1:])], ids=["transposed", "rebound"])
def test_a_tensor_that_changes_in_place_is_a_new_one(change):
    def forward(x):
        change(y := x * 2)
        return y.sin()

    record = rehearsed(forward)
    assert record.values[record.steps[-1].args[0].value].shape == forward(torch.ones(4, WIDTH)).shape


@torch.inference_mode()
def rehearsed(function):
    rehearsal, x = Rehearsal("cpu", treatment_on(HostDevice()), lambda *_: True, 4, ()), torch.ones(4, WIDTH)
    with rehearsal.following():
        result = function(x)  # noqa: F841 (kept, as a caller would)
    return rehearsal.record


# Writes


def layers(state, between):
    def forward(x):
        for _ in range(3):
            x = x * 0.5 + state.double().float()
            between(x)
        return x

    return forward


def test_work_is_repeated_after_an_op_that_may_find_its_input_by_itself():
    state, library = torch.zeros(WIDTH), torch.library.Library("guess_state", "DEF")
    library.define("advance(Tensor x) -> Tensor")
    library.impl("advance", lambda x: (state.add_(1), x.clone())[1], "CPU")
    fused = captured(layers(state, torch.ops.guess_state.advance), state=[state])
    assert fused.assert_right().count("repeated_work") == 0


def test_work_is_shared_across_compiled_kernels():
    assert treatment_on(HostDevice())(aten.bernoulli_.float) is Treatment.SEALED
    fused = captured(layers(torch.randn(WIDTH), lambda x: aten.bernoulli_(x[:1], 1.0)))
    assert fused.assert_right().count("repeated_work") == 4


@pytest.mark.parametrize("is_given", [True, False])
def test_a_fence_that_writes_the_input_of_shared_work_only_at_a_size_between(is_given):
    state = torch.zeros(WIDTH)

    def between(x):
        if len(x) != 6:
            return kernel()
        return kernel(lambda: state.add_(1), *[state] * is_given, is_sealed=is_given)

    assert captured(layers(state, between), state=[state]).assert_right().departures.keys() == {6}


def test_a_fence_that_writes_shared_work_only_at_a_size_between():
    state = torch.randn(WIDTH)

    def forward(x):
        for _ in range(3):
            cast = state.double()
            kernel(*[lambda cast=cast: cast.add_(1), cast] * (len(x) == 6))
            x = x + cast
        return x

    assert captured(forward).assert_right().departures.keys() == {6}


def test_two_inputs_that_share_memory_only_at_a_size_between():
    state, other = torch.randn(WIDTH), torch.zeros(WIDTH)
    alias = state[:]
    forward = layers(state, lambda x: ((alias if len(x) == 6 else other).add_(1), kernel()))
    assert captured(forward, state=[state, other]).assert_right().departures.keys() == {6}


@pytest.mark.parametrize(
    ("use", "weights"),
    [(lambda w: None, 1), (lambda w: kernel(lambda: None, w[:1]), 0), (lambda w: w.data[:1].mul_(1), 0)],
    ids=["read", "given to a fence", "written"],
)
def test_a_parameter_that_may_be_written_is_no_weight(use, weights):
    script = write_script(rehearsed(lambda x: (use(WEIGHT), x * WEIGHT)), True, True)
    assert len(script.parts[-1].segment.weights) == weights


# Kept tensors


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("sizes", [SIZES, (6,)], ids=["always", "at a size between"])
def test_a_tensor_that_python_keeps_under_any_name(name, sizes):
    def forward(x):
        gate = F.silu(x)
        kept = [NAMES[name](gate)] if len(x) in sizes else []
        return norm(gate * x), kept

    fused = captured(forward).assert_right()
    assert fused.count("rms_norm") and fused.departures.keys() == (set() if sizes == SIZES else {6})


def test_a_tensor_that_python_keeps_under_a_name_that_we_see_and_one_that_we_do_not():
    def forward(x):
        gate = F.silu(x)
        return gate * x, gate[1:], NAMES["a subclass"](gate)

    assert not captured(forward).assert_right().departures


def test_a_tensor_that_is_read_and_written_through_its_data():
    def forward(x):
        y = x * 2
        y.data.add_(1)
        return norm(y) + y.data

    assert captured(forward).assert_right().count("rms_norm")


def test_a_tensor_whose_data_is_rebound_between_two_uses():
    def forward(x):
        a, b = x * 2, x.sin()
        first = a + 1
        a.data = b
        b.add_(1)
        return first, a * 3

    captured(forward).assert_right()


def test_python_takes_a_storage():
    def forward(x):
        y, z = x * 2, x.sin()
        result = (y + z) * y.untyped_storage().nbytes()
        y.untyped_storage().resize_(0)
        return result

    record = rehearsed(forward)
    assert record.cuts == {0} and record.needs_watching
    assert sys.getprofile() is None


def test_garbage_that_is_not_yet_collected_keeps_nothing():
    def forward(x):
        gate = F.silu(x)
        if len(x) == 6:
            (circle := [gate]).append(circle)
        return gate * x

    gc.disable()
    try:
        assert not captured(forward).assert_right().departures
    finally:
        gc.enable()


def test_a_kernel_that_finds_a_fused_tensor_by_itself_at_a_size_between_costs_only_that_size():
    def forward(x):
        gate = F.silu(x)
        result = gate * x
        return kernel(lambda: gate + 1 if len(x) == 6 else x + 1), result

    assert "fused away at capture" in captured(forward).assert_right(unfused=[6]).departures[6]


# Equal values


@pytest.mark.parametrize(
    ("first", "second"), [(0.0, -0.0), (0, 0.0), (1, True), (1.0, True), (math.nan, math.nan)], ids=repr
)
def test_numbers_that_python_confuses(first, second):
    def use(x, number):
        return torch.ones(len(x), WIDTH).copysign(number), (x > 0) * number

    def forward(x):
        in_two_segments = use(x, first), kernel(), use(x, second), kernel()
        counts = WEIGHT > 1
        repeated = [
            x + (counts * number * 2).signbit() + WEIGHT.copysign(number) for number in (first, second)
        ]
        return in_two_segments[::2], repeated, use(x, second if len(x) == 6 else first)

    captured(forward).assert_right()


def test_a_float_zero_is_not_the_start_of_a_slice():
    def forward(x):
        buffer = torch.full((len(x[: len(x) // 2]), WIDTH), 0.0)
        buffer[:, :8] = x[: len(x) // 2, :8]
        return buffer * 0.5

    captured(forward, (2, 4, 8)).assert_right()


def test_a_reference_is_not_a_tuple_of_dimensions():
    def record(n):
        roll = Step(aten.roll.default, (Ref(0), (n,), (1,)), (), 0, Ref(1))
        return Record((n, n), [roll, Step(aten.view.default, (Ref(1), (n, 2, -1)), (), 0, Ref(2))])

    ((general, _),) = generalise([record(n) for n in (2, 4, 8)])
    assert type(general.steps[1].args[0]) is Ref


def test_a_fence_inside_an_autocast_region_leaves_the_ops_before_it_alone():
    square = torch.randn(WIDTH, WIDTH)

    def forward(x):
        y = x @ square
        with torch.autocast("cpu", torch.bfloat16):
            kernel()
        return y

    captured(forward).assert_right()


# Cost


@pytest.mark.parametrize(
    "function",
    [
        lambda x: norm(x[:-1]),
        lambda x: norm(x[1:] - x[:-1]),
        lambda x: norm(F.pad(x, (0, 0, 0, 50 - len(x)))[len(x) :] + 1),
        lambda x: norm(x * len(x) ** -0.5).clamp(max=1 / len(x)),
        lambda x: norm(torch.add(x, torch.full_like(x, 1 / len(x)), alpha=len(x) / 3)),
        lambda x: F.silu(x) * (1 / len(x)) + x * 2,
    ],
    ids=["one row fewer", "differences", "padding", "a float", "a fill", "a scale"],
)
def test_one_plan_serves_every_size(function):
    fused = captured(function, range(2, 42, 3)).assert_right()
    assert (fused.report.segments, len(fused.rehearsed), fused.departures) == (1, 5, {})


@pytest.mark.parametrize("name", WITH_A_FLOAT)
def test_no_rule_takes_a_free_float_for_a_tensor_or_a_constant(name):
    fused = captured(lambda x: WITH_A_FLOAT[name](x, WEIGHT, 1 + 1 / len(x)), self_check=True)
    assert fused.assert_right().report.segments == 1


def test_odd_and_even_sizes_get_one_plan_each():
    assert captured(lambda x: norm(x[::2]), range(4, 24)).assert_right().report.segments == 2


def test_a_float_that_sets_a_shape_is_not_left_free():
    captured(lambda x: x.sum() * len(torch.arange(0, 1, 1 / len(x)))).assert_right()


# Random forwards


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 200))]
)
def test_random_forwards_replay_as_they_run(seed):
    state = torch.randn(WIDTH)
    forward = random_forward(seed, state, WEIGHT)
    captured(forward, state=[state], level=1 + seed % 3).assert_right_and_mostly_fused()
