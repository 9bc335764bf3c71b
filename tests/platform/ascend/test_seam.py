"""Real vllm-ascend with our classes in it."""

import contextlib
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from ascend_compile.graph_capture.errors import CaptureError
from ascend_compile.platform import compat
from ascend_compile.platform.vllm_types import Feature
from tests.support.compiling import Outcome
from tests.support.engines import (
    FAULT,
    PROMPTS,
    plant_op,
    replaced,
    report_in,
    runner_of,
    settings_in,
    warnings_logged,
    worker_of,
)
from tests.support.probing import not_in_the_engine, renamed
from tools.forked import Forked, ForkedError, run_forked
from tools.host import generate
from tools.null_npu.engine import SERVER_FLAGS, TRUSTING, run_engine, start
from tools.null_npu.log import LaunchLog
from tools.null_npu.models import write_model
from tools.null_npu.traffic import serve_traffic
from tools.served import serve

_CHECKED_ENGINE = """
import pathlib, sys
from tools.host import generate
from tools.null_npu.engine import start

generate(start(pathlib.Path(sys.argv[1]), "qwen3", {"num_hidden_layers": 1}, {"check": True}), [[1, 2, 3]], 2)
"""


def start_with_planted_op(folder):
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    plant_op(Qwen3MLP)
    return start(folder, "qwen3", max_num_seqs=4, compilation_config={"cudagraph_capture_sizes": [4, 48]})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engine")


@pytest.fixture(scope="module")
def llm(folder):
    with contextlib.closing(Forked(start_with_planted_op, folder)) as engine:
        yield engine


def launched_by(folder, action):
    before = len(LaunchLog.read(folder).lines)
    action()
    return LaunchLog.read(folder).lines[before:]


def test_a_piecewise_step_replays_every_piece_and_never_waits(llm, folder):
    lines = launched_by(folder, lambda: generate(llm, [[1, 2, 3]], 1))
    replays = [i for i, line in enumerate(lines) if line == "aclmdlRIExecuteAsync"]
    assert len(replays) == 4
    assert not [line for line in lines[replays[0] : replays[-1]] if "Synchronize" in line]


def test_each_full_replay_gets_its_own_update_of_attention(llm, folder):
    lines = launched_by(folder, lambda: generate(llm, [[4, 5, 6]], 4))
    marks = {"aclmdlRIExecuteAsync": "R", "aclmdlRICaptureTaskUpdateBegin": "U"}
    steps = "".join(marks.get(line, "") for line in lines).removeprefix("RRRR")
    assert steps in (3 * "RUUU", 3 * "UUUR")


def test_a_moved_buffer_is_captured_again_with_a_warning_that_names_it(llm, folder):
    buffers = runner_of(llm).input_buffers
    buffers.positions = buffers.positions.clone()
    with warnings_logged() as warnings:
        assert "aclmdlRICaptureBegin" in launched_by(folder, lambda: generate(llm, PROMPTS, 3))
    assert len(warnings) == 1 and "input_buffers.positions changed its address" in warnings[0]


def test_a_tensor_that_only_a_triton_kernel_reads_is_guarded(llm, folder):
    weight = runner_of(llm).get_model().model.layers[1].self_attn.q_norm.weight
    weight.data = weight.data.clone()
    with warnings_logged() as warnings:
        generate(llm, PROMPTS, 3)
    assert len(warnings) == 1 and "layers.1.self_attn.q_norm.weight changed its address" in warnings[0]


def test_a_wrapper_passes_on_attributes_and_lacks_the_rest(llm):
    wrapper = worker_of(llm).ascend_compile.session.wrappers[0]
    assert wrapper.graph is wrapper.runnable.graph and not hasattr(wrapper, "no_such_name")
    assert not hasattr(object.__new__(type(wrapper)), "graph")


def test_a_weight_that_is_replaced_from_inside_the_engine_is_seen_when_its_memory_goes(llm):
    model, calls = runner_of(llm).get_model(), []

    def replace_at_the_second_step(module, args, logits):
        calls.append(module)
        if len(calls) == 2:
            model.model.norm.weight.data = model.model.norm.weight.data.clone()

    with (
        model.logits_processor.register_forward_hook(replace_at_the_second_step),
        warnings_logged() as warnings,
    ):
        generate(llm, PROMPTS, 6)
    assert len(warnings) == 1 and "model.norm.weight changed its address" in warnings[0]


