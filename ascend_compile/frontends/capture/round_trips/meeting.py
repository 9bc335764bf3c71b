"""Has a rank make the collectives that the others wait for, even once it has left its record."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor
from torch._ops import OpOverload

from ascend_compile.frontends.capture.record import Record
from ascend_compile.frontends.capture.round_trips.finding import RoundTrip
from ascend_compile.frontends.capture.round_trips.rewriting import ALL_REDUCE
from ascend_compile.ops.effects import CallArgs


class Meetings:
    """Goes by the count of one run's scatters and gathers alone. A run that has left gives zeros."""

    def __init__(self, record: Record, trips: Collection[RoundTrip], shards: Mapping[int, int]) -> None:
        """`shards` has the shard of each twin that goes on to a later segment."""
        self._record, self._shards = record, shards
        self._trips = {place: trip for trip in trips for place in trip.places}
        self.count = 0
        """The scatters and gathers so far."""

    def twins(self, op: OpOverload, args: CallArgs, held: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """After an unfused run's latest gather, gathers the twins that the fused run's must equal."""
        if not (trip := self._trips.get(self.count - 1)) or self.count - 1 == trip.places[0]:
            return {}
        made = self._record.made_by(trip.steps)
        return {
            twin: op(held[shard] if shard in held else self._zeros(shard, args), *args[1:])
            for twin, shard in self._shards.items()
            if shard in made
        }

    def as_if_merged(self, op: OpOverload, args: CallArgs) -> Tensor | None:
        """For a fused run's latest scatter or gather, makes the plan's collectives, if it has others."""
        if not (trip := self._trips.get(self.count - 1)):
            return None
        if self.count - 1 == trip.places[0]:
            return self._result(trip.scatter, args)
        ALL_REDUCE(self._zeros(trip.partial, args), trip.group.group_name)
        for shard in trip.fetched:
            op(self._zeros(shard, args), *args[1:])
        return self._result(trip.gather, args)

    def _result(self, step: int, args: CallArgs) -> Tensor:
        return self._zeros(self._record.steps[step].result.value, args)

    def _zeros(self, value: int, args: Sequence[Tensor]) -> Tensor:
        dtype, shape, _, _ = self._record.values[value]
        return args[0].new_zeros(shape, dtype=dtype)
