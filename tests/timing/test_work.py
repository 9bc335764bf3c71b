"""The bytes and FLOPs that the time model reads from a launch, against sums done by hand."""

import pytest

from ascend_compile.timing.chips import CHIPS, launch_us
from ascend_compile.timing.step import WAITING, compare, estimate_step
from ascend_compile.timing.trace import Stretch, TraceEntry
from ascend_compile.timing.work import LaunchedTensor, Load, kind_of, work_of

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


def launch(name, *operands, stream=0, at=0, call=0):
    return TraceEntry("launch", name, stream, call, [*operands], [at] * len(operands), 8, not call)


def matmul(at, stream=0):
    return launch("aclnnMm", bf16(8, 4096), bf16(4096, 4096), bf16(8, 4096), stream=stream, at=at)


def step(*entries, times=1):
    return estimate_step([Stretch([*entries], Load(8, 1), times)], A2)


def test_a_saving_has_only_the_error_of_what_was_removed():
    matmuls = [matmul(at) for at in range(100)]
    compared = compare(8, 8, step(*matmuls, launch("aclnnInplaceCopy", bf16(500))), step(*matmuls))
    assert (compared.baseline.launches, compared.ours.launches) == (101, 100)
    assert 1 < compared.saved_range_us[0] < compared.saved_us < compared.saved_range_us[1] < 6
    assert compared.ours.range_us[0] < 0.9 * compared.ours.step_us < 0.6 * compared.ours.range_us[1]


def test_without_graphs_the_cpu_sets_the_pace():
    replayed = step(launch("aclnnAdd", bf16(500)), times=1000)
    eager = step(TraceEntry("call", "launch", call=1), launch("aclnnAdd", bf16(500), call=1), times=1000)
    assert eager.step_us > eager.kinds[WAITING].us > 4 * replayed.step_us
    assert (eager.uncaptured, replayed.uncaptured) == (1000, 0)


def test_streams_overlap_only_where_they_need_different_parts_of_the_chip():
    alone, reduce = step(matmul(1)).step_us, launch("HcclAllReduce", bf16(8, 4096), stream=1)
    assert step(matmul(1), matmul(2, stream=1)).step_us == pytest.approx(2 * alone, rel=0.02)
    assert step(matmul(1), reduce).step_us < alone + 0.1 * step(reduce).step_us


def test_a_fork_and_a_join_cost_time():
    fork = TraceEntry("record", "a", 0), TraceEntry("wait", "a", 1)
    join = TraceEntry("record", "b", 1), TraceEntry("wait", "b", 0)
    assert step(*fork, matmul(1, stream=1), *join).step_us > step(matmul(1)).step_us + 6


def test_a_weight_stays_in_the_l2_cache_until_others_push_it_out():
    def cost_after(*others):
        return step(matmul(1), *others, matmul(1)).step_us - step(matmul(1), *others).step_us

    assert cost_after() < 0.5 * cost_after(*map(matmul, range(2, 6)))
