"""vLLM's graphs keep their writes in place, so a copy that is written may be all that guards its source."""

import pytest

from tests.codegen.ascend.generating import compile_for_npu, on_cpu, on_npu, rows
from tests.support.compiling import assert_same


def partly_doubled(x):
    copy = x.clone()
    copy[:, :2].mul_(2)
    return copy


COPIES = {
    "its source dies": (lambda x: (partly_doubled(x.sin()),), False),
    "of an input": (lambda x: (partly_doubled(x),), True),
    "its source is read later": (lambda x: (partly_doubled(y := x.sin()), y.cos()), True),
    "of a view of what is returned": (lambda x: (partly_doubled((y := x.sin()).view(-1, 4)), y), True),
}


@pytest.mark.parametrize("name", COPIES)
def test_it_goes_only_if_its_source_dies(simulated, name):
    (function, stays), args = COPIES[name], on_npu([rows(8)])
    want, before = on_cpu(function(*args)), on_cpu(args)
    compiled = compile_for_npu(function, args, (1, 16), False, level=1)
    assert_same((on_cpu(compiled(*args)), on_cpu(args)), (want, before))
    assert ("aten::clone" in compiled.launches) == stays, compiled.launches
