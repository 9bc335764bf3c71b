"""The device's settings. Each is read when it is needed, so a forked process can still change it."""

import os
from pathlib import Path

from ascend_compile.timing.chips import CHIPS, chip_of


def computes() -> bool:
    """Whether this is the simulated NPU. `tools/run sim` sets it."""
    return _is_on("NULL_NPU_COMPUTE")


def streams_run_late() -> bool:
    """Whether work waits until the CPU needs its result, which exposes a missing wait."""
    return _is_on("NULL_NPU_LATE")


def poisons_memory() -> bool:
    """Whether fresh and freed device memory holds 0xFF bytes, which read as NaN or -1."""
    return _is_on("NULL_NPU_POISON") and computes()


def slowdown(kernel: str) -> float:
    """How many times longer a kernel takes by the clock: `NULL_NPU_SLOW=aclnnSwiGlu=50,triton=2,*=3`."""
    entries = (entry.rpartition("=") for entry in os.environ.get("NULL_NPU_SLOW", "").split(","))
    names = kernel, kernel.partition(":")[0], "*"
    return next((float(factor) for name, _, factor in entries if name in names), 1)


def launch_slowdown() -> float:
    """How many times longer the CPU takes to launch a kernel: `NULL_NPU_SLOW_CPU=20`."""
    return float(os.environ.get("NULL_NPU_SLOW_CPU", 1))


def chip() -> str:
    return chip_of(os.environ.get("NULL_NPU_SOC", CHIPS["A2"].soc))


def memory_bytes() -> int:
    """What the device says that it has."""
    return int(os.environ.get("NULL_NPU_GIB", 64)) << 30


def noise() -> float:
    """How much the clock's times scatter, as a share: 0.05 is 5%. The CPU's calls are then late too."""
    return float(os.environ.get("NULL_NPU_NOISE", 0))


def trace_path() -> Path:
    return Path(os.environ["NULL_NPU_TRACE"])


def notes_sources() -> bool:
    """Whether the trace has the line of Python behind each launch."""
    return _is_on("NULL_NPU_SOURCES")


def max_graphs() -> float:
    """How many captures succeed before the device runs out of streams."""
    return float(os.environ.get("NULL_NPU_MAX_GRAPHS", "inf"))


def vector_cores() -> int:
    """An A2 has 40. Many Triton kernels start a program on each, and the interpreter runs them in turn."""
    return int(os.environ.get("NULL_NPU_VECTOR_CORES", 2 if computes() else 40))


def log(word: str) -> None:
    if folder := os.environ.get("NULL_NPU_LOG"):
        file = os.open(f"{folder}/{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        os.write(file, f"{word}\n".encode())
        os.close(file)


def _is_on(name: str) -> bool:
    return os.environ.get(name, "0") not in ("", "0")
