"""Follows a forward op by op, and tells the steps that the rules may see from the fences between them."""

import contextlib
import enum
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily

from ascend_compile.frontends.capture.following.pointers import is_sealed_launch
from ascend_compile.frontends.capture.record import Exact, Ref, Value
from ascend_compile.graph_capture.observer import active_observer, device_key, tensors_in
from ascend_compile.ops.effects import CallArgs, CallKwargs

_DETACH = torch.ops.aten.detach.default
_INEXACT = (float, bool, complex)
_WATCHED = (torch.Event, torch.Stream, torch.UntypedStorage)
_QUESTIONS = ("query", "is_capturing", "nbytes", "size", "element_size", "data_ptr")


class Treatment(enum.Enum):
    """What a follower does with an op."""

    STEP = enum.auto()
    OPEN = enum.auto()
    """Follow the op's Python body in its place."""
    SEALED = enum.auto()
    """A fence that writes to nothing but the tensors that it is given."""
    FENCE = enum.auto()


class Crossing(enum.Enum):
    """The kinds of fence. Each value says why such a call stays as it is."""

    OP = "it is attention, a collective, or another kernel that is not on our list of trusted ops"
    KERNEL = "it bypasses torch, so we cannot see what it computes"
    ADDRESS = "Python reads an address"
    STORAGE = "Python changes a storage"
    STREAM = "it orders work between streams"
    SWITCH = "it changes the stream"
    WAIT = "it waits for a collective"
    BREAK = "it breaks the graph, and runs uncaptured"
    PIECE = "it ends a compiled piece"


