"""Today's model families, and what their tutorials turn on, give the right tokens on the simulated NPU."""

import dataclasses
import json
import statistics
from functools import partial

import pytest

from tests.platform.ascend.tokens.test_tokens import (
    assert_no_kernel_failed_its_check,
    assert_right,
    over_http,
)
from tests.support import families
from tests.support.compiling import Outcome
from tests.support.engines import report_in
from tests.support.families import family
from tests.support.simulated import dflash, int8_cache, plain, quantised_experts, serve_and_judge
from tests.support.workloads import slow
from tools.null_npu.log import LaunchLog
from tools.null_npu.traffic import requests, serve_traffic

FAMILIES = {
    **{name: family(name) for name in ("deepseek-v4", "glm-5.2", "minimax-m3", "qwen3.6-27b", "qwen3.6-35b")},
    "qwen3-vl": families.qwen3_vl,
    "gemma-4": families.gemma4,
}
# torch 2.10 cannot fork a process that has written a checkpoint.
SPAWN = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
TWO_EXPERT_RANKS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
OVERLAP = {"multistream_overlap_shared_expert": True, "enable_flashcomm1": True}
FLASHCOMM = {**TWO_EXPERT_RANKS, "additional_config": OVERLAP}


def assert_fused_and_replayed(served, folder):
    assert_no_kernel_failed_its_check(folder / "auto")
    assert len(served.sizes("FULL")) > 1 and report_in(folder / "auto")["segments"]


@pytest.mark.parametrize(
    "name", [name if name == "deepseek-v4" else pytest.param(name, marks=slow) for name in FAMILIES]
)
def test_tokens(tmp_path, name):
    served, verdict = serve_and_judge(tmp_path, FAMILIES[name])
    assert_right(verdict)
    assert_fused_and_replayed(served, tmp_path)
    assert name != "deepseek-v4" or Outcome(report_in(tmp_path / "auto")).fused["clamped_swiglu"]
    kernels = Outcome(report_in(tmp_path / "auto")).kernels
    assert any(each.startswith("gates_l2_norm") for each in filter(None, kernels)) == name.startswith(
        "qwen3.6"
    )


@slow
def test_kimi_k3_gives_the_tokens_of_stock_at_o0(tmp_path):
    stock, _ = serve_and_judge(tmp_path, families.kimi_k3, "off", optimization_level=0)
    served, _ = serve_and_judge(tmp_path, families.kimi_k3)
    assert_fused_and_replayed(served, tmp_path)
    errors = []
    for ours, theirs in zip(served.answers, stock.answers, strict=True):
        for token, wanted, got, want in zip(
            ours.tokens, theirs.tokens, ours.logprobs, theirs.logprobs, strict=True
        ):
            errors += [abs(got[each] - want[each]) for each in got.keys() & want.keys()]
            if token != wanted:  # only in a near tie, after which the two have other inputs
                assert want[wanted] - want[token] < 0.2
                break
    print(len(errors), statistics.median(errors), max(errors))
    assert len({token for answer in stock.answers for token in answer.tokens}) > 40
    assert len(errors) > 300 and statistics.median(errors) < 0.04 and max(errors) < 0.3


@slow
def test_embeddings(tmp_path):
    _, (error, bf16_error) = serve_and_judge(tmp_path, families.embedder)
    assert error <= 1.25 * bf16_error
    assert_no_kernel_failed_its_check(tmp_path / "auto")
    assert Outcome(report_in(tmp_path / "auto")).fused["qk_norm_rope"]


@slow
@pytest.mark.parametrize("is_eager", [False, True])
def test_three_drafts(tmp_path, is_eager):
    served, verdict = serve_and_judge(tmp_path, partial(families.three_drafts, enforce_eager=is_eager))
    assert_right(verdict)
    assert_fused_and_replayed(served, tmp_path)
    assert 0 < served.drafts["accepted"] < served.drafts["proposed"]


def assert_round_trips_were_merged(folder):
    merges = [each for each in report_in(folder)["remarks"] if each["rule"] == "merge_collectives"]
    assert {each["status"] for each in merges} == {"fused"} and any(each["tokens"] for each in merges)


@slow
@pytest.mark.parametrize("name", ["w8a8", "glm-5.2", "minimax-m3"])
def test_two_ranks_with_flashcomm_and_overlap(tmp_path, name):
    write, how = FAMILIES.get(name, quantised_experts("deepseek-v3")), {**FLASHCOMM, "env": SPAWN}
    served, verdict = serve_and_judge(tmp_path, write, **how)
    # Stock's compiled GLM does not start with these flags.
    stock = name == "glm-5.2" and serve_and_judge(tmp_path, write, "off", optimization_level=0, **how)[1]
    assert_right(verdict, stock)
    assert_fused_and_replayed(served, tmp_path)
    assert_round_trips_were_merged(tmp_path / "auto")


