"""The host device's attention, as vLLM backends."""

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
    MLAAttentionImpl,
)
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges
from vllm.v1.kv_cache_layout import KVCacheLayout

from ascend_compile.devices.host.attention import attend, write_kv
from ascend_compile.devices.host.native import FLOATS
from ascend_compile.platform.vllm_types import VllmConfig

_TYPES = (AttentionType.DECODER, AttentionType.ENCODER_ONLY)


@dataclass
class HostMetadata:
    """Views of buffers that stay in place, so that a replay sees each step's values."""

    table: Tensor
    lengths: Tensor
    starts: Tensor
    spans: Tensor | None
    # vLLM's latent attention reads these. Every token takes its decode path.
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    decode: bool = True


class HostMetadataBuilder(AttentionMetadataBuilder):
    """Points the metadata at the runner's own buffers."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: object, layer_names: list[str], vllm_config: VllmConfig, device: object
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._spans = (
            torch.empty(tokens, 2, dtype=torch.int32) if vllm_config.model_config.is_mm_prefix_lm else None
        )

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> HostMetadata:
        common = common_attn_metadata
        if self._spans is not None:
            spans = self._spans.fill_(-1).numpy()
            fill_mm_prefix_query_ranges(
                spans, common.mm_req_doc_ranges, common.query_start_loc, common.seq_lens
            )
        batch = common.block_table_tensor, common.seq_lens, common.query_start_loc, self._spans
        return HostMetadata(*batch, common.num_actual_tokens, common.num_actual_tokens, common.num_reqs)


class HostAttention(AttentionImpl):
    """Paged attention, by our C kernel."""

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
        **extras: object,
    ) -> None:
        features = {
            "ALiBi": alibi_slopes,
            f"{attn_type} attention": attn_type not in _TYPES or None,
            **extras,
        }
        if found := [name for name, value in features.items() if value is not None and name != "layer_idx"]:
            raise ValueError(f"ascend_compile's host attention does not support {' or '.join(found)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._window, self._cap = sliding_window or 0, float(logits_soft_cap or 0)
        self._is_cached = attn_type == AttentionType.DECODER

    def do_kv_cache_update(
        self, layer: object, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._is_cached:
            write_kv(kv_cache.transpose(1, 2), key, value, slot_mapping)

    def forward(
        self,
        layer: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: HostMetadata | None,
        output: Tensor,
        **_: object,
    ) -> Tensor:
        if (batch := attn_metadata) is None:  # a run that only compiles
            return output.zero_()
        entries: tuple[Tensor | None, ...]
        if self._is_cached:
            entries = *kv_cache.transpose(1, 2).tensor_split([self.head_size], -1), batch.table
        else:
            entries = key[None], value[None], None
        how = self.scale, self._window, self._cap
        attend(output, query, *entries, batch.lengths, batch.starts, batch.spans, *how)
        return output


class HostLatentAttention(MLAAttentionImpl):
    """One cache entry is the key of every head, and its latent part is their value."""

    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_lora_rank: int,
        kv_cache_dtype: str,
        **_: object,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_lora_rank, self.kv_cache_dtype = kv_lora_rank, kv_cache_dtype

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        *_: object,
        **__: object,
    ) -> None:
        if kv_cache.numel():
            write_kv(self._one_head(kv_cache), kv_c_normed[:, None], k_pe, slot_mapping)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: HostMetadata, layer: object
    ) -> tuple[Tensor, None]:
        batch, keys = attn_metadata, self._one_head(kv_c_and_k_pe_cache)
        query = torch.cat(q, -1) if isinstance(q, tuple) else q
        out, values = query.new_empty(*query.shape[:2], self.kv_lora_rank), keys[..., : self.kv_lora_rank]
        positions = batch.table, batch.lengths, batch.starts, None
        attend(out, query.contiguous(), keys, values, *positions, self.scale, 0, 0)
        return out, None

    def _one_head(self, kv_cache: Tensor) -> Tensor:
        return kv_cache.view(len(kv_cache), -1, 1, self.head_size)


class HostAttentionBackend(AttentionBackend):
    """Describes `HostAttention` and its cache to vLLM."""

    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOATS)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return HostAttention

    @staticmethod
    def get_builder_cls() -> type[HostMetadataBuilder]:
        return HostMetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in _TYPES

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class HostLatentBackend(HostAttentionBackend):
    """The same for latent attention."""

    @staticmethod
    def get_impl_cls() -> type:
        return HostLatentAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True
