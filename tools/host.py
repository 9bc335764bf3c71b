"""Engines on the host platform, and what transformers says that they should give."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from tools.forked import private_vllm_cache

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKING = "-cc.inductor_compile_config.ascend_compile.enable=pack_weights"
MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCABULARY = 256
_TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
}


def tiny_config(kind: str, **changes: Any) -> Any:
    """A change to `...` leaves that setting out."""
    settings = {name: value for name, value in (_TINY | changes).items() if value is not ...}
    return transformers.AutoConfig.for_model(kind, **settings)


def write_tiny_model(kind: str, folder: Path, seed: int = 0, **changes: Any) -> Path:
    return write_random(
        transformers.AutoModelForCausalLM.from_config, tiny_config(kind, **changes), folder, seed
    )


def write_random(make: Callable[[Any], Any], config: Any, folder: Path, seed: int = 0) -> Path:
    """With weights large enough that the next token depends on all of the earlier ones."""
    torch.manual_seed(seed)
    model = make(config)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def start(folder: Path, model: Path | str, options: Any = None, **engine_args: Any) -> Any:
    """An `LLM` in this process, with its cache and its report in `folder`. `options` are ours."""
    os.environ |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": private_vllm_cache(folder / "cache"),
    }
    os.environ |= engine_args.pop("env", {})
    from vllm import LLM

    ours = {"inductor_compile_config": {"ascend_compile": {"dump_dir": str(folder), **(options or {})}}}
    defaults = {
        "optimization_level": 3,
        "dtype": "float32",
        "max_num_seqs": 8,
        "skip_tokenizer_init": True,
        "async_scheduling": False,  # so that a test can tell which step comes next
        "kv_cache_memory_bytes": 256 << 10,
    }
    compilation = ours | engine_args.pop("compilation_config", {})
    return LLM(str(model), compilation_config=compilation, **defaults | engine_args)


def generate(llm: Any, prompts: Sequence[Sequence[int]], count: int, **request: Any) -> list[list[int]]:
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    outputs = llm.generate(
        [{"prompt_token_ids": list(prompt)} for prompt in prompts], greedy, use_tqdm=False, **request
    )
    return [list(output.outputs[0].token_ids) for output in outputs]


@torch.no_grad()
def expected_tokens(model: Path | str, prompts: Sequence[Sequence[int]], count: int) -> list[list[int]]:
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    sequences = [list(prompt) for prompt in prompts]
    for tokens in sequences:
        for _ in range(count):
            tokens.append(int(reference(torch.tensor([tokens]), logits_to_keep=1).logits.argmax()))
    return [tokens[-count:] for tokens in sequences]
