"""Steps that have gone wrong in other engines, on one simulated NPU with a drafter and async scheduling."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from tests.support import simulated
from tests.support.engines import replaced, runner_of
from tools.forked import Forked
from tools.null_npu.engine import SIMULATED, start
from tools.null_npu.judge import judge
from tools.null_npu.log import LaunchLog
from tools.null_npu.traffic import Request, requests, serve_traffic

DRAFTS = 2


def start_with_a_table(folder):
    """Each MLP's result is scaled by a table of ones, which is neither a parameter nor a buffer."""
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    make, forward = Qwen3MLP.__init__, Qwen3MLP.forward
    Qwen3MLP.__init__ = lambda mlp, *args, **kwargs: (
        make(mlp, *args, **kwargs) or setattr(mlp, "table", torch.ones(512))
    )
    Qwen3MLP.forward = lambda mlp, x: forward(mlp, x) * mlp.table
    case = simulated.eagle(folder / "model", target="qwen3")
    sleeps = {"enable_sleep_mode": True, "additional_config": {"weight_nz_mode": 0}}
    llm = start(folder, case.model, max_num_seqs=4, async_scheduling=True, **sleeps, **case.engine_args)
    return SimpleNamespace(llm=llm, model=case.model, folder=folder)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with contextlib.closing(
        Forked(start_with_a_table, tmp_path_factory.mktemp("engine"), env=SIMULATED)
    ) as forked:
        yield forked


def test_no_prefill_enters_a_decode_graph_because_its_shape_fits(engine):
    manager, answers = runner_of(engine.llm).cudagraph_manager, []
    for length in range(1, DRAFTS + 3):
        with replaced(manager, "run_fullgraph", None):  # so that a FULL step fails
            served = serve_traffic(
                engine.llm, [Request(0, {"prompt_token_ids": list(range(40, 40 + length))}, 1)]
            )
        assert served.sizes("PIECEWISE") and not served.sizes("FULL")
        answers += served.answers
    assert judge(engine.model, answers).wrong == 0


def test_replays_that_are_issued_back_to_back_each_see_their_own_update(engine):
    before = len(LaunchLog.read(engine.folder).lines)
    served = serve_traffic(engine.llm, requests()[:2])
    marks = {"aclmdlRIExecuteAsync": "R", "aclmdlRICaptureTaskUpdateEnd": "U"}
    lines = LaunchLog.read(engine.folder).lines[before:]
    steps = "".join("|" if "Synchronize" in line else marks.get(line, "") for line in lines)
    assert "RUUURU" in steps or "UUURUR" in steps, steps  # with no wait of the host's between them
    assert judge(engine.model, served.answers).wrong == 0


def test_sleep_reload_and_wake_keep_a_table_that_is_neither_parameter_nor_buffer(engine):
    first = serve_traffic(engine.llm, requests()[:2])
    engine.llm.sleep(level=2)
    engine.llm.wake_up(tags=["weights"])
    engine.llm.collective_rpc("reload_weights")
    engine.llm.wake_up(tags=["kv_cache"])
    again = serve_traffic(engine.llm, requests()[:2])
    assert [answer.tokens for answer in again.answers] == [answer.tokens for answer in first.answers]
    assert again.sizes("FULL") and judge(engine.model, again.answers).wrong == 0
