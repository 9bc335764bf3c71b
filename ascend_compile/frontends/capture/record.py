"""What a rehearsed forward did, as plain data. Two parts of it are equal only if they compute the same."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from ascend_compile.ops.effects import only_allocates, only_fills
from ascend_compile.vendor.table import written_arguments


class Ref(NamedTuple):
    """A tensor among a step's arguments or results, by its position in the record's values."""

    value: int
    kind: type = torch.Tensor
    """Keeps it from equalling a tuple of dimensions."""


@dataclass(frozen=True, slots=True)
class Exact:
    """A number other than an int, compared as it is spelt. To Python 0 == -0.0 == False, and NaN != NaN."""

    spelling: str
    number: float | complex = field(compare=False)


@dataclass(frozen=True)
class Scaled:
    """A number that follows the batch: `per_token * tokens + fixed`, rounded down."""

    per_token: Fraction
    """It is not whole for a count of requests that have several tokens each."""
    fixed: Fraction

    def at(self, tokens: Any) -> Any:
        top, bottom = self.per_token.as_integer_ratio()
        whole, rest = divmod(self.fixed.numerator * bottom // self.fixed.denominator, bottom)
        return (top * tokens + rest) // bottom + whole

    @property
    def is_always_positive(self) -> bool:
        return self.per_token > 0 and self.fixed >= 0


@dataclass(frozen=True)
class Free:
    """A float that differs between sizes. The plan is given the one that Python passes."""


class Value(NamedTuple):
    """One tensor's layout."""

    dtype: torch.dtype
    shape: tuple[Any, ...]
    stride: tuple[Any, ...]
    offset: Any = None
    """Known only in memory that a step allocated."""


