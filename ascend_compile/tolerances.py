"""How far apart two results are, and how far is too far. It imports no torch, so a command's help is quick.

| Compared | Distance | Allowed |
|---|---|---|
| A kernel, or a replay | `relative_error` of the worst element | `of_a_kernel` |
| A kernel | Also the worst run of elements, and the `bias` of all | Shares of that |
| A fused segment | `row_distances` of the worst row, and the `bias` | `of_a_segment` |
| A whole engine | `largest_error` of the logits | `LOGITS` |
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, dtype

Request = Sequence[tuple[int, Sequence[float]]]
"""For each step, the token that was chosen and some of the logits."""

# Two correct implementations round at different steps, so these allow a few units in the last place.
_KERNEL = {"torch.float32": 1e-4, "torch.float16": 6e-3, "torch.bfloat16": 4e-2}
_OF_A_RUN, _RUN, OF_THE_BIAS = 0.35, 256, 0.2
"""Roundings average out over many elements, and a fault does not. These are shares of a tolerance."""
FP8 = 0.15
INT8_STEPS = 2
MEAN_INT8_STEPS, _INT8_BIAS = 0.25, 0.05
"""A kernel that truncates where it should round is never two steps off, but is half a step off on average."""
NARROW_ROW, WIDE_ROW = 0.05, 0.002
"""Of a row's length. A segment is a dozen kernels, each of which may round differently."""
LOGITS = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.2}
"""Rounding builds up over the layers, and can send a token to another expert. A stale graph gives about 1."""
_ELEMENTS_AT_ONCE, _TINY = 1 << 22, 2.0**-126
_FINEST_FP16, _FEWEST_FOR_A_BIAS, _STRETCHES = 2.0**-22, 32, 64


def of_a_kernel(dtypes: Iterable["dtype | str"]) -> float:
    """The tolerance of the coarsest dtype, or 0 where none rounds."""
    return max(_KERNEL.get(str(each), 0) for each in dtypes)


def of_a_segment(dtypes: Iterable["dtype"]) -> float:
    is_narrow = any(each.itemsize < 4 and str(each) != "torch.bool" for each in dtypes)
    return NARROW_ROW if is_narrow else WIDE_ROW


def relative_error(got: "Tensor", want: "Tensor", typical: "Tensor | None" = None) -> float:
    """The largest difference, relative to the element or, near zero, to a typical element."""
    if want.numel() == 0:
        return 0.0
    if want.numel() > _ELEMENTS_AT_ONCE and typical is None:  # in fp32, a whole prefill would take gigabytes
        parts = zip(*(x.flatten().split(_ELEMENTS_AT_ONCE) for x in (got, want)), strict=True)
        return max(relative_error(*pair) for pair in parts)
    got, want = got.cpu().float(), want.cpu().float()
    typical = want if typical is None else typical.float()
    scale = want.abs() + typical.square().mean().sqrt() + _TINY
    return ((got - want).abs() / scale).nan_to_num(math.inf, math.inf).max().item()


def share_of(tolerance: float, got: "Tensor", want: "Tensor", mean_steps: float = math.inf) -> float:
    """One result's error as a share of what is allowed, so that up to 1 passes."""
    if got.dtype != want.dtype:
        return math.inf
    got, want = _some_of(got.cpu().flatten()), _some_of(want.cpu().flatten())
    if not want.numel():
        return 0
    if str(want.dtype) == "torch.int8":
        steps = (got.float() - want.float()) * (1 - 2 * (want < 0).float())
        lean = max(_beyond_chance(steps), _beyond_chance(got.float() - want.float()))
        return max(
            steps.abs().max().item() / INT8_STEPS, steps.abs().mean().item() / mean_steps, lean / _INT8_BIAS
        )
    if not want.is_floating_point():
        return 0 if got.equal(want) else math.inf
    # A value too small for fp16's exponent has few digits, so its last one is forgiven.
    grain = _FINEST_FP16 * (str(want.dtype) == "torch.float16")
    want, apart = want.float(), got.float() - want.float()
    got = want + apart - apart.clamp(-grain, grain)
    if (worst := relative_error(got, want)) == math.inf:
        return worst
    return max(worst, _worst_run(got, want) / _OF_A_RUN, bias(got, want) / OF_THE_BIAS) / tolerance


