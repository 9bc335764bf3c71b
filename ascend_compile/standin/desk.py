"""Installs vllm-ascend in an environment of its own, on a machine that has no NPU.

    python -m ascend_compile.standin.desk FOLDER [LOCK]

A LOCK names another release of torch, vLLM and vllm-ascend than `locks/` does.
"""

import fcntl
import hashlib
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ascend_compile.files import InputError
from ascend_compile.standin.build import WHEELS

_LOCKS = Path(__file__).with_name("locks")
_PYTHON = "3.12"  # as in vllm-ascend's images


def prepared(folder: Path) -> Path:
    """The environment for this release's pins, which is installed at first use."""
    pins = _pins(_LOCKS / "npu-unresolved.txt")
    venv = folder / f"env-{hashlib.sha256(repr(pins).encode()).hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a second command waits for the first one's set-up
        if not (venv / "ready").exists():
            print(
                "This Python has no vllm-ascend, so ascend-compile installs one for its stand-in NPU, once.\n"
                f"It downloads Python {_PYTHON}, torch {pins['torch']} for the CPU, torch_npu, vLLM, "
                f"vllm-ascend {pins['vllm-ascend']} and {len(pins) - 4} packages that they need.\n"
                f"They take about 4 GB in {venv}, which you may delete at any time.",
                file=sys.stderr,
            )
            install(venv, pins)
            (venv / "ready").touch()
    return venv


def packages(venv: Path) -> dict[str, Path]:
    return {name: venv / f"lib/python{_PYTHON}/site-packages" / name for name in (*WHEELS, "torch", "vllm")}


def install(venv: Path, pins: dict[str, str], quiet: Sequence[str] = ()) -> None:
    """The vendors' own pins conflict, so nothing is resolved."""
    shutil.rmtree(venv, ignore_errors=True)
    uv, torch = _uv(venv.parent), pins["torch"]
    add = [uv, "pip", "install", *quiet, "--python", str(venv / "bin/python"), "--no-deps"]
    if shutil.which("micromamba"):
        wanted = f"python={_PYTHON}", "pip", f"pytorch={torch}=cpu*"
        _run("micromamba", "create", *quiet, "-y", "-p", str(venv), "-c", "conda-forge", *wanted)
    else:
        _run(uv, "venv", *quiet, "--seed", "--python", _PYTHON, str(venv))
        _run(*add, "--torch-backend", "cpu", f"torch=={torch}")
    _run(*add, *(f"{name}=={version}" for name, version in pins.items() if name != "torch"))
    # vLLM's CUDA extensions need libcuda, and one of them stops the NPU worker's import.
    for extension in packages(venv)["vllm"].rglob("*.so"):
        extension.unlink()


def _pins(release: Path) -> dict[str, str]:
    text = (_LOCKS / "npu.txt").read_text() + release.read_text()
    return dict(re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE))


def _uv(folder: Path) -> str:
    if not (shutil.which("uv") or (folder / "uv/bin/uv").exists()):
        _run(sys.executable, "-m", "pip", "install", "-q", "--target", str(folder / "uv"), "uv")
    return shutil.which("uv") or str(folder / "uv/bin/uv")


def _run(*command: str) -> None:
    """The installers show their own progress."""
    if status := subprocess.run(command, stdout=sys.stderr).returncode:
        raise InputError(
            f"cannot set up the stand-in NPU: `{Path(command[0]).name} {command[1]}` failed with status "
            f"{status}, for the reason above. The next run tries again"
        )


if __name__ == "__main__":
    release = Path(sys.argv[2]) if sys.argv[2:] else _LOCKS / "npu-unresolved.txt"
    install(Path(sys.argv[1]).absolute(), _pins(release), ["-q"])
