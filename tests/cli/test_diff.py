import dataclasses
import json
import shutil
from collections import Counter
from itertools import permutations

import pytest
import torch

from ascend_compile.cli import main
from ascend_compile.report import Report
from ascend_compile.timing.step import DecodeStep, compare
from tests.support.commands import ascend_compile
from tests.support.compiling import Block


@pytest.fixture
def dumped(trial):
    def dumped(**options):
        torch._dynamo.reset()
        trial(Block(), torch.randn(3, 64), torch.randn(3, 64), **options)
        return trial.dump

    return dumped


def test_a_lost_fusion_exits_with_1_and_a_gain_does_not(dumped):
    whole, without = dumped(), dumped(disable="swiglu")
    loss, gain = ascend_compile("diff", whole, without), ascend_compile("diff", without, whole, "--json")
    assert loss.status == 1 and "Fusions lost: swiglu" in loss.out
    assert (gain.status, gain.json["gained"], gain.json["lost"], gain.json["launches"]) == (
        0,
        {"swiglu": 1},
        {},
        [5, 4],
    )


def test_a_fusion_that_joins_a_larger_one_is_not_lost(dumped):
    done = ascend_compile("diff", dumped(disable="add_rms_norm"), dumped(enable="pack_weights"), "--json")
    assert (done.status, done.json["gained"]) == (0, {"add_rms_norm": 1, "pack_weights": 2})


def test_more_launches_are_a_loss_and_a_servers_folder_is_found(dumped, tmp_path):
    shutil.copytree(dumped(), tmp_path / "server/rank_0_dp_0")
    report = json.loads((tmp_path / "server/rank_0_dp_0/report.json").read_text())
    report["launches"]["after"] += 1
    (tmp_path / "more.json").write_text(json.dumps(report | {"a_later_field": 1}))
    assert ascend_compile("diff", tmp_path / "server", tmp_path / "more.json").status == 1


def test_another_compile_range_is_neither_a_gain_nor_a_loss(dumped, tmp_path):
    one = dumped()
    report = json.loads((one / "report.json").read_text())
    report["remarks"] += [remark | {"tokens": [513, 2048]} for remark in report["remarks"]]
    (tmp_path / "two.json").write_text(json.dumps(report))
    done = ascend_compile("diff", tmp_path / "two.json", one, "--json")
    assert (done.status, done.json["gained"], done.json["lost"]) == (0, {}, {})


def test_a_report_with_only_the_promised_fields_opens(tmp_path):
    remark = {"rule": "rope", "status": "fused", "reason": None, "source": "model.py:1"}
    graph = {"mode": "FULL", "tokens": 8, "launches": 244}
    report = {"format": 1, "settings": [], "remarks": [remark], "graphs": [graph], "cache": {"status": "hit"}}
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert ascend_compile("diff", tmp_path, tmp_path).status == 0


def with_one_field_changed(value):
    """Each way to put a value of another type in one place."""
    yield from (None, True, -1, 1e999, "7", [], [[]], {}, {"a": {}})
    for key, item in (
        enumerate(value[:1]) if isinstance(value, list) else value.items() if isinstance(value, dict) else ()
    ):
        for changed in with_one_field_changed(item):
            yield [changed, *value[1:]] if isinstance(value, list) else value | {key: changed}


def test_a_field_of_the_wrong_type_is_never_a_traceback(dumped, tmp_path, capsys):
    good, statuses = dumped(level=3), Counter()
    for report in with_one_field_changed(json.loads((good / "report.json").read_text())):
        (bad := tmp_path / "bad.json").write_text(json.dumps(report))
        statuses.update(main(["diff", *map(str, pair)]) for pair in ((good, bad), (bad, good)))
    assert statuses[2] > statuses[0] > 0
    assert "launches.after cannot be '7', a str" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "has no report.json"),
        ('{"format": 1, "rem', "cannot read"),
        ('{"format": 1}', "not a whole report"),
        ('{"format": 2}', "in format 2"),
        ("[]", "no format number"),
        pytest.param("[" * 100_000, "cannot read", id="deep"),
        pytest.param(" " * (65 << 20), "larger than 64 MiB", id="huge"),
    ],
)
def test_bad_reports(tmp_path, content, cause):
    if content:
        (tmp_path / "report.json").write_text(content)
    assert cause in ascend_compile("diff", tmp_path, tmp_path).refusal()


def test_stock_is_the_baseline_that_a_dump_counted(dumped, tmp_path):
    report = Report.read((plain := dumped()) / "report.json")
    assert "tools/run npu" in ascend_compile("diff", "stock", plain).refusal()
    report.steps = [compare(8, 8, DecodeStep(30, 20, 300, [200, 500]), DecodeStep(25, 15, 280, [190, 470]))]
    report.remarks = [dataclasses.replace(each, is_kept=each.rule != "swiglu") for each in report.remarks]
    report.write(tmp_path / "counted")
    gain, loss = (
        ascend_compile("diff", *pair, "--json") for pair in permutations(["stock", tmp_path / "counted"])
    )
    assert (gain.status, gain.json["gained"], gain.json["launches"]) == (0, {"swiglu": 1}, [30, 25])
    assert (loss.status, loss.json["steps"][0]["saved_us"]) == (1, -20)
    assert "fused 1 (swiglu 1); kept" in report.summary()


def test_a_preview_against_a_server_is_no_loss(dumped, tmp_path, capsys):
    server, preview = dumped(), Report.read(dumped(disable="swiglu") / "report.json")
    dataclasses.replace(preview, caveat="This is a preview").write(tmp_path / "preview")
    assert not main(["diff", str(server), str(tmp_path / "preview")])
    assert "B is a preview" in (out := capsys.readouterr().out) and "lost" not in out
