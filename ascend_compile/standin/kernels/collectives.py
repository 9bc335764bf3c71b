"""Kernels that hold a collective. Each yields its part for every rank, and receives their parts."""

from collections.abc import Generator

import torch
from torch import Tensor

from ascend_compile.standin import references as ref
from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.hccl import communicators, reduce
from ascend_compile.standin.cann.kernel import computes, require_dtype
from ascend_compile.standin.kernels.matmuls import matmul

Exchange = Generator[dict[int, Tensor], list[Tensor], None]
_OPERANDS = "x, matrix nz weight, bias"
_SCALES = "x_scale, weight_scale, quant_scale, int block_size"


def _require_peers(x: Tensor, ranks: range, mode: str) -> None:
    require(256 <= x.shape[-1] < 65535, "the inner size must be 256 to 65534")
    # vllm_ascend/ops/agmm.py: in this mode the kernel has eight slots for peers.
    require(mode != "aiv" or len(ranks) in (2, 4, 8), "the mode aiv takes 2, 4 or 8 ranks")


@computes(f"MatmulAllReduce({_OPERANDS}, str group, str how='sum', unused int turn, unused int mode, out y)")
def _all_reduce(x: Tensor, weight: Tensor, group: str, y: Tensor) -> Exchange:
    parts = yield dict.fromkeys(communicators[group].ranks, matmul(x, weight).to(y.dtype).flatten())
    y.copy_(reduce(parts, y.dtype).view_as(y))


@computes(
    f"MatmulReduceScatterV2({_OPERANDS}, {_SCALES}, str group, str how='sum', unused int turn, "
    "unused int stream_mode, int group_size, str mode, out y, out largest)"
)
def _reduce_scatter(x: Tensor, weight: Tensor, group: str, mode: str, y: Tensor) -> Exchange:
    ranks = communicators[group].ranks
    _require_peers(x, ranks, mode)
    require(len(x) % len(ranks) == 0, "the rows must divide among the ranks")
    parts = yield dict(enumerate(matmul(x, weight).to(y.dtype).view(len(ranks), -1)))
    y.copy_(reduce(parts, y.dtype).view_as(y))


@computes(
    f"AllGatherMatmulV2({_OPERANDS}, {_SCALES}, str group, int gathered_input, unused int turn, "
    "unused int stream_mode, int group_size, str mode, out y, out gathered, out largest)"
)
def _all_gather(x: Tensor, weight: Tensor, group: str, mode: str, y: Tensor, gathered: Tensor) -> Exchange:
    ranks = communicators[group].ranks
    _require_peers(x, ranks, mode)
    parts = yield dict.fromkeys(ranks, x.flatten())
    for place, part in zip(gathered.chunk(len(ranks)), parts, strict=True):
        place.copy_(part.view(x.dtype).view_as(x))
    y.copy_(matmul(gathered, weight))


# MC2: a token goes to the ranks of its experts, and their results come back. Source: ops-transformer's pages.

_RANKS = """str group, int ranks, int rank, int count, unused str tp_group, unused int tp_ranks, int tp_rank,
    int sharding, unused int shared, int shared_ranks"""
_SPECIAL_EXPERTS = "unused str algorithm, int zeroing, int copying, int constant"
_HEADER = 2
"""Each row travels behind its expert and the number of its choice, which is its place on the way back."""


@computes(
    f"MoeDistributeDispatchV4(x, experts, smooth, active, unused weights, elastic, timings, {_RANKS}, "
    f"int quant_mode, unused int most, int count_type, {_SPECIAL_EXPERTS}, out rows, out scales, "
    "out origins, out counts, out received, out tp_received, out expanded_weights)"
)
def _dispatch(
    x: Tensor, experts: Tensor, active: Tensor | None, group: str, ranks: int, rank: int, count: int,
    quant_mode: int, count_type: int, rows: Tensor, scales: Tensor, origins: Tensor, counts: Tensor,
    received: Tensor,
) -> Exchange:  # fmt: skip
    require_dtype("the experts", experts, torch.int32)
    require(quant_mode in (0, 2), "its reference covers no quantisation, and dynamic")
    local, choices = count // ranks, torch.arange(experts.numel())
    choices = choices if active is None else choices[active.repeat_interleave(experts.shape[1])]
    chosen = experts.flatten()[choices]
    sent = torch.cat([chosen[:, None], choices[:, None], x[choices // experts.shape[1]].float()], 1)
    parts = yield {to: sent[chosen // local == to].flatten() for to in range(ranks)}
    parts = [part.view(torch.float32).view(-1, sent.shape[1]) for part in parts]
    senders = torch.arange(ranks).repeat_interleave(torch.tensor([len(part) for part in parts]))
    order = (got := torch.cat(parts))[:, 0].argsort(stable=True)
    got, senders = got[order], senders[order]
    if quant_mode:
        rows[: len(got)], scales[: len(got)] = ref.dynamic_quant(got[:, _HEADER:].to(x.dtype), None)
    else:
        rows[: len(got)] = got[:, _HEADER:]
    origins[: 2 * len(got)] = torch.stack([senders, got[:, 1].long()], 1).flatten()
    places = (got[:, 0].long() - rank * local) * ranks + senders
    received[: local * ranks] = places.bincount(minlength=local * ranks).cumsum(0)
    each = (places // ranks).bincount(minlength=local)
    counts.copy_(each if count_type else each.cumsum(0))


@computes(
    "MoeDistributeCombineV4(rows, experts, origins, received, weights, unused tp_received, unused active, "
    "x_scale, weight_scale, groups, unused expanded_weights, shared_result, elastic, x, alpha, beta, "
    f"constants, timings, {_RANKS}, unused int most, int dtype, int quant_mode, int list_type, "
    f"{_SPECIAL_EXPERTS}, out y)"
)
def _combine(
    rows: Tensor, experts: Tensor, origins: Tensor, received: Tensor, weights: Tensor, group: str, ranks: int,
    rank: int, count: int, y: Tensor,
) -> Exchange:  # fmt: skip
    """A token that was not active keeps whatever its row of the result held."""
    total = int(received[count - 1])
    senders, choices = origins[: 2 * total].view(-1, 2).T
    sent = torch.cat([choices[:, None], rows[:total].float()], 1)
    parts = yield {to: sent[senders == to].flatten() for to in range(ranks)}
    got = torch.cat([part.view(torch.float32).view(-1, sent.shape[1]) for part in parts])
    choices = got[:, 0].long()
    tokens = choices // experts.shape[1]
    sums = torch.zeros(y.shape).index_add_(0, tokens, got[:, 1:] * weights.flatten()[choices, None])
    y[tokens] = sums[tokens].to(y.dtype)
