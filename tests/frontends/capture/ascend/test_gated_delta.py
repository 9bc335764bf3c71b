"""A gated delta network's gates and L2 norms become one generated kernel, which gives the model's results."""

import pytest
import torch

from ascend_compile.devices.ascend.device import AscendDevice
from ascend_compile.options import SelfCheck
from ascend_compile.platform.ascend import fences, gated_delta, kernel_libraries
from ascend_compile.platform.patching import applied
from tests.codegen.ascend.generating import load_the_vendors_ops
from tests.support.guessing import Captured

HEADS = 4


def captured(**gating):
    load_the_vendors_ops()
    from vllm_ascend.attention import gdn
    from vllm_ascend.device import device_op

    kernel_libraries.observe()
    log_rate, bias = (torch.nn.Parameter(torch.randn(HEADS).npu(), requires_grad=False) for _ in range(2))

    def layer(x):
        a, b = (x[:, :HEADS] * 15).contiguous(), x[:, -HEADS:].contiguous()  # either side of the threshold
        q, k = (half.reshape(1, len(x), 2, 8).contiguous() for half in x.chunk(2, -1))
        gates = device_op.fused_gdn_gating_patch(log_rate, a, b, bias, **gating)
        return *gates, gdn.l2norm_fwd(q), gdn.l2norm_fwd(k, eps=0.5)

    def fencing():
        return applied([*fences.PATCHES, *gated_delta.patches()])

    device = AscendDevice("A2", torch.device("npu", 0))
    return Captured(
        device, layer, sizes=(2, 4, 7), fencing=fencing, self_check=SelfCheck.TRUST
    ).assert_right()


@pytest.mark.parametrize("gating", [{}, {"beta": 0.5, "threshold": 2.0}])
def test_one_launch(simulated, gating):
    assert {graph.observer.launches for graph, _ in captured(**gating).graphs.values()} == {1}


def test_a_variant_that_the_op_lacks_stays_a_fence(simulated):
    kernels = {remark.kernel for remark in captured(output_raw_beta=True).report.remarks if remark.kernel}
    assert kernels and not any("gates" in kernel for kernel in kernels)
