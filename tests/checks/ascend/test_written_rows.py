"""The self-check compares the rows that a rank's experts were given, and no others."""

import torch

from ascend_compile.checks.forward import ForwardComparison
from ascend_compile.checks.written_rows import WrittenRows

npu = torch.ops.npu


def routed():
    """Three of the eight rows go to this rank's two experts."""
    written = WrittenRows()

    def call(op, *args, **kwargs):
        written.note(op, args, kwargs, result := op(*args, **kwargs))
        return result

    x, chosen = (
        torch.randn(4, 32).bfloat16().npu(),
        torch.tensor([[0, 5], [1, 0], [7, 6], [4, 3]]).int().npu(),
    )
    how = {"expert_num": 8, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True, "quant_mode": -1}
    rows, places, *_ = call(npu.npu_moe_init_routing_v2.default, x, chosen, active_expert_range=[0, 2], **how)
    rows = call(torch.ops.aten.nan_to_num.default, rows)
    weights = (chosen < 2).bfloat16().view(8, 1)
    return written, rows, call(npu.npu_moe_token_unpermute.default, rows, places.abs(), weights)


def differs(written, want, row):
    comparison, got = ForwardComparison([[torch.bfloat16]], lambda x: x), want.clone()
    got[row] += 3
    comparison.note_unfused(0, [written.blanked(want)])
    comparison.check_fused(0, [got])
    return bool(comparison.errors)


def test_only_the_routed_rows_count_until_they_are_gathered(simulated):
    written, rows, gathered = routed()
    assert [differs(written, rows, row) for row in range(8)] == [True] * 3 + [False] * 5
    assert all(differs(written, gathered, row) for row in range(8))
