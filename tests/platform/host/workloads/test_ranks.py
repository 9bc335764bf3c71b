"""Two ranks over gloo, on vLLM's own executors."""

import concurrent.futures
import json
import os
import time

import pytest
import torch

from tests.support.engines import PROMPTS, report_in
from tests.support.workloads import LEVELS, QWEN3_MOE, greedy, serve, slow
from tools import served
from tools.host import expected_tokens, write_tiny_model

pytestmark = slow


@LEVELS
@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_two_ranks(tmp_path, level, qwen3, split):
    result = serve(tmp_path, qwen3, level, **{f"{split}_parallel_size": 2})
    assert result.result == expected_tokens(qwen3, PROMPTS, 6) and result.replayed(level)


def move_a_weight(model):
    for weight in model.parameters():
        old, weight.data = weight.data, weight.data.clone()
        old.fill_(torch.nan)


def move_the_second_ranks(worker):
    """The first rank does not even touch its worker."""
    if torch.distributed.get_rank() == 1:
        move_a_weight(worker.get_model())


def after_weights_move(llm):
    llm.apply_model(move_a_weight)
    return greedy(llm)


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_two_ranks_capture_again_after_weights_move(tmp_path, qwen3, split, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    result = serve(tmp_path, qwen3, 3, after_weights_move, **{f"{split}_parallel_size": 2})
    assert result.result == expected_tokens(qwen3, PROMPTS, 6) and result.replayed(3)
    assert result.output.count("Capturing the graphs again") == 2


def after_one_ranks_weights_move(llm):
    llm.collective_rpc(move_the_second_ranks)
    return greedy(llm)


def test_both_ranks_capture_again_after_a_remote_call_moves_the_weights_of_one(tmp_path, qwen3):
    result = serve(tmp_path, qwen3, 3, after_one_ranks_weights_move, tensor_parallel_size=2)
    assert result.result == expected_tokens(qwen3, PROMPTS, 6) and result.replayed(3)
    assert result.output.count("Capturing the graphs again") == 2


def start_ray():
    import ray

    del os.environ["CUDA_VISIBLE_DEVICES"]  # as in the shell where a user starts Ray
    ray.init(address="local", num_gpus=2, include_dashboard=False, object_store_memory=100 << 20)


def test_two_ranks_on_ray(tmp_path, qwen3, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    result = serve(
        tmp_path, qwen3, 3, tensor_parallel_size=2, distributed_executor_backend="ray", prepare=start_ray
    )
    assert result.result == expected_tokens(qwen3, PROMPTS, 6) and result.replayed(3)


@LEVELS
def test_data_and_expert_parallelism(tmp_path, level):
    model = write_tiny_model("qwen3_moe", tmp_path / "model", **QWEN3_MOE)
    ours = {"ascend_compile": {"check": True, "dump_dir": str(tmp_path)}}
    config = {"cudagraph_capture_sizes": [4, 48], "inductor_compile_config": ours}
    flags = ["-dp=2", "--enable-expert-parallel", "--dtype=float32", "--skip-tokenizer-init", f"-O{level}"]
    flags += [
        "--max-num-seqs=4",
        "--worker-extension-cls=tests.planted.log_steps.Extension",
        "--kv-cache-memory-bytes=256K",
        f"--compilation-config={json.dumps(config)}",
    ]
    with served.serve(["vllm", "serve", model, *flags], tmp_path) as server:

        def on_rank(rank, prompt, count):
            headers = {"X-data-parallel-rank": str(rank)}
            return server.complete(prompt, headers, max_tokens=count, ignore_eos=True)[0]["token_ids"]

        assert on_rank(1, PROMPTS[0], 4) == expected_tokens(model, PROMPTS[:1], 4)[0]  # rank 0 is idle
        with concurrent.futures.ThreadPoolExecutor() as pool:
            decoding = pool.submit(on_rank, 0, PROMPTS[0], 100)
            time.sleep(0.05)
            prefills = [on_rank(1, prompt, 2) for prompt in PROMPTS[1:]]
            assert not decoding.done()
        assert prefills == expected_tokens(model, PROMPTS[1:], 2)
        assert [decoding.result()] == expected_tokens(model, PROMPTS[:1], 100)
        steps = [
            server.metric(f'ascend_compile_steps_total{{mode="{mode}"}}') for mode in ("FULL", "PIECEWISE")
        ]
    assert all(steps) == any(steps) == bool(level) == bool(report_in(tmp_path)["graphs"])
    logs = (
        [line.split() for line in (tmp_path / f"steps_{rank}").read_text().splitlines()] for rank in (0, 1)
    )
    pairs = [
        (first, second)
        for first, second in zip(*logs, strict=False)
        if "NONE" not in (first[1], second[1]) or first[1] != second[1]
    ]
    assert all(first[1:] == second[1:] for first, second in pairs)
    assert not level or ("FULL", "PIECEWISE") in {(first[0], second[0]) for first, second in pairs}
