"""Hands a dump's generated kernels to the vendor's compiler, which has an environment of its own."""

import json
import os
import subprocess

from ascend_compile.devices.ascend.generator import BUFFER_BYTES
from tests.support.commands import ROOT


def assert_all_lower(folder, chips=tuple(BUFFER_BYTES)):
    """Gives the kernels' names."""
    files = sorted(folder.rglob("piece_*_kernels.py"))
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    command = [
        ROOT / "tools/run",
        "triton",
        "python",
        ROOT / "tools/lowering.py",
        f"--chips={','.join(chips)}",
    ]
    printed = subprocess.run(
        [*command, *files], env=env, text=True, stdout=subprocess.PIPE, check=True
    ).stdout
    results = [json.loads(line) for line in printed.splitlines()]
    for result in results:
        faults = [result.get(key) for key in ("refusal", "overflowed", "gathers", "missing_routines")]
        assert not any(faults) and 0 < result["buffer_bytes"] <= BUFFER_BYTES[result["chip"]], result
    return {result["kernel"] for result in results}
