"""Kernels that mix several residual streams: DeepSeek-V4's hyper-connections, and Kimi's attention residuals.

The sources are each operator's README and test in vllm-ascend's `csrc`.
"""

from typing import Any

import torch
from torch import Tensor

from ascend_compile.standin import references as ref
from ascend_compile.standin.cann.kernel import computes, require_dtype


def _normalised(x: Tensor, epsilon: float) -> Tensor:
    return x.float() * ref.rstd(x, epsilon)


@computes(
    "HcPre(x, projection, scales, bias, given_mix, int streams, int rounds, double floor, double epsilon, "
    "out y, out spread, out carried, out mix)"
)
def _collapse(
    x: Tensor, projection: Tensor, scales: Tensor, bias: Tensor, given_mix: Tensor | None, streams: int,
    rounds: int, floor: float, epsilon: float,
) -> Any:  # fmt: skip
    """Gives a block's input, and how its output and the old streams will make up the new ones."""
    require_dtype("the projection", projection, torch.float32)
    sizes = [streams, streams, streams * streams]
    logits = (
        _normalised(x.flatten(-2), epsilon) @ projection.T * scales.repeat_interleave(torch.tensor(sizes))
    )
    mix, spread, carried = (logits + bias).split(sizes, -1)
    mix, carried = mix.sigmoid() + floor, carried.unflatten(-1, (streams, streams)).softmax(-1) + floor
    for dim in [-2, *[-1, -2] * (rounds - 1)]:  # Sinkhorn's iteration
        carried = carried / (carried.sum(dim, keepdim=True) + floor)
    y = ((mix if given_mix is None else given_mix)[..., None] * x.float()).sum(-2)
    return y, 2 * spread.sigmoid(), carried, mix


@computes("HcPost(x, streams, spread, carried, out result)")
def _expand(x: Tensor, streams: Tensor, spread: Tensor, carried: Tensor) -> Tensor:
    return spread.float()[..., None] * x.float()[..., None, :] + carried.float().mT @ streams.float()


_BANK = "prefix, inout strided bank, projection, gamma, addend, output_gamma"
_HOW = "double epsilon, int valid, unused int stride, int written, double output_epsilon"


@computes(
    f"AttnResFwd({_BANK}, {_HOW}, bool keeps_mixed, bool mixes, bool adds, unused bool for_prefill, "
    "out result, out total, out mixed)"
)
def _attend_to_earlier_layers(
    prefix: Tensor, bank: Tensor, projection: Tensor, gamma: Tensor, addend: Tensor, output_gamma: Tensor,
    epsilon: float, valid: int, written: int, output_epsilon: float, keeps_mixed: bool, mixes: bool,
    adds: bool,
) -> Any:  # fmt: skip
    require_dtype("the prefix", prefix, torch.bfloat16)
    mixed = total = prefix + addend if adds else prefix
    if mixes and valid:
        rows = torch.cat([bank[:, :valid], total[:, None]], 1).float()
        shares = (_normalised(rows, epsilon) @ (gamma.float() * projection[0].float())).softmax(-1)
        mixed = (shares[..., None] * rows).sum(1).bfloat16()
    if written >= 0:
        bank[:, written] = total
    result = ref.rms_norm(mixed, output_gamma, output_epsilon)[0] if output_epsilon else mixed
    return result, total if adds else None, mixed if keeps_mixed else None


@computes(f"AttnResFwdWithExpertAdd({_BANK}, routed, {_HOW}, unused bool for_prefill, out result, out total)")
def _after_experts(
    prefix: Tensor, bank: Tensor, projection: Tensor, gamma: Tensor, addend: Tensor, output_gamma: Tensor,
    routed: Tensor, epsilon: float, valid: int, written: int, output_epsilon: float,
) -> Any:  # fmt: skip
    given = (
        prefix,
        bank,
        projection,
        gamma,
        addend + routed,
        output_gamma,
        epsilon,
        valid,
        written,
        output_epsilon,
    )
    return _attend_to_earlier_layers(*given, keeps_mixed=False, mixes=True, adds=True)[:2]
