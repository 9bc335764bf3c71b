"""The kernels that select, scatter, join and sort."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.descriptors import Descriptor
from ascend_compile.standin.cann.kernel import as_tensors, computes, kernel

kernel("Cat(xs, int dim, out result)", lambda xs, dim: torch.cat(xs, dim))
kernel("Stack(xs, int dim, out result)", lambda xs, dim: torch.stack(xs, dim))
kernel("Repeat(x, repeats, out result)", lambda x, repeats: x.repeat(repeats))
kernel("Flip(x, dims, out result)", lambda x, dims: x.flip(dims))
kernel("ConstantPadNd(x, pad, value, out result)", lambda x, pad, value: F.pad(x, pad, value=value))
kernel("Embedding(table weight, indices, out result)", lambda weight, indices: F.embedding(indices, weight))
kernel("Gather(table x, int dim, index, out result)", lambda x, dim, index: x.gather(dim, index.long()))
kernel("IndexSelect(table x, int dim, index, out result)", lambda x, dim, index: x.index_select(dim, index))
kernel(
    "RepeatInterleaveIntWithDim(x, int repeats, int dim, unused int size, out result)",
    lambda x, repeats, dim: x.repeat_interleave(repeats, dim),
)
kernel(
    "RepeatInterleaveInt(x, int repeats, unused int size, out result)",
    lambda x, repeats: x.repeat_interleave(repeats),
)
kernel(
    "RepeatInterleave(x, repeats, unused int size, out result)",
    lambda x, repeats: x.repeat_interleave(repeats),
)
kernel(
    "RepeatInterleaveWithDim(x, repeats, int dim, unused int size, out result)",
    lambda x, repeats, dim: x.repeat_interleave(repeats, dim),
)
kernel(
    "InplaceIndexFill InplaceIndexFillTensor(inout table x, int dim, index, value)",
    lambda x, dim, index, value: x.index_fill_(dim, torch.as_tensor(index).long(), value),
)
kernel(
    "InplaceIndexCopy(inout table x, int dim, index, source)",
    lambda x, dim, index, source: x.index_copy_(dim, index.long(), source),
)
kernel("InplaceMaskedScatter(inout x, mask, source)", lambda x, mask, source: x.masked_scatter_(mask, source))
kernel(
    "Histc(x, int bins, low, high, out counts)", lambda x, bins, low, high: x.float().histc(bins, low, high)
)
kernel(
    "Sort(x, unused bool stable, int dim, bool descending, out values, out indices)",
    lambda x, dim, descending: x.sort(stable=True, dim=dim, descending=descending),
)


@computes("Topk(x, int k, int dim, bool largest, unused bool sort, out values, out indices)")
@computes(
    "TopkV2(x, int k, int dim, bool largest, unused bool sort, unused int32 how, out values, out indices)"
)
def _top_k(x: Tensor, k: int, dim: int, largest: bool) -> Any:
    return x.topk(k, dim, largest)


def _optional(indices: list[Tensor | None]) -> list[Tensor | None]:
    """A dimension that is not indexed comes as an empty tensor."""
    return [None if i is None or (i.shape == (0,) and len(indices) > 1) else i for i in indices]


@computes("Index(table x, indices, out result)")
def _index(x: Tensor, indices: list[Tensor | None]) -> Any:
    return torch.ops.aten.index(x, _optional(indices))


@computes("IndexPutImpl(inout table x, indices, values, bool accumulate, unused bool unsafe)")
def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> None:
    torch.ops.aten.index_put_(x, _optional(indices), values, accumulate)


@computes("ScatterNdUpdate(inout strided table x, indices, updates)")
@computes("ScatterNdUpdateSk(inout strided table x, indices, updates, unused strides)")
def _scatter_rows(x: Tensor, indices: Tensor, updates: Tensor) -> None:
    """It skips an index that lies before the tensor's start, which is how padding is marked."""
    indices = indices.reshape(-1, indices.shape[-1]).long()
    is_kept = (indices >= 0).all(1)
    x[tuple(indices[is_kept].T)] = updates.reshape(len(indices), *x.shape[indices.shape[1] :])[is_kept]


@computes("UpsampleBicubic2dAA(x, size, bool align, double height_scale, double width_scale, out result)")
def _resize(x: Tensor, size: list[int], align: bool) -> Tensor:
    return F.interpolate(x.float(), size, mode="bicubic", align_corners=align, antialias=True)


@computes("InplaceScatter InplaceScatterValue(inout table x, int dim, index, source, int reduction)")
def _scatter_in_place(x: Tensor, dim: int, index: Tensor, source: Any, reduction: int) -> Tensor:
    how: dict[str, Any] = {"reduce": ("add", "multiply")[reduction - 1]} if reduction else {}
    return x.scatter_(dim, index.long(), source, **how)


@computes("Scatter ScatterValue(x, int dim, index, source, int reduction, out result)")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduction: int) -> Tensor:
    return _scatter_in_place(x.clone(), dim, index, source, reduction)


@computes("ApplyTopKTopP(logits, p, k, out result)")
def _top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    ascending, order = logits.float().sort(stable=True)
    if k is not None:
        kth = ascending.gather(1, logits.shape[1] - k.long()[:, None])
        ascending = ascending.masked_fill(ascending < kth, -torch.inf)
    if p is not None:
        ascending[:, :-1].masked_fill_(ascending.softmax(-1).cumsum(-1)[:, :-1] <= 1 - p[:, None], -torch.inf)
    return ascending.scatter(1, order, ascending)


# Results whose size depends on the data


def _resize_to(result: Descriptor, values: Tensor) -> None:
    require(values.nbytes <= result.nbytes, "the result does not fit its place")
    result.sizes, result.strides = list(values.shape), list(values.contiguous().stride())
    result.view.copy_(values)


_SIZED = {"takes_descriptors": True, "sizes_its_results": True}


@computes("Nonzero(x, out result)", **_SIZED)
def _nonzero(x: Descriptor, result: Descriptor) -> None:
    _resize_to(result, as_tensors(x).nonzero())


@computes("NonzeroV2(x, out result)", **_SIZED)
def _nonzero_by_dimension(x: Descriptor, result: Descriptor) -> None:
    _resize_to(result, as_tensors(x).nonzero().T)


@computes("MaskedSelect(x, mask, out result)", **_SIZED)
def _masked_select(x: Descriptor, mask: Descriptor, result: Descriptor) -> None:
    _resize_to(result, as_tensors(x).masked_select(as_tensors(mask)))


@computes(
    "UniqueConsecutive(x, bool with_inverse, unused bool with_counts, int dim=1000, out values, out inverse, "
    "out counts)",
    **_SIZED,
)
def _unique(
    x: Descriptor, with_inverse: bool, values: Descriptor, inverse: Descriptor, counts: Descriptor
) -> None:
    found = as_tensors(x).unique_consecutive(return_inverse=True, return_counts=True)
    _resize_to(values, found[0])
    _resize_to(counts, found[2])
    if with_inverse:
        _resize_to(inverse, found[1])
