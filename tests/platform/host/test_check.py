"""`check=true` finds each planted fault. Prefill replays PIECEWISE graphs, and decode replays FULL ones."""

import contextlib
import dataclasses

import pytest
import torch

from ascend_compile.checks.replay import CheckFailure
from ascend_compile.platform.vllm_types import Feature
from tests.support.engines import FAULT, PROMPTS, failing, plant_op, replaced, runner_of, worker_of
from tests.support.probing import not_in_the_engine
from tools.forked import Forked
from tools.host import expected_tokens, generate, start

MODES = ["PIECEWISE", "FULL"]


def start_checked(folder, model):
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    plant_op(Qwen3MLP)
    return start(folder, model, {"check": True}, compilation_config={"cudagraph_capture_sizes": [4, 48]})


@pytest.fixture(scope="module")
def llm(tmp_path_factory, qwen3):
    with contextlib.closing(Forked(start_checked, tmp_path_factory.mktemp("engine"), qwen3)) as engine:
        yield engine


def next_step_is(llm, mode):
    """Leaves a padded step to run, after steps that used the rows which it pads."""
    from vllm import SamplingParams

    generate(llm, [[9] * 12, [8] * 12, [7] * 12, [6] * 12], 2)
    assert llm.reset_prefix_cache()
    for i, prompt in enumerate([*PROMPTS, [1, 2]]):
        tokens = SamplingParams(max_tokens=1 if i == 3 else 4, ignore_eos=True, detokenize=False)
        llm.llm_engine.add_request(str(i), {"prompt_token_ids": prompt}, tokens)
    if mode == "FULL":
        llm.llm_engine.step()
    return llm.llm_engine.step


def test_a_healthy_engine_has_no_findings(llm, qwen3):
    assert generate(llm, PROMPTS, 5) == expected_tokens(qwen3, PROMPTS, 5)


def test_the_checked_graphs_are_the_fused_ones(llm):
    guard = worker_of(llm).ascend_compile
    assert set(guard.checker.fused) == set(runner_of(llm).cudagraph_manager.graphs) != set()


def test_the_protocols_describe_the_live_objects(llm):
    assert not_in_the_engine(llm, Feature.HOST) == []


@pytest.mark.parametrize("mode", MODES)
@torch.inference_mode()
def test_leaked_padding(llm, mode):
    step = next_step_is(llm, mode)
    FAULT.leaks.fill_(True)
    with failing(llm, CheckFailure, rf"The {mode} graph .*aten\.mean.*engines\.py:\d+.*leaked padding"):
        step()
    FAULT.leaks.fill_(False)


@pytest.mark.parametrize("mode", MODES)
def test_a_frozen_scalar(llm, mode):
    step = next_step_is(llm, mode)
    finding = rf"The {mode} graph .*aten\.mul.*engines\.py:\d+.*1\.0.*3\.0.*a frozen scalar"
    with replaced(FAULT, "scale", 3.0), failing(llm, CheckFailure, finding):
        step()


def test_stale_metadata(llm):
    """The builder moves to a buffer of its own, and the one that the graph reads is left behind."""
    step = next_step_is(llm, "FULL")
    builder = runner_of(llm).attn_groups[0][0].get_metadata_builder(0)
    build = builder.build

    def build_elsewhere(*args, **kwargs):
        metadata = build(*args, **kwargs)
        moved = dataclasses.replace(metadata, lengths=metadata.lengths.clone())
        metadata.lengths.sub_(1)
        return moved

    finding = "The FULL graph .*kernel attend.*changed its address.*stale metadata"
    with replaced(builder, "build", build_elsewhere), failing(llm, CheckFailure, finding):
        step()


@pytest.mark.parametrize("mode", MODES)
def test_metadata_built_before_padding(llm, mode):
    step, tables = next_step_is(llm, mode), runner_of(llm).block_tables
    compute = tables.compute_slot_mappings

    def for_real_rows_only(requests, starts, positions, num_tokens_padded):
        compute(requests, starts, positions, int(starts[len(requests)]))
        return tables.slot_mappings[:, :num_tokens_padded]

    if mode == "PIECEWISE":
        tables.slot_mappings[:, :48] = torch.arange(48)  # as a longer prefill would have left them
    finding = f"The {mode} graph .*KV cache update.*metadata is built before padding"
    with replaced(tables, "compute_slot_mappings", for_real_rows_only), failing(llm, CheckFailure, finding):
        step()
