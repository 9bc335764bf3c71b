"""How far two engines' logits are apart."""

import math
import statistics
from collections.abc import Sequence

Request = Sequence[tuple[int, Sequence[float]]]
"""For each step, the token that was chosen and some of the logits."""

# Rounding builds up over the layers, and can send a token to another expert. A stale graph gives about 1.
LOGIT_TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.2}


def largest_error(got: Sequence[Request], want: Sequence[Request]) -> float:
    """The worst step's distance. A request with no steps, or with a NaN, is infinitely far."""
    errors = []
    for ours, theirs in zip(got, want, strict=True):
        steps = list(zip(ours, theirs, strict=True))[: steps_compared(ours, theirs)]
        errors += [_error(logits, reference) for (_, logits), (_, reference) in steps] or [math.inf]
    return max(errors, default=math.inf)


def steps_compared(ours: Request, theirs: Request) -> int:
    """A near tie may make a request's tokens part. Its later steps have other inputs, and do not count."""
    parted = (step for step, (a, b) in enumerate(zip(ours, theirs, strict=True), 1) if a[0] != b[0])
    return next(parted, len(theirs))


def _error(logits: Sequence[float], reference: Sequence[float]) -> float:
    """Of all the logits, relative to their spread, or of the highest, relative to its height.

    In a near tie, both runs have about the same highest logit. A token that is simply wrong has another.
    """
    if not math.isfinite(sum(logits) + sum(reference)):
        return math.inf
    a, b = _centred(logits), _centred(reference)
    return max(math.dist(a, b) / (math.hypot(*b) or 1), abs(max(a) - max(b)) / (max(b) or 1))


def typical_error(got: Sequence[Request], want: Sequence[Request]) -> float:
    """The median request's error. Among random prompts, one can magnify bf16's rounding tenfold."""
    errors = [largest_error([ours], [theirs]) for ours, theirs in zip(got, want, strict=True)]
    return math.inf if math.inf in errors else statistics.median(errors)


def _centred(logits: Sequence[float]) -> list[float]:
    """A shift of them all changes no probability."""
    mean = sum(logits) / len(logits)
    return [value - mean for value in logits]


def is_informative(logits: Sequence[Request]) -> bool:
    steps = [values for request in logits for _, values in request]
    return all(math.isfinite(sum(values)) for values in steps) and any(len(set(v)) > 1 for v in steps)
