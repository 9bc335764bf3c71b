import json
import subprocess

import pytest

from ascend_compile.cli import main
from ascend_compile.devices.host import kernels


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
    monkeypatch.setattr(kernels, "gated", lambda gate, up, activation: gate * up)
    status, out, _ = doctor()
    assert status == 1
    assert [line.split()[0] for line in out.splitlines() if " failed " in line] == [
        "host::swiglu",
        "host::geglu",
    ]


def test_asking_for_an_npu_that_is_not_there(doctor):
    status, _, error = doctor("--device", "ascend")
    assert status == 2 and "needs torch_npu and an NPU" in error
