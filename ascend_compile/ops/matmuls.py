"""Linear layers, alone and fused with a collective.

The collectives run over one of vLLM's process groups, by name, so their references need a live engine.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.ops.base import Args, Layout, Results, op

_LINEAR = {"x": Layout((8, 1024)), "weight": Layout((1024, 1024))}
_EXAMPLES = _LINEAR, {**_LINEAR, "bias": Layout((1024,))}


def _keep_sums_small(args: Args) -> None:
    args["x"].mul_(max(args["layouts"]["x"].shape[-1], 1) ** -0.5)


@op(*_EXAMPLES, adjust=_keep_sums_small)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Results:
    return (F.linear(x, weight, bias),)


@op(*_EXAMPLES, adjust=_keep_sums_small)
def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Results:
    """`linear`, where the device may keep a copy of the weight in a layout of its own."""
    return (F.linear(x, weight, bias),)


@op(
    {"x": Layout((8, 4, 128)), "weight": Layout((4, 128, 256))},
    {"x": Layout((4, 8, 128)), "weight": Layout((4, 128, 256)), "by_head": True},
    adjust=_keep_sums_small,
)
def batch_matmul(x: Tensor, weight: Tensor, by_head: bool = False) -> Results:
    """Multiplies each head of each token by that head's matrix. The result is in one block, by token.

    `x` is by token too, unless `by_head`.
    """
    return (torch.bmm(x if by_head else x.transpose(0, 1), weight).transpose(0, 1).contiguous(),)


@op(adjust=_keep_sums_small)
def matmul_all_reduce(x: Tensor, weight: Tensor, bias: Tensor | None, group: str) -> Results:
    return (torch.ops.vllm.all_reduce(F.linear(x, weight, bias), group),)


@op(adjust=_keep_sums_small)
def matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: str,
    ranks: int,
    padded: bool = False,
    zero_rows: int = 0,
) -> Results:
    """`linear` and then a reduce-scatter.

    Rows of zeros are added between: with `padded`, up to a multiple of `ranks`, and else `zero_rows` of them.
    """
    y = F.linear(x, weight, bias)
    if padded or zero_rows:
        y = F.pad(y, (0, 0, 0, zero_rows or -len(y) % ranks))
    return (torch.ops.vllm.reduce_scatter(y, 0, ranks, group),)


@op(adjust=_keep_sums_small)
def all_gather_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, group: str, ranks: int) -> Results:
    """The product, and the gathered rows."""
    gathered = torch.ops.vllm.all_gather(x, 0, ranks, group)
    return F.linear(gathered, weight, bias), gathered
