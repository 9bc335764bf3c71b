"""The slow checks of `check=true`. Each raises a CheckFailure with the graph, the op and the likely cause."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from torch import Tensor
from torch._ops import OpOverload

from ascend_compile import tolerances
from ascend_compile.graph_capture.graph import DeviceGraph
from ascend_compile.graph_capture.inputs import difference
from ascend_compile.graph_capture.observer import CaptureObserver, ObservedOp, storage_id, tensors_in
from ascend_compile.ops.effects import CallArgs, CallKwargs


class CheckFailure(RuntimeError):
    """A replay did not do what an eager run does."""


class Snapshot:
    """Copies of the tensors that a run may write to."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.copies = {name: tensor.clone() for name, tensor in tensors.items()}

    def changes(self, name: str) -> Tensor:
        """The indices of the elements that were written since."""
        old, new = self.copies[name].cpu(), self.tensors[name].cpu()
        return ((old != new) & ~(old.isnan() & new.isnan())).nonzero()

    def restore(self) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(self.copies[name])


def compare_with_eager(
    name: str,
    graph: DeviceGraph,
    replayed: object,
    eager: Callable[[], object],
    before: Snapshot,
    rows: int | None = None,
) -> None:
    """Compares a replay that has just run with an eager run, in the first `rows` rows if given."""
    differing, steps = difference_from(eager, graph, replayed, before, rows)
    if differing:
        raise differs(name, differing, graph.observer.steps, steps)


def difference_from(
    eager: Callable[[], object], graph: DeviceGraph, replayed: object, before: Snapshot, rows: int | None
) -> tuple[str | None, list[ObservedOp]]:
    """The first tensor in which a replay that has just run differs from an eager run, and that run's ops."""
    after = Snapshot(before.tensors)
    got = [tensor[:rows].clone() if rows else tensor.clone() for tensor in tensors_in(replayed)]
    before.restore()
    with CaptureObserver(graph.observer.device_type, check=True, capturing=False) as observer:
        want = [tensor[:rows] if rows else tensor for tensor in tensors_in(eager())]
    pairs = {f"result {i}": pair for i, pair in enumerate(zip(got, want, strict=True))}
    pairs |= {key: (after.copies[key], tensor) for key, tensor in before.tensors.items()}
    differing = next((key for key, pair in pairs.items() if not _close(*pair)), None)
    after.restore()
    return differing, observer.steps


def differs(
    name: str, tensor: str, captured: Sequence[ObservedOp], now: Sequence[ObservedOp]
) -> CheckFailure:
    return CheckFailure(f"{name}: {tensor} differs from an eager run. {_first_difference(captured, now)}")


def check_padding(name: str, output: object, eager: Callable[[], object], real: int, padded: int) -> None:
    """The padded rows hold NaN, so NaN in a real row has leaked from them or from unwritten memory."""
    outputs = [tensor for tensor in tensors_in(output) if _has_nan(tensor[:real])]
    if outputs:
        with _LeakFinder(outputs[0].device.type, real, padded) as finder:
            eager()
        raise CheckFailure(f"{name}: real rows hold NaN. {finder.finding()}")


def check_cache_writes(
    name: str, before: Snapshot, caches: Iterable[str], slots: Tensor, block_size: int, real: int
) -> None:
    """A KV cache may have changed only at the slots of the first `real` tokens, which are `slots`' rows."""
    for key in caches:
        old, changed = before.copies[key], before.changes(key)
        # Layouts differ between backends: any dimension of the block's size may be the one for tokens.
        readings = [
            changed[:, blocks] * block_size + changed[:, tokens]
            for tokens in range(1, old.ndim)
            for blocks in range(min(tokens, 2))
            if old.shape[tokens] == block_size
        ]
        strays = [
            sorted(set(written.tolist()) - set(slots[:real].flatten().tolist())) for written in readings
        ]
        if strays and all(strays):
            padding = set(slots[real:].flatten().tolist())
            stray = min(strays, key=lambda written: not padding.issuperset(written))
            cause = (
                "padded rows still have slots, as when metadata is built before padding"
                if padding.issuperset(stray)
                else "the graph uses another slot mapping than this batch's"
            )
            raise CheckFailure(
                f"{name}: the KV cache update of {key} wrote slots {stray[:8]}, which are not this batch's. "
                f"Likely cause: stale metadata; {cause}."
            )


