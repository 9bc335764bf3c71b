"""Attention over chosen keys, and the indexers that choose them: GLM-5's by token, and MiniMax's by block.

The sources are each operator's README and test in vllm-ascend's `csrc`.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.kernel import computes
from ascend_compile.standin.kernels.attention import attend, paged

BLOCK = 128
"""The only size of block that MiniMax's kernels take."""


def causal_rows(ends: Tensor, lengths: Tensor) -> Iterator[tuple[int, slice, int, Tensor]]:
    """Each sequence's index and queries, its number of keys, and how many of them each query sees."""
    for i, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start < end and (length := int(lengths[i])) > 0:
            yield i, slice(start, end), length, torch.arange(length - (end - start), length) + 1


def best_keys(q: Tensor, keys: Tensor, weights: Tensor, seen: Tensor, count: int) -> Tensor:
    """For each query, the indices of the keys that score highest, and then -1."""
    scores = ((q.float() @ keys.float().T).relu() * weights.float()[..., None]).sum(1)
    scores.masked_fill_(torch.arange(len(keys)) >= seen[:, None], -torch.inf)
    best = scores.topk(min(count, len(keys))).indices
    return torch.nn.functional.pad(best.where(best < seen[:, None], -1), (0, count - best.shape[1]), value=-1)


def not_among(chosen: Tensor, count: int) -> Tensor:
    """A mask over `count` keys that hides all but the chosen."""
    hidden = torch.ones(*chosen.shape[:-1], count + 1, dtype=torch.bool)
    return hidden.scatter_(-1, chosen.long().where((chosen >= 0) & (chosen < count), count), False)[..., :-1]


@computes(
    "LightningIndexer(q, strided table k, weights, ends, lengths, table blocks, str q_layout='TND', "
    "str k_layout='PA_BSND', int count, int sparse_mode=3, unused int before, unused int after, "
    "bool with_values, out indices, out values)"
)
def _indexer(
    q: Tensor, k: Tensor, weights: Tensor, ends: Tensor, lengths: Tensor, blocks: Tensor, count: int
) -> Any:
    require(q.shape[-1] == 128 and k.shape[2] == 1, "it takes heads of 128, and one head of keys")
    chosen = torch.full((len(q), count), -1)
    for i, rows, length, seen in causal_rows(ends, lengths):
        chosen[rows] = best_keys(q[rows], paged(k, blocks[i], length)[:, 0], weights[rows], seen, count)
    return chosen, None


@computes(
    "SparseFlashAttention SparseFlashAttentionVllm(q, strided table k, strided table v, indices, "
    "table blocks, ends, lengths, q_rope, strided table k_rope, double scale, int sparse_block=1, "
    "str q_layout='TND', str k_layout='PA_BSND', int sparse_mode=3, unused int before, unused int after, "
    "int attention_mode=2, bool with_log_sum, out result, out maximum, out total)"
)
def _sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, blocks: Tensor, ends: Tensor, lengths: Tensor,
    q_rope: Tensor, k_rope: Tensor, scale: float, result: Tensor,
) -> None:  # fmt: skip
    require(q.shape[-1] == 512 and q_rope.shape[-1] == 64, "it takes heads of 512, and 64 more for RoPE")
    result.zero_()
    for i, rows, length, seen in causal_rows(ends, lengths):
        hidden = not_among(indices[rows, 0], length) | (torch.arange(length) >= seen[:, None])
        keys = torch.cat([paged(cache, blocks[i], length) for cache in (k, k_rope)], -1)
        queries = torch.cat([q[rows], q_rope[rows]], -1)
        result[rows] = attend(queries, keys, paged(v, blocks[i], length), scale, hidden)[0]


@computes(
    "MsaIndexScore(q, strided table k, table blocks, scale, table mask, starts, lengths, current, "
    "str layout='BBND', int sparse_mode, int first_blocks, int local_blocks, out scores)"
)
def score_blocks(
    q: Tensor, k: Tensor, blocks: Tensor, mask: Tensor | None, starts: Tensor, lengths: Tensor,
    current: Tensor, sparse_mode: int, first_blocks: int, local_blocks: int, scores: Tensor,
) -> None:  # fmt: skip
    """A block scores as its best key. `scores` is [heads, tokens, blocks]."""
    require(k.shape[1] == BLOCK and q.dtype == k.dtype, f"it takes blocks of {BLOCK}, in the query's dtype")
    require(sparse_mode == (0 if mask is None else 3), "sparse mode 3 needs a mask, and 0 takes none")
    scores.fill_(torch.finfo(torch.float32).min)
    for i, rows, length, seen in causal_rows(starts[1:], lengths):
        each = torch.einsum("qhd,kd->hqk", q[rows].float(), paged(k, blocks[i], length)[:, 0].float())
        if sparse_mode:
            each.masked_fill_(torch.arange(length) >= seen[:, None], torch.finfo(torch.float32).min)
        for block, part in enumerate(each.split(BLOCK, -1)):
            scores[:, rows, block] = part.amax(-1)
        scores[:, rows, :first_blocks] = 1e30
        scores[:, rows, max(0, int(current[i]) + 1 - local_blocks) : int(current[i]) + 1] = 1e29


def attend_to_blocks(
    q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, counts: Tensor, blocks: Tensor, ends: Tensor,
    lengths: Tensor, scale: float, result: Tensor,
) -> None:  # fmt: skip
    """`chosen` is [key heads, tokens, blocks], and each row's first `counts` are meant."""
    require(k.shape[1] == BLOCK and q.dtype == k.dtype, f"it takes blocks of {BLOCK}, in the query's dtype")
    chosen = chosen.where(torch.arange(chosen.shape[-1]) < counts[..., None], -1)
    result.zero_()
    for i, rows, length, seen in causal_rows(ends, lengths):
        hidden = not_among(chosen[:, rows], -(-length // BLOCK)).repeat_interleave(BLOCK, -1)[..., :length]
        hidden = (hidden | (torch.arange(length) >= seen[:, None])).repeat_interleave(
            q.shape[1] // k.shape[2], 0
        )
        result[rows] = attend(
            q[rows], paged(k, blocks[i], length), paged(v, blocks[i], length), scale, hidden
        )[0]


@computes(
    "SparseAttentionScore(q, strided table k, strided table v, chosen, table blocks, counts, q_lengths, "
    "lengths, q_scale, k_scale, v_scale, unused int kv_heads, double scale, int block_size=128, "
    "unused int most, unused int precise, out result, out log_sum)"
)
def _block_attention(
    q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, blocks: Tensor, counts: Tensor, q_lengths: Tensor,
    lengths: Tensor, scale: float, result: Tensor,
) -> None:  # fmt: skip
    attend_to_blocks(q, k, v, chosen, counts, blocks, q_lengths.cumsum(0), lengths, scale, result)
