import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from ascend_compile import ops
from ascend_compile.cache import Cache
from ascend_compile.checks import trial as self_check
from ascend_compile.devices.ascend.device import AscendDevice
from ascend_compile.ops import Layout
from ascend_compile.standin import references
from tests.support.compiling import Trial, assert_same, rms


def start(ascend):
    ascend.cache = Cache(ascend.folder / "cache", "model", {})
    return ascend(lambda x, r, w: rms(x + r, w), *torch.randn(2, 5, 32), torch.randn(32))


def test_a_wrong_kernel_is_left_out_on_a_warm_start_too(ascend, use_references, caplog):
    def forgets_the_residual(x1, x2, gamma, epsilon):
        return references.add_rms_norm(x1, x2 * 0, gamma, epsilon)

    use_references({"npu::npu_add_rms_norm": forgets_the_residual})
    for status in "miss", "hit":
        outcome = start(ascend)
        assert (outcome.kernels, outcome.report["cache"]["status"]) == (["npu::npu_rms_norm"], status)
        assert "failed its self-check: its error is" in outcome.why("add_rms_norm")
    assert caplog.text.count("Rule add_rms_norm is off") == 2


def test_a_kernel_that_cann_lacks_is_left_out(ascend, use_references):
    def absent(x1, x2, gamma, epsilon):
        raise RuntimeError("aclnnAddRmsNorm not in libopapi.so")

    use_references({"npu::npu_add_rms_norm": absent})
    assert "not in libopapi.so" in start(ascend).why("add_rms_norm")


def test_a_change_in_availability_is_a_miss_that_names_the_kernel(ascend, use_references, monkeypatch):
    use_references()
    start(ascend)
    monkeypatch.setattr(
        "ascend_compile.devices.ascend.device._is_registered", lambda name: name != "npu::npu_add_rms_norm"
    )
    outcome = start(ascend)
    assert outcome.report["cache"] == {
        "status": "miss",
        "reason": "availability of npu::npu_add_rms_norm changed",
    }
    assert "it is not installed" in outcome.why("add_rms_norm")


@pytest.mark.parametrize(
    ("is_wrong", "where"),
    [
        (lambda x: len(x) == 1, "at a batch of 1"),
        (lambda x: len(x) == 2, "at a batch of 2"),
        (lambda x: len(x) > 2 and len(x) % 2, "at a batch of 13"),
        (lambda x: len(x) == 2048, "at a batch of 2048"),
        (lambda x: x.max() > 7, "at a batch of 13"),
        (lambda x: not x.is_contiguous(), "at a batch of 13"),
    ],
    ids=["one", "two", "odd", "most", "clamp", "strided"],
)
def test_a_kernel_that_is_wrong_for_some_inputs_only(ascend, use_references, is_wrong, where):
    def swiglu(input):
        result = references.swiglu(input)
        result[-1] *= 2 if is_wrong(input) else 1
        return result

    use_references({"npu::npu_swiglu": swiglu})
    x = torch.randn(6, 96)[:, :64]
    torch._dynamo.mark_dynamic(x, 0)
    ascend.compile(lambda x: torch.nn.functional.silu(x[:, :32]) * x[:, 32:], tokens=(1, 2048))(x)
    assert ascend.outcome.why("swiglu").endswith(where)


def test_a_slow_kernel_is_left_out_and_a_restart_chooses_alike(simulated, tmp_path):
    def start(cache, slow):
        torch._dynamo.reset()
        trial, args = Trial(tmp_path / cache), (*torch.randn(2, 5, 64), torch.randn(64))
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(os.environ, "NULL_NPU_SLOW", slow)
            compiled = trial.compile(lambda x, r, w: rms(x + r, w))
            assert_same(compiled(*(x.npu() for x in args)).cpu(), rms(args[0] + args[1], args[2]))
        return trial.outcome

    assert start("fast", "").kernels == ["npu::npu_add_rms_norm"]
    first, again = start("slow", "aclnnAddRmsNorm=50"), start("slow", "")
    assert first.kernels == again.kernels == ["npu::npu_rms_norm"]
    timing = first.report["timings"][0]
    assert timing["kernel"] == "npu::npu_add_rms_norm" and timing["kernel_us"] > 10 * timing["original_us"]
    both = f"{timing['kernel_us']:.1f} us against {timing['original_us']:.1f} us"
    assert f"was slower in its self-check: {both}" in again.why("add_rms_norm")
    assert again.report["timings"] == first.report["timings"]


def test_a_matrix_is_checked_in_the_format_of_the_models_own(simulated):
    import torch_npu

    torch.npu.config.allow_internal_format = True
    tiled, plain = (
        torch_npu.npu_format_cast(torch.ones(32, 64).half().npu(), 29),
        torch.ones(16, 64).half().npu(),
    )
    device = AscendDevice("A2", tiled.device, weights=lambda: [tiled, plain])
    generated = (torch.ones(weight.shape).half().npu() for weight in (tiled, plain))
    assert [int(torch_npu.get_npu_format(device.like_the_model(x))) for x in generated] == [29, 2]


def on_two_ranks(make_device, kernel_name, layouts, fails_on):
    """Each rank's verdict or fault. A rank that waited alone would break the barrier."""
    barrier, findings = threading.Barrier(2, timeout=20), [None, None]

    def rank(i):
        def agree(finding):
            findings[i] = finding
            barrier.wait()
            first = next(filter(None, findings), None)
            barrier.wait()
            return first

        device = make_device()
        kernel = next(kernel for kernel in device.kernels if kernel.name == kernel_name)
        trial = self_check.Trial(
            device, "rule", replace(kernel, run=lambda **_: 1 / 0) if i in fails_on else kernel, agree=agree
        )
        try:
            return trial.compare(layouts, lambda args: kernel.op(**args)).failure
        except self_check.DeviceFault as fault:
            return f"fault: {fault}"

    with ThreadPoolExecutor(2) as threads:
        return set(threads.map(rank, range(2)))


def test_a_rank_that_fails_alone_does_not_hang_the_others(use_references, make_device):
    use_references()
    matmul = {"x": Layout((6, 256)), "weight": Layout((32, 256)), "bias": None, "group": "tp"}
    collective = "npu::npu_mm_all_reduce_base"
    assert on_two_ranks(make_device, "npu::npu_rms_norm", ops.rms_norm.examples[0], [1]) == {
        "npu::npu_rms_norm failed its self-check: division by zero"
    }
    assert on_two_ranks(make_device, collective, matmul, [0, 1]) == {
        f"{collective} failed its self-check: division by zero"
    }
    (both,) = on_two_ranks(make_device, collective, matmul, [1])
    assert both.startswith("fault: ") and "launched on some ranks" in both and "disable=rule" in both
