"""Describes each launch of a fused forward to its `Launcher`, which then makes it."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_compile.codegen.call import ROWS
from ascend_compile.frontends.capture.following.follower import Crossing
from ascend_compile.graph_capture.observer import tensors_in
from ascend_compile.ops.effects import CallArgs, CallKwargs, only_allocates
from ascend_compile.schedule.step import Call, Launcher
from ascend_compile.vendor.table import OPS, written_arguments

_RESHAPES, _CASTS = ("reshape", "contiguous", "flatten"), ("to", "type_as")


class PlanLaunches(TorchDispatchMode):
    """Surrounds one segment's plan."""

    def __init__(self, launcher: Launcher, segment: int) -> None:
        super().__init__()
        self._launcher, self._segment = launcher, segment

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: CallArgs = (), kwargs: CallKwargs | None = None
    ) -> object:
        run = functools.partial(op, *args, **kwargs or {})
        if only_allocates(op) or (op.is_view and not _may_copy(op, tensors_in(args)[0])):
            return run()
        return launch_op(self._launcher, self._segment, op, args, kwargs or {}, run, is_planned=True)


def _may_copy(view: OpOverload, x: Tensor) -> bool:
    return view._opname in _CASTS or (view._opname.startswith(_RESHAPES) and not x.is_contiguous())


def launch_op(
    launcher: Launcher,
    segment: int,
    op: object,
    args: CallArgs,
    kwargs: CallKwargs,
    run: Callable[[], object],
    is_planned: bool = False,
) -> object:
    """An op that we have no record of is taken to write to all that it is given."""
    writes = reads = _on_the_device((args, kwargs))
    name = "triton:" if op is ROWS or not isinstance(op, OpOverload) else op._schema.name
    if name.endswith(("get_max_workspace", "::set_")):  # which launch nothing
        return run()
    is_known = is_planned or (name in OPS and not OPS[name].may_alias)
    if is_known and isinstance(op, OpOverload):
        writes = _on_the_device(written_arguments(op, args, kwargs))
    return launcher.launch(Call(launcher.spot(segment, name), reads, writes, is_known), run)


def note_bypass(
    launcher: Launcher,
    segment: int,
    name: str,
    crossing: Crossing,
    tensors: Sequence[Tensor],
    is_sealed: bool,
) -> None:
    """The call itself follows."""
    if crossing is Crossing.WAIT:
        launcher.note_wait()
    elif crossing is Crossing.STREAM and name in ("record", "record_event"):
        launcher.note_record()
    elif not is_sealed:
        launcher.barrier()
    if given := _on_the_device(tensors):
        launcher.launch(Call(launcher.spot(segment, f"triton:{name}"), given, given, False), lambda: None)


def _on_the_device(values: object) -> list[Tensor]:
    return [x for x in tensors_in(values) if not x.is_cpu]
