"""Work whose result nothing reads is removed, unless it does something else too."""

import pytest
import torch


def lowered(trial):
    return (trial.dump / "piece_0_3_lowered.py").read_text()


def test_unread_work_goes_and_a_write_stays(trial):
    def function(x, y):
        x.exp().sort(), y.add_(1), torch.add(y, x, out=y)
        return x.sin()

    trial(function, torch.randn(4), torch.randn(4), level=1)
    assert "aten.sin" in lowered(trial) and "aten.exp" not in lowered(trial)


def test_an_unread_draw_still_moves_the_generator(trial):
    def function(x):
        torch.rand_like(x)
        return torch.rand_like(x)

    results = []
    for call in function, trial.compile(function, level=1):
        torch.manual_seed(0)
        results.append(call(torch.zeros(4)))
    assert torch.equal(*results)


def test_an_assertion_stays(trial):
    def function(x):
        torch._assert_async(x.sum() > 0, "it is not positive")
        return x.sin()

    with pytest.raises(RuntimeError, match="it is not positive"):
        trial.compile(function, level=1)(-torch.ones(4))
