"""What the simulated NPU serves in the token tests.

Each case writes a checkpoint, and says how to serve it.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.vision_models import qwen2_5_vl
from tools.forked import run_forked
from tools.null_npu.checkpoints import UNQUANTISED, randomise, write_checkpoint
from tools.null_npu.engine import SIMULATED, start
from tools.null_npu.judge import judge
from tools.null_npu.models import write_model
from tools.null_npu.traffic import requests, serve_traffic


@dataclass
class Case:
    model: Path
    engine_args: dict = field(default_factory=dict)
    serve: Callable = serve_traffic
    judge: Callable | None = judge
    """Without one, a test gets the engine's answers and no verdict."""


def plain(name, **engine_args):
    return functools.partial(_plain, name, engine_args)


def _plain(name, engine_args, folder):
    return Case(write_checkpoint(name, folder), dict(engine_args))


def quantised_experts(name, scheme="W8A8_DYNAMIC", **engine_args):
    return functools.partial(_quantised_experts, name, scheme, engine_args)


def _quantised_experts(name, scheme, engine_args, folder):
    return Case(write_checkpoint(name, folder, experts=scheme), dict(engine_args))


def wide_mlps(folder):
    """The dense layer's weights are large enough to be worth a prefetch."""
    return Case(
        write_checkpoint(
            "deepseek-v3", folder, n_shared_experts=24, first_k_dense_replace=1, intermediate_size=6144
        )
    )


def int8_cache(folder):
    """The yardstick, which is transformers in bf16, rounds its keys and values as the cache does."""
    weights = load_file(write_checkpoint("qwen3", folder) / "model.safetensors")
    described, scales = dict.fromkeys(weights, "FLOAT"), (1 + torch.arange(256) % 3).bfloat16() / 32
    for name in [name for name in weights if name.endswith(("k_proj.weight", "v_proj.weight"))]:
        for part, value in ("scale", scales), ("offset", 0 * scales):
            weights[key := name.replace("weight", f"kv_cache_{part}")], described[key] = value.clone(), "C8"
    save_file(weights, folder / "model.safetensors")
    (folder / "quant_model_description.json").write_text(json.dumps(described | {"kv_cache_type": "C8"}))

    class Cache(transformers.DynamicCache):
        def update(self, *args):
            steps = scales.view(2, 1, -1)
            return [(x / steps).round() * steps for x in super().update(*args)]

    def logits(model, index, tokens):
        return model(tokens, past_key_values=Cache() if model.dtype == torch.bfloat16 else None).logits

    return Case(folder, {"kv_cache_dtype": "int8"}, judge=functools.partial(judge, logits=logits))


def dflash(folder):
    """The drafter's weights are random, so few of its drafts are taken."""
    changes = {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 1]}, "num_target_layers": 3}
    drafter = write_model(
        "qwen3", folder / "drafter", num_hidden_layers=1, architectures=["DFlashDraftModel"], **changes
    )
    config = {"method": "dflash", "model": str(drafter), "num_speculative_tokens": 3}
    config["draft_load_config"] = {"load_format": "dummy"}
    return Case(write_checkpoint("qwen3", folder), {"speculative_config": config})


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def gemma3(folder):
    """vllm-ascend attends to `sliding_window` earlier tokens, where transformers counts the token too."""
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    write_checkpoint("gemma3", folder, sliding_window=8, layer_types=layers)
    change_config(folder / UNQUANTISED, sliding_window=9)
    return Case(folder)


# A drafter that sees little but the latest token often agrees with a target whose layers add little.
WEAK_LAYERS = 0.25


def mostly_the_embedding(width):
    return torch.cat([torch.eye(width), 0.3 * width**-0.5 * torch.randn(width, width)], 1).bfloat16()


def eagle(folder, target="llama"):
    write_checkpoint(target, folder, mixing=WEAK_LAYERS)
    drafter = write_checkpoint("llama", folder / "drafter", 1, WEAK_LAYERS, num_hidden_layers=1)
    weights = load_file(drafter / "model.safetensors")
    layer = {k.removeprefix("model."): v for k, v in weights.items() if "layers" in k and "input_" not in k}
    save_file({**layer, "fc.weight": mostly_the_embedding(512)}, drafter / "model.safetensors")
    config = {"method": "eagle", "model": str(drafter), "num_speculative_tokens": 2}
    return Case(folder, {"speculative_config": config})


