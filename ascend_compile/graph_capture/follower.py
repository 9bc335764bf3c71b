"""Follows a forward op by op, and tells the steps that the rules may see from the fences between them."""

import contextlib
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily

from ascend_compile.graph_capture.observer import active_observer, device_key, tensors_in
from ascend_compile.graph_capture.record import Ref, Value
from ascend_compile.ops.effects import CallArgs, CallKwargs

_DETACH = torch.ops.aten.detach.default


class Treatment(enum.Enum):
    """What a follower does with an op."""

    STEP = enum.auto()
    OPEN = enum.auto()
    """Follow the op's Python body in its place."""
    FENCE = enum.auto()


class Crossing(enum.Enum):
    """The kinds of fence. Each value says why such a call stays as it is."""

    OP = "it is attention, a collective, or another kernel that is not on our list of trusted ops"
    KERNEL = "it bypasses torch, so we cannot see what it computes"
    ADDRESS = "Python reads an address"
    STREAM = "it orders work between streams"
    BREAK = "it breaks the graph, and runs uncaptured"


class Follower(TorchDispatchMode, ABC):
    """Numbers a forward's tensors in the order that its steps first use or make them."""

    supports_higher_order_operators = True

    def __init__(self, device_type: str, treatment: Callable[[Any], Treatment]) -> None:
        super().__init__()
        self._device_type, self._treatment = device_type, treatment
        self._device_key = device_key(device_type)
        self._known: dict[int, tuple[Ref, Any]] = {}
        """By the address of a tensor's C++ object, which its weak reference keeps unique."""
        self._count = self._segment = 0
        self._has_steps = False
        self._inside: str | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with self:
            yield
        self._end_segment()
        self._finish()

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
        if treatment is Treatment.FENCE or types or devices != {self._device_type}:
            self.cross(str(getattr(op, "overloadpacket", op)), Crossing.OP, tensors)
            return op(*args, **kwargs)
        return self._step(op, args, kwargs, tensors)

    def cross(self, name: str, crossing: Crossing, tensors: Sequence[Tensor]) -> None:
        """Ends the segment, so that a fence may use these tensors."""
        self._end_segment()

    @abstractmethod
    def _step(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, tensors: list[Tensor]) -> Any: ...

    @abstractmethod
    def _meet(self, ref: Ref, tensor: Tensor) -> None:
        """Takes note of a tensor that has just been numbered."""

    @abstractmethod
    def _close(self) -> None:
        """Finishes the current segment, which has steps."""

    @abstractmethod
    def _finish(self) -> None: ...

    def _end_segment(self) -> None:
        if self._has_steps:
            self._close()
            self._segment, self._has_steps = self._segment + 1, False

    def _open(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> Any:
        outer, observer = self._inside, active_observer()
        self._inside = outer or op._schema.name
        try:
            with observer.inside(op) if observer else contextlib.nullcontext(), self:
                return op.redispatch(self._device_key, *args, **kwargs)
        finally:
            self._inside = outer

    def _another_name(self, tensor: Tensor, alias: Tensor) -> Tensor:
        if known := self._known.get(tensor._cdata):
            self._name(alias, known[0])
        return alias

    def _name(self, tensor: Tensor, ref: Ref) -> None:
        self._known[tensor._cdata] = ref, torch._C._WeakTensorRef(tensor)  # type: ignore[attr-defined]

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if known := self._known.get(value._cdata):
                return known[0]
            ref, self._count = Ref(self._count), self._count + 1
            self._name(value, ref)
            self._meet(ref, value)
            return ref
        return tuple(map(self._encode, value)) if isinstance(value, list | tuple) else value

    def _call(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> tuple[Any, ...]:
        """The first four fields of a `Step`."""
        named = self._encode(tuple(kwargs.items())) if kwargs else ()
        return op, self._encode(args), named, self._segment


def value_of(tensor: Tensor) -> Value:
    return Value(tensor.dtype, tuple(tensor.shape), tensor.stride())


@contextlib.contextmanager
def fence(name: str, crossing: Crossing, arguments: Any = ()) -> Iterator[None]:
    """Surrounds a call that bypasses torch's dispatcher. Outside a followed forward it does nothing."""
    if not isinstance(follower := _get_current_dispatch_mode(), Follower):
        yield
        return
    with _pop_mode_temporarily():
        follower.cross(name, crossing, tensors_in(arguments))
        yield