def test_a_moved_weight_is_captured_again_and_only_once(llm, folder):
    weight = runner_of(llm).get_model().model.norm.weight
    weight.data = weight.data.clone()
    captures = [
        launched_by(folder, lambda: generate(llm, PROMPTS, 3)).count("aclmdlRICaptureBegin") for _ in range(2)
    ]
    assert captures == [2 * 4 + 1, 0]


def read_back_to_the_cpu(x):
    x.sum().item()


def wait_for_the_stream(x):
    if torch.npu.is_current_stream_capturing():
        torch.npu.current_stream().synchronize()


@pytest.mark.parametrize(
    ("fault", "line", "cause"),
    [
        (read_back_to_the_cpu, 1, "reads a value back to the CPU"),
        (wait_for_the_stream, 2, "waits for the device"),
    ],
)
def test_a_failed_capture_names_its_line_and_leaves_the_engine_usable(llm, folder, fault, line, cause):
    recapture = worker_of(llm).ascend_compile.recapture
    where = f"test_seam.py:{fault.__code__.co_firstlineno + line} "
    with replaced(FAULT, "during_capture", fault), pytest.raises(CaptureError, match=f"{where}.*{cause}"):
        recapture()
    recapture()
    assert launched_by(folder, lambda: generate(llm, PROMPTS, 3)).count("aclmdlRIExecuteAsync") == 4 + 2


def test_running_out_of_streams_becomes_advice(llm):
    recapture = worker_of(llm).ascend_compile.recapture
    os.environ["NULL_NPU_MAX_GRAPHS"] = "0"
    with pytest.raises(CaptureError, match=r"207008.*Capture fewer sizes"):
        recapture()
    del os.environ["NULL_NPU_MAX_GRAPHS"]
    recapture()


def test_vllm_ascend_can_clear_our_graphs(llm):
    from vllm_ascend.compilation.acl_graph import _acl_graph_wrappers

    assert set(_acl_graph_wrappers) == set(worker_of(llm).ascend_compile.session.wrappers) != set()


def rebind_a_derived_weight(folder):
    llm = start(folder, "deepseek-v3", config={"num_hidden_layers": 2})
    serve_traffic(llm, logprobs=False)
    latent = next(
        m.impl for m in runner_of(llm).get_model().modules() if hasattr(getattr(m, "impl", None), "W_UK_T")
    )
    latent.W_UK_T = latent.W_UK_T.clone()
    with warnings_logged() as warnings:
        generate(llm, PROMPTS, 3)
    return warnings


def test_a_weight_that_attention_derives_and_no_module_holds_is_guarded(tmp_path):
    (warning,) = run_forked(rebind_a_derived_weight, tmp_path).result
    assert "Capturing the graphs again" in warning and "impl.W_UK_T changed its address" in warning


def start_with_a_waiting_drafter(folder):
    from vllm.model_executor.models.llama import LlamaMLP  # the target runs transformers' own

    plant_op(LlamaMLP)
    FAULT.during_capture = wait_for_the_stream
    drafter = write_model("llama", folder / "drafter", num_hidden_layers=1)
    config = {"method": "eagle", "model": str(drafter), "num_speculative_tokens": 1}
    start(folder, "llama", speculative_config=config)


def test_a_wait_in_a_draft_model_is_an_error_at_its_line(tmp_path):
    line = wait_for_the_stream.__code__.co_firstlineno + 2
    with pytest.raises(ForkedError, match=f"CaptureError: capture failed at test_seam.py:{line} "):
        run_forked(start_with_a_waiting_drafter, tmp_path)


def test_switches_reach_our_rules_and_no_graphs_still_compiles(tmp_path):
    run = run_engine(
        tmp_path,
        "qwen3-w8a8",
        compilation_config={
            "cudagraph_mode": "NONE",
            "pass_config": {"fuse_act_quant": False, "fuse_attn_quant": True},
        },
        additional_config={"ascend_compilation_config": {"fuse_qknorm_rope": False}},
    )
    assert not run.log.graphs()
    assert Outcome(run.report).fused.keys() - {"generate"} == {
        "rms_norm",
        "add_rms_norm",
        "norm_quant",
        "rope",
        "swiglu",
    }
    requested, effective, reason = settings_in(run.report)["pass_config.fuse_attn_quant"]
    assert (requested, effective) == (True, False) and "splitting ops" in reason


