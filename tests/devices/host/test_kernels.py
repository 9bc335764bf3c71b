import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_compile import ops
from ascend_compile.checks.trial import Trial
from ascend_compile.devices.host import attention, experts, kernels
from ascend_compile.devices.host.device import HostDevice
from ascend_compile.graph_capture.observer import CaptureObserver
from ascend_compile.ops import Layout
from tests.support.commands import run
from tests.support.compiling import Block, assert_same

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
    with CaptureObserver("cpu", check=True, capturing=False):
        assert Trial(DEVICE, "rule", kernel).compare(args, lambda args: kernel.op(**args)).failure is None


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
    for attend in attention.attend, attention.attend.in_torch:
        out = torch.empty_like(query)
        attend(
            out, query, *cache.chunk(2, -1), table[: len(requests)], lengths, starts, None, 0.3, window, cap
        )
        assert_same(out[:-2], torch.cat(wanted))


@settings(max_examples=40)
@given(st.integers(0, 20), st.integers(2, 60), st.sampled_from([1, 3, 50]), st.sampled_from([0, 21]), dtypes)
def test_a_prefill_gives_each_token_the_bits_of_its_own_step(old, new, group, window, dtype):
    """The last token is NaN, which those before it must not see."""
    cache, query = torch.randn(20, 4, 2, 24).to(dtype), torch.randn(new, 2 * group, 12).to(dtype)
    cache.flatten(0, 1)[old + new - 1] = torch.nan

    def attend(start, stop):
        out, table = torch.empty_like(query[start:stop]), torch.arange(20).int()[None]
        bounds = torch.tensor([old + stop]).int(), torch.tensor([0, stop - start]).int()
        attention.attend(out, query[start:stop], *cache.chunk(2, -1), table, *bounds, None, 0.3, window, 0)
        return out

    whole = attend(0, new)
    assert torch.equal(whole[:-1], torch.cat([attend(i, i + 1) for i in range(new - 1)]))
    assert whole[-1].isnan().all()


@pytest.mark.parametrize("attend", [attention.attend, attention.attend.in_torch], ids=["c", "torch"])
def test_an_encoder_sees_both_ways_and_a_span_sees_all_of_itself(attend):
    (query, key, value), out = torch.randn(3, 7, 2, 10), torch.empty(7, 2, 10)
    lengths, starts = torch.tensor([7]).int(), torch.tensor([0, 7]).int()

    def plain(seen):
        heads = (x.transpose(0, 1) for x in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*heads, seen.bool(), scale=0.3).transpose(
            0, 1
        )

    attend(
        out,
        query,
        key[None],
        value[None],
        None,
        torch.tensor([3, 4]).int(),
        torch.tensor([0, 3, 7]).int(),
        None,
        0.3,
        0,
        0,
    )
    assert_same(out, plain(torch.block_diag(torch.ones(3, 3), torch.ones(4, 4))))
    spans, seen = torch.full((7, 2), -1).int(), torch.ones(7, 7).tril()
    spans[2:5], seen[2:5, 2:5] = torch.tensor([2, 4]), 1
    attend(out, query, key[None], value[None], torch.zeros(1, 1).int(), lengths, starts, spans, 0.3, 0, 0)
    assert_same(out, plain(seen))


@settings(max_examples=20)
@given(st.integers(1, 70), st.integers(1, 37), st.integers(1, 37), dtypes)
def test_each_row_meets_its_own_expert(tokens, inner, outer, dtype):
    x, weights = torch.randn(tokens, 2, inner).to(dtype), torch.randn(3, outer, inner).to(dtype)
    chosen = torch.randint(-1, 3, (tokens, 2)).int()
    wanted = torch.einsum("tki,tkoi->tko", x.float(), weights[chosen].float()) * (chosen >= 0)[..., None]
    shares = torch.rand(tokens, 2)
    for form in lambda op: op, lambda op: op.in_torch:
        y, mixed = (torch.full(shape, torch.nan, dtype=dtype) for shape in (wanted.shape, (tokens, outer)))
        form(experts.routed_linear)(y, x, weights, chosen)
        form(experts.weighted_sum)(mixed, y, shares)
        assert_same([y, mixed], [wanted.to(dtype), torch.einsum("tko,tk->to", y.float(), shares).to(dtype)])


