"""Runs a forward's Python again beside its record, and launches each segment's plan in place of its steps.

A step launches nothing, and gives *stand-ins*: tensors with the recorded layout, whose memory raises an error
for whoever reads it. At the next fence the plan runs, and each stand-in that is still needed takes over its
result's memory. So every side effect is still made by the model's own code, in its own order.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ascend_compile.checks.forward import make_up, unwritten
from ascend_compile.checks.written_rows import WrittenRows
from ascend_compile.frontends.capture.following.follower import (
    Crossing,
    Follower,
    Treatment,
    value_of,
    watched,
)
from ascend_compile.frontends.capture.following.launching import PlanLaunches, launch_op, note_bypass
from ascend_compile.frontends.capture.following.stand_ins import StandIns, point
from ascend_compile.frontends.capture.following.tails import TailMerger, is_collective
from ascend_compile.frontends.capture.record import (
    Exact,
    Record,
    Ref,
    Step,
    Value,
    by_place,
    free_places,
    refs_in,
)
from ascend_compile.frontends.capture.round_trips.finding import is_exchange
from ascend_compile.frontends.capture.round_trips.meeting import Meetings
from ascend_compile.frontends.capture.script import Script
from ascend_compile.graph_capture.errors import NoMoreGraphs, first_line, model_line
from ascend_compile.graph_capture.observer import is_copy_onto_itself, tensors_in
from ascend_compile.ops.effects import CallArgs, CallKwargs, only_allocates
from ascend_compile.schedule.gathers import merged_gather
from ascend_compile.schedule.step import Launcher

Plan = Callable[..., Sequence[Tensor]]
"""Takes the number of tokens, a part's inputs and its free floats, and gives its outputs."""
Witness = Callable[[int, list[Tensor]], None]
"""Is shown the number and the results of each part, once it has been launched."""
_TAKES_ANOTHER = "takes a tensor that it did not take in the rehearsal"


