"""Stands in for `fla_npu`, whose kernels run gated delta networks such as Qwen3.5's and Kimi's.

The arguments and the arithmetic follow flash-linear-attention-npu's Python wrappers and operator pages.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.standin import settings
from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.kernel import require_dtype
from ascend_compile.standin.packages.modules import PartialPackage, add_package, launch


def install() -> None:
    add_package("fla_npu")
    add_package("fla_npu.ops")
    kernels = add_package("fla_npu.ops.ascendc", PartialPackage)
    kernels._get_direct_op = None
    for entry in (
        causal_conv1d_fn,
        causal_conv1d_update,
        recurrent_gated_delta_rule,
        chunk_gated_delta_rule_fwd,
        recurrent_kda,
        chunk_kda_fwd,
    ):
        entry.__module__ = kernels.__name__
        setattr(kernels, entry.__name__, entry)


def _launch(name: str, reference: Callable[..., None], **given: Any) -> None:
    launch(f"fla_npu:{name}", reference, {"states"}, **given)


def causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, conv_states: Tensor, query_start_loc: Tensor,
    cache_indices: Tensor, has_initial_state: Tensor | None = None, activation: str | None = "silu",
    pad_slot_id: int = -1, null_block_id: int = 0, *, head_num: int = 0,
) -> Tensor:  # fmt: skip
    """A prefill's convolution. With `head_num`, the result has heads first."""
    out = x.new_empty((head_num, len(x), x.shape[1] // head_num) if head_num else x.shape)
    _launch(
        "causal_conv1d_fn", _convolve, x=x, weight=weight, bias=bias, states=conv_states,
        starts=query_start_loc,
        slots=cache_indices, resumes=has_initial_state, accepted=None, activation=activation,
        skipped=(pad_slot_id, null_block_id), is_decode=False, out=out,
    )  # fmt: skip
    return out


def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
    conv_state_indices: Tensor | None = None, num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None, max_query_len: int = -1, null_block_id: int = 0, *, out: Tensor,
) -> Tensor:  # fmt: skip
    _launch(
        "causal_conv1d_update", _convolve, x=x, weight=weight, bias=bias, states=conv_state,
        starts=query_start_loc, slots=conv_state_indices, resumes=None, accepted=num_accepted_tokens,
        activation=activation, skipped=(-1, null_block_id), is_decode=True, out=out,
    )  # fmt: skip
    return out


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, starts: Tensor, slots: Tensor,
    resumes: Tensor | None, accepted: Tensor | None, activation: str | None, skipped: Sequence[int],
    is_decode: bool, out: Tensor,
) -> None:  # fmt: skip
    """`weight` is [width, channels], and a state holds the latest inputs of one sequence."""
    require_dtype("x", x, torch.float16, torch.bfloat16)
    require_dtype("the weight", weight, x.dtype)
    by_token, kept = out.transpose(0, 1) if out.ndim == 3 else out, len(weight) - 1
    for i, (first, last) in enumerate(itertools.pairwise(starts.tolist())):
        if first == last or (slot := int(slots[i].flatten()[0])) in skipped:
            continue
        # After speculation the state still holds the rejected drafts, so the history starts further in.
        shift = 0 if accepted is None else int(accepted[i]) - 1
        history = states[slot, shift : shift + kept]
        if not (is_decode or (resumes is not None and resumes[i])):
            history = torch.zeros_like(history)
        inputs = torch.cat([history.to(x.dtype), x[first:last]])
        y = (inputs.float().unfold(0, len(weight), 1) * weight.float().T).sum(-1) + (
            0 if bias is None else bias
        )
        by_token[first:last] = (F.silu(y) if activation else y).view_as(by_token[first:last])
        latest = inputs[-kept:] if accepted is None else inputs[1:]
        states[slot, : len(latest)] = latest


def recurrent_gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor, *, beta: Tensor, scale: float,
    actual_seq_lengths: Tensor, ssm_state_indices: Tensor, num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out = value.new_empty(value.shape)
    _launch(
        "recurrent_gated_delta_rule", _recur, q=query, k=key, v=value, states=state, beta=beta,
        g=g, scale=scale,
        lengths=actual_seq_lengths, slots=ssm_state_indices, accepted=num_accepted_tokens, out=out,
    )  # fmt: skip
    return out


def _recur(
    q: Tensor, k: Tensor, v: Tensor, states: Tensor, beta: Tensor, g: Tensor, scale: float, lengths: Tensor,
    slots: Tensor, accepted: Tensor | None, out: Tensor,
) -> None:  # fmt: skip
    """The first length counts tokens to pass over. Each token's state goes to that token's slot.

    The slots come in one list, or in a row for each sequence.
    """
    require_dtype("the query", q, torch.bfloat16)
    require_dtype("g", g, torch.float32)
    require_dtype("the slots", slots, torch.int32)
    require(slots.ndim == 2 or len(slots) == len(q), "it needs one slot for each token")
    for i, (first, last) in enumerate(itertools.pairwise(lengths.cumsum(0).tolist())):
        if first < last:
            own = slots[i] if slots.ndim == 2 else slots[first:]
            state = states[own[0 if accepted is None else int(accepted[i]) - 1]].float()
            for t in range(first, last):
                state, out[t] = _delta_step(state, q[t].float() * scale, k[t], v[t], beta[t], g[t])
                states[own[t - first]] = state


