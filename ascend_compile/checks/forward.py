"""Compares a fused forward with the unfused one, at the end of every segment."""

import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from ascend_compile import tolerances
from ascend_compile.graph_capture.inputs import unexpanded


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

    def note_unfused(self, part: int, results: list[Tensor]) -> None:
        self._wanted[part] = [tensor.to("cpu", copy=True) for tensor in self._seen(results)]

    def check_fused(self, part: int, results: list[Tensor]) -> None:
        tolerance = tolerances.of_a_segment(self._dtypes[part])
        pairs = list(zip(self._seen(results), self._wanted.pop(part), strict=True))
        if (error := max((_error(got.cpu(), want) for got, want in pairs), default=0) / tolerance) > 1:
            self.errors[part] = error
        for got, want in pairs:
            got.copy_(want)

    def _seen(self, results: list[Tensor]) -> list[Tensor]:
        return [unexpanded(self._visible(tensor)) for tensor in results if tensor.numel()]


def unwritten(dtype: torch.dtype) -> float:
    """What the unfused run puts into fresh memory, to know later what nothing has written."""
    return math.nan if dtype.is_floating_point else 0 if dtype == torch.bool else torch.iinfo(dtype).max


def _error(got: Tensor, want: Tensor) -> float:
    """The worst row's distance, as a share of its length or else of the mean row's."""
    is_number = want.is_floating_point() or want.dtype == torch.int8
    blank = unwritten(want.dtype)
    got, want = (x.double().reshape(-1, x.shape[-1] if x.ndim else 1) for x in (got, want))
    counts = want.isfinite() & ((want != blank) | (blank == 0))
    distances, lengths = tolerances.row_distances(got, want, counts)
    if not distances.any():
        return 0
    return float((distances / lengths.clamp(min=lengths.mean())).max()) if is_number else torch.inf
