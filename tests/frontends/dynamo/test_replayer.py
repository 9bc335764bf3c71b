import gc

import pytest
import torch

from ascend_compile.checks.replay import CheckFailure
from ascend_compile.devices.host.graph import HostPool
from ascend_compile.frontends.dynamo.replayer import Replayer
from tests.support.compiling import assert_same


def replayer(function, weights=(), written=(), **how):
    captures, refusals = [], []
    return (
        Replayer(
            function,
            HostPool(),
            weights,
            written,
            captures.append,
            lambda no: refusals.append(no.reason),
            **how,
        ),
        captures,
        refusals,
    )


def test_python_runs_twice_and_the_rest_are_replays():
    calls = []
    run, captures, _ = replayer(lambda x: [calls.append(1) or x.sin()])
    for x in torch.randn(5, 4):
        assert_same(run(x), [x.sin()])
    assert (len(calls), len(captures)) == (2, 1)


def test_other_strides_dtypes_and_weight_addresses_get_their_own_graphs():
    run, captures, _ = replayer(lambda x, weight: [x * weight], weights=[1])
    x, weight = torch.randn(4, 4), torch.randn(4)
    for args in (x, weight), (x.t(), weight), (x.double(), weight), (x, weight + 1):
        for _ in range(3):
            assert_same(run(*args), [args[0] * args[1]])
    assert len(captures) == 4


def test_the_number_of_graphs_is_bounded():
    run, captures, _ = replayer(lambda x: [x + 1], max_graphs=3)
    for size in range(1, 10):
        for _ in range(3):
            assert_same(run(torch.zeros(size)), [torch.ones(size)])
    assert (len(captures), len(run.graphs)) == (9, 3)


def test_shapes_that_come_back_rarely_are_captured_only_once_they_have_come_often():
    run, captures, _ = replayer(lambda x: [x + 1])
    counts = []
    for _ in range(16):  # as under generate(), whose cache grows with each step
        for size in range(1, 21):
            assert_same(run(torch.zeros(size)), [torch.ones(size)])
        counts.append(len(captures))
    assert counts == [0] * 15 + [20]


def test_shapes_that_never_come_back_push_no_graph_out():
    run, captures, _ = replayer(lambda x: [x + 1], max_graphs=3)
    for size in 1, 1, *range(2, 50), 1, 1:
        run(torch.zeros(size))
    assert len(captures) == 1


@pytest.mark.parametrize(("role", "words"), [("written", "It is written"), ("weights", "It is a weight")])
def test_an_input_that_is_used_in_place_and_keeps_moving_is_named(role, words):
    run, captures, remarks = replayer(lambda x, y: [x + y], **{role: [1]})
    fresh = [torch.ones(4 + i % 2) for i in range(80)]
    for y in fresh:
        run(torch.ones(len(y)), y)
    assert not captures and len(remarks) == 1 and "input 1" in remarks[0] and words in remarks[0]
    for _ in range(2):
        run(torch.ones(5), fresh[-1])
    assert len(captures) == 1


@pytest.mark.parametrize("arguments", [lambda i: (torch.ones(i), 1), lambda i: (torch.ones(4), i)])
def test_shapes_or_numbers_that_keep_changing_get_a_remark(arguments):
    run, captures, remarks = replayer(lambda x, n: [x + n])
    for i in range(1, 50):
        run(*arguments(i))
    assert not captures and len(remarks) == 1 and "keep changing" in remarks[0]


def test_many_shapes_that_are_each_captured_get_no_remark():
    run, captures, remarks = replayer(lambda x: [x + 1])
    for size in sorted([*range(1, 20)] * 2):
        run(torch.ones(size))
    assert (len(captures), remarks) == (19, [])


def test_layers_that_take_turns_get_no_remark():
    run, captures, remarks = replayer(lambda x, weight: [x * weight], weights=[1])
    for weight in [torch.ones(4) for _ in range(5)] * 2:
        run(torch.ones(4), weight)
    assert (len(captures), remarks) == (5, [])


