"""Checks the layouts predicted for a size against each op's own rule: its kernel for meta tensors."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_compile.frontends.capture.following.follower import value_of
from ascend_compile.frontends.capture.record import (
    Free,
    Record,
    Scaled,
    Step,
    Value,
    decoded,
    leaves,
    refs_in,
    renumbered,
    span,
    specialised,
    written_by,
)
from ascend_compile.graph_capture.observer import storage_id, tensors_in

logger = logging.getLogger(__name__)


class _Call(NamedTuple):
    """A step apart from its record, so that every layer gives the same."""

    step: Step
    values: tuple[Value, ...]
    buffers: tuple[int, ...]


class ShapeRules:
    """Asks each question once, however many layers and rounds of rehearsals bring it up."""

    def __init__(self) -> None:
        self._record: Record | None = None
        self._calls: tuple[_Call, ...] = ()
        self._answers: dict[_Call, bool] = {}

    def confirm(self, record: Record, tokens: int) -> bool:
        """Whether every step's results are as the record predicts. An op with no rule confirms nothing."""
        if record is not self._record:
            self._record, self._calls = record, _calls_that_follow_the_batch(record)
        for call in specialised(self._calls, tokens):
            if call not in self._answers:
                self._answers[call] = _holds(call)
            if not self._answers[call]:
                logger.debug("%d tokens are rehearsed, since no shape rule confirms %s", tokens, call)
                return False
        return True


def _calls_that_follow_the_batch(record: Record) -> tuple[_Call, ...]:
    calls: dict[_Call, None] = {}
    for step in record.steps:
        if step.result:
            used = [*dict.fromkeys(refs_in((step.args, step.kwargs, step.result)))]
            buffers = [record.buffers[value] for value in used]
            values = tuple(record.values[value] for value in used)
            local = renumbered(step._replace(segment=0), used.index)
            calls[_Call(local, values, tuple(map(buffers.index, buffers)))] = None
    return tuple(call for call in calls if any(isinstance(leaf, Scaled) for leaf in leaves(call)))


def _holds(call: _Call) -> bool:
    step = call.step
    try:
        tensors = {value: _meta(call.values[value]) for value in refs_in((step.args, step.kwargs))}
        args, kwargs = decoded((step.args, step.kwargs), tensors.__getitem__, _for_meta)
        results = tensors_in(step.op(*args, **dict(kwargs)))
    except Exception:  # the rehearsal of this size then shows whether the real op fails too
        logger.debug("The shape rule of %s failed", step.op, exc_info=True)
        return False
    wanted = [*refs_in(step.result)]
    if len(results) != len(wanted):
        return False
    buffers = {storage_id(tensor): call.buffers[value] for value, tensor in tensors.items()}
    given, written = {*buffers.values()}, written_by(step)
    for value, result in zip(wanted, results, strict=True):
        if value in written:  # the op gives it back, although a vendor's rule may make a new one
            continue
        want, buffer = call.values[value], call.buffers[value]
        if buffers.get(storage_id(result)) != (buffer if buffer in given else None):
            return False
        if not (_is_that_view if buffer in given else _is_that_result)(result, want):
            return False
    return True


def _is_that_view(result: Tensor, want: Value) -> bool:
    return value_of(result)[:3] == want[:3] and want.offset in (None, result.storage_offset())


def _is_that_result(result: Tensor, want: Value) -> bool:
    """An NPU makes its results contiguous, where the rule keeps the order of an input's dimensions."""
    if (result.dtype, result.shape) != want[:2]:
        return False
    dims = zip(want.shape, want.stride, result.stride(), strict=True)
    return all(a == b or size == 1 for size, a, b in dims) or _meta(want).is_contiguous()


def _meta(value: Value) -> Tensor:
    dtype, shape, stride, offset = value
    memory = torch.empty((offset or 0) + span(shape, stride), dtype=dtype, device="meta")
    return memory.as_strided(shape, stride, offset)


def _for_meta(argument: object) -> object:
    if isinstance(argument, Free):
        return 1.0
    return torch.device("meta") if isinstance(argument, torch.device) else argument
