"""The self-check catches a kernel with a small fault, wherever that fault changes a served result.

`tools/run npu pytest -m slow -s tests/checks/ascend/test_mutants.py` prints the counts and each survivor.
"""

import contextlib
import inspect
import logging
import sys
import types
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from ascend_compile.backend.compiler import Compiler
from ascend_compile.backend.hoisted import HoistedValues
from ascend_compile.checks.checker import Checker
from ascend_compile.checks.speeds import Speeds
from ascend_compile.checks.trial import DeviceFault, alone
from ascend_compile.codegen.program import parse
from ascend_compile.codegen.triton import launch
from ascend_compile.codegen.triton.tiling import module_of
from ascend_compile.devices.ascend.device import AscendDevice
from ascend_compile.options import Options
from ascend_compile.report import Report
from ascend_compile.standin import references
from tests.codegen.ascend import generating
from tests.codegen.ascend.generating import TOKENS, compile_for_npu, npu, on_cpu, on_npu, rows, weight
from tests.support.compiling import rms
from tools.forked import Forked, ForkedError
from tools.mutants import mutants
from tools.null_npu.engine import SIMULATED

CAPTURED, MOST_TOKENS, SERVED = (2, 4, 8, 16), 40, (2, 7, 16, 37)
POSITIONS, PAGES, PAGE = 4096, 160, 16
ROUNDING = 2 * torch.finfo(torch.bfloat16).eps


