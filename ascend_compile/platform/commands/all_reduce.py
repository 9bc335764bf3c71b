"""One rank of `doctor`'s timing of an all-reduce. HCCL reads its mode once in each process."""

import os
import statistics

import torch
import torch.distributed as dist

from ascend_compile.devices.ascend.device import AscendDevice

_TOKENS, _CALLS, _LAPS = 8, 20, 9


class AllReduce:
    """Joins the group that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe."""

    def __init__(self) -> None:
        import torch_npu

        torch_npu.npu.set_device(card := torch.device("npu", int(os.environ["RANK"])))
        self._device = AscendDevice.detect(card)
        dist.init_process_group("hccl")

    def microseconds(self, width: int) -> float:
        """For a decode step's activations, in a replayed graph."""
        x = torch.zeros(_TOKENS, width, dtype=torch.bfloat16, device=self._device.torch_device)
        dist.all_reduce(x)  # a communicator cannot be made in a capture
        laps = self._device.stopwatch([lambda: dist.all_reduce(x)], _CALLS)
        return statistics.median(laps([0] * _LAPS)) / _CALLS

    def close(self) -> None:
        dist.destroy_process_group()
