"""Starts vllm-ascend alone and with us on the null NPU, and compares their decode steps."""

import contextlib
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascend_compile.cli.remote import EngineError, Remote
from ascend_compile.timing.chips import CHIPS, chip_of
from ascend_compile.timing.step import DecodeStep, StepComparison, compare

CONTEXT = 1024


@dataclass(frozen=True)
class Counted:
    """The comparison, and our engine, which is still running."""

    steps: list[StepComparison]
    facts: dict[str, Any]
    ours: Remote


def has_stand_in_npu() -> bool:
    """`tools/run npu` and `tools/run sim` load the stand-in into every process."""
    maps = Path("/proc/self/maps")
    return maps.exists() and "libnull_npu.so" in maps.read_text()


def stand_in_chip() -> str:
    return chip_of(os.environ.get("NULL_NPU_SOC", CHIPS["A2"].soc))


def on_the_null_npu() -> str:
    """The user's own command, as it would run there."""
    return shlex.join(["tools/run", "npu", "ascend-compile", *sys.argv[1:]])


@contextlib.contextmanager
def counted_engine(
    model: str, flags: Sequence[str], question: Mapping[str, Any], choice: str
) -> Iterator[Remote]:
    """`choice` is the value of ASCEND_COMPILE."""
    env = {"ASCEND_COMPILE": choice, "NULL_NPU_COMPUTE": "0", "NULL_NPU_SOC": CHIPS[question["chip"]].soc}
    with tempfile.TemporaryDirectory(prefix="ascend_compile_") as scratch:
        question, env["TMPDIR"] = {**question, "scratch": Path(scratch)}, scratch
        with Remote(
            "weightless.estimate:CountedEngine", model, flags, question, env=env, waits=False
        ) as engine:
            yield engine


@contextlib.contextmanager
def count(model: str, flags: Sequence[str], **question: Any) -> Iterator[Counted]:
    """The arguments are those of `platform.commands.estimate.Question`."""
    # A dump's remarks are counted over every layer.
    mine = {**question, "runs_all_layers": True} if question.get("dump_dir") else question
    with (
        counted_engine(model, flags, {**question, "dump_dir": None}, "off") as stock,
        counted_engine(model, flags, mine, "auto") as ours,
    ):
        theirs, own = (
            _steps_of(stock, "vllm-ascend alone"),
            _steps_of(ours, "vllm-ascend with ascend-compile"),
        )
        facts = ours.call("describe")
        steps = [compare(n * facts["tokens_per_request"], n, theirs[n], own[n]) for n in own]
        yield Counted(steps, facts, ours)


def _steps_of(engine: Remote, name: str) -> dict[int, DecodeStep]:
    try:
        return dict(engine.call("steps"))
    except EngineError as error:
        raise EngineError(f"under {name}, {error}") from error
