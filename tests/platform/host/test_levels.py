"""Each level and mode gives transformers' tokens, and the report says what it did."""

import sys
from collections import Counter

import torch

from tests.support.compiling import Outcome
from tests.support.engines import PROMPTS, report_in, runner_of, settings_in
from tools.forked import run_forked
from tools.host import expected_tokens, generate, start, write_tiny_model

SIZES = {"cudagraph_capture_sizes": [4, 48]}


def _serve(folder, model, engine_args):
    return generate(start(folder, model, **engine_args), PROMPTS, 8)


def serve(folder, model, **engine_args):
    finished = run_forked(_serve, folder, model, engine_args)
    assert finished.result == expected_tokens(model, PROMPTS, 8)
    return report_in(folder)


def graphs(report):
    return Counter(graph["mode"] for graph in report["graphs"])


def test_o0_compiles_and_captures_nothing(tmp_path, llama):
    report = serve(tmp_path, llama, optimization_level=0)
    assert (report["remarks"], report["graphs"], report["cache"]["status"]) == ([], [], "off")


def test_enforce_eager_means_o0(tmp_path, qwen3):
    report = serve(tmp_path, qwen3, enforce_eager=True)
    assert (report["remarks"], report["graphs"]) == ([], [])
    assert settings_in(report)["level"] == (3, 0, "--enforce-eager means -O0")


def test_o1_is_piecewise(tmp_path, llama):
    report = serve(tmp_path, llama, optimization_level=1, compilation_config=SIZES)
    assert graphs(report) == {"PIECEWISE": 2}
    assert Outcome(report).fused == {"rms_norm": 1, "add_rms_norm": 4, "rope": 4, "swiglu": 2, "linear": 8}


def test_o2_fuses_the_same_with_custom_ops_on_and_off(tmp_path, qwen3):
    for setting in "all", "none":
        report = serve(
            tmp_path / setting,
            qwen3,
            optimization_level=2,
            compilation_config={**SIZES, "custom_ops": [setting]},
        )
        assert graphs(report) == {"PIECEWISE": 2, "FULL": 2}
        assert Outcome(report).fused == {
            "rms_norm": 5,
            "add_rms_norm": 4,
            "rope": 2,
            "swiglu": 2,
            "linear": 8,
        }


def test_no_graphs_still_compiles_and_compile_sizes_are_specialised(tmp_path, qwen3):
    report = serve(tmp_path, qwen3, compilation_config={"cudagraph_mode": "NONE", "compile_sizes": [3]})
    assert not report["graphs"] and Outcome(report).fused["linear"] == 16
    assert settings_in(report)["compile_sizes"] == ([3], [3], None)


def test_no_compilation_still_captures_within_a_budget(tmp_path, qwen3):
    config = {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 8, 16, 48]}
    report = serve(
        tmp_path,
        qwen3,
        options={"max_graphs": 2, "check": True, "capture_fusion": False},
        compilation_config=config,
    )
    assert (report["remarks"], graphs(report)) == ([], {"FULL": 2})
    requested, effective, reason = settings_in(report)["cudagraph_capture_sizes"]
    assert (requested, effective) == ([4, 8, 16, 48], [16, 48]) and "max_graphs=2" in reason


def test_without_a_c_compiler(tmp_path, qwen3):
    report = serve(tmp_path, qwen3, env={"CC": "absent-compiler"}, compilation_config=SIZES)
    assert graphs(report)["FULL"] == 2 and "no C compiler" in Outcome(report).why("swiglu")


def test_stock_inductor_is_still_there(tmp_path, qwen3):
    report = serve(tmp_path, qwen3, compilation_config={"backend": "inductor"})
    assert not report["remarks"] and "Inductor" in settings_in(report)["cudagraph_mode"][2]


def python_calls_in_a_replay(folder, layers):
    model = write_tiny_model("llama", folder / "model", num_hidden_layers=layers)
    sizes = {"cudagraph_capture_sizes": [1], "cudagraph_mode": "FULL_DECODE_ONLY"}
    llm = start(folder, model, {"dump_dir": None}, compilation_config=sizes, kv_cache_memory_bytes=4 << 20)
    generate(llm, PROMPTS[:1], 3)
    manager, calls = runner_of(llm).cudagraph_manager, []
    (batch,) = manager.graphs
    with torch.inference_mode():
        sys.setprofile(lambda frame, event, argument: calls.append(event))
        manager.run_fullgraph(batch)
        sys.setprofile(None)
    return calls.count("call") + calls.count("c_call")


def test_a_full_replay_makes_the_same_python_calls_for_3_layers_as_for_30(tmp_path):
    shallow, deep = (run_forked(python_calls_in_a_replay, tmp_path / str(n), n).result for n in (3, 30))
    assert 0 < shallow == deep
