"""How far two engines' logits are apart."""

import math
import statistics
from collections.abc import Sequence

Request = Sequence[tuple[int, Sequence[float]]]
"""For each step, the token that was chosen and some of the logits."""

# Rounding builds up over the layers, and can send a token to another expert. A stale graph gives about 1.
LOGIT_TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.2}


def largest_error(got: Sequence[Request], want: Sequence[Request]) -> float:
    """The worst step's distance, relative to the spread of its logits.

    A near tie may make a request's tokens part. Its later steps have other inputs, and do not count.
    """
    worst = 0.0
    for ours, theirs in zip(got, want, strict=True):
        for (token, logits), (wanted, reference) in zip(ours, theirs, strict=True):
            a, b = _centred(logits), _centred(reference)
            error = math.dist(a, b) / (math.hypot(*b) or 1)
            worst = max(worst, error if math.isfinite(error) else math.inf)
            if token != wanted:
                break
    return worst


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
