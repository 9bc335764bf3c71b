"""What a torch op does to memory, where its schema is silent or wrong."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

CallArgs = Sequence[Any]
CallKwargs = Mapping[str, Any]
"""The arguments of one call of a torch op."""
# Writes that the op's schema does not mark.
_HIDDEN_WRITES = {
    "npu::npu_apply_rotary_pos_emb": ("query", "key"),
    "npu::npu_kv_rmsnorm_rope_cache": ("k_cache", "ckv_cache"),
}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}

_FILLS = {form.format(name) for name in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")}


def arguments_by_name(op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> dict[str, Any]:
    """Every argument of a call, with the defaults that tracing leaves out."""
    return {
        argument.name: args[i] if i < len(args) else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(op._schema.arguments)
    }


def written_arguments(op: OpOverload, args: CallArgs, kwargs: CallKwargs) -> list[Any]:
    written = [args[i] if i < len(args) else kwargs.get(name) for i, name in _always_written(op)]
    if op.namespace == "aten" and "_norm" in op._opname:  # none marks its running statistics
        named = arguments_by_name(op, args, kwargs)
        if named.get("training", named.get("use_input_stats", "momentum" in named)):
            written += [named.get("running_mean"), named.get("running_var")]
    return written


@functools.cache
def _always_written(op: OpOverload) -> tuple[tuple[int, str], ...]:
    hidden = _HIDDEN_WRITES.get(op._schema.name, ())
    return tuple(
        (i, argument.name)
        for i, argument in enumerate(op._schema.arguments)
        if argument.name in hidden
        or (argument.alias_info and argument.alias_info.is_write)
        or (argument.name == "out" and argument.kwarg_only)  # unmarked in torch_npu's attention
        or (i == 0 and op.namespace == "c10d" and op._opname.endswith("_"))  # a collective's results
    )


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
