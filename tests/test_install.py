"""Installed outside the checkout, beside the packages of this environment."""

import subprocess
import sys
import sysconfig

import pytest

from tests.support.commands import ROOT
from tests.support.workloads import slow
from tools.host import expected_tokens, write_tiny_model
from tools.served import serve


@slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves(tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python, pip = tmp_path / "venv/bin/python", [sys.executable, "-m", "pip", "-q"]
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        (wanted,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "--python", python, "install", "--no-deps", "--no-compile", wanted], check=True)
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    model = write_tiny_model("qwen3", tmp_path / "model")
    flags = [
        "-O3",
        "--dtype=float32",
        "--skip-tokenizer-init",
        "-cc.cudagraph_capture_sizes=[4]",
        "-cc.debug_dump_path=dump",
    ]
    with serve(
        [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags], tmp_path, {"PYTHONPATH": ""}
    ) as server:
        assert [server.complete([1, 2, 3], max_tokens=4)[0]["token_ids"]] == expected_tokens(
            model, [[1, 2, 3]], 4
        )
        assert server.metric('ascend_compile_steps_total{mode="FULL"}') == 3
    assert list(packages.glob("ascend_compile/platform/dynamo/__pycache__/adapter.*"))
    names = {path.name for path in (tmp_path / "dump/rank_0_dp_0").iterdir()}
    assert {"report.json", "index.html", "dynamo_code_0.py", "piece_0_3_lowered.py"} <= names
