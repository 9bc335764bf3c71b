"""A race's verdict under noise, on eight ranks."""

import itertools
import random

import pytest

from ascend_compile.cache import Cache
from ascend_compile.checks.race import Round, pooled, race
from ascend_compile.checks.speeds import Raced, Speeds, bar
from ascend_compile.checks.trial import alone
from ascend_compile.report import Report

RANKS, NOISE, REPLAY_US = 8, 0.05, 24


def noisy_device(rng, *call_us):
    """Each replay takes 5% more or less. The CPU needs its own time for each, and now and then stalls."""

    def capture(calls):
        def laps(order):
            cpu, ends = 0, [0]
            for which in order:
                cpu += REPLAY_US * rng.lognormvariate(0, 0.5) + (rng.random() < 0.03) * rng.expovariate(
                    1 / 2000
                )
                ends.append(max(ends[-1], cpu) + calls * call_us[which] * rng.gauss(1, NOISE))
            return [end - start for start, end in itertools.pairwise(ends)]

        return laps

    return capture


@pytest.mark.parametrize("is_generated", [False, True])
@pytest.mark.parametrize("old_us", [4, 60])
@pytest.mark.parametrize("share", [0.9, 1.1])
def test_a_tenth_faster_is_kept_and_a_tenth_slower_is_dropped(share, old_us, is_generated):
    def is_kept(seed):
        device = noisy_device(random.Random(seed), share * old_us, old_us)
        new, old = pooled([race(device, 2, bar(is_generated)) for _ in range(RANKS)])
        return new <= bar(is_generated) * old

    assert sum(is_kept(seed) == (share < 1) for seed in range(100)) >= 99


def test_a_loss_costs_only_its_own_batches_and_a_narrow_one_is_not_stored(tmp_path):
    speeds = Speeds(Report("A2"), Cache(tmp_path, "model", {}), False)
    for key, tokens, new in ("a", 1, 5), ("b", 13, 10.5), ("c", 512, 20):
        speeds.add(Raced(key, "generate", "kernel", tokens, bar(True), [Round(new, 10)]))
    speeds.decide(alone)
    assert speeds.parts_of((1, 512)) == [(1, 4), (5, 512)] and not speeds.slower((1, 4))
    assert [bool(speeds.stored(key)) for key in "abc"] == [True, False, True]
