"""Gives a record's steps with an all-reduce in place of each round trip."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_compile.codegen.call import LIBRARY
from ascend_compile.frontends.capture.record import (
    Exact,
    Record,
    Ref,
    Scaled,
    Step,
    Value,
    refs_in,
    renumbered,
)
from ascend_compile.frontends.capture.round_trips.finding import RoundTrip

aten = torch.ops.aten
LIBRARY.define("all_reduce_(Tensor(a!) x, str group) -> Tensor(a!)")
ALL_REDUCE = torch.ops.ascend_compile.all_reduce_.default
"""Sums over the process group that torch knows by this name. vLLM's own op would first copy its input."""


@torch.library.impl(LIBRARY, "all_reduce_", "CompositeExplicitAutograd")
def _all_reduce(x: Tensor, group: str) -> Tensor:
    dist.all_reduce(
        x, group=dist.distributed_c10d._resolve_process_group(dist.distributed_c10d.GroupName(group))
    )
    return x


torch.library.register_fake(ALL_REDUCE, lambda x, group: x, lib=LIBRARY)


@dataclass(frozen=True)
class MergedRecord:
    """The old values keep their numbers, and new ones follow them."""

    record: Record
    old_steps: Sequence[int | None]
    """For each step, its number in the old record, if it is there."""
    shards: dict[int, int]
    """The shard of each twin that a row-wise step makes."""


def rewritten(record: Record, trips: Sequence[RoundTrip]) -> MergedRecord:
    if not trips:
        return MergedRecord(record, range(len(record.steps)), {})
    rewriter = _Rewriter(record, trips)
    instead = {number: steps for trip in trips for number, steps in rewriter.steps_of(trip).items()}
    new = [(i, step) for i, old in enumerate(record.steps) for step in instead.get(i, [old])]
    old_steps = [None if i in instead else i for i, _ in new]
    record = replace(
        record,
        steps=[step for _, step in new],
        origins=[record.origins[i] for i, _ in new],
        idle={at for at, i in enumerate(old_steps) if i in record.idle},
        values=rewriter.values,
        buffers=rewriter.buffers,
    )
    return MergedRecord(record, old_steps, rewriter.shards)


class _Rewriter:
    """Is given the trips in their order."""

    def __init__(self, record: Record, trips: Sequence[RoundTrip]) -> None:
        self._record, self.values, self.buffers = record, [*record.values], [*record.buffers]
        self.shards: dict[int, int] = {}
        self._twins: dict[int, int] = {}
        inside = {i for trip in trips for i in (*trip.steps, trip.gather)}
        others = (step for i, step in enumerate(record.steps) if i not in inside)
        self._needed = {value for step in others for value in refs_in((step.args, step.kwargs))}
        """The shards that are still made, each as a copy of its twin's rows."""
        self._needed |= record.escaped | record.lent | record.kept
        self._needed |= {value for trip in trips for value in trip.fetched}
        self._needed |= {trip.sum.term for trip in trips if trip.sum}
        self._read_by_rows = {*refs_in(tuple(record.steps[i][1:3] for trip in trips for i in trip.steps))}

    def steps_of(self, trip: RoundTrip) -> dict[int, list[Step]]:
        """What takes the place of each of its steps."""
        steps, new = self._record.steps, defaultdict[int, list[Step]](list, {trip.scatter: []})
        gather, first = steps[trip.gather], trip.steps[0]
        self._twins[steps[trip.scatter].result.value] = trip.partial
        new[first] += self._reduced(trip)
        unfetched, gathered = [*trip.fetched], gather.args[0].value
        for i in trip.steps:
            step = trip.sum.rest if trip.sum and i == first else steps[i]
            if step is None:
                self._twins[next(refs_in(steps[i].result))] = trip.partial
                continue
            for shard in [value for value in unfetched if value in refs_in((step.args, step.kwargs))]:
                unfetched.remove(shard)
                twin = Ref(self._twin(shard, trip))
                new[i].append(gather._replace(args=(Ref(shard), *gather.args[1:]), result=twin))
            for shard in refs_in(step.result):
                if shard == gathered and shard not in self._read_by_rows:
                    self._twins[shard] = gather.result.value  # which the model may then write to
                else:
                    self.shards[self._twin(shard, trip)] = shard
            new[i].append(renumbered(step, lambda value: self._twins.get(value, value)))
            for shard in filter(self._needed.__contains__, refs_in(step.result)):
                own = self._own_rows(self._twins[shard], shard, trip)
                new[i] += own, Step(aten.clone.default, (own.result,), (), step.segment, Ref(shard))
        whole = Ref(self._twins[gathered])
        copy = gather._replace(op=aten.clone.default, args=(whole,))
        return new | {trip.gather: [] if whole == gather.result else [copy]}

    def _reduced(self, trip: RoundTrip) -> list[Step]:
        partial, segment = Ref(trip.partial), self._record.steps[trip.gather].segment
        reduce = Step(ALL_REDUCE, (partial, str(trip.group.group_name)), (), segment, partial)
        if not trip.sum:
            return [reduce]
        term, scale, _ = trip.sum
        own, alpha = self._own_rows(trip.partial, term, trip), ("alpha", Exact(repr(scale), scale))
        return [own, Step(aten.add_.Tensor, (own.result, Ref(term)), (alpha,), segment, own.result), reduce]

    def _twin(self, shard: int, trip: RoundTrip) -> int:
        dtype, (_, width), stride, _ = self.values[shard]
        self._twins[shard] = self._new(Value(dtype, (self.values[trip.partial].shape[0], width), stride, 0))
        return self._twins[shard]

    def _own_rows(self, twin: int, shard: int, trip: RoundTrip) -> Step:
        rows, rank = self.values[shard].shape[0], trip.group.rank()
        start = rank and (
            Scaled(rows.per_token * rank, rows.fixed * rank) if type(rows) is Scaled else rows * rank
        )
        view = Ref(self._new(self.values[shard]._replace(offset=None), self.buffers[twin]))
        return Step(
            aten.narrow.default,
            (Ref(twin), 0, start, rows),
            (),
            self._record.steps[trip.gather].segment,
            view,
        )

    def _new(self, value: Value, buffer: int | None = None) -> int:
        self.buffers.append(len(self.values) if buffer is None else buffer)
        self.values.append(value)
        return len(self.values) - 1
