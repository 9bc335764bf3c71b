"""The capture front end on plain torch code, with the host's kernels and graphs."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_compile.backend.compiler import Compiler
from ascend_compile.cache import Cache
from ascend_compile.devices.host import kernels
from ascend_compile.devices.host.device import HostDevice
from ascend_compile.frontends.capture.following.follower import Crossing, fence
from ascend_compile.frontends.capture.fuser import CaptureFuser
from ascend_compile.options import Options
from ascend_compile.report import Report
from tools.host import tiny_config

WIDTH = 32
WEIGHT = torch.nn.Parameter(torch.linspace(0.5, 1.5, WIDTH), requires_grad=False)
LIBRARY = torch.library.Library("capture_test", "DEF")
LIBRARY.define("secretly_double(Tensor x) -> ()")
LIBRARY.impl("secretly_double", lambda x: x.mul_(2) is None or None, "CPU")


def norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * WEIGHT


def kernel(*tensors, crossing=Crossing.KERNEL, is_sealed=True):
    """Stands for a launch that bypasses torch."""
    with fence("a kernel", crossing, tensors, is_sealed):
        tensors[0].add_(1) if tensors else None


class Forward:
    is_one_graph = True

    def __init__(self, function, tokens, make):
        self.function, self.tokens, self.make, self.x = function, tokens, make, make(tokens)

    def warm_up(self):
        self.function(self.x)

    def run(self, follower, distinct=None, around=contextlib.nullcontext):
        if distinct:
            torch.manual_seed(0)
            self.x.copy_(self.make(self.tokens))
        with around(), follower.following():
            self.result = self.function(self.x)

    def visible(self, tensor):
        return tensor


class Fused:
    """Plans `function` for some sizes, and captures it as vLLM would."""

    @torch.inference_mode()
    def __init__(
        self, function, sizes=(2, 4, 7), make=lambda n: torch.randn(n, WIDTH), cache=None, **options
    ):
        self.report, self.device = Report("host"), HostDevice(owns_weights=True)
        self.compiler = Compiler(Options(**{"level": 2, **options}), self.device, self.report, cache)
        self.forwards = {n: Forward(function, n, make) for n in sizes}
        guides = CaptureFuser(self.compiler).plan("the graphs", [*self.forwards.values()], torch.nn.Module())
        self.guides = {forward.tokens: guide for forward, guide in guides.items()}

    @torch.inference_mode()
    def launches(self, tokens=4, fused=True):
        """Also checks a replay, on other inputs, against a plain run."""
        forward, self.guided = self.forwards[tokens], self.guides[tokens]() if fused else None
        guide = self.guided.following() if fused else contextlib.nullcontext()
        with self.device.new_pool().capture(check=True) as graph, guide:
            result = forward.function(forward.x)
        forward.x.copy_(forward.make(tokens))
        graph.replay()
        torch.testing.assert_close(result, forward.function(forward.x), rtol=1e-4, atol=1e-4)
        return graph.observer.launches

    def fused(self, rule):
        return self.report.count("fused", lambda remark: [remark.rule])[rule]

    def refusal(self):
        assert not self.guides
        return " ".join(remark.reason for remark in self.report.remarks if remark.rule == "capture_fusion")


def test_a_second_start_loads_its_segments_and_reports_the_same(tmp_path):
    def start(scale=2.0):
        def forward(x):
            kernel(y := norm(x) * scale)
            return F.silu(y[:, :16]) * y[:, 16:] * (1 / len(x))

        return Fused(forward, cache=Cache(tmp_path, "a model", {}), level=3)

    cold, warm, changed = start(), start(), start(3.0)
    assert [each.report.cache.status for each in (cold, warm, changed)] == ["miss", "hit", "miss"]
    assert "fusing" not in warm.report.seconds and warm.report.summary() == cold.report.summary().replace(
        "miss (no earlier compilation of this model is on record)", "hit"
    )
    assert warm.launches() == cold.launches() == changed.launches()
    assert {remark.source.partition(":")[0] for remark in warm.report.remarks} == {"test_fuser.py"}


def test_a_transformer_fuses_with_one_plan_for_all_sizes():
    model = transformers.AutoModel.from_config(tiny_config("qwen3", num_hidden_layers=3)).eval()

    def forward(ids):
        positions = torch.arange(ids.shape[0])[None]
        masks = {"full_attention": None}
        return model(ids[None], masks, positions, use_cache=False).last_hidden_state

    fused = Fused(forward, make=lambda n: torch.randint(256, (n,)), level=3)
    assert fused.fused("add_rms_norm") == 6 and fused.fused("linear") == 21
    assert fused.launches(7) == fused.launches(2) < fused.launches(fused=False) / 2
    assert {tuple(remark.tokens) for remark in fused.report.remarks} == {(2, 7)}


def test_equal_layers_share_one_plan():
    def layers(count):
        def forward(x):
            for _ in range(count):
                kernel(x := norm(x))
            return x

        return Fused(forward)

    assert layers(9).report.segments == layers(1).report.segments == 1
    assert layers(9).fused("rms_norm") == 9


def test_sizes_that_take_another_path_get_another_plan():
    fused = Fused(lambda x: norm(x) if len(x) < 4 else norm(x + 1)[: len(x) // 2], sizes=(1, 2, 3, 4, 5, 8))
    assert [fused.launches(n) for n in (1, 2, 3, 4, 5, 8)] == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("step", [1, 3])
def test_few_of_many_sizes_are_rehearsed(step):
    fused = Fused(lambda x: norm(x)[: len(x) // step], sizes=range(6, 6 + 30 * step, step))
    assert sum(hasattr(forward, "result") for forward in fused.forwards.values()) == 5
    assert all(fused.launches(n) == 1 and not fused.guided.departure for n in fused.forwards)


def test_a_single_row_with_other_arguments_does_not_split_the_other_sizes():
    fused = Fused(lambda x: norm(x).roll(min(len(x), 2), 1), sizes=range(1, 31))
    assert sum(hasattr(forward, "result") for forward in fused.forwards.values()) == 5


def test_the_size_at_which_the_path_changes_is_found():
    fused = Fused(lambda x: norm(x) if len(x) < 23 else norm(x).sin(), sizes=range(2, 34))
    assert [(fused.launches(n), fused.guided.departure) for n in (22, 23)] == [(1, None), (2, None)]


def test_a_size_that_is_not_like_its_neighbours_says_so():
    def forward(x):
        kernel(*([gate := F.silu(x)] * (len(x) == 5)))
        return norm(x) if len(x) != 5 else gate

    fused = Fused(forward, sizes=range(2, 20))
    with torch.inference_mode(), fused.device.new_pool().capture():
        fused.forwards[5].run(guided := fused.guides[5]())
    assert guided.is_guess and "takes a tensor that it did not take" in guided.departure


@pytest.mark.parametrize("crossing", Crossing)
def test_no_rewrite_spans_a_fence(crossing):
    def forward(x):
        total = x + x.flip(0)
        kernel(crossing=crossing)
        return norm(total)

    fused = Fused(forward)
    assert (fused.fused("rms_norm"), fused.fused("add_rms_norm"), fused.launches()) == (1, 0, 3)


def test_an_op_that_no_list_names_may_write_what_its_schema_denies():
    def forward(x):
        y = norm(x)
        copy = y.clone()
        torch.ops.capture_test.secretly_double(copy)
        return y + copy

    fused = Fused(forward)
    with torch.inference_mode():
        forward_4 = fused.forwards[4]
        forward_4.run(fused.guides[4]())
        torch.testing.assert_close(forward_4.result, 3 * norm(forward_4.x))


def test_a_tensor_that_python_keeps_stays_real():
    kept = []

    def forward(x):
        kept[:] = [gate := F.silu(x)]
        return gate * x.flip(0)

    fused = Fused(forward)
    with torch.inference_mode():
        fused.forwards[4].run(fused.guides[4]())
    torch.testing.assert_close(kept[0], F.silu(fused.forwards[4].x))
    assert fused.fused("swiglu") == 0 and Fused(lambda x: F.silu(x) * x.flip(0)).fused("swiglu") == 1


@pytest.mark.parametrize("self_check", [True, False])
def test_an_escape_that_the_rehearsal_missed_raises_and_is_captured_unfused(self_check):
    def forward(x):
        gate = F.silu(x)
        result = gate * x.flip(0)
        with fence("a kernel that does not name its tensors", Crossing.KERNEL):
            return result + gate

    assert "fused away at capture" in Fused(forward, self_check=self_check).refusal()


def output_buffer(crossing):
    def forward(x):
        buffer = torch.zeros(x.shape)
        kernel(crossing=crossing)
        buffer[:] = x.sin()
        return buffer.cos()

    return forward


def test_a_buffer_that_is_written_over_costs_nothing():
    assert Fused(output_buffer(Crossing.KERNEL)).launches() == 2
    assert Fused(output_buffer(Crossing.KERNEL), disable={"forward_copies"}).launches() == 3
    assert Fused(output_buffer(Crossing.KERNEL), disable={"forward_copies", "dead_fills"}).launches() == 4
    assert Fused(output_buffer(Crossing.STREAM)).launches() == 4


def repeating(between):
    def forward(x):
        y = x.sin()
        for _ in range(3):
            y = y + x[:, :1].double().float()
            between(x)
        return y

    return forward


def test_work_that_every_layer_repeats_is_done_once():
    fused = Fused(repeating(lambda x: kernel()))
    assert (fused.launches(), fused.launches(fused=False), fused.fused("repeated_work")) == (6, 10, 4)


@pytest.mark.parametrize(
    "between",
    [
        lambda x: kernel(crossing=Crossing.STREAM),
        lambda x: kernel(x[:0]),
        lambda x: kernel(is_sealed=False),
        lambda x: x.mul_(1),
    ],
    ids=["a stream switch", "a kernel that may write", "a kernel that may write anywhere", "a write"],
)
def test_repeated_work_stays_if_its_input_may_change(between):
    assert Fused(repeating(between)).fused("repeated_work") == 0


def test_a_wrong_plan_costs_only_its_own_segment(monkeypatch):
    # It is right on the generated inputs of the kernel's own check, and wrong on the model's.
    launch = kernels.launch

    def wrong_for_the_models_weight(name, outputs, inputs, *rest):
        launch(name, outputs, inputs, *rest)
        if any(each is WEIGHT for each in inputs):
            outputs[0][-1] *= 1.01

    monkeypatch.setattr(kernels, "launch", wrong_for_the_models_weight)

    def forward(x):
        kernel(y := norm(x))
        return F.silu(y[:, :16]) * y[:, 16:]

    fused = Fused(forward)
    (reason,) = {remark.reason for remark in fused.report.remarks if remark.rule == "capture_fusion"}
    assert "runs unfused, because it failed its self-check: from test_fuser.py" in reason
    assert fused.fused("swiglu") and not fused.fused("rms_norm")
    assert fused.launches() < fused.launches(fused=False)


@pytest.mark.parametrize(
    "other",
    [
        lambda x: norm(x).cos(),
        lambda x: norm(x) * 3,
        lambda x: norm(x),
        lambda x: (norm(x) * 2).sin(),
        lambda x: (y := norm(x), kernel(), y * 2)[-1],
        lambda x: norm(torch.cat([x, x])) * 2,
    ],
    ids=["an op", "a number", "shorter", "longer", "a fence", "a layout"],
)
def test_a_run_that_leaves_the_path_says_so_and_still_gives_the_right_result(other):
    path = [lambda x: norm(x) * 2]
    fused = Fused(lambda x: path[0](x))
    path[0] = other
    fused.launches()
    assert "left the rehearsal's path" in fused.guided.departure


def test_a_forward_that_never_repeats_itself_is_captured_unfused():
    counter = iter(range(100))
    assert "left the rehearsal's path" in Fused(lambda x: norm(x) * next(counter), sizes=[4]).refusal()


_MOVES = [
    lambda a, b: norm(a),
    lambda a, b: norm(a + b),
    lambda a, b: F.silu(a) * b,
    lambda a, b: a.clone(),
    lambda a, b: a.detach(),
    lambda a, b: a.t().contiguous().t(),
    lambda a, b: a.reshape(-1, 2, WIDTH // 2).flatten(1),
    lambda a, b: torch.cat([a, b], -1).chunk(2, -1)[1],
    lambda a, b: torch.zeros(a.shape),
    lambda a, b: torch.empty(a.shape).copy_(a),
    lambda a, b: a.copy_(b.sin()),
    lambda a, b: (a[:, :4].fill_(2), a)[1],
    lambda a, b: a.mul_(0.5),
    lambda a, b: (torch.ops.aten.bernoulli_(a, 1.0), b)[1],  # a fence that writes
    lambda a, b: (kernel(), a)[1],
    lambda a, b: (kernel(crossing=Crossing.STREAM), a)[1],
]


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([1, 3]))
def test_random_programs_give_what_they_give_unfused(seed, level):
    def forward(x):
        choices, values = random.Random(seed), [x * 1, x.cos(), x.cos()]
        for _ in range(14):
            values.append(choices.choice(_MOVES)(*choices.choices(values[-5:], k=2)))
        return choices.sample(values, 4)

    fused = Fused(forward, sizes=(1, 3, 4), level=level, self_check=False)
    with torch.inference_mode():
        for tokens, each in fused.forwards.items():
            each.run(guided := fused.guides[tokens]())
            assert not guided.departure
            torch.testing.assert_close(each.result, forward(each.x), rtol=1e-3, atol=1e-3)
