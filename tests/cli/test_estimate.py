"""What `estimate` does without the null NPU. tests/platform/ascend/test_estimate.py has the rest."""

import json

import pytest

from ascend_compile.cli import main
from ascend_compile.platform.commands.weightless.layer_kinds import layer_counts
from tests.support.commands import ROOT, ascend_compile


def test_a_missing_model_is_refused_before_anything_is_downloaded(tmp_path):
    done = ascend_compile("estimate", tmp_path / "absent", XDG_CACHE_HOME=str(tmp_path))
    assert "there is no model at" in done.refusal() and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flag",
    [
        "--batches=0",
        "--batches=8,",
        "--batches=eight",
        "--batches=99999",
        f"--batches={','.join(map(str, range(1, 99)))}",
        "--context=-1",
        f"--context={'9' * 5000}",
        "--target=910",
    ],
    ids=lambda flag: flag[:20],
)
def test_a_bad_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["estimate", "any", flag])
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kinds", "counts"),
    [
        ("a" * 64, [1, 1, 1, 60, 1]),
        ("ddd" + "e" * 58, [1, 1, 1, 1, 56, 1]),  # the first expert layer follows a dense one
        ("lllf" * 16, [1, 1, 1, 15, 15, 15, 15, 1]),
        ("a" * 9 + "b", [1] * 10),
        ("aaa", [1, 1, 1]),
    ],
)
def test_the_first_layers_stand_for_all(kinds, counts):
    assert layer_counts(kinds) == counts


STORED = ROOT / "tests/stored/estimate_1.json"
STEP = {"launches": 9, "replayed": 8, "step_us": 2e4, "range_us": [1e4, 4e4]}
BATCH = {"tokens": 8, "requests": 8, "baseline": STEP, "ours": STEP, "saved_us": 0, "saved_range_us": [0, 0]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 2}, "in format 2"),
        ({"batches": None}, "batches cannot be"),
        ({"batches": [{**BATCH, "ours": {**STEP, "step_us": "fast"}}]}, "step_us cannot be 'fast'"),
        ({"context": 1024}, "--context 16"),
    ],
)
def test_bench_refuses_a_bad_estimate_before_it_runs(tmp_path, capsys, changes, cause):
    estimate = {**json.loads(STORED.read_text()), "context": 16, "batches": [BATCH], **changes}
    (tmp_path / "estimate.json").write_text(json.dumps(estimate))
    assert main(["bench", "any", f"--estimate={tmp_path / 'estimate.json'}", f"--out={tmp_path}"]) == 2
    assert cause in capsys.readouterr().err
