"""The rule `merge_collectives` at a *tail*: a gather and an all-reduce whose results are only added.

A MoE layer ends in `gather(routed) * scale + all_reduce(shared)`. If each rank first adds its routed rows to
those rows of its own shared sum, the all-reduce alone gives that result. `TailFinder` sees in a rehearsal
that nothing else reads either term, and `TailMerger` then makes the one collective.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed import ProcessGroup
from torch.multiprocessing.reductions import StorageWeakRef

from ascend_compile.frontends.capture.record import Ref, Step, Tail, refs_in
from ascend_compile.graph_capture.observer import storage_id, tensors_in
from ascend_compile.ops.effects import CallArgs, CallKwargs, arguments_by_name, only_allocates
from ascend_compile.schedule.gathers import gathered_whole
from ascend_compile.vendor.activations import read_muls_add

aten = torch.ops.aten
_SUM = 0  # ReduceOp.SUM, as an op is given it
_SCALINGS = aten.mul.Tensor, aten.mul.Scalar, aten.mul_.Tensor, aten.mul_.Scalar
_SUMS = aten.add.Tensor, aten.add_.Tensor, aten._foreach_add.List


@dataclass(eq=False)
class _Candidate:
    """A gather, and what has become of its result so far. Memory goes by its storage's id."""

    gather: int
    place: tuple[str, int, torch.dtype]
    """Its group, its stream and its dtype, which the all-reduce must share."""
    mine: int
    term: int
    elements: int
    """How many of the term's first elements hold the gather's result, times `scale`."""
    scale: float = 1
    idle: list[int] = field(default_factory=list)
    copied_in: set[int] = field(default_factory=set)
    """The segments that scaled the term into new memory."""
    reduce: tuple[int, int, int] | None = None
    """The all-reduce's number, its storage and its elements."""
    tail: Tail | None = None


class TailFinder:
    """Is shown every call of a rehearsal. A use that it does not know rules a tail out."""

    def __init__(self) -> None:
        self._collectives, self._latest = 0, list[_Candidate]()
        self._watched: dict[int, _Candidate] = {}

    def note_fence(self, tensors: Sequence[Tensor], breaks_the_graph: bool) -> None:
        for each in {*self._touched(tensors), *(self._latest if breaks_the_graph else ())}:
            self._rule_out(each)

    def note_collective(self, op: OpOverload, args: CallArgs, stream: int) -> None:
        number, self._collectives = self._collectives, self._collectives + 1
        if (whole := gathered_whole(op, args)) is not None and _is_a_start(whole):
            (mine,), group = args[1], ProcessGroup.unbox(args[2]).group_name
            new = _Candidate(
                number, (group, stream, mine.dtype), storage_id(mine), storage_id(whole), len(whole)
            )
            self._watched |= {new.mine: new, new.term: new}
            self._latest = [new]
        elif op._opname == "allreduce_" and len(args[0]) == 1 and self._latest:
            (total,), group, candidate = args[0], ProcessGroup.unbox(args[1]).group_name, self._latest[0]
            is_a_sum = args[2].op() == _SUM and total.is_floating_point()
            if is_a_sum and _is_a_start(total) and candidate.place == (group, stream, total.dtype):
                candidate.reduce, self._latest = (number, storage_id(total), total.numel()), []
                self._watched[storage_id(total)] = candidate
                del self._watched[candidate.mine]

    def note_step(
        self,
        number: int,
        step: Step,
        args: CallArgs,
        kwargs: CallKwargs,
        given: Sequence[Tensor],
        result: object,
    ) -> None:
        if not (touched := self._touched(given)) or only_allocates(step.op):
            return
        if step.op.is_view and {*map(storage_id, tensors_in(result))} <= {*map(storage_id, given)}:
            return
        for each in touched:
            if each.tail or not (
                self._scales(each, number, step, args, result)
                or self._adds(each, number, step, arguments_by_name(step.op, args, kwargs), result)
            ):
                self._rule_out(each)

    def tails(self, is_alive: Callable[[int], bool]) -> tuple[Tail, ...]:
        """At the end of the forward. Python may read whatever it still holds."""
        kept = {each for storage, each in self._watched.items() if is_alive(storage)}
        found = (each.tail for each in dict.fromkeys(self._watched.values()) if each not in kept)
        return tuple(filter(None, found))

    def _scales(self, each: _Candidate, number: int, step: Step, args: CallArgs, result: object) -> bool:
        if step.op not in _SCALINGS or type(args[1]) not in (int, float) or not _is_the_term(each, args[0]):
            return False
        assert isinstance(result, Tensor)
        each.copied_in |= {step.segment} if storage_id(result) != each.term else set()
        each.term, each.elements, each.scale = storage_id(result), result.numel(), each.scale * args[1]
        each.idle.append(number)
        self._watched[each.term] = each
        return result.is_contiguous()

    def _adds(self, each: _Candidate, number: int, step: Step, named: CallKwargs, result: object) -> bool:
        given, made = tensors_in([*named.values()]), tensors_in(result)
        if step.op in _SUMS:
            factors = 1, named.get("alpha", 1)
        elif step.op._schema.name in read_muls_add.names:
            factors = named["scale"], 1
        else:
            return False
        if len(given) != 2 or not each.reduce or not each.copied_in <= {step.segment}:
            return False
        (reduce, summed, elements), at = each.reduce, int(storage_id(given[1]) == each.term)
        term, total, (into,) = given[at], given[1 - at], made
        is_the_total = (storage_id(total), total.numel()) == (summed, elements) and _is_a_start(total)
        are_alike = all((x.shape, x.dtype) == (total.shape, each.place[2]) for x in (term, total, into))
        if not (_is_the_term(each, term) and is_the_total and are_alike and factors[1 - at] == 1):
            return False
        refs = [*map(Ref, refs_in((step.args, step.kwargs)))]
        if storage_id(into) == summed:
            idle, instead = [number], None
        elif storage_id(into) == each.term and term.nbytes == term.untyped_storage().nbytes():
            idle, instead = [], step._replace(op=aten.copy_.default, args=(refs[at], refs[1 - at]), kwargs=())
        elif storage_id(into) != each.term and into.is_contiguous():
            copy = Ref(next(refs_in(step.result)))
            idle, instead = [], Step(aten.clone.default, (refs[1 - at],), (), step.segment, copy)
        else:
            return False
        self._watched.pop(storage_id(into), None)  # it holds what it always did
        scale = each.scale * factors[at]
        each.tail = Tail(each.gather, reduce, scale, (*each.idle, *idle), number, instead)
        return True

    def _touched(self, tensors: Sequence[Tensor]) -> set[_Candidate]:
        return {
            self._watched[x] for x in map(storage_id, tensors if self._watched else ()) if x in self._watched
        }

    def _rule_out(self, candidate: _Candidate) -> None:
        self._watched = {storage: each for storage, each in self._watched.items() if each is not candidate}
        self._latest = [each for each in self._latest if each is not candidate]