@slow
def test_round_trips_stay_where_an_all_reduce_is_slow(tmp_path):
    env = SPAWN | {"NULL_NPU_SLOW": "HcclAllReduce=5"}
    _, verdict = serve_and_judge(tmp_path, quantised_experts("deepseek-v3"), env=env, **FLASHCOMM)
    assert_right(verdict)
    remarks = report_in(tmp_path / "auto")["remarks"]
    merges = [each for each in remarks if each["rule"] == "merge_collectives" and each["tokens"]]
    assert merges and all("ms against" in (each["reason"] or "") for each in merges)


def two_requests(name, folder):
    """They overlap, and are short, because a checked step is several forwards."""
    given = [dataclasses.replace(each, length=5 - each.step) for each in requests()[:2]]
    return dataclasses.replace(FAMILIES[name](folder), serve=partial(serve_traffic, given=given))


@slow
def test_check_explains_merged_round_trips_although_attention_keeps_results_on_its_metadata(tmp_path):
    write = partial(two_requests, "glm-5.2")
    _, verdict = serve_and_judge(tmp_path, write, env=SPAWN, options={"check": True}, **FLASHCOMM)
    assert verdict.wrong == 0
    assert_round_trips_were_merged(tmp_path / "auto")


@slow
@pytest.mark.parametrize(
    "case",
    [quantised_experts("deepseek-v3", "W4A8_DYNAMIC"), int8_cache, dflash],
    ids=["w4a8", "c8", "dflash"],
)
def test_other_features(tmp_path, case):
    served, verdict = serve_and_judge(tmp_path, case)
    assert_right(verdict)
    assert_fused_and_replayed(served, tmp_path)
    assert case is not dflash or served.drafts["proposed"] > 100


@slow
def test_mc2_and_all_to_all_on_an_a3(tmp_path):
    flags = "-tp=2", "-ep", f"--additional-config={json.dumps({**OVERLAP, 'enable_cpu_binding': False})}"
    env = {"NULL_NPU_SOC": "Ascend910_9382", "NULL_NPU_LOG": str(tmp_path), "HCCL_BUFFSIZE": "6"}
    assert_right(over_http(tmp_path, quantised_experts("deepseek-v3"), "auto", *flags, env=env))
    assert {"aclnnMoeDistributeDispatchV4", "HcclAlltoAllV"} <= set(LaunchLog.read(tmp_path).lines)


@slow
def test_one_collective_at_a_layers_end_routed_rows_and_prompt_graphs_on_an_a3(tmp_path):
    """So small a buffer has too little padding for our kernel to win, unless SwiGLU is slow."""
    flags = "-tp=2", "-ep", "-cc.inductor_compile_config.ascend_compile.dump_dir=."
    env = {"NULL_NPU_SOC": "Ascend910_9382", "NULL_NPU_SLOW": "aclnnSwiGlu=9", "NULL_NPU_LOG": str(tmp_path)}
    assert_right(over_http(tmp_path, "deepseek-v3", "auto", *flags, env=env))
    report = report_in(tmp_path)
    merges = [each for each in report["remarks"] if each["rule"] == "merge_collectives"]
    assert {each["status"] for each in merges} == {"fused"}
    assert any(each["tokens"] and each["tokens"][0] <= 128 <= each["tokens"][1] for each in merges)
    assert any("routed_rows" in each["includes"] for each in report["remarks"])
    assert ("PIECEWISE", 256) in {(each["mode"], each["tokens"]) for each in report["graphs"]}
    assert "HcclAlltoAllV" not in LaunchLog.read(tmp_path).lines


@slow
def test_dspark(tmp_path):
    """The drafter's weights are random, so few of its drafts are taken."""
    drafter = {"method": "dspark", "num_speculative_tokens": 5, "draft_load_config": {"load_format": "dummy"}}
    served, verdict = serve_and_judge(tmp_path, family("deepseek-v4", speculative_config=drafter))
    assert_right(verdict)
    assert served.drafts["proposed"] > 100 and len(served.sizes("FULL")) > 1


@slow
def test_a_decode_node(tmp_path):
    connector = {"kv_connector": "LayerHooks", "kv_connector_module_path": "tests.support.connectors"}
    case = plain("qwen3-moe", kv_transfer_config={**connector, "kv_role": "kv_consumer"})
    served, verdict = serve_and_judge(tmp_path, case)
    assert_right(verdict)
    assert_fused_and_replayed(served, tmp_path)


@slow
def test_context_parallelism(tmp_path):
    case = plain("deepseek-v3", tensor_parallel_size=2, decode_context_parallel_size=2)
    served, verdict = serve_and_judge(tmp_path, case, env=SPAWN)
    assert_right(verdict)
    assert_fused_and_replayed(served, tmp_path)
