import json

import torch

from tests.support.compiling import rms


def test_the_report_has_advice_for_each_miss(tmp_path):
    options = {"dump_dir": tmp_path, "cache_dir": tmp_path / "cache"}
    torch.compile(lambda x, w: rms(x + w, w), backend="ascend", options=options)(
        torch.randn(3, 64), torch.randn(64)
    )
    remarks = json.loads((tmp_path / "report.json").read_text())["remarks"]
    assert {(each["status"], bool(each["advice"])) for each in remarks} == {
        ("fused", False),
        ("missed", True),
    }


def test_a_refusal_carries_its_own_advice_into_the_cache_and_back(tmp_path):
    def advice():
        torch._dynamo.reset()
        options = {"dump_dir": tmp_path, "cache_dir": tmp_path / "cache"}
        torch.compile(lambda x: x + torch.rand(4), backend="ascend", options=options)(torch.ones(4))
        report = json.loads((tmp_path / "report.json").read_text())
        return report["cache"]["status"], report["remarks"][-1]["advice"]

    wanted = "Draw them outside the compiled function, and pass them in."
    assert advice() == ("miss", wanted)
    assert advice()[1] == wanted
