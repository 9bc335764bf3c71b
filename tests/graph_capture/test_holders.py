"""A guard follows the places from which a capture took its tensors, and no others."""

from types import SimpleNamespace

import pytest
import torch

from ascend_compile.devices.host.graph import HostPool
from ascend_compile.graph_capture.holders import SlotGuard, find_slots, memory_of, slots_to_guard

TABLE = torch.ones(4)


class Backend:
    """Like an attention backend, it is no module."""

    def __init__(self):
        self.projection, self.caches = torch.ones(4), {"kv": [torch.ones(4), torch.ones(4)]}


class Runner:
    def __init__(self):
        self.layer = torch.nn.Linear(4, 4).requires_grad_(False)
        self.layer.impl, self.unread = Backend(), torch.ones(4)
        self.buffers, self.state = SimpleNamespace(tokens=torch.ones(8, 4)), SimpleNamespace()

    def prepare(self, size):
        self.state.tokens = self.buffers.tokens[:size]
        self.state.metadata = SimpleNamespace(lengths=torch.ones(4))
        self.state.mask = getattr(self.state, "mask", torch.ones(4))

    def forward(self):
        impl, state = self.layer.impl, self.state
        others = impl.projection + impl.caches["kv"][1] + state.mask + state.metadata.lengths + TABLE
        return self.layer(state.tokens) + others


@pytest.fixture
def runner():
    return Runner()


@pytest.fixture
def slots(runner):
    before = find_slots([("", runner)])
    runner.prepare(2)
    with HostPool().capture() as graph:
        runner.forward()
    return slots_to_guard(before, find_slots([("", runner)]), graph.observer.used)


def test_it_guards_what_was_read_and_nothing_else(slots):
    assert {slot.name.rpartition("test_holders.")[2]: slot.is_in_module for slot in slots} == {
        "layer.weight": True,
        "layer.bias": True,
        "layer.impl.projection": True,
        "layer.impl.caches['kv'][1]": True,
        "buffers.tokens": False,
        "state.mask": False,
        "TABLE": False,
    }


def test_a_step_of_another_size_changes_nothing(runner, slots):
    guard = SlotGuard(slots)
    runner.prepare(5)
    runner.unread = torch.zeros(4)
    assert guard.changes() == guard.changes(thorough=True) == []


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            lambda r: setattr(r.layer.impl, "projection", torch.ones(4)),
            "layer.impl.projection changed its address",
        ),
        (lambda r: setattr(r.layer.bias, "data", torch.ones(4)), "layer.bias changed its address"),
        (lambda r: r.layer.impl.caches["kv"].pop(), "layer.impl.caches['kv'][1] is gone"),
        (lambda r: delattr(r.state, "mask"), "state.mask is gone"),
        (lambda r: setattr(r, "buffers", SimpleNamespace(tokens=torch.ones(8, 4))), "buffers.tokens changed"),
        (
            lambda r: setattr(r.layer.weight, "data", r.layer.weight.data.t()),
            "layer.weight changed its strides",
        ),
    ],
)
def test_a_replaced_tensor_is_named(runner, slots, change, named):
    guard = SlotGuard(slots)
    change(runner)
    (message,) = guard.changes(thorough="strides" in named)
    assert message.startswith(named)


def test_a_new_holder_of_the_same_tensors_is_no_change(runner, slots):
    guard, impl = SlotGuard(slots), runner.layer.impl
    impl.caches = {"kv": list(impl.caches["kv"])}
    assert guard.changes() == []


def test_a_buffer_may_become_another_slice_of_its_memory(runner, slots):
    guard = SlotGuard([slot for slot in slots if not slot.is_in_module], memory_of)
    runner.buffers.tokens = runner.buffers.tokens[3:]
    assert guard.changes() == []
    runner.buffers.tokens = runner.buffers.tokens.clone()
    assert len(guard.changes()) == 1
