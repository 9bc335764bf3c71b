"""DeepSeek-V4's attention, which sees a window of the latest keys, and older ones compressed in groups.

The sources are each operator's README and test in vllm-ascend's `csrc`.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from ascend_compile.standin import references as ref
from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.kernel import computes, kernel, require_dtype
from ascend_compile.standin.kernels.attention import paged
from ascend_compile.standin.kernels.sparse_attention import best_keys, causal_rows, not_among


def _integers(count: int) -> str:
    return ", ".join(["unused int size"] * count)


def _plan(name: str, tensors: int, before: int, after: int) -> None:
    """These kernels only divide another's work among the cores, which its reference has no use for."""
    given = ", ".join(["unused lengths"] * tensors)
    layouts = "unused str q_layout, unused str k_layout"
    kernel(
        f"{name}({given}, {_integers(before)}, {layouts}, {_integers(after)}, out plan)",
        lambda plan: plan.zero_(),
    )


_plan("SparseAttnSharedkvMetadata", 5, 13, 2)
_plan("VllmAscendQuantLightningIndexerV2Metadata", 5, 8, 2)
_plan("VllmAscendQuantLightningIndexerV2Metadata", 7, 8, 6)


@computes("InplacePartialRotaryMul(inout x, cos, sin, int mode=1, columns, bool inverse)")
def _rotate_some_columns(x: Tensor, cos: Tensor, sin: Tensor, columns: list[int], inverse: bool) -> None:
    require(x.ndim == cos.ndim == 4, "it takes four dimensions")
    part = x[..., slice(*columns)]
    part.copy_(ref.rotary_mul(part, cos, -sin if inverse else sin, "interleave"))