class TailMerger:
    """Goes by each collective's number alone, so a rank that leaves its record still meets the others."""

    def __init__(self, tails: Collection[Tail]) -> None:
        self._gathers = {tail.gather: tail for tail in tails}
        self._collectives, self._rows = 0, dict[int, tuple[Tensor, int, float]]()
        self._unfilled: dict[int, StorageWeakRef] = {}
        self.owes_a_wait = False
        """Whether the next wait is for a gather that was left out."""

    def is_unfilled(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._unfilled

    def merged(self, op: OpOverload, args: CallArgs, launch: Callable[..., object]) -> object | None:
        """Takes each collective before it is made, and gives the result of one that is left out."""
        number, self._collectives = self._collectives, self._collectives + 1
        if tail := self._gathers.get(number):
            (slices,), (mine,), group, *_ = args
            self._rows[tail.reduce] = mine, ProcessGroup.unbox(group).rank() * mine.numel(), tail.scale
            if not (tail.instead and tail.instead.op is aten.copy_.default):
                self._unfilled[storage_id(slices[0])] = StorageWeakRef(slices[0].untyped_storage())
            self.owes_a_wait, done = True, torch.futures.Future[object]()
            done.set_result([])
            return [slices], torch._C._distributed_c10d._create_work_from_future(done).boxed()
        if number in self._rows:
            mine, start, scale = self._rows.pop(number)
            if len(rows := args[0][0].view(-1)[start : start + mine.numel()]):  # the rest are padding
                launch(aten.add_.Tensor, (rows, mine.view(-1)[: len(rows)]), {"alpha": scale})
        return None


def is_collective(op: object) -> bool:
    return isinstance(op, OpOverload) and op.namespace == "c10d"


def _is_a_start(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.storage_offset()


def _is_the_term(each: _Candidate, tensor: Tensor) -> bool:
    is_alike = storage_id(tensor) == each.term and tensor.dtype == each.place[2]
    return is_alike and _is_a_start(tensor) and tensor.numel() <= each.elements
