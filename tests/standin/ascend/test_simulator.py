"""The simulated NPU is as strict as a device. Each test runs in a process that has one."""

import contextlib
import ctypes
import os
from pathlib import Path

import pytest
import torch
import torch_npu

from ascend_compile.standin.cann import abi
from ascend_compile.timing.chips import CHIPS, CURVES
from ascend_compile.timing.machine import CPU_US
from ascend_compile.timing.work import Work
from tools.null_npu.log import LaunchLog, kernels


def on_npu(*shape):
    return torch.randn(shape).bfloat16().npu()


def launches_of(action):
    folder = Path(os.environ["NULL_NPU_LOG"])
    before = len(LaunchLog.read(folder).lines)
    action()
    return kernels(LaunchLog.read(folder).lines[before:])


@contextlib.contextmanager
def capturing():
    graph = torch.npu.NPUGraph()
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin()
        try:
            yield graph
        finally:
            graph.capture_end()


def test_a_graph_may_be_freed_while_another_is_captured(simulated):
    x = torch.zeros(4).npu()
    with capturing() as old:
        x.add_(5)
    with capturing() as graph:
        old.reset()
        x.add_(1)
    graph.replay()
    assert x.cpu().tolist() == [1] * 4


def test_a_capture_computes_nothing_and_freezes_addresses_and_scalars(simulated):
    x, y, scale = torch.ones(4).npu(), torch.zeros(4).npu(), [2.0]
    torch.npu.synchronize()
    with capturing() as graph:
        y.copy_(x * scale[0])
    assert y.tolist() == [0] * 4
    old, x, scale[0] = x, torch.full((4,), 5.0).npu(), 7.0
    old.fill_(3)
    graph.replay()
    assert y.tolist() == [6] * 4


def test_a_capture_refuses_a_wait_and_a_replay(simulated):
    x = torch.ones(4).npu()
    with capturing() as inner:
        x.add_(1)
    for refused in lambda: torch.npu.current_stream().synchronize(), inner.replay:
        with capturing(), pytest.raises(RuntimeError, match="107027"):
            refused()


@pytest.mark.parametrize(("waits", "seen"), [(True, 1), (False, 0)])
def test_a_missing_wait_shows(simulated, waits, seen):
    x, side = torch.zeros(4).npu(), torch.npu.Stream()
    torch.npu.synchronize()
    with torch.npu.stream(side):
        x.add_(1)
    if waits:
        torch.npu.current_stream().wait_stream(side)
    assert (x + 0).tolist() == [seen] * 4
    torch.npu.synchronize()


def test_fresh_memory_is_poisoned(simulated):
    torch.npu.empty_cache()
    assert torch.empty(8 << 20, device="npu")[-4:].cpu().isnan().all()


def test_a_kernel_with_no_reference_fails_by_name(simulated):
    with pytest.raises(RuntimeError, match="aclnnErfinv has no reference"):
        torch.ones(4).npu().erfinv()


def _cache_write(slots, tokens=2):
    kv, angles, caches = (
        on_npu(tokens, 1, 1, 576),
        on_npu(tokens, 1, 1, 64),
        (on_npu(1, 16, 1, n) for n in (64, 512)),
    )
    torch_npu.npu_kv_rmsnorm_rope_cache(
        kv, on_npu(512), angles, angles, torch.arange(slots).npu(), *caches, cache_mode="PA"
    )


def _scatter(tokens):
    new, caches = on_npu(tokens, 1, 16), (on_npu(1, 16, 1, 16) for _ in range(2))
    torch_npu.npu_scatter_pa_kv_cache(
        new, new, *caches, torch.zeros(tokens, dtype=torch.int32).npu(), cache_mode="Norm"
    )


def _lookup(head=64):
    torch_npu.npu_mrope(
        torch.arange(2).npu(),
        on_npu(2, head),
        on_npu(2, head),
        on_npu(4, head),
        head,
        mrope_section=[0, 0, 0],
    )


def _rotate(heads):
    torch_npu.npu_rotary_mul(on_npu(1, 1001, heads, 2), *[on_npu(1, 1001, 1, 2)] * 2)


