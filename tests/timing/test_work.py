"""The bytes and FLOPs that the time model reads from a launch, against sums done by hand."""

import pytest

from ascend_compile.timing.chips import CHIPS, launch_us
from ascend_compile.timing.step import Launch, compare, estimate_step
from ascend_compile.timing.work import LaunchedTensor, Load, Work, kind_of, work_of

A2 = CHIPS["A2"]


def bf16(*sizes, is_table=False):
    return LaunchedTensor(sizes, 2, is_table)


@pytest.mark.parametrize(
    ("kind", "kernels"),
    [
        ("matmul", "aclnnMm aclnnMatmulWeightNz aten::linear vllm::unquantized_gemm aclnnMatmulAllReduce"),
        ("collectives", "HcclAllGather vllm::all_reduce aclnnMoeDistributeCombineV4"),
        ("attention", "aclnnFusedInferAttentionScoreV3 aclnnSparseFlashAttentionVllm"),
        ("norms", "aclnnAddRmsNormQuant npu::npu_swiglu vllm::npu_rotary_embedding"),
        ("elementwise", "aclnnInplaceCopy aten::add aclnnAbs cann:Copy aclrtMemcpyAsync aten::_to_copy"),
        ("indexing", "aclnnScatterPaKvCache aclnnEmbedding"),
        ("triton", "triton:_gather_matmul_kernel"),
        ("other", "aclnnSomethingNew"),
    ],
)
def test_each_spelling_of_a_kernel_has_its_kind(kind, kernels):
    assert {kind_of(kernel) for kernel in kernels.split()} == {kind}


@pytest.mark.parametrize("weight", [(4096, 512), (512, 4096), (16, 256, 16, 32)])
def test_a_matmuls_flops_do_not_depend_on_its_weights_layout(weight):
    work = work_of("aclnnMatmul", [bf16(8, 4096), bf16(*weight), bf16(512), bf16(8, 512)])
    assert work.flops == 2 * 8 * 4096 * 512


def test_attention_reads_the_context_and_not_the_whole_cache():
    query, cache = bf16(8, 16, 128), bf16(5000, 128, 256, is_table=True)
    work = work_of("aclnnFusedInferAttentionScoreV3", [query, cache, cache, query], Load(8, 1000))
    assert work.nbytes == 8 * 1000 * 2 * 256 * 2 + 2 * query.nbytes


def test_sparse_attention_reads_only_the_chosen_positions():
    operands = [
        bf16(8, 16, 512),
        bf16(5000, 128, 1, 512, is_table=True),
        LaunchedTensor((8, 1, 2048), 4),
        bf16(8),
    ]
    short, long, longer = (work_of("SparseFlashAttention", operands, Load(8, n)) for n in (99, 2048, 9999))
    assert short.nbytes < long.nbytes == longer.nbytes


@pytest.mark.parametrize(("tokens", "share"), [(1, 8 / 128), (10_000, 1)])
def test_only_the_experts_that_tokens_pick_are_read(tokens, share):
    weights = bf16(16, 4096, 65536)
    load = Load(tokens, 1, routed_tokens=tokens, experts=128, picks=8, expert_ranks=8)
    work = work_of("aclnnGroupedMatmulV5", [bf16(8, 4096), weights, bf16(8, 65536)], load)
    assert work.nbytes == pytest.approx(share * weights.nbytes, rel=0.01)


def test_a_collective_is_slower_across_nodes():
    near, far = (launch_us(work_of("HcclAllReduce", [bf16(1 << 22)], ranks=n), A2) for n in (8, 16))
    assert far > 3 * near


def test_a_saving_has_only_the_error_of_what_was_removed():
    matmuls, copy = (
        Launch("Mm", Work("matmul", 1e8), True, 100),
        Launch("Copy", Work("elementwise", 1e3), True),
    )
    step = compare(8, 8, estimate_step([matmuls, copy], A2), estimate_step([matmuls], A2))
    assert (step.baseline.launches, step.ours.launches) == (101, 100)
    assert 1 < step.saved_range_us[0] < step.saved_us < step.saved_range_us[1] < 6
    assert step.ours.range_us[0] < step.ours.step_us - 1000 < step.ours.range_us[1] - 2000


def test_without_graphs_the_cpu_sets_the_pace():
    replayed, eager = (
        estimate_step([Launch("Add", Work("elementwise", 1e3), in_graph, 1000)], A2)
        for in_graph in (True, False)
    )
    assert eager.step_us > 4 * replayed.step_us and eager.range_us[0] == replayed.range_us[0]