def test_a_written_input_that_overlaps_another_gets_a_remark():
    run, captures, remarks = replayer(lambda x, y: [x.add_(1) + y], written=[0])
    x = torch.zeros(4)
    assert [run(x, x[:])[0][0].item() for _ in range(3)] == [2, 4, 6]
    assert not captures and len(remarks) == 1 and "shares memory with another input" in remarks[0]


def test_each_float_has_its_own_graph():
    run, captures, _ = replayer(lambda x, number: [1 / (x * number)])
    for text in sorted(["0.0", "-0.0", "nan"] * 3):
        assert str(run(torch.ones(1), float(text))[0].item()) == text.replace("0.0", "inf")
    assert len(captures) == 3


def test_a_graph_over_the_memory_budget_is_dropped():
    run, _, refusals = replayer(lambda x: [x + 1], max_bytes=1000)
    for _ in range(3):
        assert_same(run(torch.zeros(1000)), [torch.ones(1000)])
    assert refusals == ["the graphs need 8032 bytes, and max_graph_bytes is 1000"]


def test_the_budget_counts_the_copies_of_inputs():
    run, _, refusals = replayer(lambda x: [x.sum()], max_bytes=1000)
    for _ in range(3):
        run(torch.zeros(1000))
    assert refusals == ["the graphs need 4064 bytes, and max_graph_bytes is 1000"]


def test_growing_shapes_share_their_memory():
    run, captures, refusals = replayer(lambda x: [x.sin().sum(0)], max_bytes=90 << 20)
    for rows in range(5000, 5012):  # 20 MiB for the input, and as much for its sine
        for _ in range(2):
            run(torch.ones(rows, 1024))
    assert (len(captures), refusals) == (12, [])


def test_a_pool_gives_back_the_memory_of_graphs_that_have_gone():
    pool = HostPool()
    with pool.capture() as graph:
        torch.ones(1000).sin()
    assert pool.size() == 2 * 4032
    del graph
    gc.collect()
    assert pool.size() == 0


def test_a_read_back_to_the_cpu_runs_uncaptured_with_a_remark():
    run, captures, refusals = replayer(lambda x: [x * x.sum().item()])
    for x in torch.randn(4, 4):
        assert_same(run(x), [x * x.sum()])
    assert not captures and len(refusals) == 1 and "test_replayer.py:" in refusals[0]


@pytest.mark.parametrize("setting", ["capture_scalar_outputs", "capture_dynamic_output_shape_ops"])
def test_a_data_dependent_op_in_a_compiled_graph_is_named(trial, setting):
    def function(x, counts):
        return x * counts.sum().item() if "scalar" in setting else x.repeat_interleave(counts).sum()

    with torch._dynamo.config.patch({setting: True}):
        compiled, x = trial.compile(function), torch.randn(3)
        for counts in torch.randint(0, 4, (5, 3)):
            assert_same(compiled(x, counts), function(x, counts))
    reasons = trial.outcome.why("capture") + trial.outcome.why("compile")
    assert ("item" if "scalar" in setting else "repeat_interleave") in reasons


def test_check_finds_a_frozen_scalar():
    state = {"scale": 2.0}
    run, _, _ = replayer(lambda x: [x.sin() * state["scale"]], check=True)
    for _ in range(3):
        run(torch.ones(4))
    state["scale"] = 3.0
    with pytest.raises(
        CheckFailure, match=r"number 1, aten\.mul.*test_replayer\.py:.*2\.0.*3\.0.*a frozen scalar"
    ):
        run(torch.ones(4))


def test_check_finds_a_tensor_that_was_replaced():
    state = {"table": torch.ones(4)}
    run, _, _ = replayer(lambda x: [x + state["table"]], check=True)
    for _ in range(3):
        run(torch.ones(4))
    state["table"] = torch.zeros(4)
    with pytest.raises(CheckFailure, match=r"aten\.add.*changed its address.*stale metadata"):
        run(torch.ones(4))


def test_check_puts_nan_in_memory_that_nothing_wrote():
    run, _, _ = replayer(lambda x: [x + torch.empty_like(x)], check=True)
    assert [run(torch.ones(4)) for _ in range(3)][-1][0].isnan().all()
