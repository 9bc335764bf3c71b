"""Finds what the records of several sizes share, so that one plan serves them all."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch

from ascend_compile.frontends.capture.record import (
    Exact,
    Free,
    Record,
    Ref,
    Scaled,
    Step,
    Value,
    free_places,
    leaves,
)
from ascend_compile.ops.effects import only_fills

WITNESSES = 3
"""Any two sizes fit a line, so it takes a third to show that their numbers follow the batch."""
_FILLS_IN_PLACE = ("fill_", "masked_fill", "masked_fill_")


class _Unlike(Exception):
    """Some records differ in more than a number that follows the batch."""

    def __init__(self, odd: Collection[int] = (0,)) -> None:
        """`odd` are the positions of those to set apart. The smallest is the likeliest to differ."""
        self.odd = odd


def generalise(records: Sequence[Record]) -> list[tuple[Record, Sequence[Record]]]:
    """Gives records that each stand for several of these, which must have one outline, and those several."""
    records = sorted(records, key=lambda record: record.tokens)
    tokens = [record.tokens[0] for record in records]

    @functools.lru_cache(None, typed=True)  # layers repeat their layouts
    def merged(*samples: Any) -> Any:
        first = samples[0]
        if samples.count(first) == len(samples):
            return first
        if all(type(sample) is int for sample in samples):
            return _scaled(tokens, samples)
        if all(type(sample) is Exact and type(sample.number) is float for sample in samples):
            return Free()
        alike = all(type(sample) is type(first) for sample in samples) and isinstance(first, tuple)
        if not alike or isinstance(first, Ref) or len(set(map(len, samples))) > 1:
            raise _Unlike
        general = tuple.__new__(type(first), map(merged, *samples))
        if isinstance(general, Step):
            _require_plain_floats(general)
        elif isinstance(general, Value):
            _require_rows(general, tokens)
        return general

    try:
        steps = list(map(merged, *(record.steps for record in records)))
        values = list(map(merged, *(record.values for record in records)))
    except _Unlike as unlike:
        odd = [record for i, record in enumerate(records) if i in unlike.odd]
        rest = [record for i, record in enumerate(records) if i not in unlike.odd]
    else:
        return [(replace(records[0], tokens=(tokens[0], tokens[-1]), steps=steps, values=values), records)]
    return generalise(odd) + generalise(rest)


def _scaled(tokens: Sequence[int], numbers: Sequence[int]) -> Scaled:
    def line(low: int, high: int) -> Scaled:
        per_token = Fraction(numbers[high] - numbers[low], max(tokens[high] - tokens[low], 1))
        return Scaled(per_token, numbers[low] - per_token * tokens[low])

    def off(scaled: Scaled) -> list[int]:
        return [i for i, n in enumerate(tokens) if scaled.per_token * n + scaled.fixed != numbers[i]]

    scaled, count = line(0, -1), len(tokens)
    is_usual = scaled.is_always_positive and scaled.fixed.denominator == 1
    if not off(scaled) and (is_usual or len({*tokens}) >= WITNESSES):
        return scaled
    # The sizes on the line that holds the most stay together. Odd and even sizes may each have one.
    pairs = ((high - gap, high) for high in reversed(range(count)) for gap in (1, 2) if gap <= high)
    odd = min((off(line(*pair)) for pair in pairs), key=len)
    raise _Unlike(odd if odd and count - len(odd) >= WITNESSES else (0,))


def _require_plain_floats(step: Step) -> None:
    """A float may be left free only where it cannot change a layout, as it would in `arange`."""
    if count := sum(type(leaf) is Free for leaf in leaves(step)):
        op = step.op
        is_plain = torch.Tag.pointwise in op.tags or only_fills(op) or op._opname in _FILLS_IN_PLACE
        if not is_plain or count != len(free_places(step)):
            raise _Unlike


def _require_rows(value: Value, tokens: Sequence[int]) -> None:
    """The rules take a size that follows the batch to be never zero, and above one in the largest batch."""
    for size in value.shape:
        if isinstance(size, Scaled) and (size.at(tokens[0]) < 1 or size.at(tokens[-1]) < 2):
            raise _Unlike([0 if size.per_token > 0 else len(tokens) - 1])
