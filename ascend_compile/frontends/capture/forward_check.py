"""Tries a family's plans on the model itself, before they are captured, and says which segments are wrong."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from ascend_compile.checks.choices import Choices
from ascend_compile.checks.forward import DISTINCT_TOKENS, ForwardComparison, leaving_no_trace
from ascend_compile.checks.trial import Agree
from ascend_compile.frontends.capture.following.follower import Follower
from ascend_compile.frontends.capture.following.guided import Lockstep, Witness
from ascend_compile.frontends.capture.record import refs_in, source_of
from ascend_compile.frontends.capture.script import Part, Script
from ascend_compile.graph_capture.errors import gist

logger = logging.getLogger(__name__)


class Forward(Protocol):
    """One capture size's forward, run outside any capture but along the path that a capture takes."""

    tokens: int
    is_one_graph: bool
    """Whether its graph has no breaks, and changes nothing more if it is replayed again and again."""

    def warm_up(self) -> None:
        """Runs it plainly, so that whatever it makes on first use exists."""

    def run(
        self, follower: Follower, distinct: int | None = None, around: "Around" = contextlib.nullcontext
    ) -> None:
        """With `distinct`, on so many different made-up tokens, which write the KV cache.

        `around` surrounds the model's call.
        """

    def visible(self, tensor: Tensor) -> Tensor:
        """The part of a tensor that such a run can change."""


Around = Callable[[], contextlib.AbstractContextManager[object]]
MakeFollower = Callable[[Witness | None], Lockstep]


class TrialFailed(Exception):
    """A run left its record or raised, on some rank. No one segment is known to be at fault."""


class ForwardCheck:
    """Runs one size's forward. All ranks make the same runs, whatever each one finds."""

    def __init__(self, forward: Forward, script: Script, device: torch.device, agree: Agree) -> None:
        self._forward, self._script, self._device, self._agree = forward, script, device, agree

    def run(
        self, follower: Lockstep, distinct: int | None = None, around: Around = contextlib.nullcontext
    ) -> None:
        failure = failure_of(lambda: self._forward.run(follower, distinct, around))
        if failure := self._agree(follower.departure or (failure and f"a trial run failed: {failure}")):
            raise TrialFailed(failure)

    def wrong_parts(self, old: MakeFollower, new: MakeFollower) -> dict[int, float]:
        """Each with its error. A rounding can tip a near tie between experts, which is no fault."""
        first = self._compare(old, new, None)
        parts = self._script.parts
        forgiven = {i for i in first.errors.keys() - first.nans if _chooses(parts[i])}
        if not self._agree("again" if forgiven else None):
            return first.errors
        again = self._compare(old, new, Choices(self._device.type)).errors
        return {i: error for i, error in first.errors.items() if i in again or i not in forgiven}

    def _compare(self, old: MakeFollower, new: MakeFollower, choices: Choices | None) -> ForwardComparison:
        @contextlib.contextmanager
        def around() -> Iterator[None]:
            with leaving_no_trace(self._device, self._forward.visible), choices or contextlib.nullcontext():
                yield

        comparison = ForwardComparison(self._script.dtypes(), self._forward.visible)
        self.run(old(comparison.note_unfused), DISTINCT_TOKENS, around)
        if choices:
            choices.pinned = True
        self.run(new(comparison.check_fused), DISTINCT_TOKENS, around)
        return comparison


def _chooses(part: Part) -> bool:
    """Whether some step makes indices from scores."""
    values = part.segment.values

    def has(template: object, *dtypes: torch.dtype) -> bool:
        return any(values[i].dtype in dtypes for i in refs_in(template))

    floats = torch.float32, torch.float16, torch.bfloat16
    steps = part.segment.steps
    return any(has(step.args, *floats) and has(step.result, torch.int32, torch.int64) for step in steps)


def described(part: Part, error: float) -> str:
    sources = [*filter(None, map(source_of, part.origins))] or ["compiled code"]
    return f"from {sources[0]} to {sources[-1]}, its error is {error:.3g} times the tolerance"


def failure_of(action: Callable[[], None]) -> str | None:
    try:
        action()
    except Exception as error:
        logger.warning("A run of the forward failed:", exc_info=True)
        return gist(error)
    return None
