"""The simulated NPU gives transformers' tokens however its weights are offloaded, written or replaced.

Gemma 3 and Qwen3-Next add 1 to each norm's weight, which is the value that could go stale.
"""

import contextlib
import dataclasses
import itertools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.planted.weight_updates import WAYS, update
from tests.platform.ascend.tokens.test_tokens import assert_right, over_http, served_over_http
from tests.support.engines import FAULT, plant_op, replaced, warnings_logged, worker_of
from tests.support.workloads import slow
from tools.forked import Forked, run_forked
from tools.null_npu.checkpoints import UNQUANTISED, write_checkpoint
from tools.null_npu.engine import SIMULATED, start
from tools.null_npu.judge import judge
from tools.null_npu.traffic import Request, serve_traffic, serve_traffic_over_http

REQUESTS = [Request(n, {"prompt_token_ids": [5, 9, 200, 17 + n][n:]}, 3) for n in range(2)]
OFFLOAD = ["--offload-backend=prefetch", "--offload-group-size=1", "--offload-num-in-group=1"]


def retrained(model, folder, part="norm"):
    """A copy of the checkpoint, with other values for the weights that have `part` in their names."""
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    weights |= {
        name: (x + torch.rand(x.shape) - 0.5).to(x.dtype) for name, x in weights.items() if part in name
    }
    for each in folder, folder / UNQUANTISED:
        save_file(weights, each / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint("gemma3", tmp_path_factory.mktemp("gemma3"), num_hidden_layers=2)


def start_with_few_sizes(folder, model, **how):
    return start(
        folder, model, max_num_seqs=2, compilation_config={"cudagraph_capture_sizes": [1, 2, 4]}, **how
    )


def start_at_the_default_level(folder, model):
    """There every value is hoisted. At -O3, generated kernels take most of them in."""
    return start_with_few_sizes(folder, model, optimization_level=2)


@pytest.fixture(scope="module")
def llm(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("engine")
    with contextlib.closing(Forked(start_at_the_default_level, folder, model, env=SIMULATED)) as engine:
        yield engine


@pytest.mark.parametrize("way", ["data.copy_", "a raw pointer", pytest.param("new data", marks=slow)])
def test_an_update_between_two_steps_of_a_request_counts_at_once(llm, model, tmp_path, way):
    """Only the last norm changes, so the KV cache stays right for the new weights."""
    other, steps, step = (
        retrained(model, tmp_path / "other", "model.norm"),
        itertools.count(),
        llm.llm_engine.step,
    )
    llm.collective_rpc(update, args=("data.copy_", model))

    def step_and_update():
        if next(steps) == 1:
            update(worker_of(llm), way, other)
        return step()

    with replaced(llm.llm_engine, "step", step_and_update):
        served = serve_traffic(llm, [dataclasses.replace(REQUESTS[0], length=8)])
    (answer,), old = served.answers, 2  # with async scheduling, the second step was on its way already
    rest = type(answer)(answer.prompt + answer.tokens[:old], answer.tokens[old:], answer.logprobs[old:])
    assert served.sizes("FULL") and judge(other, [rest]).wrong == 0 < judge(model, [rest]).wrong


def test_an_update_reaches_every_norm_in_every_kind_of_graph(llm, model, tmp_path):
    other = retrained(model, tmp_path / "other")
    llm.collective_rpc(update, args=("default_weight_loader", other))
    served = serve_traffic(llm, [*REQUESTS, Request(9, {"prompt_token_ids": [3] * 9}, 2)])
    assert {mode for mode, _ in served.steps} == {"FULL", "PIECEWISE", "NONE"}
    assert judge(other, served.answers).wrong == 0 < judge(model, served.answers).wrong


def serve_with_a_forward_that_writes(folder, model, other):
    """An offload that we do not know: each layer's op finds the last norm by itself, and refills it."""
    from vllm.model_executor.models.gemma3 import Gemma3MLP

    plant_op(Gemma3MLP)
    norm = []
    FAULT.during_capture = lambda x: norm and norm[0].data.copy_(norm[1])

    def find_the_norm(module, name, child):
        if name == "norm":
            norm[:] = child.weight, child.weight.data.clone()

    with (
        torch.nn.modules.module.register_module_module_registration_hook(find_the_norm),
        warnings_logged() as said,
    ):
        llm = start_at_the_default_level(folder, model)
    norm[1].copy_(load_file(other / "model.safetensors")["model.norm.weight"])
    return serve_traffic(llm, REQUESTS).answers, said


@slow
def test_a_forward_that_writes_to_a_weight_ends_the_hoisting(model, tmp_path):
    other = retrained(model, tmp_path / "other", "model.norm")
    answers, said = run_forked(serve_with_a_forward_that_writes, tmp_path, model, other, env=SIMULATED).result
    assert judge(other, answers).wrong == 0
    assert "Going on without fold_weights, because the forward writes to a weight" in said


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_vllm_serve_follows_each_kind_of_update(tmp_path, ranks):
    flags = [f"-tp={ranks}", "--worker-extension-cls=tests.planted.weight_updates.Extension"]
    flags += ["--enable-sleep-mode", '--additional-config={"enable_cpu_binding": false, "weight_nz_mode": 0}']
    with served_over_http(tmp_path, "gemma3", "auto", *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        checkpoints = itertools.cycle([retrained(tmp_path / "model", tmp_path / "other"), tmp_path / "model"])

        def reload(path):
            server.text("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})

        def sleep_and_reload(path):
            server.text("/sleep?level=2", {})
            server.text("/wake_up?tags=weights", {})
            reload(path)
            server.text("/wake_up?tags=kv_cache", {})

        def by(way):
            return lambda path: server.text("/collective_rpc", {"method": "update", "args": [way, path]})

        wrong = {}
        for name, change in (
            {"reload": reload, "sleep": sleep_and_reload} | {w: by(w) for w in WAYS}
        ).items():
            change(str(checkpoint := next(checkpoints)))
            replays = server.metric('ascend_compile_steps_total{mode="FULL"}')
            wrong[name] = judge(checkpoint, serve_traffic_over_http(server, given=REQUESTS)).wrong
            assert server.metric('ascend_compile_steps_total{mode="FULL"}') > replays
        assert wrong == dict.fromkeys(wrong, 0)
        assert server.output.count("Capturing the graphs again") == 2 * ranks  # the last two ways


@slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["gemma3", "qwen3-next"])
def test_vllm_serve_with_offloaded_weights(tmp_path, name, ranks):
    # By the modelled clock, a generated add + norm loses to the vendor's at large batches.
    slower = "add_norm_[0-9a-f]+ was slower in its self-check"
    ours = over_http(tmp_path, name, "auto", f"-tp={ranks}", *OFFLOAD, allowed=slower)
    # Ranks round their partial sums, which transformers does not. Stock shows what that costs, with no
    # offload, since its pieces replay without waiting for the weights.
    stock = over_http(tmp_path / "stock", name, "off", f"-tp={ranks}") if ranks > 1 else None
    assert_right(ours, stock)
