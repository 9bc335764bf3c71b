"""Makes graphs behave like a function, for callers that know nothing of capture."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_compile.checks.replay import Snapshot, compare_with_eager
from ascend_compile.graph_capture.errors import first_line
from ascend_compile.graph_capture.graph import DeviceGraph, GraphPool
from ascend_compile.graph_capture.inputs import overlap, reach, signature, unexpanded
from ascend_compile.graph_capture.observer import storage_id, tensors_in
from ascend_compile.ops.effects import CallArgs
from ascend_compile.report import Refusal

DEFAULT_MAX_GRAPHS = 32
_FEW_SHAPES, _OFTEN = 8, 16
"""A capture costs about ten calls. So among more than a few passing shapes, one must come often to get it."""
_MOVES_OF_A_WRITTEN_INPUT = 2


@dataclass(frozen=True)
class _Captured:
    """A graph, with the buffers that it reads and writes."""

    graph: DeviceGraph
    inputs: list[Any]
    outputs: Sequence[object]
    storages: Sequence[Tensor | None]
    """For each result that is a view with an offset, gaps or repeats, its buffer up to the result's end."""


class Replayer:
    """Runs a call uncaptured at first, and captures it once its sizes and addresses keep coming back.

    Weights, and inputs that are written to, are used where they are, so moving one leads to a new graph. The
    other inputs are copied in, and results are copied out. Only the `max_graphs` most recent are kept.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[object]],
        pool: GraphPool,
        weights: Collection[int],
        written: Collection[int],
        on_capture: Callable[[DeviceGraph], None],
        on_refusal: Callable[[Refusal], None],
        check: bool = False,
        max_graphs: int | None = None,
        max_bytes: int | None = None,
    ) -> None:
        self._function, self._pool, self._check = function, pool, check
        self._in_place, self._written = {*weights, *written}, written
        self._on_capture, self._on_refusal = on_capture, on_refusal
        self._max_graphs, self._max_bytes = max_graphs or DEFAULT_MAX_GRAPHS, max_bytes
        self._most_remembered = max(self._max_graphs, DEFAULT_MAX_GRAPHS)
        self._refused = False
        self._remarked: set[str] = set()
        self._addresses: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        """For each recent layout without a graph: its latest key, and how often that has changed."""
        self._lock = threading.Lock()
        self._input_memory: dict[int, Tensor] = {}
        self._previous: object = None
        self._uncaptured: OrderedDict[Hashable, int] = OrderedDict()
        """How often each recent shape without a graph has come."""
        self.graphs: OrderedDict[Hashable, _Captured] = OrderedDict()

    def __call__(self, *args: Any) -> Sequence[object]:
        # Inside the caller's own capture, the kernels must be launched so that its graph holds them.
        if self._refused or self._pool.is_capturing():
            return self._function(*args)
        if self._copy_would_hide_a_write(args):
            self._remark(
                "overlap",
                "calls run uncaptured where an input that is written shares memory with another input, "
                "since a graph would read a copy of that one",
                "pass a clone",
            )
            return self._function(*args)
        key = tuple(
            (arg.shape, arg.stride(), arg.dtype) if self._is_copied(i, arg) else _identity(arg)
            for i, arg in enumerate(args)
        )
        with self._lock:
            previous, self._previous = self._previous, key
            if not (captured := self.graphs.pop(key, None)):
                count = self._uncaptured.pop(key, 0)
                is_steady = key == previous or len(self._uncaptured) < _FEW_SHAPES
                if count + 1 < (2 if is_steady else _OFTEN):
                    _remember(self._uncaptured, key, count + 1, self._most_remembered)
                    if not count:
                        self._explain_new_key(key, args)
                    return self._function(*args) if count else self._first_call(args)
                if not (captured := self._capture(args)):
                    return self._function(*args)
            _remember(self.graphs, key, captured, self._max_graphs)
            return self._replay(captured, args)

    def _is_copied(self, i: int, arg: object) -> bool:
        return isinstance(arg, Tensor) and i not in self._in_place

    def _copy_would_hide_a_write(self, args: CallArgs) -> bool:
        return bool(self._written) and overlap(
            [args[i] for i in self._written], [x for i, x in enumerate(args) if self._is_copied(i, x)]
        )

    def _first_call(self, args: CallArgs) -> Sequence[object]:
        outputs = self._function(*args)
        results = [storage_id(tensor) for tensor in tensors_in(outputs)]
        if len(set(results)) < len(results) or not set(results).isdisjoint(map(storage_id, tensors_in(args))):
            self._refuse(
                "a result shares memory with an input or another result, and a replay's copies would not. It "
                "still runs fused, which is enough for a prefill",
                "Return a .clone() of that result, or do not return it.",
            )
        return outputs

    def _explain_new_key(self, key: tuple[object, ...], args: CallArgs) -> None:
        """A few new keys are a warm-up. Where they keep coming, the report says what changes."""
        layout = tuple(
            (arg.shape, arg.stride(), arg.dtype) if isinstance(arg, Tensor) else part
            for arg, part in zip(args, key, strict=True)
        )
        last, moves = self._addresses.pop(layout, (key, 0))
        _remember(self._addresses, layout, (key, moves := moves + (key != last)), self._most_remembered)
        moved = [i for i, part in enumerate(key) if part != last[i]]
        # Layers that share this code take turns with their weights, and are captured if we remember them all.
        is_written = all(i in self._written for i in moved)
        if moved and moves >= (_MOVES_OF_A_WRITTEN_INPUT if is_written else self._most_remembered):
            i = moved[0]
            self._remark(
                "address",
                f"input {i}, of shape {list(args[i].shape)}, keeps coming at a new address. It is "
                f"{'written' if i in self._written else 'a weight'}, so a graph uses it in place, and calls "
                "run uncaptured until one address comes back often",
                "reuse one tensor",
            )
        elif len(self._uncaptured) >= _FEW_SHAPES and len(self._addresses) >= _FEW_SHAPES:
            self._remark(
                "shapes",
                "the inputs' shapes or numbers keep changing, and each set runs uncaptured until it comes "
                f"twice in a row, or {_OFTEN} times",
                "pad to a few sizes",
            )

    def _remark(self, cause: str, reason: str, remedy: str) -> None:
        if cause not in self._remarked:
            self._remarked.add(cause)
            self._on_refusal(Refusal(f"{reason}. To have them captured, {remedy}", f"{remedy.capitalize()}."))

    def _refuse(self, reason: str, advice: str | None = None) -> None:
        self._refused = True
        self.graphs.clear()
        self._input_memory.clear()
        self._on_refusal(Refusal(reason, advice))

    def _capture(self, args: CallArgs) -> _Captured | None:
        with torch.inference_mode():
            inputs = [
                self._buffer_for(i, arg) if self._is_copied(i, arg) else arg for i, arg in enumerate(args)
            ]
            self._copy_in(inputs, args)
            try:
                with self._pool.capture(self._check) as graph:
                    outputs = self._function(*inputs)
            except Exception as error:  # if capture is not the cause, the uncaptured call raises it again
                self._refuse(first_line(error))
                return None
            storages = [self._weak_ref(_whole_storage(out)) for out in outputs]
            results = [self._weak_ref(out) for out in outputs]
        captured = _Captured(
            graph, [x if self._is_copied(i, x) else None for i, x in enumerate(inputs)], results, storages
        )
        if self._max_bytes and (size := self._size(captured)) > self._max_bytes:
            self._refuse(
                f"the graphs need {size} bytes, and max_graph_bytes is {self._max_bytes}",
                f"Raise the option max_graph_bytes to at least {size}.",
            )
            return None
        self._on_capture(graph)
        return captured

    def _buffer_for(self, i: int, tensor: Tensor) -> Tensor:
        """Gives an input its buffer. All graphs share it, and it doubles when it must grow."""
        memory, needed = self._input_memory.get(i), reach(tensor) // tensor.element_size()
        if memory is None or memory.dtype != tensor.dtype or len(memory) < needed:
            size = needed if memory is None else max(needed, 2 * len(memory))
            memory = self._input_memory[i] = torch.empty(size, dtype=tensor.dtype, device=tensor.device)
        return memory.as_strided(tensor.shape, tensor.stride())

    def _weak_ref(self, value: object) -> Any:
        return self._pool.weak_ref(value) if isinstance(value, Tensor) else value

    def _size(self, newest: _Captured) -> int:
        buffers = tensors_in([captured.inputs for captured in (*self.graphs.values(), newest)])
        return self._pool.size() + sum(
            {storage_id(x): x.untyped_storage().nbytes() for x in buffers}.values()
        )

    def _copy_in(self, buffers: Sequence[Any], args: CallArgs) -> None:
        for i, (buffer, arg) in enumerate(zip(buffers, args, strict=True)):
            if self._is_copied(i, arg):
                unexpanded(buffer).copy_(unexpanded(arg))

    def _replay(self, captured: _Captured, args: CallArgs) -> Sequence[object]:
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
        return list(map(_copy_out, captured.outputs, captured.storages))


def _remember(recent: OrderedDict[Hashable, Any], key: object, value: object, most: int) -> None:
    recent[key] = value
    if len(recent) > most:
        recent.popitem(last=False)


def _identity(value: object) -> object:
    """A host graph follows a storage that is resized, so its old address no longer stands for it."""
    if isinstance(value, Tensor):
        return signature(value), storage_id(value)
    return value.hex() if isinstance(value, float) else value  # -0.0 equals 0.0, and NaN not even itself


def _whole_storage(result: object) -> Tensor | None:
    """The result's buffer as one row, or None where `clone` keeps its strides and offset."""
    if not isinstance(result, Tensor) or not result.numel():
        return None
    if not result.storage_offset() and torch.empty_like(result, device="meta").stride() == result.stride():
        return None
    return result.as_strided([int(result.storage_offset()) + reach(result) // result.element_size()], [1], 0)


def _copy_out(result: Any, whole: Tensor | None) -> object:
    if whole is None:
        return result.clone() if isinstance(result, Tensor) else result
    offset = len(whole) - reach(result) // result.element_size()
    return whole.clone().as_strided(result.shape, result.stride(), offset)