def start_under_an_old_number(folder):
    import vllm.version

    vllm.version.__version__ = "0.22.1"
    multiprocessing.process._parent_process = None  # as in the process that a user starts
    return len(generate(start(folder, "qwen3"), [[1, 2, 3]], 2)[0])


@pytest.mark.slow
def test_if_we_cannot_attach_the_log_says_why_and_vllm_serves(tmp_path):
    finished = run_forked(start_under_an_old_number, tmp_path)
    assert (
        finished.result == 2
        and finished.output.count("cannot attach, so vLLM runs without it: vLLM 0.22.1 is too old") == 1
    )


@pytest.mark.slow
def test_vllm_serve_starts_without_us_when_a_method_that_we_patch_is_renamed(tmp_path):
    copies = renamed(tmp_path / "packages", ["run_fullgraph"], "vllm", "vllm_ascend")
    env = {"NULL_NPU_LOG": str(tmp_path), "PYTHONPATH": f"{copies}:{os.environ['PYTHONPATH']}"}
    model = write_model("qwen3", tmp_path / "model", num_hidden_layers=1)
    with serve(
        ["vllm", "serve", model, "-O3", *SERVER_FLAGS, "--max-model-len=256"], tmp_path, env
    ) as server:
        assert len(server.complete([1, 2, 3], max_tokens=4, ignore_eos=True)[0]["token_ids"]) == 4
        (warning,) = [line for line in server.output.splitlines() if "ascend_compile cannot attach" in line]
        assert "CudaGraphManager.run_fullgraph" in warning and "ascend_compile on" not in server.output
    assert LaunchLog.read(tmp_path).full_graphs()


def serve_with_renamed_copies(folder):
    command = [sys.executable, "-c", _CHECKED_ENGINE, folder]
    env = {**os.environ, "PYTHONPATH": f"{folder / 'packages'}:{os.environ['PYTHONPATH']}"}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_a_name_that_only_fusion_or_the_check_needs_costs_only_that(tmp_path):
    renamed(tmp_path / "packages", ["_warmup_for_capture", "run_pw_graph"], "vllm", "vllm_ascend")
    output, settings = serve_with_renamed_copies(tmp_path), settings_in(report_in(tmp_path))
    assert report_in(tmp_path)["pieces"] and "became False: this vLLM has no" in output
    assert "_warmup_for_capture" in settings["capture_fusion"][2] and "run_pw_graph" in settings["check"][2]


def test_the_probe_finds_nothing_missing_and_each_name_of_vllm_ascends_that_goes(tmp_path):
    assert compat.obstacle("ascend", "0.35.0") is compat.why_without(Feature.FUSION, "ascend") is None
    names = ["_acl_graph_wrappers", "enable_sp", "enable_fused_mc2"]
    copies = renamed(tmp_path, [*names, "register_task"], "vllm_ascend")
    assert [name for name in names if name not in compat.obstacle("ascend", "0.35.0", copies)] == []
    assert "UpdatableGraph.register_task" in compat.why_without(Feature.FUSION, "ascend", copies)


def test_only_torchair_needs_vllm_ascends_compiler(tmp_path):
    copies = renamed(tmp_path, ["no such name"], "vllm_ascend")
    shutil.rmtree(copies / "vllm_ascend/compilation/passes")
    for name in "compiler_interface", "graph_fusion_pass_manager":
        (copies / f"vllm_ascend/compilation/{name}.py").unlink()
    assert compat.obstacle("ascend", "0.35.0", copies) is None
    assert compat.why_without(Feature.FUSION, "ascend", copies) is None
    assert "npugraph_ex_compile" in compat.why_without(Feature.TORCHAIR, "ascend", copies)