@computes(
    "CompressorMetadata(table cos, table sin, starts, positions, table blocks, int block_size, int form, "
    "int ratio, int requests, out cos_rows, out sin_rows, out slots)"
)
def _places_of_groups(
    cos: Tensor, sin: Tensor, starts: Tensor, positions: Tensor, blocks: Tensor, block_size: int, form: int,
    ratio: int, requests: int, cos_rows: Tensor, sin_rows: Tensor, slots: Tensor,
) -> None:  # fmt: skip
    """For each group that this step completes: the angles of its first token, and its place in the cache."""
    cos_rows.fill_(1), sin_rows.zero_()
    slots[:] = torch.tensor([-1, block_size - 1] if form == 2 else -1)
    spans = zip(positions[:requests].tolist(), starts.diff().tolist(), strict=False)
    groups = [
        (i, n)
        for i, (at, new) in enumerate(spans)
        if at >= 0
        for n in range(at // ratio, (at + new) // ratio)
    ]
    for row, (i, n) in enumerate(groups[: len(slots)]):
        page, offset = divmod(n, block_size)
        if page < blocks.shape[1] and n * ratio < len(cos) and (block := int(blocks[i, page])) > 0:
            cos_rows[row], sin_rows[row] = cos[n * ratio], sin[n * ratio]
            slots[row] = torch.tensor([block, offset] if form == 2 else block * block_size + offset)


@computes(
    "Compressor(x, to_values, to_scores, inout strided table states, bias, gamma, sin, cos, table blocks, "
    "starts, used, positions, int rope_size=64, int ratio, int overlap, double epsilon, int rotary_mode=2, "
    "int cache_mode=1, unused int stride, out result)"
)
def _compress(
    x: Tensor, to_values: Tensor, to_scores: Tensor, states: Tensor, bias: Tensor, gamma: Tensor, sin: Tensor,
    cos: Tensor, blocks: Tensor, starts: Tensor, positions: Tensor, ratio: int, overlap: int, epsilon: float,
    result: Tensor,
) -> None:  # fmt: skip
    """A group is the softmax-weighted sum of its tokens' values. An overlap of 2 adds the last group's."""
    require_dtype("the states", states, torch.float32)
    projected, size, row = x.float() @ torch.cat([to_values, to_scores]).float().T, len(gamma), 0
    for i, (first, last) in enumerate(itertools.pairwise(starts.tolist())):
        if first >= last or (at := int(positions[i])) < 0:
            continue
        oldest = max(0, (at // ratio + 1 - overlap) * ratio)
        pages, offsets = _places(blocks[i], torch.arange(oldest, at + last - first), states.shape[1])
        new = projected[first:last].unflatten(1, (2, -1)).clone()
        new[:, 1] += bias[torch.arange(at, at + last - first) % ratio]
        tokens = torch.cat([states[pages[: at - oldest], offsets[: at - oldest]], new.flatten(1)])
        is_kept = (pages > 0) & (torch.arange(len(pages)) >= at - oldest)
        states[pages[is_kept], offsets[is_kept]] = tokens[is_kept]
        tokens = tokens.view(-1, 2, overlap, size)
        for start in range(at // ratio * ratio - oldest, len(tokens) - ratio + 1, ratio):
            group = tokens[start : start + ratio, :, -1]
            if overlap == 2 and start:
                group = torch.cat([tokens[start - ratio : start, :, 0], group])
            y = ref.rms_norm((group[:, 0] * group[:, 1].softmax(0)).sum(0), gamma.float(), epsilon)[0]
            last, c, s = (x.reshape(1, 1, -1) for x in (y[-64:].float(), cos[row], sin[row]))
            result[row] = torch.cat([y[:-64], ref.rotary_mul(last, c, s, "interleave").flatten()])
            row += 1


def _places(blocks: Tensor, positions: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    return blocks[positions // block_size].long(), positions % block_size


_INDEXED = """q, strided table k, weights, q_scale, strided table k_scale, starts, k_starts, q_used, lengths,
    remainders, table blocks, offsets, unused plan"""
_HOW = """int count, int quant_mode=2, unused int longest, str q_layout='TND', str k_layout='PA_BBND',
    int mask_mode=3, int ratio, int with_values"""
_NO_CANDIDATES = f"int candidate_mode=3, {_integers(4)}"


@computes(
    f"VllmAscendQuantLightningIndexerV2({_INDEXED}, candidates, candidate_lengths, global_lengths, {_HOW}, "
    f"{_NO_CANDIDATES}, bool context_parallel, {_integers(3)}, out indices, out values, out chosen, "
    "out counts)"
)
@computes(
    f"VllmAscendQuantLightningIndexerV2({_INDEXED}, candidates, {_HOW}, {_NO_CANDIDATES}, out indices, "
    "out values, out chosen)"
)
@computes(f"QuantLightningIndexerV2({_INDEXED}, {_HOW}, out indices, out values)")
def _quantised_indexer(
    q: Tensor, k: Tensor, weights: Tensor, q_scale: Tensor, k_scale: Tensor, starts: Tensor, lengths: Tensor,
    remainders: Tensor | None, blocks: Tensor, count: int, ratio: int, indices: Tensor,
) -> None:  # fmt: skip
    require_dtype("the query", q, torch.int8)
    indices.fill_(-1)
    for i, rows, length, seen in causal_rows(
        starts[1:], lengths * ratio + (0 if remainders is None else remainders)
    ):
        keys, scales = (paged(cache, blocks[i], length // ratio)[:, 0].float() for cache in (k, k_scale))
        queries = q[rows] * q_scale[rows].float()[..., None]
        indices[rows, 0] = best_keys(queries, keys * scales[:, None], weights[rows], seen // ratio, count)


@computes(
    "SparseAttnSharedkv(q, strided table latest, strided table compressed, latest_indices, indices, "
    "table blocks, table compressed_blocks, starts, unused latest_starts, unused compressed_starts, "
    "unused q_used, lengths, sinks, unused plan, double scale, int ratio, int latest_mode=4, "
    "int compressed_mode=3, unused int stride, unused int compressed_stride, int before, int after, "
    "str q_layout='TND', str k_layout='PA_ND', bool with_log_sum, out result, out log_sum)"
)
def _shared_kv_attention(
    q: Tensor, latest: Tensor, compressed: Tensor | None, indices: Tensor | None, blocks: Tensor,
    compressed_blocks: Tensor, starts: Tensor, lengths: Tensor, sinks: Tensor, scale: float, ratio: int,
    before: int, after: int, latest_indices: Tensor | None, result: Tensor,
) -> None:  # fmt: skip
    """Each key is also the value. A head's sink takes its share of the softmax, and adds nothing."""
    require(q.shape[-1] == 512, "it takes heads of 512")
    require(latest_indices is not None or (before, after) == (127, 0), "it takes a window of 128")
    result.zero_()
    for i, rows, length, seen in causal_rows(starts[1:], lengths):
        if latest_indices is None:
            window = torch.arange(max(0, int(seen[0]) - 1 - before), length)
            keys = latest[_places(blocks[i], window, latest.shape[1])][:, 0]
            hidden = (window >= seen[:, None]) | (window < seen[:, None] - 1 - before)
        else:  # slots of the cache, in place of the window
            slots = latest_indices[rows].flatten(1).long()
            used = slots[slots >= 0].unique()
            keys = latest[used // latest.shape[1], used % latest.shape[1], 0]
            hidden = ~(slots[..., None] == used).any(1)
        if compressed is not None and (groups := length // ratio):
            unseen = torch.arange(groups) >= seen[:, None] // ratio
            keys = torch.cat([keys, paged(compressed, compressed_blocks[i], groups)[:, 0]])
            hidden = torch.cat(
                [hidden, unseen if indices is None else unseen | not_among(indices[rows, 0], groups)], 1
            )
        scores = (q[rows].float() @ keys.float().T * scale).masked_fill(hidden[:, None], -torch.inf)
        shares: Any = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], -1).softmax(-1)
        result[rows] = shares[..., :-1] @ keys.float()
