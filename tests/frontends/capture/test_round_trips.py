"""A reduce-scatter and a gather become one all-reduce only where that is right, on three of vLLM's ranks."""

import contextlib
import dataclasses
import functools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_compile.backend.compiler import Compiler
from ascend_compile.devices.host.device import HostDevice
from ascend_compile.frontends.capture.fuser import CaptureFuser
from ascend_compile.frontends.capture.round_trips import row_steps
from ascend_compile.options import Options
from ascend_compile.report import Report
from tests.frontends.capture.test_tails import RANKS, agree
from tests.support.guessing import Forward, kernel
from tools.forked import run_forked

SIZES, LAYERS, GROUP, SEEDS, KEPT = (3, 6, 9, 12, 15), 2, "tp:0", range(12), []
UNMERGED, MERGED = 4 * LAYERS, 2 * LAYERS + 1
"""The first residual must be gathered."""


def scattered(x):
    return torch.ops.vllm.reduce_scatter(x, 0, RANKS, GROUP)


def gathered(x):
    return torch.ops.vllm.all_gather(x, 0, RANKS, GROUP)


@dataclasses.dataclass
class Model:
    """Layers of attention and experts under sequence parallelism. Each field may depart from that."""

    norm: object = lambda x: (x * WEIGHT[: x.shape[1]]).tanh()
    add: object = lambda shared, routed: torch.add(shared, routed, alpha=2.5)
    partial: object = lambda x: None
    shard: object = lambda x: None
    residual: object = lambda x: None
    whole: object = lambda x: None

    def __call__(self, x):
        rank, rows = dist.get_rank(), len(x) // RANKS
        residual = x.narrow(0, rank * rows, rows).clone()
        for _ in range(LAYERS):
            residual = scattered(x.sin() * (rank + 1)) + residual
            x = gathered(mine := self.norm(residual))
            self.whole(x)
            self.residual(residual)
            routed = kernel(lambda: mine.roll(1, 1), mine)
            shared = scattered(partial := x.cos() / (rank + 1))
            kernel()  # where the shared expert's stream is joined
            self.partial(partial)
            self.shard(shared)
            residual = self.add(shared, routed) + residual
            x = gathered(self.norm(residual))
        return x


WEIGHT = torch.linspace(0.5, 1.5, 4096)
SAME = {
    "plain": Model(),
    "scaled before": Model(add=lambda shared, routed: torch._foreach_add([shared], [routed.mul_(2)])[0]),
    "the gather's result changes": Model(whole=lambda x: x.neg_()),
    "the residual is read": Model(residual=lambda x: kernel(lambda: None, x.sin())),
}
OTHER = {
    "the residual changes": Model(residual=lambda x: x.neg_()),
    "a kernel changes the residual": Model(residual=lambda x: kernel(x.neg_, x)),
    "the partial sum changes": Model(partial=lambda x: x.zero_()),
    "the partial sum is kept": Model(partial=KEPT.append),
    "a kernel has the partial sum": Model(partial=lambda x: kernel(lambda: KEPT.append(x.clone()), x)),
    "the scatter's result changes": Model(shard=lambda x: x.mul_(2)),
    "the scatter's result is kept": Model(shard=KEPT.append),
    "the scatter's result is scaled": Model(add=lambda shared, routed: torch.add(routed, shared, alpha=2)),
    "a product": Model(add=torch.mul),
    "a broadcast row": Model(add=lambda shared, routed: shared + routed[:1]),
    "rows are mixed": Model(norm=lambda x: x.cumsum(0).tanh()),
    "a vector of this rank's": Model(
        norm=lambda x: (x * torch.ones_like(x).sum(0).add(dist.get_rank())).tanh()
    ),
    "unlike ranks": Model(shard=lambda x: dist.get_rank() and x.sum()),
}


def random_model(seed):
    pick, models = random.Random(seed).choice, [*SAME.values(), *OTHER.values()][:-1]
    names = [field.name for field in dataclasses.fields(Model)]
    return Model(**{name: getattr(pick(models), name) for name in names})


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op._opname in ("reduce_scatter", "all_gather", "all_reduce_")
        return op(*args, **kwargs or {})


