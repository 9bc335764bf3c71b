"""Stands in for CANN's package `cann_ops_transformer`, for MiniMax's block-sparse attention and MegaMoE.

vllm-ascend asks this package what it has, and takes other paths for the rest, so it has no other names.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ascend_compile.standin import settings
from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.descriptors import Descriptor
from ascend_compile.standin.kernels.sparse_attention import attend_to_blocks, score_blocks
from ascend_compile.standin.packages.modules import add_package, launch


def install() -> None:
    add_package("cann_ops_transformer")
    ops = add_package("cann_ops_transformer.ops")
    context = add_package("cann_ops_transformer.ops.comm_context")
    context.CommContextManager = SimpleNamespace(_ensure_loaded=lambda: None)
    attention = msa_index_score, generic_block_sparse_attention, generic_block_sparse_attention_metadata
    for entry in *attention, get_symm_buffer_for_mega_moe, mega_moe:
        entry.__module__ = ops.__name__
        setattr(ops, entry.__name__, entry)


def get_symm_buffer_for_mega_moe(group: Any, experts: int, *sizes: Any, **how: Any) -> SimpleNamespace:
    return SimpleNamespace(local_experts=experts // group.size())


def mega_moe(
    x: Tensor, experts: Tensor, weights: Tensor, first: list[Tensor], second: list[Tensor], buffer: Any,
    activation: str = "swiglu", activation_clamp: Any = None, activation_params: Any = None, **more: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Dispatch, both matmuls and combine in one launch. It is counted, and has no reference."""
    require(not settings.computes(), "simulated NPU: mega_moe has no reference")
    y, counts = torch.empty_like(x), experts.new_empty(buffer.local_experts)
    # The clock takes one stack of experts for each matmul, where a kernel may be given a list.
    stacks = {
        name: Descriptor([buffer.local_experts, *w.shape[-2:]], [0, 0, 1], w.dtype, w.data_ptr())
        for name, w in (("first", first[0]), ("second", second[0]))
    }
    launch("aclnnMegaMoe", dict, stacks, x=x, **stacks, y=y)
    return y, counts


def msa_index_score(
    query: Tensor, key: Tensor, start_loc: Tensor, *, block_table: Tensor, atten_mask: Tensor | None,
    actual_seq_qlen: Tensor, actual_seq_klen: Tensor, layout_key: str, sparse_mode: int, init_blocks: int,
    local_blocks: int,
) -> Tensor:  # fmt: skip
    require(layout_key == "BBND", "null NPU: msa_index_score covers the layout BBND")
    width = -(-block_table.shape[1] // 16) * 16
    scores = query.new_empty(query.shape[1], len(query), width, dtype=torch.float32)
    launch(
        "aclnnMsaIndexScore", score_blocks, {"k", "blocks", "mask"}, q=query, k=key, blocks=block_table,
        mask=atten_mask, starts=actual_seq_qlen, lengths=actual_seq_klen, current=start_loc,
        sparse_mode=sparse_mode, first_blocks=init_blocks, local_blocks=local_blocks, scores=scores,
    )  # fmt: skip
    return scores


def generic_block_sparse_attention_metadata(
    chosen: Tensor, counts: Tensor, *sizes: Any, **how: Any
) -> Tensor:
    """It only divides the attention's work among the cores."""
    plan = counts.new_empty(1024)
    launch(
        "aclnnGenericBlockSparseAttentionMetadata",
        lambda plan, counts: plan.zero_(),
        (),
        plan=plan,
        counts=counts,
    )
    return plan


def generic_block_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, counts: Tensor, block_shape: list[int], *,
    metadata: Tensor, cu_seqlens_q: Tensor, seqused_kv: Tensor, block_table: Tensor, softmax_scale: float,
    softmax_precision: int, **how: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    plain = {
        "layout_q": "TND",
        "layout_kv": "PA_BBND",
        "mask_mode": 1,
        "quant_mode": 0,
        "return_softmax_lse": False,
    }
    require(how == plain or not settings.computes(), "the reference covers causal attention, not quantised")
    result = q.new_empty(q.shape, dtype=how.get("attention_out_dtype"))

    def attend(starts: Tensor, **given: Any) -> None:
        attend_to_blocks(ends=starts[1:], **given)

    launch(
        "aclnnGenericBlockSparseAttention", attend, {"k", "v", "blocks"}, q=q, k=k, v=v, chosen=chosen,
        counts=counts, blocks=block_table, starts=cu_seqlens_q, lengths=seqused_kv, scale=softmax_scale,
        result=result,
    )  # fmt: skip
    return result, None
