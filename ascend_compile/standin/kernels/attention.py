"""Attention, and the kernels that write and read the paged KV cache."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ascend_compile.standin import references as ref
from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.kernel import computes, require_dtype
from ascend_compile.standin.kernels.fused import HALF, rotate_pairs

_CACHE = "inout strided table"


@computes(
    f"ScatterPaKvCache(strided key, {_CACHE} key_cache, slots, strided value, {_CACHE} value_cache, "
    "compress_lengths, compress_offsets, lengths, str cache_mode, str scatter_mode, unused strides, "
    "unused offsets)"
)
def _scatter(
    key: Tensor,
    key_cache: Tensor,
    slots: Tensor,
    value: Tensor,
    value_cache: Tensor,
    cache_mode: str | None,
    scatter_mode: str | None = None,
) -> None:
    require(cache_mode in ("Norm", "PA_NZ"), f"its reference does not cover the cache mode {cache_mode}")
    if cache_mode == "PA_NZ":
        key_cache, value_cache = _tokens_first(key_cache), _tokens_first(value_cache)
        key, value = key.reshape(-1, *key_cache.shape[2:]), value.reshape(-1, *value_cache.shape[2:])
    require(scatter_mode in (None, "None"), "its reference does not cover scatter_mode")
    require(key.ndim == 3 and key_cache.ndim == 4, "it takes keys of three dimensions, and a cache of four")
    require(len(key) <= key_cache.shape[:2].numel(), "the cache has no room for the tokens")
    _store(key, key_cache, slots, value, value_cache)


def _tokens_first(cache: Tensor) -> Tensor:
    """An NZ cache is [blocks, ..., tokens, 32 bytes], where the dots hold the rest of a token's values."""
    require(cache.shape[-1] * cache.itemsize == 32, "an NZ cache's last dimension must have 32 bytes")
    return cache.flatten(1, -3).transpose(1, 2)


