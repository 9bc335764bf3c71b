"""Record and replay on the host, with aclgraph's rules, so that a bug there is a bug here."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ascend_compile.devices.host import native
from ascend_compile.devices.host.build import library
from ascend_compile.devices.host.memory import Arena
from ascend_compile.graph_capture.errors import CaptureError, model_line
from ascend_compile.graph_capture.graph import DeviceGraph, GraphPool
from ascend_compile.graph_capture.inputs import unexpanded
from ascend_compile.graph_capture.observer import (
    CaptureObserver,
    active_observer,
    storage_id,
    tensors_in,
    unobserved,
)
from ascend_compile.ops.effects import CallArgs, CallKwargs, only_allocates

aten = torch.ops.aten
_COPIES = (aten.to, aten._to_copy, aten.type_as, aten.clone, aten.contiguous, aten.lift_fresh_copy)


class HostPool(GraphPool):
    """Records host graphs that share one arena."""

    def __init__(self) -> None:
        self._arena = Arena()

    @contextlib.contextmanager
    def capture(self, check: bool = False) -> Iterator[DeviceGraph]:
        recorder = _Recorder(self._arena, check)
        with _NoReadsBack(), recorder:
            yield DeviceGraph(recorder.replay, recorder, recorder.interrupt)
        recorder.finish()

    def is_capturing(self) -> bool:
        return bool((observer := active_observer()) and observer.capturing)

    def weak_ref(self, tensor: Tensor) -> Tensor:
        return tensor if (borrowed := self._arena.weak_ref(tensor)) is None else borrowed

    def size(self) -> int:
        return self._arena.size()


class _NoReadsBack(TorchFunctionMode):
    """Refuses the calls that copy to the CPU on an NPU. Here they bypass torch's dispatcher."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise CaptureError(
                f"{function.__name__} at {model_line()} reads a value back to the CPU, "
                "which a captured graph cannot do"
            )
        return function(*args, **(kwargs or {}))


