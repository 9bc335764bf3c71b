"""Lets a config stand for its quantised checkpoint, whose description of each layer the user may not have."""

import json
from collections.abc import Callable
from pathlib import Path

from ascend_compile.files import InputError
from ascend_compile.platform.commands.flags import QUANTISATION
from ascend_compile.platform.patching import patch

SCHEMES = {
    "W8A8": ("W8A8", "W8A8_DYNAMIC"),
    "W8A8_DYNAMIC": ("W8A8_DYNAMIC", "W8A8_DYNAMIC"),
    "W4A8_DYNAMIC": ("W8A8_DYNAMIC", "W4A8_DYNAMIC"),
}
"""By ModelSlim's name: the scheme of the large linear layers, and that of the routed experts."""
# vLLM's names for the layers that published conversions quantise. Routers, gates and the LM head stay wide.
_LARGE_LINEARS = (
    *("qkv_proj", "o_proj", "gate_up_proj", "down_proj"),
    *("fused_qkv_a_proj", "q_b_proj", "wq_a", "wq_b", "wkv"),
)
_STAY_WIDE = ("compressor", "visual", "vision_tower")


def quantised_copy(model: str, scratch: Path) -> Path:
    """A folder with the model's config, less the quantisation that it was published with."""
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    if Path(model, QUANTISATION).exists():
        raise InputError(f"{model} has a {QUANTISATION}, which names its schemes, so leave out --scheme")
    if not (config := get_hf_file_to_dict("config.json", model)):
        raise InputError(f"{model} has no config.json")
    for part in config, config.get("text_config", {}):
        part.pop("quantization_config", None)
    (copy := scratch / "quantised").mkdir()
    for code in Path(model).glob("*.py"):
        (copy / code.name).symlink_to(code.resolve())
    (copy / "config.json").write_text(json.dumps(config))
    (copy / QUANTISATION).write_text(json.dumps({"version": "1.0.0", "group_size": 0}))
    return copy


def require_a_description(model: str) -> None:
    if Path(model).is_dir() and not Path(model, QUANTISATION).exists():
        raise InputError(
            f"--quantization ascend needs the checkpoint's {QUANTISATION}, and {model} has none. "
            f"Copy it there, or name the scheme with --scheme: {', '.join(SCHEMES)}"
        )


@patch(
    "vllm_ascend.quantization.configs.modelslim_config:get_quant_type_for_layer",
    "It looks each layer up by its name in the checkpoint, which a config does not give.",
)
def by_kind_of_layer(scheme: str, original: object) -> Callable[..., str | None]:
    of_linears, of_experts = SCHEMES[scheme]

    def scheme_of(description: object, prefix: str, *args: object, **kwargs: object) -> str | None:
        *parents, name = prefix.split(".")
        if any(parent in _STAY_WIDE for parent in parents):
            return None
        return of_experts if name == "experts" else of_linears if name in _LARGE_LINEARS else None

    return scheme_of
