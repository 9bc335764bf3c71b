"""The few results that the null NPU must give: the CPU reads them, and garbage would stop an engine."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ascend_compile.standin.cann.descriptors import Descriptor, descriptors_in
from ascend_compile.standin.cann.kernel import AclnnKernel

Fill = Callable[[], Any]
# The leading arguments of these Triton kernels get these values. Every step then samples token 0.
_TRITON = {
    "_get_num_sampled_and_rejected_kernel": (1, 0),
    "_categorical_sample_kernel": (0,),
    "_probabilistic_rejection_kernel": (0,),
    "_rejection_kernel": (0,),
}
# These give the sampler's choice, and how many drafts were made and verified.
_INDICES_AND_COUNTS = ("aclnnGather", "aclnnArgMax", "aclnnReduceSum", "aclnnMinimum")


_latest_counts: collections.deque[range] = collections.deque(maxlen=8)
"""The memory of the last few tensors that derive from counts of tokens."""


def note_counts(tensor: Descriptor) -> None:
    _latest_counts.append(range(tensor.address, tensor.address + tensor.nbytes))


def holds_counts(address: int) -> bool:
    return any(address in each for each in _latest_counts)


def for_kernel(name: str, kernel: AclnnKernel, args: Sequence[Any]) -> Fill | None:
    tensors = [tensor for value in args for tensor in descriptors_in(value)]
    if name == "aclnnHistc":  # the experts' all-to-all is sized by counts of tokens, and by their sums
        note_counts(tensors[-1])
        return functools.partial(_spread_evenly, *tensors)
    if name in ("aclnnReduceSum", "aclnnInplaceCopy", "aclnnCumsum", "aclnnCast"):
        source, result = tensors[:: -1 if name == "aclnnInplaceCopy" else 1]
        if source.dtype in (torch.int32, torch.int64) and holds_counts(source.address):
            note_counts(result)
            return functools.partial(kernel.compute, args)
    if name in _INDICES_AND_COUNTS and tensors[-1].dtype == torch.int64:
        return functools.partial(_fill, tensors[-1:], [0])
    if name in ("aclnnSub", "aclnnSubs") and all(
        t.dtype == torch.int32 and len(t.sizes) == 1 for t in tensors
    ):
        return functools.partial(kernel.compute, args)  # Mamba splits a batch by differences of its offsets
    if name == "aclnnMoeTokenUnpermute":  # the all-to-all is over, and that memory will be used again
        _latest_counts.clear()
    if name == "aclnnIsClose":  # vllm-ascend compares two ways to compute its shared experts
        return functools.partial(_fill, tensors[-1:], [1])
    if name == "aclnnAll":
        return functools.partial(kernel.compute, args)
    if name == "aclnnUniqueConsecutive":
        tensors[1].sizes[0] = tensors[3].sizes[0] = 1  # one distinct value
    return None


def for_triton(name: str, args: Sequence[Any]) -> Fill | None:
    if values := _TRITON.get(name):
        return functools.partial(_fill, [Descriptor.of(tensor) for tensor in args[: len(values)]], values)
    return None


def _spread_evenly(choices: Descriptor, counts: Descriptor) -> None:
    total, bins = choices.view.numel(), counts.view.numel()
    counts.view.copy_((total + torch.arange(bins).flip(0)) // bins)


def _fill(tensors: Sequence[Descriptor], values: Sequence[int]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.view.fill_(value)
