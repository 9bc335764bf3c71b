"""Generated kernels on the simulated NPU, whose interpreter runs their Triton source."""

import json
import os
from functools import partial
from unittest import mock

import pytest
import torch

from ascend_compile.cache import Cache
from ascend_compile.checks.cases import KernelCheck
from ascend_compile.checks.survey import survey
from ascend_compile.codegen.call import ROWS
from ascend_compile.codegen.program import parse
from ascend_compile.codegen.triton import launch
from ascend_compile.codegen.triton.tiling import module_of
from ascend_compile.fx.nodes import arguments
from ascend_compile.standin import references
from tests.codegen.ascend import row_graphs
from tests.codegen.ascend.generating import (
    LAYERS,
    attention_gate,
    attention_prologue,
    compile_for_npu,
    compiler_for,
    load_the_vendors_ops,
    npu,
    on_cpu,
    on_npu,
    rows,
    sandwich_norms,
    swiglu_quant,
    weight,
)
from tests.support.compiling import assert_same
from tests.support.lowering import assert_all_lower
from tests.support.workloads import slow

GENERATED = "ascend_compile::rows"
_IN_CI = ("head 64", "interleaved RoPE", "multimodal RoPE", "latent attention", "wide SwiGLU, dynamic")


def compiled_like_eager(function, args, tokens=(2, 8), **how):
    compiled, mine, theirs = (
        compile_for_npu(function, on_npu(args), tokens, **how),
        on_npu(args),
        on_npu(args),
    )
    for got, want in zip(*on_cpu([[*compiled(*mine), *mine], [*function(*theirs), *theirs]]), strict=True):
        if want.dtype == torch.int8:
            assert (got.int() - want.int()).abs().max() <= 1 and (got != want).float().mean() < 0.01
        else:
            assert_same(got, want)
    return compiled


def unchecked(function, args, tokens=(2, 8), **how):
    with mock.patch("ascend_compile.checks.checker.Checker.check"):
        return compile_for_npu(function, on_npu(args), tokens, **how)


@pytest.mark.parametrize("name", [x if x in _IN_CI else pytest.param(x, marks=slow) for x in LAYERS])
def test_a_layers_row_wise_work_is_one_checked_launch(simulated, name):
    compiled = compiled_like_eager(*LAYERS[name]())
    assert compiled.launches == [GENERATED]
    timings = [timing for timing in compiled.compiler.report.timings if timing.rule == "generate"]
    assert [timing.tokens for timing in timings] == [2, 8] and timings[0].kernel == compiled.kernels[0]


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 600), marks=slow)], ids=str)
def test_random_graphs_match_eager_and_store_nothing_stray(simulated, seeds):
    load_the_vendors_ops()
    with references.registered(), row_graphs.cache_write_on_the_cpu():
        programs = [program for seed in seeds for program in row_graphs.check(seed)]
    assert len(programs) > len(seeds)
    reached = {step.op for program in programs for step in program.steps}
    assert reached >= {"lookup", "view", "cat", "even", "interleave", "sum", "max", "where", "cast"}


def test_one_kernel_serves_every_batch_size(simulated):
    compiler, names = compiler_for(), set()
    for count in 8, 4, 2, 1:  # as many as there are heads, too
        function, args = attention_prologue(tokens=count)
        by_token = dict.fromkeys(range(3), 0)
        compiled = compiled_like_eager(function, args, (count, count), compiler=compiler, by_token=by_token)
        assert compiled.launches == [GENERATED]
        names |= set(compiled.kernels)
    (name,) = {each.removesuffix("_tiles") for each in names}
    assert unchecked(*attention_prologue()).kernels == [f"{name}_tiles"]
    assert [timing.tokens for timing in compiler.report.timings if timing.rule == "generate"] == [8, 4]


def test_a_rows_bits_do_not_depend_on_the_batch(simulated):
    function, (x, residual, *weights) = sandwich_norms(64)
    compiled = unchecked(function, [x, residual, *weights], (2, 3))
    x, residual, weights = *on_npu([rows(64, tokens=90), rows(64, tokens=90)]), on_npu(weights)
    assert (
        compiled(x, residual, *weights)[0][83:]
        .cpu()
        .equal(compiled(x[83:], residual[83:], *weights)[0].cpu())
    )


def test_strides_that_tracing_did_not_predict_are_followed(simulated):
    function, (x, gate) = attention_gate(64)
    compiled = unchecked(function, [x, gate])
    spaced, turned = rows(192).npu()[:, 64:128], gate.T.contiguous().npu().T
    assert_same(on_cpu(compiled(spaced, turned)[0]), function(spaced.cpu(), gate)[0])


def test_a_slot_beyond_32_bits_of_elements_is_reached(simulated):
    function, args = attention_prologue()
    compiled, mine, theirs = unchecked(function, args), on_npu(args), on_npu(args)
    pages = mine[-1].new_empty(5 * 2**29 + 2048).as_strided(mine[-1].shape, (2**29, 128, 64, 1))
    for each in mine, theirs:
        each[2][0] = 95  # the last row of the last page
    compiled(*mine[:-1], pages), function(*theirs)
    assert pages[5, 15].cpu().equal(theirs[-1][5, 15].cpu())