class _Recorder(CaptureObserver):
    """Ops do run at capture, to learn their results' layouts, but never on memory from before the capture."""

    def __init__(self, arena: Arena, check: bool) -> None:
        super().__init__("cpu", check)
        self._arena = arena
        self._calls: list[Any] = []
        self._kept_alive: list[Any] = []

    def replay(self) -> None:
        with torch.inference_mode():
            for call in self._calls:
                call()

    def finish(self) -> None:
        runs = itertools.groupby(self._calls, lambda call: isinstance(call, bytes))
        self._calls = [
            call for is_native, run in runs for call in ([native.Batch(list(run))] if is_native else run)
        ]

    def interrupt(self, call: Callable[[], object]) -> object:
        self._calls.append(call)
        return unobserved(call)

    def run_kernel(self, kernel: Callable[..., object], args: CallArgs, kwargs: CallKwargs) -> None:
        args, kwargs = tree_map_only(Tensor, self._freeze, (args, kwargs))
        self._calls.append(functools.partial(kernel, *args, **kwargs))

    def run_whole(self, op: HigherOrderOperator, args: CallArgs, kwargs: CallKwargs) -> object:
        raise CaptureError(f"{op} at {model_line()} runs code that a host graph cannot see")

    def inside(self, op: OpOverload) -> contextlib.AbstractContextManager[object]:
        # Our own kernels read no values, and looking slows them threefold.
        return super().inside(op) if op.namespace == "ascend_compile_host" else _NoReadsBack()

    def run(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, written: list[Tensor]) -> Any:
        if op is native.launch:  # it has no result to learn from
            self._calls.append(native.encode(*args, **kwargs))
            self._kept_alive += [self._arena.segment_of(x) or x.detach() for x in tensors_in(args)]
            return None
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise CaptureError(f"{op} at {model_line()} changes a tensor's shape or storage in place")
        if only_allocates(op) and not written:
            return self._allocate(op(*args, **kwargs))
        if op is aten.lift_fresh.default:  # a literal, which the graph may go on to write to
            op = aten.clone.default
        result = self._run_harmlessly(op, args, kwargs, written)
        given = set(map(storage_id, tensors_in((args, kwargs))))
        moved: list[Tensor | None] = []

        def into_pool(tensor: Tensor) -> Tensor:
            if storage_id(tensor) in given or not tensor.numel():
                moved.append(None)
                return tensor
            pooled = self._arena.like(self._plain(tensor))
            moved.append(self._freeze(pooled))
            unexpanded(pooled).copy_(unexpanded(tensor))
            return pooled

        result = into_pool(result) if isinstance(result, Tensor) else tree_map_only(Tensor, into_pool, result)
        if not only_allocates(op) and (
            written or any(t is not None for t in moved) or not op._schema.returns
        ):
            args, kwargs = tree_map_only(Tensor, self._freeze, (args, kwargs))
            self._record(op, args, kwargs, moved)
        return result

    def _allocate(self, like: Tensor) -> Tensor:
        if not like.numel():
            return like
        pooled = self._arena.like(self._plain(like))
        # Its writer may not run now, and its reader may index by it.
        return pooled if pooled.is_floating_point() else pooled.zero_()

    def _run_harmlessly(
        self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, written: list[Tensor]
    ) -> object:
        foreign = [tensor for tensor in written if not self.made_here(tensor)]
        if not foreign:
            return op(*args, **kwargs)
        if not op._schema.returns:
            return None
        doubles = {id(tensor): tensor.clone() for tensor in foreign}
        originals = {id(doubles[id(tensor)]): tensor for tensor in foreign}
        args, kwargs = tree_map_only(Tensor, lambda tensor: doubles.get(id(tensor), tensor), (args, kwargs))
        return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), op(*args, **kwargs))

    def _plain(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
            raise CaptureError(
                f"a sparse, quantised or lazily conjugated tensor at {model_line()} cannot be captured"
            )
        return tensor

    def _freeze(self, tensor: Tensor) -> Tensor:
        """The memory that the tensor has now, whatever becomes of the tensor."""
        borrowed = self._arena.weak_ref(self._plain(tensor))
        self._kept_alive.append(tensor.detach() if borrowed is None else borrowed)
        return self._kept_alive[-1]

    def _record(
        self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, results: list[Tensor | None]
    ) -> None:
        call: bytes | Callable[[], Any]
        out = results[0] if len(results) == 1 else None
        if op is aten.copy_.default:
            call = _copy(args[0], args[1])
        elif all(result is None for result in results):
            call = functools.partial(op._op, *args, **kwargs)
        elif out is not None and op.overloadpacket in _COPIES:
            call = _copy(out, args[0])
        elif out is not None and op.overloadpacket is aten.reshape:
            call = _copy(out.view(args[0].shape), args[0])
        elif out is not None and (variant := _out_variant(op)):
            call = functools.partial(variant._op, *args, **kwargs, out=out)
        else:
            call = functools.partial(_call_and_copy, op, args, kwargs, results)
        self._calls.append(call)


def _copy(to: Tensor, source: Any) -> bytes | Callable[[], object]:
    alike = isinstance(source, Tensor) and (to.shape, to.dtype) == (source.shape, source.dtype)
    if alike and library() and native.is_rowwise(to) and native.is_rowwise(source):
        return native.encode("copy", [to], [source], [], [])
    return functools.partial(to.copy_, source)


def _call_and_copy(op: OpOverload, args: CallArgs, kwargs: CallKwargs, results: list[Tensor | None]) -> None:
    for result, value in zip(results, tensors_in(op(*args, **kwargs)), strict=True):
        if result is not None:
            if result.shape != value.shape:
                raise CaptureError(
                    f"{op} gave shape {list(value.shape)} at replay and {list(result.shape)} at capture"
                )
            unexpanded(result).copy_(value[tuple(map(slice, unexpanded(result).shape))])


@functools.cache
def _out_variant(op: OpOverload) -> OpOverload | None:
    """The op's `out=` form, where that is known to compute the same thing."""
    if torch.Tag.pointwise not in op.tags and op.overloadpacket not in (
        aten.mm,
        aten.addmm,
        aten.bmm,
        aten.cat,
    ):
        return None
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        variant = getattr(op.overloadpacket, name)
        if [(a.name, str(a.type)) for a in variant._schema.arguments] == [*wanted, ("out", "Tensor")]:
            return variant
    return None