class Step(NamedTuple):
    """One op that the rules may see. Tensors are `Ref`s, lists are tuples, and floats and bools `Exact`."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, object], ...]
    segment: int
    """The number of its segment: a run of steps with no fence between them."""
    result: Any


class Surroundings(NamedTuple):
    """Where a segment stands among the fences."""

    era: int
    """Rises at each stream switch, event and graph break."""
    epoch: int
    """Rises at those, and at any other fence that may write to memory that it is not given."""
    stream: int
    """Streams are numbered in the order that the forward enters them."""


class Origin(NamedTuple):
    """Where a step or a fence comes from."""

    frame: tuple[str, int] | None
    """A path and a line. Code that the Dynamo front end compiled has none."""
    inside: str | None
    """The outermost opaque op round it, such as `vllm::mla_forward`."""
    traced: str | None = None
    """In such compiled code, the line that it was traced from."""


class Fence(NamedTuple):
    """A call that the rules cannot see into. Every step before it has been launched when it is made."""

    name: str
    why: str
    origin: Origin


class Tail(NamedTuple):
    """A gather whose result is only added to an all-reduce's. The forward's collectives count from 0."""

    gather: int
    reduce: int
    scale: float
    """Of the gathered term."""
    idle: tuple[int, ...]
    """The steps that have nothing to do once the all-reduce gives the whole sum."""
    sum: int
    instead: Step | None
    """The step that adds the terms, and the copy that then takes its place."""


@dataclass
class Record:
    """The steps of one forward, and what happened to their tensors outside those steps."""

    tokens: tuple[int, int]
    """The smallest and the largest batch that it stands for."""
    steps: list[Step] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    buffers: list[int] = field(default_factory=list)
    """For each value, the first one that lay in the same storage."""
    weights: dict[int, torch.Tensor] = field(default_factory=dict)
    """The parameters, and the other tensors that modules hold."""
    idle: set[int] = field(default_factory=set)
    """The steps that copy a tensor onto itself."""
    escaped: set[int] = field(default_factory=set)
    """The values that a fence was given."""
    lent: set[int] = field(default_factory=set)
    """The values that a graph break was given. It reads their strides only once they are real."""
    exposed: set[int] = field(default_factory=set)
    """The buffers that a fence or a break was given, and so may have written."""
    kept: set[int] = field(default_factory=set)
    """The values that Python still held at the end."""
    cuts: set[int] = field(default_factory=set)
    """The steps that end their segment, because Python reaches their memory by a name that no op gave."""
    settings: list[Surroundings] = field(default_factory=list)
    """One for each segment."""
    needs_watching: bool = False
    """Whether it uses several streams, or makes a call that only `watched` sees."""
    fences: list[Fence] = field(default_factory=list)
    tails: tuple[Tail, ...] = ()

    def with_merged_tails(self) -> "Record":
        """The work that is left if each tail is one collective."""
        copies = {tail.sum: tail.instead for tail in self.tails if tail.instead}
        idle = self.idle | {step for tail in self.tails for step in tail.idle}
        return replace(self, steps=[copies.get(i, step) for i, step in enumerate(self.steps)], idle=idle)

    def made_by(self, steps: Iterable[int]) -> set[int]:
        return {value for i in steps for value in refs_in(self.steps[i].result)}

    def hides_work(self) -> bool:
        """Whether an opaque op launches anything besides its fences."""
        return any(
            origin.inside and not (step.op.is_view or only_allocates(step.op) or i in self.idle)
            for i, (step, origin) in enumerate(zip(self.steps, self.origins, strict=True))
        )

    def starts_blank(self, value: int) -> bool:
        """Whether the value lies in a buffer that a step allocated as empty, or with a constant."""
        if self.values[value].offset is None:
            return False
        makers = (step.op for step in self.steps if step.result == Ref(self.buffers[value]))
        return any(only_allocates(op) or only_fills(op) for op in makers)

    def outline(self) -> tuple[object, ...]:
        """Everything but the sizes. Records with one outline may share their plans."""
        sets = self.idle, self.escaped, self.lent, self.exposed, self.kept, self.cuts, self.weights
        steps = tuple((step.op, step.segment, step.result) for step in self.steps)
        orders = steps, self.buffers, self.settings, self.tails
        return *map(tuple, orders), self.needs_watching, *map(frozenset, sets)


def source_of(origin: Origin) -> str | None:
    return origin.frame and f"{PurePath(origin.frame[0]).name}:{origin.frame[1]}"


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of memory such a tensor needs."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True) if size)


def refs_in(template: object) -> Iterator[int]:
    if isinstance(template, Ref):
        yield template.value
    elif isinstance(template, tuple):
        for item in template:
            yield from refs_in(item)


def leaves(template: object) -> Iterator[object]:
    if isinstance(template, tuple) and not isinstance(template, Ref):
        for item in template:
            yield from leaves(item)
    else:
        yield template


def renumbered(template: object, number: Callable[[int], int]) -> Any:
    if isinstance(template, Ref):
        return Ref(number(template.value))
    if isinstance(template, tuple):
        return tuple.__new__(type(template), (renumbered(item, number) for item in template))
    return template


def decoded(
    template: object, tensor: Callable[[int], object], other: Callable[[object], object] = lambda x: x
) -> Any:
    """Arguments as an op takes them. `other` is given whatever is not a tensor, a list or an `Exact`."""
    if isinstance(template, Ref):
        return tensor(template.value)
    if isinstance(template, tuple):
        return [decoded(item, tensor, other) for item in template]
    return template.number if isinstance(template, Exact) else other(template)


def written_by(step: Step) -> list[int]:
    args, kwargs = decoded((step.args, step.kwargs), Ref)
    written = written_arguments(step.op, args, dict(kwargs))
    return [ref.value for each in written for ref in (each if isinstance(each, list) else [each]) if ref]


def by_place(args: Sequence[object], kwargs: Any) -> dict[int | str, object]:
    """A call's arguments, by position and then by name."""
    return {**dict(enumerate(args)), **dict(kwargs)}


def free_places(step: Step) -> list[int | str]:
    return [place for place, each in by_place(step.args, step.kwargs).items() if type(each) is Free]


def specialised(template: object, tokens: object) -> Any:
    """The same for a batch of `tokens`, which may be symbolic."""
    done: dict[int, object] = {}  # layers share their layouts

    def visit(item: Any) -> object:
        kind = type(item)
        if kind is not Scaled and (kind is Ref or not isinstance(item, tuple)):
            return item
        if id(item) not in done:
            done[id(item)] = item.at(tokens) if kind is Scaled else tuple.__new__(kind, map(visit, item))
        return done[id(item)]

    return visit(template)
