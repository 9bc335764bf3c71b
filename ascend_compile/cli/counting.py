"""Starts vllm-ascend alone and with us on the null NPU, and compares their decode steps."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ascend_compile.cli.remote import EngineError, Remote
from ascend_compile.platform.commands.weightless.question import Deployment, Question
from ascend_compile.standin.environment import Python
from ascend_compile.timing.step import DecodeStep, StepComparison, compare

CONTEXT = 1024


@dataclass(frozen=True)
class Counted:
    """The comparison, and our engine, which is still running."""

    steps: list[StepComparison]
    facts: Deployment
    ours: Remote


@contextlib.contextmanager
def counted_engine(
    python: Python, model: str, flags: Sequence[str], question: Question, choice: str
) -> Iterator[Remote]:
    """`python` has the stand-in NPU, and `choice` is the value of ASCEND_COMPILE."""
    with tempfile.TemporaryDirectory(prefix="ascend_compile_") as scratch:
        python = python.with_env({"ASCEND_COMPILE": choice, "TMPDIR": scratch})
        args = model, flags, question, Path(scratch)
        with Remote("weightless.estimate:CountedEngine", *args, python=python, waits=False) as engine:
            yield engine


@contextlib.contextmanager
def count(python: Python, model: str, flags: Sequence[str], question: Question) -> Iterator[Counted]:
    # A dump's remarks are counted over every layer.
    mine = replace(question, runs_all_layers=True) if question.dump_dir else question
    with (
        counted_engine(python, model, flags, replace(question, dump_dir=None), "off") as stock,
        counted_engine(python, model, flags, mine, "auto") as ours,
    ):
        theirs, own = (
            _steps_of(stock, "vllm-ascend alone"),
            _steps_of(ours, "vllm-ascend with ascend-compile"),
        )
        facts = ours.call("describe")
        steps = [compare(n * facts.tokens_per_request, n, theirs[n], own[n]) for n in own]
        yield Counted(steps, facts, ours)


def _steps_of(engine: Remote, name: str) -> dict[int, DecodeStep]:
    try:
        return dict(engine.call("steps"))
    except EngineError as error:
        raise EngineError(f"under {name}, {error}") from error
