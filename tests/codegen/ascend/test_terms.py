"""A generated kernel gives up its first sum only if it needs neither term for anything else."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_compile.codegen.builder import without_a_term
from ascend_compile.codegen.call import ROWS
from ascend_compile.codegen.program import READ, parse
from tests.codegen.ascend.generating import compile_for_npu, npu, on_cpu, on_npu, rows, weight
from tests.support.compiling import assert_same

SUMS = {
    "a sum": (lambda shared, routed, residual: (shared + routed, residual), 1.0),
    "a scaled term": (lambda shared, routed, residual: (shared.add(routed, alpha=2.5), residual), 2.5),
}
OTHERS = {
    "the operand is scaled": lambda shared, routed, residual: (routed.add(shared, alpha=2.5), residual),
    "a product": lambda shared, routed, residual: (shared * routed, residual),
    "the operand is read again": lambda shared, routed, residual: (shared + routed, residual * shared),
    "the term is read again": lambda shared, routed, residual: (shared + routed, residual * routed),
    "the sum is the residual": lambda shared, routed, residual: (shared, routed),
}


def kernel_of(terms):
    """The one kernel's program, its inputs, and which of its operands is `shared`."""

    def layer(shared, routed, residual, gamma):
        normed, _, total = npu.npu_add_rms_norm(*terms(shared, routed, residual), gamma)
        return normed * gamma, total

    args, calls = on_npu([rows(512), rows(512), rows(512), weight(512)]), []
    compiled = compile_for_npu(layer, args, (7, 7))
    assert compiled.launches == ["ascend_compile::rows"], compiled.launches

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.extend([args] * (op is ROWS))
            return op(*args, **kwargs or {})

    with Calls():
        compiled(*args)
    inputs, _, text, *limits = calls[0]
    places = [i for i, operand in enumerate(parse(text).operands) if operand.kind in READ]
    given = dict(zip(places, inputs, strict=True))
    (shared,) = (place for place, x in given.items() if x.data_ptr() == args[0].data_ptr())
    return parse(text), given, shared, limits


@pytest.mark.parametrize("name", SUMS)
def test_the_rest_of_a_kernel_gives_its_results_from_the_sum(simulated, name):
    program, given, shared, limits = kernel_of(SUMS[name][0])
    rest, kept, term, scale = without_a_term(program, shared)
    assert scale == SUMS[name][1] and len(rest.operands) == len(program.operands) - 1
    summed = given | {shared: given[shared].add(given[term], alpha=scale)}
    got = ROWS([summed[place] for place in kept if place in given], [], rest.text, *limits)
    assert_same(on_cpu(got), on_cpu(ROWS([*given.values()], [], program.text, *limits)))


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_kernel_stays_whole(simulated, name):
    program, _, shared, _ = kernel_of(OTHERS[name])
    assert without_a_term(program, shared) is None
