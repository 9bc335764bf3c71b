"""Keeps a rounding from changing a discrete choice, such as a token's experts, between two runs."""

from collections import defaultdict

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from ascend_compile import tolerances
from ascend_compile.graph_capture.observer import CaptureObserver, tensors_in
from ascend_compile.ops.effects import CallArgs, CallKwargs


class Choices(CaptureObserver):
    """Notes the scores of each op that turns scores into indices. Once `pinned`, ops choose by those."""

    def __init__(self, device_type: str) -> None:
        super().__init__(device_type, capturing=False)
        self.pinned = False
        self._scores: dict[OpOverload, list[Tensor]] = defaultdict(list)

    def run(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, written: list[Tensor]) -> object:
        read = (x for x in tensors_in((args, kwargs)) if all(x is not each for each in written))
        scores = next((x for x in read if x.is_floating_point() and x.ndim), None)
        if scores is not None and self.pinned and op in self._scores:
            noted = self._as_noted(op, scores)
            args, kwargs = tree_map_only(Tensor, lambda x: noted if x is scores else x, (args, kwargs))
        result = op(*args, **kwargs)
        chooses = any(x.dtype in (torch.int32, torch.int64) for x in tensors_in((result, written)))
        if scores is not None and chooses and not self.pinned:
            self._scores[op].append(scores.to("cpu", copy=True))
        return result

    def _as_noted(self, op: OpOverload, scores: Tensor) -> Tensor:
        """Fusion may drop or share calls, so a call is known by its scores, and not by its turn."""
        mine = scores.cpu().double()

        def distances(noted: Tensor) -> Tensor:
            theirs = noted.cpu().double()
            apart = tolerances.row_distances(mine, theirs, mine != theirs)[0]
            length = theirs.where(theirs.isfinite(), 0).norm(dim=-1)
            return (apart / length).nan_to_num(1).clamp(max=1)[..., None]

        alike = [x for x in self._scores[op] if (x.shape, x.dtype) == (scores.shape, scores.dtype)]
        if not alike:
            return scores
        nearest = min(alike, key=lambda noted: float(distances(noted).sum()))
        # A row that is further off keeps its own values, so that the fault shows.
        return torch.where(
            (distances(nearest) <= tolerances.NARROW_ROW).to(scores.device), nearest.to(scores.device), scores
        )
