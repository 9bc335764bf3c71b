"""Finds the round trips of a record that can become an all-reduce, and says whether that would pay."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch.distributed import ProcessGroup

from ascend_compile.frontends.capture.record import Record, Step, refs_in, specialised, written_by
from ascend_compile.frontends.capture.round_trips.row_steps import Sum, is_row_wise, sum_onto
from ascend_compile.timing.chips import CURVES, Chip, launch_us
from ascend_compile.timing.work import LaunchedTensor, work_of
from ascend_compile.vendor.opaque import ALL_GATHER, REDUCE_SCATTER

_COLLECTIVE_US = CURVES["collectives"].fixed_us * CURVES["collectives"].low
"""The least that a collective is thought to cost, however little it sends."""


@dataclass(frozen=True)
class RoundTrip:
    """Steps and values go by their numbers in the record."""

    scatter: int
    steps: tuple[int, ...]
    """The row-wise ones, of which the first alone reads the scatter's result."""
    gather: int
    places: tuple[int, int]
    """Those of the scatter and the gather, among all the forward's scatters and gathers."""
    group: ProcessGroup
    partial: int
    """What is scattered."""
    sum: Sum | None
    """A shard that the first step adds, such as the routed experts'. It goes into its rows of `partial`."""
    fetched: tuple[int, ...]
    """The shards that have no twin yet, and must be gathered."""


def is_exchange(op: object) -> bool:
    """Whether this is one of vLLM's scatters or gathers."""
    return getattr(op, "_name", None) in (*REDUCE_SCATTER.names, *ALL_GATHER.names)


def round_trips(record: Record, groups: Mapping[str, ProcessGroup]) -> list[RoundTrip]:
    """`groups` go by vLLM's names for them."""
    exchanges = [i for i, step in enumerate(record.steps) if is_exchange(step.op)]
    pairs = [
        (place, scatter, gather)
        for place, (scatter, gather) in enumerate(itertools.pairwise(exchanges))
        if _go_there_and_back(record.steps[scatter], record.steps[gather], groups)
    ]
    if not pairs:
        return []
    finder = _Finder(record, groups)
    found = [trip for pair in pairs if (trip := finder.trip(*pair))]
    # A trip that fetches a shard saves nothing by itself, and is only worth the twins that it hands on.
    kept, wanted = list[RoundTrip](), set[int]()
    for trip in reversed(found):
        if not trip.fetched or not wanted.isdisjoint(record.made_by(trip.steps)):
            kept.insert(0, trip)
            wanted.update(refs_in(tuple(record.steps[i][1:3] for i in trip.steps)))
    return kept


def pay(trips: Sequence[RoundTrip], record: Record, tokens: int, chip: Chip) -> bool:
    """Whether the collectives that go are estimated to outweigh the work on the other ranks' rows."""

    def step_us(step: Step, ranks: int) -> float:
        values = (specialised(record.values[v], tokens) for v in refs_in((step.args, step.result)))
        shards = [x for x in values if len(x.shape) == 2]
        operands = [LaunchedTensor((x.shape[0] * ranks, x.shape[1]), x.dtype.itemsize) for x in shards]
        return launch_us(work_of("norm", operands), chip)  # which is what they mostly are

    steps = ((record.steps[i], trip.group.size()) for trip in trips for i in trip.steps)
    more_us = math.fsum(step_us(step, ranks) - step_us(step, 1) for step, ranks in steps)
    return more_us < _COLLECTIVE_US * sum(1 - len(trip.fetched) for trip in trips)


def _go_there_and_back(scatter: Step, gather: Step, groups: Collection[str]) -> bool:
    if scatter.op._name not in REDUCE_SCATTER.names or gather.op._name not in ALL_GATHER.names:
        return False
    how = scatter.args[1:]  # the dimension, the number of ranks and their group
    return len(how) == 3 and how == gather.args[1:] and how[0] == 0 and how[2] in groups


