"""Fits vLLM's capture sizes to the engine and the budget, before anything is captured."""

import logging
from typing import Any

from vllm.config import CUDAGraphMode

from ascend_compile.graph_capture.sizes import Constraints, plan
from ascend_compile.platform.request import request_of

logger = logging.getLogger(__name__)


def fit_capture_sizes(
    vllm_config: Any, pieces: int, token_multiple: int, graph_limit: int | None, variants: int
) -> None:
    """`variants` is how many graphs each size needs for LoRA."""
    config, scheduler, request = (
        vllm_config.compilation_config,
        vllm_config.scheduler_config,
        request_of(vllm_config),
    )
    mode, length = config.cudagraph_mode, vllm_config.uniform_decode_query_len
    if mode == CUDAGraphMode.NONE:
        return
    if (
        not pieces or vllm_config.parallel_config.pipeline_parallel_size > 1
    ):  # every stage must get the same sizes
        pieces = vllm_config.model_config.get_total_num_hidden_layers() + 1
    per_mixed = {CUDAGraphMode.NONE: 0, CUDAGraphMode.FULL: 1, CUDAGraphMode.PIECEWISE: pieces}[
        mode.mixed_mode()
    ]
    limits = Constraints(
        max_tokens=scheduler.max_num_batched_tokens,
        max_requests=scheduler.max_num_seqs,
        query_length=length,
        token_multiple=token_multiple,
        graphs_per_mixed_size=per_mixed * variants,
        graphs_per_decode_size=mode.separate_routine() * variants,
        max_graphs=request.options.max_graphs or graph_limit,
        max_bytes=request.options.max_graph_bytes,
        bytes_per_token=_activation_bytes_per_token(vllm_config),
    )
    result = plan(
        config.prefill_cudagraph_capture_token_sizes, config.decode_cudagraph_capture_request_sizes, limits
    )
    for message in (*result.reasons, *result.warnings):
        logger.warning("Capture sizes: %s", message)
    if result.reasons:
        config.prefill_cudagraph_capture_token_sizes = result.mixed
        config.decode_cudagraph_capture_request_sizes = result.decode
        config.max_prefill_cudagraph_capture_tokens = max(result.mixed, default=0)
        config.max_decode_cudagraph_capture_requests = max(result.decode, default=0)
        config.cudagraph_capture_sizes = sorted(
            {*result.mixed, *(requests * length for requests in result.decode)}
        )
        config.max_cudagraph_capture_size = max(config.cudagraph_capture_sizes, default=0)
        request.reasons |= {name: "; ".join(result.reasons) for name in request.config if "_capture_" in name}
        if per_mixed and not result.mixed:
            config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY if result.decode else CUDAGraphMode.NONE
            request.reasons["cudagraph_mode"] = "; ".join(result.warnings or result.reasons)
    elif result.warnings:
        request.reasons.setdefault("cudagraph_capture_sizes", "; ".join(result.warnings))


def _activation_bytes_per_token(vllm_config: Any) -> int:
    """An estimate of a dense layer's peak: gate, up and their product, beside six rows of the hidden size."""
    model = vllm_config.model_config
    hidden = model.get_hidden_size()
    intermediate = getattr(model.hf_text_config, "intermediate_size", None)
    width = intermediate if isinstance(intermediate, int) else 4 * hidden
    return (6 * hidden + 3 * width // vllm_config.parallel_config.tensor_parallel_size) * model.dtype.itemsize
