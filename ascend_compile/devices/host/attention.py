"""Paged attention. Both ops read only tensors, so one graph serves every batch of its size.

The cache is [blocks, tokens in a block, KV heads, key and value]. A slot of -1 marks padding.
"""

import itertools

import torch
from torch import Tensor

from ascend_compile.devices.host.native import Native


@Native
def write_kv(cache: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    (rows,) = (slots[: len(key)] >= 0).nonzero(as_tuple=True)
    cache[slots[rows] // cache.shape[1], slots[rows] % cache.shape[1]] = torch.cat(
        (key[rows], value[rows]), -1
    )


@Native
def attend(
    out: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor | None,
    lengths: Tensor,
    starts: Tensor,
    spans: Tensor | None,
    scale: float,
    window: int,
    cap: float,
) -> None:
    """Request i has the rows from `starts[i]`, `lengths[i]` tokens in all, and the blocks in `table[i]`.

    A token sees itself and those before it. It also sees all of its span, if `spans` gives it one as a first
    and a last position. With no table, keys and values are one block of the batch's own rows, and a token
    sees both ways. A `window` or a `cap` of 0 is none.
    """
    out.zero_()
    bounds = itertools.pairwise(starts.tolist())
    for i, (length, (start, stop)) in enumerate(zip(lengths.tolist(), bounds, strict=False)):
        if table is None:
            length, entries = stop - start, [x[0, start:stop] for x in (keys, values)]
        else:
            blocks = table[i, : -(-length // keys.shape[1])]
            entries = [x[blocks].flatten(0, 1)[:length] for x in (keys, values)]
        if not 0 < stop - start <= length:
            continue
        key, value = (x.float().repeat_interleave(query.shape[1] // keys.shape[2], 1) for x in entries)
        scores = torch.einsum("qhd,khd->hqk", query[start:stop].float(), key) * scale
        if cap:
            scores = cap * torch.tanh(scores / cap)
        positions = torch.arange(length)
        age = positions[start - stop :, None] - positions
        seen = (age.abs() < (window or length)) & ((age >= 0) | (table is None))
        if spans is not None:
            seen |= (spans[start:stop, :1] <= positions) & (positions <= spans[start:stop, 1:])
        out[start:stop] = torch.einsum(
            "hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value
        )
