import json
import subprocess

import pytest

from ascend_compile.cli import main
from ascend_compile.devices.host import kernels
from tests.support.commands import ascend_compile
from tests.support.workloads import slow
from tools.forked import private_vllm_cache
from tools.host import write_tiny_model


@pytest.fixture
def doctor(capfd, monkeypatch):
    # Asking vLLM for its platform would activate ours in this process.
    monkeypatch.setattr("ascend_compile.platform.selection.describe_platform", lambda: "host")

    def doctor(*flags):
        return main(["doctor", *flags]), *capfd.readouterr()

    return doctor


def test_every_host_kernel_passes():
    result = json.loads(subprocess.check_output(["ascend-compile", "doctor", "--json"]))
    assert (result["format"], result["platform"], result["versions"]["vllm"]) == (1, "host", "0.35.0")
    assert len(result["kernels"]) == 9
    assert all(row["status"] == "passed" and row["error"] <= 1 for row in result["kernels"])


def test_a_wrong_kernel_is_a_finding(doctor, monkeypatch):
    monkeypatch.setattr(kernels, "combine", lambda a, b, *how: a * b)
    status, out, _ = doctor()
    assert status == 1
    assert [line.split()[0] for line in out.splitlines() if line.split()[1:2] == ["failed"]] == [
        "host::swiglu",
        "host::geglu",
        "host::scale_add",
    ]


def examine(folder, *flags):
    tiny = "-O3", "--dtype=float32", "--skip-tokenizer-init", "--max-num-seqs=4", "--kv-cache-memory-bytes=1M"
    model, cache = write_tiny_model("qwen3", folder / "model"), private_vllm_cache(folder / "cache")
    return ascend_compile("doctor", model, *tiny, *flags, "--json", VLLM_CACHE_ROOT=cache)


@slow
def test_a_kernel_that_is_wrong_at_the_models_shapes_is_a_finding_though_it_serves(tmp_path):
    done = examine(tmp_path, "--worker-extension-cls=tests.planted.wrong_rule.Extension")
    model = done.json["model"]
    (failed,) = (row for row in model["kernels"] if row["status"] != "passed")
    assert (done.status, model["serves"], failed["kernel"]) == (1, True, "host::swiglu")
    assert failed["shapes"]["x"][-1] == 192 and {"FULL", "PIECEWISE"} == {
        g["mode"] for g in model["graphs_run"]
    }


@slow
def test_a_model_that_starts_and_then_dies_at_two_requests_will_not_serve(tmp_path):
    done = examine(tmp_path, "--worker-extension-cls=tests.planted.one_request_only.Extension")
    model = done.json["model"]
    assert (done.status, model["serves"]) == (1, False) and model["start_seconds"]
    assert "overlapping requests" in model["failure"] and "a second request" in done.json["findings"][0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--jsn"], "unrecognized arguments: --jsn"), (["any", "--device=host"], "without a model")],
)
def test_bad_usage(doctor, flags, cause):
    status, _, error = doctor(*flags)
    assert status == 2 and cause in error


def test_a_cut_config_is_refused_before_any_kernel_is_tried(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 6')
    done = ascend_compile("doctor", tmp_path)
    assert "cannot read" in done.refusal() and "kernel" not in done.err


def test_asking_for_an_npu_that_is_not_there(doctor):
    status, _, error = doctor("--device", "ascend")
    assert status == 2 and "needs torch_npu and an NPU" in error
