from collections import Counter

from tests.support.fuzzing import try_seed


def test_random_graphs_equal_eager(tmp_path):
    outcomes = Counter(try_seed(seed, tmp_path / str(seed)) for seed in range(80))
    assert outcomes["replays"] > 40, outcomes
