"""Importing this makes the pass in CRASHING_PASS crash on the last rank, in the front end in CRASHING_IN."""

import contextlib
import os

from ascend_compile.backend.pipeline import Pipeline

_optimise, _step = Pipeline.optimise, Pipeline._step


def _crashing_step(pipeline, graph, history, name, stage):
    from vllm.distributed import get_tp_group

    with _step(pipeline, graph, history, name, stage):
        if (name, pipeline.front_end) == (os.environ["CRASHING_PASS"], os.environ["CRASHING_IN"]):
            assert not get_tp_group().is_last_rank, "planted"
        yield


def _noting_the_front_end(pipeline, traced):
    pipeline.front_end = "capture" if traced.info.captured else "dynamo"
    return _optimise(pipeline, traced)


Pipeline.optimise, Pipeline._step = _noting_the_front_end, contextlib.contextmanager(_crashing_step)


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
