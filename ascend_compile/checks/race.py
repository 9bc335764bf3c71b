"""Times two ways to do the same work, as a benchmark would: in turns, for long enough, and on every rank."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ascend_compile.devices.base import Laps

_ROUND = 0, 1, 1, 0
"""Each goes first once, so that a drift favours neither."""
_SHORTEST_LAP_US, _SHORTEST_NOISY_LAP_US = 80, 500
"""The CPU must start replays faster than the device ends them, or its own time would be measured."""
_MOST_CALLS, _MOST_ROUNDS = 384, 26
_STANDARD_ERRORS, _QUIET = 4, 0.005


class Round(NamedTuple):
    """The microseconds of one call of each."""

    new: float
    old: float


def race(
    capture: Callable[[int], Laps], calls: int, bar: float, any_rank: Callable[[bool], bool] = bool
) -> list[Round]:
    """Runs until it is clear on which side of `bar` the new time lies, as a share of the old.

    `capture(n)` makes a graph of n calls of each. Ranks that must replay together pass `any_rank`.
    """
    laps, shortest, rounds = capture(calls), _SHORTEST_LAP_US, list[Round]()
    while True:
        rounds += _rounds(laps, calls, 2 if len(rounds) < 2 else 4)
        if any_rank(_scatter(rounds) > _QUIET):
            shortest = _SHORTEST_NOISY_LAP_US
        if calls < _MOST_CALLS and any_rank(calls * min(map(min, rounds)) < shortest):
            calls, rounds = min(4 * calls, _MOST_CALLS), []
            laps = capture(calls)
        elif len(rounds) >= _MOST_ROUNDS or not any_rank(not _is_clear(rounds, bar)):
            return rounds


def pooled(ranks: Sequence[Sequence[Round]]) -> Round:
    """Each rank has one voice, however many rounds it ran."""
    share = statistics.fmean(_log_share(rounds) for rounds in ranks)
    old = statistics.fmean(statistics.median(each.old for each in rounds) for rounds in ranks)
    return Round(old * math.exp(share), old)


def _rounds(laps: Laps, calls: int, count: int) -> list[Round]:
    """The first lap only keeps the device busy while the rest are issued. A late CPU can only add time."""
    _, *times = laps([1, *_ROUND * count])
    fours = (times[i : i + len(_ROUND)] for i in range(0, len(times), len(_ROUND)))
    return [Round(min(a, d) / calls, min(b, c) / calls) for a, b, c, d in fours]


def _log_shares(rounds: Sequence[Round]) -> list[float]:
    return [math.log(max(each.new, 1e-3) / max(each.old, 1e-3)) for each in rounds]


def _log_share(rounds: Sequence[Round]) -> float:
    return statistics.median(_log_shares(rounds))


def _scatter(rounds: Sequence[Round]) -> float:
    return statistics.stdev(_log_shares(rounds))


def _is_clear(rounds: Sequence[Round], bar: float) -> bool:
    """Two rounds say little of the scatter, unless they are the same."""
    distance, scatter = abs(_log_share(rounds) - math.log(bar)), _scatter(rounds)
    if len(rounds) <= 2:
        return scatter <= _QUIET and distance > _STANDARD_ERRORS * scatter
    return distance > _STANDARD_ERRORS * scatter / math.sqrt(len(rounds))
