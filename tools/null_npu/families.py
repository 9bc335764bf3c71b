"""The models that vllm-ascend maintains today, each at its real size and at a size that the simulator serves.

The real sizes are those of the public configs, as ai-dynamo/aiconfigurator copies them.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Config = dict[str, Any]
_SMALL: Config = {"hidden_size": 512, "vocab_size": 1024, "max_position_embeddings": 1024}


def _text(layers: int, hidden: int, heads: int, kv_heads: int, vocabulary: int, **others: Any) -> Config:
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    usual = {"dtype": "bfloat16", "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
    tokens = {
        "vocab_size": vocabulary,
        "max_position_embeddings": 1 << 20,
        "bos_token_id": 2,
        "eos_token_id": 1,
    }
    return {"num_hidden_layers": layers, **sizes, **usual, **tokens, **others}


def _deepseek_v4(layers: int) -> Config:
    yarn = {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    }
    return _text(
        layers, 4096, 64, 1, 129280, architectures=["DeepseekV4ForCausalLM"], model_type="deepseek_v4",
        head_dim=512, qk_rope_head_dim=64, q_lora_rank=1024, o_lora_rank=1024, o_groups=8, sliding_window=128,
        compress_ratios=[0, 0, *([4, 128] * layers)[: layers - 2], 0, 0, 0], compress_rope_theta=160000,
        rope_theta=10000, rope_scaling=yarn, index_head_dim=128, index_n_heads=64, index_topk=512,
        hc_mult=4, hc_eps=1e-6, hc_sinkhorn_iters=20,
        n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=6, moe_intermediate_size=2048,
        num_hash_layers=min(3, layers // 2), norm_topk_prob=True, routed_scaling_factor=1.5,
        swiglu_limit=10.0, scoring_func="sqrtsoftplus", topk_method="noaux_tc", num_nextn_predict_layers=1,
        dspark_block_size=5, dspark_markov_rank=256, dspark_noise_token_id=128799,
        dspark_target_layer_ids=[layers - 3, layers - 2, layers - 1],
    )  # fmt: skip


def _glm_5(layers: int) -> Config:
    dense = 3 if layers > 8 else 1
    return _text(
        layers, 6144, 64, 64, 154880, architectures=["GlmMoeDsaForCausalLM"], model_type="glm_moe_dsa",
        rms_norm_eps=1e-5, intermediate_size=12288, head_dim=192, q_lora_rank=2048, kv_lora_rank=512,
        qk_head_dim=256, qk_nope_head_dim=192, qk_rope_head_dim=64, v_head_dim=256, rope_interleave=True,
        rope_parameters={"rope_type": "default", "rope_theta": 8000000},
        index_head_dim=128, index_n_heads=32, index_topk=2048, index_topk_freq=4,
        indexer_rope_interleave=True, index_skip_topk_offset=dense, index_share_for_mtp_iteration=True,
        indexer_types=["shared" if i >= dense and (i - dense) % 4 < 3 else "full" for i in range(layers)],
        first_k_dense_replace=dense, mlp_layer_types=["dense"] * dense + ["sparse"] * (layers - dense),
        n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048,
        n_group=1, topk_group=1, norm_topk_prob=True, routed_scaling_factor=2.5, scoring_func="sigmoid",
        topk_method="noaux_tc", moe_layer_freq=1, moe_router_dtype="float32", num_nextn_predict_layers=1,
    )  # fmt: skip


def _kimi_k3(layers: int) -> Config:
    full = sorted({*range(4, layers, 4), layers})
    linear = {
        "full_attn_layers": full, "kda_layers": [i for i in range(1, layers) if i not in full],
        "head_dim": 128, "num_heads": 96 if layers > 8 else 4, "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0, "use_full_rank_gate": True,
    }  # fmt: skip
    return _text(
        layers, 7168, 96, 96, 163840, architectures=["KimiLinearForCausalLM"], model_type="kimi_linear",
        rms_norm_eps=1e-5, hidden_act="situ", activation_situ_beta=4.0, activation_situ_linear_beta=25.0,
        intermediate_size=33792, attn_res_block_size=12, linear_attn_config=linear, q_lora_rank=1536,
        kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, mla_use_nope=True,
        mla_use_output_gate=True, first_k_dense_replace=1, moe_layer_freq=1, num_experts=896,
        num_experts_per_token=16, num_shared_experts=2, moe_intermediate_size=3072,
        routed_expert_hidden_size=3584, latent_moe_use_norm=True, moe_renormalize=True,
        moe_router_activation_func="sigmoid", num_expert_group=1, topk_group=1, use_grouped_topk=True,
        topk_method="noaux_tc", routed_scaling_factor=1.0, num_nextn_predict_layers=0, pad_token_id=0,
    )  # fmt: skip


def _minimax_m3(layers: int) -> Config:
    dense = 3 if layers > 8 else 1
    later = [0] * dense + [1] * (layers - dense)
    sparse = {
        "use_sparse_attention": True, "sparse_attention_freq": later, "sparse_disable_index_value": later,
        "sparse_block_size": 128, "sparse_index_dim": 128, "sparse_num_index_heads": 4 if layers > 8 else 2,
        "sparse_topk_blocks": 16, "sparse_init_block": 0, "sparse_local_block": 1, "sparse_score_type": "max",
    }  # fmt: skip
    text = _text(
        layers, 6144, 64, 4, 200064, architectures=["MiniMaxM3SparseForCausalLM"], head_dim=128,
        rotary_dim=64, partial_rotary_factor=0.5, rope_theta=5000000, use_qk_norm=True,
        qk_norm_type="per_head", use_gemma_norm=True, attention_output_gate=False,
        sparse_attention_config=sparse, hidden_act="swigluoai", swiglu_alpha=1.702, swiglu_limit=7.0,
        dense_intermediate_size=12288, intermediate_size=3072, shared_intermediate_size=3072,
        moe_layer_freq=later, num_local_experts=128, num_experts_per_tok=4, n_shared_experts=1,
        routed_scaling_factor=2.0, scoring_func="sigmoid", use_routing_bias=True,
    )  # fmt: skip
    return {"architectures": text["architectures"], "model_type": "minimax_m3_vl", "text_config": text}


def _with_qwens_vision(architecture: str, kind: str, text: Config, deepstack: list[int]) -> Config:
    vision = {
        "model_type": kind, "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
        "patch_size": 16, "deepstack_visual_indexes": deepstack, "out_hidden_size": text["hidden_size"],
    }  # fmt: skip
    parts = {"text_config": {**text, "model_type": f"{kind}_text"}, "vision_config": vision}
    return {"architectures": [architecture], "model_type": kind, "tie_word_embeddings": False, **parts}


def _qwen3_5(layers: int, hidden: int, heads: int, kv_heads: int, value_heads: int, **mlp: int) -> Config:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = _text(
        layers, hidden, heads, kv_heads, 248320, head_dim=256, attn_output_gate=True,
        full_attention_interval=4,
        layer_types=["linear_attention" if (layers - 1 - i) % 4 else "full_attention" for i in range(layers)],
        linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_value_head_dim=128, linear_num_key_heads=16,
        linear_num_value_heads=value_heads, mamba_ssm_dtype="float32", mtp_num_hidden_layers=1, **mlp,
        rope_parameters={**rope, "mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    )  # fmt: skip
    if "num_experts" in mlp:
        return _with_qwens_vision("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", text, [])
    return _with_qwens_vision("Qwen3_5ForConditionalGeneration", "qwen3_5", text, [])


def _experts(count: int, picked: int, size: int) -> dict[str, int]:
    sizes = {"moe_intermediate_size": size, "shared_expert_intermediate_size": size}
    return {"num_experts": count, "num_experts_per_tok": picked, **sizes}


def _qwen3_vl(layers: int) -> Config:
    rope = {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_interleaved": True,
        "mrope_section": [24, 20, 20],
    }
    text = _text(
        layers, 2048, 32, 4, 151936, head_dim=128, intermediate_size=6144, rope_parameters=rope,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
        decoder_sparse_step=1,
    )  # fmt: skip
    return _with_qwens_vision("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", text, [8, 16, 24])


def _gemma_4(layers: int) -> Config:
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    }
    text = _text(
        layers, 5376, 32, 16, 262144, model_type="gemma4_text",
        layer_types=["sliding_attention" if i % 6 else "full_attention" for i in reversed(range(layers))],
        head_dim=256, global_head_dim=512, num_global_key_value_heads=4, attention_k_eq_v=True,
        sliding_window=1024, rope_parameters=rope, intermediate_size=21504, hidden_size_per_layer_input=0,
        hidden_activation="gelu_pytorch_tanh", final_logit_softcapping=30.0, tie_word_embeddings=True,
    )  # fmt: skip
    vision = {"model_type": "gemma4_vision", "num_hidden_layers": 1}  # no step of text runs it
    whole = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "audio_config": None,
    }
    return {**whole, "text_config": text, "vision_config": vision, "tie_word_embeddings": True}


@dataclass(frozen=True)
class Family:
    """`config` takes the number of layers. `small` changes its text model for the simulator."""

    title: str
    config: Callable[[int], Config]
    layers: int
    small: Config = field(default_factory=dict)

    def real(self) -> Config:
        return self.config(self.layers)

    def shrunk(self, **changes: Any) -> Config:
        changes = {**_SMALL, "num_hidden_layers": 3, "num_attention_heads": 4, **self.small, **changes}
        config = self.config(changes["num_hidden_layers"])
        config.get("text_config", config).update(changes)
        if "depth" in (vision := config.get("vision_config", {})):
            vision.update(
                depth=2, hidden_size=128, intermediate_size=64, num_heads=2, num_position_embeddings=16
            )
            vision.update(
                out_hidden_size=512, deepstack_visual_indexes=[0] * bool(vision["deepstack_visual_indexes"])
            )
        return config


_FEW_EXPERTS: Config = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
_FEW_HEADS: Config = {"num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
FAMILIES = {
    "deepseek-v4": Family("DeepSeek-V4-Flash", _deepseek_v4, 43, {
        **_FEW_EXPERTS, "n_routed_experts": 8, "num_hidden_layers": 4, "q_lora_rank": 256, "o_lora_rank": 128,
        "o_groups": 2, "dspark_noise_token_id": 1000, "swiglu_limit": 1.5,
    }),
    "glm-5.2": Family("GLM-5.2", _glm_5, 78, {
        **_FEW_EXPERTS, "n_routed_experts": 8, "num_key_value_heads": 4, "intermediate_size": 512,
        "q_lora_rank": 256,
    }),
    "kimi-k3": Family("Kimi-K3", _kimi_k3, 93, {
        "num_experts": 8, "num_experts_per_token": 2, "moe_intermediate_size": 256, "num_key_value_heads": 4,
        "routed_expert_hidden_size": 256, "intermediate_size": 512, "q_lora_rank": 256,
        "attn_res_block_size": 2,
    }),
    "minimax-m3": Family("MiniMax-M3", _minimax_m3, 60, {
        "num_local_experts": 8, "num_experts_per_tok": 2, "num_key_value_heads": 2, "intermediate_size": 256,
        "shared_intermediate_size": 256, "dense_intermediate_size": 512, "swiglu_limit": 1.5,
    }),
    "qwen3.6-27b": Family(
        "Qwen3.6-27B", lambda layers: _qwen3_5(layers, 5120, 24, 4, 48, intermediate_size=17408), 64,
        {**_FEW_HEADS, "intermediate_size": 512},
    ),
    "qwen3.6-35b": Family(
        "Qwen3.6-35B-A3B", lambda layers: _qwen3_5(layers, 2048, 16, 2, 32, **_experts(256, 8, 512)), 40,
        {**_FEW_HEADS, **_experts(8, 2, 256)},
    ),
    "qwen3.5-397b": Family(
        "Qwen3.5-397B-A17B", lambda layers: _qwen3_5(layers, 4096, 32, 2, 64, **_experts(512, 10, 1024)), 60
    ),
    "qwen3-vl": Family(
        "Qwen3-VL-30B-A3B", _qwen3_vl, 48, {**_FEW_EXPERTS, "num_experts": 8, "num_key_value_heads": 2}
    ),
    "gemma-4": Family("Gemma 4 31B", _gemma_4, 60, {
        "num_key_value_heads": 2, "num_global_key_value_heads": 1, "intermediate_size": 512,
    }),
}  # fmt: skip


def write_config(config: Config, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
