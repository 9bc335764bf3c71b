import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_compile import ops
from ascend_compile.devices.host import attention, kernels
from ascend_compile.devices.host.device import HostDevice
from ascend_compile.devices.self_check import try_kernel
from ascend_compile.graph_capture.watch import Watch
from ascend_compile.ops import Layout
from tests.compiling import Block, assert_same

DEVICE = HostDevice()
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def layouts(op, tokens, half, outputs, dtype):
    """Rows that are slices of wider ones, at sizes that fill no vector."""
    width = 2 * half
    rows, vector = Layout((tokens, width), dtype, (width + 3, 1)), Layout((width,), dtype)
    matrix = {"x": rows, "weight": Layout((outputs, width), dtype), "bias": Layout((outputs,), dtype)}
    table = {
        "positions": Layout((tokens,), torch.int64),
        "table": Layout((9, width), dtype),
        "head_size": width,
    }
    return {
        ops.rms_norm: {"x": rows, "weight": vector, "eps": 0.1, "offset": 1.0},
        ops.add_rms_norm: {"x": rows, "residual": rows, "weight": vector, "eps": 0.1},
        ops.swiglu: {"x": rows},
        ops.geglu: {"x": rows, "up": rows, "approximate": ["none", "tanh"][outputs % 2]},
        ops.scale_add: {"x": rows, "y": rows, "scale": -1.5},
        ops.rope: {"x": rows, "cos": vector, "sin": vector, "interleaved": bool(outputs % 2)},
        ops.rope_lookup: {
            **table,
            "q": Layout((tokens, 3 * width), dtype),
            "k": rows,
            "interleaved": bool(outputs % 2),
        },
        ops.linear: matrix,
        ops.packed_linear: matrix,
    }[op]


@pytest.mark.parametrize("kernel", DEVICE.kernels, ids=lambda kernel: kernel.name)
@settings(max_examples=30)
@given(st.integers(1, 60), st.integers(4, 40), st.integers(1, 40), dtypes)
def test_a_kernel_equals_its_reference_when_fresh_memory_holds_nan(kernel, tokens, half, outputs, dtype):
    args = kernel.op.bind(**layouts(kernel.op, tokens, half, outputs, dtype))
    with Watch("cpu", check=True, capturing=False):
        assert try_kernel(DEVICE, "rule", kernel, args, lambda args: kernel.op(**args)).failure is None


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 15), st.integers(1, 5)), min_size=1, max_size=3),
    st.sampled_from([0, 3]),
    st.sampled_from([0.0, 2.0]),
    dtypes,
)
def test_paged_attention_equals_plain_attention(requests, window, cap, dtype):
    """Each request has some tokens in the cache, and some new ones. Two rows of padding follow."""
    cache, table = torch.full((15, 4, 2, 24), torch.nan, dtype=dtype), torch.randperm(15).view(3, 5).int()
    queries, wanted = [], []
    for blocks, (old, new) in zip(table, requests, strict=False):
        places, (key, value) = torch.arange(old + new), torch.randn(2, old + new, 2, 12).to(dtype)
        attention.write_kv(cache, key, value, blocks[places // 4].long() * 4 + places % 4)
        queries.append(torch.randn(new, 4, 12).to(dtype))
        key, value = (x.float().repeat_interleave(2, 1).transpose(0, 1) for x in (key, value))
        scores = queries[-1].float().transpose(0, 1) @ key.mT * 0.3
        scores = (scores / cap).tanh() * cap if cap else scores
        seen = torch.ones(new, old + new).tril(old).triu(old - window + 1 if window else -new).bool()
        wanted.append((scores.masked_fill(~seen, -torch.inf).softmax(-1) @ value).transpose(0, 1).to(dtype))
    query = torch.cat([*queries, torch.full((2, 4, 12), torch.nan, dtype=dtype)])
    lengths = torch.tensor([sum(request) for request in requests]).int()
    starts = torch.tensor([0, *map(len, queries)]).cumsum(0).int()
    for attend in attention.attend, attention.attend_in_torch:
        out = torch.empty_like(query)
        attend(
            out, query, *cache.chunk(2, -1), table[: len(requests)], lengths, starts, None, 0.3, window, cap
        )
        assert_same(out[:-2], torch.cat(wanted))


@pytest.mark.parametrize("write", [attention.write_kv, attention.write_kv_in_torch], ids=["c", "torch"])
def test_slot_minus_one_is_no_slot_and_zero_is_a_real_one(write):
    cache = torch.zeros(2, 4, 1, 4)
    write(cache, torch.ones(2, 1, 2), torch.ones(2, 1, 2), torch.tensor([0, -1]))
    assert cache.sum((2, 3)).flatten().tolist() == [4, 0, 0, 0, 0, 0, 0, 0]


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError):
        attention.write_kv(
            torch.zeros(2, 4, 1, 4), torch.ones(1, 1, 2), torch.ones(1, 1, 2), torch.tensor([8])
        )
    with pytest.raises(IndexError):
        kernels.rope_lookup(torch.ones(1, 8), torch.tensor([4]), torch.ones(4, 8), 8, False)


def test_a_wrong_kernel_fails_its_self_check_and_is_not_used(trial, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "gated", lambda gate, up, activation: gate * up)
    outcome = trial(Block(), *torch.randn(2, 3, 64).unbind())
    assert (
        "host::swiglu failed its self-check" in outcome.why("swiglu") and "Rule swiglu is off" in caplog.text
    )
    assert outcome.fused == {"add_rms_norm": 1, "linear": 2}


@pytest.mark.parametrize(
    ("environment", "fused", "warnings"),
    [({"CC": "absent-compiler"}, 0, 1), ({"CFLAGS": "-march=x86-64"}, 4, 0)],
    ids=str,
)
def test_without_a_compiler_or_without_vector_extensions(tmp_path, environment, fused, warnings):
    if "CFLAGS" in environment and os.uname().machine != "x86_64":
        environment = {}  # other processors take the portable path anyway
    code = f"""
import torch
from tests.compiling import Block, Trial, Path
trial = Trial(Path({str(tmp_path)!r}))
print(trial(Block().half(), *torch.randn(2, 3, 64).half().unbind(), level=3).fused.total())
"""
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr.count("No C compiler")) == (f"{fused}\n", warnings), done.stderr
