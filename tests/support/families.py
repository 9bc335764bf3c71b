"""Small random checkpoints of today's model families, and how each is served and judged."""

import functools
import json
import zlib

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.simulated import Case, change_config
from tools.null_npu.checkpoints import UNQUANTISED, randomise
from tools.null_npu.families import FAMILIES, write_config

_PUBLISHED_NAMES = {"hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm.", **{f"block_sparse_moe.{name}_proj": f"mlp.{name}_proj" for name in ("gate", "up", "down")}}
_TEXT_ONLY = {"language_model_only": True, "kv_cache_memory_bytes": 256 << 20}


def gemma4(folder):
    """vllm-ascend cannot build the whole model without its vision tower. Its window is one token too wide."""
    case = _write(
        "gemma-4", {"hf_overrides": {"architectures": ["Gemma4ForCausalLM"]}}, {"sliding_window": 8}, folder
    )
    text = json.loads((folder / UNQUANTISED / "config.json").read_text())["text_config"]
    change_config(folder / UNQUANTISED, text_config=text | {"sliding_window": 9})
    return case


def kimi_k3(folder):
    """transformers lacks this model, so vllm-ascend alone at -O0 judges it. Each token takes every expert."""
    write_config(FAMILIES["kimi-k3"].shrunk(num_experts=4, num_experts_per_token=4), folder)
    return Case(folder, {**_TEXT_ONLY, "load_format": "dummy"}, prepare=_load_telling_weights, judge=None)


def _load_telling_weights():
    """vLLM's dummy weights are all near 0, so that every fault would give the same tokens."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    def load_weights(loader, model, config):
        for name, weight in model.named_parameters():
            noise = torch.randn(
                weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
            )
            if "norm" in name:
                noise = 1 + 0.2 * noise
            elif weight.ndim > 1 and "embed" not in name:
                noise *= (3 if "lm_head" in name else 1) * weight.shape[-1] ** -0.5
            weight.data.copy_(noise)

    DummyModelLoader.load_weights = load_weights


def family(name, engine_args=(), **changes):
    return functools.partial(_write, name, dict(engine_args), changes)


def _write(name, engine_args, changes, folder):
    """The engine reads the config as it is published, and transformers the one that it saves."""
    config = FAMILIES[name].shrunk(**changes)
    write_config(config, folder)
    loaded = transformers.AutoConfig.from_pretrained(folder)
    is_whole = "text_config" in config
    kind = transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
    model = randomise(kind.from_config(loaded))
    for module in model.modules():
        if getattr(module, "scaling", None) == 1:  # such attention is trained to keep its queries small
            module.q_norm.weight.data *= module.head_dim**-0.5
    model.save_pretrained(folder / UNQUANTISED)
    weights = load_file(folder / UNQUANTISED / "model.safetensors")
    if "ForCausalLM" in config["architectures"][0]:
        weights = {
            key.removeprefix("language_model."): x
            for key, x in weights.items()
            if "language_model." in key or not is_whole
        }
    for saved, published in _PUBLISHED_NAMES.items():
        weights = {key.replace(saved, published): weight for key, weight in weights.items()}
    save_file(weights, folder / "model.safetensors")
    return Case(folder, _TEXT_ONLY | engine_args)
