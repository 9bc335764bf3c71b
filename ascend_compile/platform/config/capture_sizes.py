"""Fits vLLM's capture sizes to the engine and the budget, before anything is captured."""

import dataclasses
import logging

from vllm.config import CUDAGraphMode

from ascend_compile.graph_capture.size_planner import Constraints, plan
from ascend_compile.platform import compat
from ascend_compile.platform.config.user_settings import user_settings
from ascend_compile.platform.vllm_types import VllmConfig

logger = logging.getLogger(__name__)


def fit_capture_sizes(
    vllm_config: VllmConfig, pieces: int, token_multiple: int, graph_limit: int | None, variants: int
) -> None:
    """Writes valid sizes into vLLM's config. `variants` is how many graphs each size needs for LoRA."""
    config, scheduler = vllm_config.compilation_config, vllm_config.scheduler_config
    request = user_settings(vllm_config)
    mode, length = config.cudagraph_mode, compat.query_length(vllm_config)
    if mode == CUDAGraphMode.NONE:
        return
    # Every pipeline stage must get the same sizes.
    if not pieces or vllm_config.parallel_config.pipeline_parallel_size > 1:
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
        graphs_per_decode_size=variants if mode.separate_routine() else 0,
        max_graphs=request.options.max_graphs or graph_limit,
        max_bytes=request.options.max_graph_bytes,
        bytes_per_token=activation_bytes_per_token(vllm_config),
    )
    if not compat.has_decode_sizes(config):  # each size then brings its decode graph with it
        each = limits.graphs_per_mixed_size + limits.graphs_per_decode_size
        limits = dataclasses.replace(limits, graphs_per_mixed_size=each, graphs_per_decode_size=0)
    result = plan(*compat.capture_sizes(config), limits)
    for message in (*result.reasons, *result.warnings):
        logger.warning("Capture sizes: %s", message)
    if result.reasons:
        compat.set_capture_sizes(vllm_config, result.mixed, result.decode)
        request.reasons |= {name: "; ".join(result.reasons) for name in request.config if "_capture_" in name}
        if per_mixed and not result.mixed:
            config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY if result.decode else CUDAGraphMode.NONE
            request.reasons["cudagraph_mode"] = "; ".join(result.warnings or result.reasons)
    elif result.warnings:
        request.reasons.setdefault("cudagraph_capture_sizes", "; ".join(result.warnings))


def activation_bytes_per_token(vllm_config: VllmConfig) -> int:
    """An estimate of a dense layer's peak: gate, up and their product, beside six rows of the hidden size."""
    model = vllm_config.model_config
    hidden = model.get_hidden_size()
    intermediate = getattr(model.hf_text_config, "intermediate_size", None)
    width = intermediate if isinstance(intermediate, int) else 4 * hidden
    return (6 * hidden + 3 * width // vllm_config.parallel_config.tensor_parallel_size) * model.dtype.itemsize
