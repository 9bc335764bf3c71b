"""The rule `merge_collectives`: a gather into a list of slices becomes a gather into their one tensor.

For a list, torch_npu gathers into a buffer of its own, and then launches a copy for each rank.
"""

import torch
from torch import Tensor

from ascend_compile.graph_capture.observer import storage_id
from ascend_compile.ops.effects import CallArgs, CallKwargs


def merged_gather(op: object, args: CallArgs, kwargs: CallKwargs) -> object | None:
    """Makes the call in its merged form, and gives the result. It gives None for any other call."""
    if (whole := gathered_whole(op, args)) is None:
        return None
    (slices,), (mine,), *rest = args
    _, work = torch.ops.c10d._allgather_base_.default(whole, mine.view(-1), *rest, **kwargs)
    return [slices], work


def gathered_whole(op: object, args: CallArgs) -> Tensor | None:
    """The flat tensor that a call fills, if it is such a gather."""
    if getattr(op, "__name__", "") != "allgather_.default" or len(args[0]) != 1:
        return None
    (slices,), (mine,), *_ = args
    return slices[0].as_strided([len(slices) * mine.numel()], [1]) if _lie_end_to_end(slices, mine) else None


def _lie_end_to_end(slices: list[Tensor], mine: Tensor) -> bool:
    first, size = slices[0], mine.numel()
    return all(
        (x.shape, x.dtype, storage_id(x), x.storage_offset())
        == (mine.shape, mine.dtype, storage_id(first), first.storage_offset() + i * size)
        and x.is_contiguous()
        for i, x in enumerate(slices)
    ) and bool(size and mine.is_contiguous() and storage_id(mine) != storage_id(first))
