"""Each pattern and pass of vllm-ascend's and npugraph_ex's, through their compiler and through ours at -O1.

We must give eager's results, in no more launches than they take. The patterns come from the installed
packages, so a new one fails here until it has inputs or a case.
"""

import contextlib
import functools
import inspect
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from ascend_compile.graph_capture.observer import CaptureObserver
from ascend_compile.standin import references
from tests.passes.ascend import stock as vendor
from tests.support.compiling import assert_same
from tools.forked import Forked
from tools.null_npu.engine import SIMULATED

npu = torch.ops.npu
TOKENS, WIDTH, HEAD = 13, 512, 128
SETTINGS = {
    "scale": 2.827,
    "head_dim": HEAD,
    "num_heads": 4,
    "num_kv_heads": 2,
    "tp_size": references.RANKS,
    "group_name": "tp",
    "hcom_name": references.COMMUNICATOR,
}
OFF_THE_SIMULATOR = {"MXQuant": "950", "ReduceScatter": "A2"}
"""By a part of their names, the patterns that need another chip or a second rank, and a chip for them."""


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    with contextlib.closing(
        Forked(vendor.Stock, folder, env={**SIMULATED, "NULL_NPU_LOG": str(folder)})
    ) as it:
        yield it


def half(*shape):
    return torch.randn(shape).bfloat16()


def assert_as_eager(got, want):
    for a, b in zip(got, want, strict=True):
        if b.dtype == torch.int8:  # a fused kernel does not round the norm before it quantises
            assert a.dtype == b.dtype and (a.int() - b.int()).abs().max() <= 1
        else:  # a result in fp32 is no more precise than the bf16 that it comes from
            assert a.dtype == b.dtype
            assert_same(*(x.bfloat16() if x.dtype == torch.float32 else x for x in (a, b)))


def ours(function, args, **options):
    options = {"level": 1, "cache_dir": "cache"} | options
    return vendor.run(torch.compile(function, backend="ascend", dynamic=False, options=options), args)


def compare(stock, function, *args):
    """Gives the number of launches of eager, of stock and of ours, having checked our results."""
    torch._dynamo.reset()
    args = [arg.npu() for arg in args]
    runs = vendor.run(function, args), vendor.run(stock.compile(function), args), ours(function, args)
    assert_as_eager(runs[2].results, runs[0].results)
    return [len(run.launches) for run in runs]


def assert_matches_stock(stock, function, *args):
    eager, theirs, mine = compare(stock, function, *args)
    assert 0 < mine <= theirs < eager, f"{function.__qualname__}: eager {eager}, stock {theirs}, ours {mine}"


# vllm-ascend's patterns


def made(kind, config):
    wanted = inspect.signature(kind).parameters
    return kind(config, **{name: value for name, value in SETTINGS.items() if name in wanted})


def inputs_of(function, **changes):
    scale = (0.02 + 0.03 * torch.rand(WIDTH)).bfloat16()
    known = {
        **{name: half(TOKENS, WIDTH) for name in ("rms_norm_input", "residual", "x", "y")},
        **{name: half(WIDTH) for name in ("rms_norm_weight", "bias")},
        **{name: half(HEAD) for name in ("q_weight", "k_weight", "v_weight", "q_bias", "k_bias")},
        "scale": scale,
        "scale_reciprocal": 1 / scale,
        "offset": (3 * half(WIDTH)).round(),
        "qkv": half(TOKENS, 8 * HEAD),
        "cos_sin_cache": half(64, HEAD).sin(),
        "positions": torch.randint(64, (TOKENS,)),
        "weight": half(32, WIDTH),
        "pad_rows": 1,
    }
    return [(known | changes)[name] for name in inspect.signature(function).parameters]


def registered(stock, name):
    from torch._inductor.pattern_matcher import PatternMatcherPass

    pattern = made(stock.patterns[name], stock.config)
    pattern.register(PatternMatcherPass())
    return pattern.get_pattern()


def test_vllm_ascends_patterns(stock):
    torch.manual_seed(0)
    names = [name for name in stock.patterns if not any(part in name for part in OFF_THE_SIMULATOR)]
    assert len(names) >= 12
    for name in sorted(names, key=lambda name: "QKV" not in name):  # before a part of it is a pattern too
        function = registered(stock, name)
        if "v_weight" in inspect.signature(function).parameters:
            # Stock drops this weight, and so do we if the model has none: see test_absent_weights.py.
            eager, theirs, mine = compare(stock, function, *inputs_of(function))
            assert mine == theirs + 1 < eager, (eager, theirs, mine)
        else:
            assert_matches_stock(stock, function, *inputs_of(function))


class Counter(CaptureObserver):
    @classmethod
    def ignore_compile_internals(cls):
        return True


def counted(function, args):
    with Counter("cpu", capturing=False) as observer:
        function(*args)
    return observer.launches