def test_the_probe_sees_what_torch_npu_lacks(monkeypatch):
    import torch_npu

    monkeypatch.delattr(torch_npu._C, "_weak_ref_tensor")
    monkeypatch.delattr(torch_npu.npu, "graph_task_group_end")
    assert compat.obstacle("ascend", "0.35.0").endswith("lacks torch_npu._C._weak_ref_tensor")
    assert "graph_task_group_end" in compat.why_without(Feature.FUSION, "ascend")


def test_the_protocols_describe_the_live_objects(llm):
    assert not_in_the_engine(llm, Feature.ASCEND) == []


def test_off_leaves_vllm_ascend_as_it_is(tmp_path):
    run = run_engine(tmp_path, "qwen3", {"ASCEND_COMPILE": "off"})
    assert len(run.log.layer()) == 17 and "ascend_compile on" not in run.output


def test_a_step_with_a_prompt_has_a_graph_unless_the_user_chose_the_sizes(tmp_path):
    ours = run_engine(tmp_path / "ours", "qwen3", traffic=True)
    assert 64 in ours.served.sizes("PIECEWISE") and not ours.served.sizes("NONE")
    assert "also get graphs, of 64, 128, 192, 256 tokens" in ours.output
    theirs = run_engine(tmp_path / "theirs", "qwen3", compilation_config={"max_cudagraph_capture_size": 8})
    assert max(graph["tokens"] for graph in theirs.report["graphs"]) == 8
    assert "over 8 tokens run without a graph, because you chose the capture sizes" in theirs.output


def test_vllm_serve(tmp_path):
    command = ["vllm", "serve", write_model("llama", tmp_path / "model"), "-O3", *SERVER_FLAGS, TRUSTING]
    with serve(command, tmp_path, {"NULL_NPU_LOG": str(tmp_path)}) as server:
        server.complete([1, 2, 3], max_tokens=4, ignore_eos=True)
        assert [
            server.metric(f'ascend_compile_steps_total{{mode="{mode}"}}') for mode in ("PIECEWISE", "FULL")
        ] == [1, 3]
        assert server.metric("ascend_compile_padded_tokens_total") == 1
        engine = r'\{[^}]*engine="0"[^}]*model_name="[^}]*\}'
        for name, value in ("info", 1), ("rules_off", 0), ("recaptures_total", 0):
            assert re.search(rf"^ascend_compile_{name}{engine} {value}\.0$", server.text("/metrics"), re.M)
        assert server.output.count(" is attached.") == 1 and "Rehearsing the FULL graphs" in server.output
        assert "on Ascend A2: fused " in server.output and "of stock's own fused kernels" in server.output
        assert "ascend_compile replaces vllm-ascend's compiler (npugraph_ex)" in server.output
    log = LaunchLog.read(tmp_path)
    assert {"AddRmsNorm", "SwiGlu"} <= set(log.piecewise_graphs()[1]) & set(log.layer())


def test_doctor_calls_every_kernel_through_torch_npu(tmp_path):
    """Nothing here computes, so doctor must say that, and no kernel may fail to launch."""
    done = subprocess.run(
        ["ascend-compile", "doctor", "--json"], cwd=tmp_path, capture_output=True, text=True
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["platform"], result["device"]) == (1, "ascend", "Ascend A2")
    tried = [row for row in result["kernels"] if row["status"] != "skipped"]
    assert len(tried) == 22 and [row for row in tried if row["status"] != "launched"] == []
    assert len(result["findings"]) == 1 and "computes nothing" in result["findings"][0]
    assert result["versions"]["CANN"] and result["versions"]["driver"] and "910B" in result["chip"]


def test_dump_shows_the_kernels_of_two_ranks_with_no_weights(tmp_path):
    model = write_model("qwen3-32b-w8a8", tmp_path / "model")
    flags = ["-O3", "-tp=2", "--skip-tokenizer-init", "--max-num-batched-tokens=512", "--json"]
    done = subprocess.run(
        ["ascend-compile", "dump", model, *flags, "--out=dump"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    outcome = Outcome(json.loads(done.stdout))
    assert outcome.fused["qk_norm_rope"] == 3 and "is 25600, and must be at most 8192" in outcome.why(
        "swiglu_quant"
    )
    assert "npu.npu_add_rms_norm_quant(" in (tmp_path / "dump/piece_1_3_lowered.py").read_text()