def bias(got: "Tensor", want: "Tensor") -> float:
    """How far all the elements are too large, or too high, as a share of their size."""
    want = want.double()
    size = want.square().mean().sqrt() + _TINY
    apart, unit = (got.double() - want) / size, want / size
    return max(_beyond_chance(apart * unit), _beyond_chance(apart))


def _beyond_chance(values: "Tensor") -> float:
    """What is left of their mean after three standard errors."""
    if values.numel() < _FEWEST_FOR_A_BIAS:
        return 0
    return max(abs(values.mean().item()) - 3 * values.std().item() / math.sqrt(values.numel()), 0)


def _worst_run(got: "Tensor", want: "Tensor") -> float:
    if len(want) < _RUN:
        return 0
    apart, lengths = (x.double().unfold(0, _RUN, _RUN).norm(dim=1) for x in (got - want, want))
    return (apart / (lengths.clamp(min=lengths.mean()) + _TINY)).max().item()


def _some_of(flat: "Tensor") -> "Tensor":
    """Of a large result, both ends and evenly spaced stretches between. A tiling goes wrong over such."""
    if len(flat) <= _ELEMENTS_AT_ONCE:
        return flat
    length = _ELEMENTS_AT_ONCE // _STRETCHES
    step = (len(flat) - length) // (_STRETCHES - 1)
    stretches = flat.unfold(0, length, step)[:_STRETCHES].clone()
    stretches[-1] = flat[-length:]
    return stretches.flatten()


def row_distances(got: "Tensor", want: "Tensor", counts: "Tensor") -> tuple["Tensor", "Tensor"]:
    """Each row's distance and its length, over the elements that `counts` marks."""
    distances = (got - want).where(counts, 0).norm(dim=-1).nan_to_num(math.inf)
    return distances, want.where(counts, 0).norm(dim=-1)


def largest_error(got: Sequence[Request], want: Sequence[Request]) -> float:
    """The worst step's distance. A request with no steps, or with a NaN, is infinitely far."""
    errors = []
    for ours, theirs in zip(got, want, strict=True):
        steps = list(zip(ours, theirs, strict=True))[: steps_compared(ours, theirs)]
        errors += [_error(logits, reference) for (_, logits), (_, reference) in steps] or [math.inf]
    return max(errors, default=math.inf)


def steps_compared(ours: Request, theirs: Request) -> int:
    """A near tie may make a request's tokens part. Its later steps have other inputs, and do not count."""
    parted = (step for step, (a, b) in enumerate(zip(ours, theirs, strict=True), 1) if a[0] != b[0])
    return next(parted, len(theirs))


def _error(logits: Sequence[float], reference: Sequence[float]) -> float:
    """Of all the logits, relative to their spread, or of the highest, relative to its height.

    In a near tie, both runs have about the same highest logit. A token that is simply wrong has another.
    """
    if not math.isfinite(sum(logits) + sum(reference)):
        return math.inf
    a, b = _centred(logits), _centred(reference)
    return max(math.dist(a, b) / (math.hypot(*b) or 1), abs(max(a) - max(b)) / (max(b) or 1))


def typical_error(got: Sequence[Request], want: Sequence[Request]) -> float:
    """The median request's error. Among random prompts, one can magnify bf16's rounding tenfold."""
    errors = [largest_error([ours], [theirs]) for ours, theirs in zip(got, want, strict=True)]
    return math.inf if math.inf in errors else statistics.median(errors)


def _centred(logits: Sequence[float]) -> list[float]:
    """A shift of them all changes no probability."""
    mean = sum(logits) / len(logits)
    return [value - mean for value in logits]


def is_informative(logits: Sequence[Request]) -> bool:
    steps = [values for request in logits for _, values in request]
    return all(math.isfinite(sum(values)) for values in steps) and any(len(set(v)) > 1 for v in steps)
