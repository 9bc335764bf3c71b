"""Reaching into a live engine, and faults to plant in one."""

import contextlib
import json
import logging
from types import SimpleNamespace

import pytest
import torch

PROMPTS = [[5, 9, 200], [17] * 11, list(range(30, 52))]
"""Three requests, and so no batch of a capture size."""
FAULT = SimpleNamespace(scale=1.0, leaks=None, during_capture=lambda x: None)


def worker_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


def runner_of(llm):
    return worker_of(llm).model_runner


def report_in(folder, rank=0):
    return json.loads((folder / f"rank_{rank}_dp_0" / "report.json").read_text())


def settings_in(report):
    return {
        setting["name"]: (setting["requested"], setting["effective"], setting["reason"])
        for setting in report["settings"]
    }


@contextlib.contextmanager
def failing(llm, error, match):
    """Expects a step to fail, and then clears the engine for the next test."""
    engine = llm.llm_engine
    try:
        with pytest.raises(error, match=match):
            yield
    finally:
        engine.abort_request(list(engine.output_processor.request_states), internal=True)
    assert llm.reset_prefix_cache()


@contextlib.contextmanager
def replaced(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        yield


@contextlib.contextmanager
def warnings_logged():
    messages, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("ascend_compile")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


def _planted(x: torch.Tensor) -> torch.Tensor:
    if FAULT.leaks is None:
        FAULT.leaks = torch.zeros(1, dtype=torch.bool, device=x.device)
    FAULT.during_capture(x)
    return x * FAULT.scale + torch.where(FAULT.leaks, x.mean(0), 0)


def plant_op(module_class):
    """Pass the module's result through a vLLM op that changes nothing until `FAULT` does."""
    from vllm.utils.torch_utils import direct_register_custom_op

    direct_register_custom_op("planted", _planted, fake_impl=torch.empty_like)
    forward = module_class.forward
    module_class.forward = lambda self, x: torch.ops.vllm.planted(forward(self, x))
