"""Batches that mix text and images. The graphs then take embeddings, not token ids."""

import functools

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.support.vision_models import gemma3, qwen2_5_vl
from tests.support.workloads import LEVELS, serve, slow

pytestmark = slow


def requests(placeholder):
    noise = np.random.default_rng(0)
    first, second = (Image.fromarray(noise.integers(0, 256, (56, n, 3), np.uint8)) for n in (84, 56))
    return [(f"w5 w6 {placeholder} w7", first), ("w20 w21 w22", None), (f"w9 {placeholder} w30 w31", second)]


def describe(placeholder, llm):
    from vllm import SamplingParams

    prompts = [
        {"prompt": text, "multi_modal_data": {"image": image} if image else {}}
        for text, image in requests(placeholder)
    ]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=0))
    return [(list(x.outputs[0].token_ids), x.outputs[0].cumulative_logprob) for x in outputs]


@LEVELS
@pytest.mark.parametrize("write", [qwen2_5_vl, gemma3])
def test_images_and_text(tmp_path, level, write):
    folder = tmp_path / "model"
    placeholder = write(folder)
    served = serve(
        tmp_path,
        folder,
        level,
        functools.partial(describe, placeholder),
        skip_tokenizer_init=False,
        limit_mm_per_prompt={"image": 1, "video": 0},
        skip_mm_profiling=True,
    )
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    for (text, image), (tokens, logprob) in zip(requests(placeholder), served.result, strict=True):
        inputs = processor(text=text, images=image, return_tensors="pt")
        wanted = model.generate(
            **inputs,
            max_new_tokens=5,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert tokens == wanted.sequences[0, -5:].tolist()
        assert logprob == pytest.approx(
            torch.cat(wanted.logits).log_softmax(-1).amax(-1).sum().item(), abs=1e-3
        )
    assert served.replayed(level)