def test_torch_compile_generates_for_any_leading_sizes(simulated, trial):
    def function(x, y):
        gated = (x * y.sigmoid()).type_as(x + y)
        return (gated - gated.mean(-1, keepdim=True)).tanh().exp() + x

    load_the_vendors_ops()
    for dynamic in False, True:
        torch._dynamo.reset()
        args = on_npu([rows(3, 40), rows(3, 40)]) if not dynamic else on_npu([rows(40), rows(40)])
        for x in args if dynamic else ():
            torch._dynamo.mark_dynamic(x, 0)
        with torch.no_grad():
            compiled = trial.compile(function, level=3)
            for _ in "uncaptured", "captured", "replayed":
                assert_same(compiled(*args).cpu(), function(*on_cpu(args)))
        assert trial.outcome.fused["generate"]


def test_a_compiled_kernel_joins_a_new_neighbour(simulated):
    def rotate(x, gate):
        return ((x * torch.sigmoid(gate)).softmax(-1),)

    first = unchecked(rotate, [rows(64), rows(64)])
    (call,) = first.program.compilation.module.graph.find_nodes(op="call_function", target=ROWS)
    _, _, *kernel = arguments(call).values()

    def then_cache(x, gate, slots, keys, values):
        (key,) = ROWS([x, gate], [], *kernel)
        key, value = key.view(-1, 1, 64), gate.view(-1, 1, 64)
        npu.npu_scatter_pa_kv_cache(key, value, keys, values, slots, cache_mode="Norm")
        return (key,)

    slots = torch.tensor([3, -1, 0, 9, -1, 31, 16]).int()
    args = [rows(64), rows(64), slots, *(weight(2, 16, 1, 64) for _ in "kv")]
    for batch_invariant in False, True:
        assert compiled_like_eager(then_cache, args, batch_invariant=batch_invariant).launches == [GENERATED]


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ({"self_check": False}, "needs self_check=true"),
        ({"captured": False}, "Triton's launcher would take longer than 2 plain launches"),
        ({"batch_invariant": True}, "VLLM_BATCH_INVARIANT"),
        ({"disable": "generate"}, ""),
        ({"level": 2}, ""),
        ({"executor": "torchair"}, ""),
    ],
)
def test_the_vendors_launches_stay(simulated, how, reason):
    compiled = unchecked(*attention_gate(), **how)
    assert len(compiled.launches) == 2 and GENERATED not in compiled.launches
    assert reason in compiled.outcome.why("generate") and bool(reason) == bool(
        compiled.outcome.why("generate")
    )


def test_they_stay_without_triton_ascend(simulated):
    import triton.backends

    with mock.patch.dict(triton.backends.backends):
        del triton.backends.backends["ascend"]
        compiled = unchecked(*attention_gate())
        rows_of_doctor = [row for row in survey_of_samples() if row.status == "skipped"]
    assert "needs triton-ascend" in compiled.outcome.why("generate") and len(rows_of_doctor) == 2


def test_a_long_chain_wins_outside_a_graph_and_one_vendor_kernel_stays(simulated):
    assert unchecked(*attention_prologue(), captured=False).launches == [GENERATED]
    alone = unchecked(lambda x: (npu.npu_swiglu(x),), [rows(64)])
    assert alone.launches == ["npu::npu_swiglu"] and not alone.outcome.why("generate")


def test_launches_are_not_moved_past_a_write_to_what_they_read(simulated):
    def function(x, y, matrix):
        before = x.sigmoid() * y
        x.copy_(y @ matrix)
        return (before * y.tanh(),)

    compiled = compiled_like_eager(function, [rows(32), rows(32), weight(32, 32) / 8])
    assert compiled.launches == [GENERATED, "aten::matmul", "aten::copy_", GENERATED]


def test_a_head_that_no_tile_can_hold_stays_with_a_remark(simulated):
    compiled = unchecked(lambda x: (x.softmax(-1) * 2,), [rows(2, 40000)])
    assert GENERATED not in compiled.launches and "unified buffer" in compiled.outcome.why("generate")


def with_source_changed(old, new):
    def changed(kernels):
        source = module_of(kernels)
        assert old in source
        return source.replace(old, new)

    launch._kernel.cache_clear()
    return mock.patch.object(launch, "module_of", changed)


