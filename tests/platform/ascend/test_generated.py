"""Launches in a layer with generated kernels, and those kernels in the vendor's compiler."""

import pytest

from tests.support.compiling import Outcome
from tests.support.lowering import assert_all_lower
from tests.support.workloads import slow
from tools.null_npu.engine import SIMULATED, run_engine
from tools.null_npu.models import FLEET, fleet_folder

_FLOAT16, _PARTIAL = {"dtype": "float16"}, {"partial_rotary_factor": 0.5}
_AROUND_GDN = ["full_attention", "linear_attention", "full_attention"]
SMALL = {
    "llama": ("llama", {}, 9),
    "llama, head 64, float16": ("llama-head-64", _FLOAT16, 9),
    "qwen2": ("qwen2", {}, 9),
    "qwen3": ("qwen3", {}, 9),
    "qwen3, head 64, float16": ("qwen3-head-64", _FLOAT16, 9),
    "qwen3, head 256, partial RoPE": ("qwen3", {"head_dim": 256, **_PARTIAL}, 9),
    "gemma3": ("gemma3", {}, 9),
    "qwen3-w8a8": ("qwen3-w8a8", {}, 10),
    "qwen3-w8a8-dynamic": ("qwen3-w8a8-dynamic", {}, 10),
    "qwen3-moe": ("qwen3-moe", {}, 14),
    "deepseek-v3": ("deepseek-v3", {}, 22),
    "qwen3-next": ("qwen3-next", {"layer_types": ["linear_attention", *["full_attention"] * 2]}, 20),
    "qwen3-next, an attention and a GDN layer": ("qwen3-next", {"layer_types": _AROUND_GDN}, 20 + 24),
}
WIDE = {"qwen3-32b": 9, "qwen3-32b-w8a8": 10, "qwen3-vl-30b": 14}


def on_the_null_npu(folder, model, **engine_args):
    return run_engine(folder, model, **{"max_num_seqs": 2, **engine_args})


def generated(run):
    return {remark["kernel"] for remark in run.report["remarks"] if remark["rule"] == "generate"} - {None}


@pytest.mark.parametrize("name", ["qwen3, head 64, float16", "qwen3-w8a8-dynamic"])
def test_the_vendors_compiler_takes_a_models_kernels_for_every_chip(tmp_path, name):
    model, config, launches = SMALL[name]
    run = on_the_null_npu(tmp_path, model, config=config)
    assert len(run.log.layer()) == launches
    lowered = assert_all_lower(tmp_path)  # a kernel with tiles has a plain form too
    assert lowered == generated(run) | {name.removesuffix("_tiles") for name in generated(run)}
    assert len(generated(run)) > 1


@slow
@pytest.mark.parametrize("name", SMALL)
def test_launches_after_the_self_check(tmp_path, name):
    model, config, launches = SMALL[name]
    run = run_engine(tmp_path, model, SIMULATED, config=config, load_format="dummy", max_num_seqs=2)
    assert len(run.log.layer()) == launches and "self-check" not in Outcome(run.report).why("generate")
    assert_all_lower(tmp_path)


@slow
@pytest.mark.parametrize("name", WIDE)
def test_launches_at_real_widths(tmp_path, name):
    run = on_the_null_npu(tmp_path, fleet_folder(name), **FLEET[name] | {"tensor_parallel_size": 1})
    assert len(run.log.layer()) == WIDE[name]
    assert_all_lower(tmp_path)
