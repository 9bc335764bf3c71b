"""Arithmetic on a weight runs inside the kernel that reads it, or at the start of each step."""

import contextlib
import itertools

import pytest
import torch

from ascend_compile.backend.hoisted import HoistedValues
from ascend_compile.passes.folds import Hoisted, Stage
from tests.codegen.ascend.generating import compile_for_npu, npu, on_cpu, on_npu, rows, swiglu_quant, weight
from tests.support.compiling import assert_same

GENERATED = "ascend_compile::rows"
LIBRARY = torch.library.Library("folds_test", "DEF")
LIBRARY.define("refill(Tensor(a!) x) -> ()")
LIBRARY.impl("refill", lambda x: [None, *(each.neg_() for each in OFFLOADED)][0], "PrivateUse1")
torch.library.register_fake("folds_test::refill", lambda x: None, lib=LIBRARY)
OFFLOADED = []
"""What `refill` writes without being given it, as vLLM's weight offload does."""


def gemma(x, residual, gamma):
    return npu.npu_add_rms_norm(x, residual, 1.0 + gamma, 1e-6)[::2]


def with_weights(function):
    return lambda: (function, [rows(512), rows(512), weight(512)])


FOLDS = {
    "one plus a weight": with_weights(gemma),
    "a cast, a product and a view": with_weights(lambda x, r, w: (x * (w.float() * 0.3).to(x.dtype)[None],)),
    "a scale that SwiGLU's kernel takes in fp32": lambda: swiglu_quant(512, is_dynamic=False),
}


def assert_like_eager(compiled, function, args):
    for got, want in zip(on_cpu(compiled(*args)), on_cpu(function(*args)), strict=True):
        if want.dtype == torch.int8:
            assert (got.int() - want.int()).abs().max() <= 1
        else:
            assert_same(got, want)


# The last of FOLDS comes from our own choice of a kernel, which we make only where we can hoist.
@pytest.mark.parametrize(
    ("name", "level", "hoists"),
    [*itertools.product(FOLDS, [2, 3], [True]), *itertools.product([*FOLDS][:-1], [3], [False])],
)
def test_it_costs_no_launch_and_follows_any_write(simulated, name, level, hoists):
    """A lone kernel is generated anew for its fold only where the fold cannot be hoisted."""
    (function, args), hoisted = FOLDS[name](), HoistedValues()
    how = {"level": level, "hoisted": hoisted if hoists else None}
    compiled = compile_for_npu(function, args := on_npu(args), (1, 16), False, **how)
    assert_like_eager(compiled, function, args)
    assert len(compiled.launches) == 1
    assert (compiled.launches == [GENERATED], bool(hoisted.weights())) == (not hoists, hoists)
    for scope in hoisted.current, contextlib.nullcontext:
        for vector in (x for x in args if x.ndim == 1):
            vector.data.neg_()
        with scope():
            assert_like_eager(compiled, function, args)


def test_a_kernel_that_is_generated_anyway_takes_its_folds_in(simulated):
    def sandwich(x, residual, gamma):
        return gemma(npu.npu_rms_norm(x, 1.0 + gamma, 1e-6)[0], residual, gamma)

    hoisted, args = HoistedValues(), on_npu(with_weights(sandwich)()[1])
    compiled = compile_for_npu(sandwich, args, (1, 16), False, level=3, hoisted=hoisted)
    assert_like_eager(compiled, sandwich, args)
    assert (compiled.launches, hoisted.weights()) == ([GENERATED], [])


def test_where_nothing_keeps_hoisted_values_current_the_arithmetic_stays_and_is_no_gain(simulated):
    function, args = FOLDS["one plus a weight"]()
    compiled = compile_for_npu(function, on_npu(args), (1, 16), captured=False, level=2)
    assert compiled.launches == ["aten::add", "npu::npu_add_rms_norm"]
    assert [remark["is_kept"] for remark in compiled.outcome.report["remarks"]] == [True]


def test_a_step_computes_the_values_of_every_layer_in_two_launches(simulated):
    from ascend_compile.devices.ascend.launches import AclObserver

    hoisted, weights = HoistedValues(), on_npu([weight(size) for size in (512, 128) * 10])
    plus_one = (Stage("add", 1.0, "bfloat16"),)
    values = [hoisted.get(x, Hoisted(0, plus_one, x.shape)) for x in weights]
    for x in weights:
        x.data.mul_(3)
    with AclObserver(False) as observer, hoisted.current():
        assert [hoisted.get(x, Hoisted(0, plus_one, x.shape)) for x in weights] == values
    assert observer.launches == 2
    assert all(value.cpu().equal(1 + x.cpu()) for value, x in zip(values, weights, strict=True))


EARLY = {"lifted": lambda w: 1.0 + w, "folded": lambda w: w * 2, "copied": lambda w: w.clone()}


@pytest.mark.parametrize("early", EARLY)
def test_no_read_of_a_weight_moves_past_an_op_that_may_refill_it(simulated, early):
    def function(x, residual, gamma):
        scale, x = EARLY[early](gamma), x.flip(0)
        torch.ops.folds_test.refill(residual.flip(0))
        return npu.npu_add_rms_norm(x, residual, scale, 1e-6)[::2]

    args = on_npu([rows(512), rows(512), weight(512)])
    compiled = compile_for_npu(function, args, (1, 16), hoisted=HoistedValues())
    want = on_cpu(function(*args))
    OFFLOADED.append(args[2])
    got = on_cpu(compiled(*args))
    OFFLOADED.clear()
    assert_same(got, want)
