"""An object in a process of its own. Each engine needs one, and its log then stays off the terminal."""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from ascend_compile.files import InputError

_SECONDS_TO_EXIT = 20


class EngineError(InputError):
    """vLLM accepted the model and the flags, and then failed."""


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a folder or a hub name. vLLM's engine flags may follow it"
    )


class Remote:
    def __init__(self, factory: str, *args: Any, env: dict[str, str] | None = None) -> None:
        """`factory` names a class in `ascend_compile.platform`, as `module:Class`."""
        if not importlib.util.find_spec("vllm"):
            raise ModuleNotFoundError(name="vllm")
        handle, self._log = tempfile.mkstemp(prefix="ascend_compile_", suffix=".log")
        os.close(handle)
        self._keeps_log = False
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._log, env or {}))
        self._process.start()
        theirs.close()
        try:
            self.call(f"ascend_compile.platform.{factory}", *args)
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        assert self._process.pid
        return self._process.pid

    def call(self, method: str, *args: Any) -> Any:
        try:
            self._pipe.send((method, args))
            outcome, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            outcome, result = "failed", f"its process ended with status {self._process.exitcode}"
        if outcome == "refused":
            raise InputError(result)
        if outcome == "failed":
            self._keeps_log = True
            raise EngineError(f"the engine failed: {result}\nIts log is {self._log}")
        return result

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)  # its own group, so its workers go too
        self._process.kill()
        self._process.join()
        if not self._keeps_log:
            Path(self._log).unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: Any) -> None:
        if kind is None and self._process.is_alive():
            self._pipe.close()  # lets vLLM release shared memory and devices
            self._process.join(_SECONDS_TO_EXIT)
        self.close()


def _serve(pipe: Connection, log: str, env: dict[str, str]) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    os.environ.update(env)
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    kept: Any = None
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            kept.close()
            os._exit(0)
        try:
            if kept is None:
                kept, result = pkgutil.resolve_name(method)(*args), None
            else:
                result = getattr(kept, method)(*args)
            reply = "done", result
        except InputError as error:
            reply = "refused", str(error)
        except Exception as error:
            traceback.print_exc()
            reply = "failed", traceback.format_exception_only(error)[0].strip().splitlines()[0]
        sys.stdout.flush()
        sys.stderr.flush()
        pipe.send(reply)


def _end_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
