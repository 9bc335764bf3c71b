"""The contract of `torch.compile(backend="ascend")`: for any input, what eager gives."""

import ast
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from tests.support.compiling import Block, assert_same, rms


def rows(count=3, dtype=torch.float32):
    return torch.randn(count, 64).to(dtype), torch.randn(count, 64).to(dtype)


@pytest.mark.parametrize(
    ("level", "fused"),
    [
        (0, {}),
        (1, {"add_rms_norm": 1, "swiglu": 1, "linear": 2}),
        (3, {"add_rms_norm": 1, "swiglu": 1, "pack_weights": 2}),
    ],
)
def test_levels(trial, level, fused):
    assert trial(Block(), *rows(), level=level, enable=["pack_weights"] * (level == 3)).fused == fused


def test_disable_leaves_a_rule_out(trial):
    assert trial(Block(), *rows(), disable=["add_rms_norm", "linear"]).fused == {"rms_norm": 1, "swiglu": 1}


def test_the_dump_has_the_report_and_each_stage_as_python(trial):
    report = trial(Block(), *rows(), executor="torchair").report
    assert report["format"] == 1 and report["graphs"][0]["launches"] == 4
    executor = {
        "name": "executor",
        "requested": "torchair",
        "effective": "aclgraph",
        "reason": "torchair runs only on Ascend",
    }
    assert executor in report["settings"]
    stages = sorted(trial.dump.glob("*.py"))
    assert len(stages) == 1 + 4 and all(ast.parse(stage.read_text()).body for stage in stages)
    assert "__compiled_fn" in (trial.dump / "dynamo_code_0.py").read_text()


def test_a_bad_option_stops_the_first_call():
    with pytest.raises(Exception, match="did you mean 'level'"):
        torch.compile(torch.sin, backend="ascend", options={"levle": 1})(torch.ones(1))


def test_gradients_equal_eager(trial):
    model = Block()
    twin, args = copy.deepcopy(model), rows()
    compiled = trial.compile(model, level=3)
    for _ in range(3):
        compiled(*args)[0].sum().backward()
        twin(*args)[0].sum().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert "gradients are needed" in trial.outcome.why("compile")


def test_autocast(trial):
    with torch.autocast("cpu", torch.bfloat16):
        assert "autocast" in trial(Block(), *rows()).why("compile")


def test_inference_mode_then_outside_it(trial):
    model, args = Block(), rows()
    compiled = trial.compile(model, level=3)
    for mode in [torch.inference_mode] * 3 + [torch.no_grad] * 3:
        with mode():
            got = compiled(*args)
            assert_same(got, model(*args))
            assert got[0].is_inference() == (mode is torch.inference_mode)


def with_a_break(x):
    y = rms(x, x[0])
    return F.silu(y) * x if y.sum() > 0 else y - 1


ODD_PROGRAMS = {
    "graph break": with_a_break,
    "writes its input": lambda x: x.mul_(2).sin(),
    "returns its input": lambda x: (x, x[1], x.t()),
    "one result twice": lambda x: (lambda y: (y, y[0]))(x + 1),
    "literal": lambda x: torch.tensor([1.0, 2, 3, 4]).add_(x[0]),
    "mask": lambda x: x[x > 0].sum(),
    "integers": lambda x: (x * 10).long() * 3 + x.argsort(),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(4, 2, 2)).conj() * 1j),
    "empty": lambda x: F.linear(rms(x[:0], x[0]), x),
    "scalar": lambda x: F.silu(x[0, 0]) * x[1, 1],
    "expanded": lambda x: rms(x[:1].expand(4, 4), x[0]),
    "five dimensions": lambda x: rms(x.view(2, 1, 2, 1, 4).transpose(0, 2), x[0]),
    "in-place shape": lambda x: (x + 1).unsqueeze_(0).cos(),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "vmap": lambda x: torch.vmap(torch.dot)(x, x),
    "nan": lambda x: rms(x.log(), x[0]),
    "several results": lambda x: (*x.max(-1), *x.topk(2), *torch.var_mean(x)),
}


@pytest.mark.parametrize("name", ODD_PROGRAMS)
def test_odd_programs(trial, name):
    assert trial(ODD_PROGRAMS[name], torch.randn(4, 4), level=3).report["device"] == "host"


def test_random_numbers_are_not_frozen(trial):
    def noisy(x):
        return x + torch.rand_like(x)

    compiled, runs = trial.compile(noisy), []
    for function in compiled, noisy:
        torch.manual_seed(1)
        runs.append([function(torch.zeros(4)) for _ in range(4)])
    assert_same(*runs)
    assert "random numbers" in trial.outcome.why("capture")


@torch.no_grad()
def test_running_statistics_are_updated_once_for_each_call(trial):
    model = torch.nn.BatchNorm1d(4)
    twin, compiled = copy.deepcopy(model), trial.compile(lambda x: model(x), level=3)
    for x in torch.randn(4, 8, 4):
        assert_same((compiled(x), model.state_dict()), (twin(x), twin.state_dict()))


def test_one_tensor_passed_as_a_written_and_a_read_input(trial):
    def step(a, b):
        a.add_(1)
        return b * 2

    compiled, mine, theirs = trial.compile(step), torch.zeros(4), torch.zeros(4)
    for _ in range(4):
        assert_same(compiled(mine[:], mine[:]), step(theirs[:], theirs[:]))


def test_a_python_number_that_changes_is_not_frozen(trial):
    compiled, x = trial.compile(lambda x, scale, shift: x * scale + shift), torch.randn(4)
    for scale, shift in [(2.0, 1)] * 3 + [(3.0, 2)] * 3 + [(4.5, 7)] * 3:
        assert_same(compiled(x, scale, shift), x * scale + shift)


def test_tensors_on_another_device_run_unchanged(trial):
    assert trial.compile(torch.sin)(torch.ones(2, device="meta")).is_meta
    assert "meta" in trial.outcome.why("compile")


def test_threads_share_a_compiled_model(trial):
    model = Block().requires_grad_(False)
    compiled, batches = trial.compile(model, level=3), [rows() for _ in range(64)]
    compiled(*rows())
    with ThreadPoolExecutor(4) as threads:
        assert_same(
            list(threads.map(lambda args: compiled(*args), batches)), [model(*args) for args in batches]
        )
