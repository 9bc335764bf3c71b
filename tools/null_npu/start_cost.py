"""Prints what a cold and a warm start of 60 layers cost, for vllm-ascend alone and with us.

tools/run npu python -m tools.null_npu.start_cost

The null NPU runs every race, but cannot compare results. Its clock leaves those comparisons out.
"""

import tempfile
import time
from pathlib import Path

from tools.forked import run_forked
from tools.null_npu.engine import start

_LAYERS, _OURS = {"num_hidden_layers": 60}, {"self_check": "time", "dump_dir": None}


def _seconds(folder: Path) -> tuple[float, float]:
    """Of this process's CPU, and by the device's clock."""
    began = time.process_time()
    mode = {"cudagraph_mode": "FULL_DECODE_ONLY"}
    start(folder, "qwen3-32b", _LAYERS, _OURS, compilation_config=mode, kv_cache_memory_bytes=512 << 20)
    from ascend_compile.standin.cann.streams import device

    return time.process_time() - began, device.clock.cpu / 1e6


def main() -> None:
    print("| Start | CPU seconds, stock | Ours | Modelled seconds, stock | Ours |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for kind in "Cold", "Warm":
            sides = [
                run_forked(_seconds, Path(scratch, choice), env={"ASCEND_COMPILE": choice}).result
                for choice in ("off", "auto")
            ]
            cells = (f"{side[i]:.1f}" for i in range(2) for side in sides)
            print(f"| {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
