"""Builds the C kernels with the machine's compiler, once, and loads them."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from ascend_compile.files import user_cache_dir, write_atomically

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).with_name("csrc")
# No -ffast-math: NaN must spread, or check=true would see nothing.
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-fPIC"]


@functools.cache
def library() -> ctypes.CDLL | None:
    """Builds and loads the C kernels with `CC` and `CFLAGS`. It warns once and gives None if it cannot."""
    compiler, flags = shlex.split(os.environ.get("CC") or "cc"), shlex.split(os.environ.get("CFLAGS", ""))
    try:
        return _load([*compiler, *_FLAGS, *flags])
    except (OSError, subprocess.CalledProcessError) as error:
        detail = getattr(error, "stderr", None) or error
        logger.warning(
            "No C compiler could build the host kernels, so torch runs those ops, more slowly: %s", detail
        )
        return None


def _load(command: list[str]) -> ctypes.CDLL:
    sources = sorted(_SOURCES.glob("*.[ch]"))
    # The predefined macros name the compiler's version and this processor's instructions.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    digest = hashlib.sha256(repr((command, macros, [path.read_text() for path in sources])).encode())
    folder = user_cache_dir() / "kernels" / digest.hexdigest()[:16]
    for cached in folder.glob("*.so"):
        if _name(cached.read_bytes()) == cached.name:  # loading a truncated library would crash the process
            return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "kernels.so")
        _run([*command, "-shared", "-o", str(built), *map(str, sorted(_SOURCES.glob("*.c"))), "-lm"])
        try:
            write_atomically(folder / _name(built.read_bytes()), built.read_bytes())
        except OSError as error:
            logger.warning("The host kernels cannot be cached, and will be built again next time: %s", error)
        return ctypes.CDLL(str(built))


def _name(binary: bytes) -> str:
    return hashlib.sha256(binary).hexdigest()[:16] + ".so"


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
