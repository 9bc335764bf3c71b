"""The prefill of gated delta networks, where vLLM's code insists on a GPU or on half precision."""

import itertools
from typing import Any

import torch
from torch import Tensor
from vllm.triton_utils import tl
from vllm.triton_utils.dispatcher import register_kernels

from ascend_compile.platform.patching import apply, patch


def register() -> None:
    ops = "vllm.model_executor.layers.mamba.ops"
    apply([late_bound])
    register_kernels(
        {
            f"{ops}.gather_initial_states.gather_initial_states": _initial_states,
            f"{ops}.scatter_states.scatter_states": _store_states,
            "vllm.third_party.flash_linear_attention.ops.chunk.chunk_gated_delta_rule": _gated_delta_rule,
        }
    )


@patch(
    "vllm.third_party.flash_linear_attention.ops.fused_recurrent:exp",
    "The name is bound at import, before Triton's interpreter puts its own function in place.",
)
def late_bound(original: Any) -> object:
    return lambda x: getattr(tl, original.__name__)(x)


def _initial_states(state: Tensor, indices: Tensor, has_initial_state: Tensor) -> Tensor:
    return state[indices].masked_fill(~has_initial_state.view(-1, *[1] * (state.ndim - 1)), 0)


def _store_states(state: Tensor, src: Tensor, indices: Tensor) -> None:
    state[indices] = src.to(state.dtype)


def _gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    use_qk_l2norm_in_kernel: bool,
    core_attn_out: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, Tensor]:
    """One token at a time. Inputs are [1, tokens, heads, size], and a state is [heads, value, key]."""
    if checkpoint_state is not None:
        raise ValueError("ascend_compile's host platform cannot checkpoint a recurrent state inside a chunk")
    q, k = (x[0].float().repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    out = torch.empty_like(v) if core_attn_out is None else core_attn_out.view(-1)[: v.numel()].view(v.shape)
    states = initial_state.to(torch.float32, copy=True)
    for state, (start, stop) in zip(states, itertools.pairwise(cu_seqlens.tolist()), strict=True):
        for t in range(start, stop):
            state *= g[0, t].exp()[:, None, None]
            surprise = v[0, t] - torch.einsum("hvk,hk->hv", state, k[t])
            state += (beta[0, t, :, None] * surprise)[:, :, None] * k[t][:, None]
            out[0, t] = torch.einsum("hvk,hk->hv", state, q[t]) * k.shape[-1] ** -0.5
    return out, states
