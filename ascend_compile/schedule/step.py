"""One run of a fused forward, as its launches and the order that they must keep."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import networkx
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ascend_compile.graph_capture.observer import storage_id, tensors_in
from ascend_compile.timing.work import LaunchedTensor, Work, kind_of, work_of

_ACROSS_RANKS = "c10d", "allreduce", "allgather", "reducescatter", "distribute"


class Spot(NamedTuple):
    """Names a launch in every run of one forward's plans, whatever the batch."""

    segment: int
    kernel: str
    number: int


@dataclass(frozen=True)
class Call:
    """A launch that is about to be made."""

    spot: Spot
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    is_known: bool
    """Whether we know all that it does."""

    @property
    def takes_an_event(self) -> bool:
        """Whether an event may be recorded just before it. Attention may be in a task group, by itself."""
        kind = kind_of(self.spot.kernel)
        return kind == "collectives" or (self.is_known and kind != "attention")

    @property
    def is_movable(self) -> bool:
        name = self.spot.kernel.replace("_", "")
        return self.is_known and self.takes_an_event and not any(word in name for word in _ACROSS_RANKS)


class Launcher:
    """Is told of each launch of a fused forward, and makes it. This one changes nothing."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[int, str]]()

    def spot(self, segment: int, kernel: str) -> Spot:
        self._counts[segment, kernel] += 1
        return Spot(segment, kernel, self._counts[segment, kernel])

    def launch(self, call: Call, run: Callable[[], object]) -> object:
        return run()

    def barrier(self) -> None:
        """What comes next may use any memory, or another stream."""

    def note_record(self) -> None:
        """The model records an event, after which another stream may use any result so far."""

    def note_wait(self) -> None:
        """The stream now waits for a collective."""

    def finish(self) -> None:
        """The forward has ended."""


class Prefetch(NamedTuple):
    """The start of a weight, to be fetched into the L2 cache."""

    weight: Tensor
    nbytes: int


@dataclass(frozen=True)
class Schedule:
    """What to do beside the forward's own order."""

    forks: Collection[Spot] = ()
    """A second stream may start from the point before each of these launches."""
    moved: Collection[Spot] = ()
    """These run on that stream, from the latest such point."""
    prefetches: Mapping[Spot, Sequence[Prefetch]] = field(default_factory=dict)
    """Each starts together with its launch."""
    saved_us: float = 0
    """An estimate, which only says whether a race is worth its time."""


@dataclass(frozen=True)
class Launch:
    """A node of the step's graph."""

    spot: Spot
    work: Work
    takes_an_event: bool
    is_movable: bool
    weight: Tensor | None
    """The largest that a matmul reads."""
    updates: Collection[int]
    """The launches whose results it writes to."""


@dataclass
class StepGraph:
    """The launches on the forward's own stream, in order. An edge leads to a launch that must come later."""

    launches: list[Launch] = field(default_factory=list)
    order: "networkx.DiGraph[int]" = field(default_factory=networkx.DiGraph)


class Listener(Launcher):
    """Fills `graph`."""

    def __init__(self, weights: Collection[int], is_own_stream: Callable[[], bool]) -> None:
        """`weights` are the storages of the model's parameters."""
        super().__init__()
        self.graph, self._weights, self._is_own_stream = StepGraph(), weights, is_own_stream
        self._made: dict[int, tuple[int, StorageWeakRef]] = {}
        """The launch that made each storage. A weak reference keeps the storage's id unique."""
        self._writer: dict[int, int] = {}
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._barrier = -1

    def barrier(self) -> None:
        self._barrier = len(self.graph.launches) - 1

    def launch(self, call: Call, run: Callable[[], object]) -> object:
        result, number = run(), len(self.graph.launches)
        if not self._is_own_stream():
            self.barrier()
            return result
        reads, updated = ({*map(storage_id, tensors)} for tensors in (call.reads, call.writes))
        fresh = [x for x in tensors_in(result) if storage_id(x) not in reads | updated]
        earlier = [self._writer.get(each, -1) for each in reads | updated]
        earlier += [reader for each in updated for reader in self._readers.pop(each, ())]
        self.graph.order.add_edges_from((each, number) for each in (*earlier, self._barrier))
        self._made |= {storage_id(x): (number, StorageWeakRef(x.untyped_storage())) for x in fresh}
        self.graph.launches.append(self._described(call, fresh, updated))
        self._writer |= dict.fromkeys([*updated, *map(storage_id, fresh)], number)
        for each in reads - updated:
            self._readers[each].append(number)
        return result

    def _described(self, call: Call, fresh: Sequence[Tensor], updated: Collection[int]) -> Launch:
        def operand(x: Tensor) -> LaunchedTensor:
            is_table = storage_id(x) not in self._made and storage_id(x) not in self._weights
            return LaunchedTensor(x.shape, x.itemsize, is_table)

        work = work_of(call.spot.kernel, [*map(operand, call.reads), *map(operand, fresh)])
        if work.kind == "collectives":  # its group is hidden from us
            work = dataclasses.replace(work, nbytes=0)
        weights = [x for x in call.reads if storage_id(x) in self._weights and x.ndim > 1]
        weight = max(weights, key=lambda x: x.nbytes, default=None) if work.kind.endswith("matmul") else None
        makers = [self._made.get(each, (-1,))[0] for each in updated]
        return Launch(call.spot, work, call.takes_an_event, call.is_movable, weight, makers)
