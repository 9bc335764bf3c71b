"""`vllm serve` on the simulated NPU outlives a crash of our compiler, and ranks whose ops differ."""

import pytest

from tests.platform.ascend.tokens.test_tokens import assert_right, over_http, served_over_http
from tests.support.compiling import Outcome
from tests.support.engines import report_in
from tests.support.workloads import slow
from tools.null_npu.judge import judge
from tools.null_npu.traffic import serve_traffic_over_http

pytestmark = slow
DUMP = "-cc.inductor_compile_config.ascend_compile.dump_dir=."


@pytest.mark.parametrize(
    ("front_end", "name", "ranks"),
    [
        ("dynamo", "qk_norm_rope", 2),
        ("dynamo", "lower", 1),
        ("capture", "generate", 2),
        ("capture", "lower", 1),
    ],
)
def test_a_pass_that_crashes_on_one_rank(tmp_path, front_end, name, ranks):
    flags = f"-tp={ranks}", DUMP, "--worker-extension-cls=tests.planted.crashing_pass.Extension"
    env = {"CRASHING_IN": front_end, "CRASHING_PASS": name}
    with served_over_http(tmp_path, "qwen3", "auto", *flags, env=env) as server:
        assert_right(judge(tmp_path / "model", serve_traffic_over_http(server)))
        assert server.metric('ascend_compile_steps_total{mode="FULL"}')
        saved = sorted((tmp_path / f"rank_{ranks - 1}_dp_0").glob("crash_*"))
        assert saved and all(folder.name in server.output for folder in saved)
    rule = {"dynamo": "compile", "capture": "capture_fusion"}[front_end] if name == "lower" else name
    first = Outcome(report_in(tmp_path))
    assert f"the pass {name} crashed" in first.why(rule) and first.fused and not first.fused[name]


def test_ranks_whose_ops_differ(tmp_path):
    flags = "-tp=2", DUMP, "--worker-extension-cls=tests.planted.unequal_ranks.Extension"
    assert_right(over_http(tmp_path, "qwen3", "auto", *flags))
    first, second = (Outcome(report_in(tmp_path, rank)) for rank in (0, 1))
    assert first.report["distinct_pieces"] > second.report["distinct_pieces"] and second.fused["generate"]
