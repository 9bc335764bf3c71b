"""Configs of small models, which the null NPU runs with dummy weights."""

import json
from pathlib import Path
from typing import Any

_BASE = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 1024,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "rope_theta": 10000.0,
}
_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
_QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_attention_heads": 64, "num_key_value_heads": 8}
_OTHER_SIZES = {"rms_norm_eps": 2e-6, "num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 768}

MODELS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "qwen3": _QWEN3,
    "qwen3-w8a8": {**_QWEN3, "scheme": "W8A8"},
    "qwen3-w8a8-dynamic": {**_QWEN3, "scheme": "W8A8_DYNAMIC"},
    "qwen3-moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": 8,
        **_EXPERTS,
    },
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"},
    "gemma3": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 128,
        "sliding_window": 128,
        "tie_word_embeddings": True,
    },
    "deepseek-v3": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        **_EXPERTS,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "q_lora_rank": 256,
        "kv_lora_rank": 512,
        "num_key_value_heads": 4,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "head_dim": 64,
    },
    "llama-head-64": {**_LLAMA, "head_dim": 64},
    "qwen3-head-64": {**_QWEN3, "head_dim": 64},
    "qwen3-w8a8-other-sizes": {**_QWEN3, **_OTHER_SIZES, "scheme": "W8A8"},
    "qwen3-8b": {**_QWEN3, **_8B},
    "qwen3-8b-w8a8": {**_QWEN3, **_8B, "scheme": "W8A8"},
    "qwen3-32b": {**_QWEN3, **_32B},
    "qwen3-32b-w8a8": {**_QWEN3, **_32B, "scheme": "W8A8"},
}
OTHER_MODELS: dict[str, dict[str, Any]] = {
    "bert": {
        "architectures": ["BertModel"],
        "model_type": "bert",
        "hidden_act": "gelu",
        "num_key_value_heads": 4,
    },
    "mamba2": {
        "architectures": ["Mamba2ForCausalLM"],
        "model_type": "mamba2",
        "num_heads": 8,
        "n_groups": 1,
    },
    "qwen3-next": {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        **_EXPERTS,
        "num_experts": 8,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "shared_expert_intermediate_size": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
"""For workloads, and not for the table of launches: their layers are not all alike, or have no FULL graph."""
_LINEARS = [
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
]


_MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
_TEXT_ONLY = {"language_model_only": True}
FLEET: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": _MTP,
    "glm-4.7": _MTP,
    "gpt-oss-120b": {},
    "qwen3-235b-w8a8": {"quantization": "ascend", "tensor_parallel_size": 2, "enable_expert_parallel": True},
    "qwen3-32b": {},
    "qwen3-32b-w8a8": {"quantization": "ascend", "tensor_parallel_size": 4},
    "qwen3-vl-30b": _TEXT_ONLY,
    "qwen3.5-27b": _MTP | _TEXT_ONLY,
}
"""Models that people serve, with the engine arguments that they use. Their configs are in `fleet/`, with real
widths but few layers, few experts and a small vocabulary."""


def fleet_folder(name: str) -> Path:
    return Path(__file__).with_name("fleet") / name


def write_model(name: str, folder: Path, **changes: Any) -> Path:
    config = {**_BASE, **(MODELS | OTHER_MODELS)[name], **changes}
    folder.mkdir(parents=True, exist_ok=True)
    if scheme := config.pop("scheme", None):
        layers = range(config["num_hidden_layers"])
        described = {f"model.layers.{i}.{linear}.weight": scheme for i in layers for linear in _LINEARS}
        described |= {"model.embed_tokens.weight": "FLOAT", "lm_head.weight": "FLOAT"}
        (folder / "quant_model_description.json").write_text(json.dumps(described))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
