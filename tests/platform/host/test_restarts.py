"""Engines that start one after another on one cache, with vLLM's own AOT cache on."""

import os
import signal

import pytest

from ascend_compile.backend.pipeline import Pipeline
from tests.support.engines import PROMPTS, report_in, settings_in
from tools.forked import ForkedError, run_forked
from tools.host import expected_tokens, generate, start

TWELVE = [1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 56, 64]


def _serve(folder, model, engine_args, prepare):
    if prepare:
        prepare()
    return generate(start(folder, model, **engine_args), PROMPTS, 4)


def serve(folder, model, prepare=None, sizes=(64,), **engine_args):
    engine_args["compilation_config"] = {
        "cudagraph_capture_sizes": list(sizes),
        **engine_args.get("compilation_config", {}),
    }
    finished = run_forked(_serve, folder, model, engine_args, prepare, env={"VLLM_USE_AOT_COMPILE": "1"})
    assert finished.result == expected_tokens(model, PROMPTS, 4)
    return report_in(folder), finished.output


def die_while_storing_the_second_piece():
    replace, stored = os.replace, []

    def dying(source, target):
        stored.extend([target] if '"compilation"' in open(source, errors="ignore").read(200) else [])  # noqa: PTH123, SIM115
        if len(stored) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = dying


def forbid_fusion_work():
    del Pipeline.optimise


def test_a_killed_start_a_cold_one_a_warm_one_and_a_changed_option(tmp_path, qwen3):
    with pytest.raises(ForkedError, match="The process died"):
        serve(tmp_path, qwen3, die_while_storing_the_second_piece)
    cold, _ = serve(tmp_path, qwen3)
    assert cold["cache"]["status"] == "miss"

    warm, output = serve(tmp_path, qwen3, forbid_fusion_work)
    assert warm["cache"] == {"status": "hit", "reason": None} and warm["remarks"] == cold["remarks"]
    assert "Directly load AOT compilation" in output

    changed, _ = serve(tmp_path, qwen3, options={"disable": "swiglu"})
    assert changed["cache"]["status"] == "miss" and "disable" in changed["cache"]["reason"]
    assert "swiglu" not in {remark["rule"] for remark in changed["remarks"]}


def test_a_cache_folder_that_cannot_be_made(tmp_path, qwen3):
    (tmp_path / "file").touch()
    report, output = serve(
        tmp_path, qwen3, compilation_config={"cache_dir": str(tmp_path / "file" / "cache")}
    )
    assert "cannot be written" in output and "cannot be written" in settings_in(report)["cache_dir"][2]


def test_twelve_sizes_take_little_more_memory_than_the_largest(tmp_path, qwen3):
    (one, _), (twelve, _) = serve(tmp_path, qwen3), serve(tmp_path, qwen3, sizes=TWELVE)
    assert {graph["tokens"] for graph in twelve["graphs"]} == set(TWELVE)
    assert 0 < twelve["memory"]["pool"] <= 1.3 * one["memory"]["pool"]
