import json
import subprocess
import sys

import pytest
import torch

from ascend_compile.backend.pipeline import Pipeline
from tests.support.compiling import Block


@pytest.fixture
def start(trial):
    """Compiles as a new process would, and gives the cache's status."""

    def start(model=None, dtype=torch.float32, **options):
        torch._dynamo.reset()
        x = torch.randn(3, 64, dtype=dtype)
        return trial((model or Block()).to(dtype), x, x + 1, **{"level": 3} | options).report["cache"]

    return start


def entries(trial):
    return [
        path
        for path in (trial.folder / "cache").glob("*.json")
        if not path.name.startswith(("last-", "verdict-"))
    ]


def test_a_warm_start_does_no_fusion_work_and_keeps_the_remarks(start, trial, monkeypatch):
    assert start()["status"] == "miss"
    remarks = trial.outcome.report["remarks"]
    monkeypatch.delattr(Pipeline, "optimise")
    assert start() == {"status": "hit", "reason": None}
    assert trial.outcome.report["remarks"] == remarks


@pytest.mark.parametrize(
    "option",
    [
        {"level": 2},
        {"disable": ["swiglu"]},
        {"check": True},
        {"self_check": False},
        {"executor": "torchair"},
        {"max_graphs": 3},
    ],
    ids=str,
)
def test_a_miss_names_the_option_that_changed(start, option):
    start()
    status = start(**option)
    assert status["status"] == "miss" and next(iter(option)) in status["reason"]


@pytest.mark.parametrize(
    ("target", "value", "factor"),
    [
        ("ascend_compile.backend.compiler.source_digest", lambda: "edited", "ascend_compile's code"),
        ("torch.__version__", "99", "torch"),
        ("ascend_compile.devices.host.device.library", lambda: None, "availability of the C kernels"),
    ],
)
def test_a_miss_names_the_code_or_library_that_changed(start, monkeypatch, target, value, factor):
    start()
    monkeypatch.setattr(target, value)
    assert start() == {"status": "miss", "reason": f"{factor} changed"}


def test_another_graph_is_a_miss(start):
    start()
    assert start(Block(eps=0.5)) == {"status": "miss", "reason": "the graph changed"}
    assert start(dtype=torch.bfloat16) == {"status": "miss", "reason": "an input's dtype changed"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[1, 2]",
        lambda text: "\x80\x04cos\nsystem\n",
        lambda text: text.replace("1e-06", "0.5"),
    ],
)
def test_a_damaged_or_foreign_cache_costs_one_compile_and_a_warning(start, trial, caplog, damage):
    start()
    for path in (trial.folder / "cache").iterdir():
        path.write_text(damage(path.read_text()))
    assert start() == {"status": "miss", "reason": "a cache entry was damaged"}
    assert "Compiling again" in caplog.text
    assert start()["status"] == "hit"


def test_an_entry_under_another_name_is_not_used(start, trial):
    start()
    (first,) = entries(trial)
    start(Block(eps=0.5))
    (second,) = set(entries(trial)) - {first}
    second.write_text(first.read_text())
    assert start(Block(eps=0.5))["status"] == "miss"


def test_a_folder_that_cannot_be_made_costs_a_warning(start, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert start(cache_dir=tmp_path / "file" / "cache")["status"] == "miss"
    assert caplog.text.count("cannot be written") == 1


def test_processes_share_an_empty_cache_and_another_loads_what_they_saved(start, trial):
    code = f"""
import torch
from tests.support.compiling import Block, Trial, Path
x = torch.randn(3, 64)
Trial(Path({str(trial.folder)!r}))(Block(), x, x + 1, level=3)
"""
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    (entry,) = entries(trial)
    assert json.loads(entry.read_text())["format"] == 1
    assert start()["status"] == "hit"
