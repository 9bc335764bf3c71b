"""An aclnn call: CANN plans it in `...GetWorkspaceSize`, and then launches the plan on a stream."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ascend_compile.standin import placeholders, settings
from ascend_compile.standin.cann import abi
from ascend_compile.standin.cann.abi import DeviceError, new, objects, put, require
from ascend_compile.standin.cann.descriptors import Descriptor, descriptors_in
from ascend_compile.standin.cann.hccl import communicators
from ascend_compile.standin.cann.kernel import KERNELS, AclnnKernel, Parameter
from ascend_compile.standin.cann.streams import Stream, Task, finish, kernel_task, start

HIDDEN_COPY = "cann:Copy"
"""The log's word for a copy that CANN adds inside a call, to or from a tensor that is not contiguous."""
_MOST_WORDS = 16
"""No launch outside aclnn has more parameters."""
_LAUNCHES = re.compile(
    r"aclrtLaunch|aclrtlaunch|rtKernelLaunch|aclrtMemcpyBatch"
    r"|Hccl(All|Reduce|Batch|Scatter)"
)
Arguments = Sequence[tuple[Parameter, Any]]


@dataclass(frozen=True)
class _Planned:
    """The tasks that a call will launch."""

    tasks: list[Task]
    waits: bool = False


def receive(name: str, words: Any, reals: Any) -> None:
    """Handles every call that may do work and has no handler of its own."""
    if not name.startswith("aclnn"):
        _count_or_refuse(name, words)
        return
    kernel_name = name.removesuffix("GetWorkspaceSize").removesuffix("GetMaxWorkspaceSize")
    known = KERNELS.get(kernel_name)
    if settings.computes() and not (known and known.reference):
        raise DeviceError(f"{kernel_name} has no reference. {_describe(words, reals)}")
    if name != kernel_name:
        plan, used = _plan_known(kernel_name, words, reals) if known else _plan_unknown(kernel_name, words)
        put(words[used], 0)
        put(words[used + 1], new(plan))
    else:
        plan, stream = objects.pop(words[2]), objects.get(words[3])
        start(stream, plan.tasks)
        if plan.waits:
            finish(stream)


def _count_or_refuse(name: str, words: Any) -> None:
    require(_LAUNCHES.match(name), f"{name} has no stand-in")
    require(not settings.computes(), f"{name} has no reference")
    streams = (value for word in words[:_MOST_WORDS] if isinstance(value := objects.get(word), Stream))
    start(next(streams, None), [kernel_task(name, None)])


def tasks_of(name: str, arguments: Arguments, compute: Callable[[], Any] | None) -> list[Task]:
    """What CANN launches for one call. The sources are contiguous.cpp and aclnn_copy.cpp, in its ops-math."""
    tensors = [(parameter, tensor) for parameter, value in arguments for tensor in descriptors_in(value)]
    if tensors and not any(tensor.nbytes for _, tensor in tensors):
        return []
    operands = [tensor.operand("table" in parameter.words) for parameter, tensor in tensors]
    updated = [tensor.operand() for p, tensor in tensors if p.words & {"inout", "table"} == {"inout"}]
    main = kernel_task(name, compute, operands=operands + updated)
    if name == "aclnnInplaceCopy":
        return _tasks_of_copy(main, *(tensor for _, tensor in tensors))
    copied = [(parameter.words, tensor) for parameter, tensor in tensors if _is_copied(parameter, tensor)]
    before = [_hidden_copy(tensor) for words, tensor in copied if "out" not in words]
    after = [_hidden_copy(tensor) for words, tensor in copied if words & {"out", "inout"}]
    return [*before, main, *after]


def _is_copied(parameter: Parameter, tensor: Descriptor) -> bool:
    follows_strides = "strided" in parameter.words or tensor.nz_sizes
    is_transposed = "matrix" in parameter.words and tensor.is_contiguous(transposed=True)
    return not (follows_strides or is_transposed or tensor.is_contiguous())


def _hidden_copy(tensor: Descriptor) -> Task:
    return kernel_task(HIDDEN_COPY, None, operands=[tensor.operand()] * 2)


def _tasks_of_copy(main: Task, to: Descriptor, source: Descriptor) -> list[Task]:
    """CANN gathers, casts, broadcasts and scatters in a kernel each. With none to do it moves the bytes."""
    steps = (
        not source.is_contiguous(),
        to.dtype != source.dtype,
        to.sizes != source.sizes,
        not to.is_contiguous(),
    )
    if not to.nbytes or (not any(steps) and to.address == source.address):
        return []
    return [*(_hidden_copy(to) for _ in range(sum(steps) - 1)), main]


def _plan_known(name: str, words: Any, reals: Any) -> tuple[_Planned, int]:
    known = KERNELS[name].taking(_count_words(words)) if KERNELS[name].other_form else KERNELS[name]
    args, used = abi.decode([parameter.kind for parameter in known.parameters], words, reals)
    require(
        _is_end(words, used), f"{name} has other parameters than its declaration. {_describe(words, reals)}"
    )
    if known.exchanges and settings.computes():
        return _Planned(_tasks_of_fused_collective(name, known, args)), used
    compute: Callable[[], Any] | None = functools.partial(known.compute, args)
    if not settings.computes():
        compute = placeholders.for_kernel(name, known, args)
    tasks = tasks_of(name, list(zip(known.parameters, args, strict=True)), compute)
    return _Planned(tasks, known.sizes_its_results), used


def _tasks_of_fused_collective(name: str, kernel: AclnnKernel, args: list[Any]) -> list[Task]:
    group = communicators[next(x for p, x in zip(kernel.parameters, args, strict=True) if p.name == "group")]
    running: list[Any] = []

    def until_the_exchange() -> Any:
        running.append(kernel.compute(args))
        return next(running[-1])

    def after_it(received: list[Any]) -> None:
        with contextlib.suppress(StopIteration):
            running.pop().send(received)

    operands = [tensor.operand() for value in args for tensor in descriptors_in(value)]
    return group.exchange(name, until_the_exchange, group.ranks, after_it, operands)


def _plan_unknown(name: str, words: Any) -> tuple[_Planned, int]:
    """The null NPU needs no declaration: it takes each tensor of the call for a plain input."""
    used = _count_words(words)
    arguments = [(Parameter(""), objects.get(word)) for word in words[:used]]
    return _Planned(tasks_of(name, arguments, None)), used


def _is_end(words: Any, at: int) -> bool:
    """A call's parameters end with the addresses of two of its caller's locals, which hold 0."""
    frame = ctypes.addressof(words.contents)
    return all(0 < word - frame < 1 << 20 and abi.array(word, 1) == [0] for word in words[at : at + 2])


def _count_words(words: Any) -> int:
    return next(at for at in range(63) if _is_end(words, at))


def _describe(words: Any, reals: Any) -> str:
    """Enough to work out a declaration that no source gives."""
    count = next((at for at in range(63) if _is_end(words, at)), 0)
    values = [objects.get(word, word) for word in words[:count]]
    shown = [f"{value.dtype}{value.sizes}" if isinstance(value, Descriptor) else value for value in values]
    return f"Its integer arguments are {shown}, and its real ones may start with {reals[:3]}"