def test_vllm_ascends_patterns_that_the_simulator_cannot_run(ascend, use_references, tmp_path):
    """These run on the references of their kernels, and stock's count is that of its replacement."""
    use_references()
    config, tried = SimpleNamespace(model_config=SimpleNamespace(dtype=torch.bfloat16)), 0
    for (name, kind), (part, chip) in itertools.product(
        vendor.vllm_ascend_patterns().items(), OFF_THE_SIMULATOR.items()
    ):
        for rows, pad_rows in [(13, 1), (3, 13)] if "Padded" in name else [(12, 0)]:
            if part in name:
                pattern, tried = made(kind, config), tried + 1
                function = pattern.get_pattern()
                args = inputs_of(function, x=half(rows, WIDTH), pad_rows=pad_rows)
                compiled = ascend.compile(function, chip=chip, level=1)
                got, want = (tree_leaves(each(*args)) for each in (compiled, function))
                assert_close_after_scaling(got, want)
                assert counted(compiled, args) <= counted(pattern.get_replacement(), args), name
                assert len(ascend.outcome.kernels) == 1 and ascend.outcome.fused.keys() <= {
                    "norm_quant",
                    "matmul_reduce_scatter",
                }
    assert tried >= 7


def assert_close_after_scaling(got, want):
    """A block's exponent may differ by one, so MX values are compared as the numbers that they stand for."""
    if want[0].dtype == torch.float8_e4m3fn:
        a, b = (
            x[0].float() * 2 ** (x[1].flatten(-2).float() - 127).repeat_interleave(32, -1)
            for x in (got, want)
        )
        torch.testing.assert_close(a, b, rtol=0.15, atol=0.02)
        got, want = got[2:], want[2:]
    assert_same(got, want)


def test_vllm_ascend_runs_no_pass_but_those_of_its_patterns(stock):
    from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass
    from vllm_ascend.compilation import graph_fusion_pass_manager

    manager, passes = (
        inspect.getsource(graph_fusion_pass_manager),
        vendor.declared_in_passes(VllmInductorPass),
    )
    in_use = {kind.__module__ for name, kind in passes.items() if name in manager}
    assert in_use == {kind.__module__ for kind in stock.patterns.values()}


def test_only_a_norm_that_is_declared_without_a_weight_has_none(stock):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.layernorm import RMSNorm

    from ascend_compile.platform.dynamo.absent_weights import absent_weights

    with set_current_vllm_config(stock.config):
        norms = {"bare": RMSNorm(8, has_weight=False), "scaled": RMSNorm(8), "other": torch.nn.Identity()}
    graph = torch.fx.Graph()
    for name in *norms, "unknown":
        graph.placeholder(f"l_self_modules_0_modules_{name}_buffers_weight_")
    model = torch.nn.ModuleDict({"compiled": torch.nn.Sequential(torch.nn.ModuleDict(norms))})
    assert absent_weights(graph, model) == [0]


# npugraph_ex's patterns


def after_add_norm(then, eps, gives_sum):
    def function(x, residual, weight, *rest):
        y, _, total = npu.npu_add_rms_norm(x, residual, weight, *eps)
        return (then(y, *rest), total) if gives_sum else then(y, *rest)

    return function


def flattened_dynamic_quant(y):
    values, scales = npu.npu_dynamic_quant(y.flatten(0, 1))
    return values, scales.view(-1, 1)


def add_norm_cases():
    scale, zero = 0.02 + 0.03 * torch.rand(WIDTH), torch.randint(-9, 9, (WIDTH,))
    either, with_sum = (True, False), (True,)
    endings = [
        (lambda y, smooth: npu.npu_dynamic_quant(y, smooth_scales=smooth), [half(WIDTH)], either),
        (flattened_dynamic_quant, [], with_sum),
        (
            lambda y, s, z: npu.npu_quantize(y, s, z, torch.qint8, -1),
            [scale.bfloat16(), zero.bfloat16()],
            either,
        ),
        (lambda y: (y, y.float()), [], with_sum),
        (lambda y: (y, y.view(-1, WIDTH).float()), [], with_sum),
        (lambda y: (y, npu._npu_dtype_cast(y, torch.float32)), [], with_sum),
        (lambda y: (y, npu._npu_dtype_cast(y.view(-1, WIDTH), torch.float32)), [], with_sum),
    ]
    rows = half(2, 7, WIDTH), half(2, 7, WIDTH), half(WIDTH)
    for then, rest, sums in endings:
        for eps, gives_sum in itertools.product([(), (1e-5,)], sums):
            yield after_add_norm(then, eps, gives_sum), *rows, *rest
    yield after_add_norm(endings[2][0], (), True), *(x.half() for x in rows), scale, zero.int()
    without_zero = after_add_norm(lambda y, s: npu.npu_quantize(y, s, None, torch.int8, -1), (), True)
    yield without_zero, *(x.half() for x in rows), scale


