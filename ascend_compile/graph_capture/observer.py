"""Sees each op as it is captured: refuses what no graph can hold, and counts and logs the rest."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

from ascend_compile.graph_capture.errors import CaptureError, model_line
from ascend_compile.graph_capture.inputs import signature
from ascend_compile.ops.effects import (
    CallArgs,
    CallKwargs,
    arguments_by_name,
    only_allocates,
)
from ascend_compile.vendor.table import PYTHON_LIBRARIES, written_arguments

_EXPANDED = (*PYTHON_LIBRARIES, "ascend_compile_host")
_VIEWS = (
    "view",
    "slice",
    "select",
    "transpose",
    "t",
    "permute",
    "unsqueeze",
    "squeeze",
    "expand",
    "chunk",
    "split",
    "split_with_sizes",
    "detach",
)
# They are most of a graph's ops, and can never copy.
_PLAIN_VIEWS = {
    getattr(packet, name)
    for packet in (getattr(torch.ops.aten, view) for view in _VIEWS)
    for name in packet.overloads()
    if getattr(packet, name).is_view
}
_CONTAINERS = (list, tuple, dict)
_READS_BACK = ("item", "is_nonzero", "equal", "allclose", "_local_scalar_dense")
_DATA_DEPENDENT = ("nonzero_numpy", "argwhere", "masked_select", "unique_consecutive")


@dataclass(frozen=True)
class ObservedOp:
    """One op, and what a graph freezes about it."""

    name: str
    line: str
    scalars: dict[str, object]
    outside: list[object]
    """The signatures of the tensors that it uses which were made before the graph."""


class CaptureObserver(TorchDispatchMode):
    """Counts a capture's launches, and notes which memory from before the capture it uses."""

    supports_higher_order_operators = True

    def __init__(self, device_type: str, check: bool = False, capturing: bool = True) -> None:
        """With `check`, every op is logged, and memory that nothing has written holds NaN."""
        super().__init__()
        self.device_type, self.check, self.capturing = device_type, check, capturing
        self.launches = 0
        self.opaque: Counter[str] = Counter()
        """The launches inside each of vLLM's ops that makes several."""
        self.bytes_allocated = 0
        self.steps: list[ObservedOp] = []
        self.used: dict[int, StorageWeakRef] = {}
        """The storages from before the graph that it reads or writes.

        A weak reference keeps each id unique.
        """
        self.written: set[int] = set()
        """Those that it writes."""
        self._made: set[int] = set()
        self._device_key = device_key(device_type)

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: CallArgs = (), kwargs: CallKwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if op in _PLAIN_VIEWS:
            return op(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        given = set(map(storage_id, inputs))
        self._note_use(inputs)
        if isinstance(op, HigherOrderOperator):
            return self.run_whole(op, args, kwargs)
        if op.namespace in _EXPANDED:
            return self._expand(op, args, kwargs)
        if is_copy_onto_itself(op, args):
            return args[0]  # such as the two that end vllm-ascend's attention, where no pass can see them
        if self.capturing and (reason := self._refusal(op, args, kwargs)):
            raise CaptureError(f"{op} at {model_line()} {reason}, which a captured graph cannot do")
        written = tensors_in(written_arguments(op, args, kwargs))
        self.written.update(self.used.keys() & map(storage_id, written))
        outside = [signature(t) for t in inputs if not self.made_here(t)] if self.check else []
        result = self.run(op, args, kwargs, written)

        fresh = [tensor for tensor in tensors_in(result) if storage_id(tensor) not in given]
        self._made.update(map(storage_id, fresh))
        self.bytes_allocated += sum(tensor.nbytes for tensor in fresh)
        if only_allocates(op):
            self._poison(fresh)
        elif any(tensor.device.type == self.device_type for tensor in (*fresh, *written)):
            self.launches += self.launches_of(op, args, kwargs, fresh, written)
            if self.check:
                self.log(op, args, kwargs, outside, [*fresh, *written])
        return result

    def launches_of(
        self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, fresh: list[Tensor], written: list[Tensor]
    ) -> int:
        return 1

    def _expand(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> object:
        launches, opaque = self.launches, self.opaque
        self.opaque = Counter()  # an op inside this one counts as a part of it
        try:
            with self.inside(op), self:
                return op.redispatch(self._device_key, *args, **kwargs)
        finally:
            self.opaque = opaque
            if op.namespace == "vllm" and self.launches - launches > 1:
                opaque[op._schema.name] += self.launches - launches

    def inside(self, op: OpOverload) -> contextlib.AbstractContextManager[Any]:
        """Surrounds an op's Python body."""
        return contextlib.nullcontext()

    def run_whole(self, op: HigherOrderOperator, args: CallArgs, kwargs: CallKwargs) -> object:
        """Runs an op that we cannot look into, such as a model's own Triton kernel, as one launch."""
        self.launches += 1
        return op(*args, **kwargs)

    def note_launch(self, name: str, args: CallArgs, kwargs: CallKwargs, launches: int = 1) -> None:
        """Takes note of a kernel that does not pass through torch."""
        inputs = tensors_in((args, kwargs))
        self._note_use(inputs)
        self.launches += launches
        if self.check:
            named = {**{f"argument {i}": value for i, value in enumerate(args)}, **kwargs}
            self._log(f"kernel {name}", named, [signature(t) for t in inputs if not self.made_here(t)])

    def launch(self, name: str, kernel: Callable[..., object], args: CallArgs, kwargs: CallKwargs) -> None:
        """Runs such a kernel, which must return nothing."""
        self.note_launch(name, args, kwargs)
        unobserved(lambda: self.run_kernel(kernel, args, kwargs))

    def run_kernel(self, kernel: Callable[..., object], args: CallArgs, kwargs: CallKwargs) -> None:
        kernel(*args, **kwargs)

    def run(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, written: list[Tensor]) -> Any:
        return op(*args, **kwargs)

    def log(
        self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, outside: list[object], outputs: list[Tensor]
    ) -> None:
        named = arguments_by_name(op, args, kwargs)
        self._log(f"kernel {named.pop('kernel')}" if "kernel" in named else str(op), named, outside)

    def _log(self, name: str, named: dict[str, object], outside: list[object]) -> None:
        # A collective's process group is boxed anew for each call.
        scalars = {k: x for k, x in named.items() if not (tensors_in(x) or isinstance(x, torch.ScriptObject))}
        self.steps.append(ObservedOp(name, model_line(), scalars, outside))

    def made_here(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._made

    def _note_use(self, tensors: list[Tensor]) -> None:
        for storage in map(Tensor.untyped_storage, tensors):
            if storage._cdata not in self._made and storage._cdata not in self.used:
                self.used[storage._cdata] = StorageWeakRef(storage)

    def _poison(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.check else ():
            value = math.nan if tensor.is_floating_point() else 0
            self.run(torch.ops.aten.fill_.Scalar, (tensor, value), {}, [tensor])

    def _refusal(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> str | None:
        if op.namespace != "aten" or only_allocates(op):
            return None
        if not any(t.device.type == self.device_type for t in tensors_in(args)):
            return None
        if op._opname in _READS_BACK or self._moves_to_the_cpu(op, args, kwargs):
            return "reads a value back to the CPU"
        if op._opname in _DATA_DEPENDENT or _size_depends_on_data(op, args, kwargs):
            return "gives a result whose size depends on the data"
        return None

    def _moves_to_the_cpu(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> bool:
        if self.device_type == "cpu":
            return False
        if op._opname == "copy_":
            # A graph can hold a copy into pinned memory that nobody waits for.
            is_async = arguments_by_name(op, args, kwargs)["non_blocking"]
            return bool(args[0].is_cpu and not (is_async and args[0].is_pinned()))
        target = (
            arguments_by_name(op, args, kwargs).get("device") if op._opname in ("to", "_to_copy") else None
        )
        return target is not None and target.type == "cpu"


def active_observer() -> CaptureObserver | None:
    return next(
        (mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, CaptureObserver)), None
    )


def unobserved(call: Callable[[], object]) -> Any:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return call()


def device_key(device_type: str) -> Any:
    """What `redispatch` takes to run an op's own body on this device."""
    return torch._C.DispatchKeySet(
        torch._C._dispatch_key_parse(torch._C._dispatch_key_for_device(device_type))
    )


def is_copy_onto_itself(op: OpOverload, args: CallArgs) -> bool:
    if op is not torch.ops.aten.copy_.default:
        return False
    a, b = args[:2]
    alike = isinstance(b, Tensor) and (a.device, a.is_conj(), a.is_neg()) == (
        b.device,
        b.is_conj(),
        b.is_neg(),
    )
    return alike and signature(a) == signature(b)


def _size_depends_on_data(op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> bool:
    match op._opname:
        case "index":
            return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
        case "repeat_interleave":
            named = arguments_by_name(op, args, kwargs)
            return isinstance(named["repeats"], Tensor) and named["output_size"] is None
        case "one_hot":
            return bool(arguments_by_name(op, args, kwargs)["num_classes"] < 0)
        case "where":
            return len(args) == 1
        case "narrow" | "tensor_split":
            return any(isinstance(arg, Tensor) for arg in args[1:])
    return torch.Tag.dynamic_output_shape in op.tags


def tensors_in(value: object) -> list[Tensor]:
    """A capture calls this several times for each op, so it makes no call for a leaf."""
    if not isinstance(value, _CONTAINERS):
        return [value] if isinstance(value, Tensor) else []
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, _CONTAINERS):
            found += tensors_in(item)
        elif isinstance(item, Tensor):
            found.append(item)
    return found


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
