"""Tells a fault from rounding, when two runs of the same batches give different logits.

In 16 bits, a rare prompt magnifies rounding tenfold, as when it sends a token to another expert. A fault
stays when other tokens take that prompt's place in the batch, and such rounding goes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ascend_compile.tolerances import Request, largest_error, steps_compared

Prompt = tuple[int, ...]
Batch = tuple[Prompt, ...]
Run = Callable[[Batch], Sequence[Request]]


@dataclass(frozen=True)
class Distance:
    """How far a run is from the reference."""

    error: float
    """The largest, apart from those of the unusual prompts."""
    differing: set[Prompt]
    """The prompts that were beyond the tolerance, and count."""
    unusual: dict[Prompt, float]
    """The prompts that were beyond the tolerance where others in their place were not."""
    followed: set[Batch]
    """The batches in which some request was compared at every step."""


@dataclass(frozen=True)
class LogitComparison:
    """Some batches, and the logits that they should give."""

    batches: Sequence[Batch]
    reference: Run
    stand_ins: Callable[[Batch], Sequence[Batch]]
    """Batches of the same lengths with other tokens. With none, every difference counts."""
    tolerance: float

    def distance(self, run: Run) -> Distance:
        worst, differing, unusual, followed = 0.0, set[Prompt](), dict[Prompt, float](), set[Batch]()

        def errors(batch: Batch) -> list[float]:
            pairs = list(zip(run(batch), self.reference(batch), strict=True))
            if any(steps_compared(ours, theirs) == len(theirs) for ours, theirs in pairs):
                followed.add(batch)
            return [largest_error([ours], [theirs]) for ours, theirs in pairs]

        for batch in self.batches:
            first = least = errors(batch)
            for other in self.stand_ins(batch):
                if max(least) <= self.tolerance:
                    break
                least = [self._counted(*both) for both in zip(least, errors(other), strict=True)]
            worst = max(worst, *least)
            for prompt, before, after in zip(batch, first, least, strict=True):
                if after > self.tolerance:
                    differing.add(prompt)
                elif before > self.tolerance:
                    unusual[prompt] = max(before, unusual.get(prompt, 0))
        prompts = {prompt for batch in self.batches for prompt in batch}
        if len(unusual) > max(len(prompts) / 2, 1):  # what most prompts do is not unusual
            return Distance(max(worst, *unusual.values()), differing | set(unusual), {}, followed)
        return Distance(worst, differing, unusual, followed)

    def _counted(self, error: float, again: float) -> float:
        """A row's error, once other tokens have run in its place."""
        if math.inf in (error, again):
            return math.inf
        return min(error, again) if error > self.tolerance else error
