"""A kernel between two grouped matmuls stops at the routed rows."""

import pytest
import torch

from ascend_compile.codegen.call import ROWS
from ascend_compile.codegen.program import parse
from ascend_compile.codegen.triton import launch
from ascend_compile.fx.nodes import arguments
from tests.codegen.ascend.generating import compile_for_npu, npu, on_npu
from tests.codegen.ascend.test_generated import with_source_changed
from tests.support.lowering import assert_all_lower
from tests.support.workloads import slow

ROWS_OF_THE_BUFFER, EXPERTS, ENDS, COUNTS = 384, 3, 0, 1


def experts(kind=COUNTS, between=lambda x, groups: groups, after=lambda y, h: y):
    def matmul(x, weight, groups):
        how = {"split_item": 2, "group_list_type": kind, "group_type": 0, "group_list": groups}
        return npu.npu_grouped_matmul([x], [weight], **how)[0]

    def function(x, up, down, groups):
        h = npu.npu_swiglu(matmul(x, up, groups))
        return after(matmul(h, down, between(x, groups)), h)

    torch.manual_seed(0)
    x, counts = torch.randn(ROWS_OF_THE_BUFFER, 16), torch.tensor([5, 0, 4])
    floats = x, torch.randn(EXPERTS, 16, 4096) / 4, torch.randn(EXPERTS, 2048, 16) / 45
    return function, on_npu([*(x.bfloat16() for x in floats), counts if kind else counts.cumsum(0)])


def compiled(function, args, **how):
    how = {"expert_ranks": 32, "self_check": True} | how
    return compile_for_npu(function, args, (8, 8), by_token={0: 0}, **how)


def programs(done):
    calls = done.program.compilation.module.graph.find_nodes(op="call_function", target=ROWS)
    return [parse(arguments(call)["program"]) for call in calls]


@pytest.mark.parametrize("kind", [ENDS, COUNTS])
def test_a_lone_activation_is_replaced_and_wins_its_race(simulated, kind):
    function, args = experts(kind)
    done = compiled(function, args)
    assert [each.topics for each in programs(done)] == [("routed", "swiglu")]
    (timing,) = [each for each in done.compiler.report.timings if each.rule == "generate"]
    assert timing.kernel_us < 0.8 * timing.original_us
    torch.testing.assert_close(done(*args)[0][:9].cpu(), function(*args)[:9].cpu(), atol=0.03, rtol=0.03)


def test_a_buffer_that_follows_the_batch_is_still_taken_row_by_row(simulated):
    function, (x, *rest) = experts(after=lambda y, h: y[:4])
    args = [x[:8].clone(), *rest]
    done = compile_for_npu(
        lambda x, *rest: function(x.repeat(48, 1), *rest), args, (2, 8), by_token={0: 0}, expert_ranks=32
    )
    assert [each.of_kind("result")[0].width for each in programs(done) if each.expert_ranks] == [2048]
    torch.testing.assert_close(done(*args)[0].cpu(), function(x, *rest).cpu(), atol=0.03, rtol=0.03)


STAYING = {
    "one rank": ({}, {"expert_ranks": 1}),
    "disabled": ({}, {"disable": ["routed_rows"]}),
    "the rows are returned": ({"after": lambda y, h: (y, h)}, {}),
    "another list": ({"between": lambda x, groups: groups.flip(0)}, {}),
    "the rows are read": ({"after": lambda y, h: y + h.sum()}, {}),
}


@pytest.mark.parametrize("name", STAYING)
def test_it_stays_where_other_rows_may_count(simulated, name):
    case, how = STAYING[name]
    done = compiled(*experts(**case), **how, self_check="trust")
    assert not any(each.expert_ranks for each in programs(done))


def test_the_self_check_refuses_a_kernel_that_stops_early(simulated):
    with with_source_changed("tl.minimum(routed, tokens)", "tl.where(routed < tokens, routed - 1, tokens)"):
        done = compiled(*experts())
    launch._kernel.cache_clear()
    assert not programs(done) and "rows of 384 are routed" in str(done.compiler.verdicts())


@slow
def test_the_vendors_compiler_takes_both_lists(simulated, tmp_path):
    for kind in ENDS, COUNTS:
        compiled(*experts(kind), dump=tmp_path / str(kind), self_check="trust")
    assert len(assert_all_lower(tmp_path)) == 2
