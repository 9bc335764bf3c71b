"""Breakable graphs: the whole model is captured without Dynamo, and attention interrupts the capture."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture, BreakableCUDAGraphWrapper
from vllm.config import CUDAGraphMode

from ascend_compile.graph_capture.graph import Graph
from ascend_compile.platform import patches
from ascend_compile.platform.graph_inputs import named_arguments
from ascend_compile.platform.piecewise import PiecewiseGraphs
from ascend_compile.platform.session import Session


class Breaks(BreakableCUDAGraphCapture):
    """While this is active, vLLM hands `interrupt` each call that must stay outside the graph."""

    def __init__(self, interrupt: Callable[[Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._interrupt = interrupt

    def _begin_segment(self) -> None:
        self._capturing = True

    def _end_segment(self) -> None:
        self._capturing = False

    def add_eager(self, fn: Callable[[], Any]) -> Any:
        self._end_segment()
        result = self._interrupt(fn)
        self._begin_segment()
        return result


@contextlib.contextmanager
def breaking(session: Session, interrupt: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    with patches.applied(patches.DURING_BREAKABLE_CAPTURE, session), Breaks(interrupt):
        yield


def borrow(session: Session, original: Any) -> Callable[[Any], Any]:
    return lambda value: tree_map_only(Tensor, session.integration.pool.borrow, value)


class BreakableGraphs(PiecewiseGraphs):
    """Takes the place of vLLM's wrapper, which compares addresses only when logging at DEBUG."""

    def __init__(self, theirs: Any) -> None:
        super().__init__(theirs.runnable, theirs.vllm_config, CUDAGraphMode.PIECEWISE)
        self._name, self._is_last, self._key_fn = "breakable graph", True, theirs.key_fn
        self._compares = False  # the step's checker does, since it can restore the caches
        BreakableCUDAGraphWrapper._all_instances.add(self)

    def _key(self, context: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return context.batch_descriptor, self._key_fn and self._key_fn(*args, **kwargs)

    def _inputs(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[str], list[Any]]:
        return named_arguments(args, kwargs)

    def _recording(self, graph: Graph) -> contextlib.AbstractContextManager[None]:
        return breaking(self._session, graph.interrupt)
