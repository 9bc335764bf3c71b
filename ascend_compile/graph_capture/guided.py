"""Runs a forward's Python again beside its record, and launches each segment's plan in place of its steps.

A step launches nothing, and gives *stand-ins*: tensors with the recorded layout, whose memory raises an error
for whoever reads it. At the next fence the plan runs, and each stand-in that is still needed takes over its
result's memory. So every side effect is still made by the model's own code, in its own order.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]
from torch._ops import OpOverload

from ascend_compile.graph_capture.errors import model_line
from ascend_compile.graph_capture.follower import Crossing, Follower, Treatment, value_of
from ascend_compile.graph_capture.observer import is_copy_onto_itself, tensors_in
from ascend_compile.graph_capture.record import Record, Ref, Step, Value, refs_in
from ascend_compile.graph_capture.script import Script
from ascend_compile.ops.effects import CallArgs, CallKwargs, only_allocates

Plan = Callable[..., Sequence[Tensor]]
"""Takes the number of tokens and a part's inputs, and gives its outputs."""
Witness = Callable[[int, list[Tensor]], None]
"""Is shown the number and the results of each part, once it has been launched."""
ESCAPE = (
    "This tensor was fused away at capture, and code that the rehearsal did not see now reads it. Start with "
    "-cc.inductor_compile_config.ascend_compile.capture_fusion=false"
)


class StandIns:
    """Makes tensors that have a layout and no memory. It must itself be made outside any capture."""

    def __init__(
        self, device: torch.device, dtypes: set[torch.dtype], forbid: Callable[[int, str], None]
    ) -> None:
        self._bases = {dtype: torch.empty(1, dtype=dtype, device=device) for dtype in dtypes}
        self._storages = {base.untyped_storage()._cdata for base in self._bases.values()}
        for storage in self._storages:
            forbid(storage, ESCAPE)

    def like(self, value: Value) -> Tensor:
        return _reinterpret_tensor(self._bases[value.dtype], value.shape, value.stride, 0)

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage()._cdata in self._storages


