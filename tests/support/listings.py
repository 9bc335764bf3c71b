"""Each model's launches as text, kept in git, so that a branch's diff shows what it does to them.

`UPDATE_LISTINGS=1 tools/run npu pytest -m slow tests/platform/ascend/test_workloads.py` rewrites them.
"""

import os
import re
from collections import Counter
from pathlib import Path

from tools.null_npu.log import kernels

FOLDER = Path(__file__).parents[1] / "platform/ascend/listings"


def listing(ours, stock_launches):
    lines = [
        f"All graphs together: {ours.captured()} launches, and {stock_launches} under vllm-ascend alone."
    ]
    for graph, count in Counter(tuple(map(_plain, kernels(graph))) for graph in ours.graphs()).items():
        lines += ["", f"{count} graph{'s' * (count > 1)} of {len(graph)} launches", *_folded(graph, "  ")]
    return "\n".join(lines) + "\n"


def assert_listed(name, ours, stock_launches):
    path, text = FOLDER / f"{name}.txt", listing(ours, stock_launches)
    if os.environ.get("UPDATE_LISTINGS"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert text == path.read_text(), "if that is intended, run this test with UPDATE_LISTINGS=1"
    assert ours.captured() <= stock_launches


def _folded(launches, indent):
    """Equal layers stand once, under their count."""
    while launches:
        runs = ((size, _repeats(launches, size)) for size in range(3, len(launches) // 2 + 1))
        size, times = max(runs, key=lambda run: run[0] * (run[1] - 1), default=(1, 1))
        if times > 1:
            yield f"{indent}{times} times:"
            yield from _folded(launches[:size], indent + "  ")
        else:
            yield indent + launches[0]
        launches = launches[size * times if times > 1 else 1 :]


def _repeats(launches, size):
    times = 1
    while launches[size * times : size * (times + 1)] == launches[:size]:
        times += 1
    return times


def _plain(launch):
    """A generated kernel's name ends in a digest of its constants, which differ between ranks."""
    return re.sub(r"_[0-9a-f]{8}(_tiles)?$", "", launch)
