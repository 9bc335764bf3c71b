"""Paged causal attention. Both ops read only tensors, so one graph serves every batch of its size.

The cache is [blocks, tokens in a block, KV heads, key and value]. A slot of -1 marks padding.
"""

import itertools

import torch
from torch import Tensor

from ascend_compile.devices.host.build import library
from ascend_compile.devices.host.native import OPS, launch


def write_kv(cache: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    if library():
        launch("write_kv", [cache], [key, value, slots], [], [])
    else:
        torch.ops.ascend_compile.write_kv(cache, key, value, slots)


def attend(
    out: Tensor,
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    starts: Tensor,
    scale: float,
    window: int,
    cap: float,
) -> None:
    """Request i has the rows from `starts[i]`, `lengths[i]` tokens in all, and the blocks in `table[i]`.

    A `window` or a `cap` of 0 is none.
    """
    if library():
        launch("attention", [out], [query, cache, table, lengths, starts], [window], [scale, cap])
    else:
        torch.ops.ascend_compile.attend(out, query, cache, table, lengths, starts, scale, window, cap)


def _write_kv_in_torch(cache: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    (rows,) = (slots[: len(key)] >= 0).nonzero(as_tuple=True)
    cache[slots[rows] // cache.shape[1], slots[rows] % cache.shape[1]] = torch.cat(
        (key[rows], value[rows]), -1
    )


def _attend_in_torch(
    out: Tensor,
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    starts: Tensor,
    scale: float,
    window: int,
    cap: float,
) -> None:
    out.zero_()
    for blocks, length, (start, stop) in zip(
        table, lengths.tolist(), itertools.pairwise(starts.tolist()), strict=False
    ):
        if not 0 < stop - start <= length:
            continue
        entries = cache[blocks[: -(-length // cache.shape[1])]].flatten(0, 1)[:length].float()
        key, value = entries.repeat_interleave(query.shape[1] // cache.shape[2], 1).chunk(2, -1)
        scores = torch.einsum("qhd,khd->hqk", query[start:stop].float(), key) * scale
        if cap:
            scores = cap * torch.tanh(scores / cap)
        age = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
        scores.masked_fill_((age < 0) | (age >= (window or length)), -torch.inf)
        out[start:stop] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


for _name, _function, _written in (
    ("write_kv", _write_kv_in_torch, "cache"),
    ("attend", _attend_in_torch, "out"),
):
    OPS.define(_name + torch.library.infer_schema(_function, mutates_args=[_written]))
    OPS.impl(_name, _function, "CPU")