class Lockstep(Follower):
    """Runs each step as it comes, and checks that it is the record's next."""

    def __init__(
        self,
        device_type: str,
        treatment: Callable[[Any], Treatment],
        record: Record,
        script: Script,
        witness: Witness | None = None,
    ) -> None:
        super().__init__(device_type, treatment)
        self._record, self._script, self._witness = record, script, witness
        self._next = 0
        self._held: dict[int, Tensor] = {}
        self.departure: str | None = None
        """How this run left the record's path. From there on, it simply runs."""

    def _step(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, tensors: list[Tensor]) -> Any:
        if not self.departure:
            call, steps = self._call(op, args, kwargs), self._record.steps
            if self._next == len(steps):
                self._depart(f"{op} at {model_line()} came after the rehearsal's last op")
            elif call != (step := steps[self._next])[:4]:
                other = "other arguments" if step.op is op else step.op
                self._depart(f"{op} at {model_line()} came where the rehearsal had {other}")
        if self.departure:
            return self._run_off_the_path(op, args, kwargs)
        for tensor in tensors:
            self._held[self._known[tensor._cdata][0].value] = tensor
        result = self._run(step, args, kwargs)
        self._next, self._has_steps = self._next + 1, True
        return result

    def _run(self, step: Step, args: CallArgs, kwargs: CallKwargs) -> Any:
        result = step.op(*args, **kwargs)
        if self._encode(result) != step.result:
            self._depart(f"{step.op} at {model_line()} gave other tensors than in the rehearsal")
        # A factory gives Python a second tensor if we hold the first, and on an NPU no mode sees that.
        for value, tensor in zip(refs_in(step.result), tensors_in(result), strict=False):
            self._held[value] = self._held[value] if value in self._held else tensor.detach()
        if self._witness and only_allocates(step.op):
            result.fill_(unwritten(result.dtype))
        return result

    def _run_off_the_path(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> Any:
        return op(*args, **kwargs)

    def _meet(self, ref: Ref, tensor: Tensor) -> None:
        record, value = self._record, value_of(tensor)
        if ref.value >= len(record.values) or value != record.values[ref.value]:
            self._depart(f"a tensor at {model_line()} has another layout than in the rehearsal")
        elif record.weights.get(ref.value, tensor) is not tensor:
            self._depart(f"{model_line()} reads another weight than in the rehearsal")

    def _close(self) -> None:
        steps = self._record.steps
        if not self.departure and self._next < len(steps) and steps[self._next].segment == self._segment:
            self._depart(
                f"a call at {model_line()} came between two ops that were neighbours in the rehearsal"
            )
        if not self.departure:
            self._launch()
        if not self.departure and self._witness:
            self._witness(self._segment, [self._held[v] for v in self._script.parts[self._segment].results])
        self._held = {value: self._held[value] for value in self._held.keys() & self._script.shared}

    def _launch(self) -> None:
        """The steps have run already."""

    def _finish(self) -> None:
        if self._next < len(self._record.steps):
            self._depart(f"it ended before {self._record.steps[self._next].op}")

    def _depart(self, how: str) -> None:
        self.departure = self.departure or f"the second run left the rehearsal's path: {how}"


class Guided(Lockstep):
    """Puts each step off, and launches the plans in their place."""

    def __init__(
        self, *args: Any, plans: Sequence[Plan], stand_ins: StandIns, stream: Callable[[], Any], **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._plans, self._stand_ins, self._stream = plans, stand_ins, stream
        self._put_off: list[tuple[int, CallArgs, CallKwargs]] = []
        self._names: dict[int, list[Tensor]] = {}
        """Every stand-in of each value that has yet to be launched."""
        self._segment_stream: Any = None
        self.is_capturing = False
        """If so, a departure dooms the graph, and all that is left to do is to let Python reach its end."""
        self.is_guess = False
        """Whether the record is that of other sizes."""

    def cross(self, name: str, crossing: Crossing, tensors: Sequence[Tensor]) -> None:
        super().cross(name, crossing, tensors)
        if self.is_capturing and any(map(self._stand_ins.__contains__, tensors)):
            self._depart(f"{name} at {model_line()} takes a tensor that it did not take in the rehearsal")
            self._give_memory(tensors)

    def _run_off_the_path(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> Any:
        self._give_memory(tensors_in((args, kwargs)) if self.is_capturing else ())
        return op(*args, **kwargs)

    def _give_memory(self, tensors: Sequence[Tensor]) -> None:
        for tensor in filter(self._stand_ins.__contains__, tensors):
            _point(
                tensor, torch.empty_strided(*value_of(tensor)[1:], dtype=tensor.dtype, device=tensor.device)
            )

    def _run(self, step: Step, args: CallArgs, kwargs: CallKwargs) -> Any:
        if not self._has_steps:
            self._segment_stream = self._stream()
        if self._next in self._script.real:
            return super()._run(step, args, kwargs)
        is_real = self._next in self._record.idle and not any(map(self._stand_ins.__contains__, args[:2]))
        if is_real and not is_copy_onto_itself(step.op, args):
            self._depart(f"a copy at {model_line()} did nothing in the rehearsal")
            return step.op(*args, **kwargs)
        self._put_off.append((self._next, args, kwargs))
        return self._result(step.result)

    def _result(self, template: Any) -> Any:
        if not isinstance(template, Ref):
            return template and [self._result(item) for item in template]
        if template.value == self._count:
            self._count += 1
            tensor = self._held[template.value] = self._stand_ins.like(self._record.values[template.value])
            self._names[template.value] = [tensor]
            self._name(tensor, template)
        return self._held[template.value]

    def _another_name(self, tensor: Tensor, alias: Tensor) -> Tensor:
        if (known := self._known.get(tensor._cdata)) and known[0].value in self._names:
            self._names[known[0].value].append(alias)
        return super()._another_name(tensor, alias)

    def _launch(self) -> None:
        if self._stream() != self._segment_stream:
            return self._depart("the stream changed by a call that we did not see")
        part, script = self._script.parts[self._segment], self._script
        with torch._C.DisableTorchFunction():
            results = self._plans[self._segment](
                self._record.tokens[0], *(self._held[v] for v in part.inputs)
            )
        for value, result in zip(part.outputs, results, strict=True):
            self._make_real(value, self._fitted(result, self._record.values[value], part.segment.exact))
        self._put_off = [call for call in self._put_off if script.launched_in[call[0]] > self._segment]
        later = {value for call in self._put_off for value in refs_in(self._record.steps[call[0]].result)}
        self._names = {value: self._names[value] for value in later}
        return self._catch_up() if self.departure else None

    def _fitted(self, result: Tensor, want: Value, exact: bool) -> Tensor:
        """Python may have read the stand-in's strides, so the result takes them, even along a size of 1."""
        if (got := value_of(result)) == want:
            return result
        if got[:2] == want[:2]:
            if not result.numel() or all(
                a == b or n == 1 for n, a, b in zip(*got[1:], want.stride, strict=True)
            ):
                return result.as_strided(want.shape, want.stride)
            if not exact and result.is_contiguous():
                return result
        self.departure = f"a fused result has the layout {tuple(got)}, where the model's has {tuple(want)}"
        return result

    def _make_real(self, value: int, result: Tensor) -> None:
        for stand_in in self._names.pop(value, ()):
            _point(stand_in, result)

    def _depart(self, how: str) -> None:
        super()._depart(how)
        self._catch_up()

    def _catch_up(self) -> None:
        """Launches what was put off, unfused, so that the forward can go on to its end."""
        calls, self._put_off = self._put_off, []
        for number, args, kwargs in calls:
            step = self._record.steps[number]
            for value, result in zip(
                refs_in(step.result), tensors_in(self._run_off_the_path(step.op, args, kwargs)), strict=True
            ):
                self._make_real(value, result)


def _point(stand_in: Tensor, real: Tensor) -> None:
    """Has Python's own object, and every reference to it, show the real memory."""
    with torch._C._DisableTorchDispatch():
        stand_in.data = real


def unwritten(dtype: torch.dtype) -> float:
    """What the self-check's unfused run puts into fresh memory, to know later what nothing has written."""
    return math.nan if dtype.is_floating_point else 0 if dtype == torch.bool else torch.iinfo(dtype).max
