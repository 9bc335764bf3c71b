"""The kernels of a mixture of experts: choosing experts, sorting tokens by them, and putting them back."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ascend_compile.standin import references as ref
from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.kernel import computes, require_dtype


@computes(
    "MoeGatingTopK(x, bias, int k, int kept_groups, int groups, int group_mode, int renormalises, int "
    "sigmoid, "
    "unused bool with_scores, double factor, double epsilon, out weights, out experts, out scores)"
)
def _choose(
    x: Tensor, bias: Tensor | None, k: int, kept_groups: int, groups: int, group_mode: int, renormalises: int,
    sigmoid: int, factor: float, epsilon: float,
) -> Any:  # fmt: skip
    require(x.ndim == 2 and x.shape[1] <= 2048, "it takes a matrix of at most 2048 experts")
    scores = x.float().sigmoid() if sigmoid else x.float().softmax(-1)
    ranked = (scores if bias is None else scores + bias).unflatten(-1, (groups, -1))
    worth = ranked.topk(2 if group_mode else 1).values.sum(-1)
    dropped = torch.ones_like(worth, dtype=torch.bool).scatter(1, worth.topk(kept_groups).indices, False)
    chosen = ranked.masked_fill(dropped[..., None], -torch.inf).flatten(1).topk(k).indices
    top = scores.gather(1, chosen)
    top = top / (top.sum(-1, keepdim=True) + epsilon) if sigmoid or renormalises else top
    return top * factor, chosen, scores


_BY_TOKEN = "x, bias, tokens, table experts_of_tokens, image_bias"
_CHOICE = """int k, int kept_groups=1, int groups=1, unused int group_mode, int renormalises, int scoring,
    unused bool with_scores, double factor, double epsilon, int first_image_token, int image_tokens,
    out weights, out experts, out scores"""


@computes(f"MoeGatingTopKHash({_BY_TOKEN}, replicas, {_CHOICE})")
@computes(f"MoeGatingTopKHash({_BY_TOKEN}, {_CHOICE})")
def _choose_or_look_up(
    x: Tensor, bias: Tensor | None, tokens: Tensor | None, experts_of_tokens: Tensor | None,
    image_bias: Tensor | None, k: int, scoring: int, factor: float, epsilon: float, first_image_token: int,
    image_tokens: int,
) -> Any:  # fmt: skip
    """With a table, a text token's experts follow from its id."""
    require(scoring == 2, "its reference covers the square root of softplus")
    scores = torch.nn.functional.softplus(x.float()).sqrt()
    ids = torch.zeros(len(x), dtype=torch.int64) if tokens is None else tokens.long().clamp(min=0)
    is_image = ((ids >= first_image_token) & (ids < first_image_token + image_tokens))[:, None]
    is_image &= image_bias is not None
    offset = torch.where(is_image, 0 if image_bias is None else image_bias, 0 if bias is None else bias)
    chosen = (scores + offset).topk(k).indices
    if experts_of_tokens is not None:
        chosen = chosen.where(is_image, experts_of_tokens[ids.where(~is_image[:, 0], 0)])
    top = scores.gather(1, chosen)
    return top / (top.sum(-1, keepdim=True) + epsilon) * factor, chosen, scores


