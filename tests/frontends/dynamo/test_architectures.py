"""Tiny random models, as transformers writes them."""

import pytest
import torch
import transformers

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = {
    **SIZES,
    "vocab_size": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
LLAMA_RULES = {"rms_norm", "add_rms_norm", "swiglu", "rope"}
MODELS = {
    "llama": (DECODER, LLAMA_RULES),
    "qwen3": (DECODER, LLAMA_RULES),
    "phi3": (DECODER, LLAMA_RULES),
    "olmo2": (DECODER, {"rms_norm", "swiglu", "rope"}),
    "gemma2": (DECODER, {"add_rms_norm", "geglu", "rope"}),
    "glm": (DECODER, LLAMA_RULES),
    "gpt_neox": (TEXT, {"rope"}),
    "gpt2": ({**TEXT, "n_inner": 48}, set()),
    "bert": (TEXT, set()),
    "t5": (
        {**TEXT, "d_ff": 48, "d_kv": 8, "num_decoder_layers": 1, "feed_forward_proj": "gated-gelu"},
        {"add_rms_norm", "geglu"},
    ),
    "vit": ({**SIZES, "image_size": 16, "patch_size": 8}, set()),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}, set()),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_level_equals_eager(trial, name):
    sizes, rules = MODELS[name]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # norms start as ones, which would hide a lost weight

    def forward(x):
        return model(x, **({"decoder_input_ids": x} if name == "t5" else {})).last_hidden_state

    x = torch.randint(3, 64, (2, 5)) if "vocab_size" in sizes else torch.randn(2, 3, 16, 16)
    for level in range(4):
        torch._dynamo.reset()
        outcome = trial(forward, x, level=level)
        assert not outcome.why("compile") and not outcome.why("capture")
        assert rules <= set(outcome.fused) if level else not outcome.fused
        assert bool(outcome.report["graphs"]) == bool(level)


def test_dynamic_shapes_still_fuse(trial):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("llama", **DECODER)).eval()
    outcome = trial(lambda x: model(x).last_hidden_state, torch.randint(3, 64, (2, 5)), dynamic=True, level=3)
    assert set(outcome.fused) >= LLAMA_RULES


@pytest.mark.parametrize("cache", ["static", None])
def test_generate_compiles_at_its_first_prompt_and_captures_only_steps_that_repeat(trial, cache):
    config = transformers.AutoConfig.for_model("llama", **DECODER | {"use_cache": True})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    how = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False, "cache_implementation": cache}
    prompts = [torch.randint(3, 64, (1, length)) for length in (5, 9, 6, 24)]
    wanted = [model.generate(prompt, **how).tolist() for prompt in prompts]
    model.forward = trial.compile(model.forward, dynamic=True, level=3)
    assert [model.generate(prompt, **how).tolist() for prompt in prompts] == wanted
    assert trial.outcome.report["pieces"] == 2
    assert bool(trial.outcome.report["graphs"]) == (cache == "static")