@settings(max_examples=40)
@given(st.integers(1, 9), st.integers(4, 70), st.booleans(), st.booleans(), st.booleans())
def test_routing_equals_torchs_and_a_row_of_nan_gets_distinct_experts(tokens, count, has_bias, sigmoid, unit):
    logits, bias = torch.randn(tokens + 1, count), torch.randn(count) if has_bias else None
    logits[-1] = torch.nan
    ours, theirs = ((torch.empty(tokens + 1, 4), torch.empty(tokens + 1, 4).int()) for _ in range(2))
    experts.route(*ours, logits, bias, sigmoid, unit, 2.5)
    experts.route.in_torch(*theirs, logits, bias, sigmoid, unit, 2.5)
    assert_same([x[:-1] for x in ours], [x[:-1] for x in theirs])
    assert len(set(ours[1][-1].tolist()) & set(range(count))) == 4


PATHS = {
    "portable": ("", "-march=x86-64"),
    "avx2": ("avx2", "-march=haswell"),
    "avx512": ("avx512vl", "-march=skylake-avx512"),
}
PROCESSOR = Path("/proc/cpuinfo").read_text().split()


# The build for this very processor, which is AVX512-bf16 where it has that, is what the other tests use.
@pytest.mark.parametrize("path", [name for name, (flag, _) in PATHS.items() if (flag or "sse2") in PROCESSOR])
def test_each_narrower_path_that_this_processor_runs(path):
    tests = "equals_its_reference or plain_attention or own_expert or own_step"
    done = run(sys.executable, "-m", "pytest", "-q", __file__, "-k", tests, CFLAGS=PATHS[path][1])
    assert done.status == 0 and "12 passed" in done.out, done.out


@pytest.mark.parametrize("write", [attention.write_kv, attention.write_kv.in_torch], ids=["c", "torch"])
def test_slot_minus_one_is_no_slot_and_zero_is_a_real_one(write):
    cache = torch.zeros(2, 4, 1, 4)
    write(cache, torch.ones(2, 1, 2), torch.ones(2, 1, 2), torch.tensor([0, -1]))
    assert cache.sum((2, 3)).flatten().tolist() == [4, 0, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "kernel", [k for k in DEVICE.kernels if k.op is not ops.packed_linear], ids=lambda kernel: kernel.name
)
def test_a_kernel_replays_with_no_return_to_torch(kernel):
    """`packed_linear` needs a compilation to take its packing out of the graph."""
    args = kernel.op.bind(**layouts(kernel.op, 3, 8, 5, torch.bfloat16))
    args |= {name: torch.ones(x.shape, dtype=x.dtype) for name, x in args.items() if isinstance(x, Layout)}
    with DEVICE.new_pool().capture() as graph:
        kernel.run(**args)
    with torch.profiler.profile() as profile:
        graph.replay()
    assert [event.name for event in profile.events()] == []


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError):
        attention.write_kv(
            torch.zeros(2, 4, 1, 4), torch.ones(1, 1, 2), torch.ones(1, 1, 2), torch.tensor([8])
        )
    with pytest.raises(IndexError):
        kernels.rope_lookup(torch.ones(1, 8), torch.tensor([4]), torch.ones(4, 8), 8, False)


def test_a_wrong_kernel_fails_its_self_check_and_is_not_used(trial, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "combine", lambda gate, up, how: gate * up)
    outcome = trial(Block(), *torch.randn(2, 3, 64).unbind())
    assert (
        "host::swiglu failed its self-check" in outcome.why("swiglu") and "Rule swiglu is off" in caplog.text
    )
    assert outcome.fused == {"add_rms_norm": 1, "linear": 2}


def test_without_a_compiler_torch_runs_the_ops_and_one_warning_says_so(tmp_path):
    code = f"""
import torch
from tests.support.compiling import Block, Trial, Path
trial = Trial(Path({str(tmp_path)!r}))
print(trial(Block().half(), *torch.randn(2, 3, 64).half().unbind(), level=3).fused.total())
"""
    done = run(sys.executable, "-c", code, CC="absent-compiler")
    assert (done.out, done.err.count("No C compiler")) == ("0\n", 1), done.err
