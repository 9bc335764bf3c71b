"""A gather and an all-reduce become one collective only where that is right, on three real ranks."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ascend_compile.backend.compiler import Compiler
from ascend_compile.devices.host.device import HostDevice
from ascend_compile.frontends.capture.following import tails
from ascend_compile.frontends.capture.fuser import CaptureFuser
from ascend_compile.options import Options
from ascend_compile.report import Report
from tests.support.guessing import Forward, kernel
from tools.forked import run_forked

RANKS, WIDTH, SIZES, KEPT = 3, 8, (4, 6, 7), []


def gathered(x):
    """The last rank may have nothing but padding."""
    rows = -(-len(x) // RANKS)
    mine = torch.nn.functional.pad(x.sin(), (0, 0, 0, rows))[:rows].clone()
    whole = torch.empty(rows * RANKS, WIDTH)
    dist.all_gather([*whole.tensor_split(RANKS)], mine)
    return whole[: len(x)], mine


def reduced(x, op=dist.ReduceOp.SUM, group=None):
    dist.all_reduce(total := x.cos(), op, group)
    return total


def tail(add, between=lambda routed, mine: None, **how):
    def forward(x):
        routed, mine = gathered(x)
        between(routed, mine)
        return add(routed, reduced(x, **how)).tanh()

    return forward


MERGED = {
    "a sum": tail(torch.add),
    "the other way round": tail(lambda a, b: b + a),
    "alpha": tail(lambda a, b: torch.add(b, a, alpha=2.5)),
    "scaled before": tail(torch.add, lambda a, mine: a.mul_(2.5)),
    "scaled after": tail(lambda a, b: a * 0.5 * 3 + b),
    "into the total": tail(lambda a, b: b.add_(a, alpha=2)),
    "a foreach": tail(lambda a, b: torch._foreach_add([a], [b])[0]),
}
LEFT = {
    "the total is scaled": tail(lambda a, b: torch.add(a, b, alpha=2)),
    "a product": tail(torch.mul),
    "the term is read again": tail(lambda a, b: a + b + a.sin()),
    "the total is read again": tail(lambda a, b: a + b + b.sin()),
    "the total is read first": tail(lambda a, b: b.sin() * (a + b)),
    "the term is kept": tail(torch.add, lambda a, mine: KEPT.append(a)),
    "the term changes": tail(torch.add, lambda a, mine: a.add_(1)),
    "a part is scaled": tail(torch.add, lambda a, mine: a[:1].mul_(2)),
    "a kernel has the term": tail(torch.add, lambda a, mine: kernel(lambda: a.neg_(), a)),
    "its source changes": tail(torch.add, lambda a, mine: mine.neg_()),
    "a broadcast": tail(lambda a, b: a[:1] + b),
    "a maximum": tail(torch.add, op=dist.ReduceOp.MAX),
    "another group": lambda x: tail(torch.add, group=KEPT[0])(x),
    "unlike ranks": tail(torch.add, lambda a, mine: dist.get_rank() and a.sum()),
}


class Collectives(TorchDispatchMode):
    """Counts them, and gives gloo copies: its threads would hold a tensor for a time that varies."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "c10d":
            return op(*args, **kwargs or {})
        self.count += 1
        copies = tree_map_only(torch.Tensor, torch.clone, args)
        results, work = op(*copies, **kwargs or {})
        dist.Work.unbox(work).wait()
        torch._foreach_copy_(tree_leaves(args[0]), tree_leaves(results))
        return args[0], work


def agree(finding):
    dist.all_gather_object(found := [None] * RANKS, finding)
    return next(filter(None, found), None)


@torch.inference_mode()
def outcome(function, self_check=False):
    """How many collectives each size makes, whether it was right, and the rule's misses."""
    report, counts, is_right = Report("host"), [], True
    fuser = CaptureFuser(Compiler(Options(level=3, self_check=self_check), HostDevice(), report, None), agree)
    fuser._merges.tails = True  # which the host does not ask for
    forwards = [Forward(function, torch.randn(n, WIDTH), contextlib.nullcontext) for n in SIZES]
    with Collectives():
        guides = fuser.plan("the graphs", forwards, torch.nn.Module(), thorough=True)
    for forward, guide in guides.items():
        with Collectives() as seen:
            got = forward.run(guided := guide())
        is_right &= not guided.departure and torch.allclose(got, function(forward.x), atol=1e-5)
        counts.append(seen.count)
    misses = [each.reason for each in report.remarks if each.rule == "merge_collectives" and each.reason]
    return {"counts": counts, "is_right": is_right, "misses": misses}


def run_all(rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    KEPT.append(dist.new_group())
    found = {name: outcome(function) for name, function in (MERGED | LEFT).items()}
    found["into the term"] = outcome(tail(lambda a, b: a.add_(b)))
    found["checked"] = outcome(MERGED["scaled before"], self_check=True)
    with mock.patch.object(tails, "Tail", lambda a, b, scale, *rest, real=tails.Tail: real(a, b, 1, *rest)):
        found["planted"] = outcome(MERGED["scaled before"], self_check=True)
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with ThreadPoolExecutor(RANKS) as pool:
        return [*pool.map(lambda rank: run_forked(run_all, rank, folder).result, range(RANKS))]


@pytest.mark.parametrize("name", [*MERGED, "checked"])
def test_a_tail_is_one_collective(ranks, name):
    assert all(rank[name] == {"counts": [1] * len(SIZES), "is_right": True, "misses": []} for rank in ranks)


@pytest.mark.parametrize("name", LEFT)
def test_any_other_use_keeps_both(ranks, name):
    assert all(rank[name]["is_right"] and 1 not in rank[name]["counts"] for rank in ranks)
    assert name == "unlike ranks" or len(ranks[0][name]["counts"]) == len(SIZES)


def test_a_sum_into_the_gathers_buffer_is_merged_where_that_has_no_padding(ranks):
    found = ranks[0]["into the term"]
    assert found["is_right"] and sorted(found["counts"]) == sorted(1 + bool(n % RANKS) for n in SIZES)


def test_the_self_check_gives_up_a_wrong_merge_and_keeps_the_fusion(ranks):
    for rank in ranks:
        assert rank["planted"]["is_right"] and rank["planted"]["counts"] == [2] * len(SIZES)
        assert "failed its self-check" in rank["planted"]["misses"][0]