def mtp(folder):
    """A third layer, and the weights around it, become the drafter."""
    write_checkpoint("deepseek-v3", folder, mixing=WEAK_LAYERS)
    weights = load_file(folder / "model.safetensors")
    extra = {name: torch.ones(512).bfloat16() for name in ("enorm", "hnorm")}
    copied = {
        "shared_head.norm": "model.norm",
        "shared_head.head": "lm_head",
        "embed_tokens": "model.embed_tokens",
    }
    extra |= {name: weights[f"{source}.weight"].clone() for name, source in copied.items()}
    extra["eh_proj"] = mostly_the_embedding(512)
    save_file(
        weights | {f"model.layers.2.{k}.weight": v for k, v in extra.items()}, folder / "model.safetensors"
    )
    for each in folder, folder / UNQUANTISED:
        change_config(each, num_hidden_layers=2, num_nextn_predict_layers=1)
    return Case(folder, {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}})


def lora(folder):
    """Every other request uses the adapter, and is judged by a model that has it merged in."""
    write_checkpoint("qwen3", folder)
    adapter, deltas = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.split(".")[-2] in ("q_proj", "v_proj", "o_proj", "up_proj", "down_proj"):
            a, b = (
                torch.randn(8, weight.shape[1]) * weight.shape[1] ** -0.5,
                0.2 * torch.randn(len(weight), 8),
            )
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            adapter |= {f"{stem}.lora_A.weight": a.bfloat16(), f"{stem}.lora_B.weight": b.bfloat16()}
            deltas[name] = b.bfloat16().float() @ a.bfloat16().float()
    (path := folder / "adapter").mkdir()
    save_file(adapter, path / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": 8,
        "lora_alpha": 8,
        "target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"],
    }
    (path / "adapter_config.json").write_text(json.dumps(config))

    def serve(llm):
        from vllm.lora.request import LoRARequest

        adapted = {"lora_request": LoRARequest("adapter", 1, str(path))}
        return serve_traffic(
            llm, [dataclasses.replace(r, how=adapted if i % 2 else {}) for i, r in enumerate(requests())]
        )

    def logits(model, index, tokens):
        weights = dict(model.named_parameters())
        merged = {
            name: (weights[name] + delta).to(model.dtype) for name, delta in deltas.items() if index % 2
        }
        return torch.func.functional_call(model, merged, tokens).logits

    return Case(
        folder, {"enable_lora": True, "max_lora_rank": 8}, serve, functools.partial(judge, logits=logits)
    )


def sleep_and_wake(folder):
    def serve(llm):
        serve_traffic(llm, requests()[:2])
        llm.sleep(level=1)
        llm.wake_up()
        return serve_traffic(llm)

    engine_args = {"enable_sleep_mode": True, "additional_config": {"weight_nz_mode": 0}}
    return Case(write_checkpoint("qwen3", folder), engine_args, serve)


def images_and_text(folder):

    def write(make, config, folder):
        model = randomise(make(config))
        model.lm_head.weight.data[-4:] = 0  # so that no answer holds a token that stands for an image
        model.save_pretrained(folder)

    return with_images(folder, qwen2_5_vl(folder, 128, write, max_position_embeddings=256))


def with_images(folder, placeholder):
    """An image gives each of RoPE's three rows of positions other values."""
    noise, processor = np.random.default_rng(0), transformers.AutoProcessor.from_pretrained(folder)
    images = {
        i: Image.fromarray(noise.integers(0, 256, (56, width, 3), np.uint8))
        for i, width in ((0, 56), (6, 84))
    }
    text, given = f"w5 {placeholder} w7", requests()
    for i, image in images.items():
        given[i] = dataclasses.replace(
            given[i], prompt={"prompt": text, "multi_modal_data": {"image": image}}
        )

    def logits(model, index, tokens):
        inputs = processor(text=text, images=images[index], return_tensors="pt") if index in images else {}
        pixels = {name: inputs[name] for name in ("pixel_values", "image_grid_thw") if name in inputs}
        kinds = torch.zeros_like(tokens)
        if inputs:
            kinds[:, : inputs["input_ids"].shape[1]] = inputs["mm_token_type_ids"]
        model.model.rope_deltas = None  # it keeps them from the last call
        return model(tokens, mm_token_type_ids=kinds, **pixels).logits

    engine_args = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    return Case(
        folder, engine_args, lambda llm: serve_traffic(llm, given), functools.partial(judge, logits=logits)
    )


def serve_and_judge(folder, write, choice="auto", env=None, prepare=None, options=None, **engine_args):
    """`prepare` runs in the engine's process, before it starts."""
    env = {**SIMULATED, "ASCEND_COMPILE": choice, **(env or {})}
    return run_forked(_serve_and_judge, folder / choice, write, prepare, options, engine_args, env=env).result


def _serve_and_judge(folder, write, prepare, options, engine_args):
    case = write(folder / "model")
    if prepare:
        prepare()
    served = case.serve(start(folder, case.model, options=options, **case.engine_args | engine_args))
    return served, case.judge and case.judge(case.model, served.answers)
