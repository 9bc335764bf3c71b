"""Small random checkpoints of today's model families, and how each is served and judged."""

import functools
import json
from dataclasses import replace

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.simulated import WEAK_LAYERS, Case, change_config, mostly_the_embedding, with_images
from tests.support.vision_models import words_tokenizer
from tools.null_npu.checkpoints import UNQUANTISED, randomise, write_checkpoint
from tools.null_npu.families import FAMILIES, write_config
from tools.null_npu.traffic import Served, requests, serve_traffic

_TEXT_ONLY = {"language_model_only": True, "kv_cache_memory_bytes": 256 << 20}
# Where the names that transformers saves differ from those of the published checkpoints.
_PUBLISHED_NAMES = {
    "minimax_m3_vl": {f"block_sparse_moe.{name}_proj": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "deepseek_v4": {
        "hc_head.hc_": "hc_head_", "attn_hc.": "hc_attn_", "ffn_hc.": "hc_ffn_",
        ".attn.norm.": ".attn.kv_norm.", "compressor.indexer.scorer": "indexer",
        "compressor.indexer.q_b_proj": "indexer.wq_b", "compressor.indexer.": "indexer.compressor.",
        "compressor.kv_norm": "compressor.norm", "compressor.gate_proj": "compressor.wgate",
        "position_bias": "ape", "kv_proj": "wkv", "sinks": "attn_sink", "q_a_proj": "wq_a",
        "q_b_proj": "wq_b", "o_a_proj": "wo_a", "o_b_proj": "wo_b", "q_a_norm": "q_norm",
    },
}  # fmt: skip
_IMAGE_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}


def family(name, **engine_args):
    return functools.partial(_family, name, engine_args)


def _family(name, engine_args, folder):
    return Case(_write(FAMILIES[name].shrunk(), folder), _TEXT_ONLY | engine_args)


def _write(config, folder, mixing=1):
    """The engine reads the config as it is published, and transformers the one that it saves."""
    loaded = transformers.AutoConfig.from_pretrained(write_config(config, folder))
    is_whole = "text_config" in config
    kind = transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
    model = randomise(kind.from_config(loaded), mixing=mixing)
    for module in model.modules():
        if getattr(module, "scaling", None) == 1:  # such attention is trained to keep its queries small
            module.q_norm.weight.data *= module.head_dim**-0.5
    if "image_token_id" in config:  # so that no answer holds a token that stands for an image
        model.lm_head.weight.data[-len(_IMAGE_TOKENS) :] = 0
    model.save_pretrained(folder / UNQUANTISED)
    weights = load_file(folder / UNQUANTISED / "model.safetensors")
    if is_whole and config["architectures"][0].endswith("ForCausalLM"):
        weights = {key.removeprefix("language_model."): x for key, x in weights.items() if "language_" in key}
    for saved, published in _PUBLISHED_NAMES.get(config["model_type"], {}).items():
        weights = {key.replace(saved, published): weight for key, weight in weights.items()}
    if config["model_type"] == "qwen3_vl_moe":  # it is published with each expert's matrices turned
        weights = {key: x.mT.contiguous() if ".experts." in key else x for key, x in weights.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def gemma4(folder):
    """vllm-ascend's sliding window is one token wider than the config's, so the judge gets that one."""
    _write(FAMILIES["gemma-4"].shrunk(sliding_window=8), folder)
    text = json.loads((folder / UNQUANTISED / "config.json").read_text())["text_config"]
    change_config(folder / UNQUANTISED, text_config=text | {"sliding_window": 9})
    # With --language-model-only, vllm-ascend cannot build the class that has a vision tower.
    return Case(folder, {**_TEXT_ONLY, "hf_overrides": {"architectures": ["Gemma4ForCausalLM"]}})


def qwen3_vl(folder):
    config = FAMILIES["qwen3-vl"].shrunk()
    size = config["text_config"]["vocab_size"]
    config |= {f"{name}_token_id": size - len(_IMAGE_TOKENS) + i for i, name in enumerate(_IMAGE_TOKENS)}
    _write(config, folder)
    images = transformers.Qwen2VLImageProcessor(patch_size=16, min_pixels=32 * 32, max_pixels=128 * 128)
    words = words_tokenizer(list(_IMAGE_TOKENS.values()), size)
    transformers.Qwen3VLProcessor(images, words, transformers.Qwen3VLVideoProcessor()).save_pretrained(folder)
    return with_images(folder, "<|vision_start|><|image_pad|><|vision_end|>")


def three_drafts(folder, **drafter):
    """Qwen3.6's drafter is a copy of its last layer, and sees mostly the latest token's embedding."""
    config = FAMILIES["qwen3.6-27b"].shrunk()
    weights = load_file(_write(config, folder, mixing=WEAK_LAYERS) / "model.safetensors")
    width, last = config["text_config"]["hidden_size"], "model.language_model.layers.2."
    added = {f"layers.0.{key.removeprefix(last)}": x for key, x in weights.items() if key.startswith(last)}
    added |= {f"pre_fc_norm_{name}.weight": torch.zeros(width) for name in ("embedding", "hidden")}
    added["norm.weight"] = weights["model.language_model.norm.weight"]
    added["fc.weight"] = mostly_the_embedding(width)
    added = {f"mtp.{key}": x.bfloat16().clone() for key, x in added.items()}
    save_file(weights | added, folder / "model.safetensors")
    speculation = {"method": "mtp", "num_speculative_tokens": 3, **drafter}
    # vLLM pads a prompt of one token with blank drafts, and vllm-ascend's recurrent state then keeps them.
    longer = [replace(r, prompt={"prompt_token_ids": [2, *r.prompt["prompt_token_ids"]]}) for r in requests()]
    return Case(
        folder, {**_TEXT_ONLY, "speculative_config": speculation}, lambda llm: serve_traffic(llm, longer)
    )


def embedder(folder):
    """Qwen3-Embedding is a Qwen3 whose last token's state is the result."""
    words_tokenizer([], 1024).save_pretrained(write_checkpoint("qwen3", folder))
    return Case(
        folder, {"runner": "pooling", "convert": "embed", "skip_tokenizer_init": False}, _embed, _worst_angles
    )


def _embed(llm):
    prompts, embeddings = [each.prompt for each in requests()], []
    for batch in prompts[:1], prompts[1:3], prompts[3:4], prompts[3:]:  # small batches replay graphs
        embeddings += [(x.prompt_token_ids, x.outputs.embedding) for x in llm.embed(batch, use_tqdm=False)]
    return Served(embeddings)


@torch.no_grad()
def _worst_angles(folder, embeddings):
    """How far from transformers' fp32 the engine is at worst, and transformers' own bf16."""

    def embedded(dtype):
        model = transformers.AutoModel.from_pretrained(folder / UNQUANTISED, dtype=dtype)
        states = [model(torch.tensor([prompt])).last_hidden_state[0, -1] for prompt, _ in embeddings]
        return torch.nn.functional.normalize(torch.stack(states).float())

    exact, served = embedded(torch.float32), torch.tensor([each for _, each in embeddings])
    return [(x - exact).norm(dim=1).max().item() for x in (served, embedded(torch.bfloat16))]


def kimi_k3(folder):
    """transformers lacks this model. Each token takes every expert, so no near tie can part two engines."""
    write_config(FAMILIES["kimi-k3"].shrunk(num_experts=4, num_experts_per_token=4), folder)
    weights = {"load_format": "dummy", "worker_extension_cls": "tests.support.telling_weights.Loaded"}
    return Case(folder, _TEXT_ONLY | weights, judge=None)
