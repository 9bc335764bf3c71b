"""Cuts a record at its fences into segments that the rules can take, so that equal layers give equal ones.

Two things cross a fence, though never a stream switch, an event or a graph break. A buffer is made in the
segment that first uses it. Work that every layer repeats on the same inputs is done once, if each fence
between writes only to what it is given.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch.nn import Parameter

from ascend_compile.frontends.capture.record import (
    Origin,
    Record,
    Scaled,
    Step,
    Tail,
    Value,
    free_places,
    leaves,
    refs_in,
    renumbered,
    specialised,
    written_by,
)
from ascend_compile.frontends.capture.round_trips.finding import RoundTrip
from ascend_compile.frontends.capture.round_trips.rewriting import MergedRecord, rewritten
from ascend_compile.ops.effects import only_allocates, only_fills


class Segment(NamedTuple):
    """Steps over values of their own numbering, of which the first `inputs` come from outside."""

    steps: tuple[Step, ...]
    values: tuple[Value, ...]
    views: frozenset[int]
    """The steps whose results lie in memory that they were given."""
    inputs: int
    outputs: tuple[int, ...]
    weights: tuple[int, ...]
    attributes: tuple[int, ...]
    """The parameters and the modules' other tensors among the inputs, if no step or fence may write them."""
    exact: bool
    """Whether the outputs must keep their strides."""
    storages: tuple[int, ...]
    """For each input, the first one that lies in the same storage, if a step writes there; or else itself."""

    def fits_any_batch(self) -> bool:
        """Whether its sizes make sense beyond the batches that it was seen at, as `tokens - 8` does not."""
        numbers = leaves((self.steps, self.values))
        return all(number.is_always_positive for number in numbers if isinstance(number, Scaled))


@dataclass(frozen=True)
class Part:
    """One segment in its place in the record. The numbers are the record's."""

    segment: Segment
    inputs: list[int]
    numbers: list[tuple[int, int | str]]
    """The step and the place of each `Free` argument."""
    outputs: list[int]
    origins: list[Origin]
    results: list[int]
    """What it computes or writes to, which is what the self-check compares."""
    repeats: list[Origin]
    """The launches that it leaves out, because an earlier one has their results."""


@dataclass(frozen=True)
class Script:
    """How to launch a record's steps: one part for each segment."""

    parts: list[Part]
    launched_in: list[int]
    """For each step, the part that stands for it."""
    real: Collection[int]
    """The steps that only view a tensor which is already real, and so simply run."""
    shared: Collection[int]
    """The values that later parts take in place of their own."""
    bridged: Collection[int]
    """The parts that such a value is carried into or past, so that nothing before them may write unseen."""
    tails: Sequence[Tail]
    """The parts are right only if these are merged."""
    trips: Sequence[RoundTrip] = ()
    """The parts make an all-reduce for each of these."""
    shards: Mapping[int, int] = field(default_factory=dict)
    """The shard of each twin that a later part takes."""
    carried: Mapping[int, int] = field(default_factory=dict)
    """The last part that takes each value which Python does not hand to it."""

    def dtypes(self) -> list[set[torch.dtype]]:
        return [{value.dtype for value in part.segment.values} for part in self.parts]


def write_script(
    record: Record,
    moves_buffers: bool,
    shares_work: bool,
    merges_tails: bool = False,
    trips: Sequence[RoundTrip] = (),
) -> Script:
    record = record.with_merged_tails() if merges_tails else replace(record, tails=())
    merged = rewritten(record, trips)
    script = _ScriptWriter(merged.record, moves_buffers, shares_work).script()
    return _for_the_old_steps(script, record, merged, trips) if trips else script


def _for_the_old_steps(
    script: Script, record: Record, merged: MergedRecord, trips: Sequence[RoundTrip]
) -> Script:
    """A follower counts the steps that Python makes, and not those of the parts."""
    old = {i: was for i, was in enumerate(merged.old_steps) if was is not None}
    moved = {was: script.launched_in[i] for i, was in old.items()}
    shards = {v: merged.shards[v] for part in script.parts for v in part.outputs if v in merged.shards}
    reduced_in = {trip.partial: record.steps[trip.gather].segment for trip in trips}
    spent = {record.buffers[partial]: part for partial, part in reduced_in.items()}
    parts = [
        replace(
            part,
            numbers=[(old[i], place) for i, place in part.numbers],
            results=[value for value in part.results if spent.get(merged.record.buffers[value]) != number],
        )
        for number, part in enumerate(script.parts)
    ]
    return replace(
        script,
        parts=parts,
        launched_in=[moved.get(i, step.segment) for i, step in enumerate(record.steps)],
        real={old[i] for i in script.real if i in old},
        trips=trips,
        shards=shards,
        carried=reduced_in | {v: i for i, part in enumerate(parts) for v in part.inputs if v in shards},
    )


