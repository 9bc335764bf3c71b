"""Knows which rows of a tensor mean anything, where a kernel's results have room for more than it writes.

A rank's experts get a buffer for the worst routing, and fill its first rows. The rest hold whatever that
memory held, which differs between two runs, and so does all that is computed from them.
"""

from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef

from ascend_compile.checks.forward import unwritten
from ascend_compile.graph_capture.observer import tensors_in
from ascend_compile.ops.effects import CallArgs, CallKwargs, arguments_by_name
from ascend_compile.vendor import table


class WrittenRows:
    """Is shown each op of a run that computes."""

    def __init__(self) -> None:
        self._counts: dict[tuple[StorageWeakRef, int], int] = {}

    def note(self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, result: object) -> None:
        known = table.OPS.get(op._schema.name)
        if known and known.first_rows:
            count, partial = known.first_rows(arguments_by_name(op, args, kwargs), result)
        elif self._counts and (given := tensors_in(args)) and not (known and known.gathers_rows):
            count = self._count(given[0])
            partial = [x for x in tensors_in(result) if x.shape[:1] == given[0].shape[:1]]
        else:
            return
        if count is not None:
            self._counts |= {_key(x): count for x in tensors_in(partial) if x.ndim and count < len(x)}

    def blanked(self, tensor: Tensor) -> Tensor:
        """With the other rows marked, so that a comparison leaves them out."""
        if (count := self._count(tensor)) is not None:
            tensor = tensor.clone()
            tensor[count:] = unwritten(tensor.dtype)
        return tensor

    def _count(self, tensor: Tensor) -> int | None:
        return self._counts.get(_key(tensor)) if self._counts and tensor.ndim else None


def _key(tensor: Tensor) -> tuple[StorageWeakRef, int]:
    """Views with the same rows share it."""
    return StorageWeakRef(tensor.untyped_storage()), len(tensor)