@computes(
    "MoeInitRoutingV3(x, experts, scale, offset, unused int active, unused int capacity, unused int count, "
    "int drop_mode, int count_type, unused bool with_counts, int quant_mode, local, int index_type, "
    "out rows, out places, out counts, out scales)"
)
def _route(
    x: Tensor, experts: Tensor, scale: Tensor | None, count_type: int, quant_mode: int, local: list[int],
    rows: Tensor, scales: Tensor,
) -> Any:  # fmt: skip
    """Sorts the tokens of this rank's experts. A token that goes to another rank's gets the place -1."""
    require_dtype("the experts", experts, torch.int32)
    require(count_type in (0, 1), "its reference does not cover counts as pairs")
    require(quant_mode == -1 or (quant_mode == 1 and scale is None), "its reference covers no smoothing")
    if quant_mode == 1:
        x, scale = ref.dynamic_quant(x, None)
    (first, last), flat = local, experts.flatten()
    mine = ((first <= flat) & (flat < last)).nonzero()[:, 0]
    order = mine[flat[mine].argsort(stable=True)]
    rows[: len(order)] = x[order // experts.shape[1]]
    if scale is not None:
        scales[: len(order)] = scale[order // experts.shape[1]]
    places = torch.full_like(flat, -1).index_put_((order,), torch.arange(len(order), dtype=flat.dtype))
    counts = (flat[mine] - first).bincount(minlength=last - first)
    return None, places, counts if count_type else counts.cumsum(0), None


def _by_expert(groups: Tensor, list_type: int) -> list[tuple[int, slice]]:
    """Each expert that has rows, and those rows. A list of type 0 holds their ends, and one of 1 counts."""
    require_dtype("the group list", groups, torch.int64)
    spans = itertools.pairwise([0, *(groups.cumsum(0) if list_type else groups).tolist()])
    return [(expert, slice(start, end)) for expert, (start, end) in enumerate(spans) if start < end]


def _own(parts: list[Tensor] | Tensor, expert: int) -> Tensor:
    """An expert's part of one stacked tensor, or of a list."""
    return parts[0][expert] if isinstance(parts, list) and len(parts) == 1 else parts[expert]


def _times_four_bits(x: Tensor, packed: Tensor, scale: Tensor, assist: Tensor) -> Tensor:
    """The kernel multiplies each half of a byte by itself, and takes 8 off the lower to give it a sign.

    `assist` puts that back. The scales are the bits of fp32 numbers. Source: ops-transformer's pages.
    """
    require_dtype("x", x, torch.int8)
    require_dtype("the scale", scale, torch.int64)
    require(scale.numel() == 8 * packed.shape[-1], "its reference covers one scale for each column")
    pairs = packed.contiguous().view(torch.int8)
    weight = torch.stack([pairs << 4 >> 4, pairs >> 4], -1).flatten(-2)
    return ((x.double() - 8) @ weight.double()).float() * scale.int().view(torch.float32).flatten() + assist


_GROUPED = """xs, matrix nz table weights, bias, scale, offset, antiscale, antioffset, x_scale, groups,
    activation_in, activation_scale, activation_offset, unused int split, int group_type, int list_type,
    int activation, unused tuning"""


@computes(f"GroupedMatmulV5({_GROUPED}, out results, activation_out, scale_out)")
@computes(f"GroupedMatmulWeightNz({_GROUPED}, unused int group_size, out results, activation_out, scale_out)")
def _grouped_matmul(
    xs: list[Tensor], weights: list[Tensor], bias: Any, scale: Any, x_scale: Any, groups: Tensor,
    list_type: int, results: list[Tensor],
) -> None:  # fmt: skip
    (x,), (result,) = xs, results
    require_dtype("the weights", weights[0], x.dtype, torch.int32)
    for expert, rows in _by_expert(groups, list_type):
        if (weight := _own(weights, expert)).dtype == torch.int32:
            y = _times_four_bits(x[rows], weight, _own(scale, expert), _own(bias, expert))
        else:
            y = x[rows].double() @ weight.double() + (_own(bias, expert) if bias else 0)
            y = y * (_own(scale, expert) if scale else 1)
        result[rows] = y * (x_scale[0][rows, None] if x_scale else 1)


_SWIGLU = "x, nz table weights, bias, offset, scale, x_scale, groups"


@computes(f"GroupedMatmulSwigluQuantWeightNZ({_SWIGLU}, double limit, out y, out y_scale, unused y_offset)")
@computes(
    "GroupedMatmulSwigluQuantWeightNzV2(x, nz table weights, scale, assist, bias, x_scale, smooth, groups, "
    "int dequant_mode, unused int dtype, int quant_mode, int list_type, unused tuning, double limit, out y, "
    "out y_scale)"
)
def _grouped_swiglu_quant(
    x: Tensor, weights: Any, scale: Any, x_scale: Tensor, groups: Tensor, limit: float, y: Tensor,
    y_scale: Tensor, list_type: int = 0, assist: Any = None,
) -> None:  # fmt: skip
    require_dtype("x", x, torch.int8)
    for expert, rows in _by_expert(groups, list_type):
        require_dtype("the weights", weight := _own(weights, expert), torch.int8, torch.int32)
        if weight.dtype == torch.int32:
            wide = _times_four_bits(x[rows], weight, _own(scale, expert), _own(assist, expert))
        else:
            wide = (x[rows].double() @ weight.double()).float() * _own(scale, expert)
        gate, up = (wide * x_scale[rows, None]).chunk(2, -1)
        y[rows], y_scale[rows] = ref.dynamic_quant(ref.clamped_swiglu(gate, up, limit or torch.inf), None)


@computes("MoeTokenPermute(x, experts, unused int count, bool padded, out rows, out places)")
def _permute(x: Tensor, experts: Tensor) -> Any:
    order = experts.flatten().argsort(stable=True)
    return x[order // (experts.numel() // len(x))], order.argsort()


@computes("MoeTokenUnpermute(rows, places, weights, bool padded, unused shape, out result)")
def _unpermute(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    require_dtype("the places", places, torch.int32)
    weights = torch.ones(len(places), 1) if weights is None else weights
    places = places.long().view_as(weights)
    is_read = (weights != 0) & (places < len(rows))
    return (rows[places.where(is_read, 0)].float() * weights[..., None]).where(is_read[..., None], 0).sum(1)
