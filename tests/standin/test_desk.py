"""`estimate` and `dump` from a wheel, on a machine with no vLLM and no checkout."""

import os
import re
import subprocess
import sys

from tests.support.commands import ROOT, ascend_compile
from tests.support.workloads import slow
from tools.null_npu.models import write_model


def test_a_failed_download_is_named_and_leaves_nothing_that_passes_for_ready(tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name in "uv", "micromamba":
        (tools / name).symlink_to("/bin/false")
    env = {"PATH": f"{tools}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path)}
    done = ascend_compile("estimate", write_model("qwen3", tmp_path / "model"), **env)
    assert done.status == 2 and "It downloads Python 3.12, torch" in done.err and "Traceback" not in done.err
    assert "`micromamba create` failed with status 1" in done.err and not list(tmp_path.rglob("ready"))


def test_a_missing_compiler_is_named_before_any_download(tmp_path):
    env = {"PATH": os.path.dirname(sys.executable), "XDG_CACHE_HOME": str(tmp_path)}  # noqa: PTH120
    assert (
        "install gcc" in ascend_compile("estimate", write_model("qwen3", tmp_path / "model"), **env).refusal()
    )


@slow
def test_they_set_up_their_own_environment_once(tmp_path):
    pip, venv = [sys.executable, "-m", "pip", "-q"], tmp_path / "venv"
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    wanted = (
        "--no-deps",
        *tmp_path.glob("*.whl"),
        "pip",
        "rich",
        "pygments",
        "markdown-it-py",
        "mdurl",
        "pygraphviz",
    )
    subprocess.run([*pip, "--python", venv / "bin/python", "install", *wanted], check=True)
    model = write_model("qwen3-head-64", tmp_path / "model")

    def run(*arguments):
        env = {**os.environ, "PYTHONPATH": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
        command = [venv / "bin/ascend-compile", *arguments, "--max-num-seqs=8"]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and not re.search(r"\wWarning", done.stderr), done.stderr[-3000:]
        return done

    first, second = run("estimate", model), run("dump", model, "--out=dump")
    assert "It downloads" in first.stderr and "Times are estimates" in first.stdout
    assert "It downloads" not in second.stderr and "the head size is 64, and must be 128" in second.stdout
    assert (tmp_path / "dump/index.html").exists()
