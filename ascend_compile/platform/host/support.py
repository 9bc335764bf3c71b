"""What the host platform cannot do, refused before it can stop an engine."""

from ascend_compile.platform.vllm_types import VllmConfig


def refuse_unsupported_engine(vllm_config: VllmConfig) -> None:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if model is None:
        return
    unsupported = {
        "encoder-decoder models": model.is_encoder_decoder,
        "quantised weights": model.quantization,
        "a quantised KV cache": vllm_config.cache_config.cache_dtype.startswith(("fp8", "int", "nvfp4")),
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
    }
    if found := [name for name, present in unsupported.items() if present]:
        raise ValueError(f"ascend_compile's host platform does not support {' or '.join(found)}")
