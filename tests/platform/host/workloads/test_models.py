"""Decoders of each kind give transformers' tokens."""

import math

import pytest
import torch

from tests.support.engines import PROMPTS
from tests.support.workloads import DEEPSEEK, LEVELS, QWEN3_MOE, greedy, serve, slow
from tools.host import MOE_MODEL, expected_tokens, generate, write_tiny_model

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA3 = {
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 16,
}
LONG = [*PROMPTS[:2], list(range(100, 220))]
MAMBA2 = {
    "num_heads": 8,
    "state_size": 16,
    "n_groups": 1,
    "chunk_size": 16,
    "num_key_value_heads": ...,
    "intermediate_size": ...,
}
QWEN3_NEXT = {
    **QWEN3_MOE,
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


@LEVELS
@pytest.mark.parametrize(
    ("kind", "config"), [pytest.param("qwen3_moe", QWEN3_MOE, marks=slow), ("deepseek_v3", DEEPSEEK)]
)
def test_experts(tmp_path, level, kind, config):
    model = write_tiny_model(kind, tmp_path / "model", **config)
    served = serve(tmp_path, model, level)
    assert served.result == expected_tokens(model, PROMPTS, 6) and served.replayed(level)


@slow
@LEVELS
def test_real_experts(tmp_path, level):
    served = serve(tmp_path, MOE_MODEL, level, max_model_len=64, kv_cache_memory_bytes=32 << 20)
    assert served.result == expected_tokens(MOE_MODEL, PROMPTS, 6) and served.replayed(level)


def route_with_each_fill(llm):
    from vllm.forward_context import set_forward_context

    config = llm.llm_engine.vllm_config
    block = llm.llm_engine.model_executor.driver_worker.worker.get_model().model.layers[0].mlp
    real, results = torch.randn(5, 64), []
    for fill in math.nan, 0.0, 1e4:
        rows = torch.cat([real, torch.full((3, 64), fill)])
        with torch.inference_mode(), set_forward_context(None, config, num_tokens=8):
            _, experts = block.experts.router.select_experts(rows, block.gate(rows)[0])
            results.append((experts.tolist(), block(rows)[:5].tolist()))
    return results


@slow
def test_padded_rows_get_valid_experts_and_leave_the_real_rows_alone(tmp_path):
    model = write_tiny_model("qwen3_moe", tmp_path / "model", **QWEN3_MOE)
    results = serve(tmp_path, model, 3, route_with_each_fill).result
    assert all(len(set(row) & {0, 1, 2, 3}) == 2 for experts, _ in results for row in experts)
    assert results[0][1] == results[1][1] == results[2][1]


def to_the_models_maximum(llm):
    return greedy(llm), generate(llm, LONG, 8)


@slow
@LEVELS
@pytest.mark.parametrize(
    ("kind", "config"),
    [("qwen2", {"rope_parameters": YARN}), ("llama", {"rope_parameters": LLAMA3}), ("gemma3_text", GEMMA3)],
)
def test_scaled_rope_and_sliding_windows(tmp_path, level, kind, config):
    model = write_tiny_model(kind, tmp_path / "model", **config)
    served = serve(tmp_path, model, level, to_the_models_maximum, max_model_len=128)
    assert served.result == (expected_tokens(model, PROMPTS, 6), expected_tokens(model, LONG, 8))
    assert served.replayed(level)


def one_token_prompts_after_long_ones(llm):
    return generate(llm, PROMPTS, 3), [generate(llm, [[7]], 2) for _ in range(3)]


@slow
@LEVELS
@pytest.mark.parametrize(("kind", "config"), [("mamba2", MAMBA2), ("qwen3_next", QWEN3_NEXT)])
def test_hybrids(tmp_path, level, kind, config):
    model = write_tiny_model(kind, tmp_path / "model", **config)
    mode = {"cudagraph_mode": "FULL_DECODE_ONLY" if level else "NONE", "cudagraph_capture_sizes": [4]}
    served = serve(
        tmp_path,
        model,
        level,
        one_token_prompts_after_long_ones,
        compilation_config=mode,
        max_model_len=64,
        max_num_seqs=4,
        max_num_batched_tokens=64,
        enable_prefix_caching=False,
    )
    assert served.result == (expected_tokens(model, PROMPTS, 3), [expected_tokens(model, [[7]], 2)] * 3)
    assert served.replayed(level, "FULL")


@slow
@LEVELS
def test_async_scheduling(tmp_path, level, qwen3):
    served = serve(tmp_path, qwen3, level, async_scheduling=True)
    assert served.result == expected_tokens(qwen3, PROMPTS, 6) and served.replayed(level)
