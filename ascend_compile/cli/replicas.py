"""Processes that must take each call together, as the replicas of a data-parallel engine do."""

import contextlib
import socket
from collections.abc import Mapping, Sequence
from multiprocessing.connection import wait
from types import TracebackType
from typing import Any

from ascend_compile.cli.remote import EngineError, Remote
from ascend_compile.files import NeedsReplicas
from ascend_compile.standin.environment import Python


class Together:
    """One `Remote` for each environment. A call gives the first one's answer, or any one's failure."""

    def __init__(
        self,
        factory: str,
        *args: object,
        envs: Sequence[Mapping[str, str]],
        python: Python,
        most_seconds: float | None = None,
    ) -> None:
        self._most_seconds = most_seconds
        with contextlib.ExitStack() as stack:
            self._remotes = [
                stack.enter_context(Remote(factory, *args, python=python.with_env(env), waits=False))
                for env in envs
            ]
            self._first_answer()
            self._stack = stack.pop_all()

    def call(self, method: str, *args: object) -> Any:
        for remote in self._remotes:
            remote.ask(method, *args)
        return self._first_answer()

    def _first_answer(self) -> object:
        """If one fails, the others may wait for it for ever."""
        waiting, answers = [*self._remotes], dict[Remote, object]()
        while waiting:
            if not (ready := wait([each.pipe for each in waiting], self._most_seconds)):
                raise EngineError(f"no answer came in {self._most_seconds} s")
            answers |= {each: each.answer() for each in waiting if each.pipe in ready}
            waiting = [each for each in waiting if each not in answers]
        return answers[self._remotes[0]]

    def __enter__(self) -> "Together":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        for remote in self._remotes if kind is None else ():
            remote.pipe.close()  # all at once, since they may leave their groups together
        self._stack.__exit__(kind, error, trace)


class Engines:
    """Starts the engines of one command line. Every replica gets the same requests, so all keep in step."""

    def __init__(self) -> None:
        self.replicas = 1

    def start(self, factory: str, *args: object, python: Python | None = None) -> Together:
        try:
            return Together(factory, *args, envs=self._envs(), python=python or Python.ours())
        except NeedsReplicas as need:  # which only vLLM can tell from the flags and the model
            self.replicas = need.count
            return Together(factory, *args, envs=self._envs(), python=python or Python.ours())

    def _envs(self) -> list[dict[str, str]]:
        if self.replicas == 1:
            return [{}]
        shared = {"SIZE": self.replicas, "MASTER_IP": "127.0.0.1", "MASTER_PORT": free_port()}
        ranks = ({**shared, "RANK": rank, "RANK_LOCAL": rank} for rank in range(self.replicas))
        return [{f"VLLM_DP_{name}": str(value) for name, value in each.items()} for each in ranks]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
