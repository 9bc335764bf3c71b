"""Tiny vision-language models with their processors. Each writer returns the text that marks an image."""

import tokenizers
import transformers
from safetensors.torch import load_file, save_file

from tools.host import VOCABULARY, tiny_config, write_random


def words_tokenizer(special, size=VOCABULARY, **settings):
    """The words w0, w1 and so on, with `special` in the last places."""
    words = [*(f"w{i}" for i in range(size - len(special))), *special]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, pad_token="w0", eos_token="w1", **settings
    )


def qwen2_5_vl(folder, head_dim=16, write=write_random, **changes):
    special = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [n * head_dim // 16 for n in (2, 3, 3)],
    }
    text = tiny_config(
        "qwen2_5_vl_text",
        rope_parameters=rope,
        head_dim=head_dim,
        hidden_size=4 * head_dim,
        bos_token_id=2,
        eos_token_id=1,
        **changes,
    )
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 4 * head_dim,
    }
    names = "vision_start", "vision_end", "image", "video"
    ids = {f"{name}_token_id": VOCABULARY - 4 + i for i, name in enumerate(names)}
    config = transformers.Qwen2_5_VLConfig(text_config=text.to_dict(), vision_config=vision, **ids)
    write(transformers.Qwen2_5_VLForConditionalGeneration, config, folder)
    images = transformers.Qwen2VLImageProcessor(min_pixels=28 * 28, max_pixels=112 * 112)
    videos = transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2_5_VLProcessor(images, words_tokenizer(special), videos).save_pretrained(folder)
    return "<|vision_start|><|image_pad|><|vision_end|>"


def gemma3(folder, **changes):
    """An image's tokens all see each other, which is prefix-LM attention."""
    special = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    breaks = ["\n" * n for n in (1, 2, 3, 4)]
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    text = tiny_config("gemma3_text", **layers, tie_word_embeddings=True, query_pre_attn_scalar=16, **changes)
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    ids = {f"{name}_index": VOCABULARY - 3 + i for i, name in enumerate(special)}
    config = transformers.Gemma3Config(
        text_config=text.to_dict(),
        vision_config={**vision, "image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        **ids,
    )
    weights = write_random(transformers.Gemma3ForConditionalGeneration, config, folder) / "model.safetensors"
    # vLLM expects the names that the published checkpoints have.
    renamed = {
        k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in load_file(weights).items()
    }
    save_file(renamed, weights, {"format": "pt"})
    tokenizer = words_tokenizer([*breaks, *special.values()], extra_special_tokens=special)
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained(folder)
    return special["boi_token"]