def _rotate_pairs(batch):
    torch_npu.npu_interleave_rope(on_npu(2, 2, 1, 64), *[on_npu(batch, 1, 1, 64)] * 2)


def _gate(width):
    torch_npu.npu_dequant_swiglu_quant(on_npu(2, width), quant_mode=1)


def _multiply(inner):
    torch_npu.npu_transpose_batchmatmul(on_npu(2, 3, inner), on_npu(2, inner, 16), perm_y=[1, 0, 2])


@pytest.mark.parametrize(
    ("call", "taken", "refused", "why"),
    [
        (_lookup, 64, 48, "multiples of 64 bytes"),
        (_rotate, 999, 1000, "below 1000"),
        (_rotate_pairs, 2, 1, "x's batch"),
        (_cache_write, 2, 3, "exactly one slot"),
        (_scatter, 16, 17, "no room"),
        (_gate, 64, 96, "multiple of 64"),
        (_multiply, 32, 24, "multiples of 16"),
    ],
)
def test_a_reference_has_the_vendors_limit(simulated, call, taken, refused, why):
    call(taken)
    torch.npu.synchronize()
    with pytest.raises(RuntimeError, match=why):
        call(refused)
        torch.npu.synchronize()


def test_a_reference_refuses_what_the_vendors_kernel_misreads(simulated):
    def rotate(positions):
        q, k, table = on_npu(5, 256), on_npu(5, 128), on_npu(16, 128)
        rotated, _ = torch.ops.npu.npu_mrope(positions, q, k, table, 128, mrope_section=[16, 24, 24])
        torch.npu.synchronize()
        return rotated.cpu()

    positions = torch.randint(16, (3, 8)).npu()[:, :5]
    assert rotate(positions.contiguous()).isfinite().all()
    with pytest.raises(RuntimeError, match="positions"):
        rotate(positions)


def test_the_clock_is_the_time_model(simulated):
    def microseconds(action):
        start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
        start.record()
        action()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end)

    x = on_npu(1000, 1000)
    negation, product = Work("elementwise", 4e6), Work("matmul", 6e6, flops=2e9)
    for action, works in (lambda: x.neg().neg(), [negation] * 2), (lambda: x @ x, [product]):
        # The device is slow enough here never to wait for the CPU, once it has the first launch.
        modelled = sum(20 * CURVES[each.curve].us(each, CHIPS["A2"]) for each in works)
        assert microseconds(action) - modelled == pytest.approx(CPU_US["launch"], abs=2)


def test_launches_are_counted_as_cann_makes_them(simulated):
    x = on_npu(4, 8)
    assert launches_of(lambda: x.copy_(x[:])) == []
    assert launches_of(lambda: x[:, :4].neg()) == ["cann:Copy", "Neg"]
    assert launches_of(lambda: x @ x.t()) == launches_of(lambda: x[:, :4].contiguous() @ x)[1:]


def vllm_ascend_ops():
    from vllm_ascend.utils import enable_custom_op

    enable_custom_op()
    return torch.ops._C_ascend


def shrink_ones():
    x, weight, y = torch.ones(2, 64).half().npu(), torch.ones(1, 8, 64).half().npu(), torch.zeros(2, 8).npu()
    adapters, ops = torch.tensor([0, 0]).npu(), vllm_ascend_ops()
    return lambda: ops.bgmv_shrink(x, weight, adapters, y, 1.0), y


def reshape_and_cache():
    key, cache, slots = on_npu(2, 1, 64), on_npu(2, 16, 1, 64), torch.tensor([0, 1]).int().npu()
    return lambda: torch_npu._npu_reshape_and_cache(key, key, cache, cache, slots)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["bgmv", "sgmv"])
