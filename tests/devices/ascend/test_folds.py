"""Arithmetic on a weight runs inside the kernel that reads it, so that no value can go stale."""

import pytest
import torch

from tests.compiling import assert_same
from tests.devices.ascend.generating import compile_for_npu, npu, on_cpu, on_npu, rows, swiglu_quant, weight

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


def half_norm_quant():
    def function(x, residual, gamma, scale, reciprocal, zero):
        y, _, total = npu.npu_add_rms_norm(x, residual, gamma, 1e-6)
        return torch.ops.vllm.quantize(y, scale, reciprocal, zero), total

    args = rows(512), rows(512), weight(512), 1 / (scale := 16 * weight(512)), scale, weight(512).round()
    return function, [x.half() for x in args]


FOLDS = {
    "one plus a weight": with_weights(gemma),
    "a cast, a product and a view": with_weights(lambda x, r, w: (x * (w.float() * 0.3).to(x.dtype)[None],)),
    "a scale that SwiGLU's kernel takes in fp32": lambda: swiglu_quant(512, is_dynamic=False),
    "a scale that the norm's kernel takes in fp32": half_norm_quant,
}


def assert_like_eager(compiled, function, args):
    for got, want in zip(on_cpu(compiled(*args)), on_cpu(function(*args)), strict=True):
        if want.dtype == torch.int8:
            assert (got.int() - want.int()).abs().max() <= 1
        else:
            assert_same(got, want)


@pytest.mark.parametrize("name", FOLDS)
def test_it_costs_no_launch_at_the_default_level_and_follows_any_write(simulated, name):
    function, args = FOLDS[name]()
    compiled = compile_for_npu(function, args := on_npu(args), (1, 16), captured=False, level=2)
    assert compiled.launches == [GENERATED]
    assert_like_eager(compiled, function, args)
    for vector in (x for x in args if x.ndim == 1):
        vector.data.neg_()
    assert_like_eager(compiled, function, args)


@pytest.mark.parametrize("how", [{"disable": "generate"}, {"disable": "fold_weights"}, {"self_check": False}])
def test_with_no_generated_kernel_the_arithmetic_runs_at_each_step(simulated, how):
    function, args = FOLDS["one plus a weight"]()
    compiled = compile_for_npu(function, on_npu(args), (1, 16), captured=False, level=2, **how)
    assert compiled.launches == ["aten::add", "npu::npu_add_rms_norm"]


def test_below_level_three_nothing_else_is_generated(simulated):
    def function(x, gate, gamma):
        return gemma((x * gate.sigmoid()).flip(0), x, gamma)

    compiled = compile_for_npu(function, on_npu([rows(512), rows(512), weight(512)]), (1, 16), level=2)
    assert compiled.launches == ["aten::sigmoid", "aten::mul", "aten::flip", GENERATED]


EARLY = {"lifted": lambda w: 1.0 + w, "folded": lambda w: w * 2, "copied": lambda w: w.clone()}


@pytest.mark.parametrize("early", EARLY)
def test_no_read_of_a_weight_moves_past_an_op_that_may_refill_it(simulated, early):
    def function(x, residual, gamma):
        scale, x = EARLY[early](gamma), x.flip(0)
        torch.ops.folds_test.refill(residual.flip(0))
        return npu.npu_add_rms_norm(x, residual, scale, 1e-6)[::2]

    args = on_npu([rows(512), rows(512), weight(512)])
    compiled = compile_for_npu(function, args, (1, 16))
    want = on_cpu(function(*args))
    OFFLOADED.append(args[2])
    got = on_cpu(compiled(*args))
    OFFLOADED.clear()
    assert_same(got, want)
