"""What the user asked for, kept before levels and platforms change it, and carried to the workers."""

import copy
import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.options import Options
from ascend_compile.platform import compat
from ascend_compile.platform.patching import patch
from ascend_compile.platform.vllm_types import VllmConfig

# vLLM takes these classes by name.
COMPILER = "ascend_compile.platform.dynamo.adapter.AscendCompiler"
PASS_MANAGER = "ascend_compile.platform.dynamo.adapter.PassManager"
GRAPH_WRAPPER = "ascend_compile.platform.graphs.piecewise.PiecewiseGraphs"
WORKERS = "ascend_compile.platform.worker"

FIELDS = (
    "mode",
    "backend",
    "cudagraph_mode",
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "decode_cudagraph_capture_request_sizes",
    "compile_sizes",
    "splitting_ops",
    "use_inductor_graph_partition",
    "debug_dump_path",
    "cache_dir",
)
# If these stayed on, vLLM would change its splitting ops and custom ops for passes that cannot run here.
_FOR_OTHER_DEVICES = (
    "enable_qk_norm_rope_fusion",
    "fuse_act_padding",
    "fuse_attn_quant",
    "fuse_mla_dual_rms_norm",
    "fuse_qk_norm_rope_kvcache",
    "fuse_rope_kvcache",
    "fuse_rope_kvcache_cat_mla",
)


@dataclass
class UserSettings:
    """The settings as the user gave them, and our reasons for changing any."""

    options: Options
    given_options: dict[str, object]
    config: dict[str, Any]
    """Fields of CompilationConfig; None where the user said nothing."""
    pass_config: dict[str, Any]
    ascend_config: dict[str, object]
    names_sizes: bool = False
    """Whether the user chose capture sizes, or a limit on them."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why we changed a setting."""
    prompt_sizes: list[int] = field(default_factory=list)
    prompt_bytes: int = 0
    """The sizes that we added for steps with a prompt, and an estimate of their memory."""
    about_prompts: str | None = None
    """Says which steps with a prompt have no graph, and why."""


def user_settings(vllm_config: VllmConfig) -> UserSettings:
    """The user's settings. They are read at the first call, since vLLM's hooks later change the config."""
    config = vllm_config.compilation_config
    if not hasattr(config, "ascend_compile_request"):
        given = config.inductor_compile_config.get("ascend_compile", {})
        options = Options.parse(given, catalogue().levels)
        if getattr(vllm_config.model_config, "enforce_eager", False):
            options = dataclasses.replace(options, level=0)
        elif given.get("level") is None:
            options = dataclasses.replace(options, level=int(vllm_config.optimization_level))
        asked = {name: copy.copy(getattr(config, name)) for name in compat.config_fields(config, FIELDS)}
        asked["cache_dir"] = asked["cache_dir"] or None
        if asked["backend"] not in ("inductor", "eager"):  # vLLM has filled in the platform's
            asked["backend"] = None
        passes = {name: value for name, value in vars(config.pass_config).items() if isinstance(value, bool)}
        additional = vllm_config.additional_config if isinstance(vllm_config.additional_config, dict) else {}
        ascend = dict(additional.get("ascend_compilation_config") or {})
        sizes = (value for name, value in vars(config).items() if "cudagraph_capture_" in name)
        config.ascend_compile_request = UserSettings(options, dict(given), asked, passes, ascend, any(sizes))
    return config.ascend_compile_request


def use_our_compiler(vllm_config: VllmConfig) -> None:
    """Makes us the config's compiler. It must run before vLLM applies the level's defaults."""
    from vllm.config import CompilationMode

    config, request = vllm_config.compilation_config, user_settings(vllm_config)
    for name in compat.config_fields(config.pass_config, _FOR_OTHER_DEVICES):
        if getattr(config.pass_config, name):
            setattr(config.pass_config, name, False)
    if request.config["backend"]:
        config.inductor_compile_config.pop("ascend_compile", None)  # Inductor rejects unknown keys
        return
    compiles = vllm_config.optimization_level if config.mode is None else config.mode
    if compiles and (reason := compat.why_no_dynamo()):
        request.reasons["mode"], config.mode = reason, CompilationMode.NONE
    config.backend = COMPILER  # part of vLLM's own cache key
    if config.mode in (CompilationMode.STOCK_TORCH_COMPILE, CompilationMode.DYNAMO_TRACE_ONCE):
        request.reasons["mode"] = "vLLM calls a platform's compiler in VLLM_COMPILE mode only"
        config.mode = CompilationMode.VLLM_COMPILE
    if config.use_inductor_graph_partition:
        request.reasons["use_inductor_graph_partition"] = "only Inductor partitions graphs itself"
        config.use_inductor_graph_partition = False
    if config.ir_enable_torch_wrap is None:  # without it, vLLM's norms and RoPE reach us in pieces
        by_level = vllm_config.optimization_level > 0 and config.mode is None
        config.ir_enable_torch_wrap = by_level or config.mode == CompilationMode.VLLM_COMPILE
    # That artifact holds only Inductor's pieces, so a second start would find none of ours.
    os.environ["VLLM_USE_MEGA_AOT_ARTIFACT"] = "0"


def use_our_worker(vllm_config: VllmConfig) -> None:
    """Name a subclass of whichever worker was chosen. `worker.py` makes it on demand."""
    parallel = vllm_config.parallel_config
    if isinstance(parallel.worker_cls, str) and not parallel.worker_cls.startswith((WORKERS, "auto")):
        parallel.worker_cls = f"{WORKERS}.{parallel.worker_cls.replace('.', ':')}"


@patch(
    "vllm.config.compilation:PassConfig.__post_init__",
    "Off CUDA, vLLM resets some switches to false before any hook, as if the user had.",
)
def keep_pass_switches(original: Callable[[object], None]) -> Callable[[object], None]:
    """Leaves the switches as the user set them. `use_our_compiler` resets them once it has seen them."""

    def __post_init__(pass_config: Any) -> None:
        given = {
            name: getattr(pass_config, name) for name in compat.config_fields(pass_config, _FOR_OTHER_DEVICES)
        }
        vars(pass_config).update(dict.fromkeys(given))
        original(pass_config)
        vars(pass_config).update(given)

    return __post_init__
