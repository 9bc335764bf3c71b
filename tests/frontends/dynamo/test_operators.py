"""PyTorch's own operator database: whatever gives eager's results under Dynamo alone must do so with us."""

import itertools
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.compiling import assert_same, assert_same_memory, copies

pytestmark = pytest.mark.slow
SAMPLES, CALLS = 3, 4
"""For each op. The first call runs uncaptured, the second captures, and the rest replay."""
SHARDS = 16


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    # Their results are whatever the memory held.
    return [op for op in op_db if "empty" not in op.name and torch.float32 in op.supported_dtypes("cpu")]


def samples_of(op):
    every = list(itertools.islice(op.sample_inputs("cpu", torch.float32), 60))
    return every[:: -(-len(every) // SAMPLES) or 1]


@torch.no_grad()
def compare(function, args, **how):
    torch._dynamo.reset()
    compiled, mine = torch.compile(function, **how), copies(args)
    for call in range(CALLS):
        # The inputs keep their addresses and get other values.
        values = tree_map_only(
            torch.Tensor, lambda x, call=call: x * (1 - call / 8) if x.is_floating_point() else x, args
        )
        theirs = copies(args)
        for value, *both in zip(*map(tree_leaves, (values, mine, theirs)), strict=True):
            for tensor in both if isinstance(value, torch.Tensor) and 0 not in value.stride() else ():
                tensor.copy_(value)
        got, want = (
            (torch.manual_seed(call), run(*inputs))[1]
            for run, inputs in ((compiled, mine), (function, theirs))
        )
        assert_same((got, mine), (want, theirs))
        assert_same_memory((mine, got), (theirs, want))


def fails(*args, **how):
    try:
        compare(*args, **how)
    except Exception as error:
        return repr(error)[:300]
    return None


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("form", ["plain", "in_place", "dynamic"])
def test_operators(form, shard, tmp_path, caplog):
    wrong, tried, options = {}, set(), {"level": 3, "cache_dir": tmp_path}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in operators()[shard::SHARDS]:
            target, dynamic = op.inplace_variant if form == "in_place" else op.op, form == "dynamic"
            for sample in samples_of(op) if target else ():
                args = sample.input, sample.args, sample.kwargs

                def function(x, args, kwargs, target=target):
                    return target(x, *args, **kwargs)

                caplog.clear()
                if not (failure := fails(function, args, backend="ascend", dynamic=dynamic, options=options)):
                    tried.add(op.full_name)
                    if "compiling it failed" in caplog.text:
                        wrong[op.full_name] = caplog.text[-300:]
                elif not fails(function, args, backend="eager", dynamic=dynamic):
                    wrong[op.full_name] = failure
    print(f"{form}: {len(tried)} operators agree with eager")
    assert tried and not wrong, "\n".join(f"{name}: {why}" for name, why in wrong.items())