def check_state_writes(name: str, before: Snapshot, states: Iterable[str], blocks: Collection[int]) -> None:
    """A recurrent state has one row for each block, and may have changed only in `blocks`."""
    for key in states:
        if stray := sorted(set(before.changes(key)[:, 0].tolist()) - set(blocks)):
            raise CheckFailure(
                f"{name}: the state update of {key} wrote slots {stray[:8]}, which are not this batch's. "
                "Likely cause: stale metadata; a padded row still has a state slot."
            )


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool(tensor.cpu().float().isnan().any())


def _close(a: Tensor, b: Tensor) -> bool:
    a, b = a.cpu(), b.cpu()
    if not (tolerance := tolerances.of_a_kernel([a.dtype])):
        return bool(((a == b) | ((a != a) & (b != b))).all())
    differ = (a != b) & ~(a.isnan() & b.isnan())
    return not differ.any() or tolerances.relative_error(a[differ], b[differ], b[b.isfinite()]) <= tolerance


def _first_difference(captured: Sequence[ObservedOp], now: Sequence[ObservedOp]) -> str:
    for i, (old, new) in enumerate(zip(captured, now, strict=False)):
        where = f"The first op that differs is number {i}, {old.name} ({old.line})"
        if old.name != new.name:
            return (
                f"{where}: now {new.name} runs. Likely cause: a frozen scalar that Python code branches on."
            )
        for then, current in zip(old.outside, new.outside, strict=False):
            if then != current:
                return f"{where}: an input {difference(then, current)}. Likely cause: stale metadata."
        for key, value in old.scalars.items():
            if repr(value) != repr(new.scalars.get(key)):
                change = difference([value], [new.scalars.get(key)])
                return f"{where}: {key} {change}. Likely cause: a frozen scalar."
    return (
        "Every op has the same arguments. Likely cause: work that torch does not see, which a replay skips."
    )


class _LeakFinder(CaptureObserver):
    """Finds the first op to put NaN into real rows when no real row of its inputs had any."""

    def __init__(self, device_type: str, real: int, padded: int) -> None:
        super().__init__(device_type, check=True, capturing=False)
        self._real, self._padded = real, padded
        self._culprit: ObservedOp | None = None

    def log(
        self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, outside: list[object], outputs: list[Tensor]
    ) -> None:
        super().log(op, args, kwargs, outside, outputs)
        written = set(map(storage_id, outputs))
        tokens = [tensor for tensor in outputs if self._padded in tensor.shape[:3] or not tensor.shape[1:]]
        reads_nan = any(
            _has_nan(t)
            for t in tensors_in((args, kwargs))
            if self.made_here(t) and storage_id(t) not in written
        )
        if self._culprit is None and reads_nan and any(map(self._leaked, tokens or outputs)):
            self._culprit = self.steps[-1]

    def _leaked(self, tensor: Tensor) -> bool:
        dims = [dim for dim, size in enumerate(tensor.shape[:3]) if size == self._padded]
        return all(_has_nan(tensor.narrow(dim, 0, self._real)) for dim in dims) if dims else _has_nan(tensor)

    def finding(self) -> str:
        if not self._culprit:
            return (
                "An eager run shows no op that lets it in. Likely cause: a read of memory that nothing wrote."
            )
        cause = "leaked padding" if self._real < self._padded else "a read of memory that nothing wrote"
        step = self._culprit
        return f"The first op that differs is {step.name} ({step.line}). Likely cause: {cause}."
