"""vllm-ascend gives transformers' tokens on the simulated NPU, alone and with us, under overlapping requests.

Streams run late, fresh memory is poisoned, the self-check is on, and vLLM picks the capture sizes.
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from ascend_compile.standin.environment import task_queue
from tests.support import simulated
from tests.support.commands import ROOT
from tests.support.compiling import Outcome
from tests.support.engines import report_in
from tests.support.extensions import install_the_example
from tests.support.simulated import plain, serve_and_judge
from tests.support.vision_models import words_tokenizer
from tests.support.workloads import slow
from tools.null_npu.engine import SIMULATED
from tools.null_npu.judge import judge
from tools.null_npu.traffic import serve_traffic_over_http
from tools.served import serve

BOTH = "FULL", "PIECEWISE"
CASES = {
    **{
        name: (plain(name), BOTH)
        for name in (
            "llama",
            "qwen3",
            "qwen3-w8a8",
            "qwen3-w8a8-dynamic",
            "qwen3-moe",
            "deepseek-v3",
            "qwen3-next",
        )
    },
    "gemma3": (simulated.gemma3, BOTH),
    "qwen2.5-vl": (simulated.images_and_text, BOTH),
    "piecewise": (plain("qwen3", compilation_config={"cudagraph_mode": "PIECEWISE"}), ["PIECEWISE"]),
    "decode_only": (plain("qwen3", compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"}), ["FULL"]),
    "breakable": (plain("qwen3"), BOTH),
    "eagle": (simulated.eagle, BOTH),
    "mtp": (simulated.mtp, BOTH),
    "async_scheduling": (plain("qwen3", async_scheduling=True), BOTH),
    "sync_scheduling": (plain("qwen3", async_scheduling=False), BOTH),
    "lora": (simulated.lora, BOTH),
    "sleep": (simulated.sleep_and_wake, BOTH),
    "tensor_parallel": (plain("qwen3", tensor_parallel_size=2), BOTH),
}
FLAGS = [
    "-O3",
    "--max-num-seqs=8",
    "--max-model-len=256",
    "--max-num-batched-tokens=256",
    '--additional-config={"enable_cpu_binding": false}',
]


def assert_right(ours, stock=None):
    print(f"ours: {ours}\nstock: {stock}")
    if stock:  # this is what vouches for the simulator's references
        assert stock.wrong == 0 and stock.error <= 2 * stock.bf16_error
    assert ours.wrong == 0 and ours.error <= 1.25 * max(ours.bf16_error, stock.error if stock else 0)


def assert_replayed(served, modes):
    assert {mode for mode in BOTH if served.sizes(mode)} == set(modes)
    assert all(len(served.sizes(mode)) > 1 for mode in modes), served.steps


def assert_no_kernel_failed_its_check(folder):
    """Right tokens would prove little if the graphs ran unchanged."""
    assert Outcome(report_in(folder)).why("compile") == ""
    assert "captured without" not in Outcome(report_in(folder)).why("capture_fusion")
    assert [remark for remark in report_in(folder)["remarks"] if remark["has_failed"]] == []


@slow
@pytest.mark.parametrize("name", CASES)
def test_tokens(tmp_path, name):
    write, modes = CASES[name]
    env = {"VLLM_USE_BREAKABLE_CUDAGRAPH": str(int(name == "breakable"))}
    (theirs, stock), (served, ours) = (
        serve_and_judge(tmp_path, write, choice, env) for choice in ("off", "auto")
    )
    assert_right(ours, stock)
    assert_replayed(served, modes)
    assert_no_kernel_failed_its_check(tmp_path / "auto")
    assert served.sizes("FULL") == theirs.sizes("FULL") or served.drafts  # so no guard gave up a graph
    assert served.sizes("NONE") <= theirs.sizes("NONE") or served.drafts
    if name in ("eagle", "mtp"):
        print(served.drafts, theirs.drafts)
        assert 0 < served.drafts["accepted"] < served.drafts["proposed"]
        assert served.drafts["accepted"] == pytest.approx(theirs.drafts["accepted"], rel=0.25)


@slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("piecewise", "breakable")])
def test_tokens_without_dynamo(tmp_path, name):
    served, verdict = serve_and_judge(tmp_path, CASES[name][0], compilation_config={"mode": 0})
    assert_right(verdict)
    assert_replayed(served, ["FULL"])
    assert_no_kernel_failed_its_check(tmp_path / "auto")
    assert Outcome(report_in(tmp_path / "auto")).fused


@slow
def test_shared_experts_on_a_stream_of_their_own(tmp_path):
    overlap = {"multistream_overlap_shared_expert": True}
    _, verdict = serve_and_judge(tmp_path, plain("deepseek-v3", additional_config=overlap))
    assert_right(verdict)
    assert_no_kernel_failed_its_check(tmp_path / "auto")


def test_a_mixture_of_experts(tmp_path):
    served, verdict = serve_and_judge(tmp_path, plain("qwen3-moe"))
    assert_no_kernel_failed_its_check(tmp_path / "auto")
    assert_right(verdict)
    assert_replayed(served, BOTH)


@slow
@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe"])
def test_through_torchair(tmp_path, name):
    served, verdict = serve_and_judge(tmp_path, plain(name), options={"executor": "torchair"})
    assert_no_kernel_failed_its_check(tmp_path / "auto")
    assert_right(verdict)
    assert_replayed(served, BOTH)


def test_w8a8(tmp_path):
    served, verdict = serve_and_judge(tmp_path, plain("qwen3-w8a8"))
    assert_no_kernel_failed_its_check(tmp_path / "auto")
    assert_right(verdict)
    assert_replayed(served, BOTH)


def test_latent_attention_on_two_ranks_without_dynamo(tmp_path):
    case = plain("deepseek-v3", tensor_parallel_size=2, compilation_config={"mode": 0})
    served, verdict = serve_and_judge(tmp_path, case)
    assert_no_kernel_failed_its_check(tmp_path / "auto")
    assert_right(verdict)
    assert_replayed(served, ["FULL"])
    assert Outcome(report_in(tmp_path / "auto")).fused["generate"]


@slow
def test_a_second_stream_and_prefetches_on_two_ranks(tmp_path):
    how = {
        "tensor_parallel_size": 2,
        "enable_expert_parallel": True,
        "options": {"enable": "overlap,prefetch"},
    }
    served, verdict = serve_and_judge(tmp_path, simulated.wide_mlps, **how)
    assert_no_kernel_failed_its_check(tmp_path / "auto")
    assert_right(verdict)
    assert_replayed(served, BOTH)
    assert {"overlap", "prefetch"} <= Outcome(report_in(tmp_path / "auto")).fused.keys()


def served_over_http(folder, name, choice, *flags, env=None):
    """`name` is one of the cases, or else a function that writes one."""
    model = (CASES[name][0] if name in CASES else name)(folder / "model").model
    words_tokenizer([], 1024).save_pretrained(model)
    env = {**SIMULATED, "ASCEND_COMPILE": choice, **(env or {})}
    return serve(["vllm", "serve", model, *FLAGS, *flags], folder, env)


def over_http(folder, name, choice, *flags, env=None, allowed=None):
    with served_over_http(folder, name, choice, *flags, env=env) as server:
        answers = serve_traffic_over_http(server)
        for mode in BOTH if choice == "auto" else ():
            assert server.metric(f'ascend_compile_steps_total{{mode="{mode}"}}') > 0
        unwanted = "failed its self|Going on without|graphs again|runs unchanged|captured without"
        assert not re.search(unwanted, re.sub(allowed, "", server.output) if allowed else server.output)
    return judge(folder / "model", answers)


def test_a_dense_model_over_http_with_the_task_queue(tmp_path):
    assert_right(over_http(tmp_path, "llama", "auto", env=task_queue("1", os.environ["NULL_NPU_LIBRARIES"])))


@slow
def test_the_example_extension_fires_under_vllm_serve(tmp_path):
    flags = ["-cc.inductor_compile_config.ascend_compile.dump_dir=."]
    assert_right(over_http(tmp_path, "qwen3-next", "auto", *flags, env=install_the_example(tmp_path)))
    report = report_in(tmp_path)
    assert "sigmoid_gate.run" in set(Outcome(report).kernels) & {
        timing["kernel"] for timing in report["timings"]
    }


@slow
def test_data_and_expert_parallelism(tmp_path):
    flags = "-dp=2", "--enable-expert-parallel", "--api-server-count=1"
    stock, ours = (over_http(tmp_path / choice, "qwen3-moe", choice, *flags) for choice in ("off", "auto"))
    assert_right(ours, stock)


# Planted faults


def never_update_attention():
    from vllm_ascend.compilation.updatable_graph import GraphUpdateTask

    GraphUpdateTask.apply = lambda task, stream: task.event.record(stream)


def swap_norm_weights():
    import triton

    run = triton.JITFunction.run

    def swapped(kernel, *args, **how):
        if kernel.fn.__name__ == "split_qkv_rmsnorm_rope_kernel":
            args = (*args[:4], *args[6:8], *args[4:6], *args[8:])
        return run(kernel, *args, **how)

    triton.JITFunction.run = swapped


def drop_the_wait_for_each_update():
    import torch

    torch.npu.ExternalEvent.wait = lambda event, stream: None


@slow
@pytest.mark.parametrize("plant", [never_update_attention, swap_norm_weights, drop_the_wait_for_each_update])
def test_a_planted_fault_gives_wrong_tokens(tmp_path, plant):
    _, verdict = serve_and_judge(tmp_path, plain("qwen3"), prepare=plant, options={"self_check": False})
    print(verdict)
    assert verdict.wrong > 0 and verdict.error > 2 * verdict.bf16_error


@slow
def test_the_self_check_catches_swapped_norm_weights(tmp_path):
    assert_right(serve_and_judge(tmp_path, plain("qwen3"), prepare=swap_norm_weights)[1])
    reasons = {remark["reason"] or "" for remark in report_in(tmp_path / "auto")["remarks"]}
    assert any("qkv_rmsnorm_rope failed its self-check" in reason for reason in reasons)


@slow
def test_the_readmes_command_answers_eight_chats_at_once(tmp_path):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}
    capitals |= {"Germany": "Berlin", "Egypt": "Cairo", "Russia": "Moscow", "the United Kingdom": "London"}
    with serve([ROOT / "tools/serve-npu"], tmp_path, {"HF_HUB_OFFLINE": "0"}) as server:

        def ask(country):
            messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
            reply = server.text(
                "/v1/chat/completions", {"messages": messages, "max_tokens": 12, "temperature": 0}
            )
            return json.loads(reply)["choices"][0]["message"]["content"]

        with ThreadPoolExecutor(len(capitals)) as threads:
            answers = list(threads.map(ask, capitals))
        assert all(server.metric(f'ascend_compile_steps_total{{mode="{mode}"}}') for mode in BOTH)
        assert not re.search("self-check|runs unchanged", server.output)
    assert all(city in answer for city, answer in zip(capitals.values(), answers, strict=True)), answers
