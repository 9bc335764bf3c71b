"""Rotary position embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_compile.ops.base import Args, Layout, Results, op
from ascend_compile.ops.norms import EPS, normalise

_ROPE = {"x": Layout((1, 16, 8, 128)), "cos": Layout((1, 16, 1, 128)), "sin": Layout((1, 16, 1, 128))}
_HALF_WIDTH = {"x": Layout((16, 8, 128)), "cos": Layout((16, 1, 64)), "sin": Layout((16, 1, 64))}
_TABLE = {"positions": Layout((16,), torch.int64), "table": Layout((256, 128)), "head_size": 128}
_LOOKUP = {**_TABLE, "q": Layout((16, 1024)), "k": Layout((16, 256))}
_HEAD = Layout((128,))
_QKV = {
    **_TABLE,
    "qkv": Layout((16, 1536)),
    "q_size": 1024,
    "q_weight": _HEAD,
    "k_weight": _HEAD,
    "eps": EPS,
}


def _valid_angles(args: Args) -> None:
    for name in args["layouts"].keys() & {"cos", "sin", "table"}:
        args[name].clamp_(-1, 1)
    if args.get("ones") is not None:
        args["ones"].fill_(1)
    if "positions" in args:
        args["positions"].random_(rows := args["layouts"]["table"].shape[0], generator=args["rng"])
        args["positions"][:1] = rows - 1


def widen(angles: Tensor, interleaved: bool) -> Tensor:
    """Repeats one angle for each pair of columns, to give one for each column."""
    return torch.stack((angles, angles), -1).flatten(-2) if interleaved else torch.cat((angles, angles), -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if cos.shape[-1] != x.shape[-1]:
        cos, sin = widen(cos, interleaved), widen(sin, interleaved)
    if interleaved:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        left, right = x.chunk(2, -1)
        turned = torch.cat((-right, left), -1)
    return x * cos + turned * sin


def _rotate_heads(x: Tensor, angles: Tensor, head_size: int, interleaved: bool) -> Tensor:
    heads, width = x.reshape(len(x), -1, head_size), angles.shape[-1]
    cos, sin = angles[:, None].to(x.dtype).chunk(2, -1)
    rotated = _rotate(heads[..., :width], cos, sin, interleaved)
    return torch.cat((rotated, heads[..., width:]), -1).reshape(x.shape)


@op(_ROPE, {**_ROPE, "interleaved": True}, _HALF_WIDTH, adjust=_valid_angles)
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Results:
    """Rotates `x`. `cos` and `sin` broadcast over it, with one value for each column or each pair."""
    return (_rotate(x, cos, sin, interleaved),)


@op(
    _LOOKUP,
    {**_LOOKUP, "interleaved": True},
    {**_LOOKUP, "table": Layout((256, 64))},
    {**_LOOKUP, "positions": Layout((3, 16), torch.int64), "sections": [16, 24, 24]},
    adjust=_valid_angles,
)
def rope_lookup(
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    table: Tensor,
    head_size: int,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
) -> Results:
    """Rotate the leading columns of each head by a row of `table`, which holds cosines and then sines.

    In multimodal RoPE, `positions` has one row for each of `sections`, which divide the angles.
    """
    angles = table[positions]
    if sections:
        parts = angles.split(list(sections) * 2, -1)
        angles = torch.cat([part[i % len(sections)] for i, part in enumerate(parts)], -1)
    return tuple(_rotate_heads(x, angles[: len(x)], head_size, interleaved) for x in (q, k))


@op(
    _QKV,
    {**_QKV, "offset": 1.0},
    {**_QKV, "q_bias": _HEAD, "k_bias": _HEAD},
    {**_QKV, "v_norm": True},
    {**_QKV, "v_norm": True, "v_weight": _HEAD},
    {**_QKV, "v_norm": True, "ones": _HEAD},
    adjust=_valid_angles,
)
def qk_norm_rope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    positions: Tensor,
    table: Tensor,
    q_size: int,
    head_size: int,
    eps: float,
    offset: float = 0.0,
    interleaved: bool = False,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_norm: bool = False,
    v_weight: Tensor | None = None,
    ones: Tensor | None = None,
) -> Results:
    """Split `qkv`, normalise each head of q and k, and of v with `v_norm`, and rotate q and k.

    `ones` is what the model passed in place of a weight that v's norm does not have. Nothing need read it.
    """

    def per_head(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return normalise(x.unflatten(-1, (-1, head_size)), weight, eps, offset, bias).flatten(-2).to(x.dtype)

    kv_size = (qkv.shape[-1] - q_size) // 2
    q, k, v = qkv.split([q_size, kv_size, kv_size], -1)
    q, k = per_head(q, q_weight, q_bias), per_head(k, k_weight, k_bias)
    rotated = rope_lookup.reference(positions, q, k, table, head_size, interleaved)
    return *rotated, per_head(v, v_weight, None) if v_norm else v
