"""Programs in which a tensor is more than its values, or a mode matters. Each gives what eager gives."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ascend_compile.passes import aliasing
from tests.support.compiling import Block, assert_same, assert_same_memory, rms

WEIGHT = torch.randn(8, generator=torch.Generator().manual_seed(0))


def autocast_by_its_setter(x):
    torch.set_autocast_enabled("cpu", True)
    y = F.linear(x, x)
    torch.set_autocast_enabled("cpu", False)
    return y


def deterministic_inside(x):
    torch.use_deterministic_algorithms(True)
    y = torch.empty_like(x)  # which this mode fills with NaN
    torch.use_deterministic_algorithms(False)
    return y


def partly_in_inference_mode(x):
    with torch.inference_mode():
        y = x + 1
    return y, x * 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (autocast_by_its_setter, "set_autocast_enabled uses a mode"),
        (deterministic_inside, "uses a mode"),
        (partly_in_inference_mode, "inference mode"),
        (lambda x: (torch.complex(x, x.flip(0)) @ torch.complex(x, x).t()).mH, "lazily conjugated"),
        (lambda x: torch._neg_view(x + 1), "negated"),
        (lambda x: x.data.mul_(2) + 1, "writes through `.data`"),
    ],
)
def test_what_we_do_not_understand_runs_unchanged(trial, function, reason):
    assert reason in trial(function, torch.randn(4, 8), level=3).why("compile")


def forwarded_copy(x):
    part = x.sin().split(4, -1)[0].copy_(x[:, 4:].cos())
    return part * 1, part.contiguous().add_(1), part + 0


def squared_activation(x):
    activated = F.silu(x)
    return activated * activated


PROGRAMS = {
    "an expanded result": lambda x: (x[0] + 1).expand(1000, 8),
    "a result with gaps and an offset": lambda x: (x + 1)[1:, ::3],
    "a window over a clone": lambda x: x[2].clone().as_strided((4,), (1,), 0) * 1,
    "a window over a sum": lambda x: ((x * 2)[2] + 1).as_strided((4,), (1,), 0) * 1,
    "two steps from a part of a buffer": lambda x: (x * 2).chunk(2)[1] * 3 / 4,
    "a step from a view of a clone of a part": lambda x: (x * 2)[2:].clone().view(-1) + 1,
    "a clone that aligns bytes": lambda x: x.view(torch.uint8)[0, 1:9].clone().view(torch.int32) + 1,
    "a forwarded copy": forwarded_copy,
    "a returned part of a split": lambda x: x.sin().split(4, -1)[0].copy_(x[:, 4:].cos()),
    "the first node writes": lambda x: F.gelu(x, out=x) * WEIGHT.expand(4, 8),
    "a norm of overlapping rows": lambda x: rms(x.flatten().unfold(0, 8, 1), WEIGHT),
    "a rounding that shows": lambda x: rms(x, WEIGHT).bfloat16().float(),
    "a small scale in float16": lambda x: (x * 1e4).half() * 2e-8 + torch.zeros_like(x).half(),
    "a squared activation": squared_activation,
    "a function in inference mode": torch.inference_mode()(lambda x: rms(x, WEIGHT)),
    "a size as a value": lambda x: rms(x, WEIGHT).view(torch.Size([len(x) * 2, 4])),
}


@pytest.mark.parametrize("self_check", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_compiled_program_keeps_its_values_and_its_layout(trial, name, self_check):
    outcome = trial(PROGRAMS[name], torch.randn(4, 8), level=3, self_check=self_check)
    assert not outcome.why("compile") and "self-check" not in str(outcome.report["remarks"])


def test_a_gradient_flows_through_a_write_to_an_input(trial):
    cache, x = torch.zeros(2, 3), torch.ones(3, requires_grad=True)
    trial.compile(lambda cache, x: cache.__setitem__(0, x))(cache, x)
    (cache.sum() + x.sum()).backward()
    assert_same(x.grad, torch.full((3,), 2.0))


def test_a_write_through_data_leaves_a_backward_pass_possible(trial):
    weight = nn.Parameter(torch.full((3,), 2.0))
    loss = (weight * weight).sum()
    trial.compile(lambda weight: weight.data.clamp_(-1, 1).sum())(weight)
    loss.backward()
    assert_same(weight.grad, torch.full((3,), 2.0))


def test_a_view_of_a_detached_parameter_needs_no_gradient(trial):
    weight = nn.Parameter(torch.ones(2, 3))
    assert_same_memory(trial.compile(lambda weight: weight.detach().t())(weight), weight.detach().t())


def test_statistics_that_no_schema_marks_are_updated(trial):
    trial(
        lambda *args: torch.batch_norm_update_stats(*args, 0.5),
        torch.randn(8, 3),
        torch.zeros(3),
        torch.ones(3),
    )


def test_an_index_that_a_write_makes_valid(trial):
    table = torch.randn(10, 4)
    trial(lambda ids: F.embedding(ids.masked_fill_(ids == -100, 0), table), torch.tensor([1, -100, 3]))


def test_two_tensors_over_one_numpy_array(trial):
    compiled, array = trial.compile(lambda a, b: (a.add_(1), b * 2)[1]), np.zeros(4, "float32")
    results = [compiled(torch.from_numpy(array), torch.from_numpy(array))[0].item() for _ in range(4)]
    assert results == [2, 4, 6, 8]


def test_a_written_input_at_the_old_address_of_a_resized_one(trial):
    compiled = trial.compile(lambda count: count.add_(1) * 2)
    for _ in range(20):  # until the allocator reuses the address
        old = torch.zeros(1000)
        for _ in range(3):
            compiled(old)
        old.resize_(5000)
        compiled(new := torch.zeros(1000))
        assert new.eq(1).all()


def test_an_op_is_trusted_by_its_whole_name(trial):
    kept = torch.ones(4, 8)
    with torch.library._scoped_library("mine", "DEF") as library:
        library.define("quantize_table(Tensor x) -> Tensor")
        library.impl("quantize_table", lambda x: kept, "CPU")
        library.impl("quantize_table", torch.empty_like, "Meta")
        trial(lambda x: torch.ops.mine.quantize_table(x) + x, torch.randn(4, 8), level=3)
    assert kept.eq(1).all()


@pytest.mark.parametrize("whole", [int, math.ceil, round, lambda size: int(math.sqrt(size))])
def test_a_size_that_comes_from_a_float_is_compiled(trial, whole):
    def function(x):
        return rms(x[: whole(len(x) * 0.5)], WEIGHT)

    compiled = trial.compile(function, dynamic=True)
    for x in (torch.randn(rows, 8) for rows in (9, 9, 9, 20, 31)):
        assert_same(compiled(x), function(x))
    assert trial.outcome.fused == {"rms_norm": 1} and not trial.outcome.why("compile")


def test_a_float_that_changes_and_a_default_epsilon_leave_the_fusion(trial):
    def function(x, scale, eps=1e-6):
        return rms(x, WEIGHT, eps) * scale

    compiled, x = trial.compile(function, dynamic=True), torch.randn(4, 8)
    for scale in 1.5, 1.5, 2.5, 3.5:
        assert_same(compiled(x, scale), function(x, scale))
    assert trial.outcome.fused == {"rms_norm": 1}


def test_any_failure_of_ours_leaves_the_graph_unchanged(trial, monkeypatch):
    monkeypatch.setattr("ascend_compile.fx.sizes.bind", lambda graph: 1 / 0)
    outcome = trial(Block(), torch.randn(3, 64), torch.randn(3, 64))
    assert "the compiler crashed with ZeroDivisionError" in outcome.why("compile") and not outcome.fused


CHAINS = {
    "elementwise": lambda x: (x + 1).tanh(),
    "in place": lambda x: x.add_(1).tanh_(),
    "copies": lambda x: x.t().contiguous().clone(),
    "fusions and writes": lambda x: (x.mul_(0.5), F.silu(x) * x)[0],
}


@pytest.mark.parametrize("name", CHAINS)
def test_the_analysis_grows_in_step_with_the_graph(trial, monkeypatch, name):
    """It counts the questions about aliasing, which are what grew faster than the graph."""
    asked, aliased, step = [], aliasing.aliased, CHAINS[name]
    monkeypatch.setattr(aliasing, "aliased", lambda node: asked.append(node) or aliased(node))

    def questions(steps):
        def chain(x):
            for _ in range(steps):
                x = step(x)
            return x

        torch._dynamo.reset()
        asked.clear()
        trial.compile(chain, level=3, dump_dir=None)(torch.ones(4, 4))
        return len(asked)

    assert 0 < questions(80) < 5 * questions(20)
