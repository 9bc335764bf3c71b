"""Print versions and the active platform, and run every kernel against its reference on this machine."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from ascend_compile.cli.terminal import print_table
from ascend_compile.options import OptionError

FORMAT = 1
_PACKAGES = ("ascend-compile", "torch", "torch-npu", "vllm", "vllm-ascend", "triton-ascend")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("ascend", "host"), help="default: ascend if there is an NPU")


def run(args: argparse.Namespace) -> int:
    with _stdout_to_stderr():
        result = _examine(args.device)
    if args.json:
        print(json.dumps(result, indent=1))
    else:
        _print(result)
    return int(any(row["status"] in ("failed", "faulted") for row in result["kernels"]))


def _examine(wanted: str | None) -> dict[str, Any]:
    import torch

    from ascend_compile import devices
    from ascend_compile.backend.catalogue import catalogue
    from ascend_compile.devices.survey import survey
    from ascend_compile.platform import selection

    platform = selection.describe_platform() if importlib.util.find_spec("vllm") else "vLLM is not installed"
    has_npu = hasattr(torch, "npu") and torch.npu.is_available()
    if wanted == "ascend" and not has_npu:
        raise OptionError("--device ascend needs torch_npu and an NPU, and this machine has no working pair")
    where = torch.device("npu", 0) if has_npu and wanted != "host" else torch.device("cpu")
    if where.type == "npu" and importlib.util.find_spec("vllm_ascend"):
        from ascend_compile.platform.ascend.integration import load_kernels

        load_kernels()
    device = devices.for_tensors(where, catalogue().kernels)
    assert device
    rows = []
    for row in survey(device):
        print(f"checked {row.kernel}", file=sys.stderr)
        rows.append(dataclasses.asdict(row))
    versions = {name: _version(name) for name in _PACKAGES}
    return {
        "format": FORMAT,
        "versions": versions,
        "platform": platform,
        "device": device.name,
        "kernels": rows,
    }


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keeps the logs of vLLM and CANN off the standard output, which is for our result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _print(result: dict[str, Any]) -> None:
    facts = {**result["versions"], "platform": result["platform"], "device": result["device"]}
    print_table(((name, value or "not installed") for name, value in facts.items()), text=(0, 1))
    rows = [("kernel", "status", "error", "speed-up", "")]
    for row in result["kernels"]:
        error = "" if row["error"] is None else f"{row['error']:.2f}"
        speedup = "" if row["speedup"] is None else f"{row['speedup']:.1f}x"
        notes = row["reason"], None if row["confirmed"] else "unconfirmed: its meaning is inferred"
        rows.append((row["kernel"], row["status"], error, speedup, "; ".join(filter(None, notes))))
    print()
    print_table(rows, text=(0, 1, 4))
    print("\nThe error is a share of the tolerance: up to 1 passes. The speed-up is over the unfused ops.")