def batch_matmul_cases():
    by_token, by_head, weight = half(5, 4, 128), half(4, 5, 128), half(4, 128, 256)
    for multiply in torch.bmm, torch.matmul:
        yield lambda x, w, f=multiply: f(x, w).transpose(0, 1).reshape(5, -1), by_head, weight
        yield lambda x, w, f=multiply: f(x.transpose(0, 1), w).transpose(0, 1).contiguous(), by_token, weight
        yield lambda x, w, f=multiply: npu.npu_swiglu(f(x, w).transpose(1, 0)), by_head, weight
    yield lambda x, w: x.transpose(0, 1).expand(4, 5, 128).bmm(w).transpose(0, 1).sum(-1), by_token, weight

    def with_views(x, w):
        x = x.transpose(0, 1).expand(4, 5, 128).view(4, 5, 128)
        return x.bmm(w).view(4, 5, 256).transpose(0, 1).sum(-1)

    yield with_views, by_token, weight


def test_npugraph_exs_patterns(stock):
    torch.manual_seed(0)
    met = set()
    for function, *args in add_norm_cases():
        assert_matches_stock(stock, function, *args)
        met |= stock.patterns_in(function, args)
    for function, *args in batch_matmul_cases():
        eager, theirs, mine = compare(stock, function, *args)
        assert 0 < mine <= theirs and mine < eager, (eager, theirs, mine)
        met |= stock.patterns_in(function, args)
    unmet = [entry.pattern for entry in stock.own_patterns if id(entry) not in met]
    assert not unmet, f"no case has {unmet}"


# npugraph_ex's other passes


def with_dead_work(x, y):
    y.exp(), npu.npu_swiglu(y)
    return x.sin()


def with_writes(x, y):
    x[:4].mul_(2)
    return y.add_(x.sum(0))


NO_OPS = {
    "alias": lambda x, y: torch.ops.aten.alias(x),
    "cat": lambda x, y: torch.cat([x]),
    "clone": lambda x, y: x.clone(),
    "constant_pad_nd": lambda x, y: F.pad(x, (0, 0)),
    "convert_element_type": lambda x, y: x.to(x.dtype, copy=True),
    "copy": lambda x, y: torch.ops.aten.copy(x, y),
    "device_put": lambda x, y: x.to(x.device),
    "pow": lambda x, y: x**1,
    "repeat": lambda x, y: x.repeat(1, 1),
    "slice": lambda x, y: x[:8],
    "slice_scatter": lambda x, y: torch.slice_scatter(x, y),
    "view": lambda x, y: x.view(8, 16).view(x.dtype),
    **{
        name: lambda x, y, name=name: getattr(x.int(), name)() for name in ("ceil", "floor", "round", "trunc")
    },
}
CATS = [
    lambda x, y: torch.cat([x.sin(), y * 2]),
    lambda x, y: torch.cat([F.linear(x, y), x @ y.T, F.linear(x, y, y[0, :8])]),
    lambda x, y: torch.cat([x.softmax(-1), F.gelu(y), x.square(), x.sum(0, keepdim=True)]),
]


def test_npugraph_ex_has_no_pass_that_is_not_tried_here(stock):
    import npugraph_ex
    from torch._inductor.fx_passes.post_grad import noop_registry

    assert {
        name
        for name, option in vars(npugraph_ex.CompilerConfig()).items()
        if getattr(option, "value", None) is True
    } == {
        *("pattern_fusion_pass", "remove_noop_ops", "remove_cat_ops", "input_inplace_pass"),
        *("inplace_pass", "clone_input"),  # vllm-ascend turns these off
        "reuse_graph_pool_in_same_fx",  # for its own graphs, which vllm-ascend does not use
    }
    assert {str(op).split(".")[1] for op in noop_registry} == NO_OPS.keys()


def test_npugraph_exs_removal_of_no_ops(stock):
    def all_of_them(x, y):
        return [no_op(x, y) + 1 for no_op in NO_OPS.values()]

    assert_matches_stock(stock, all_of_them, half(8, 16), half(8, 16))


@pytest.mark.parametrize("case", range(len(CATS)))
def test_npugraph_exs_removal_of_cat(stock, case):
    assert_matches_stock(stock, CATS[case], half(8, 16), half(8, 16))


def test_npugraph_exs_removal_of_dead_code(stock):
    assert_matches_stock(stock, with_dead_work, half(8, 16), half(8, 16))


def test_npugraph_exs_return_to_writes_in_place(stock):
    args = half(8, 16), half(8, 16)
    runs = [
        run([x.npu() for x in args])
        for run in (
            functools.partial(vendor.run, stock.compile(with_writes)),
            functools.partial(ours, with_writes),
        )
    ]
    assert_same(runs[1].results, runs[0].results)
    assert len(runs[1].launches) <= len(runs[0].launches)