@torch.inference_mode()
def outcome(model, group, self_check=False, sizes=SIZES, width=8):
    """How many collectives each size makes, whether it was right, and the rule's misses."""
    report, device, counts, is_right = Report("host"), HostDevice(), {}, True
    device.process_groups = {GROUP: group}
    fuser = CaptureFuser(Compiler(Options(level=3, self_check=self_check), device, report, None), agree)
    fuser._merges.trips = True  # which the host does not ask for
    inputs = (torch.randn(n, width, generator=torch.Generator().manual_seed(n)) for n in sizes)
    forwards = [Forward(model, x, contextlib.nullcontext) for x in inputs]
    for forward, guide in fuser.plan("the graphs", forwards, torch.nn.Module()).items():
        results = []
        for run in functools.partial(forward.run, guided := guide()), functools.partial(model, forward.x):
            KEPT.clear()
            with Collectives() as seen:
                results.append([run(), *KEPT])
            counts.setdefault(forward.tokens, seen.count)
        pairs = zip(*results, strict=True)
        is_right &= not guided.departure and all(torch.allclose(a, b, atol=1e-4) for a, b in pairs)
    misses = [each.reason for each in report.remarks if each.rule == "merge_collectives" and each.reason]
    return {"counts": [counts.get(n) for n in sizes], "is_right": is_right, "misses": misses}


def leaves_once(run):
    """The last rank takes another path in the middle of one run, and the others do not."""
    calls = iter(range(1000))
    return Model(shard=lambda x: next(calls) == run * LAYERS and dist.get_rank() == RANKS - 1 and x.sin())


def run_all(rank, folder):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, init_model_parallel_group

    torch.set_num_threads(1)
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(RANKS, rank, f"file://{folder}/store", rank, "gloo")
        ranks = init_model_parallel_group([[*range(RANKS)]], rank, "gloo", group_name="tp")
    tried = functools.partial(outcome, group=ranks.device_group)
    found = {name: tried(model) for name, model in (SAME | OTHER).items()}
    found |= {seed: tried(random_model(seed), self_check=seed % 2 == 1) for seed in SEEDS}
    found["checked"] = tried(Model(), self_check=True)
    found["wide"] = tried(Model(), sizes=(6, 9, 12, 96, 192), width=4096)
    with mock.patch.object(
        row_steps, "Sum", lambda term, scale, rest, real=row_steps.Sum: real(term, 1, rest)
    ):
        found["planted"] = tried(Model(), self_check=True)
    # One size is warmed up and rehearsed, and then compared unfused and fused.
    found |= {
        run: tried(leaves_once(i), self_check=True, sizes=(6,)) for i, run in ((2, "unfused"), (3, "fused"))
    }
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("ranks"), {"ASCEND_COMPILE": "host"}
    with ThreadPoolExecutor(RANKS) as pool:
        return [*pool.map(lambda rank: run_forked(run_all, rank, folder, env=env).result, range(RANKS))]


@pytest.mark.parametrize("name", [*SAME, "checked"])
def test_a_round_trip_is_one_collective(ranks, name):
    assert all(x[name] == {"counts": [MERGED] * len(SIZES), "is_right": True, "misses": []} for x in ranks)


@pytest.mark.parametrize("name", OTHER)
def test_any_other_use_keeps_more_and_is_right(ranks, name):
    assert all(rank[name]["is_right"] for rank in ranks)
    assert all(MERGED < count <= UNMERGED for count in filter(None, ranks[0][name]["counts"]))
    assert name == "unlike ranks" or (all(ranks[0][name]["counts"]) and not ranks[0][name]["misses"])


def test_random_models_are_right(ranks):
    assert all(rank[seed]["is_right"] and not rank[seed]["misses"] for rank in ranks for seed in SEEDS)
    assert len({ranks[0][seed]["counts"][0] for seed in SEEDS}) > 1


def test_a_large_batch_goes_on_sharing_its_rows(ranks):
    assert ranks[0]["wide"] == {"counts": [MERGED] * 3 + [UNMERGED] * 2, "is_right": True, "misses": []}


def test_the_self_check_gives_up_a_wrong_merge_and_keeps_the_fusion(ranks):
    for rank in ranks:
        assert rank["planted"]["is_right"] and rank["planted"]["counts"] == [UNMERGED] * len(SIZES)
        assert "failed its self-check" in rank["planted"]["misses"][0]


@pytest.mark.parametrize("run", ["unfused", "fused"])
def test_a_rank_that_leaves_its_record_still_meets_the_others(ranks, run):
    for rank in ranks:
        assert rank[run]["is_right"] and rank[run]["counts"] == [UNMERGED]
        assert "left the rehearsal's path" in rank[run]["misses"][0]
