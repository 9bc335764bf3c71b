"""Traces a deployment's steps as `ascend-compile estimate` does, but forked, to save the imports."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ascend_compile.cli.counting import CONTEXT
from ascend_compile.files import as_type, write_atomically
from ascend_compile.platform.commands.weightless.question import Question
from ascend_compile.standin import settings
from ascend_compile.timing.chips import CHIPS
from ascend_compile.timing.step import DecodeStep, estimate_step
from ascend_compile.timing.trace import Stretch
from tools.forked import private_vllm_cache, run_forked
from tools.null_npu.families import Config, write_config


@dataclass(frozen=True)
class Setup:
    """A model at its real size, and how it is served."""

    config: Config
    chip: str
    flags: Sequence[str]
    scheme: str | None = None
    exported: Mapping[str, str] = field(default_factory=dict)


class Batch(NamedTuple):
    requests: int = 8
    context: int = CONTEXT
    prompt: int = 0


def count(setup: Setup, choice: str, kept: Path, batches: Sequence[Batch] = (Batch(),)) -> list[DecodeStep]:
    """`choice` is the value of ASCEND_COMPILE. The traces go to `kept`, or come from it."""
    return [estimate_step(trace, CHIPS[setup.chip]) for trace in traces(setup, choice, kept, batches)]


def traces(setup: Setup, choice: str, kept: Path, batches: Sequence[Batch]) -> list[list[Stretch]]:
    if not kept.exists():
        assert setup.chip == settings.chip(), "a fork has the chip of its parent"
        with tempfile.TemporaryDirectory() as scratch:
            cache = private_vllm_cache(Path(scratch, "cache"))
            env = {**setup.exported, "ASCEND_COMPILE": choice, "VLLM_CACHE_ROOT": cache, "TMPDIR": scratch}
            done = run_forked(_trace, setup, batches, Path(scratch), env=env)
        write_atomically(kept.with_suffix(".log"), done.output)
        write_atomically(kept, json.dumps(done.result, default=dataclasses.asdict))
    return list(as_type(list[list[Stretch]], json.loads(kept.read_text()), str(kept)))


def _trace(setup: Setup, batches: Sequence[Batch], scratch: Path) -> list[list[Stretch]]:
    from ascend_compile.platform.commands.weightless.estimate import CountedEngine

    os.chdir(scratch)
    model, requests = write_config(setup.config, scratch / "model"), [batch.requests for batch in batches]
    question = Question(
        setup.chip, requests, CONTEXT, prompt=max(x.prompt for x in batches), scheme=setup.scheme
    )
    engine = CountedEngine(str(model), setup.flags, question, scratch)
    most = engine.config.scheduler_config.max_num_seqs
    return [engine.trace(min(n, most - bool(prompt)), context, prompt) for n, context, prompt in batches]


def run_on_chip(chip: str, module: str, *args: str, quietly: bool = True) -> None:
    """Runs a tool in a new process that plays this chip."""
    env, output = os.environ | {"NULL_NPU_SOC": CHIPS[chip].soc}, subprocess.DEVNULL if quietly else None
    subprocess.run([sys.executable, "-m", module, *args], env=env, stdout=output, check=True)
