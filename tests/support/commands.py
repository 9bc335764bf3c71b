"""Runs the command as a user does."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    def refusal(self):
        """The one message of a command that met bad input."""
        assert self.status == 2 and "Traceback" not in self.err, self.err
        (message,) = (line for line in self.err.splitlines() if not line.endswith(" ..."))
        return message


def run(*command, cwd=None, **env):
    """Workers can import the faults that tests plant."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, **env},
        capture_output=True,
        text=True,
    )
    return Done(done.returncode, done.stdout, done.stderr)


def ascend_compile(*arguments, **how):
    return run("ascend-compile", *arguments, **how)
