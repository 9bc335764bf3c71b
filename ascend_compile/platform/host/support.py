"""What the host platform cannot do, refused before it can stop an engine."""

from typing import Any


def refuse_unsupported_engine(vllm_config: Any) -> None:
    model = vllm_config.model_config
    if model is None:
        return
    unsupported = {
        "mixture-of-experts models": model.is_moe,
        "multi-head latent attention": model.use_mla,
        "hybrid and attention-free models": model.is_hybrid or model.is_attention_free,
        "encoder-decoder models": model.is_encoder_decoder,
        "multimodal models": model.is_multimodal_model,
        "pooling models": model.runner_type == "pooling",
        "quantised weights": model.quantization,
        "a quantised KV cache": vllm_config.cache_config.cache_dtype.startswith(("fp8", "int", "nvfp4")),
        "sleep mode": model.enable_sleep_mode,
        "LoRA": vllm_config.lora_config,
        "speculative decoding": vllm_config.speculative_config,
        "more than one rank": vllm_config.parallel_config.world_size_across_dp > 1,
        "breakable graphs": vllm_config.compilation_config.use_breakable_cudagraph,
    }
    if found := [name for name, present in unsupported.items() if present]:
        raise ValueError(f"ascend_compile's host platform does not support {' or '.join(found)}")


def refuse_unsupported_request(inputs: Any, params: Any) -> None:
    pass
