"""A compiled model follows every way of changing a weight. Packed copies cannot, and are opt-in."""

import numpy as np
import pytest
import torch

from tests.support.compiling import Block, assert_same


def each_weight(change):
    return lambda model: [change(weight) for weight in model.parameters()]


def optimiser_step(model):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def offload_and_bring_back(weight):
    kept, storage = weight * 2, weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(kept.nbytes)
    weight.copy_(kept)


UPDATES = {
    "in place": each_weight(lambda weight: weight.mul_(1.5)),
    "through a view": each_weight(lambda weight: weight[:8].zero_()),
    "new data": each_weight(lambda weight: setattr(weight, "data", torch.randn_like(weight))),
    "new parameter": lambda model: setattr(model.up, "weight", torch.nn.Parameter(torch.randn(256, 64))),
    "load_state_dict": lambda model: model.load_state_dict(Block().state_dict()),
    "assign": lambda model: model.load_state_dict(Block().state_dict(), assign=True),
    "optimiser": optimiser_step,
    "offloaded and brought back": each_weight(offload_and_bring_back),
}
UNVERSIONED = {
    "through data": each_weight(lambda weight: weight.data.add_(0.25)),
    "through numpy": each_weight(lambda weight: weight.detach().numpy().__imul__(2)),
    "through DLPack": each_weight(lambda weight: np.from_dlpack(weight.detach()).__imul__(2)),
}


@torch.no_grad()
def follows(trial, update, **options):
    model, args = Block(), torch.randn(2, 3, 64).unbind()
    compiled = trial.compile(model, level=3, **options)
    for _ in range(3):
        results = [compiled(*args) for _ in range(3)]
        assert_same(results, [model(*args)] * 3)
        update(model)
    assert trial.outcome.report["graphs"]
    return trial.outcome


@pytest.mark.parametrize("update", [*UNVERSIONED, "offloaded and brought back"])
def test_by_default_a_replay_reads_the_weights_themselves(trial, update):
    fused = follows(trial, (UPDATES | UNVERSIONED)[update], enable="fold_weights").fused
    assert fused["add_rms_norm"] and not fused["pack_weights"]


@pytest.mark.parametrize("update", UPDATES)
def test_packed_weights_follow_what_torch_counts_as_a_write(trial, update):
    assert follows(trial, UPDATES[update], enable="pack_weights").fused["pack_weights"] >= 2


def test_a_packed_weight_that_the_graph_writes_through_another_input(trial):
    flat, x = torch.ones(64), torch.ones(1, 8)
    weight = torch.nn.Parameter(flat.view(8, 8), requires_grad=False)
    compiled = trial.compile(
        lambda flat, weight, x: (flat.mul_(0.5), torch.nn.functional.linear(x, weight))[1],
        enable="pack_weights",
    )
    assert [compiled(flat, weight, x)[0, 0].item() for _ in range(4)] == [4, 2, 1, 0.5]


@torch.no_grad()
def test_two_instances_of_one_class_keep_their_own_weights(trial):
    models, args = [Block(), Block()], torch.randn(2, 3, 64).unbind()
    compiled = trial.compile(lambda model, *args: model(*args), level=3, enable="pack_weights")
    for model in models * 3:
        assert_same(compiled(model, *args), model(*args))
