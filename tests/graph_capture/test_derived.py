"""Packed and folded weights follow every way of changing a weight."""

import pytest
import torch

from tests.compiling import Block, assert_same


def each_weight(change):
    return lambda model: [change(weight) for weight in model.parameters()]


def optimiser_step(model):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


UPDATES = {
    "in place": each_weight(lambda weight: weight.mul_(1.5)),
    "through a view": each_weight(lambda weight: weight[:8].zero_()),
    "through data": each_weight(lambda weight: weight.data.add_(0.25)),
    "through numpy": each_weight(lambda weight: weight.detach().numpy().__imul__(2)),
    "new data": each_weight(lambda weight: setattr(weight, "data", torch.randn_like(weight))),
    "new parameter": lambda model: setattr(model.up, "weight", torch.nn.Parameter(torch.randn(256, 64))),
    "load_state_dict": lambda model: model.load_state_dict(Block().state_dict()),
    "assign": lambda model: model.load_state_dict(Block().state_dict(), assign=True),
    "optimiser": optimiser_step,
}


@pytest.mark.parametrize("update", UPDATES)
@torch.no_grad()
def test_a_replay_sees_the_new_weights(trial, update):
    model, args = Block(), torch.randn(2, 3, 64).unbind()
    compiled = trial.compile(model, level=3)
    for _ in range(3):
        results = [compiled(*args) for _ in range(3)]
        assert_same(results, [model(*args)] * 3)
        UPDATES[update](model)
    assert trial.outcome.fused["pack_weights"] >= 2 and trial.outcome.report["graphs"]


@torch.no_grad()
def test_two_instances_of_one_class_keep_their_own_weights(trial):
    models, args = [Block(), Block()], torch.randn(2, 3, 64).unbind()
    compiled = trial.compile(lambda model, *args: model(*args), level=3)
    for model in models * 3:
        assert_same(compiled(model, *args), model(*args))
