"""LoRA adapters and new weights, after the graphs were captured."""

import functools
import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import PROMPTS
from tests.support.workloads import LEVELS, greedy, serve, slow
from tools.host import expected_tokens, generate, write_tiny_model

TARGETS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]


def write_adapter(folder, seed):
    """An adapter for the model of seed 0, and that model with the adapter merged in."""
    merged = write_tiny_model("qwen3", folder / f"merged_{seed}")
    weights, adapter = load_file(merged / "model.safetensors"), {}
    torch.manual_seed(seed)
    for name, weight in weights.items():
        if name.split(".")[-2] in TARGETS:
            a, b = 0.3 * torch.randn(8, weight.shape[1]), 0.3 * torch.randn(len(weight), 8)
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            adapter |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            weight += b @ a
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    path = folder / f"adapter_{seed}"
    path.mkdir()
    save_file(adapter, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": TARGETS}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return merged


# Each request's adapter, in batches of one size. Only two fit, so the third replaces one.
MIXES = [(0, 0, 0), (1, 1, 1), (0, 0, 0), (1, 0, 2), (3, 3, 0), (2, 1, 1)]


def each_mix(folder, llm):
    from vllm.lora.request import LoRARequest

    adapters = [None, *(LoRARequest(str(i), i, str(folder / f"adapter_{i}")) for i in (1, 2, 3))]
    tokens = []
    for mix in MIXES:
        tokens.append(generate(llm, PROMPTS, 3, lora_request=[adapters[i] for i in mix]))
    return tokens


@LEVELS
def test_lora(tmp_path, level, qwen3):
    models = [qwen3, *(write_adapter(tmp_path, seed) for seed in (1, 2, 3))]
    wanted = [expected_tokens(model, PROMPTS, 3) for model in models]
    assert len({str(tokens) for tokens in wanted}) == 4
    scenario = functools.partial(each_mix, tmp_path)
    served = serve(tmp_path, qwen3, level, scenario, enable_lora=True, max_loras=2, max_lora_rank=8)
    assert served.result == [[wanted[adapter][i] for i, adapter in enumerate(mix)] for mix in MIXES]
    assert served.replayed(level) and not (level and served.steps["NONE"])


def sleep_and_wake(other, llm):
    tokens = [greedy(llm)]
    llm.sleep(level=1)
    llm.wake_up()
    tokens.append(greedy(llm))
    for source in {}, {"weights_path": str(other)}:
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        llm.collective_rpc("reload_weights", kwargs=source)
        llm.wake_up(tags=["kv_cache"])
        tokens.append(greedy(llm))
    return tokens


@slow
@LEVELS
def test_sleep_reload_and_wake(tmp_path, level, qwen3):
    """Packed weights are tables that are neither parameters nor buffers."""
    other = write_tiny_model("qwen3", tmp_path / "other", seed=1)
    served = serve(
        tmp_path,
        qwen3,
        level,
        functools.partial(sleep_and_wake, other),
        {"enable": "pack_weights"},
        enable_sleep_mode=True,
    )
    assert served.result == [expected_tokens(model, PROMPTS, 6) for model in (qwen3, qwen3, qwen3, other)]
    assert served.replayed(level)
