"""Batch-1 decode of the real model in bf16: llama.cpp and -O3, in turns, on the same threads.

micromamba create -y -p .venvs/llama -c conda-forge 'llama.cpp=*=cpu*'
tools/run host python -m tools.benchmarks.llama_cpp .venvs/llama/bin/llama-bench

conda-forge's x86 build uses no AVX. For llama.cpp at its best, also name one built with -DGGML_NATIVE=ON.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import gguf
import torch
import transformers

from ascend_compile.cli.remote import Remote
from tools.host import PACKING, REAL_MODEL

ROUNDS, STEPS = 5, 32
WHOLE_STEP = "-O3, whole step"


def write_gguf(path: Path) -> None:
    """For timing only: it has no tokenizer, and q and k keep transformers' order of columns."""
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.bfloat16)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        theirs = f"{names.get_name(name.removesuffix('.weight'))}.weight"
        if weight.ndim == 1:
            writer.add_tensor(theirs, weight.data.float().numpy())
        else:
            writer.add_tensor(
                theirs, weight.data.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_step(program: str, model: Path) -> float:
    """Seconds for a token, with flash attention or without, whichever is faster."""
    threads = len(os.sched_getaffinity(0))
    flags = f"-p 0 -n {STEPS} -r 3 -t {threads} -fa 0,1 -o json".split()
    results = json.loads(
        subprocess.run([program, "-m", model, *flags], check=True, capture_output=True).stdout
    )
    return min(statistics.median(result["samples_ns"]) for result in results) / STEPS / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("programs", nargs="+", help="the path of each build's llama-bench")
    programs = parser.parse_args().programs
    seconds = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Remote("bench:BenchedEngine", REAL_MODEL, [PACKING], 3, {}, None) as ours,
    ):
        write_gguf(model := Path(scratch, "model.gguf"))
        for _ in range(ROUNDS):
            seconds[WHOLE_STEP].append(ours.call("decode", 1, 4, STEPS))
            seconds["-O3, model's part"].append(ours.call("model_part", 4, STEPS))
            for program in programs:
                seconds[program].append(llama_cpp_step(program, model))
    for name, times in seconds.items():
        ratios = [time / step for time, step in zip(times, seconds[WHOLE_STEP], strict=True)]
        print(
            f"{statistics.median(times) * 1e3:6.1f} ms, {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}) of -O3's step: {name}"
        )


if __name__ == "__main__":
    main()
