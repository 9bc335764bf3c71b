"""What a rehearsed forward did, as plain data, and what the rehearsals of several sizes share."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from ascend_compile.ops.effects import only_allocates


class Ref(NamedTuple):
    """A tensor among a step's arguments or results, by its position in the record's values."""

    value: int


@dataclass(frozen=True)
class Scaled:
    """A number that follows the batch: `per_token * tokens + fixed`."""

    per_token: Fraction
    """It is not whole for a count of requests that have several tokens each."""
    fixed: int


class Value(NamedTuple):
    """One tensor's layout."""

    dtype: torch.dtype
    shape: tuple[Any, ...]
    stride: tuple[Any, ...]


class Step(NamedTuple):
    """One op that the rules may see. Tensors are `Ref`s, and lists are tuples."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    segment: int
    """The number of its segment: a run of steps with no fence between them."""
    result: Any


class Origin(NamedTuple):
    """Where a step or a fence comes from."""

    frame: tuple[str, int] | None
    """A path and a line. Code that the Dynamo front end compiled has none."""
    inside: str | None
    """The outermost opaque op round it, such as `vllm::mla_forward`."""


class Fence(NamedTuple):
    """A call that the rules cannot see into. Every step before it has been launched when it is made."""

    name: str
    why: str
    origin: Origin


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
    eras: list[int] = field(default_factory=list)
    """For each segment, how many stream switches, events and graph breaks came before it."""
    fences: list[Fence] = field(default_factory=list)

    def hides_work(self) -> bool:
        """Whether an opaque op launches anything besides its fences."""
        return any(
            origin.inside and not (step.op.is_view or only_allocates(step.op) or i in self.idle)
            for i, (step, origin) in enumerate(zip(self.steps, self.origins, strict=True))
        )

    def outline(self) -> tuple[Any, ...]:
        """Everything but the sizes. Records with one outline may share their plans."""
        sets = self.idle, self.escaped, self.lent, self.exposed, self.kept, self.weights
        steps = tuple((step.op, step.segment, step.result) for step in self.steps)
        return steps, tuple(self.buffers), tuple(self.eras), *map(frozenset, sets)


def refs_in(template: Any) -> Iterator[int]:
    if isinstance(template, Ref):
        yield template.value
    elif isinstance(template, tuple):
        for item in template:
            yield from refs_in(item)


def specialised(template: Any, tokens: Any) -> Any:
    """The same for a batch of `tokens`, which may be symbolic."""
    done: dict[int, Any] = {}  # layers share their layouts

    def visit(item: Any) -> Any:
        if type(item) is Scaled:
            return item.per_token.numerator * tokens // item.per_token.denominator + item.fixed
        if type(item) is Ref or not isinstance(item, tuple):
            return item
        if id(item) not in done:
            done[id(item)] = tuple.__new__(type(item), map(visit, item))
        return done[id(item)]

    return visit(template)


class _Unlike(Exception):
    """Some records differ in more than a number that follows the batch."""


def generalise(records: Sequence[Record]) -> list[tuple[Record, Sequence[Record]]]:
    """Gives records that each stand for several of these, which must have one outline, and those several."""
    records = sorted(records, key=lambda record: record.tokens)
    tokens = [record.tokens[0] for record in records]

    @functools.cache  # layers repeat their layouts
    def merged(*samples: Any) -> Any:
        first = samples[0]
        if samples.count(first) == len(samples):
            return first
        if all(type(sample) is int for sample in samples):
            return _scaled(tokens, samples)
        alike = all(type(sample) is type(first) for sample in samples) and isinstance(first, tuple)
        if not alike or isinstance(first, Ref) or len(set(map(len, samples))) > 1:
            raise _Unlike
        return tuple.__new__(type(first), map(merged, *samples))

    try:
        steps = list(map(merged, *(record.steps for record in records)))
        values = list(map(merged, *(record.values for record in records)))
    except _Unlike:  # the smallest is the likeliest to differ, and the rest should stay together
        return generalise(records[:1]) + generalise(records[1:])
    return [(replace(records[0], tokens=(tokens[0], tokens[-1]), steps=steps, values=values), records)]


def _scaled(tokens: Sequence[int], numbers: Sequence[int]) -> Scaled:
    per_token = Fraction(numbers[-1] - numbers[0], max(tokens[-1] - tokens[0], 1))
    scaled = Scaled(per_token, int(numbers[0] - per_token * tokens[0]))
    if per_token <= 0 or scaled.fixed < 0 or [per_token * n + scaled.fixed for n in tokens] != list(numbers):
        raise _Unlike
    return scaled
