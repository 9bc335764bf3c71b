"""Greedy speculation gives the target's own tokens, so each test also compares what the drafter proposed."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import runner_of
from tests.support.workloads import DEEPSEEK, serve, slow
from tools.host import expected_tokens, generate, write_tiny_model

DRAFTS = 2
# From 1 to drafts + 2 tokens: the shape of some of these prefills fits a graph for decoding.
SHORT = [list(range(40, 40 + n)) for n in range(1, DRAFTS + 3)]
REPEATING = [[5, 9, 200] * 3, [17] * 11, list(range(30, 52))]
SIZES = {"cudagraph_capture_sizes": [4, 12, 48]}


def tokens_and_drafts(llm):
    speculator, drafts = runner_of(llm).speculator, []
    propose = speculator.propose

    def noted(*args, **kwargs):
        result = propose(*args, **kwargs)
        drafts.append(result.tolist())
        return result

    speculator.propose = noted
    return generate(llm, REPEATING, 6), [generate(llm, [prompt], 2)[0] for prompt in SHORT], drafts


def ngram(folder):
    config = {"method": "ngram_gpu", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    return write_tiny_model("qwen3", folder / "model"), config


def eagle(folder):
    drafter = write_tiny_model("llama", folder / "drafter", seed=1, num_hidden_layers=1)
    weights = load_file(drafter / "model.safetensors")
    layer = {k.removeprefix("model."): v for k, v in weights.items() if "layers" in k and "input_" not in k}
    save_file({**layer, "fc.weight": 0.2 * torch.randn(64, 128)}, drafter / "model.safetensors")
    return write_tiny_model("llama", folder / "model"), {"method": "eagle", "model": str(drafter)}


def mtp(folder):
    """A third layer, and the weights around it, become the drafter."""
    model = write_tiny_model("deepseek_v3", folder / "model", **DEEPSEEK, num_hidden_layers=3)
    weights = load_file(model / "model.safetensors")
    extra = {name: 1 + 0.2 * torch.randn(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    extra |= {"eh_proj": 0.2 * torch.randn(64, 128), "shared_head.head": weights["lm_head.weight"].clone()}
    extra["embed_tokens"] = weights["model.embed_tokens.weight"].clone()
    weights |= {f"model.layers.2.{name}.weight": value for name, value in extra.items()}
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1})
    )
    return model, {"method": "mtp"}


def speculate(folder, model, config, level, drafts=DRAFTS, sizes=SIZES, **engine_args):
    config = {**config, "num_speculative_tokens": drafts}
    served = serve(
        folder,
        model,
        level,
        tokens_and_drafts,
        speculative_config=config,
        compilation_config=sizes,
        max_num_seqs=4,
        **engine_args,
    )
    assert served.result[:2] == (expected_tokens(model, REPEATING, 6), expected_tokens(model, SHORT, 2))
    return served


@slow
@pytest.mark.parametrize(
    ("method", "is_async"), [(ngram, False), (eagle, False), (eagle, True), (mtp, False)]
)
def test_speculation(tmp_path, method, is_async):
    model, config = method(tmp_path)
    eager, graphs = (
        speculate(tmp_path / str(n), model, config, n, async_scheduling=is_async) for n in (0, 3)
    )
    assert graphs.replayed(3)
    drafts = graphs.result[2]
    assert drafts == eager.result[2] and len({tuple(row) for row in drafts[0]}) > 1
    full = [graph for graph in graphs.report["graphs"] if graph["mode"] == "FULL"]
    assert all(graph["tokens"] % (DRAFTS + 1) == 0 for graph in full if graph["model"] == "target")
    if method is not ngram:
        assert "drafter" in {graph["model"] for graph in full} and graphs.report["pieces"] == 3 + 2


@slow
def test_full_graphs_of_sizes_that_are_not_multiples_and_a_cache_shared_by_two_draft_counts(tmp_path):
    model, config = eagle(tmp_path)
    sizes = {"cudagraph_capture_sizes": [1, 2, 4, 8], "cudagraph_mode": "FULL"}
    first = speculate(tmp_path / "shared", model, config, 3, sizes=sizes)
    assert first.replayed(3, "FULL")
    warm, cold = (speculate(tmp_path / name, model, config, 3, 1, sizes) for name in ("shared", "cold"))
    assert warm.result == cold.result != first.result
