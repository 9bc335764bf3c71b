"""Runs a plugin's own tests against a release, in an environment that is then thrown away."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from ascend_compile.files import InputError, read_versioned, user_cache_dir, write_atomically
from ascend_compile.upstream.files import from_package
from ascend_compile.upstream.releases import Release

FORMAT = 1
_PROJECT_FILES = ("pyproject.toml", "setup.py")


@dataclass(frozen=True)
class TrialResult:
    """The result of the plugin's tests on one release."""

    status: Literal["passed", "failed", "not installed"]
    log: str


class Trials:
    """Runs the plugin's tests in a fresh environment for each release."""

    def __init__(self, plugin: Path, command: str, resume: bool) -> None:
        if not plugin.is_dir():
            raise InputError("--run needs the plugin as a folder")
        around = (folder for folder in (plugin, *plugin.parents[:2]) if _is_project(folder))
        self._project, self._command, self._resume = next(around, plugin), command, resume
        self._sources = _digest(from_package(self._project))

    def run(self, release: Release) -> TrialResult:
        """A result is resumed only for the same command, plugin source and vLLM source."""
        key = _digest([self._command, self._sources, release.requirement, release.read()])
        record = user_cache_dir() / "upstream" / "trials" / f"{key}.json"
        log = record.with_suffix(".log")
        if self._resume and record.exists():
            return TrialResult(read_versioned(record, "test result", FORMAT)["status"], str(log))
        try:
            write_atomically(log, "")
        except OSError as error:
            raise InputError(f"cannot keep the tests' log: {error}") from error
        trial = TrialResult(self._install_and_test(release, log), str(log))
        if trial.status != "not installed":  # which may have been the network
            write_atomically(record, json.dumps({"format": FORMAT, **asdict(trial)}))
        return trial

    def _install_and_test(self, release: Release, log: Path) -> Literal["passed", "failed", "not installed"]:
        with tempfile.TemporaryDirectory() as scratch, log.open("a") as output:
            venv, copy = Path(scratch, "venv"), Path(scratch, "source", self._project.name)
            shutil.copytree(
                self._project,
                copy,
                symlinks=True,
                ignore=shutil.ignore_patterns(".venv*", "venv", "__pycache__"),
            )
            env = {
                **os.environ,
                "VIRTUAL_ENV": str(venv),
                "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
            }
            env["PYTHONPATH"] = "" if _is_project(copy) else str(copy.parent)

            def succeeds(*command: str | Path) -> bool:
                how = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                return not subprocess.call(command, cwd=copy, env=env, **how)  # type: ignore[arg-type]

            install = venv / "bin/python", "-m", "pip", "install"
            # Without its dependencies, since a plugin pins the very vLLM that is being replaced.
            if not (
                succeeds(sys.executable, "-m", "venv", venv)
                and succeeds(*install, release.requirement)
                and (not _is_project(copy) or succeeds(*install, "--no-deps", "."))
            ):
                return "not installed"
            return "passed" if succeeds("sh", "-c", self._command) else "failed"


def _is_project(folder: Path) -> bool:
    return any((folder / name).exists() for name in _PROJECT_FILES)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
