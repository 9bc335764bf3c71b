"""Capture and replay with aclgraph."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_npu

from ascend_compile.devices.ascend.launches import AclObserver
from ascend_compile.graph_capture.errors import CaptureError, NoMoreGraphs, model_line
from ascend_compile.graph_capture.graph import DeviceGraph, GraphPool
from ascend_compile.graph_capture.observer import unobserved

_FEWER_GRAPHS = (
    "The device has no streams left for another graph. Capture fewer sizes (see `ascend-compile plan`), "
    "set the option max_graphs, or use -cc.cudagraph_mode=FULL_DECODE_ONLY"
)
_NO_WAITING = (
    "The model waits for the device, which a graph cannot record. Move that out of the captured code"
)
_ADVICE = {
    "207008": _FEWER_GRAPHS,
    "stream resources are insufficient": _FEWER_GRAPHS,
    "alloc sq cq fail": "Upgrade the HDK to 25.5.1 or later, which holds more graphs, or capture fewer sizes",
    "207001": "The device is out of memory. Lower --gpu-memory-utilization, or set max_graph_bytes",
    "107027": _NO_WAITING,
    "107028": _NO_WAITING,
    "107030": _NO_WAITING,
    "cannot run aclop": "Avoid legacy operators with torch.npu.config.allow_internal_format = False",
    "task_queue_enable": "Graphs need TASK_QUEUE_ENABLE=1 or 0",
}


@contextlib.contextmanager
def advice(kind: type[CaptureError] = CaptureError) -> Iterator[None]:
    """Turn CANN's capture errors into what to do about them."""
    try:
        yield
    except CaptureError:
        raise
    except RuntimeError as error:
        for sign, remedy in _ADVICE.items():
            if sign in str(error).lower():
                raise kind(f"capture failed at {model_line(error)} ({sign}). {remedy}.") from error
        raise


class _Segments:
    """One aclgraph, or several with the calls that interrupted the capture between them."""

    def __init__(self, card: torch.device, pool: object) -> None:
        self._card, self._pool = card, pool
        self.graphs: list[Any] = []
        self._calls: list[Callable[[], object]] = []
        self._open: Any = None

    def begin(self) -> None:
        graph = torch_npu.npu.NPUGraph()
        with advice(NoMoreGraphs):
            graph.capture_begin(self._pool)
        self._open = graph

    def end(self) -> None:
        graph, self._open = self._open, None
        if graph is not None:
            graph.capture_end()
            self.graphs.append(graph)
            self._calls.append(graph.replay)

    def interrupt(self, call: Callable[[], object]) -> object:
        unobserved(self.end)
        self._calls.append(call)
        result = unobserved(call)
        unobserved(self.begin)
        return result

    def replay(self) -> None:
        if torch_npu.npu.current_device() != self._card.index:
            with torch_npu.npu.device(self._card):
                return self.replay()
        for call in self._calls:
            call()
        return None


class AclGraphPool(GraphPool):
    """Captures aclgraphs that share one memory pool on one card."""

    def __init__(
        self, card: torch.device, handle: Callable[[], Any] | None = None, super_kernels: bool = False
    ) -> None:
        """`handle` gives vLLM's pool, which it replaces while profiling and after a fault."""
        self._handle, self._super_kernels = handle or self._own_handle, super_kernels
        self._own: object = None
        self._graphs: weakref.WeakSet[_Segments] = weakref.WeakSet()
        self.card, self._stream = card, torch_npu.npu.Stream(card)

    @contextlib.contextmanager
    def capture(self, check: bool = False) -> Iterator[DeviceGraph]:
        # Not torch.npu.graph: that empties both caches for every piece, and a failure leaves its stream set.
        segments, observer = _Segments(self.card, self._handle()), AclObserver(check)
        self._graphs.add(segments)
        torch_npu.npu.synchronize(self.card)
        with advice(), torch_npu.npu.device(self.card), torch_npu.npu.stream(self._stream):
            segments.begin()
            try:
                with observer:
                    yield DeviceGraph(segments.replay, observer, segments.interrupt)
            finally:
                segments.end()
        for graph in segments.graphs if self._super_kernels else ():
            graph.super_kernel_optimize()

    def _own_handle(self) -> Any:
        if not self._graphs:  # a pool whose graphs have all gone may not be used again
            self._own = torch_npu.npu.graph_pool_handle()
        return self._own

    def is_capturing(self) -> bool:
        return bool(torch_npu.npu.is_current_stream_capturing())

    def weak_ref(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch_npu.npu.device(self.card):
            return tensor if tensor.is_cpu else torch_npu._C._weak_ref_tensor(tensor)

    def size(self) -> int:
        segments, handle = torch_npu.npu.memory_snapshot(), tuple(self._handle())
        return sum(s["total_size"] for s in segments if tuple(s.get("segment_pool_id", ())) == handle)