def prologue(**how):
    """With a long table and a large cache."""
    function, (*rest, table, k, v) = generating.attention_prologue(2, 1, **how)
    angles = torch.randn(POSITIONS, table.shape[1] // 2)
    caches = (torch.randn(PAGES, *x.shape[1:]).bfloat16() for x in (k, v))
    return function, [*rest, torch.cat([angles.cos(), angles.sin()], 1).bfloat16(), *caches]


def gated(activation):
    return lambda x: (activation(x[:, :256]) * x[:, 256:],), [rows(512)]


def add_norm(then=lambda y: (y,)):
    return lambda x, r, w: (*then(rms(x + r, w)), x + r), [rows(512), rows(512), weight(512)]


GENERATED = {
    "norm, RoPE and cache": prologue,
    "interleaved RoPE": partial(prologue, neox=False, norm=False),
    "sandwich norms": generating.sandwich_norms,
    "SwiGLU, quantised": partial(generating.swiglu_quant, 8256, False),
    "gate, quantised": partial(generating.quantised_gate, 4, 64),
    "masked rows": generating.masked_rows,
    "int8 keys": generating.int8_keys,
}
VENDORS = {
    "npu::npu_rms_norm": lambda: (lambda x, w: (rms(x, w),), [rows(512), weight(512)]),
    "npu::npu_add_rms_norm": add_norm,
    "npu::npu_add_rms_norm_dynamic_quant": partial(add_norm, lambda y: npu.npu_dynamic_quant(y)),
    "npu::npu_swiglu": partial(gated, F.silu),
    "npu::npu_gelu_mul": partial(gated, F.gelu),
    "npu::npu_swiglu_quant": partial(generating.swiglu_quant, 512, False),
}


def served(args, tokens):
    """Not the check's own inputs: each row has its own size, and indices fall anywhere."""

    def one(x):
        shape = (tokens, *x.shape[1:])
        if x.dtype == torch.int32:
            return torch.randperm(PAGES * PAGE)[:tokens].int().where(torch.rand(tokens) > 0.2, -1)
        if not x.is_floating_point():
            return torch.randint(2 if x.dtype == torch.bool else POSITIONS, shape).to(x.dtype)
        return (
            (torch.randn(shape).mT * 4 ** (3 * torch.rand(tokens) - 2)).mT
            if x.ndim == 2
            else torch.randn(shape)
        )

    torch.manual_seed(tokens)
    return [one(x).to(x.dtype).contiguous() if len(x) == TOKENS else x.clone() for x in args]


def is_beyond_rounding(got, want):
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return True
    if not want.is_floating_point():
        return bool((got.long() - want.long()).abs().max() > (want.dtype == torch.int8))
    apart, length = (x.double().reshape(len(x), -1).norm(dim=1) for x in (got.double() - want, want))
    return not (apart <= ROUNDING * length).all()


class Subject:
    """One compiled layer, and the mutants of its kernel."""

    def __init__(self, name, count):
        logging.disable()
        torch.manual_seed(0)
        generating.load_the_vendors_ops()
        self.name, self.is_generated = name, name in GENERATED
        (function, self.args), self.moved = (
            (GENERATED | VENDORS)[name](),
            on_npu if self.is_generated else list,
        )
        device = AscendDevice("A2", torch.device("npu:0" if self.is_generated else "cpu"))
        device.has_stopwatch = False
        compiler = Compiler(
            Options(level=3, self_check="trust"), device, Report("A2"), None, hoisted=HoistedValues()
        )
        with self.running(None):
            self.compiled = compile_for_npu(
                function, self.moved(self.args), (2, MOST_TOKENS), compiler=compiler
            )
            self.right = [*self.results()]
        self.checks = self.compiled.program.compilation.checks
        self.mutants = [*self.of_the_kernel(count)] if self.is_generated else self.of_the_reference(count)
        assert not self.is_refused(None)

    def of_the_kernel(self, count):
        (check,) = self.checks = [check for check in self.checks if check.program]
        sources = launch._sources(
            parse(check.program).text, self.compiled.compiler.device.generator.buffer_bytes
        )
        for source in sources:
            found = mutants(module_of([source]), [source.name], count // len(sources), self.name)
            yield from ((mutant, source) for mutant in found)

    def of_the_reference(self, count):
        assert self.name in (used := [check.kernel for check in self.checks]), (self.name, used)
        used = [references.REFERENCES[self.name].compute]
        for function in used:
            named = (vars(references).get(name) for name in function.__code__.co_names)
            used += [each for each in named if inspect.isfunction(each) and each not in used]
        names = [function.__name__ for function in used]
        return [(mutant, None) for mutant in mutants(inspect.getsource(references), names, count, self.name)]

    def running(self, number):
        mutant, target = (None, None) if number is None else self.mutants[number]
        if self.is_generated:
            launch._kernel.cache_clear()
            return mock.patch.object(
                launch, "module_of", lambda x: mutant.source if x == [target] else module_of(x)
            )
        if not mutant:
            return references.registered()
        module = sys.modules["mutant"] = types.ModuleType("mutant")
        exec(mutant.source, vars(module))
        return references.registered({self.name: module.REFERENCES[self.name].compute})

    def results(self):
        for tokens in SERVED:
            args = self.moved(served(self.args, tokens))
            yield from on_cpu([*self.compiled(*args), *args])

    def is_refused(self, number):
        device, refused = self.compiled.compiler.device, {}
        checker = Checker(device, None, alone, refused, Speeds(Report("A2"), None, False))
        with self.running(number):
            try:
                for check in self.checks:
                    checker.check(check, {}, CAPTURED)
            except DeviceFault:
                return True
        return bool(refused)

    def effect(self, number):
        with self.running(number):
            try:
                return "wrong" if any(map(is_beyond_rounding, self.results(), self.right)) else "harmless"
            except Exception:
                return "raises"

    def changes(self):
        return [mutant.change for mutant, _ in self.mutants]


def outcomes(name, count):
    """For each mutant, its effect and whether it was refused. One that ends its process is left out."""
    env, number, changes = {**SIMULATED, "NULL_NPU_LATE": "0"}, 0, [None]
    while number < len(changes):
        with contextlib.closing(Forked(Subject, name, count, env=env)) as subject:
            changes, start = subject.call(Subject.changes), number
            try:
                for number in range(start, len(changes)):
                    effect = subject.call(Subject.effect, number)
                    is_refused = effect != "harmless" and subject.call(Subject.is_refused, number)
                    if effect != "harmless" and not is_refused:
                        print(f"{effect}, and survives, in {name}: {changes[number]}")
                    yield effect, is_refused
            except ForkedError:
                yield "crashes", None
            number += 1


def test_a_few_mutants():
    found = Counter(outcomes("interleaved RoPE", 8))
    assert found["wrong", True] >= 2 and not found["wrong", False] + found["raises", False]


@pytest.mark.slow
def test_99_of_100_wrong_mutants_are_refused():
    found = Counter(each for name in GENERATED | VENDORS for each in outcomes(name, 48))
    print(found)
    wrong = found["wrong", True] + found["wrong", False]
    assert wrong >= 200 and found["wrong", True] >= 0.99 * wrong and not found["raises", False]
