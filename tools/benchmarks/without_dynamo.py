"""Compares `-O3 -cc.mode=NONE` with `-O0` for its warm start, and with plain `-O3` for its batch-1 step.

tools/run host python -m tools.benchmarks.without_dynamo
"""

import contextlib
import statistics
import time
from collections import defaultdict
from typing import Any

from ascend_compile.cli.remote import Remote
from tools.host import PACKING, REAL_MODEL

CONTENDERS: dict[str, tuple[int, dict[str, Any]]] = {
    "-O0": (0, {}),
    "no Dynamo": (3, {"mode": 0}),
    "-O3": (3, {}),
}
STARTS, ROUNDS, STEPS = 3, 7, 20


def start(name: str) -> Remote:
    return Remote("bench:BenchedEngine", REAL_MODEL, [PACKING], *CONTENDERS[name], None)


def show(what: str, ours: list[float], theirs: list[float]) -> None:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(
        f"{what}: {statistics.median(ours):.3g} s against {statistics.median(theirs):.3g} s, or "
        f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    seconds = defaultdict(list)
    with contextlib.ExitStack() as stack:  # these starts also fill the caches
        engines = {name: stack.enter_context(start(name)) for name in ("no Dynamo", "-O3")}
        for _ in range(ROUNDS):
            for name, engine in engines.items():
                seconds[name, "step"].append(engine.call("decode", 1, 4, STEPS))
    show("Batch-1 step over plain -O3's", seconds["no Dynamo", "step"], seconds["-O3", "step"])
    for _ in range(STARTS):
        for name in "no Dynamo", "-O0":
            began = time.perf_counter()
            with start(name):
                seconds[name, "start"].append(time.perf_counter() - began)
    show("Warm start over -O0's", seconds["no Dynamo", "start"], seconds["-O0", "start"])


if __name__ == "__main__":
    main()
