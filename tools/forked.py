"""Runs a function in a process of its own, forked from one that has already imported vLLM.

An engine leaves settings behind in vLLM's and vllm-ascend's globals, so each needs a fresh process, and
importing takes longer than starting a small model.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ascend_compile.cli.remote import answer_calls

_PRELOADED = [
    "vllm.entrypoints.llm",
    "vllm.compilation.backends",
    "vllm.model_executor.models.transformers",
    "transformers.modeling_utils",
    "torch._inductor.compile_fx",
]
_TIME_LIMIT = 300


@dataclass(frozen=True)
class Finished:
    result: Any
    output: str


class ForkedError(RuntimeError):
    """Its message ends with the child's output."""


class Forked:
    """A process that keeps one object, which `make(*args)` builds there, and runs functions on it."""

    def __init__(self, make: Callable[..., Any], *args: Any, env: dict[str, str] | None = None) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED if importlib.util.find_spec("vllm") else [])
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "output")
        self._log.touch()
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, self._log, {**os.environ, **(env or {})})
        )
        self._process.start()
        theirs.close()
        try:
            self.call(make, *args)
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(kept, *args)`."""
        self._pipe.send((function, args))
        try:
            outcome, result = (
                self._pipe.recv() if self._pipe.poll(_TIME_LIMIT) else ("failed", ["It timed out."])
            )
        except EOFError:
            outcome, result = "failed", ["The process died."]
        if outcome != "done":
            raise ForkedError(f"{self.output[-3000:]}\n{result[-1]}")
        return result

    @property
    def output(self) -> str:
        return self._log.read_text()

    def close(self) -> None:
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # its own group, so its workers go too
        self._process.join()
        self._scratch.cleanup()


def run_forked(function: Callable[..., Any], *args: Any, env: dict[str, str] | None = None) -> Finished:
    with contextlib.closing(Forked(function, *args, env=env)) as child:
        return Finished(child.call(_identity), child.output)


def private_vllm_cache(folder: Path) -> str:
    """An empty cache, but for vLLM's notes on each model class, which take it a new process to make."""
    shared, link = Path(sys.prefix, "modelinfos"), folder / "modelinfos"
    shared.mkdir(exist_ok=True)
    if not link.exists():
        folder.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shared)
    return str(folder)


def _inspect_models_in_a_fork() -> None:
    """vLLM looks at each new model class in a subprocess, which would import everything again."""
    from vllm.model_executor.models import registry

    def run_in_fork(function: Callable[[], Any]) -> Any:
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function()))
        child.start()
        theirs.close()
        return ours.recv()

    registry._run_in_subprocess = run_in_fork


def _identity(kept: Any) -> Any:
    return kept


def _serve(pipe: Connection, log: Path, env: dict[str, str]) -> None:
    os.setpgid(0, 0)
    os.environ.update(env)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if "vllm" in sys.modules:
        _inspect_models_in_a_fork()
    answer_calls(pipe)
    os.killpg(0, signal.SIGKILL)
