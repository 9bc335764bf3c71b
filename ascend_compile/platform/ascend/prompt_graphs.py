"""The rule `prompt_graphs`. vllm-ascend captures no more tokens than a decode step has, and we add sizes."""

import math
import os

from vllm.config import CUDAGraphMode

from ascend_compile.platform import compat
from ascend_compile.platform.config.capture_sizes import activation_bytes_per_token
from ascend_compile.platform.config.effective import choose_rules
from ascend_compile.platform.config.user_settings import user_settings
from ascend_compile.platform.vllm_types import VllmConfig
from ascend_compile.timing.chips import CHIPS, matmul_us
from ascend_compile.timing.machine import CPU_US
from ascend_compile.vendor.experts import MOST_DISPATCHED_TOKENS, dispatch_buffer_mib
from ascend_compile.vendor.limits import A2

_SIZES = 64, 128, 192, 256, 384, 512
_LAUNCHES_OF_A_LAYER, _WEIGHTS_OF_A_LAYER = 12, 18
"""The fewest launches, and the most weights that one token meets, in squares of the hidden size."""
_DEFAULT_BUFFER_MIB = 200
_A2_DISPATCHES_FROM_RANKS, _A2_DISPATCHES_UP_TO_EXPERTS = 16, 24


def add_sizes_for_prompts(vllm_config: VllmConfig, chip: str) -> None:
    config, request = vllm_config.compilation_config, user_settings(vllm_config)
    transfer, is_decided = vllm_config.kv_transfer_config, request.about_prompts or request.prompt_sizes
    if "prompt_graphs" not in choose_rules(request) or not config.cudagraph_mode or is_decided:
        return
    if config.cudagraph_mode == CUDAGraphMode.NONE or (transfer and transfer.kv_role == "kv_consumer"):
        return
    mixed, decode = compat.capture_sizes(config)
    has_mixed = config.cudagraph_mode.mixed_mode() != CUDAGraphMode.NONE
    most = min(_most_tokens_that_pay(vllm_config, chip), vllm_config.scheduler_config.max_num_batched_tokens)
    wanted = [size for size in _SIZES if max(mixed, default=0) * has_mixed < size <= most]
    if not has_mixed:
        obstacles = dict.fromkeys(wanted, "cudagraph_mode has none for them")
    elif request.names_sizes:
        obstacles = dict.fromkeys(wanted, "you chose the capture sizes")
    else:
        obstacles = {size: why for size in wanted if (why := _why_experts_forbid(vllm_config, chip, size))}
    if more := [size for size in wanted if size not in obstacles]:
        compat.set_capture_sizes(vllm_config, [*mixed, *more], decode)
        request.prompt_sizes, request.prompt_bytes = more, more[-1] * _bytes_per_token(vllm_config)
    if obstacles:
        above = f" and over {max([*mixed, *more], default=0)} tokens" * has_mixed
        request.about_prompts = (
            f"Steps with a prompt{above} run without a graph, because {obstacles[min(obstacles)]}"
        )


def _why_experts_forbid(vllm_config: VllmConfig, chip: str, tokens: int) -> str | None:
    """Every size that has a graph must fit the dispatch kernels, since all-to-all cannot be captured."""
    if not _dispatches(vllm_config, chip):
        return None
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    if parallel.enable_eplb or "eplb_config" in vllm_config.additional_config:
        return "the experts' load balancing makes the size of their dispatch buffer unknown to us"
    if (mine := math.ceil(tokens / parallel.tensor_parallel_size)) > MOST_DISPATCHED_TOKENS:
        return f"the experts' dispatch takes up to {MOST_DISPATCHED_TOKENS} tokens from each rank"
    picks = compat.experts_per_token(model) or model.get_num_experts()
    needed = dispatch_buffer_mib(chip, mine, model.get_num_experts(), picks, model.get_hidden_size())
    given = os.environ.get("HCCL_BUFFSIZE", "")
    if needed > (int(given) if given.isdecimal() else _DEFAULT_BUFFER_MIB):
        return f"the experts' dispatch of {tokens} tokens may need HCCL_BUFFSIZE={needed}"
    return None


def _dispatches(vllm_config: VllmConfig, chip: str) -> bool:
    """On an A2, vllm-ascend has few ranks, or ranks with many experts, gather all the tokens instead."""
    ranks, experts = compat.expert_ranks(vllm_config), vllm_config.model_config.get_num_experts()
    if chip == A2 and not vllm_config.additional_config.get("enable_fused_mc2"):
        return ranks >= _A2_DISPATCHES_FROM_RANKS and 0 < experts // ranks <= _A2_DISPATCHES_UP_TO_EXPERTS
    return ranks > 1 and experts > 0


def _most_tokens_that_pay(vllm_config: VllmConfig, chip: str) -> float:
    """Up to here, the device computes a padded layer sooner than Python could launch an unpadded one."""
    hidden, parallel = vllm_config.model_config.get_hidden_size(), vllm_config.parallel_config
    us_per_token = matmul_us(2 * _WEIGHTS_OF_A_LAYER * hidden**2 / parallel.tensor_parallel_size, CHIPS[chip])
    return _LAUNCHES_OF_A_LAYER * CPU_US["launch"] / us_per_token


def _bytes_per_token(vllm_config: VllmConfig) -> int:
    """A rank's experts have room for every pick of every replica's token, as an input and as a result."""
    model, replicas = vllm_config.model_config, vllm_config.parallel_config.data_parallel_size
    rows = 2 * replicas * compat.experts_per_token(model) if model.get_num_experts() else 0
    return activation_bytes_per_token(vllm_config) + rows * model.get_hidden_size() * model.dtype.itemsize
