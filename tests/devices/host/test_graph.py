"""The host follows aclgraph's rules."""

import pytest
import torch

from ascend_compile.devices.host.graph import HostPool
from ascend_compile.graph_capture.errors import CaptureError


def test_capture_records_work_without_doing_it():
    counter = torch.zeros(2)
    with HostPool().capture() as graph:
        counter.add_(1)
    assert counter.tolist() == [0, 0]
    graph.replay()
    graph.replay()
    assert counter.tolist() == [2, 2]


def test_addresses_and_scalars_freeze():
    x, scale = torch.ones(2), 2
    first = x[:]
    with HostPool().capture() as graph:
        y = x * scale
    x.data, scale = torch.zeros(2), 5
    first.fill_(3)
    graph.replay()
    assert y.tolist() == [6, 6]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("item", lambda x: x.sum().item()),
        ("is_nonzero", lambda x: bool(x[0])),
        ("tolist", lambda x: x.tolist()),
        ("numpy", lambda x: x.numpy()),
        ("nonzero", lambda x: x.nonzero()),
        ("index", lambda x: x[x > 0]),
        ("repeat_interleave", lambda x: x.repeat_interleave(x.long())),
        ("unique", lambda x: x.unique()),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_read_back_to_the_cpu_is_an_error_at_its_line_and_the_pool_stays_usable(name, read, mode):
    pool, x = HostPool(), torch.ones(2)
    line = f"test_graph.py:{read.__code__.co_firstlineno} "
    with pytest.raises(CaptureError, match=line) as error, mode(), pool.capture():
        read(x)
    assert any(word in str(error.value) for word in (name, "_local_scalar_dense"))
    with pool.capture() as graph:
        y = x + 1
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [5, 5]


def test_sizes_share_one_pool_and_each_still_replays():
    pool, x, weight, graphs, sizes = HostPool(), torch.zeros(16, 32), torch.randn(32, 32), {}, []

    def model(x):
        return ((x @ weight).tanh() @ weight).sigmoid()

    for tokens in range(16, 0, -1):
        with pool.capture() as graph:
            output = model(x[:tokens])
        graphs[tokens] = graph, pool.weak_ref(output)
        del output
        sizes.append(pool.size())
    assert sizes[-1] == sizes[1] == sizes[0] > 0
    for tokens, (graph, output) in graphs.items():
        x.normal_()
        graph.replay()
        torch.testing.assert_close(output, model(x[:tokens]))


def test_only_a_copy_onto_the_very_same_view_is_left_out():
    x = torch.arange(4.0)
    with HostPool().capture() as graph:
        x[:2] = x[:2]
        x[2:] = x[:2]
    graph.replay()
    assert graph.observer.launches == 1 and x.tolist() == [0, 1, 0, 1]