class Follower(TorchDispatchMode, ABC):
    """Numbers a forward's tensors in the order that its steps first use or make them."""

    supports_higher_order_operators = True

    def __init__(self, device_type: str, treatment: Callable[[object], Treatment]) -> None:
        super().__init__()
        self._device_type, self._treatment = device_type, treatment
        self._device_key = device_key(device_type)
        self._known: dict[int, tuple[Ref, Any, Any]] = {}
        """Each tensor's number and place, by its C++ object's address, which a weak reference reserves."""
        self._storages: dict[int, StorageWeakRef] = {}
        """A weak reference keeps each storage's id unique."""
        self._count = self._segment = 0
        self._has_steps = False
        self._inside: str | None = None
        self._streams: list[torch.Stream | None] = []
        self._stream = 0
        """The position among those of the stream that the latest op went to."""

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        self._streams = [self._current_stream()]
        with self._watching(), self:
            yield
        self._end_segment()
        self._finish()

    @contextlib.contextmanager
    def following_pieces(self) -> Iterator[None]:
        """Surrounds a forward of which we follow only what runs through `piece`."""
        with self.following(), _pop_mode_temporarily():
            yield

    def piece(self, run: Callable[[], object]) -> object:
        """Follows one piece. Each has a graph of its own, which may be captured on another stream."""
        self._streams[0] = self._current_stream()
        with self:
            results = run()
        self.cross("the end of a piece", Crossing.PIECE, tensors_in(results), is_sealed=False)
        return results

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: CallArgs = (), kwargs: CallKwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if op is _DETACH:  # torch adds one or not by reference count, so it is no step
            return self._another_name(args[0], op(*args))
        treatment = self._treatment(op)
        if treatment is Treatment.OPEN:
            return self._open(op, args, kwargs)
        tensors = tensors_in((args, kwargs))
        devices = {tensor.device.type for tensor in tensors}
        devices.update(arg.type for arg in (*args, *kwargs.values()) if type(arg) is torch.device)
        if devices == {"cpu"} != {self._device_type}:  # arithmetic on metadata, which no graph holds
            return op(*args, **kwargs)
        if treatment is not Treatment.STEP or types or devices != {self._device_type}:
            is_sealed = not types and (treatment is not Treatment.FENCE or is_sealed_launch(op, kwargs))
            self.cross(str(getattr(op, "overloadpacket", op)), Crossing.OP, tensors, is_sealed)
            result = self._run_fence(op, args, kwargs, is_sealed)
        else:
            self._follow_the_stream()
            result = self._step(op, args, kwargs, tensors)
        self._has_run(op, args, kwargs, result)
        return result

    def cross(self, name: str, crossing: Crossing, tensors: Sequence[Tensor], is_sealed: bool) -> None:
        """Ends the segment, so that a fence may use these tensors. If `is_sealed`, it writes to no others."""
        self._follow_the_stream()
        self._end_segment()
        self._note_fence(name, crossing, tensors, is_sealed)

    def note_bypass(self, name: str, crossing: Crossing, tensors: Sequence[Tensor], is_sealed: bool) -> None:
        """The fence that was just crossed is no op, and its caller makes it."""

    def _run_fence(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, is_sealed: bool) -> object:
        return op(*args, **kwargs)

    def note_storage_read(self, tensor: Tensor) -> None:
        """Python is about to take this tensor's storage."""

    def note_watched_call(self) -> None:
        """The next fence is one that only `watched` sees."""

    def _has_run(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, result: object) -> None:
        """Is shown each step, and each op that is a fence, with its result."""

    @abstractmethod
    def _watching(self) -> contextlib.AbstractContextManager[None]: ...

    @abstractmethod
    def _note_fence(
        self, name: str, crossing: Crossing, tensors: Sequence[Tensor], is_sealed: bool
    ) -> None: ...

    @abstractmethod
    def _step(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, tensors: list[Tensor]) -> object: ...

    @abstractmethod
    def _meet(self, ref: Ref, tensor: Tensor) -> None:
        """Takes note of a tensor that has just been numbered."""

    @abstractmethod
    def _close(self) -> None:
        """Finishes the current segment, which has steps."""

    @abstractmethod
    def _finish(self) -> None: ...

    def _current_stream(self) -> torch.Stream | None:
        return None if self._device_type == "cpu" else torch.accelerator.current_stream()

    def _follow_the_stream(self) -> None:
        """Asks the device, so that it does not matter which call switched the stream."""
        if (now := self._current_stream()) != self._streams[self._stream]:
            self._end_segment()
            self._streams += [] if now in self._streams else [now]
            self._stream = self._streams.index(now)
            self._note_fence("a stream switch", Crossing.SWITCH, (), False)

    def _end_segment(self) -> None:
        if self._has_steps:
            stream = self._streams[self._stream]
            with stream if stream and stream != self._current_stream() else contextlib.nullcontext():
                self._close()
            self._segment, self._has_steps = self._segment + 1, False

    def _open(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> object:
        outer, observer = self._inside, active_observer()
        self._inside = outer or op._schema.name
        try:
            with observer.inside(op) if observer else contextlib.nullcontext(), self:
                return op.redispatch(self._device_key, *args, **kwargs)
        finally:
            self._inside = outer

    def _another_name(self, tensor: Tensor, alias: Tensor) -> Tensor:
        if ref := self._ref_of(tensor):
            self._name(alias, ref)
        return alias

    def _name(self, tensor: Tensor, ref: Ref) -> None:
        weak = torch._C._WeakTensorRef(tensor)  # type: ignore[attr-defined]
        self._known[tensor._cdata] = ref, weak, self._place(tensor)

    def _ref_of(self, tensor: Tensor) -> Ref | None:
        """A tensor that has been rebound or reshaped in place is a new one."""
        known = self._known.get(tensor._cdata)
        return known[0] if known and known[2] == self._place(tensor) else None

    def _place(self, tensor: Tensor) -> tuple[object, ...]:
        return self._storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

    def _storage(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._storages:
            self._storages[key] = StorageWeakRef(storage)
        return key

    def _encode(self, value: object) -> object:
        if isinstance(value, Tensor):
            if not (ref := self._ref_of(value)):
                ref, self._count = Ref(self._count), self._count + 1
                self._name(value, ref)
                self._meet(ref, value)
            return ref
        if isinstance(value, _INEXACT):
            return Exact(repr(value), value)
        return tuple(map(self._encode, value)) if isinstance(value, list | tuple) else value

    def _call(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> tuple[object, ...]:
        """The first four fields of a `Step`."""
        named = self._encode(tuple(kwargs.items())) if kwargs else ()
        return op, self._encode(args), named, self._segment


def value_of(tensor: Tensor) -> Value:
    return Value(tensor.dtype, tuple(tensor.shape), tensor.stride())


@contextlib.contextmanager
def fence(name: str, crossing: Crossing, arguments: object = (), is_sealed: bool = False) -> Iterator[None]:
    """Surrounds a call that bypasses torch's dispatcher. Outside a followed forward it does nothing.

    Say `is_sealed` only of a call that can write to nothing but its `arguments`.
    """
    if not isinstance(follower := _get_current_dispatch_mode(), Follower):
        yield
        return
    with _pop_mode_temporarily():
        follower.cross(name, crossing, tensors := tensors_in(arguments), is_sealed)
        follower.note_bypass(name, crossing, tensors, is_sealed)
        yield


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Makes a fence of each method of an event, a stream or a storage. Their types cannot be patched.

    Python has one such hook. If a profiler holds it, `ordering.Ordering` is left to notice what we miss.
    """
    if sys.getprofile():
        yield
        return
    sys.setprofile(_watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def _watch(frame: FrameType, event: str, function: Any) -> None:
    if event != "c_call":
        return
    name, kind = function.__name__, type(function.__self__)
    is_fence = issubclass(kind, _WATCHED) and not name.startswith("_") and name not in _QUESTIONS
    if not (is_fence or name == "untyped_storage") or not isinstance(
        follower := _get_current_dispatch_mode(), Follower
    ):
        return
    if is_fence:
        follower.note_watched_call()
        with fence(name, Crossing.STORAGE if issubclass(kind, torch.UntypedStorage) else Crossing.STREAM):
            pass
    else:
        follower.note_storage_read(function.__self__)
