"""Whether a Triton kernel can write to memory that it is not given."""

import functools
import inspect
from types import FunctionType

from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation

from ascend_compile.ops.effects import CallKwargs


@functools.cache
def makes_pointers(kernel: object) -> bool:
    """Whether the kernel, or a function that it calls, may turn numbers into addresses."""
    if not (first := _function_of(kernel)):
        return True
    pending, seen = [first], {first}
    while pending:
        names = (function := pending.pop()).__code__.co_names
        if "pointer_type" in names:
            return True
        called = {*filter(None, (_function_of(function.__globals__.get(name)) for name in names))} - seen
        pending += called
        seen |= called
    return False


def is_sealed_launch(op: object, kwargs: CallKwargs) -> bool:
    """Whether this is Dynamo's form of a Triton launch, and that kernel makes no pointers."""
    is_launch = op is triton_kernel_wrapper_mutation
    return is_launch and not makes_pointers(kernel_side_table.get_kernel(kwargs["kernel_idx"]))


def _function_of(kernel: object) -> FunctionType | None:
    """Each of Triton's decorators keeps what it wraps as `fn`."""
    while kernel is not None and not inspect.isfunction(kernel):
        kernel = inspect.getattr_static(kernel, "fn", None)
    return kernel
