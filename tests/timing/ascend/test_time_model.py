"""The time model against the vendor's measured kernel times."""

import dataclasses
import statistics

import pytest
import torch
from torch.nn.functional import silu

from ascend_compile.timing.chips import FITTED
from tools.fit_time_model import download_samples, errors, fit, split


def test_the_curves_in_use_are_the_fit_and_hold_on_the_other_half():
    fitted, held_out = split(download_samples())
    curves = fit(fitted)
    assert curves.keys() == FITTED.keys()
    # The two fixed times trade against each other, so CPUs stop at other numbers that give the same times.
    assert [each.ratio(curves) for each in fitted] == pytest.approx(
        [x.ratio(FITTED) for x in fitted], rel=0.05
    )
    for kind, curve in curves.items():
        assert dataclasses.astuple(curve)[2:] == pytest.approx(
            dataclasses.astuple(FITTED[kind])[2:], abs=0.05
        )
    assert len(held_out) > 100 and statistics.median(errors(held_out, FITTED)) < 0.25


def test_a_miss_over_wider_tensors_has_the_higher_price(ascend):
    def both(narrow, wide):
        return [silu(x[:, : x.shape[1] // 2]) * x[:, x.shape[1] // 2 :] for x in (narrow, wide)]

    # The kernel takes no float64, so both miss, at one launch each.
    ascend.compile(both)(torch.ones(8, 64).double(), torch.ones(8, 1 << 17).double())
    narrow, wide = (each for each in ascend.outcome.report["remarks"] if each["status"] == "missed")
    assert narrow["cost"] == wide["cost"] == 1 and 1 < narrow["cost_us"] < 3 < 10 < wide["cost_us"]