def chunk_gated_delta_rule_fwd(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, initial_state: Tensor,
    cu_seqlens: Sequence[int],
    scale: float, layout: str, use_qk_l2norm_in_kernel: bool, state_v_first: bool, use_exp2: bool = False,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False, **chunking: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The same recurrence for a prefill. The result has tokens first, whatever the inputs' layout."""
    is_covered = not (use_exp2 or use_beta_sigmoid_in_kernel or allow_neg_eigval)
    require(is_covered or not settings.computes(), "the reference covers only the form that A2 and A3 use")
    by_token = v.transpose(1, 2) if layout == "BNSD" else v
    out, final = v.new_empty(by_token.shape), initial_state.new_empty(initial_state.shape)
    _launch(
        "chunk_gated_delta_rule_fwd", _prefill, q=q, k=k, v=v, g=g, beta=beta,
        initial=initial_state, scale=scale, starts=tuple(cu_seqlens), heads_first=layout == "BNSD",
        normalises=use_qk_l2norm_in_kernel, out=out, final=final, values_first=state_v_first,
    )  # fmt: skip
    return out, final


def _prefill(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor, scale: float,
    starts: Sequence[int], heads_first: bool, normalises: bool, out: Tensor, final: Tensor,
    values_first: bool = True,
) -> None:  # fmt: skip
    initial, final = (x if values_first else x.mT for x in (initial, final))
    q, k, v = ((x[0].transpose(0, 1) if heads_first else x[0]).float() for x in (q, k, v))
    if normalises:
        q, k = _unit(q), _unit(k)
    for i, (first, last) in enumerate(itertools.pairwise(starts)):
        state = initial[i].float()
        for t in range(first, last):
            state, out[0, t] = _delta_step(state, q[t] * scale, k[t], v[t], beta[0, t], g[0, t])
        final[i] = state


def recurrent_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, *, cu_seqlens: Tensor,
    ssm_state_indices: Tensor, num_accepted_tokens: Tensor | None, scale: float, A_log: Tensor,
    dt_bias: Tensor, safe_gate: bool, lower_bound: float, use_beta_sigmoid_in_kernel: bool, **how: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Kimi's delta rule, in which each column of a key decays at its own rate."""
    _require_kimis_form(how)
    out = v.new_empty(v.shape)
    _launch(
        "recurrent_kda", _recur_by_column, q=q, k=k, v=v, g=g, beta=beta, states=state, starts=cu_seqlens,
        slots=ssm_state_indices, accepted=num_accepted_tokens, scale=scale, rates=A_log, bias=dt_bias,
        bound=lower_bound if safe_gate else None, squashes=use_beta_sigmoid_in_kernel, out=out,
    )  # fmt: skip
    return out, None


def _recur_by_column(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, starts: Tensor, slots: Tensor,
    accepted: Tensor | None, scale: float, rates: Tensor, bias: Tensor, bound: float | None, squashes: bool,
    out: Tensor,
) -> None:  # fmt: skip
    """`slots` has one for each token, or a row for each sequence."""
    q, k, g = _unit(q[0]) * scale, _unit(k[0]), _decays(g[0], rates, bias, bound)
    beta = beta[0].float().sigmoid() if squashes else beta[0]
    for i, (first, last) in enumerate(itertools.pairwise(starts.tolist())):
        own = slots[i] if slots.ndim == 2 else slots[first:last]
        if first < last and (resumed := own[0 if accepted is None else int(accepted[i]) - 1]) >= 0:
            state = states[resumed].float()
            for t in range(first, last):
                state, out[0, t] = _delta_step(state, q[t], k[t], v[0, t], beta[t], g[t])
                states[own[t - first]] = state


def chunk_kda_fwd(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, chunk_size: int, *,
    initial_state: Tensor, cu_seqlens: Sequence[int], A_log: Tensor, dt_bias: Tensor, safe_gate: bool,
    lower_bound: float, use_qk_l2norm_in_kernel: bool = False, **how: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    _require_kimis_form(how)
    out, final = v.new_empty(v.shape), initial_state.new_empty(initial_state.shape)

    def prefill(g: Tensor, rates: Tensor, bias: Tensor, **given: Any) -> None:
        _prefill(g=_decays(g, rates, bias, lower_bound if safe_gate else None), heads_first=False, **given)

    _launch(
        "chunk_kda_fwd", prefill, q=q, k=k, v=v, g=g, beta=beta, initial=initial_state, scale=scale,
        starts=tuple(cu_seqlens), rates=A_log, bias=dt_bias, normalises=use_qk_l2norm_in_kernel, out=out,
        final=final,
    )  # fmt: skip
    return out, final


def _require_kimis_form(how: dict[str, Any]) -> None:
    is_covered = how["layout"] == "BSND" and how["state_v_first"] and how["use_gate_in_kernel"]
    require(
        is_covered and not how.get("allow_neg_eigval"), "the reference covers only the form that Kimi uses"
    )


def _decays(g: Tensor, rates: Tensor, bias: Tensor, bound: float | None) -> Tensor:
    """The logarithm of what each column of the state keeps."""
    x, rate = g.float() + bias.float().view(g.shape[-2:]), rates.float().exp()[:, None]
    return -rate * F.softplus(x) if bound is None else bound * (rate * x).sigmoid()


def _unit(x: Tensor) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)


def _delta_step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    """One token. The state is [value heads, value size, key size]; several value heads share a key head."""
    q, k = (x.float().repeat_interleave(len(v) // len(x), 0)[:, :, None] for x in (q, k))
    state = state * g.exp().view(len(state), 1, -1)
    correction = (v.float()[:, :, None] - state @ k) * beta.float()[:, None, None]
    state = state + correction @ k.mT
    return state, (state @ q)[:, :, 0]
