"""All that we know of vLLM's versions. It tests for features where it can, and for ranges elsewhere."""

import ast
import contextlib
import importlib.util
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from ascend_compile.platform.vllm_types import CompilationConfig, ModelRunner, VllmConfig

OLDEST = {"ascend": (0, 23), "host": (0, 35)}
NEWEST = (0, 35)
RUN_WITH = ("0.23.0", "0.35.0")
"""The releases that the tests start engines on."""
_SERVING = {"ascend": ("", "config", "graphs", "ascend"), "host": ("", "config", "graphs", "host")}
"""The folders that serving loads, apart from the Dynamo adapter."""


def obstacle(platform: str, version: str, package: Path | None = None) -> str | None:
    """Says why we cannot work with this vLLM, whose source is in `package`."""
    if (line := _line(version)) and line < OLDEST[platform]:
        return (
            f"vLLM {version} is too old: the {platform} platform needs {_dotted(OLDEST[platform])} or later"
        )
    missing = list(_missing_imports(_SERVING[platform], package or _installed()))
    return f"vLLM {version} lacks {', '.join(missing[:3])}" if missing else None


def why_no_dynamo(package: Path | None = None) -> str | None:
    """Says what this vLLM lacks of its torch.compile path. Graphs and their guards work without it."""
    missing = next(_missing_imports(["dynamo"], package or _installed()), None)
    return missing and f"this vLLM has no {missing}, so nothing can be compiled"


def caution(version: str) -> str | None:
    if (line := _line(version)) and line <= NEWEST:
        return None
    return (
        f"vLLM {version} is {'newer than' if line else 'not numbered like'} the releases that ascend_compile "
        f"was tested with, up to {_dotted(NEWEST)}. `ascend-compile verify` checks its results"
    )


def has_graph_managers(runner: ModelRunner) -> bool:
    """Whether this is vLLM's second model runner. The first keeps FULL graphs in a wrapper."""
    return hasattr(runner, "input_buffers")


def drafter(runner: ModelRunner) -> Any:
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


def set_capture_sizes(config: CompilationConfig, mixed: list[int], decode: list[int], length: int) -> None:
    if has_decode_sizes(config):
        config.prefill_cudagraph_capture_token_sizes = mixed
        config.decode_cudagraph_capture_request_sizes = decode
        config.max_prefill_cudagraph_capture_tokens = max(mixed, default=0)
        config.max_decode_cudagraph_capture_requests = max(decode, default=0)
    config.cudagraph_capture_sizes = sorted({*mixed, *(requests * length for requests in decode)})
    config.max_cudagraph_capture_size = max(config.cudagraph_capture_sizes, default=0)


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


def experts_per_token(model_config: Any) -> int:
    if hasattr(model_config, "get_num_experts_per_tok"):
        return int(model_config.get_num_experts_per_tok())
    return int(getattr(model_config.hf_text_config, "num_experts_per_tok", 0))


def config_fields(compilation_config: CompilationConfig, names: Sequence[str]) -> list[str]:
    return [name for name in names if hasattr(compilation_config, name)]


def capture_pool(pool: Any, vllm_config: VllmConfig) -> contextlib.AbstractContextManager[Any]:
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


def _installed() -> Path:
    spec = importlib.util.find_spec("vllm")
    assert spec and spec.origin
    return Path(spec.origin).parent


def _missing_imports(folders: Sequence[str], package: Path) -> Iterator[str]:
    """The names that these folders' modules import as they load, and that vLLM lacks.

    We read vLLM's source, because a plugin loads before it is safe to import.
    """
    modules = (path for folder in folders for path in sorted((Path(__file__).parent / folder).glob("*.py")))
    for ours in (path for path in modules if path.stem != "inductor"):  # only the host's baseline loads that
        for node in ast.parse(ours.read_bytes()).body:
            if not isinstance(node, ast.ImportFrom) or not str(node.module).startswith("vllm."):
                continue
            stem = package.joinpath(*str(node.module).split(".")[1:])
            text = b"".join(
                path.read_bytes() for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.exists()
            )
            for name in (alias.name for alias in node.names):
                if not (re.search(rf"\b{name}\b|import \*".encode(), text) or (stem / f"{name}.py").exists()):
                    yield f"{node.module}.{name}"
