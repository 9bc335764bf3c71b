"""Breakable graphs: the whole model is captured without Dynamo, and attention interrupts the capture."""

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.utils._pytree import tree_map_only
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture, BreakableCUDAGraphWrapper
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context

from ascend_compile.frontends.capture.following.follower import Crossing, Follower, fence
from ascend_compile.graph_capture.graph import DeviceGraph
from ascend_compile.graph_capture.observer import unobserved
from ascend_compile.ops.effects import CallArgs, CallKwargs
from ascend_compile.platform.graphs.inputs import named_arguments
from ascend_compile.platform.graphs.piecewise import PiecewiseGraphs
from ascend_compile.platform.patching import applied, patch
from ascend_compile.platform.session import Session
from ascend_compile.platform.vllm_types import BreakableWrapper, ForwardContext


class Breaks(BreakableCUDAGraphCapture):
    """While this is active, vLLM hands `interrupt` each call that must stay outside the graph."""

    def __init__(self, interrupt: Callable[[Callable[[], object]], object]) -> None:
        super().__init__()
        self._interrupt = interrupt

    def _begin_segment(self) -> None:
        self._capturing = True

    def _end_segment(self) -> None:
        self._capturing = False

    def add_eager(self, fn: Callable[[], object]) -> object:
        with fence("a graph break", Crossing.BREAK):
            self._end_segment()
            result = self._interrupt(fn)
            self._begin_segment()
        return result


@contextlib.contextmanager
def breaking(session: Session, interrupt: Callable[[Callable[[], object]], object]) -> Iterator[None]:
    with applied([weak_ref], session), Breaks(interrupt):
        yield


@patch(
    "vllm.compilation.breakable_cudagraph:weak_ref_tensor",
    "vLLM's function calls a CUDA extension, and only a graph's own pool can lend its memory.",
)
def weak_ref(session: Session, original: object) -> Callable[[object], object]:
    def lend(tensor: Tensor) -> Tensor:
        with fence("a graph break", Crossing.BREAK, tensor):
            return session.integration.pool.weak_ref(tensor)

    return lambda value: tree_map_only(Tensor, lend, value)


class BreakableGraphs(PiecewiseGraphs):
    """Takes the place of vLLM's wrapper, which compares addresses only when logging at DEBUG."""

    def __init__(self, theirs: BreakableWrapper) -> None:
        super().__init__(theirs.runnable, theirs.vllm_config, CUDAGraphMode.PIECEWISE)
        self._name, self._is_last, self._key_fn = "breakable graph", True, theirs.key_fn
        self._compares = False  # the step's checker does, since it can restore the caches
        BreakableCUDAGraphWrapper._all_instances.add(self)
        self.followers: list[Follower] = []
        """The first call of the model that is captured or rehearsed takes what is here, and runs under it."""
        self.is_rehearsing = False

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not self.is_rehearsing:
            return super().__call__(*args, **kwargs)
        get_forward_context().capturing = True
        with breaking(self._session, unobserved):
            return self._forward(args, kwargs)

    def _forward(self, args: CallArgs, kwargs: CallKwargs) -> object:
        with self.followers.pop().following() if self.followers else contextlib.nullcontext():
            return self.runnable(*args, **kwargs)

    def _key(self, context: ForwardContext, args: CallArgs, kwargs: CallKwargs) -> object:
        return context.batch_descriptor, self._key_fn and self._key_fn(*args, **kwargs)

    def _inputs(self, args: CallArgs, kwargs: CallKwargs) -> tuple[list[str], CallArgs]:
        return named_arguments(args, kwargs)

    def _recording(self, graph: DeviceGraph) -> contextlib.AbstractContextManager[None]:
        return breaking(self._session, graph.interrupt)


@patch(":breakable_cg_runner", "The graph manager names vLLM's own wrapper class.")
def our_breakable_graphs(theirs: BreakableWrapper) -> BreakableGraphs:
    return BreakableGraphs(theirs)
