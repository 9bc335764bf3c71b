"""Which steps of a record treat each row by itself, and which of those only add two tensors."""

from typing import NamedTuple

import torch

from ascend_compile import ops
from ascend_compile.codegen.builder import without_a_term
from ascend_compile.codegen.call import ROWS
from ascend_compile.codegen.program import READ, parse
from ascend_compile.frontends.capture.record import Free, Ref, Scaled, Step, decoded, leaves, written_by
from ascend_compile.ops.effects import arguments_by_name
from ascend_compile.vendor.table import OPS

aten = torch.ops.aten
_BY_ROW = ops.rms_norm, ops.add_rms_norm, ops.add_rms_norm_cast, ops.scale_add
_SUMS = aten.add.Tensor, aten._foreach_add.List


class Sum(NamedTuple):
    """A step begins by adding `scale * term` to some value."""

    term: int
    scale: float
    rest: Step | None
    """What else it does, as a step that is given the sum in that value's place."""


def is_row_wise(step: Step) -> bool:
    """That is, if its matrices have the same rows, and its vectors are the same for every row."""
    if written_by(step) or any(isinstance(leaf, Scaled | Free) for leaf in leaves(step)):
        return False
    if step.op is ROWS:
        program = parse(step.args[2])
        return not (program.expert_ranks or program.of_kind("table"))
    if step.op is aten.cat.default:
        return step.args[1:] in ((-1,), (1,))
    known = OPS.get(step.op._schema.name)
    return step.op in _SUMS or torch.Tag.pointwise in step.op.tags or bool(known and known.op in _BY_ROW)


def sum_onto(value: int, step: Step) -> Sum | None:
    if step.op is ROWS:
        return _sum_in_a_kernel(value, step)
    args, kwargs = decoded((step.args, step.kwargs), Ref)
    named, known = arguments_by_name(step.op, args, dict(kwargs)), OPS.get(step.op._schema.name)
    if step.op in _SUMS:
        factors = 1, named.get("alpha", 1)
    elif known and known.op is ops.scale_add:
        factors = named["scale"], 1
    else:
        return None
    given = [leaf.value for leaf in leaves((step.args, step.kwargs)) if isinstance(leaf, Ref)]
    if len(given) != 2 or given.count(value) != 1 or factors[at := given.index(value)] != 1:
        return None
    return Sum(given[1 - at], factors[1 - at], None)


def _sum_in_a_kernel(value: int, step: Step) -> Sum | None:
    inputs, caches, text, *limits = step.args
    program = parse(text)
    places = [i for i, operand in enumerate(program.operands) if operand.kind in READ]
    given = dict(zip(places, inputs, strict=True))
    own = [place for place, ref in given.items() if ref.value == value]
    if len(own) != 1 or not (found := without_a_term(program, own[0])):
        return None
    rest, kept, term, scale = found
    args = tuple(given[place] for place in kept if place in given), caches, rest.text, *limits
    return Sum(given[term].value, scale, step._replace(args=args))
