import json

import pytest
import torch

from ascend_compile.report import Remark
from ascend_compile.viewer.advice import advice
from tests.support.compiling import rms


@pytest.mark.parametrize(
    ("reason", "wanted"),
    [
        ("one token's vector buffer is 141824, and must be at most 87040 bytes", "size 2 times as large"),
        ("the last dimension is 51200, and must be at most 8192 elements", "size 8 times as large"),
        ("the dtype is torch.float16, and must be torch.bfloat16", "--dtype bfloat16"),
        ("table is torch.float32, and must be torch.bfloat16", "keeps its RoPE table in float32"),
        ("the result of mul is also read by add, which rule scale_add made", "disable=scale_add"),
        ("aten.clone stays inside vllm::mla_forward: it needs one block", "code of vllm::mla_forward."),
        ("a reason from an extension", "No flag changes this"),
    ],
)
def test_advice_is_particular_to_its_miss(reason, wanted):
    assert wanted in advice(Remark("rule", "missed", reason, None))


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
