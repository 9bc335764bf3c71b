"""Makes graphs behave like a function, for callers that know nothing of capture."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_compile.graph_capture.check import Snapshot, compare_with_eager
from ascend_compile.graph_capture.graph import Graph, GraphPool
from ascend_compile.graph_capture.inputs import signature, unexpanded
from ascend_compile.graph_capture.watch import storage_id, tensors_in

DEFAULT_MAX_GRAPHS = 32


@dataclass(frozen=True)
class _Captured:
    graph: Graph
    inputs: list[Any]
    outputs: Sequence[Any]


class Replayer:
    """The first call with given sizes and addresses runs uncaptured, and the second captures.

    Weights, and inputs that are written to, are used where they are, so moving one leads to a new graph. The
    other inputs are copied in, and results are copied out. Only the `max_graphs` most recent are kept.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        pool: GraphPool,
        weights: Collection[int],
        written: Collection[int],
        on_capture: Callable[[Graph], None],
        on_refusal: Callable[[str], None],
        check: bool = False,
        max_graphs: int | None = None,
        max_bytes: int | None = None,
    ) -> None:
        self._function, self._pool, self._check = function, pool, check
        self._in_place, self._written = {*weights, *written}, written
        self._on_capture, self._on_refusal = on_capture, on_refusal
        self._max_graphs, self._max_bytes = max_graphs or DEFAULT_MAX_GRAPHS, max_bytes
        self._refused = False
        self._lock = threading.Lock()
        self.graphs: OrderedDict[Any, _Captured | None] = OrderedDict()

    def __call__(self, *args: Any) -> Sequence[Any]:
        # Inside the caller's own capture, the kernels must be launched so that its graph holds them.
        if self._refused or self._pool.is_capturing() or self._copy_would_hide_a_write(args):
            return self._function(*args)
        key = tuple(
            (arg.shape, arg.stride(), arg.dtype) if self._is_copied(i, arg) else signature(arg)
            for i, arg in enumerate(args)
        )
        with self._lock:
            if key not in self.graphs:
                return self._first_call(key, args)
            self.graphs.move_to_end(key)
            captured = self.graphs[key] = self.graphs[key] or self._capture(args)
            return self._replay(captured, args) if captured else self._function(*args)

    def _is_copied(self, i: int, arg: Any) -> bool:
        return isinstance(arg, Tensor) and i not in self._in_place

    def _copy_would_hide_a_write(self, args: Sequence[Any]) -> bool:
        written = {storage_id(args[i]) for i in self._written}
        return bool(written) and any(
            self._is_copied(i, x) and storage_id(x) in written for i, x in enumerate(args)
        )

    def _first_call(self, key: Any, args: Sequence[Any]) -> Sequence[Any]:
        outputs = self._function(*args)
        results = [storage_id(tensor) for tensor in tensors_in(outputs)]
        if len(set(results)) < len(results) or not set(results).isdisjoint(map(storage_id, tensors_in(args))):
            self._refuse("a result shares memory with an input or another result, which copies would not")
        else:
            self.graphs[key] = None
            while len(self.graphs) > self._max_graphs:
                self.graphs.popitem(last=False)
        return outputs

    def _refuse(self, reason: str) -> None:
        self._refused = True
        self.graphs.clear()
        self._on_refusal(reason)

    def _capture(self, args: Sequence[Any]) -> _Captured | None:
        with torch.inference_mode():
            inputs = [_buffer_for(arg) if self._is_copied(i, arg) else arg for i, arg in enumerate(args)]
            self._copy_in(inputs, args)
            try:
                with self._pool.capture(self._check) as graph:
                    outputs = self._function(*inputs)
            except RuntimeError as error:  # the same call has already run uncaptured, so capture is the cause
                self._refuse(str(error).strip().splitlines()[0])
                return None
            outputs = [self._pool.borrow(out) if isinstance(out, Tensor) else out for out in outputs]
        if self._max_bytes and (size := self._pool.size()) > self._max_bytes:
            self._refuse(f"the graphs need {size} bytes, and max_graph_bytes is {self._max_bytes}")
            return None
        self._on_capture(graph)
        return _Captured(graph, [x if self._is_copied(i, x) else None for i, x in enumerate(inputs)], outputs)

    def _copy_in(self, buffers: Sequence[Any], args: Sequence[Any]) -> None:
        for i, (buffer, arg) in enumerate(zip(buffers, args, strict=True)):
            if self._is_copied(i, arg):
                unexpanded(buffer).copy_(unexpanded(arg))

    def _replay(self, captured: _Captured, args: Sequence[Any]) -> Sequence[Any]:
        with torch.inference_mode():
            self._copy_in(captured.inputs, args)
            before = Snapshot({f"input {i}": args[i] for i in self._written if self._check})
            captured.graph.replay()
            if self._check:
                inputs = [arg if own is None else own for own, arg in zip(captured.inputs, args, strict=True)]
                compare_with_eager(
                    "the graph", captured.graph, captured.outputs, lambda: self._function(*inputs), before
                )
        torch.autograd.graph.increment_version([args[i] for i in self._written])
        return [out.clone() if isinstance(out, Tensor) else out for out in captured.outputs]


def _buffer_for(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
