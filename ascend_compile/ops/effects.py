"""Kinds of torch op, and their arguments by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

CallArgs = Sequence[Any]
CallKwargs = Mapping[str, Any]
"""The arguments of one call of a torch op."""
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}

_FILLS = {form.format(name) for name in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")}


def arguments_by_name(op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> dict[str, Any]:
    """Every argument of a call, with the defaults that tracing leaves out."""
    return {
        argument.name: args[i] if i < len(args) else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(op._schema.arguments)
    }


def only_allocates(op: OpOverload) -> bool:
    return op.namespace == "aten" and op._opname in _ALLOCATIONS


def only_fills(op: OpOverload) -> bool:
    """Whether the op makes a tensor that holds one number everywhere."""
    return op.namespace == "aten" and op._opname in _FILLS


def draws_random_numbers(op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named = arguments_by_name(op, args, kwargs)
    return named.get("dropout_p") != 0 and named.get("train") is not False
