"""What `doctor` finds of this machine: versions, the active platform, and every kernel on its examples."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ascend_compile.cli.terminal import progress
from ascend_compile.files import Json
from ascend_compile.options import OptionError

_PACKAGES = ("ascend-compile", "torch", "torch-npu", "vllm", "vllm-ascend", "triton-ascend")
_DRIVER_FILE = Path("/usr/local/Ascend/driver/version.info")


def examine(wanted_device: str | None) -> Json:
    with _stdout_to_stderr(), progress("Trying every kernel"):
        return _examine(wanted_device)


def _examine(wanted: str | None) -> Json:
    import torch

    from ascend_compile import devices
    from ascend_compile.backend.catalogue import catalogue
    from ascend_compile.checks.survey import survey
    from ascend_compile.devices.arithmetic import computes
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
    does_compute = computes(where)
    rows = [dataclasses.asdict(row) for row in survey(device)]
    return {
        "versions": {name: _version(name) for name in _PACKAGES} | (_ascend_versions() if has_npu else {}),
        "platform": platform,
        "device": device.name,
        "chip": torch.get_device_module(where).get_device_name(where) if where.type == "npu" else None,
        "computes": does_compute,
        "kernels": rows if does_compute else list(map(_without_its_result, rows)),
    }


def _without_its_result(row: Json) -> Json:
    """Where nothing is computed, a wrong result says only that the kernel could be launched."""
    ran = row["status"] == "passed" or "times the tolerance" in (row["reason"] or "")
    return row | {"status": "launched", "reason": None, "error": None, "speedup": None} if ran else row


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def _ascend_versions() -> dict[str, str | None]:
    """torch_npu gives an empty version where CANN cannot tell it. The driver also keeps its own in a file."""
    from torch_npu.npu.utils import get_cann_version

    driver = get_cann_version("DRIVER")
    if not driver and os.access(_DRIVER_FILE, os.R_OK):
        driver = "".join(re.findall(r"^Version=(\S+)", _DRIVER_FILE.read_text(), re.MULTILINE)[:1])
    return {"CANN": get_cann_version() or None, "driver": driver or None}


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
