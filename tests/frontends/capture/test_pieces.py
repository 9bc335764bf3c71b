"""Fusion at capture of a forward in pieces, between which runs code that no follower sees."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F

from ascend_compile.backend.compiler import Compiler
from ascend_compile.devices.host.device import HostDevice
from ascend_compile.frontends.capture.following.follower import Crossing, fence
from ascend_compile.frontends.capture.fuser import CaptureFuser
from ascend_compile.options import Options
from ascend_compile.report import Report
from tests.support.guessing import WIDTH, Forward, random_forward, rms_norm

WEIGHT = torch.nn.Parameter(torch.linspace(0.5, 1.5, WIDTH), requires_grad=False)


class InPieces(Forward):
    """Its function takes the input, and a function that runs one piece."""

    def __init__(self, function, tokens):
        super().__init__(function, torch.randn(tokens, WIDTH), None)

    def warm_up(self):
        return self.function(self.x, lambda run: run())

    def run(self, follower, distinct=None, around=contextlib.nullcontext):
        with around(), follower.following_pieces():
            return self.function(self.x, follower.piece)


@torch.inference_mode()
def fused(function, state=()):
    """The report and the sizes that are fused, each of which must give the plain forward's results."""
    report, forwards = Report("host"), [InPieces(function, n) for n in (2, 4, 7)]
    compiler = Compiler(Options(level=3, self_check=False), HostDevice(), report, None)
    guides = CaptureFuser(compiler).plan("the graphs", forwards, torch.nn.Module())
    for forward, guide in guides.items():
        before, guided = [x.clone() for x in state], guide()
        got = torch.utils._pytree.tree_map(torch.clone, [forward.run(guided), *state])
        for x, old in zip(state, before, strict=True):
            x.copy_(old)
        torch.testing.assert_close(got, [forward.warm_up(), *state], rtol=1e-3, atol=1e-3, equal_nan=True)
        assert not guided.departure
    return report, {forward.tokens for forward in guides}


def test_each_piece_is_fused_and_nothing_is_carried_past_its_end():
    table = torch.ones(WIDTH)

    def forward(x, piece):
        y, empty = piece(lambda: (rms_norm(x + table.cos(), WEIGHT), torch.zeros_like(x)))
        empty.add_(F.silu(y))
        table.add_(1)
        return piece(lambda: rms_norm(empty + table.cos(), WEIGHT))

    report, sizes = fused(forward, [table])
    assert sizes == {2, 4, 7} and {each.rule for each in report.remarks if each.status == "fused"}


def test_a_value_that_leaves_a_piece_by_a_side_door_costs_the_fusion():
    def forward(x, piece):
        aside = []
        y = piece(lambda: (aside.append(x.sin()), rms_norm(aside[0], WEIGHT))[1])
        return y + aside.pop()

    report, sizes = fused(forward)
    assert not sizes and "are captured without capture-time fusion" in report.remarks[-1].reason


@pytest.mark.parametrize("is_a_break", [False, True])
def test_attention_that_gives_garbage_raises_no_false_alarm(is_a_break):
    def first(x):
        return rms_norm(x, WEIGHT), torch.empty_like(x)

    def in_pieces(x, piece):
        y, attended = piece(lambda: first(x))
        attended.copy_(torch.tensor(random.random()))
        return piece(lambda: rms_norm(y + attended, WEIGHT))

    def with_a_break(x):
        y, attended = first(x)
        with fence("a graph break", Crossing.BREAK, attended):
            attended.copy_(torch.tensor(random.random()))
        return rms_norm(y + attended, WEIGHT)

    report = Report("host")
    whole = Forward(with_a_break, torch.randn(4, WIDTH), contextlib.nullcontext)
    fuser = CaptureFuser(Compiler(Options(level=3), HostDevice(), report, None))
    with torch.inference_mode():
        assert fuser.plan("the graphs", [whole if is_a_break else InPieces(in_pieces, 4)], torch.nn.Module())
    assert not any(each.has_failed for each in report.remarks)


@pytest.mark.parametrize("seed", range(12))
def test_random_pieces(seed):
    state = torch.zeros(WIDTH)

    def forward(x, piece):
        for number in range(3):
            x, other, _ = piece(lambda x=x, n=number: random_forward(3 * seed + n, state, WEIGHT)(x))
            other.mul_(0.5)
            state.add_(1)
        return x, other

    assert fused(forward, [state])[1]
