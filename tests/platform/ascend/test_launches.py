"""Launches from one attention call to the next, in the null NPU's log of a FULL graph at -O3."""

import pytest

from tests.support.commands import ascend_compile
from tests.support.compiling import Outcome
from tools.null_npu.engine import run_engine
from tools.null_npu.models import write_model


@pytest.mark.parametrize(
    ("model", "launches"),
    [
        ("llama", 9),
        ("qwen3", 9),
        ("qwen3-w8a8-other-sizes", 10),
        ("qwen3-w8a8-dynamic", 10),
        ("gemma3", 9),
    ],
)
def test_launches(tmp_path, model, launches):
    run = run_engine(tmp_path, model, traffic=True)
    assert len(run.log.layer()) == launches
    assert sum(graph["launches"] for graph in run.report["graphs"]) == run.log.captured()
    assert len(run.served.sizes("FULL")) > 1 and len(run.served.sizes("PIECEWISE")) > 1


def test_moe_layers_that_take_their_name_compile_once(tmp_path):
    shallow, deep = (
        run_engine(tmp_path / str(n), "qwen3-moe", config={"num_hidden_layers": n}) for n in (2, 8)
    )
    assert len(deep.log.layer()) == 14
    assert [(run.report["pieces"], run.report["distinct_pieces"]) for run in (shallow, deep)] == [
        (3, 3),
        (9, 3),
    ]


def test_with_custom_ops_off_the_same_rules_fire(tmp_path):
    run = run_engine(tmp_path, "qwen3", compilation_config={"custom_ops": ["none"]})
    assert Outcome(run.report).fused == {
        "rms_norm": 1,
        "qk_norm_rope": 3,
        "add_rms_norm": 6,
        "swiglu": 3,
        "generate": 4,
    }


def test_two_ranks_fuse_the_all_reduce_for_prefill_only(tmp_path):
    run = run_engine(
        tmp_path,
        "qwen3",
        options={"enable": "matmul_all_reduce"},
        tensor_parallel_size=2,
        max_num_batched_tokens=1024,
    )
    assert Outcome(run.report).fused["matmul_all_reduce"] == 6 and "aclnnMatmulAllReduce" in " ".join(
        run.log.lines
    )
    assert run.log.layer().count("HcclAllReduce") == 2


@pytest.mark.slow
def test_bench_counts_launches_and_gives_no_speed(tmp_path):
    flags = [
        "--load-format=dummy",
        "--skip-tokenizer-init",
        '--additional-config={"enable_cpu_binding": false}',
    ]
    flags += ["--max-num-seqs=2", "--only=O3,baseline", "--starts=1", "--json"]
    measures = ascend_compile("bench", write_model("llama", tmp_path / "model"), *flags, cwd=tmp_path).json[
        "measures"
    ]
    assert measures.keys() == {"launches", "compile", "backend"}
    assert measures["launches"]["O3"] < measures["launches"]["vllm-ascend"]
