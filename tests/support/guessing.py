"""Plans, captures, captures again and replays a plain function, as platform/graphs/fusion.py would.

The self-check is off, so that it hides nothing.
"""

import contextlib
import gc
import random
import re

import torch
import torch.nn.functional as F

from ascend_compile.backend.compiler import Compiler
from ascend_compile.frontends.capture.following.follower import Crossing, fence
from ascend_compile.frontends.capture.fuser import CaptureFuser
from ascend_compile.options import Options
from ascend_compile.report import Report

WIDTH = 32
SIZES = (2, 4, 6, 7, 8, 10, 12, 16, 24)
"""6, 7, 10 and 12 lie between those that are rehearsed first."""
LIBRARY = torch.library.Library("guess_test", "DEF")
LIBRARY.define("opaque(Tensor x) -> Tensor")
LIBRARY.impl("opaque", lambda x: x.clone(), "CompositeExplicitAutograd")
opaque = torch.ops.guess_test.opaque
NAMES = {
    "itself": lambda t: t,
    "a view": lambda t: t[:, :8].detach(),
    "data": lambda t: t.data,
    "a view of data": lambda t: t[1:].data[:, 4:],
    "a view's data": lambda t: t[:, 4:].data,
    "a subclass": lambda t: t.as_subclass(torch.Tensor),
    "rebound data": lambda t: (holder := t.new_zeros(1), setattr(holder, "data", t))[0],
}
"""The ways in which Python may keep a tensor."""


