import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_compile.schedule.gathers import _lie_end_to_end, merged_gather


def test_only_equal_slices_that_lie_end_to_end_are_one_tensor():
    whole, mine = torch.zeros(6, 4), torch.zeros(2, 4)
    assert _lie_end_to_end([*whole.split(2)], mine)
    others = whole.split(2)[::-1], whole.split([2, 3, 1]), [mine.clone(), mine.clone()], whole[:, :2].split(2)
    assert not any(_lie_end_to_end([*slices], mine) for slices in others)
    assert not _lie_end_to_end([*whole.split(2)], whole[:2])


@pytest.fixture
def group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_merged_gather_fills_the_slices(group):
    class Merging(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return merged_gather(op, args, kwargs or {})

    whole, mine = torch.zeros(5, 4), torch.randn(2, 4)
    slices = [whole[1:3]]
    with Merging():
        dist.all_gather(slices, mine)
    assert whole[1:3].equal(mine) and not whole[[0, 3, 4]].any()