class Lockstep(Follower):
    """Runs each step as it comes, and checks that it is the record's next."""

    def __init__(
        self,
        device_type: str,
        treatment: Callable[[object], Treatment],
        record: Record,
        script: Script,
        witness: Witness | None = None,
    ) -> None:
        super().__init__(device_type, treatment)
        self._record, self._script, self._witness = record, script, witness
        self._next, self._rows = 0, WrittenRows()
        self._held: dict[int, Tensor] = {}
        self._buffers: dict[int, int] = {}
        """The record's buffer for each storage that no step allocated, or that holds shared work."""
        self._homes: dict[int, int] = {}
        """The storage of each buffer that no step allocated."""
        self._given: dict[int, str] = {}
        """For each storage that a fence was given, that fence."""
        self._aliases: set[int] = set()
        """The tensors that `detach` gave, by their C++ objects."""
        self._unsealed: str | None = None
        """A fence since the last step that may have written to any memory."""
        self._left_blank: list[Tensor] = []
        """The buffers that the unseen code since the last step was given to fill."""
        self._meetings = Meetings(record, script.trips, script.shards)
        self.departure: str | None = None
        """How this run left the record's path. From there on, it simply runs."""

    def _has_run(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, result: object) -> None:
        if self._witness and isinstance(op, OpOverload):
            self._rows.note(op, args, kwargs, result)

    def _watching(self) -> contextlib.AbstractContextManager[None]:
        return watched() if self._record.needs_watching else contextlib.nullcontext()

    def _note_fence(self, name: str, crossing: Crossing, tensors: Sequence[Tensor], is_sealed: bool) -> None:
        record = self._record
        if crossing not in (Crossing.BREAK, Crossing.PIECE):
            self._make_up_what_attention_gave()
        elif self._witness and not self.departure:
            refs = ((x, self._ref_of(x)) for x in tensors if x.is_floating_point() and x.ndim)
            self._left_blank += [x for x, ref in refs if ref and record.starts_blank(ref.value)]
        self._unsealed = self._unsealed if is_sealed else name
        for tensor in tensors:
            self._given[self._storage(tensor)] = name
            ref = self._ref_of(tensor) if record.lent and crossing is not Crossing.BREAK else None
            if ref and ref.value in record.lent and ref.value not in record.escaped:
                self._depart(f"{name} at {model_line()} {_TAKES_ANOTHER}")

    def _make_up_what_attention_gave(self) -> None:
        """For a dummy prompt it gives zeros, or reads cache that nothing wrote, so that runs differ."""
        while self._left_blank:
            make_up(self._left_blank.pop())

    def _step(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, tensors: list[Tensor]) -> object:
        self._make_up_what_attention_gave()
        if not self.departure:
            self._forget_new_names(tensors)
            call, steps = self._call(op, args, kwargs), self._record.steps
            if self._next == len(steps):
                self._depart(f"{op} at {model_line()} came after the rehearsal's last op")
            elif call != (step := steps[self._next])[:4] and not _fills(call, step):
                other = "other arguments" if step.op is op else step.op
                self._depart(f"{op} at {model_line()} came where the rehearsal had {other}")
            elif not self._has_steps:
                self._begin_segment()
        if self.departure:
            return self._run_off_the_path(op, args, kwargs)
        for tensor in tensors:
            self._held[self._known[tensor._cdata][0].value] = tensor
        result = self._run(step, args, kwargs)
        self._next, self._has_steps = self._next + 1, True
        if self._next - 1 in self._record.cuts:
            self._end_segment()
        return result

    def _another_name(self, tensor: Tensor, alias: Tensor) -> Tensor:
        if self._ref_of(tensor):
            self._aliases.add(alias._cdata)
        return super()._another_name(tensor, alias)

    def _forget_new_names(self, tensors: list[Tensor]) -> None:
        """No mode sees `.data` of an NPU tensor, so the record has a new value. We do see a stand-in's."""
        if self._next < len(self._record.steps) and any(x._cdata in self._aliases for x in tensors):
            step = self._record.steps[self._next]
            for tensor, value in zip(tensors, refs_in((step.args, step.kwargs)), strict=False):
                if value >= self._count and tensor._cdata in self._aliases:
                    self._known.pop(tensor._cdata, None)

    def _begin_segment(self) -> None:
        if self._stream != self._record.settings[self._segment].stream:
            self._depart(f"{model_line()} runs on another stream than in the rehearsal")
        elif self._unsealed and self._segment in self._script.bridged:
            self._depart(f"{self._unsealed} before {model_line()} may change what the layers compute once")
        self._unsealed = None

    def _call_unfused(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> object:
        result = op(*args, **kwargs)
        if is_exchange(op):
            self._meetings.count += 1
            self._held |= self._meetings.twins(op, args, self._held) if self._witness else {}
        return result

    def _run(self, step: Step, args: CallArgs, kwargs: CallKwargs) -> object:
        result = self._call_unfused(step.op, args, kwargs)
        if self._encode(result) != step.result:
            self._depart(f"{step.op} at {model_line()} gave other tensors than in the rehearsal")
        # A factory gives Python a second tensor if we hold the first, and on an NPU no mode sees that.
        for value, tensor in zip(refs_in(step.result), tensors_in(result), strict=False):
            self._held[value] = self._held[value] if value in self._held else tensor.detach()
        if self._witness and only_allocates(step.op) and isinstance(result, Tensor):
            result.fill_(unwritten(result.dtype))
        return result

    def _run_off_the_path(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> object:
        return self._call_unfused(op, args, kwargs)

    def _meet(self, ref: Ref, tensor: Tensor) -> None:
        record, value = self._record, value_of(tensor)
        if ref.value >= len(record.values) or value[:3] != record.values[ref.value][:3]:
            self._depart(f"a tensor at {model_line()} has another layout than in the rehearsal")
        elif record.weights.get(ref.value, tensor) is not tensor:
            self._depart(f"{model_line()} reads another weight than in the rehearsal")
        elif record.values[ref.value].offset is None:
            storage, buffer = self._storage(tensor), record.buffers[ref.value]
            known = self._homes.setdefault(buffer, storage), self._buffers.setdefault(storage, buffer)
            if known != (storage, buffer):
                self._depart(f"a tensor at {model_line()} shares other memory than in the rehearsal")

    def _close(self) -> None:
        steps = self._record.steps
        if not self.departure and self._next < len(steps) and steps[self._next].segment == self._segment:
            self._depart(
                f"a call at {model_line()} came between two ops that were neighbours in the rehearsal"
            )
        if not self.departure:
            self._launch()
        if not self.departure and self._witness:
            results = self._script.parts[self._segment].results
            self._witness(self._segment, [self._rows.blanked(self._held[value]) for value in results])
        shared = {value: self._held[value] for value in self._held.keys() & self._script.shared}
        self._buffers |= {self._storage(x): self._record.buffers[value] for value, x in shared.items()}
        carried = self._script.carried
        self._held = shared | {v: x for v, x in self._held.items() if carried.get(v, 0) > self._segment}

    def _launch(self) -> None:
        """The steps have run already."""

    def _finish(self) -> None:
        if self._next < len(self._record.steps):
            self._depart(f"it ended before {self._record.steps[self._next].op}")
        for storage in self._given.keys() & self._buffers.keys():
            if self._buffers[storage] not in self._record.exposed:
                self._depart(f"{self._given[storage]} {_TAKES_ANOTHER}")

    def _depart(self, how: str) -> None:
        self.departure = self.departure or f"the second run left the rehearsal's path: {how}"


class Guided(Lockstep):
    """Puts each step off, and launches the plans in their place."""

    def __init__(self, *args: Any, plans: Sequence[Plan], stand_ins: StandIns, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._plans, self._stand_ins = plans, stand_ins
        self._put_off: list[tuple[int, CallArgs, CallKwargs]] = []
        self._names: dict[int, list[Tensor]] = {}
        """Every stand-in of each value that has yet to be launched."""
        self.is_capturing = False
        """If so, a departure dooms the graph, which is then captured again."""
        self.is_guess = False
        """Whether the record is that of other sizes."""
        self.launcher: Callable[[], Launcher] | None = None
        """Makes what the launches go through, once the forward's stream is known."""
        self._launcher: Launcher | None = None
        self.on_merge: Callable[[], None] | None = None
        """Gathers are merged only if this is set."""
        self._tails = TailMerger(self._script.tails)
        self._scatters = {trip.scatter for trip in self._script.trips}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """An error in a capture counts as a departure, since the forward may well run unfused."""
        self._launcher = self.launcher and self.launcher()
        try:
            with super().following():
                yield
        except Exception as error:
            if self.is_capturing and not isinstance(error, NoMoreGraphs):
                self.departure = self.departure or f"the fused capture failed: {first_line(error)}"
            self._stand_ins.give_memory_to_all()
            raise
        finally:
            self._end_the_schedule()

    def _end_the_schedule(self) -> None:
        if self._launcher:
            self._launcher.finish()
        self._launcher = None

    def note_bypass(self, name: str, crossing: Crossing, tensors: Sequence[Tensor], is_sealed: bool) -> None:
        if crossing is Crossing.WAIT and self._tails.owes_a_wait:
            self._tails.owes_a_wait = False
        elif self._launcher:
            note_bypass(self._launcher, self._segment, name, crossing, tensors, is_sealed)

    def _run_fence(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, is_sealed: bool) -> object:
        def run() -> object:
            if self.on_merge and (merged := merged_gather(op, args, kwargs)):
                self.on_merge()
                return merged
            return op(*args, **kwargs)

        if is_collective(op) and (left_out := self._tails.merged(op, args, self._launch_our_own)):
            return left_out
        if not self._launcher:
            return run()
        if not is_sealed:
            self._launcher.barrier()
        return launch_op(self._launcher, self._segment, op, args, kwargs, run)

    def _launch_our_own(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> None:
        with self._launching():
            op(*args, **kwargs)

    def _launching(self) -> contextlib.AbstractContextManager[object]:
        return PlanLaunches(self._launcher, self._segment) if self._launcher else contextlib.nullcontext()

    def _note_fence(self, name: str, crossing: Crossing, tensors: Sequence[Tensor], is_sealed: bool) -> None:
        super()._note_fence(name, crossing, tensors, is_sealed)
        if any(x in self._stand_ins or self._tails.is_unfilled(x) for x in tensors):
            self._depart(f"{name} at {model_line()} {_TAKES_ANOTHER}")
            self._stand_ins.give_memory(tensors)

    def _has_run(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, result: object) -> None:
        """A step's result is not there yet, and a comparison takes its rows from the unfused run."""

    def _run_off_the_path(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> object:
        self._stand_ins.give_memory(tensors_in((args, kwargs)))
        if is_exchange(op):
            self._meetings.count += 1
            if (left_out := self._meetings.as_if_merged(op, args)) is not None:
                return left_out
        return op(*args, **kwargs)

    def _run(self, step: Step, args: CallArgs, kwargs: CallKwargs) -> object:
        if self._next in self._script.real:
            # As in `view_as`, only a stand-in's layout is read, which the capture must not count as a use.
            is_hidden = any(map(self._stand_ins.__contains__, tensors_in((args[1:], kwargs))))
            with torch._C._DisableTorchDispatch() if is_hidden else contextlib.nullcontext():
                return super()._run(step, args, kwargs)
        is_real = self._next in self._record.idle and not any(map(self._stand_ins.__contains__, args[:2]))
        if is_real and not is_copy_onto_itself(step.op, args):
            self._depart(f"a copy at {model_line()} did nothing in the rehearsal")
            return step.op(*args, **kwargs)
        self._put_off.append((self._next, args, kwargs))
        result = self._result(step.result)
        if self._next in self._scatters:
            # Another stream may read it in place of this result, so its memory is not reused any sooner.
            weakref.finalize(result, id, args[0])
        return result

    def _result(self, template: Any) -> object:
        if not isinstance(template, Ref):
            return template and [self._result(item) for item in template]
        if template.value == self._count:
            self._count += 1
            value, buffer = self._record.values[template.value], self._record.buffers[template.value]
            tensor = self._held[template.value] = self._stand_ins.like(value, buffer)
            self._names[template.value] = [tensor]
            self._name(tensor, template)
        return self._held[template.value]

    def _another_name(self, tensor: Tensor, alias: Tensor) -> Tensor:
        if (ref := self._ref_of(tensor)) and ref.value in self._names:
            self._names[ref.value].append(alias)
        return super()._another_name(tensor, alias)

    def _launch(self) -> None:
        part, script = self._script.parts[self._segment], self._script
        calls = {call[0]: call[1:] for call in self._put_off}
        numbers = [by_place(*calls[step])[place] for step, place in part.numbers]
        # The record has the casts that autocast made, and a fence may come inside its region.
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), self._launching():
            results = self._plans[self._segment](
                self._record.tokens[0], *(self._held[v] for v in part.inputs), *numbers
            )
        for value, result in zip(part.outputs, results, strict=True):
            if value in script.shards:
                self._held[value] = result
            else:
                self._make_real(value, self._fitted(result, self._record.values[value], part.segment.exact))
        self._meetings.count += sum(is_exchange(self._record.steps[number].op) for number in calls)
        self._put_off = [call for call in self._put_off if script.launched_in[call[0]] > self._segment]
        later = {value for call in self._put_off for value in refs_in(self._record.steps[call[0]].result)}
        self._names = {value: self._names[value] for value in later}
        return self._catch_up() if self.departure else None

    def _fitted(self, result: Tensor, want: Value, exact: bool) -> Tensor:
        """Python may have read the stand-in's strides, so the result takes them, even along a size of 1."""
        got = value_of(result)._replace(offset=result.storage_offset())
        if not (exact and result.numel()) or want.offset is None:
            want = want._replace(offset=got.offset)
        if got == want:
            return result
        if (got.dtype, got.shape, got.offset) == (want.dtype, want.shape, want.offset):
            if not result.numel() or all(
                a == b or n == 1 for n, a, b in zip(got.shape, got.stride, want.stride, strict=True)
            ):
                return result.as_strided(want.shape, want.stride)
            if not exact and result.is_contiguous():
                return result
        self.departure = f"a fused result has the layout {tuple(got)}, where the model's has {tuple(want)}"
        return result

    def _make_real(self, value: int, result: Tensor) -> None:
        for stand_in in self._names.pop(value, ()):
            point(stand_in, result)
            self._name(stand_in, Ref(value))

    def _meet(self, ref: Ref, tensor: Tensor) -> None:
        super()._meet(ref, tensor)
        if tensor in self._stand_ins:
            self._depart(f"{model_line()} reads a tensor by a name that it did not have in the rehearsal")

    def _finish(self) -> None:
        super()._finish()
        self._held, self._names = {}, {}
        if self.departure or self._stand_ins.are_in_use():
            self._depart("Python keeps a tensor that it did not keep in the rehearsal")
            self._stand_ins.give_memory_to_all()

    def _depart(self, how: str) -> None:
        super()._depart(how)
        self._catch_up()

    def _catch_up(self) -> None:
        """Launches what was put off, unfused, so that the forward can go on to its end."""
        self._end_the_schedule()
        calls, self._put_off = self._put_off, []
        for number, args, kwargs in calls:
            step = self._record.steps[number]
            for value, result in zip(
                refs_in(step.result), tensors_in(self._run_off_the_path(step.op, args, kwargs)), strict=True
            ):
                self._make_real(value, result)


def _fills(call: tuple[Any, ...], step: Step) -> bool:
    """Whether a call is the step, with a float for each of its `Free` arguments."""
    (op, args, kwargs, segment), places = call, free_places(step)
    given, wanted = by_place(args, kwargs), by_place(step.args, step.kwargs)
    numbers = {place: given.get(place) for place in places}
    are_floats = all(isinstance(each, Exact) and type(each.number) is float for each in numbers.values())
    return are_floats and (op, given, segment) == (step.op, wanted | numbers, step.segment)
