"""One engine at -O3 with packed weights, whose weights and buffers are changed under it."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file

from ascend_compile.graph_capture.errors import CaptureError, StaleGraphError
from tests.support.engines import (
    FAULT,
    PROMPTS,
    failing,
    plant_op,
    replaced,
    runner_of,
    warnings_logged,
    worker_of,
)
from tools.forked import Forked
from tools.host import expected_tokens, generate, start, write_tiny_model


def start_with_planted_op(folder, model):
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    plant_op(Qwen3MLP)
    sizes = {"cudagraph_capture_sizes": [2, 4, 8, 48]}
    return start(folder, model, {"enable": "pack_weights"}, compilation_config=sizes)


@pytest.fixture(scope="module")
def llm(tmp_path_factory, qwen3):
    with contextlib.closing(
        Forked(start_with_planted_op, tmp_path_factory.mktemp("engine"), qwen3)
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return write_tiny_model("qwen3", tmp_path_factory.mktemp("retrained"), seed=1)


def assert_serves(llm, model):
    assert llm.reset_prefix_cache()
    assert generate(llm, PROMPTS, 6) == expected_tokens(model, PROMPTS, 6)


def attention_layers(llm):
    return list(runner_of(llm).compilation_config.static_forward_context.values())


@contextlib.contextmanager
def spying(owner, name, calls, note=lambda *args, **kwargs: args):
    original = getattr(owner, name)

    def spy(*args, **kwargs):
        calls.append((name, note(*args, **kwargs)))
        return original(*args, **kwargs)

    with replaced(owner, name, spy):
        yield calls


def test_a_batch_is_padded_before_its_metadata_is_built(llm):
    runner, calls = runner_of(llm), []
    builder = runner.attn_groups[0][0].get_metadata_builder(0)

    def shapes(common_prefix_len, common_attn_metadata, **_):
        return len(common_attn_metadata.seq_lens), (common_attn_metadata.slot_mapping < 0).tolist()

    with (
        spying(runner, "prepare_inputs", calls, lambda output, requests, batch, loras: batch.num_tokens),
        spying(builder, "build", calls, shapes),
        spying(runner.cudagraph_manager, "run_fullgraph", calls, lambda batch: batch.num_tokens),
    ):
        generate(llm, PROMPTS, 2)
    assert calls[-3:] == [
        ("prepare_inputs", 4),
        ("build", (4, [False, False, False, True])),
        ("run_fullgraph", 4),
    ]


def test_a_steady_engine_neither_repacks_nor_recaptures(llm, qwen3):
    generate(llm, PROMPTS, 2)
    guarded = worker_of(llm).ascend_compile
    with (
        spying(runner_of(llm), "capture_model", []) as captures,
        replaced(guarded, "before_step", lambda request_joins: None),
    ):
        assert_serves(llm, qwen3)
    changes = guarded.inputs.changed_weights(thorough=True) + guarded.inputs.buffers.changes(thorough=True)
    assert (guarded.session.integration.device.packed.refresh(), changes, captures) == (0, [], [])


def test_decoding_to_the_models_maximum(llm, qwen3):
    assert generate(llm, [[1, 2, 3]], 125) == expected_tokens(qwen3, [[1, 2, 3]], 125)


@torch.inference_mode()
def test_warm_up_capture_and_dummy_steps_leave_the_kv_cache_alone(llm):
    runner = runner_of(llm)
    generate(llm, PROMPTS, 2)  # a finished request leaves its slots in the runner's buffers
    caches = [layer.kv_cache.normal_() for layer in attention_layers(llm)]
    before = [cache.clone() for cache in caches]
    builder = runner.attn_groups[0][0].get_metadata_builder(0)
    with (
        spying(
            builder,
            "build",
            [],
            lambda common_prefix_len, common_attn_metadata, **_: common_attn_metadata.slot_mapping.clone(),
        ) as copies,
        spying(runner.cudagraph_manager, "run_fullgraph", []) as replays,
    ):
        runner._dummy_run(3, uniform_decode=True)
    assert replays and all((slots == -1).all() for _, slots in copies)
    runner._dummy_run(20)
    worker_of(llm).ascend_compile.recapture()
    assert all(map(torch.equal, caches, before))
    assert llm.reset_prefix_cache()


@torch.inference_mode()
def test_a_padded_row_does_not_write_to_the_last_slot(llm):
    cache = attention_layers(llm)[0].kv_cache
    cache[-1, :, -1] = 1234
    generate(llm, [[1], [2], [3]], 3)
    assert (cache[-1, :, -1] == 1234).all()


@pytest.mark.parametrize(
    ("holder", "name"), [("input_buffers", "seq_lens"), ("block_tables", "slot_mappings")]
)
def test_a_moved_buffer_is_captured_again_with_a_warning_that_names_it(llm, qwen3, holder, name):
    owner = getattr(runner_of(llm), holder)
    setattr(owner, name, getattr(owner, name).clone())
    with warnings_logged() as warnings:
        assert_serves(llm, qwen3)
    assert len(warnings) == 1 and f"again, because {holder}.{name} changed its address" in warnings[0]


def moving_in_each_step(runner, name):
    prepare = runner.prepare_inputs

    def move_and_prepare(*args):
        setattr(runner.input_buffers, name, getattr(runner.input_buffers, name).clone())
        return prepare(*args)

    return replaced(runner, "prepare_inputs", move_and_prepare)


def test_a_buffer_that_moves_in_a_full_step_is_an_error_with_a_way_out(llm, qwen3):
    match = "FULL graph for 4 tokens.*input_buffers.seq_lens changed its address.*cudagraph_mode=PIECEWISE"
    with moving_in_each_step(runner_of(llm), "seq_lens"), failing(llm, StaleGraphError, match):
        generate(llm, PROMPTS, 3)
    assert_serves(llm, qwen3)


def test_a_piece_whose_input_moves_in_its_step_runs_without_its_graph(llm, qwen3):
    with moving_in_each_step(runner_of(llm), "positions"), warnings_logged() as warnings:
        assert generate(llm, [[7, 3, 9, 4, 8]], 1) == expected_tokens(qwen3, [[7, 3, 9, 4, 8]], 1)
    assert (
        len(warnings) == 1 and "piece 0 for 8 tokens does not replay in steps where positions" in warnings[0]
    )
    assert_serves(llm, qwen3)


def test_a_tensor_that_no_graph_reads_may_be_replaced(llm, qwen3):
    head = runner_of(llm).get_model().lm_head
    head.weight.data = head.weight.data.clone()
    with spying(runner_of(llm), "capture_model", []) as captures:
        assert_serves(llm, qwen3)
    assert not captures


def test_a_reallocated_kv_cache_is_captured_again(llm, qwen3):
    layer = attention_layers(llm)[0]
    layer.kv_cache = torch.zeros_like(layer.kv_cache)
    with spying(runner_of(llm), "capture_model", []) as captures:
        assert_serves(llm, qwen3)
    assert len(captures) == 1


def by_reloading(llm, model):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(model)})


def by_load_weights(llm, model):
    runner_of(llm).get_model().load_weights(load_file(model / "model.safetensors").items())


def by_rebinding(llm, model):
    for module in runner_of(llm).get_model().modules():
        for name, weight in module.named_parameters(recurse=False):
            fresh = torch.Tensor._make_subclass(type(weight), torch.zeros_like(weight.data))
            vars(fresh).update(vars(weight))
            setattr(module, name, fresh)
    by_load_weights(llm, model)


@pytest.mark.parametrize("update", [by_load_weights, by_reloading, by_rebinding])
def test_packed_weights_follow_an_update(llm, qwen3, retrained, update):
    for model in retrained, qwen3:
        update(llm, model)
        assert_serves(llm, model)


def test_packed_weights_follow_a_write_that_nobody_announces(llm, qwen3):
    before = generate(llm, PROMPTS, 6)
    weight = runner_of(llm).get_model().model.layers[0].mlp.down_proj.weight
    weight.data.neg_()
    assert llm.reset_prefix_cache() and generate(llm, PROMPTS, 6) != before
    weight.data.neg_()
    assert_serves(llm, qwen3)


def negate_a_weight(worker):
    worker.get_model().model.layers[0].mlp.down_proj.weight.data.neg_()


def rebind_a_weight(worker):
    """The old memory stays alive, so nothing but a look at the weight can tell."""
    weight = worker.get_model().model.layers[0].post_attention_layernorm.weight
    worker.old_weight, weight.data = weight.data, -weight.data


@contextlib.contextmanager
def after_the_second_step(llm, action):
    engine, steps = llm.llm_engine, []
    step = engine.step

    def step_and_interfere():
        steps.append(step())
        if len(steps) == 2:
            action()
        return steps[-1]

    with replaced(engine, "step", step_and_interfere):
        yield


@pytest.mark.parametrize("change", [negate_a_weight, rebind_a_weight])
@pytest.mark.parametrize("how", ["by a remote call", "directly"])
def test_a_change_between_two_steps_of_a_request_counts_at_once(llm, qwen3, change, how):
    def tokens(act):
        assert llm.reset_prefix_cache()
        with after_the_second_step(llm, act):
            return generate(llm, PROMPTS, 6)

    def act():
        return change(worker_of(llm)) if how == "directly" else llm.collective_rpc(change)

    got = tokens(act)
    act()
    wanted = tokens(lambda: (change(worker_of(llm)), worker_of(llm).ascend_compile.recapture()))
    act()
    assert got == wanted != expected_tokens(qwen3, PROMPTS, 6)
    assert_serves(llm, qwen3)


def test_a_plain_decode_step_does_not_look_at_every_weight(llm):
    generate(llm, PROMPTS, 2)
    with spying(worker_of(llm).ascend_compile.inputs, "changed_weights", []) as looks:
        generate(llm, PROMPTS[:1], 12)
    assert len(looks) == 1


@pytest.mark.parametrize(
    "feature",
    [
        {"prompt_logprobs": 2},
        {"prompt_logprob_token_ids": [[1, 2], [3, 4]]},
        {"logprob_token_ids": [1, 2]},
        {"logprobs": 2, "flat_logprobs": True, "temperature": 1, "min_p": 0.1, "top_k": 5},
        {"thinking_token_budget": 1},
        {"trace_decode_token_ids": [1, 2]},
        {"watermarking": True, "temperature": 1},
    ],
    ids=lambda feature: next(iter(feature)),
)
def test_a_rare_request_is_served_or_refused_and_the_engine_lives(llm, qwen3, feature):
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError

    try:
        llm.llm_engine.add_request(
            "rare", {"prompt_token_ids": [5, 6, 7]}, SamplingParams(max_tokens=2, **feature)
        )
    except (ValueError, VLLMValidationError) as refusal:
        assert next(iter(feature)) in str(refusal)
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
    assert_serves(llm, qwen3)


def read_back_to_the_cpu(x):
    x.sum().item()


def wait_for_the_stream(x):
    torch.cuda.current_stream().synchronize()


def wait_for_the_device(x):
    torch.accelerator.synchronize()


def size_by_data(x):
    x.repeat_interleave(torch.ones(len(x), dtype=torch.long), 0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (read_back_to_the_cpu, "reads a value back to the CPU"),
        (wait_for_the_stream, "waits for the device"),
        (wait_for_the_device, "waits for the device"),
        (size_by_data, "depends on the data"),
    ],
)
def test_a_failed_capture_names_its_line_and_leaves_the_engine_usable(llm, qwen3, fault, cause):
    recapture = worker_of(llm).ascend_compile.recapture
    line = f"test_replay_safety.py:{fault.__code__.co_firstlineno + 1} "
    with replaced(FAULT, "during_capture", fault), pytest.raises(CaptureError, match=f"{line}.*{cause}"):
        recapture()
    recapture()
    assert_serves(llm, qwen3)
