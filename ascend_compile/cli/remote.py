"""An object in a process of its own. Each engine needs one, and its log then stays off the terminal."""

import argparse
import contextlib
import importlib.util
import multiprocessing
import operator
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ascend_compile.files import InputError
from ascend_compile.standin.environment import Python

_SECONDS_TO_EXIT = 20


class EngineError(InputError):
    """vLLM accepted the model and the flags, and then failed."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a folder or a hub name. vLLM's engine flags may follow it"
    )


# What `python -P` does from 3.11 on: a folder named vllm in the working folder must not be imported.
_SAFE_PATH = "import sys; sys.path[:] = filter(None, sys.path)"


class Remote:
    """Builds one object in a new process, and calls its methods there."""

    def __init__(self, factory: str, *args: object, python: Python | None = None, waits: bool = True) -> None:
        """`factory` names a class in `ascend_compile.platform.commands`, as `module:Class`.

        Unless this `waits` for the object, the first call does, so that several can be built at once.
        """
        python = python or Python.ours()
        if python.executable == sys.executable and not importlib.util.find_spec("vllm"):
            raise ModuleNotFoundError(name="vllm")
        handle, self._log = tempfile.mkstemp(prefix="ascend_compile_", suffix=".log")
        self._keeps_log = False
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs, open(handle, "wb") as log:  # noqa: PTH123  (a descriptor)
            self._process = subprocess.Popen(
                [
                    python.executable,
                    "-c",
                    f"{_SAFE_PATH}; from {__name__} import serve; serve({theirs.fileno()})",
                ],
                env=python.env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            self._send(_build, factory, *args)
            if waits:
                self.answer()
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, method: str, *args: object) -> Any:
        self.ask(method, *args)
        return self.answer()

    def ask(self, method: str, *args: object) -> None:
        """Starts a call. `pipe` becomes readable when its `answer` is there."""
        self.answer()
        self._send(operator.methodcaller(method, *args))

    def _send(self, function: Callable[..., object], *args: object) -> None:
        self._is_busy = True
        with contextlib.suppress(ConnectionError):  # the answer then says how its process ended
            self.pipe.send((function, args))

    def answer(self) -> object:
        if not self._is_busy:
            return None
        self._is_busy = False
        try:
            outcome, result = self.pipe.recv()
        except (EOFError, ConnectionError):
            outcome, result = "failed", [f"its process ended with status {self._process.wait()}"]
        if outcome == "refused":
            raise result[0]
        if outcome == "failed":
            self._keeps_log = True
            raise EngineError(f"the engine failed: {result[0]}\nIts log is {self._log}", result[-1])
        return result

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)  # its own group, so its workers go too
        self._process.communicate()
        self.pipe.close()
        if not self._keeps_log:
            Path(self._log).unlink(missing_ok=True)

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.pipe.close()  # lets vLLM release shared memory and devices
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_EXIT)
        self.close()


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    answer_calls(Connection(descriptor)).close()
    os._exit(0)


def answer_calls(pipe: Connection) -> Any:
    """Answers each `(function, args)` with `(outcome, result)`, and returns the kept object once the pipe
    closes.

    The first function builds that object, and each later one gets it as its first argument.
    """
    kept: list[object] = []
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return kept[0] if kept else None
        try:
            result = function(*kept, *args)
            reply = "done", result if kept else None
            kept = kept or [result]
        except InputError as error:
            reply = "refused", (error, traceback.format_exc())
        except BaseException as error:
            traceback.print_exc()
            reply = (
                "failed",
                (traceback.format_exception_only(error)[0].strip().splitlines()[0], traceback.format_exc()),
            )
        sys.stdout.flush()
        sys.stderr.flush()
        pipe.send(reply)


def _build(factory: str, *args: object) -> object:
    return pkgutil.resolve_name(f"ascend_compile.platform.commands.{factory}")(*args)


def _end_with_the_parent() -> None:
    os.read(0, 1)  # returns when the other end closes
    os.killpg(0, signal.SIGKILL)
