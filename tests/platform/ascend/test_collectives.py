"""Matmuls that are fused with a collective: where they are allowed, and their tokens on two ranks."""

import contextlib
import functools
import os

import pytest

from ascend_compile import ops
from tests.support.compiling import Outcome
from tests.support.engines import report_in
from tests.support.simulated import Case, serve_and_judge
from tests.support.workloads import slow
from tools.forked import Forked
from tools.null_npu.checkpoints import write_checkpoint
from tools.null_npu.models import write_model
from tools.null_npu.traffic import Request, requests, serve_traffic

OPTED_IN = {"enable": "matmul_all_reduce"}


def configure(model, options=OPTED_IN, **engine_args):
    from vllm import EngineArgs

    compilation = {"inductor_compile_config": {"ascend_compile": options}}
    defaults = {"tensor_parallel_size": 2, "max_num_batched_tokens": 1024, "skip_tokenizer_init": True}
    args = EngineArgs(
        str(model), optimization_level=3, compilation_config=compilation, **defaults | engine_args
    )
    return args.create_engine_config()


@pytest.fixture(scope="module")
def process():
    with contextlib.closing(Forked(dict)) as forked:
        yield forked


def test_no_model_compiles_twice_for_a_rule_that_cannot_fire(process, tmp_path):
    def ranges(name="qwen3", **how):
        return configure(
            write_model(name, tmp_path / name), **how
        ).compilation_config.compile_ranges_endpoints

    assert ranges() == [512, 1024]
    assert ranges(options={}) == ranges(tensor_parallel_size=1) == ranges("qwen3-w8a8") == [1024]


def test_mega_moe_and_several_nodes_rule_fused_collectives_out(process, tmp_path):
    from vllm_ascend import ascend_config

    from ascend_compile.platform.ascend.collectives import ruled_out

    config = configure(write_model("qwen3-moe", tmp_path), enable_expert_parallel=True)
    assert ruled_out(config, "A3") == {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ascend_config, "_MEGA_MOE_SUPPORTED", True)  # CANN's package for it is installed
        patch.setitem(vars(ascend_config.get_ascend_config()), "enable_fused_mc2", 1)
        assert (
            len(ruled_out(config, "A3")) == 3
            and "MegaMoe" in ruled_out(config, "A3")[ops.matmul_reduce_scatter].reason
        )
    config.parallel_config.data_parallel_size = 8
    assert "one communicator" in ruled_out(config, "A2")[ops.matmul_all_reduce].reason and not ruled_out(
        config, "A3"
    )
    config.parallel_config.data_parallel_size, config.parallel_config.nnodes = 1, 2
    assert ruled_out(config, "A3").keys() == {ops.matmul_all_reduce, ops.all_gather_matmul}


def with_a_long_prompt(folder):
    long = Request(2, {"prompt_token_ids": [2 + i * i % 250 for i in range(520)]}, 4)
    engine_args = {"tensor_parallel_size": 2, "max_num_batched_tokens": 576, "max_model_len": 576}
    serve = functools.partial(serve_traffic, given=[*requests()[:2], long])
    return Case(write_checkpoint("qwen3", folder, num_hidden_layers=2), engine_args, serve)


def sequence_parallel(folder):
    engine_args = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    return Case(
        write_checkpoint("qwen3-next", folder),
        engine_args | {"additional_config": {"enable_flashcomm1": True}},
    )


@slow
@pytest.mark.parametrize(
    ("write", "rule"),
    [(with_a_long_prompt, "matmul_all_reduce"), (sequence_parallel, "matmul_reduce_scatter")],
)
def test_tokens(tmp_path, write, rule):
    _, verdict = serve_and_judge(tmp_path, write, options=OPTED_IN)
    print(verdict)
    assert verdict.wrong == 0 and verdict.error <= 1.25 * verdict.bf16_error
    report = report_in(tmp_path / "auto")
    assert Outcome(report).fused[rule] and rule in {timing["rule"] for timing in report["timings"]}


def slow_down_the_second_rank():
    from ascend_compile.standin import settings

    def slowdown(kernel):
        from vllm.distributed import parallel_state

        is_second = parallel_state._TP is not None and parallel_state._TP.rank_in_group == 1
        return 50 if is_second and "split_qkv_rmsnorm_rope" in kernel else 1

    settings.slowdown = slowdown
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


@slow
def test_a_kernel_that_is_slow_on_one_rank_is_left_out_on_all(tmp_path):
    _, verdict = serve_and_judge(tmp_path, with_a_long_prompt, prepare=slow_down_the_second_rank)
    first = report_in(tmp_path / "auto")
    pooled = next(timing for timing in first["timings"] if timing["rule"] == "qk_norm_rope")
    assert pooled["kernel_us"] > pooled["original_us"] and "was slower" in Outcome(first).why("qk_norm_rope")
    assert verdict.wrong == 0 and not Outcome(first).fused["qk_norm_rope"]
