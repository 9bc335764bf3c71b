"""Files that a release wrote. They never change: a new format adds files beside them."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from ascend_compile import report
from ascend_compile.cli import estimate
from ascend_compile.cli.bench import result as bench_result

HERE = Path(__file__).parent


def holds(read, stored):
    """A later release may add fields, but loses none."""
    if isinstance(stored, dict):
        return all(name in read and holds(read[name], value) for name, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


@pytest.mark.parametrize("version", range(1, report.FORMAT + 1))
def test_a_stored_report_opens_whole(version):
    path = HERE / f"report_{version}.json"
    opened = report.Report.read(path)
    assert holds({"format": version, **asdict(opened)}, json.loads(path.read_text()))
    assert "add_rms_norm 2" in opened.summary()


@pytest.mark.parametrize("version", range(1, estimate.FORMAT + 1))
def test_a_stored_estimate_opens_whole(version):
    path = HERE / f"estimate_{version}.json"
    opened = estimate.Estimate.read(path)
    assert holds({"format": version, **asdict(opened)}, json.loads(path.read_text()))
    assert bench_result.read_estimates(path, opened.context)["decode_8"].keys() == {"vllm-ascend", "O3"}


@pytest.mark.parametrize("version", range(1, bench_result.FORMAT + 1))
def test_every_measure_of_a_stored_benchmark_result_is_compared(version, capsys):
    path = HERE / f"bench_{version}.json"
    opened = bench_result.read_result(path)
    bench_result.print_result(opened, opened)
    changes = capsys.readouterr().out.partition("Change since")[2].splitlines()
    assert sum("+0%" in line for line in changes) == len(json.loads(path.read_text())["measures"])
