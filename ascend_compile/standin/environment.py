"""Gives a child process vllm-ascend over the stand-in NPU, and hides any real device from it.

python -m ascend_compile.standin.environment FOLDER COMMAND...
"""

import contextlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ascend_compile.files import InputError, user_cache_dir
from ascend_compile.standin import build, desk
from ascend_compile.timing.chips import CHIPS, chip_of

_LIBRARIES = "NULL_NPU_LIBRARIES"
_LEADS_TO_CANN = re.compile(r"(ASCEND|ATB)_\w*(PATH|HOME|DEVICES)|LD_PRELOAD")
_BUILDS = {"A2": "A2", "A3": "A3", "_310P": "310P", "A5": "950"}


@dataclass(frozen=True)
class Python:
    """An interpreter, and the whole environment to start it in."""

    executable: str
    env: Mapping[str, str]

    @classmethod
    def ours(cls) -> "Python":
        return cls(sys.executable, os.environ)

    def with_env(self, changes: Mapping[str, str]) -> "Python":
        return Python(self.executable, {**self.env, **changes})


def is_loaded() -> bool:
    """Whether this process itself runs on the stand-in, as under `tools/run npu`."""
    return _LIBRARIES in os.environ


def has_vllm_ascend() -> bool:
    return all(map(importlib.util.find_spec, build.WHEELS))


def usual_chip() -> str:
    """The chip that the stand-in is set to play, or else the one that vllm-ascend was built for."""
    if soc := os.environ.get("NULL_NPU_SOC"):
        return chip_of(soc)
    built = _installed()["vllm_ascend"] / "_build_info.py" if has_vllm_ascend() else None
    found = built and built.exists() and re.search(r"__device_type__ = .(\w+)", built.read_text())
    return _BUILDS.get(found[1], found[1]) if found else "A2"


@contextlib.contextmanager
def stand_in(chip: str) -> Iterator[Python]:
    """The null NPU. A chip that it cannot play gets an A2."""
    null = {"NULL_NPU_COMPUTE": "0", "NULL_NPU_SOC": CHIPS.get(chip, CHIPS["A2"]).soc}
    null["TASK_QUEUE_ENABLE"] = "0"  # a launch then comes from the Python that made it
    if is_loaded():
        yield Python.ours().with_env(null)
        return
    build.require_tools()
    folder = user_cache_dir() / "stand_in"
    try:
        venv = None if has_vllm_ascend() else desk.prepared(folder)
        env = variables(desk.packages(venv) if venv else _installed(), folder) | null
    except OSError as error:
        raise InputError(f"cannot set up the stand-in NPU in {folder}: {error}") from error
    if not venv:
        yield Python(sys.executable, env)
        return
    with tempfile.TemporaryDirectory(prefix="ascend_compile_") as links:
        _link_our_packages(Path(links))
        yield Python(str(venv / "bin/python"), env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{links}"})


def variables(packages: Mapping[str, Path], folder: Path) -> dict[str, str]:
    """This process's environment, changed for the stand-in. Its libraries and its home are in `folder`."""
    env = {name: value for name, value in os.environ.items() if not _LEADS_TO_CANN.fullmatch(name)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # without bytecode, every import of vLLM takes a minute
    libraries = str(build.libraries(packages, folder))
    others = [each for each in env.get("LD_LIBRARY_PATH", "").split(":") if each and not _has_cann(each)]
    (folder / "home").mkdir(exist_ok=True)
    return env | {
        _LIBRARIES: libraries,
        "LD_LIBRARY_PATH": ":".join([libraries, *others]),
        "PYTHONPATH": ":".join(filter(None, [str(Path(__file__).with_name("site")), env.get("PYTHONPATH")])),
        "HF_HOME": env.get("HF_HOME") or str(user_cache_dir().with_name("huggingface")),
        "HOME": str(folder / "home"),  # vllm-ascend writes logs and settings there
        **task_queue(env.get("TASK_QUEUE_ENABLE", "0"), libraries),  # without its thread it is quicker
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def task_queue(level: str, libraries: str) -> dict[str, str]:
    """The variables that turn torch_npu's task queue on or off."""
    preloaded = {} if level == "0" else {"LD_PRELOAD": f"{libraries}/{build.PRELOADED}"}
    return {"TASK_QUEUE_ENABLE": level, **preloaded}


def _has_cann(folder: str) -> bool:
    return any(Path(folder).glob("libascend*.so")) or any(Path(folder).glob("libatb.so"))


def _installed() -> dict[str, Path]:
    return {name: _source_of(name) for name in (*build.WHEELS, "torch")}


def _source_of(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    assert spec and spec.origin, f"{name} is not installed"
    return Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


def _link_our_packages(folder: Path) -> None:
    """Shows another interpreter this package and its extensions, with their entry points, and no other."""
    ours = importlib.metadata.entry_points(group="torch_dynamo_backends", name="ascend")
    for entry in *ours, *importlib.metadata.entry_points(group="ascend_compile.rules"):
        files = entry.dist.files if entry.dist else None
        records = [Path(str(file.locate())).parent for file in files or () if file.name == "entry_points.txt"]
        for path in _source_of(entry.module.partition(".")[0]), *records:
            if not (folder / path.name).exists():
                (folder / path.name).symlink_to(path)


if __name__ == "__main__":
    os.execvpe(sys.argv[2], sys.argv[2:], variables(_installed(), Path(sys.argv[1])))