def rms_norm(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


WITH_A_FLOAT = {
    "epsilon": lambda x, w, s: rms_norm(x + x.sin(), w, s),
    "a norm's weight": lambda x, w, s: rms_norm(x, s),
    "a weight's offset": lambda x, w, s: rms_norm(x, w + s),
    "a residual": lambda x, w, s: rms_norm(x + s, w),
    "a gate": lambda x, w, s: F.silu(x) * s,
    "a scaled sum": lambda x, w, s: x * s + x.sin(),
    "alpha": lambda x, w, s: rms_norm(torch.add(x, x.sin(), alpha=s), w),
    "a bias": lambda x, w, s: F.linear(x, w.expand(8, -1)) + s,
    "a soft cap": lambda x, w, s: torch.tanh(x / s) * s,
    "a power": lambda x, w, s: x.abs().pow(s) * 2,
    "a clamp": lambda x, w, s: F.silu(x.clamp(max=s)) * x.clamp(-s, s),
    "a fill": lambda x, w, s: torch.full_like(x, s) * x.masked_fill(x > s, s),
}
"""Near misses of the rules' patterns, with a number `s` where they expect a tensor or a constant."""


def kernel(action=lambda: None, *tensors, is_sealed=True):
    """Stands for a launch that bypasses torch, and is given `tensors`."""
    with fence("a kernel", Crossing.KERNEL, tensors, is_sealed):
        return action()


@contextlib.contextmanager
def frozen_heap():
    """Keeps the collector from freeing an earlier test's graph, which would end the capture."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class Forward:
    is_one_graph = True

    def __init__(self, function, x, fencing):
        self.function, self.x, self.fencing, self.tokens, self.runs = function, x, fencing, len(x), 0

    def warm_up(self):
        self.function(self.x)

    def run(self, follower, distinct=None, around=contextlib.nullcontext):
        self.runs += 1
        with around(), self.fencing(), follower.following():
            return self.function(self.x)

    def visible(self, tensor):
        return tensor


class Captured:
    """`state` are the tensors from before the forward that it writes."""

    @torch.inference_mode()
    def __init__(
        self,
        device,
        function,
        sizes=SIZES,
        state=(),
        fencing=contextlib.nullcontext,
        model=None,
        cache=None,
        **options,
    ):
        self.report, self.state, self.pool = Report(device.chip), state, device.new_pool()
        options = Options(**{"level": 3, "self_check": False, **options})
        fuser = CaptureFuser(Compiler(options, device, self.report, cache))
        inputs = (torch.randn(n, WIDTH).to(device.torch_device) for n in sizes)
        self.forwards = {len(x): Forward(function, x, fencing) for x in inputs}
        self.graphs, self.fused, self.departures = {}, set(), {}

        def plan(sizes, thorough):
            return fuser.plan(
                "the graphs", [self.forwards[n] for n in sizes], model or torch.nn.Module(), thorough
            )

        guides = plan(sizes, False)
        self.rehearsed = {n for n, forward in self.forwards.items() if forward.runs}
        left = self._capture(sizes, guides)
        if guessed := [n for n, guided in left.items() if guided.is_guess]:
            left = {n: left[n] for n in left.keys() - guessed} | self._capture(guessed, plan(guessed, True))
        for n, guided in left.items():
            fuser.refuse("the graphs", (n, n), guided.departure)
        self._capture(left, {})

    def _capture(self, sizes, guides):
        left = {}
        for n in sorted(sizes, reverse=True):
            forward = self.forwards[n]
            guided = guides[forward]() if forward in guides else None
            try:
                with frozen_heap(), self.pool.capture() as graph:
                    result = forward.run(guided) if guided else forward.function(forward.x)
                self.graphs[n] = graph, result
            except Exception:
                if not (guided and guided.departure):
                    raise
            if guided and guided.departure:
                left[n], self.departures[n] = guided, guided.departure
            elif guided:
                self.fused.add(n)
        return left

    @property
    def refusals(self):
        return " ".join(remark.reason for remark in self.report.remarks if remark.rule == "capture_fusion")

    def count(self, rule):
        return self.report.count("fused", lambda remark: [remark.rule])[rule]

    @torch.inference_mode()
    def assert_right(self, unfused=()):
        """Each replay on fresh inputs gives what eager gives, and every size but these is fused."""
        for n, forward in self.forwards.items():
            graph, result = self.graphs[n]
            x, before = torch.randn(n, WIDTH), [each.clone() for each in self.state]
            forward.x.copy_(x)
            graph.replay()
            got = self._copies(result)
            for each, old in zip((forward.x, *self.state), (x, *before), strict=True):
                each.copy_(old)
            want = self._copies(forward.function(forward.x))
            torch.testing.assert_close(
                got, want, rtol=1e-3, atol=1e-3, equal_nan=True, msg=lambda m, n=n: f"{n}: {m}"
            )
        assert unfused is None or self.forwards.keys() - self.fused == {*unfused}, (
            self.refusals,
            self.departures,
        )
        return self

    def assert_right_and_mostly_fused(self):
        """A rehearsal takes a name that no op gave to be a fence's, if one had that memory."""
        self.assert_right(None)
        assert self.fused == self.forwards.keys() or re.search("keeps a|takes a|by a name", self.refusals), (
            self.refusals
        )

    def _copies(self, result):
        tensors = torch.utils._pytree.tree_leaves([result, *self.state])
        return [x.to("cpu", copy=True) for x in tensors]


def random_forward(seed, state, weight):
    """Each move takes two values of the input's shape, and gives one. Some differ at one size."""

    def forward(x):
        choices, values, kept, n = random.Random(seed), [x * 1, x.cos()], [], len(x)
        moves = [
            lambda a, b: rms_norm(a + b, weight),
            lambda a, b: F.silu(a) * b,
            lambda a, b: a.t().contiguous().t(),
            lambda a, b: torch.cat([a, b], -1).chunk(2, -1)[1],
            lambda a, b: torch.cat((a * 2).chunk(2)[::-1]),
            lambda a, b: b + (even := (a * 2)[::2]).sum(0) / len(even),
            lambda a, b: F.pad(a[1:] - b[:-1], (0, 0, 0, 1)),
            lambda a, b: F.pad(a, (0, 0, 0, -n % 4)).flip(0)[:n],
            lambda a, b: a * n**-0.5,
            lambda a, b: a + b[:, 8:].storage_offset() % 5,
            lambda a, b: a * (1 / (b.abs() * (-0.0 if is_odd else 0.0))).nan_to_num().sign(),
            lambda a, b: torch.zeros(a.shape, device=a.device),
            lambda a, b: a.copy_(b.sin()),
            lambda a, b: (a[:, :4].fill_(2), a)[1],
            lambda a, b: a.data,
            lambda a, b: a + state.double().float(),
            lambda a, b: a + state.double().float(),
            lambda a, b: (kept.append(name(a)), b)[1],
            lambda a, b: (kept.append(name(a)) if is_odd else None, b)[1],
            lambda a, b: opaque(a),
            lambda a, b: opaque(b if is_odd else a),
            lambda a, b: (kernel(), a)[1],
            lambda a, b: (kernel(lambda: a.add_(1), a), b)[1],
            lambda a, b: (kernel(*[lambda: a.add_(1), a] * is_odd), b)[1],
            lambda a, b: (kernel(*[lambda: state.add_(1), state] * is_odd), a)[1],
            lambda a, b: (kernel(lambda: state.add_(1), is_sealed=False), a)[1],
            lambda a, b: (kernel(lambda: is_odd and state.add_(1), is_sealed=not is_odd), a)[1],
        ]
        for _ in range(12):
            is_odd, name = n == choices.choice(SIZES), choices.choice([*NAMES.values()])
            values.append(choices.choice(moves)(*choices.choices(values[-3:], k=2)))
        return values[-1], choices.choice(values), kept

    return forward
