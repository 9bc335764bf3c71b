"""`profile` recovers what the simulated NPU's clock measured, from its launches in the vendor's format."""

import csv
import json
import os
from unittest import mock

import pytest
import torch

from ascend_compile.files import as_type
from ascend_compile.profiles.findings import examine
from ascend_compile.profiles.reading import read_profiles
from ascend_compile.timing.chips import CHIPS
from ascend_compile.timing.machine import CPU_US
from ascend_compile.timing.trace import Stretch, TraceEntry, spans
from ascend_compile.timing.work import Load
from tests.support.profiles import COLUMNS, row


def test_the_devices_time_and_its_wait_for_the_cpu(simulated, tmp_path):
    x, weights = torch.ones(8, 1024).half().npu(), [torch.zeros(1024, 1024).half().npu() for _ in range(6)]
    start, end, graph = *(torch.npu.Event(enable_timing=True) for _ in "ab"), torch.npu.NPUGraph()
    with mock.patch.dict(os.environ, NULL_NPU_SLOW="", NULL_NPU_LATE="0"):
        with torch.npu.graph(graph):
            for weight in weights:
                x = (x @ weight).neg()
        torch.npu.synchronize()
        start.record()
        with mock.patch.dict(os.environ, NULL_NPU_TRACE=str(trace := tmp_path / "trace")):
            for _ in range(5):
                x.neg()
            graph.replay()
        end.record()
        end.synchronize()
    entries = [as_type(TraceEntry, json.loads(line), "") for line in trace.read_text().splitlines()]
    launches = [each for each in spans([Stretch(entries, Load(8, 1))], CHIPS["A2"]) if each.work]
    with (path := tmp_path / "kernel_details.csv").open("w") as file:
        (writer := csv.DictWriter(file, COLUMNS)).writeheader()
        for before, (entry, _, _, began, ended) in zip([launches[0], *launches], launches, strict=False):
            name, wait = f"{entry.name}_AiCore_{entry.name.removeprefix('aclnn')}", max(began - before.end, 0)
            writer.writerow(
                row(name, 1e15 + began, ended - began, wait, int(entry.is_replayed), entry.is_replayed)
            )
    found = examine(*read_profiles(path))
    assert (found.kinds["matmul"].launches, found.outside_graphs.launches) == (6, 5)
    assert found.waiting_for_host_us > 3 * CPU_US["launch"]
    by_the_clock = 1000 * start.elapsed_time(end) - CPU_US["launch"]  # a profile starts at its first kernel
    assert found.device_us + found.waiting_for_host_us == pytest.approx(by_the_clock, rel=0.02)