class _Finder:
    """Is asked about each scatter and the gather after it, in the forward's order."""

    def __init__(self, record: Record, groups: Mapping[str, ProcessGroup]) -> None:
        self._record, self._groups, buffers = record, groups, record.buffers
        self._reads = [[*refs_in((step.args, step.kwargs))] for step in record.steps]
        self._readers, self._makers = defaultdict[int, set[int]](set), dict[int, int]()
        for i, step in enumerate(record.steps):
            self._makers |= {value: i for value in refs_in(step.result) if value not in self._reads[i]}
            for value in self._reads[i]:
                self._readers[buffers[value]].add(i)
        self._writers = {i: written for i, step in enumerate(record.steps) if (written := written_by(step))}
        self._outside = record.exposed | {buffers[value] for value in record.kept}
        """The buffers that code which we do not see may use."""
        self._changing = self._outside | {buffers[v] for values in self._writers.values() for v in values}
        self._twinned: set[int] = set()

    def trip(self, place: int, scatter: int, gather: int) -> RoundTrip | None:
        record = self._record
        (partial,), shard = self._reads[scatter], record.steps[scatter].result.value
        steps = self._steps_between(shard, gather)
        if not (steps and self._is_ours_to_change(partial, scatter) and self._has_one_reader(shard)):
            return None
        is_in_order = not any(steps[0] <= i < gather for i in self._writers)
        settings = record.settings[segment := record.steps[gather].segment]
        if not is_in_order or record.steps[steps[0]].segment != segment or settings.stream:
            return None
        made = record.made_by([scatter, *steps])
        given = [value for i in steps for value in self._reads[i] if not self._is_a_weight(value)]
        if not all(self._is_like(value, shard) for value in (*made, *given)):
            return None
        if added := self._added_shard(shard, steps[0]):
            given.remove(added.term)
        fetched = tuple(dict.fromkeys(v for v in given if v not in made and v not in self._twinned))
        if len(fetched) > 1:
            return None
        self._twinned |= made - self._changing
        group = self._groups[record.steps[gather].args[3]]
        return RoundTrip(scatter, steps, gather, (place, place + 1), group, partial, added, fetched)

    def _steps_between(self, shard: int, gather: int) -> tuple[int, ...]:
        """Those that lead from a scatter's result to a gather, if all are row-wise and make new memory."""
        steps, reached = self._record.steps, {shard}
        after = []
        for i in range(self._makers[shard] + 1, gather):
            if not reached.isdisjoint(self._reads[i]):
                after.append(i)
                reached.update(refs_in(steps[i].result))
        wanted, between = {*self._reads[gather]}, list[int]()
        for i in reversed(after):
            if not wanted.isdisjoint(refs_in(steps[i].result)):
                between.insert(0, i)
                wanted.update(self._reads[i])
        return tuple(between) if all(map(self._makes_new_rows, between)) else ()

    def _makes_new_rows(self, i: int) -> bool:
        step, buffers = self._record.steps[i], self._record.buffers
        return is_row_wise(step) and all(
            buffers[v] == v and self._makers[v] == i for v in refs_in(step.result)
        )

    def _is_ours_to_change(self, partial: int, scatter: int) -> bool:
        buffer = self._record.buffers[partial]
        is_temporary = buffer in self._makers and buffer not in self._outside
        return is_temporary and self._is_like(partial, partial) and max(self._readers[buffer]) == scatter

    def _has_one_reader(self, value: int) -> bool:
        return len(self._readers[value]) == 1 and value not in self._changing

    def _added_shard(self, shard: int, first: int) -> Sum | None:
        """A residual has several readers. It stays out of the all-reduce, which would round it many times."""
        step, values = self._record.steps[first], self._record.values
        added = sum_onto(shard, step)
        if not added or added.term in self._twinned or values[added.term][:2] != values[shard][:2]:
            return None
        total = next(refs_in(step.result))
        is_used_once = self._has_one_reader(total) and values[total][:2] == values[shard][:2]
        return added if added.rest or is_used_once else None

    def _is_like(self, value: int, shard: int) -> bool:
        """Whether it is a matrix in one block, with the same rows."""
        (_, shape, stride, _), rows = self._record.values[value], self._record.values[shard].shape[:1]
        return len(shape) == 2 and shape[:1] == rows and type(shape[1]) is int and stride == (shape[1], 1)

    def _is_a_weight(self, value: int) -> bool:
        """A vector that comes from no matrix, and so from no rank's rows."""
        return all(len(self._record.values[each].shape) < 2 for each in self._sources(value))

    def _sources(self, value: int) -> Iterator[int]:
        yield value
        for source in self._reads[self._makers[value]] if value in self._makers else ():
            yield from self._sources(source)
