"""The parts of a `cat` are written into its result only where nothing could tell."""

import pytest
import torch

from tests.passes.ascend.stock import run
from tests.support.compiling import assert_same, assert_same_memory


def reads_a_part_again(x, y):
    part = x.sin()
    return torch.cat([part, part * 2, y.cos()]), part + 1


def returns_a_part(x, y):
    part = x.sin()
    return torch.cat([part, y.cos()]), part


def writes_to_a_part(x, y):
    part = x.sin()
    return torch.cat([part, y.cos()]), part.add_(1) * 2


def writes_to_the_result(x, y):
    part = x.sin()
    whole = torch.cat([part, y.cos()])
    whole[0].add_(1)
    return whole, part * 2


CASES = {
    "a part is read again": (reads_a_part_again, 0),
    "leading dimensions of one": (lambda x, y: torch.cat([x[None].sin(), y[None].cos()], -2), 0),
    "a cat of a cat": (lambda x, y: torch.cat([torch.cat([x.sin(), y.cos()]), x * 2]), 1),
    "a part is returned": (returns_a_part, 1),
    "a part is written": (writes_to_a_part, 1),
    "the result is written": (writes_to_the_result, 1),
    "a part comes twice": (lambda x, y: torch.cat([x.sin()] * 2), 1),
    "a part is an input": (lambda x, y: torch.cat([x, y.cos()]), 1),
    "columns": (lambda x, y: torch.cat([x.sin(), y.cos()], -1), 1),
    "two dtypes": (lambda x, y: torch.cat([x.sin(), y.float().cos()]), 1),
}


@pytest.mark.parametrize("name", CASES)
def test_cat(simulated, name, tmp_path):
    function, cats = CASES[name]
    options = {"level": 1, "cache_dir": tmp_path}
    compiled = torch.compile(function, backend="ascend", dynamic=True, options=options)
    for rows in 5, 9:
        args = [torch.randn(rows, 16).bfloat16().npu() for _ in range(2)]
        ran = run(compiled, args)
        assert_same(ran.results, run(function, args).results)
        assert_same_memory(compiled(*args), function(*args))
        assert ran.launches.count("Cat") == cats and ran.launches
