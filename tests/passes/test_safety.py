"""Rewrites around writes, views and other users."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.compiling import Block, assert_same, rms


def operands():
    return torch.randn(4, 16), torch.randn(4, 16), torch.randn(16)


def test_a_write_between_the_add_and_the_norm(trial):
    def layer(x, residual, weight):
        total = x + residual
        total[0].zero_()
        return rms(total, weight)

    outcome = trial(layer, *operands())
    assert "writes in place" in outcome.why("add_rms_norm") and outcome.fused == {"rms_norm": 1}


def test_a_write_to_an_operand_after_the_add(trial):
    def layer(x, residual, weight):
        total = x + residual
        x.mul_(3)
        return rms(total, weight)

    assert "aten::mul_" in trial(layer, *operands()).why("add_rms_norm")


def test_a_sum_that_is_needed_before_the_weight_exists(trial):
    def layer(x, residual, weight):
        total = x + residual
        return rms(total, total.sum(0))

    assert "needs a result before" in trial(layer, *operands()).why("add_rms_norm")


def test_the_report_shows_which_of_two_norms_took_the_add(trial):
    def layer(x, residual, weight):
        total = x + residual
        return rms(total, weight), rms(total, weight, 0.1)

    assert trial(layer, *operands()).fused == {"add_rms_norm": 1, "rms_norm": 1}


def test_a_returned_clone_stays_a_copy(trial):
    x = torch.randn(4, 4)
    compiled = trial.compile(lambda x: (x.clone(), x.double().float()))
    for _ in range(3):
        assert all(result.data_ptr() != x.data_ptr() for result in compiled(x))


def test_copies_and_casts_that_change_nothing_are_not_launched(trial):
    def padded(x):
        return (
            torch.nn.functional.pad(x.clone(), (0, 0)).to(x.dtype).double().float().view(-1).view(4, 4).sin()
        )

    assert trial(padded, torch.randn(4, 4), level=1).report["graphs"][0]["launches"] == 1


def test_a_lossy_round_trip_stays(trial):
    x = torch.randn(4, 4)
    assert torch.equal(trial.compile(lambda x: x.bfloat16().float() - x)(x), x.bfloat16().float() - x)


def test_memory_planning_lowers_the_peak(trial):
    outcome = trial(lambda x: ((x @ x).sigmoid() * x).tanh() + x, torch.randn(32, 32), level=3)
    assert (outcome.report["memory"]["before"], outcome.report["memory"]["after"]) == (8192, 4096)


@torch.no_grad()
def test_sizes_that_were_equal_when_traced_are_not_taken_to_be_equal(trial):
    """With guards dropped, as vLLM drops them. The traced token count is also the width."""
    model, traced = Block(16), [torch.randn(16, 16) for _ in range(2)]
    for x in traced:
        torch._dynamo.mark_dynamic(x, 0)
    options = {
        "level": 3,
        "cache_dir": trial.folder,
        "guard_filter_fn": torch.compiler.skip_all_guards_unsafe,
    }
    compiled = torch.compile(model, backend="ascend", options=options)
    compiled(*traced)
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in 1, 2, 5, 32:
            x, residual = torch.randn(tokens, 16), torch.randn(tokens, 16)
            assert_same(compiled(x, residual), model(x, residual))


@settings(max_examples=20)
@given(st.integers(1, 7), st.sampled_from([torch.nan, torch.inf, 1e30, -7.0]))
@torch.no_grad()
def test_real_rows_are_the_same_whatever_the_padding_holds(padded_block, rows, fill):
    batch = torch.randn(2, 8, 64)
    clean, dirty = batch.clone(), batch.clone()
    clean[:, rows:], dirty[:, rows:] = 0, fill
    assert torch.equal(padded_block(*clean)[0][:rows], padded_block(*dirty)[0][:rows])


@pytest.fixture
def padded_block(trial):
    return trial.compile(Block(), level=3)


def _through_a_buffer(x, then):
    y, buffer = x.sin(), torch.zeros(x.shape)
    buffer.view(-1)[:] = y.view(-1)
    return then(buffer, y)


@pytest.mark.parametrize(
    ("then", "launches"),
    [
        (lambda buffer, y: buffer.cos(), 2),
        (lambda buffer, y: (buffer.mul_(2), y.cos()), 4),
        (lambda buffer, y: (buffer, y), 2),
    ],
    ids=["forwarded", "the source is read later", "both are returned"],
)
def test_a_copy_over_a_fresh_buffer_goes_only_if_its_source_dies(trial, then, launches):
    trial(lambda x: _through_a_buffer(x, then), torch.randn(3, 8))
    assert trial.outcome.report["launches"]["after"] == launches
