"""Counts a deployment's decode step as `ascend-compile estimate` does, but forked, to save the imports."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ascend_compile.cli.counting import CONTEXT
from ascend_compile.files import as_type, write_atomically
from ascend_compile.platform.commands.weightless.question import Question
from ascend_compile.standin import settings
from ascend_compile.timing.chips import CHIPS
from ascend_compile.timing.step import DecodeStep
from tools.forked import private_vllm_cache, run_forked
from tools.null_npu.families import FAMILIES, write_config

BATCH = 8


@dataclass(frozen=True)
class Setup:
    """One of `families` at its real size, and how it is served."""

    family: str
    chip: str
    flags: Sequence[str]
    scheme: str | None = None
    exported: Mapping[str, str] = field(default_factory=dict)


def count(setup: Setup, choice: str, kept: Path) -> DecodeStep:
    """`choice` is the value of ASCEND_COMPILE. The result goes to `kept`, or comes from it."""
    if not kept.exists():
        assert setup.chip == settings.chip(), "a fork has the chip of its parent"
        with tempfile.TemporaryDirectory() as scratch:
            cache = private_vllm_cache(Path(scratch, "cache"))
            env = {**setup.exported, "ASCEND_COMPILE": choice, "VLLM_CACHE_ROOT": cache, "TMPDIR": scratch}
            step = run_forked(_count, setup, Path(scratch), env=env).result
        write_atomically(kept, json.dumps(dataclasses.asdict(step)))
    return as_type(DecodeStep, json.loads(kept.read_text()), str(kept))


def _count(setup: Setup, scratch: Path) -> DecodeStep:
    from ascend_compile.platform.commands.weightless.estimate import CountedEngine

    os.chdir(scratch)
    model = write_config(FAMILIES[setup.family].real(), scratch / "model")
    question = Question(setup.chip, [BATCH], CONTEXT, scheme=setup.scheme)
    (step,) = CountedEngine(str(model), setup.flags, question, scratch).steps().values()
    return step


def on_chip(chip: str) -> dict[str, str]:
    """The environment of a new process that plays this chip."""
    return os.environ | {"NULL_NPU_SOC": CHIPS[chip].soc}
