"""`doctor`, `verify` and `bench` with data parallelism."""

import json

import pytest

from ascend_compile.cli.doctor.collectives import described
from tests.support.commands import ascend_compile
from tests.support.workloads import QWEN3_MOE, slow
from tools.host import write_tiny_model

FLAGS = "-dp=2", "--dtype=float32", "--skip-tokenizer-init", "--max-num-seqs=8", "--kv-cache-memory-bytes=2M"
SIZES = "-O3", "-cc.cudagraph_capture_sizes=[4,32]"


@pytest.fixture
def experts(tmp_path):
    return write_tiny_model("qwen3_moe", tmp_path / "model", **QWEN3_MOE), "-ep", *FLAGS, *SIZES


@slow
def test_doctor_starts_every_replica(experts):
    model = ascend_compile("doctor", *experts, "--json").json["model"]
    assert (model["serves"], model["data_parallel_size"], model["failure"]) == (True, 2, None)


@slow
def test_one_replicas_failure_ends_the_others(experts):
    fault = "--worker-extension-cls=tests.planted.second_replica_dies.Extension"
    model = ascend_compile("doctor", *experts, fault, "--json").json["model"]
    assert model["serves"] is False and "the second replica" in model["failure"]


@slow
def test_verify_runs_every_graph_and_says_what_it_left_out(experts):
    result = ascend_compile("verify", *experts, "--json").json
    assert not result["fault"] and result["graphs_run"] == result["graphs_captured"] > 0
    assert any("every replica but the first" in gap for gap in result["not_compared"])


@slow
def test_bench_runs_its_engines_in_turn(experts, tmp_path):
    how = "--only=O3", "--in-turn", "--rounds=1", "--starts=1", "--out", tmp_path
    done = ascend_compile("bench", *experts, *how)
    result = json.loads(next(tmp_path.glob("bench_*.json")).read_text())
    assert done.status == 0 and "one after another" in done.out
    assert result["measures"]["decode_8"].keys() == {"O0", "O3"} and 0 < result["errors"]["O3"] < 1e-3


@slow
def test_a_dense_model_needs_one_replica(tmp_path):
    done = ascend_compile("doctor", write_tiny_model("qwen3", tmp_path / "model"), *FLAGS, "-O0", "--json")
    assert (done.json["model"]["serves"], done.json["model"]["data_parallel_size"]) == (True, 1)


def test_one_nodes_flags_are_refused(experts):
    assert "bench --servers" in ascend_compile("verify", *experts, "--data-parallel-size-local=1").refusal()


@pytest.mark.parametrize(
    ("exported", "aiv", "ending"),
    [
        (None, {"us": 10, "failure": None}, "Try serving with it."),
        (None, {"us": 19.5, "failure": None}, "=AIV."),
        ("AIV", {"us": 30, "failure": None}, "Try serving without it."),
        ("AIV", {"us": None, "failure": "no answer"}, "AIV mode: no answer"),
    ],
)
def test_doctor_advises_a_mode_only_for_a_clear_gain(exported, aiv, ending):
    found = {"ranks": 2, "exported": exported, "default": {"us": 20, "failure": None}, "AIV": aiv}
    assert described(found).endswith(ending)
