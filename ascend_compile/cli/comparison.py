"""Tells a fault from rounding, when two runs of the same batches give different logits.

In 16 bits, a rare prompt magnifies rounding tenfold, as when it sends a token to another expert. A fault
stays when other tokens take that prompt's place in the batch, and such rounding goes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ascend_compile.cli.logits import Request, largest_error

Prompt = tuple[int, ...]
Batch = tuple[Prompt, ...]
Run = Callable[[Batch], Sequence[Request]]


@dataclass(frozen=True)
class Distance:
    """How far a run is from the reference."""

    error: float
    """The largest, apart from those of the unusual prompts."""
    unusual: dict[Prompt, float]
    """The prompts that were beyond the tolerance where others in their place were not."""


@dataclass(frozen=True)
class Comparison:
    """Some batches, and the logits that they should give."""

    batches: Sequence[Batch]
    reference: Run
    stand_ins: Callable[[Batch], Sequence[Batch]]
    """Batches of the same lengths with other tokens. With none, every difference counts."""
    tolerance: float

    def distance(self, run: Run) -> Distance:
        worst, unusual = 0.0, dict[Prompt, float]()
        for batch in self.batches:
            first = least = self._errors(run, batch)
            for other in self.stand_ins(batch):
                if max(least) <= self.tolerance:
                    break
                least = [
                    min(error, again) if self.tolerance < error < math.inf and again < math.inf else error
                    for error, again in zip(least, self._errors(run, other), strict=True)
                ]
            worst = max(worst, *least)
            for prompt, before, after in zip(batch, first, least, strict=True):
                if after <= self.tolerance < before:
                    unusual[prompt] = max(before, unusual.get(prompt, 0))
        prompts = {prompt for batch in self.batches for prompt in batch}
        if len(unusual) > max(len(prompts) / 2, 1):  # what most prompts do is not unusual
            return Distance(max(worst, *unusual.values()), {})
        return Distance(worst, unusual)

    def _errors(self, run: Run, batch: Batch) -> list[float]:
        return [largest_error([a], [b]) for a, b in zip(run(batch), self.reference(batch), strict=True)]
