"""Matmuls that are fused with a collective. Each yields its part for every rank, and receives their parts."""

from collections.abc import Generator

from torch import Tensor

from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.hccl import communicators, reduce
from ascend_compile.standin.cann.kernel import computes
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
