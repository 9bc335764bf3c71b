"""The kernels of a mixture of experts: choosing experts, sorting tokens by them, and putting them back."""

from typing import Any

import torch
from torch import Tensor

from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.kernel import computes, require_dtype
from ascend_compile.standin.kernels.matmuls import matmul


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


@computes(
    "MoeInitRoutingV3(x, experts, scale, offset, unused int active, unused int capacity, unused int count, "
    "int drop_mode, int count_type, unused bool with_counts, int quant_mode=-1, local, int index_type, "
    "out rows, out places, out counts, out scales)"
)
def _route(x: Tensor, experts: Tensor, count_type: int, local: list[int], rows: Tensor) -> Any:
    """Sorts the tokens of this rank's experts. A token that goes to another rank's gets the place -1."""
    require_dtype("the experts", experts, torch.int32)
    require(count_type in (0, 1), "its reference does not cover counts as pairs")
    (first, last), flat = local, experts.flatten()
    mine = ((first <= flat) & (flat < last)).nonzero()[:, 0]
    order = mine[flat[mine].argsort(stable=True)]
    rows[: len(order)] = x[order // experts.shape[1]]
    places = torch.full_like(flat, -1).index_put_((order,), torch.arange(len(order), dtype=flat.dtype))
    counts = (flat[mine] - first).bincount(minlength=last - first)
    return None, places, counts if count_type else counts.cumsum(0), None


@computes(
    "GroupedMatmulV5(xs, matrix table weights, bias, scale, offset, antiscale, antioffset, x_scale, groups, "
    "activation_in, activation_scale, activation_offset, unused int split, int group_type, int list_type, "
    "int activation, unused tuning, out results, activation_out, scale_out)"
)
def _grouped_matmul(
    xs: list[Tensor], weights: list[Tensor], groups: Tensor, list_type: int, results: Any
) -> None:
    require_dtype("the group list", groups, torch.int64)
    (x,), (result,), ends = xs, results, (groups.cumsum(0) if list_type else groups).tolist()
    for weight, start, end in zip(
        weights[0] if len(weights) == 1 else weights, [0, *ends], ends, strict=False
    ):
        if start < end:
            result[start:end] = matmul(x[start:end], weight)


@computes("MoeTokenUnpermute(rows, places, weights, bool padded, unused shape, out result)")
def _unpermute(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    require_dtype("the places", places, torch.int32)
    places = places.long().view_as(weights)
    is_read = (weights != 0) & (places < len(rows))
    return (rows[places.where(is_read, 0)].float() * weights[..., None]).where(is_read[..., None], 0).sum(1)
