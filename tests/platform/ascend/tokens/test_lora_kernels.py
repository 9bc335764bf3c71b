"""With several slots for adapters, vllm-ascend runs LoRA in kernels of its own, and not in matmuls."""

import pytest

from tests.support import simulated
from tests.support.workloads import slow
from tools.null_npu.log import LaunchLog


@slow
@pytest.mark.parametrize("choice", ["off", "auto"])
def test_tokens_with_two_slots(tmp_path, choice):
    _, verdict = simulated.serve_and_judge(tmp_path, simulated.lora, choice, max_loras=2)
    print(verdict)
    assert verdict.wrong == 0 and verdict.error <= 1.25 * verdict.bf16_error
    graphs = LaunchLog.read(tmp_path / choice).graphs()
    assert any(launch.startswith("direct:") for graph in graphs for launch in graph)
