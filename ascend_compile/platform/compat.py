"""All that we know of vLLM's versions. It tests for features where it can, and for ranges elsewhere."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from ascend_compile.platform import probe
from ascend_compile.platform.their_source import TheirSource
from ascend_compile.platform.vllm_types import CompilationConfig, Feature, ModelRunner, VllmConfig

OLDEST = {"ascend": (0, 23), "host": (0, 35)}
RUN_WITH = ("0.23.0", "0.30.0", "0.35.0")
"""The releases that the tests start engines on."""
_MOST_NAMED = 8


def obstacle(platform: str, version: str, copies: Path | None = None) -> str | None:
    """Says why we cannot work with this vLLM. A package in the folder `copies` hides the installed one."""
    if (line := _line(version)) and line < OLDEST[platform]:
        return (
            f"vLLM {version} is too old: the {platform} platform needs {_dotted(OLDEST[platform])} or later"
        )
    source = TheirSource(copies)
    parts = {Feature[platform.upper()], *_runners(platform, line, source)}
    missing = probe.missing(source, parts)
    return f"vLLM {version}, as installed, lacks {_listed(missing)}" if missing else None


def why_no_dynamo(copies: Path | None = None) -> str | None:
    """Says what this vLLM lacks of its torch.compile path. Graphs and their guards work without it."""
    missing = probe.missing(TheirSource(copies), {Feature.DYNAMO}, Feature.DYNAMO)
    return f"this vLLM has no {_listed(missing)}, so nothing can be compiled" if missing else None


def why_without(part: Feature, platform: str | None, copies: Path | None = None) -> str | None:
    """Says what this vLLM lacks for one part of serving that a server can do without."""
    runner = (
        Feature.FIRST_RUNNER
        if part in (Feature.FIRST_FUSION, Feature.FIRST_RECAPTURE)
        else Feature.SECOND_RUNNER
    )
    parts = {part, runner, Feature.ASCEND if platform == "ascend" else Feature.HOST}
    missing = probe.missing(TheirSource(copies), parts, part)
    return f"this vLLM has no {_listed(missing)}" if missing else None


def caution(version: str) -> str | None:
    if _line(version) in map(_line, RUN_WITH):
        return None
    return (
        f"ascend_compile has not been tested with vLLM {version}, but only with {', '.join(RUN_WITH)}. "
        "`ascend-compile verify` checks its results"
    )


def uses_first_runner(vllm_config: VllmConfig) -> bool:
    """Before there is a runner to ask. A vLLM that has only the second has no such switch."""
    return not getattr(vllm_config, "use_v2_model_runner", True)


def has_graph_managers(runner: ModelRunner) -> bool:
    """Whether this is vLLM's second model runner. The first keeps FULL graphs in a wrapper."""
    return hasattr(runner, "input_buffers")


def drafter(runner: ModelRunner) -> object:
    return runner.speculator if has_graph_managers(runner) else getattr(runner, "drafter", None)


def graphs_per_size_for_lora(runner: ModelRunner) -> int:
    cases = (
        runner.lora_capture_cases
        if has_graph_managers(runner)
        else runner.cudagraph_dispatcher._get_lora_cases()
    )
    return len(cases or [0])


def has_decode_sizes(compilation_config: CompilationConfig) -> bool:
    """Whether decode graphs have a list of sizes of their own."""
    return hasattr(compilation_config, "decode_cudagraph_capture_request_sizes")


def capture_sizes(config: CompilationConfig) -> tuple[list[int], list[int]]:
    """The tokens of the mixed graphs, and the requests of the decode graphs."""
    if not has_decode_sizes(config):
        return config.cudagraph_capture_sizes or [], []
    return (
        config.prefill_cudagraph_capture_token_sizes or [],
        config.decode_cudagraph_capture_request_sizes or [],
    )


def set_capture_sizes(vllm_config: VllmConfig, mixed: list[int], decode: list[int]) -> None:
    config = vllm_config.compilation_config
    if not has_decode_sizes(config):
        config.cudagraph_capture_sizes, config.max_cudagraph_capture_size = mixed, max(mixed, default=0)
        # This vLLM refuses a size to compile for if it would pad that size.
        sizes = config.compile_sizes or []
        config.compile_sizes = [n for n in sizes if n in mixed or n > config.max_cudagraph_capture_size]
        return
    config.prefill_cudagraph_capture_token_sizes = mixed
    config.decode_cudagraph_capture_request_sizes = decode
    config.max_prefill_cudagraph_capture_tokens = config.max_decode_cudagraph_capture_requests = None
    # vLLM derives the list of all sizes, a drafter's included, and refuses a list that it would not derive.
    lengths = vllm_config.get_decode_cudagraph_query_lens(query_length(vllm_config))
    vllm_config._split_cudagraph_capture_sizes(False, lengths)


def uses_breakable_graphs(compilation_config: CompilationConfig) -> bool:
    from vllm import envs

    return bool(getattr(compilation_config, "use_breakable_cudagraph", envs.VLLM_USE_BREAKABLE_CUDAGRAPH))


def query_length(vllm_config: VllmConfig) -> int:
    """The tokens of each request in a decode step."""
    return int(getattr(vllm_config, "uniform_decode_query_len", 1 + vllm_config.num_speculative_tokens))


def kv_bytes_per_token(vllm_config: VllmConfig) -> int:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    return int(2 * heads * model.get_head_size() * model.dtype.itemsize)


def expert_ranks(vllm_config: VllmConfig) -> int:
    """How many ranks share the experts of one layer."""
    parallel = vllm_config.parallel_config
    ranks = parallel.world_size_across_dp // parallel.pipeline_parallel_size
    return int(ranks) if parallel.enable_expert_parallel else 1


def experts_per_token(model_config: Any) -> int:
    if hasattr(model_config, "get_num_experts_per_tok"):
        return int(model_config.get_num_experts_per_tok())
    return int(getattr(model_config.hf_text_config, "num_experts_per_tok", 0))


def config_fields(compilation_config: CompilationConfig, names: Sequence[str]) -> list[str]:
    return [name for name in names if hasattr(compilation_config, name)]


def capture_pool(pool: object, vllm_config: VllmConfig) -> contextlib.AbstractContextManager[object]:
    """Tells vLLM's sleep mode and its collectives which pool is being captured into."""
    try:
        from vllm.compilation.cudagraph_pool import capture_pool
    except ImportError:
        return contextlib.nullcontext()
    return capture_pool(pool, vllm_config)


def _line(version: str) -> tuple[int, ...] | None:
    """The major and minor number. None for a build with no tags, which vLLM numbers 0.1.dev."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return None
    if parsed.is_devrelease and parsed.release < (0, 2):
        return None
    # Between two releases, the main branch is numbered as a patch of the earlier one.
    return parsed.major, parsed.minor + (parsed.is_devrelease and parsed.micro > 0)


def _dotted(line: tuple[int, ...]) -> str:
    return ".".join(map(str, line))


def _runners(platform: str, line: tuple[int, ...] | None, source: TheirSource) -> set[Feature]:
    """A vllm-ascend that has the first runner uses it. After 0.23, a variable may ask for the second."""
    if platform == "host" or not source.has("vllm_ascend.worker.model_runner_v1"):
        return {Feature.SECOND_RUNNER}
    is_asked = os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1" and line != (0, 23)
    return {Feature.FIRST_RUNNER, *([Feature.SECOND_RUNNER] if is_asked else [])}


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
