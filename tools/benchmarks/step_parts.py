"""Whose code takes the time of a batch-1 decode step at -O3. A timer samples the Python stack.

tools/run host python -m tools.benchmarks.step_parts
"""

import signal
import time
import traceback
from collections import Counter
from types import FrameType

from ascend_compile.devices.host.native import Batch
from ascend_compile.platform.commands.bench import BenchedEngine
from tools.host import PACKING, REAL_MODEL

REQUESTS, STEPS, INTERVAL = 10, 100, 1e-3
OWNERS = {
    "/ascend_compile/platform/host/": "ours: NumPy for vLLM's Triton kernels, and attention metadata",
    "/ascend_compile/devices/host/": "ours: launching the graph and the LM head",
    "/ascend_compile/": "ours: the rest, such as replay safety",
    "/vllm/": "vLLM's scheduler, runner and sampler",
}


def owner(frame: FrameType | None) -> str | None:
    """The innermost caller that OWNERS names, or None in a C kernel, where the timer's signals merge."""
    if frame and frame.f_code is Batch.__call__.__code__:
        return None
    paths = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    return next((name for path in paths for part, name in OWNERS.items() if part in path), None)


def main() -> None:
    benched = BenchedEngine(REAL_MODEL, [PACKING], 3, {}, None)
    samples: Counter[str | None] = Counter()
    signal.signal(signal.SIGALRM, lambda number, frame: samples.update([owner(frame)]))
    seconds = 0.0
    for _ in range(REQUESTS):
        benched.submit([[1, 2, 3]], STEPS + 10)
        for _ in range(5):
            benched.engine.step()
        began = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, INTERVAL, INTERVAL)
        for _ in range(STEPS):
            benched.engine.step()
        signal.setitimer(signal.ITIMER_REAL, 0)
        seconds += time.perf_counter() - began
        while benched.engine.has_unfinished_requests():
            benched.engine.step()
    parts = {name: count * INTERVAL for name, count in samples.most_common() if name}
    for name, part in {"the C kernels": seconds - sum(parts.values()), **parts}.items():
        print(f"{part / REQUESTS / STEPS * 1e3:6.2f} ms, {part / seconds:5.1%}: {name}")


if __name__ == "__main__":
    main()
