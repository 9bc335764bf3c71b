"""Turns a request into rules, and says of each setting what became of it."""

import enum
from collections.abc import Collection
from pathlib import Path

from vllm.config import CUDAGraphMode
from vllm.config.vllm import OPTIMIZATION_LEVEL_TO_CONFIG

from ascend_compile import ops
from ascend_compile.backend.compiler import enabled_rules
from ascend_compile.devices.base import Device
from ascend_compile.options import Options
from ascend_compile.platform import compat
from ascend_compile.platform.config.user_settings import UserSettings, user_settings
from ascend_compile.platform.vllm_types import VllmConfig
from ascend_compile.report import Setting

_SWITCHES = {
    "pass_config.eliminate_noops": "noops",
    "pass_config.fuse_norm_quant": "norm_quant",
    "pass_config.fuse_act_quant": "swiglu_quant",
    "pass_config.enable_qk_norm_rope_fusion": "qk_norm_rope",
    "ascend_compilation_config.fuse_norm_quant": "norm_quant",
    "ascend_compilation_config.fuse_qknorm_rope": "qk_norm_rope",
    "ascend_compilation_config.fuse_muls_add": "scale_add",
}
_RESULTS = {"norm_quant": ops.norm_quant, "swiglu_quant": ops.swiglu_quant, "qk_norm_rope": ops.qk_norm_rope}
"""The ops that some of those rules make, which not every device has a kernel for."""
_ACROSS_ATTENTION = "it would fuse across attention or the KV cache update, which are opaque splitting ops"
_NO_EFFECT = {
    "pass_config.fuse_attn_quant": _ACROSS_ATTENTION,
    "pass_config.fuse_rope_kvcache": _ACROSS_ATTENTION,
    "pass_config.fuse_qk_norm_rope_kvcache": _ACROSS_ATTENTION,
    "pass_config.fuse_rope_kvcache_cat_mla": _ACROSS_ATTENTION,
    "pass_config.fuse_allreduce_rms": "no kernel fuses all-reduce and norm; see the rule matmul_all_reduce",
    "ascend_compilation_config.enable_npugraph_ex": "our compiler replaces npugraph_ex",
}
# vllm-ascend's worker builds these from its warm-up run, whichever compiler made the graph.
_LEFT_TO_VLLM_ASCEND = (
    "ascend_compilation_config.enable_static_kernel",
    "ascend_compilation_config.enable_super_kernel",
)


def choose_rules(request: UserSettings) -> set[str]:
    """A switch beats the level, and off beats on."""
    switches = {_SWITCHES[name]: on for name, on in _switches(request).items() if name in _SWITCHES and on}
    off = {_SWITCHES[name] for name, on in _switches(request).items() if name in _SWITCHES and not on}
    if request.options.level == 0:
        return set()
    if any(_switches(request).get(name) for name in _LEFT_TO_VLLM_ASCEND):
        off |= {"generate"} - request.options.enable  # CANN's kernels gain from these, and Triton's do not
    return (enabled_rules(request.options) | set(switches)) - off - request.options.disable


def describe_settings(
    vllm_config: VllmConfig, device: Device, rules: Collection[str], by_dynamo: bool, at_capture: bool = False
) -> list[Setting]:
    """The last two say whether each front end compiled anything."""
    request, compiled = user_settings(vllm_config), by_dynamo or at_capture
    config = _config_settings(vllm_config, request, by_dynamo)
    options = _option_settings(vllm_config, request, device, compiled)
    # Both have a cache_dir. Ours counts if it was given, and vLLM's otherwise.
    both = [*config, *(setting for setting in options if setting.name != "cache_dir" or setting.requested)]
    return [
        *{setting.name: setting for setting in both}.values(),
        *(
            _static_kernel_setting(name, value, vllm_config)
            if name in _LEFT_TO_VLLM_ASCEND
            else _switch_setting(name, value, device, rules, compiled)
            for name, value in _switches(request).items()
        ),
    ]


def _switches(request: UserSettings) -> dict[str, object]:
    groups = {"pass_config": request.pass_config, "ascend_compilation_config": request.ascend_config}
    return {f"{group}.{name}": value for group, values in groups.items() for name, value in values.items()}


def _static_kernel_setting(name: str, value: object, vllm_config: VllmConfig) -> Setting:
    group, _, switch = name.partition(".")
    if not value or vllm_config.additional_config[group].get(switch):
        return Setting(name, value, value)
    return Setting(
        name, value, False, user_settings(vllm_config).reasons.get(name, "vllm-ascend turned it off")
    )