def _store(key: Tensor, key_cache: Tensor, slots: Tensor, value: Tensor, value_cache: Tensor) -> None:
    require_dtype("the key", key, *HALF, torch.int8)
    require_dtype("the cache", key_cache, key.dtype)
    require_dtype("the slots", slots, torch.int32, torch.int64)
    require(len(slots) >= len(key), "there are fewer slots than tokens")
    rows = (slots[: len(key)] >= 0).nonzero()[:, 0]
    places = slots[rows].long()
    for new, cache in (key, key_cache), (value, value_cache):
        cache[places // cache.shape[1], places % cache.shape[1]] = new[rows]


@computes(
    f"KvRmsNormRopeCache(kv, gamma, cos, sin, slots, {_CACHE} rope_cache, {_CACHE} latent_cache, rope_scale, "
    "scale, rope_offset, offset, double epsilon, str mode, bool with_outputs, out rope, out latent)"
)
def _norm_rope_cache(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, rope_cache: Tensor,
    latent_cache: Tensor,
    epsilon: float, mode: str, with_outputs: bool,
) -> Any:  # fmt: skip
    require(mode in ("PA", "PA_BNSD"), f"its reference does not cover the cache mode {mode}")
    require(kv.ndim == 4 and kv.shape[-1] == 576, "kv must be [batch, 1, tokens, 576]")
    require_dtype("the slots", slots, torch.int64)
    require(slots.numel() == kv.shape[0] * kv.shape[2], "it needs exactly one slot for each token")
    latent = ref.rms_norm(kv[..., : len(gamma)], gamma, epsilon)[0]
    rope = rotate_pairs(kv[..., len(gamma) :], cos, sin).to(kv.dtype)
    _store(rope.flatten(0, 1), rope_cache, slots, latent.flatten(0, 1), latent_cache)
    return (rope, latent) if with_outputs else None


@computes(
    "GatherPaKvCache(strided table key_cache, strided table value_cache, blocks, lengths, out keys, out "
    "values, "
    "offsets, str mode='Norm', bool is_cumulative)"
)
def _gather(
    key_cache: Tensor, value_cache: Tensor, blocks: Tensor, lengths: Tensor, offsets: Tensor | None
) -> Any:
    starts = [0] * len(lengths) if offsets is None else offsets.tolist()
    spans = list(zip(blocks, starts, lengths.tolist(), strict=False))
    return [
        torch.cat([paged(cache, row, start + length)[start:] for row, start, length in spans])
        for cache in (key_cache, value_cache)
    ]


@computes("AttentionUpdate(log_sums, parts, int with_log_sum, out result, out log_sum)")
def _merge(log_sums: list[Tensor], parts: list[Tensor], with_log_sum: int) -> Any:
    stacked = torch.stack(log_sums)
    merged = (torch.stack(parts).float() * stacked.softmax(0)[..., None]).sum(0)
    return merged, stacked.logsumexp(0) if with_log_sum else None


def paged(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """A sequence's rows of a cache that is [blocks, tokens, ...]."""
    blocks = blocks[: -(-length // cache.shape[1])].long()
    is_covered = len(blocks) * cache.shape[1] >= length and bool((blocks >= 0).all())
    require(is_covered, "the block table does not cover the sequence")
    return cache[blocks].flatten(0, 1)[:length]


def _hidden_keys(
    queries: int, keys: int, mask: Tensor | None, sparse_mode: int, before: int, after: int
) -> Tensor:
    """Modes 3 and 4 align the last query with the last key, and take a fixed triangle as their mask."""
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    if sparse_mode == 0:
        return torch.zeros_like(ahead, dtype=torch.bool) if mask is None else mask[:queries, :keys].bool()
    require(sparse_mode in (3, 4), f"its reference does not cover sparse mode {sparse_mode}")
    is_triangle = (
        mask is not None and mask.shape[-2:] == (2048, 2048) and mask[..., 0, 1] and not mask[..., 1, 0]
    )
    require(is_triangle, "this sparse mode needs the triangle of 2048 by 2048 as its mask")
    return ahead > 0 if sparse_mode == 3 else (ahead > after) | (ahead < -before)


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, hidden: Tensor, sink: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One sequence, as [tokens, heads, size]. It also gives the logarithm of each softmax's sum."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q.float(), k) * scale).masked_fill(hidden, -torch.inf)
    result, sums = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1).T[..., None]
    return result if sink is None else result * (sums - sink.float()[:, None]).sigmoid(), sums


@computes(
    "FlashAttentionVarLenScore(q, k, v, shift, dropped, padding, table mask, prefix, q_ends, kv_ends, "
    "double scale, double kept=1, int before, int after, unused int heads, str layout='TND', "
    "unused int precise, int sparse_mode, out maximum, out total, out unused softmax, out result)"
)
def _uncached_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, q_ends: list[int], kv_ends: list[int], scale: float,
    before: int, after: int, sparse_mode: int, result: Tensor,
) -> None:  # fmt: skip
    spans = ([slice(*span) for span in itertools.pairwise([0, *ends])] for ends in (q_ends, kv_ends))
    for rows, keys in zip(*spans, strict=True):
        hidden = _hidden_keys(len(q[rows]), len(k[keys]), mask, sparse_mode, before, after)
        result[rows] = attend(q[rows], k[keys], v[keys], scale, hidden)[0]


_TENSORS = """q, strided table keys, strided table values, shift, table mask, q_lengths, kv_lengths, dequant1,
    quant1, dequant2, quant2, offset2, antiquant, antioffset, blocks, q_padding, kv_padding,
    k_scale, k_offset,
    v_scale, v_offset, k_prefix, v_prefix, prefix_length, q_rope, strided table k_rope, k_rope_scale"""
_SCALARS = """int heads, double scale, int before, int after, str layout, int kv_heads, int sparse_mode,
    unused int precise, int block_size, int antiquant_mode, bool with_log_sum, int k_mode, int v_mode"""


@computes(f"FusedInferAttentionScoreV3({_TENSORS}, {_SCALARS}, out result, out log_sum)")
@computes(
    f"FusedInferAttentionScoreV4({_TENSORS}, q_scale, sink, {_SCALARS}, int q_mode, out result, out log_sum)"
)
def _attention(
    q: Tensor, keys: list[Tensor], values: list[Tensor], mask: Tensor | None, q_lengths: list[int],
    kv_lengths: list[int], blocks: Tensor | None, q_rope: Tensor | None, k_rope: Tensor | None, heads: int,
    scale: float, before: int, after: int, layout: str, kv_heads: int, sparse_mode: int, block_size: int,
    with_log_sum: bool, result: Tensor, log_sum: Tensor, k_scale: Tensor | None, v_scale: Tensor | None,
    sink: Tensor | None = None,
) -> None:  # fmt: skip
    require_dtype("the query", q, *HALF)
    require_dtype("the block table", blocks, torch.int32)
    (k,), (v,), kv_heads = keys, values, kv_heads or heads
    q = q if q_rope is None else torch.cat([q, q_rope], -1)
    layout, _, result_layout = layout.partition("_")
    result = result.transpose(0, 1) if result_layout in ("NTD", "NBSD") else result
    if layout == "TND":
        require(q_lengths[-1] == len(q), f"the last query ends at {q_lengths[-1]}, of {len(q)} tokens")
        spans = [slice(*span) for span in itertools.pairwise([0, *q_lengths])]
        sequences = [(q[span], result[span], log_sum[span] if with_log_sum else None) for span in spans]
    else:
        require(layout == "BNSD", f"its reference does not cover the layout {layout}")
        by_token = (x.transpose(1, 2) for x in (q, result, log_sum if with_log_sum else q))
        sequences = [(a, b, c if with_log_sum else None) for a, b, c in zip(*by_token, strict=True)]
    require(len(kv_lengths) >= len(sequences), "there are fewer key lengths than sequences")
    require(blocks is None or len(blocks) >= len(sequences), "the block table has fewer rows than sequences")

    is_quantised = k.dtype == torch.int8
    require(is_quantised == (k_scale is not None) == (v_scale is not None), "an int8 cache needs both scales")

    def rows(cache: Tensor, i: int, scales: Tensor | None = None) -> Tensor:
        if scales is not None:  # the mode 0, which has one for each column
            return rows(cache, i).float() * scales.reshape(kv_heads, -1)
        if blocks is None:
            return cache[[0, *kv_lengths][i] : kv_lengths[i]]
        if cache.ndim > 3:  # four dimensions put heads first, and five are the NZ format
            cache = cache.transpose(1, 2) if cache.ndim == 4 else _tokens_first(cache)
        require(cache.shape[1] == block_size, "the cache's blocks are not of block_size")
        return paged(cache, blocks[i], kv_lengths[i]).reshape(kv_lengths[i], kv_heads, -1)

    for i, (query, attended, sums) in enumerate(sequences):
        outcome: tuple[Any, Any] = 0, -torch.inf
        if len(query) and kv_lengths[i]:
            key = rows(k, i, k_scale) if k_rope is None else torch.cat([rows(k, i), rows(k_rope, i)], -1)
            hidden = _hidden_keys(len(query), len(key), mask, sparse_mode, before, after)
            outcome = attend(query, key, rows(v, i, v_scale), scale, hidden, sink)
        attended[:] = outcome[0]
        if sums is not None:
            sums[:] = outcome[1]
