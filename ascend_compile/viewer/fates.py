"""Says what became of each launch of one timeline in the other."""

import difflib
from collections.abc import Sequence

from ascend_compile.timing.timeline import Bar


def fates(first: Sequence[Bar], second: Sequence[Bar]) -> tuple[list[list[int]], list[list[int]]]:
    """For each bar of each, its counterparts in the other: the same kernel, or what runs in its place."""
    a, b = ([i for i, bar in enumerate(bars) if bar.kind != "call"] for bars in (first, second))
    ahead, back = [list[int]() for _ in first], [list[int]() for _ in second]

    def pair(these: Sequence[int], those: Sequence[int]) -> None:
        for i in these:
            ahead[i] = [*those]
        for j in those:
            back[j] = [*these]

    names = [first[i].name for i in a], [second[j].name for j in b]
    changed = []
    for change, i, j, k, m in difflib.SequenceMatcher(None, *names, autojunk=False).get_opcodes():
        if change == "equal":
            for one, other in zip(a[i:j], b[k:m], strict=True):
                pair([one], [other])
        else:
            changed.append((a[i:j], b[k:m]))
    for i in a:  # a launch on a second stream may stand anywhere in the order
        same = (j for j in b if not back[j] and second[j].name == first[i].name) if not ahead[i] else ()
        if (moved := next(iter(same), None)) is not None:
            pair([i], [moved])
    for these, those in changed:
        pair(
            [i for i in these if not ahead[i]],
            [j for j in those if not back[j] and second[j].kind != "prefetch"],
        )
    return ahead, back
