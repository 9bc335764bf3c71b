"""Starts vllm-ascend alone and with us on the null NPU, and compares their decode steps."""

import argparse
import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ascend_compile.cli.remote import EngineError, Remote
from ascend_compile.files import InputError
from ascend_compile.platform.commands.weightless.question import Deployment, Question
from ascend_compile.platform.commands.weightless.schemes import SCHEMES
from ascend_compile.standin.environment import Python
from ascend_compile.timing.step import DecodeStep, StepComparison, compare

CONTEXT = 1024
_FROM_THE_STAND_IN = re.compile(
    r"^\w+Error: (?:the null NPU has |(?=.*'cann_ops_transformer))(.+)|null NPU: (.+)", re.MULTILINE
)


@dataclass(frozen=True)
class Counted:
    """The comparison, and both engines, which are still running."""

    steps: list[StepComparison]
    facts: Deployment
    stock: Remote
    ours: Remote


def add_scheme_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scheme",
        type=str.upper,
        choices=SCHEMES,
        help="how the model is quantised, if you have its config but not its quant_model_description.json",
    )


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
        theirs, own = steps_of(stock, "without ascend-compile"), steps_of(ours, "with ascend-compile")
        facts = ours.call("describe")
        steps = [compare(n * facts.tokens_per_request + question.prompt, n, theirs[n], own[n]) for n in own]
        yield Counted(steps, facts, stock, ours)


def steps_of(engine: Remote, side: str) -> dict[int, DecodeStep]:
    try:
        return dict(engine.call("steps"))
    except EngineError as error:
        if lack := _FROM_THE_STAND_IN.search(error.trace):
            raise InputError(
                f"our stand-in for the NPU cannot play this deployment: {lack[1] or lack[2]}"
            ) from error
        doubt = "The stand-in computes nothing, which can itself be the cause. A real NPU may serve this."
        raise EngineError(f"on our stand-in for the NPU, {side}, {error}\n{doubt}") from error
