import torch

from ascend_compile.cache import Cache
from tests.compiling import rms
from tools.null_npu import references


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