@pytest.mark.parametrize(
    ("layer", "old", "new"),
    [
        (attention_prologue, "if slot >= 0:", "if slot >= 0 and token != 0:"),
        (attention_prologue, "slot // 16 * v_cache_page_stride", "0"),
        (attention_prologue, "tl.maximum(position, 0)", "0"),
        (partial(swiglu_quant, 8256, is_dynamic=False), " + 12582912.0 - 12582912.0", ""),
        (attention_gate, "tl.sigmoid", "tl.no_such_function"),
    ],
    ids=["skips a row", "takes the wrong page", "ignores positions", "truncates", "does not compile"],
)
def test_the_self_check_refuses_a_wrong_kernel(simulated, layer, old, new):
    try:
        with with_source_changed(old, new):
            compiled = compiled_like_eager(*layer())
    finally:
        launch._kernel.cache_clear()
    assert GENERATED not in compiled.launches and "failed its self-check" in compiled.outcome.why("generate")


def test_the_self_check_refuses_a_kernel_that_is_slower_at_all(simulated):
    (timing, _) = compile_for_npu(
        attention_gate()[0], on_npu(attention_gate()[1]), (2, 8)
    ).compiler.report.timings
    slowdown = 1.1 * timing.original_us / timing.kernel_us
    with mock.patch.dict(os.environ, NULL_NPU_SLOW=f"triton={4 * slowdown},*=20"):
        compiled = compiled_like_eager(*attention_gate())
    assert GENERATED not in compiled.launches and "us against" in compiled.outcome.why("generate")


def test_a_kernel_is_raced_once_in_each_band(simulated):
    function, args = attention_gate()
    compiler = compile_for_npu(function, on_npu(args), (5, 8)).compiler
    for tokens in (6, 8), (1, 8):
        compile_for_npu(function, on_npu(args), tokens, compiler=compiler)
    assert [timing.tokens for timing in compiler.report.timings] == [8, 1]


def test_the_cache_holds_a_program_and_no_source(simulated, tmp_path):
    cold, warm = (compiled_like_eager(*attention_gate(), cache=Cache(tmp_path, "gate", {})) for _ in range(2))
    assert warm.compiler.report.cache.status == "hit" and warm.kernels == cold.kernels
    assert not any("tl." in path.read_text() for path in tmp_path.rglob("*.json"))
    (check,) = warm.program.compilation.checks
    assert KernelCheck(**json.loads(json.dumps(check.to_json()))) == check


def test_a_stored_program_cannot_smuggle_in_code(simulated):
    graph = unchecked(*attention_gate()).program.compilation.module.graph
    text = arguments(*graph.find_nodes(op="call_function", target=ROWS))["program"]
    for old in '"x"', '"sigmoid"', '"bfloat16"', "512":
        with pytest.raises(ValueError, match="malformed"):
            parse(text.replace(old, '"exit()"'))


def test_verify_can_switch_one_kernel_off(simulated):
    def function(x, gate, matrix):
        return (((x * gate.sigmoid()) @ matrix).tanh() + x,)

    compiled, sites = unchecked(function, [rows(32), rows(32), weight(32, 32)]), []
    compiled.compiler.recompile(lambda rule, source, original: sites.append((rule, source)) or True, True)
    first, second = [site for site in sites if site[0] == "generate"]
    assert compiled.kernels[1] in second[1]
    compiled.compiler.recompile(lambda rule, source, original: (rule, source) != first, True)
    assert compiled.launches == ["aten::sigmoid", "aten::mul", "aten::matmul", GENERATED]


def test_the_dump_shows_the_source(simulated, tmp_path):
    (name,) = unchecked(*attention_gate(), (2, 3), dump=tmp_path).kernels
    assert "ascend_compile.rows([" in (listing := (tmp_path / "piece_0_3_lowered.py").read_text())
    assert name in listing
    assert (
        (tmp_path / "piece_0_4_kernels.py")
        .read_text()
        .endswith(
            """
    columns_512 = tl.arange(0, 512)
    for token in range(tl.program_id(0).to(tl.int64), tokens, tl.num_programs(0)):
        out_row = out_ptr + token * 512
        x_row = x_ptr + token * x_stride
        x = tl.load(x_row + columns_512).to(tl.float32)
        x_2_row = x_2_ptr + token * x_2_stride
        x_2 = tl.load(x_2_row + columns_512).to(tl.float32)
        value = (x * tl.sigmoid(x_2).to(tl.bfloat16).to(tl.float32)).to(tl.bfloat16)
        tl.store(out_row + columns_512, value)
"""
        )
    )


def survey_of_samples():
    device = compiler_for().device
    device.kernels = []
    return list(survey(device))


def test_doctor_tries_the_generator(simulated):
    with mock.patch("ascend_compile.checks.survey._ROUNDS", 1):
        assert [(row.kernel, row.status) for row in survey_of_samples()] == [
            ("generated rope_lookup", "passed"),
            ("generated swiglu_quant", "passed"),
        ]


@slow
def test_the_vendors_compiler_takes_every_layer(simulated, tmp_path):
    for i, layer in enumerate(LAYERS.values()):
        unchecked(*layer(), dump=tmp_path / str(i))
    tiled = [name.endswith("_tiles") for name in assert_all_lower(tmp_path)]
    assert tiled.count(False) == len(LAYERS) and tiled.count(True) > len(LAYERS) / 2
