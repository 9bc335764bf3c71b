"""Chooses which capture sizes to rehearse. A size between two that behave alike is taken to do the same.

That is only a guess. Each op's own shape rule checks the layouts, and the capture checks the rest.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ascend_compile.frontends.capture.generalising import WITNESSES, generalise
from ascend_compile.frontends.capture.record import Record, specialised
from ascend_compile.frontends.capture.shape_rules import ShapeRules


@dataclass
class Family:
    """Sizes that take one path through the model, by their positions in the list of sizes."""

    record: Record
    rehearsed: dict[int, Record]
    between: list[int] = field(default_factory=list)

    def predicted(self, tokens: int) -> Record:
        steps, values = specialised((tuple(self.record.steps), tuple(self.record.values)), tokens)
        return replace(self.record, tokens=(tokens, tokens), steps=steps, values=values)


def families(
    tokens: Sequence[int],
    rehearse: Callable[[int], Record | None],
    go_on: Callable[[list[int]], bool],
    on_crash: Callable[[Exception], None],
    thorough: bool = False,
) -> list[Family]:
    """`tokens` is in descending order. `go_on` sees each round's choice first, and may call it all off.

    If the records cannot be compared, `on_crash` is told, and the last choice is of nothing.

    The ends often stand alone: a full buffer needs no slice, and one row needs no copy.
    """
    last, records = len(tokens) - 1, dict[int, Record | None]()
    ends = {0, 1, last // 2, last - 1, last}
    chosen = [i for i in range(len(tokens)) if thorough or i in ends]
    found, rules = list[Family](), ShapeRules()
    while go_on(chosen):
        if not chosen:
            return found
        records |= {i: rehearse(i) for i in chosen}
        try:
            found = _grouped(records)
            chosen = _guess_between(found, sorted(records), tokens, rules)
        except Exception as error:
            on_crash(error)
            found, chosen = [], []
    return []


def _guess_between(
    found: list[Family], rehearsed: list[int], tokens: Sequence[int], rules: ShapeRules
) -> list[int]:
    """Gives each family the sizes between its own that it can stand for. Returns those to rehearse next."""
    chosen = []
    for low, high in itertools.pairwise(rehearsed):
        both = (each for each in found if {low, high} <= each.rehearsed.keys())
        if (family := next(both, None)) and len(family.rehearsed) >= WITNESSES:
            guesses = [i for i in range(low + 1, high) if tokens[low] > tokens[i] > tokens[high]]
            guesses = [i for i in guesses if rules.confirm(family.record, tokens[i])]
            family.between += guesses
            chosen += sorted({*range(low + 1, high)} - {*guesses})
        elif high - low > 1:
            chosen.append((low + high) // 2)
    return chosen


def _grouped(records: dict[int, Record | None]) -> list[Family]:
    alike, position = defaultdict(list), {id(record): i for i, record in records.items()}
    for record in filter(None, records.values()):
        alike[record.outline()].append(record)
    return [
        Family(general, {position[id(member)]: member for member in members})
        for same in alike.values()
        for general, members in generalise(same)
    ]
