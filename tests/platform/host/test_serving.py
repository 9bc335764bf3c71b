"""The README's first command, with a real model."""

import json
import os
import re
import subprocess
import urllib.error
from pathlib import Path
from unittest import mock

import pytest
from transformers import AutoTokenizer

from ascend_compile.cli import main
from ascend_compile.cli.bench import servers
from ascend_compile.cli.bench.result import read_result
from tests.support.commands import ascend_compile
from tests.support.compiling import Outcome
from tests.support.engines import report_in
from tools.host import REAL_MODEL, expected_tokens
from tools.served import serve

LAYERS = 30
STORY = "Once upon a time, in a village by the sea, there lived"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    flags = ["--dtype=float32", "--max-model-len=512", "--max-num-seqs=8", "--max-num-batched-tokens=64"]
    graphs = [
        "-cc.cudagraph_capture_sizes=[1,4,8,64]",
        f"-cc.inductor_compile_config.ascend_compile.dump_dir={folder}",
    ]
    with serve([Path("tools/serve").absolute(), *flags, *graphs], folder) as server:
        yield server


def steps(server, mode):
    return server.metric(f'ascend_compile_steps_total{{mode="{mode}"}}')


def text(server, **parameters):
    return server.complete(STORY, max_tokens=12, **parameters)[0]["text"]


def test_concurrent_greedy_tokens_equal_transformers_with_chunked_prefill_and_prefix_caching(server):
    prompts = AutoTokenizer.from_pretrained(REAL_MODEL)(
        ["The capital of France is", "def add(a, b):", STORY * 6]
    ).input_ids
    wanted = expected_tokens(REAL_MODEL, prompts, 8)
    for _ in range(2):
        assert [choice["token_ids"] for choice in server.complete(prompts, max_tokens=8)] == wanted
    assert re.search(r"^vllm:prefix_cache_hits_total\S* [1-9]", server.text("/metrics"), re.MULTILINE)


def test_bench_compares_running_servers(server, tmp_path):
    def bench(*flags):
        return ascend_compile("bench", *flags, "--rounds=1", cwd=tmp_path, NO_PROXY="127.0.0.1")

    with mock.patch.object(servers, "_BATCHES", [8]), mock.patch.dict(os.environ, NO_PROXY="127.0.0.1"):
        assert not main(
            [
                "bench",
                REAL_MODEL,
                "--servers",
                server.url,
                f"{server.url}/v1",
                "--rounds=1",
                f"--out={tmp_path}",
            ]
        )
    steps = read_result(*tmp_path.glob("*.json"))["measures"]["decode_8"]
    assert steps.keys() == {"baseline", "O3"} and min(steps["O3"]) > 0
    assert (
        "request for another: HTTP Error 404"
        in bench("another", "--servers", server.url, server.url).refusal()
    )


def test_every_layer_is_fused_and_one_line_says_so(server):
    fused = Outcome(report_in(server.folder)).fused
    assert fused == {
        "rms_norm": 1,
        "add_rms_norm": 2 * LAYERS,
        "rope": 2 * LAYERS,
        "swiglu": LAYERS,
        "linear": 4 * LAYERS,
    }
    assert re.search(
        r"ascend_compile on host: fused 271 .*missed 0; captured 4 PIECEWISE and 3 FULL sizes; cache miss",
        server.output,
    )
    assert "Capturing" in server.output


def test_the_counters_show_full_replays_and_padding(server):
    def read():
        return [
            steps(server, "FULL"),
            steps(server, "PIECEWISE"),
            steps(server, "NONE"),
            server.metric("ascend_compile_padded_tokens_total"),
        ]

    before = read()
    server.complete([100, 200, 300, 400, 500], max_tokens=6, ignore_eos=True)
    assert [after - then for after, then in zip(read(), before, strict=True)] == [5, 1, 0, 3]


def test_plan_reads_the_live_metrics(server):
    server.complete([101, 102, 103], max_tokens=3)
    plan = json.loads(
        subprocess.check_output(["ascend-compile", "plan", f"{server.url}/metrics", "--json", "--budget=64"])
    )
    assert plan["steps"] == sum(steps(server, mode) for mode in ("FULL", "PIECEWISE", "NONE"))
    assert {1, 3} <= set(plan["sizes"]) and plan["after"]["padded_tokens"] == 0


def test_chat_streams_what_it_would_return(server):
    chat = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
        "max_tokens": 12,
    }
    whole = json.loads(server.text("/v1/chat/completions", chat))["choices"][0]["message"]["content"]
    events = re.findall(r"data: (\{.*)", server.text("/v1/chat/completions", {**chat, "stream": True}))
    assert "Paris" in whole and whole == "".join(
        json.loads(event)["choices"][0]["delta"].get("content", "") for event in events
    )


def test_sampling(server):
    greedy, sampled = (
        text(server),
        [text(server, temperature=1.2, top_k=50, top_p=0.95, seed=seed) for seed in (1, 1, 2)],
    )
    assert greedy != sampled[0] == sampled[1] != sampled[2]
    assert (
        text(server, temperature=1, top_k=1)
        == text(server, temperature=1, top_p=1e-6)
        == text(server, temperature=1, min_p=1)
        == greedy
    )


def test_penalties_and_stop_strings(server):
    plain, penalised = (
        server.complete("red green blue " * 6 + "red", max_tokens=6, **penalty)[0]
        for penalty in ({}, {"repetition_penalty": 50})
    )
    assert set(plain["token_ids"]) <= set(plain["prompt_token_ids"])
    assert set(penalised["token_ids"]).isdisjoint(plain["prompt_token_ids"])
    greedy = text(server)
    word = greedy.split()[3]
    assert (
        text(server, stop=[word], frequency_penalty=0.01, presence_penalty=0.01)
        == greedy[: greedy.index(word)]
    )


def test_logprobs(server):
    (choice,) = server.complete(STORY, max_tokens=3, logprobs=3, echo=True)
    chosen, top = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
    assert len(chosen) == len(choice["prompt_token_ids"]) + 3
    assert chosen[-3:] == [max(row.values()) for row in top[-3:]] and all(value < 0 for value in chosen[1:])


@pytest.mark.parametrize(
    "parameters",
    [
        {"n": 3, "temperature": 1},
        {"logit_bias": {"100": 5}, "min_tokens": 2},
        {"allowed_token_ids": [100, 200]},
        {"bad_words": ["a"]},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"use_beam_search": True, "n": 2},
    ],
    ids=lambda parameters: next(iter(parameters)),
)
def test_rarer_requests(server, parameters):
    assert len(server.complete(STORY, max_tokens=3, **parameters)) == parameters.get("n", 1)


@pytest.mark.parametrize(
    ("prompt", "parameters", "named"),
    [
        ([10**6], {}, "vocabulary"),
        ([5] * 600, {}, "512"),
        ([5], {"logprobs": 1000}, "logprobs"),
        ([5], {"logit_bias": {"99999": 1}}, "logit_bias"),
    ],
    ids=["token", "length", "logprobs", "bias"],
)
def test_a_bad_request_gets_a_400_and_the_engine_lives(server, prompt, parameters, named):
    with pytest.raises(urllib.error.HTTPError) as error:
        server.complete(prompt, **parameters)
    assert error.value.code == 400 and named in error.value.read().decode()
    assert text(server)
