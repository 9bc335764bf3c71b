"""Other people's measurements on Ascend hardware, which the time model answers to."""

from ascend_compile.timing.work import LaunchedTensor, Load


def _bf16(*sizes: int, is_table: bool = False) -> LaunchedTensor:
    return LaunchedTensor(sizes, 2, is_table)


_HIDDEN, _CHOICES = _bf16(12, 2048), LaunchedTensor((12, 8), 4)
_KEYS, _CACHE = _bf16(12, 4, 128), _bf16(3238, 128, 512, is_table=True)

LOAD = Load(12, 512, routed_tokens=96, experts=128, picks=8, expert_ranks=8)
"""The profile does not give the context."""
LAYER = [
    ("Matmul", [_HIDDEN, _bf16(5120, 2048), _bf16(12, 5120)], 25.2),
    ("triton:split_qkv_rmsnorm_rope_kernel", [_bf16(12, 5120), _bf16(12, 5120)], 11.5),
    ("ScatterPaKvCache", [_KEYS, _CACHE, _KEYS, _CACHE], 4.4),
    ("FusedInferAttentionScore", [_bf16(12, 32, 128), _CACHE, _CACHE], 48.0),
    ("Matmul", [_bf16(12, 4096), _bf16(2048, 4096), _HIDDEN], 21.0),
    ("AddRmsNormBias", [_HIDDEN, _HIDDEN, _bf16(2048), _HIDDEN, _HIDDEN], 4.1),
    ("Matmul", [_HIDDEN, _bf16(128, 2048), _bf16(12, 128)], 6.4),
    ("MoeGatingTopK", [_bf16(12, 128), _bf16(12, 8), _CHOICES, LaunchedTensor((12, 128), 4)], 7.1),
    ("MoeDistributeDispatchV2", [_HIDDEN, _CHOICES, _bf16(768, 2048)], 60.0),
    ("GroupedMatmul", [_bf16(768, 2048), _bf16(16, 2048, 1536), _bf16(768, 1536)], 75.5),
    ("SwiGlu", [_bf16(768, 1536), _bf16(768, 768)], 15.9),
    ("GroupedMatmul", [_bf16(768, 768), _bf16(16, 768, 2048), _bf16(768, 2048)], 38.0),
    ("Cast", [_bf16(12, 8), _CHOICES], 1.35),
    ("MoeDistributeCombineV2", [_bf16(768, 2048), _CHOICES, _HIDDEN], 33.0),
    ("Matmul", [_HIDDEN, _bf16(151936, 2048), _bf16(12, 151936)], 533.0),  # the LM head
]
"""Microseconds in layers 2 to 4 of Qwen3-30B-A3B, on one of 8 expert-parallel ranks with an A3's cores.

Source: kernel_details.csv in github.com/Azhu-c/zxavllm. Dispatch has its least time, as it waits for others.
"""