class _ScriptWriter:
    """Works out where each value is made, used and written."""

    def __init__(self, record: Record, moves_buffers: bool, shares_work: bool) -> None:
        self._record, steps = record, record.steps
        self._reads = [list(refs_in((step.args, step.kwargs))) for step in steps]
        self._writes = [written_by(step) for step in steps]
        self._makes = [
            [value for value in refs_in(step.result) if value not in reads]
            for step, reads in zip(steps, self._reads, strict=True)
        ]
        self._written = {record.buffers[value] for values in self._writes for value in values}
        self._changing = self._written | record.exposed
        self._maker = {value: i for i, made in enumerate(self._makes) for value in made}
        self._escaped = record.escaped | record.lent | record.kept
        self._segments = [step.segment for step in steps]
        if moves_buffers:
            self._move_buffers()
        self._repeats = self._find_repeats() if shares_work else {}
        self._same = {
            value: original
            for i, first in self._repeats.items()
            for value, original in zip(self._makes[i], self._makes[first], strict=True)
        }
        self._used_in: dict[int, set[int]] = defaultdict(set)
        for i, reads in enumerate(self._reads):
            for value in self._makes[self._repeats[i]] if i in self._repeats else reads:
                for name in value, self._same.get(value, value):
                    self._used_in[name].add(self._segments[i])

    def script(self) -> Script:
        members: list[list[int]] = [[] for _ in self._record.settings]
        for i, segment in enumerate(self._segments):
            members[segment].append(i)
        real = {
            i
            for i, step in enumerate(self._record.steps)
            if self._is_view(i)
            and not self._writes[i]
            and not any(self._is_pending(v, i) for v in refs_in(step.result))
        }
        parts = [self._part(number, steps, real) for number, steps in enumerate(members)]
        spans = {self._segments[first]: self._segments[i] for i, first in self._repeats.items()}
        bridged = {part for first, last in spans.items() for part in range(first + 1, last + 1)}
        return Script(parts, self._segments, real, set(self._same.values()), bridged, self._record.tails)

    def _is_view(self, step: int) -> bool:
        buffers = self._record.buffers
        results = {buffers[value] for value in refs_in(self._record.steps[step].result)}
        return bool(results) and results <= {buffers[value] for value in self._reads[step]}

    def _is_pending(self, value: int, step: int) -> bool:
        """Whether a value's memory is still to be made when Python reaches this step."""
        maker = self._maker.get(self._record.buffers[value])
        return maker is not None and self._segments[maker] >= self._segments[step]

    def _move_buffers(self) -> None:
        record, first_use = self._record, dict[int, int]()
        for step, reads in zip(record.steps, self._reads, strict=True):
            for value in reads:
                first_use.setdefault(value, step.segment)
        for i, step in enumerate(record.steps):
            if not self._reads[i] and (only_allocates(step.op) or only_fills(step.op)):
                value = step.result.value
                later = first_use.get(value, step.segment)
                is_same_era = record.settings[later].era == record.settings[step.segment].era
                if value not in self._escaped and is_same_era:
                    self._segments[i] = later

    def _find_repeats(self) -> dict[int, int]:
        """Each launch that repeats an earlier one, on inputs that nothing changes, and that one."""
        record, changing = self._record, self._changing
        kept = {record.buffers[value] for value in record.kept}
        constant = {v: v for v, buffer in enumerate(record.buffers) if buffer not in self._maker}
        seen, repeats = dict[Hashable, int](), {}
        for i, step in enumerate(record.steps):
            reads, made = self._reads[i], self._makes[i]
            touched = {record.buffers[value] for value in (*reads, *made)}
            if not reads or touched & changing or only_allocates(step.op) or not constant.keys() >= {*reads}:
                continue
            if free_places(step):
                continue
            is_launch = not self._is_view(i)
            if is_launch and (not kept.isdisjoint(made) or any(record.buffers[v] != v for v in made)):
                continue
            call = renumbered((step.args, step.kwargs), constant.__getitem__)
            first = seen.setdefault((step.op, call, len(made), record.settings[step.segment].epoch), i)
            constant.update(zip(made, self._makes[first], strict=True))
            if first != i and is_launch:
                repeats[i] = first
        return repeats

    def _part(self, number: int, members: Sequence[int], real: Collection[int]) -> Part:
        record = self._record
        made = [value for i in members if i not in real for value in self._makes[i]]
        outputs = [v for v in made if v in self._escaped or not self._used_in[v] <= {number}]
        wanted, steps = {self._same.get(value, value) for value in outputs}, []
        for i in reversed(members):
            is_idle = i in record.idle or i in self._repeats
            is_unused = self._is_view(i) and not self._writes[i] and wanted.isdisjoint(self._makes[i])
            if not is_idle and not is_unused:
                wanted.update(self._same.get(value, value) for value in self._reads[i])
                steps.append(i)
        steps.reverse()
        own = [value for i in steps for value in self._makes[i]]
        inputs = sorted(wanted - set(own), key=self._first_read_in(steps))
        local = {value: i for i, value in enumerate([*inputs, *own])}

        def position(value: int) -> int:
            return local[self._same.get(value, value)]

        constants = (v for v in inputs if v in record.weights and record.buffers[v] not in self._changing)
        held = {local[value]: record.weights[value] for value in constants}
        buffers = [record.buffers[value] for value in inputs]
        written = {record.buffers[value] for i in steps for value in self._writes[i]}
        segment = Segment(
            tuple(renumbered(record.steps[i]._replace(segment=0), position) for i in steps),
            tuple(record.values[value]._replace(offset=None) for value in local),
            frozenset(at for at, i in enumerate(steps) if self._is_view(i)),
            len(inputs),
            tuple(map(position, outputs)),
            tuple(at for at, tensor in held.items() if isinstance(tensor, Parameter)),
            tuple(at for at, tensor in held.items() if not isinstance(tensor, Parameter)),
            self._needs_exact_strides(number, outputs),
            tuple(buffers.index(buffer) if buffer in written else at for at, buffer in enumerate(buffers)),
        )
        origins = [record.origins[i] for i in steps]
        repeats = [record.origins[i] for i in members if i in self._repeats]
        numbers = [(i, place) for i in steps for place in free_places(record.steps[i])]
        return Part(segment, inputs, numbers, outputs, origins, self._results(steps, outputs), repeats)

    def _first_read_in(self, steps: Sequence[int]) -> Callable[[int], int]:
        """Orders inputs by their use, which is the same in every layer."""
        order = dict.fromkeys(self._same.get(value, value) for i in steps for value in self._reads[i])
        places = {value: i for i, value in enumerate(order)}
        return lambda value: places.get(value, len(places))

    def _needs_exact_strides(self, number: int, outputs: Sequence[int]) -> bool:
        """Only a graph break takes any strides, and only if no other output could show a copy from a view."""
        record = self._record
        buffers = [record.buffers[value] for value in outputs]
        return record.lent.isdisjoint(outputs) or any(
            value in record.escaped
            or value in record.kept
            or buffers.count(record.buffers[value]) > 1
            or not self._used_in[value] <= {number}
            for value in outputs
            if not _is_contiguous(specialised(record.values[value], record.tokens[1]))
        )

    def _results(self, steps: Sequence[int], outputs: Sequence[int]) -> list[int]:
        buffers = self._record.buffers
        written = [value for i in steps for value in self._writes[i]]
        made = {value for i in steps for value in self._makes[i] if buffers[value] == value}
        blank = {v for v in made if only_allocates(self._record.steps[self._maker[v]].op)}
        blank -= {buffers[value] for value in written}
        outside = [value for value in written if buffers[value] not in made]
        return [*(value for value in outputs if buffers[value] not in blank), *dict.fromkeys(outside)]


def _is_contiguous(value: Value) -> bool:
    dtype, shape, stride, _ = value
    return torch.empty_strided(shape, stride, dtype=dtype, device="meta").is_contiguous()
