"""Compares a fused forward with the unfused one, at the end of every segment."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from ascend_compile import tolerances
from ascend_compile.graph_capture.inputs import unexpanded
from ascend_compile.graph_capture.observer import CaptureObserver
from ascend_compile.ops.effects import CallArgs, CallKwargs

_OF_THE_BIAS = 0.3
DISTINCT_TOKENS = 3
"""Tokens repeat, so that a large batch meets no more near ties between experts than a small one."""


class ForwardComparison:
    """After each segment, the fused run goes on from the unfused run's values, so rounding never adds up."""

    def __init__(
        self, dtypes: Sequence[Collection[torch.dtype]], visible: Callable[[Tensor], Tensor]
    ) -> None:
        """`dtypes` are each segment's. `visible` cuts a KV cache down to the block that the batch uses."""
        self._dtypes, self._visible = dtypes, visible
        self._wanted: dict[int, list[Tensor]] = {}
        self.errors: dict[int, float] = {}
        """Each part that differs, and by how many times the tolerance."""
        self.nans: set[int] = set()
        """Those that give NaN or an infinity in place of a number."""

    def note_unfused(self, part: int, results: list[Tensor]) -> None:
        self._wanted[part] = [tensor.to("cpu", copy=True) for tensor in self._seen(results)]

    def check_fused(self, part: int, results: list[Tensor]) -> None:
        tolerance = tolerances.of_a_segment(self._dtypes[part])
        pairs = list(zip(self._seen(results), self._wanted.pop(part), strict=True))
        on_cpu = [(got.cpu(), want) for got, want in pairs]
        if (error := max((error_of(got, want) for got, want in on_cpu), default=0) / tolerance) > 1:
            self.errors[part] = error
            if any((want.float().isfinite() & ~got.float().isfinite()).any() for got, want in on_cpu):
                self.nans.add(part)
        for got, want in pairs:
            got.copy_(want)

    def _seen(self, results: list[Tensor]) -> list[Tensor]:
        return [unexpanded(self._visible(tensor)) for tensor in results if tensor.numel()]


class _Undo(CaptureObserver):
    """Keeps a copy of each older tensor that an op writes to, such as a counter of the experts' load."""

    def __init__(self, device_type: str, visible: Callable[[Tensor], Tensor]) -> None:
        super().__init__(device_type, capturing=False)
        self._visible, self.saved = visible, list[tuple[Tensor, Tensor]]()

    def run(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, written: list[Tensor]) -> object:
        older = (unexpanded(self._visible(x)) for x in written if x.numel() and not self.made_here(x))
        self.saved += [(tensor, tensor.to("cpu", copy=True)) for tensor in older]
        return op(*args, **kwargs)


@contextlib.contextmanager
def leaving_no_trace(device: torch.device, visible: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Surrounds a run, so that the next starts from the same buffers and draws the same random numbers."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        undo = _Undo(device.type, visible)
        try:
            with undo:
                yield
        finally:
            for tensor, values in reversed(undo.saved):
                tensor.copy_(values)


def make_up(tensor: Tensor) -> None:
    """Fills it with rows that repeat, and are the same in every run."""
    tensor = unexpanded(tensor)
    rows = torch.randn(DISTINCT_TOKENS, *tensor.shape[1:], generator=torch.Generator().manual_seed(0))
    tensor.copy_(rows[torch.arange(len(tensor)) % DISTINCT_TOKENS])


def unwritten(dtype: torch.dtype) -> float:
    """What the unfused run puts into fresh memory, to know later what nothing has written."""
    return math.nan if dtype.is_floating_point else 0 if dtype == torch.bool else torch.iinfo(dtype).max


def error_of(got: Tensor, want: Tensor) -> float:
    """The worst row's distance, as a share of its length or else of the mean row's, or the bias of all."""
    is_number = want.is_floating_point() or want.dtype == torch.int8
    blank = unwritten(want.dtype)
    got, want = (x.double().reshape(-1, x.shape[-1] if x.ndim else 1) for x in (got, want))
    counts = want.isfinite() & ((want != blank) | (blank == 0))
    distances, lengths = tolerances.row_distances(got, want, counts)
    if not distances.any():
        return 0
    if not is_number:
        return math.inf
    worst = float((distances / lengths.clamp(min=lengths.mean())).max())
    return (
        max(worst, tolerances.bias(got[counts], want[counts]) / _OF_THE_BIAS) if worst < math.inf else worst
    )
