"""Random checkpoints for the simulated NPU, in which a wrong position, head or norm changes the tokens."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from tools.null_npu.models import write_model

UNQUANTISED = "unquantised"
"""The subfolder in which a quantised checkpoint keeps the weights that it was made from."""
_INPUT_SCALE, _INPUT_OFFSET = 0.046875, 3
_SHARES_OF_A_BIAS = 16


def write_checkpoint(
    name: str, folder: Path, seed: int = 0, mixing: float = 1, experts: str | None = None, **changes: Any
) -> Path:
    """`name` is one of `models.py`, whose config `changes` alters. `mixing` scales what each layer adds.

    `experts` is a scheme for the routed experts. The shared ones then have 8 bits.
    """
    write_model(name, folder, **changes)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config), seed, mixing)
    model.save_pretrained(folder / UNQUANTISED)
    weights = load_file(folder / UNQUANTISED / "model.safetensors")
    if experts:
        described = {key: "W8A8_DYNAMIC" if "experts." in key else "FLOAT" for key in weights}
        described |= {key: experts for key in weights if ".experts." in key}
        (folder / "quant_model_description.json").write_text(json.dumps(described))
    for linear, scheme in schemes(folder).items():
        parts = _quantise(weights[f"{linear}.weight"].float(), scheme, linear.endswith("down_proj"))
        weights |= {f"{linear}.{part}": value for part, value in parts.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


@torch.no_grad()
def randomise(model: Any, seed: int = 0, mixing: float = 1) -> Any:
    torch.manual_seed(seed)
    is_tied = model.config.tie_word_embeddings
    for name, weight in model.state_dict().items():
        if not weight.is_floating_point():  # a table of each token's experts
            weight.copy_(
                torch.rand(len(weight), model.config.n_routed_experts).argsort()[:, : weight.shape[1]]
            )
        elif "norm" in name or name.endswith(("scalar", "scale")):
            weight.add_(torch.rand_like(weight) - 0.5)  # some norms start at 1, and some at 0
        elif "embed_tokens" in name or (is_tied and "lm_head" in name):
            weight.normal_(0, 0.02 if is_tied else 1)  # any larger, and a tied model repeats its input
        elif weight.ndim > 1:
            inputs = weight[0].numel() if "conv" in name or "patch" in name else weight.shape[-1]
            scale = 3 if "lm_head" in name else mixing if "o_proj" in name or "down_proj" in name else 1
            weight.normal_(0, scale * inputs**-0.5)
        else:
            weight.normal_(0, 0.1)
    return model.bfloat16()


def schemes(folder: Path) -> dict[str, str]:
    """The quantised linear layers of a checkpoint, and how each is quantised."""
    path = folder / "quant_model_description.json"
    described = json.loads(path.read_text()) if path.exists() else {}
    return {key.removesuffix(".weight"): scheme for key, scheme in described.items() if scheme[0] == "W"}


def as_quantised(weight: Tensor, scheme: str) -> Tensor:
    """What a quantised layer's weight stands for."""
    rounded, scale = _rounded(weight, scheme)
    return rounded * scale


def _rounded(weight: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    most = 7 if scheme.startswith("W4") else 127
    scale = (weight.abs().amax(1, keepdim=True) / most).bfloat16()
    return (weight / scale).round().clamp(-most, most), scale


def _quantise(weight: Tensor, scheme: str, is_split_by_input: bool) -> dict[str, Tensor]:
    """The tensors that vllm-ascend loads for one layer."""
    rounded, scale = _rounded(weight, scheme)
    if scheme.startswith("W4"):  # a byte holds two neighbouring rows, the first in its low bits
        nibbles, shares = rounded.to(torch.int8), _SHARES_OF_A_BIAS if is_split_by_input else 1
        return {
            "weight": nibbles[1::2] << 4 | nibbles[::2] & 15,
            "weight_scale": scale.float(),
            "weight_offset": torch.zeros(scale.shape),
            "scale_bias": 8 * (rounded * scale).unflatten(1, (shares, -1)).sum(-1),
        }
    parts = {
        "weight": rounded.to(torch.int8),
        "weight_scale": scale,
        "weight_offset": torch.zeros_like(scale),
    }
    if scheme == "W8A8":
        parts |= {
            "input_scale": torch.tensor([_INPUT_SCALE]).bfloat16(),
            "input_offset": torch.tensor([_INPUT_OFFSET]).to(torch.int8),
            "deq_scale": scale.float()[:, 0] * _INPUT_SCALE,
            "quant_bias": (-_INPUT_OFFSET * rounded.sum(1)).int(),
        }
    return parts


def round_trip(x: Tensor, scheme: str) -> Tensor:
    """What a quantised layer sees of its input."""
    is_static = scheme == "W8A8"
    scale = _INPUT_SCALE if is_static else x.float().abs().amax(-1, keepdim=True) / 127
    offset = _INPUT_OFFSET if is_static else 0
    return (((x.float() / scale + offset).round().clamp(-128, 127) - offset) * scale).to(x.dtype)
