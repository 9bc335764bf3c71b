"""Decides in which ranges of batches a kernel is worth having, from the races of all ranks together."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ascend_compile.cache import Cache
from ascend_compile.checks.race import Round, pooled
from ascend_compile.checks.trial import Agree, gathered
from ascend_compile.report import Refusal, Report, Timing

logger = logging.getLogger(__name__)

Tokens = tuple[int, int]
BANDS = (1, 4), (5, 64), (65, 2**31)
"""A kernel that wins where most cores are idle may lose where each has many tokens, or the reverse."""
_MARGIN, CLEAR_LOSS = 0.03, 1.1
_FASTER_WITHOUT = "Nothing: the kernels that stay are faster on your device."


def bar(is_generated: bool) -> float:
    """The share of the old time that a kernel must beat. A tie goes to a kernel of the vendor's."""
    return 1 - _MARGIN if is_generated else 1 + _MARGIN


def bands_of(tokens: Sequence[int] | None) -> list[Tokens]:
    return [band for band in BANDS if not tokens or (band[0] <= tokens[1] and tokens[0] <= band[1])]


@dataclass(frozen=True)
class Raced:
    """One rank's race of one kernel at one batch."""

    key: str
    rule: str
    kernel: str
    tokens: int | None
    bar: float
    rounds: Sequence[Round]


class Speeds:
    """Each rank races by itself, since their graphs may differ. They decide together, between attempts."""

    def __init__(self, report: Report, cache: Cache | None, is_one_band: bool) -> None:
        """Under batch invariance, every batch must get the same kernels."""
        self._report, self._cache, self._is_one_band = report, cache, is_one_band
        self._undecided: list[Raced] = []
        self._slower: dict[Tokens, dict[str, Refusal]] = {band: {} for band in BANDS}

    def add(self, raced: Raced) -> None:
        self._undecided.append(raced)

    def stored(self, key: str) -> list[Round] | None:
        timings = self._cache.load_timings(key) if self._cache else None
        return [Round(each.kernel_us, each.original_us) for each in timings] if timings else None

    def slower(self, tokens: Sequence[int] | None) -> dict[str, Refusal]:
        """The kernels that lose at some of these batches."""
        return {kernel: why for band in bands_of(tokens) for kernel, why in self._slower[band].items()}

    def parts_of(self, tokens: Tokens) -> list[Tokens]:
        """These batches, cut wherever some kernel turns from winning to losing."""
        parts: list[Tokens] = []
        for band in bands_of(tokens):
            least, most = max(band[0], tokens[0]), min(band[1], tokens[1])
            if parts and self.slower(parts[-1]).keys() == self._slower[band].keys():
                least = parts.pop()[0]
            parts.append((least, most))
        return parts

    def decide(self, agree: Agree) -> None:
        """All ranks must call this together, and all come to the same verdicts."""
        told = json.dumps([vars(each) for each in self._undecided]) if self._undecided else None
        races, self._undecided = defaultdict[str, list[Raced]](list), []
        for each in (each for text in gathered(agree, told) for each in json.loads(text)):
            races[each["key"]].append(Raced(**each | {"rounds": [Round(*pair) for pair in each["rounds"]]}))
        for key, (first, *others) in races.items():
            new, old = pooled([each.rounds for each in (first, *others)])
            timing = Timing(first.rule, first.kernel, first.tokens, new, old)
            self._report.timings.append(timing)
            if new > first.bar * old:
                self._refuse(timing)
            # A narrow loss may have been a busy neighbour's doing, so the next start races again.
            if self._cache and not first.bar * old < new < CLEAR_LOSS * old:
                self._cache.store_timings(key, [timing])

    def _refuse(self, timing: Timing) -> None:
        at = f", at a batch of {timing.tokens}" if timing.tokens else ""
        verdict = "slower" if timing.kernel_us > timing.original_us else "no faster"
        reason = (
            f"{timing.kernel} was {verdict} in its self-check: {timing.kernel_us:.1f} us against "
            f"{timing.original_us:.1f} us for the nodes that it replaces{at}"
        )
        logger.info("Rule %s goes without a kernel at such batches: %s", timing.rule, reason)
        for band in bands_of(None if self._is_one_band or not timing.tokens else (timing.tokens,) * 2):
            self._slower[band].setdefault(timing.kernel, Refusal(reason, _FASTER_WITHOUT, "slower"))
