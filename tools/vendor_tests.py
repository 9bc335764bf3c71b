"""Runs vllm-ascend's own tests of single operators on the simulated NPU, to vouch for its references.

tools/run sim python -m tools.vendor_tests [--only REGEX] [--results FOLDER]

It exits with 1 if a test finds a wrong value. Of each test it runs the smallest case.
"""

import argparse
import gc
import json
import math
import os
import re
import signal
import sys
import tempfile
import types
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from ascend_compile.standin.cann.kernel import KERNELS
from tools.vendor_source import source_of_vllm_ascend

_FOLDER = "tests/e2e/nightly/single_node/ops/singlecard_ops"
_FOR_OTHER_CHIPS = re.compile(r"310|_a5|950|tilelang|mxfp|_mx_|fp8")
_STARTS_PROCESSES = re.compile(
    r"init_process_group|init_distributed|socket|subprocess|multiprocessing|\.spawn"
)
_LACKING = re.compile(
    r"\w+ has no reference|reference (?:does not cover|covers) [\w ]+|no stand-in[\w. ]*|cannot run \w+"
    r"|No module named \S+|cannot import name \S+ from 'cann\w+"
)
_ABOUT_NO_VALUE = re.compile(r"[Cc]ompilation (is )?forbidden|is compiled_kernels|_bindings\b")
_TESTS_OF_A_FILE, _CPU_SECONDS_OF_A_TEST, _SECONDS_OF_A_FILE = 3, 5, 60


class _Recorder:
    """A pytest plugin that picks one file's smallest cases, and writes down how each ends."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def note(self, test: str, verdict: str, why: str = "") -> None:
        logs = self._path.parent.glob(f"{os.getpid()}.log")
        kernels = sorted({word for log in logs for word in log.read_text().split()} & KERNELS.keys())
        with self._path.open("a") as file:
            print(json.dumps([test, verdict, " ".join(why.split())[:300], kernels]), file=file)
        self._path.with_name(f"{os.getpid()}.log").unlink(missing_ok=True)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._explain("its import", report.longreprtext, "skipped" if report.skipped else "failed")

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        smallest: dict[str, Any] = {}
        for item in sorted(
            items, key=lambda each: _size(each.callspec.params) if hasattr(each, "callspec") else 0
        ):
            smallest.setdefault(item.originalname, item)
        items[:] = [item for item in items if item in smallest.values()][:_TESTS_OF_A_FILE]

    def pytest_runtest_setup(self, item: Any) -> None:
        def give_up(*_: object) -> None:
            self.note(item.name, "too slow")
            os._exit(0)  # an exception would be lost in a call from C

        signal.signal(signal.SIGPROF, give_up)
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_OF_A_TEST)

    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        error = call.excinfo if call.when != "teardown" else None
        if error and _ABOUT_NO_VALUE.search(f"{item.name} {error.value} {error.traceback[-1].statement}"):
            self.note(
                item.name, "not simulated", "it counts Triton's compilations, or needs a worker's patches"
            )
        elif error:
            kinds = {pytest.skip.Exception: "skipped", AssertionError: "wrong"}
            self._explain(item.name, f"{error.typename}: {error.value}", kinds.get(error.type, "failed"))
        elif call.when == "call":
            self.note(item.name, "passed")

    def _explain(self, test: str, text: str, verdict: str) -> None:
        lacking = _LACKING.search(text)
        self.note(test, "not simulated" if lacking else verdict, lacking[0] if lacking else text[-300:])


def _size(value: object) -> float:
    if isinstance(value, list | tuple | dict):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return (math.log(value) if value > 0 else 3) if type(value) is int else 0  # an empty input proves little


def _run_file(path: Path, root: Path, kept: Path) -> None:
    recorder = _Recorder(kept)
    if _FOR_OTHER_CHIPS.search(str(path.relative_to(root / _FOLDER))) or _STARTS_PROCESSES.search(
        path.read_text()
    ):
        recorder.note("the file", "skipped", "it is for another chip, or starts other processes")
    elif not (child := os.fork()):
        with kept.with_suffix(".txt").open("w") as output:
            os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
        signal.alarm(_SECONDS_OF_A_FILE)
        _set_up_as_their_conftest_does()
        alone = "-c", os.devnull, f"--rootdir={root}", "--noconftest", "-p", "no:cacheprovider"
        pytest.main(
            [*alone, "--import-mode=importlib", "--assert=plain", "--tb=short", "-q", str(path)], [recorder]
        )
        sys.stdout.flush()
        os._exit(0)
    elif status := os.waitpid(child, 0)[1]:
        recorder.note("the file", "too slow" if status == signal.SIGALRM else "failed", f"signal {status}")
    kept.touch()


def _set_up_as_their_conftest_does() -> None:
    from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton

    init_device_properties_triton()


def _import_once_for_all_forks(root: Path) -> None:
    import torch
    import vllm_ascend.ops
    import vllm_ascend.vllm_ascend_C  # noqa: F401  (some tests count on another having loaded these ops)

    torch.set_num_threads(1)
    sys.modules["tests"] = types.ModuleType("tests")  # theirs, in place of ours
    sys.modules["tests"].__path__ = [str(root / "tests")]
    gc.freeze()  # their tests collect garbage after each case


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", metavar="REGEX", help="the files to run")
    parser.add_argument("--results", type=Path, help="keeps each file's results and output, and reuses them")
    args, root = parser.parse_args(), source_of_vllm_ascend()
    verdicts, vouched = Counter[str](), set[str]()
    with tempfile.TemporaryDirectory() as scratch:
        (results := (args.results or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        os.environ |= {
            "NULL_NPU_LOG": str(results),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HF_HUB_OFFLINE": "1",
        }
        os.chdir(scratch)
        _import_once_for_all_forks(root)
        for path in sorted((root / _FOLDER).rglob("test_*.py")):
            name = str(path.relative_to(root / _FOLDER).with_suffix(""))
            if not re.search(args.only, name):
                continue
            if not (kept := results / f"{name.replace('/', '-')}.jsonl").exists():
                _run_file(path, root, kept)
            for test, verdict, why, kernels in map(json.loads, kept.read_text().splitlines()):
                print(f"{verdict}: {name}: {test}: {why}", flush=True)
                verdicts[verdict] += 1
                vouched.update(kernels if verdict == "passed" else ())
    print(dict(verdicts), "The references that a passing test ran:", *sorted(vouched), sep="\n")
    return bool(verdicts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
