"""The host device's paged attention, as a vLLM backend."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from ascend_compile.devices.host.attention import attend, write_kv
from ascend_compile.devices.host.native import FLOATS


@dataclass
class HostMetadata:
    """Views of the runner's own buffers, so that a replay sees each step's values."""

    table: Tensor
    lengths: Tensor
    starts: Tensor


class HostMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # abstract in the base, though it has a body

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> HostMetadata:
        common = common_attn_metadata
        return HostMetadata(common.block_table_tensor, common.seq_lens, common.query_start_loc)


class HostAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        features = {
            "ALiBi": alibi_slopes,
            f"{attn_type} attention": attn_type != AttentionType.DECODER or None,
            **extras,
        }
        if found := [name for name, value in features.items() if value is not None and name != "layer_idx"]:
            raise ValueError(f"ascend_compile's host attention does not support {' or '.join(found)}")
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = (
            num_heads,
            num_kv_heads,
            head_size,
            float(scale),
        )
        self.kv_cache_dtype = kv_cache_dtype
        self._window, self._cap = sliding_window or 0, float(logits_soft_cap or 0)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        write_kv(kv_cache.transpose(1, 2), key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: HostMetadata | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if attn_metadata is None:  # a run that only compiles
            return output.zero_()
        batch = attn_metadata.table, attn_metadata.lengths, attn_metadata.starts
        attend(output, query, kv_cache.transpose(1, 2), *batch, self.scale, self._window, self._cap)
        return output


class HostAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOATS)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[HostAttention]:
        return HostAttention

    @staticmethod
    def get_builder_cls() -> type[HostMetadataBuilder]:
        return HostMetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)