def _switch_setting(
    name: str, value: object, device: Device, rules: Collection[str], compiled: bool
) -> Setting:
    rule = _SWITCHES.get(name)
    if not value:
        return Setting(name, value, value)
    if rule is None:
        reason = _NO_EFFECT.get(name, "none of our rules corresponds to it")
    elif not compiled:
        reason = "our compiler did not run"
    elif rule not in rules:
        reason = f"another setting turns rule {rule} off"
    elif rule in _RESULTS and not device.offers(_RESULTS[rule]):
        reason = f"{device.name} has no kernel for rule {rule}"
    else:
        return Setting(name, value, value)
    return Setting(name, value, False, reason)


def _config_settings(vllm_config: VllmConfig, request: UserSettings, compiled: bool) -> list[Setting]:
    level = vllm_config.optimization_level
    from_level = {
        "mode": "VLLM_COMPILE" if level else "NONE",
        "cudagraph_mode": _plain(OPTIMIZATION_LEVEL_TO_CONFIG[level]["compilation_config"]["cudagraph_mode"]),
    }
    settings = []
    for name, value in request.config.items():
        requested = from_level.get(name) if value is None else _plain(value)
        effective = _plain(getattr(vllm_config.compilation_config, name))
        if name == "compile_sizes" and requested and not compiled:
            effective = []
        reason = request.reasons.get(name)
        if requested is not None and _sorted(requested) != _sorted(effective):
            reason = reason or _why_changed(name, vllm_config, compiled)
        settings.append(Setting(name, requested, effective, reason))
    return settings


def _why_changed(name: str, vllm_config: VllmConfig, compiled: bool) -> str:
    """Explains a change that vLLM or vllm-ascend made to a setting."""
    model, config = vllm_config.model_config, vllm_config.compilation_config
    if model.enforce_eager:
        return "--enforce-eager means -O0"
    if name in ("mode", "cudagraph_mode"):
        if compat.uses_breakable_graphs(config):
            return "this model uses breakable graphs, which replace compilation"
        if model.pooler_config is not None:
            return "vLLM does not capture FULL graphs for pooling models"
        if model.is_encoder_decoder:
            return "vLLM limits the graphs of encoder-decoder models"
        if not compiled:
            return "PIECEWISE graphs need a compiled model, or VLLM_USE_BREAKABLE_CUDAGRAPH=1"
        if not config.splitting_ops:
            return "PIECEWISE graphs need splitting_ops"
        return "the attention backend or the KV connector does not support this mode; vLLM's log says which"
    if name == "splitting_ops":
        return "vllm-ascend adds its own attention ops, and splits nothing without PIECEWISE graphs"
    if name == "compile_sizes":
        return "it stands for the capture sizes" if compiled else "nothing was compiled"
    if name.endswith("_path"):
        return "vLLM makes the path absolute, and VLLM_DEBUG_DUMP_PATH overrides it"
    if config.cudagraph_mode == CUDAGraphMode.NONE:
        return "cudagraph_mode is NONE"
    return "vLLM fits the sizes to max_num_seqs, max_num_batched_tokens, the draft length and the ranks"


def _option_settings(
    vllm_config: VllmConfig, request: UserSettings, device: Device, compiled: bool
) -> list[Setting]:
    captures = vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    idle: dict[str, tuple[object, str]] = {}
    if not compiled:
        nothing = {
            "level": 0,
            "disable": [],
            "enable": [],
            "cache_dir": None,
            "self_check": False,
            "executor": None,
        }
        idle |= {name: (value, "our compiler did not run") for name, value in nothing.items()}
    elif "executor" in request.reasons:
        idle["executor"] = request.options.executor, request.reasons["executor"]
    elif request.options.executor == "torchair" and device.torch_device.type != "npu":
        idle["executor"] = "aclgraph", "torchair runs only on Ascend"
    if request.options.check and "check" in request.reasons:
        idle["check"] = "in part", request.reasons["check"]
    if "capture_fusion" in request.reasons:
        idle["capture_fusion"] = False, request.reasons["capture_fusion"]
    if not captures:
        nothing = {"check": False, "capture_fusion": False, "max_graphs": None, "max_graph_bytes": None}
        idle |= {name: (value, "there are no graphs") for name, value in nothing.items()}
    settings = []
    for name, value in request.options.as_json().items():
        requested = value if name in request.given_options else None
        if name == "level" and requested is None:
            requested = int(vllm_config.optimization_level)
        if name in ("capture_fusion", "executor") and name in request.reasons:
            requested = getattr(Options(), name)  # so that the log says why the default did not hold
        effective, reason = idle.get(name, (value, None))
        if vllm_config.model_config.enforce_eager and reason:
            reason = "--enforce-eager means -O0"
        settings.append(
            Setting(name, requested, effective, reason if requested not in (None, effective) else None)
        )
    return settings


def _plain(value: object) -> object:
    if isinstance(value, enum.Enum):
        return value.name
    return str(value) if isinstance(value, Path) else value


def _sorted(value: object) -> object:
    return sorted(set(map(str, value))) if isinstance(value, list) else value