def test_loras_kernels_agree_with_vllms_own_torch_ops(simulated, kind, dtype):
    from vllm.lora.ops import torch_ops

    by_row = torch.tensor([2, 2, -1, 0, 0, 0, -1])
    chosen = [by_row] if kind == "bgmv" else [torch.tensor([2, -1, 1, 0]), torch.tensor([2, 1, 0, 3])]
    x, a, b, y = (torch.randn(shape).to(dtype) for shape in ((7, 64), (3, 8, 64), (3, 32, 8), (7, 80)))
    low, wide, ops = torch.full((7, 8), 5.0).npu(), y.npu(), vllm_ascend_ops()
    x_there, a_there, b_there, *chosen = (each.npu() for each in (x, a, b, *chosen))
    getattr(ops, f"{kind}_shrink")(x_there, a_there, *chosen, low, 0.5)
    getattr(ops, f"{kind}_expand")(low, b_there, *chosen, wide, 16, 32)

    adapted, want_low, want = by_row >= 0, torch.zeros(7, 8), y.float()
    torch_ops.bgmv_shrink(x.float(), a.float(), want_low, by_row.clamp(0), 0.5)
    torch_ops.bgmv_expand_slice(want_low, b.float(), want, by_row.clamp(0), 16, 32)
    torch.testing.assert_close(low.cpu(), want_low.where(adapted[:, None], 5))
    torch.testing.assert_close(wide.cpu(), want.to(dtype).where(adapted[:, None], y))


def test_a_direct_launch_is_captured_and_replayed(simulated):
    shrink, y = shrink_ones()
    torch.npu.synchronize()
    with capturing() as graph:
        shrink()
    assert not y.cpu().any()
    graph.replay()
    assert y.tolist() == [[64] * 8] * 2


def test_a_refusal_that_the_caller_drops_is_raised_by_the_next_wait(simulated):
    reshape_and_cache()()
    with pytest.raises(RuntimeError, match="atb:ReshapeAndCache has no reference"):
        torch.npu.synchronize()
    low, weight, y = torch.ones(1, 4).npu(), on_npu(1, 16, 4), on_npu(1, 16)
    vllm_ascend_ops().bgmv_expand(low, weight, torch.tensor([0]).npu(), y, 0, 16)
    with pytest.raises(RuntimeError, match=r"bgmv_expand_bfloat16_t.* the rank is 4"):
        torch.npu.synchronize()


def test_atbs_accumulating_matmul(simulated):
    x, weight, total = on_npu(2, 4), on_npu(2, 3), torch.ones(4, 3).npu()
    torch_npu._npu_matmul_add_fp32(x, weight, total)
    torch.testing.assert_close(total.cpu(), 1 + x.cpu().float().T @ weight.cpu().float())


def test_a_batch_of_copies(simulated):
    source, place = torch.arange(8.0).npu(), torch.zeros(8).pin_memory()
    starts = [torch.tensor([x.data_ptr(), x[6:].data_ptr()]) for x in (source, place)]
    vllm_ascend_ops().swap_blocks_batch(*starts, torch.tensor([12, 8]), 1)
    torch.npu.synchronize()
    assert place.tolist() == [0, 1, 2, 0, 0, 0, 6, 7]


def test_the_null_npu_counts_launches_that_bypass_aclnn(tmp_path, monkeypatch):
    (shrink, _), write_cache = shrink_ones(), reshape_and_cache()
    monkeypatch.setenv("NULL_NPU_LOG", str(tmp_path))
    monkeypatch.setenv("NULL_NPU_TRACE", str(trace := tmp_path / "trace"))
    with capturing() as graph:
        shrink()
        write_cache()
    assert LaunchLog.read(tmp_path).piecewise_graphs() == [["direct:bgmv_shrink_half", "atb:ReshapeAndCache"]]
    assert '"action": "launch"' not in trace.read_text()
    graph.replay()
    assert trace.read_text().count('"action": "launch"') == 2


@pytest.mark.parametrize("name", ["aclmdlRIAddCondTask", "aclrtIpcMemImportByKey", "HcclCommInitAll"])
def test_a_call_with_no_stand_in_fails_by_name(name):
    message = ctypes.CFUNCTYPE(ctypes.c_char_p)(("aclGetRecentErrMsg", abi.library))
    assert abi.library[name]() != 0 and f"{name} has no stand-in" in message().decode()
