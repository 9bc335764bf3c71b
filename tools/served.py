"""Runs `vllm serve` on the loopback interface, and talks to it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascend_compile.cli.replicas import free_port
from tools.forked import private_vllm_cache

_START_SECONDS = 600
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    folder: Path

    @property
    def output(self) -> str:
        return (self.folder / "output").read_text()

    def text(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        with _HTTP.open(
            urllib.request.Request(
                self.url + path, data, {"Content-Type": "application/json", **(headers or {})}
            )
        ) as reply:
            return reply.read().decode()

    def complete(self, prompt: Any, headers: dict[str, str] | None = None, **parameters: Any) -> list[Any]:
        """Greedy unless told otherwise. A list of prompts runs concurrently."""
        body = {"prompt": prompt, "temperature": 0, "return_token_ids": True, **parameters}
        return json.loads(self.text("/v1/completions", body, headers))["choices"]

    def metric(self, name: str) -> float:
        (value,) = re.findall(rf"^{re.escape(name)} (\S+)$", self.text("/metrics"), re.MULTILINE)
        return float(value)


@contextlib.contextmanager
def serve(command: Sequence[str | Path], folder: Path, env: dict[str, str] | None = None) -> Iterator[Server]:
    """Runs in `folder`, with an empty compile cache unless an earlier server left one there."""
    port = free_port()
    server = Server(f"http://127.0.0.1:{port}", folder)
    env = {**os.environ, "VLLM_CACHE_ROOT": private_vllm_cache(folder / "cache"), **(env or {})}
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        _wait_until_healthy(server, process)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until_healthy(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):  # not listening yet
            server.text("/health")
            return
        time.sleep(0.25)
    raise RuntimeError(f"the server did not come up:\n{server.output[-6000:]}")
