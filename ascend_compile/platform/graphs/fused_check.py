"""`check=true` for a graph that was fused at capture: tells the rounding of fused kernels from a fault.

Rounding adds up over the layers, and can change a token's experts, so no tolerance on the final result would
do. A replay that differs from an eager run is right only if all three of these hold:

1. It equals the same fused launches, made outside the graph.
2. Each segment of those equals the model's own ops on the same inputs.
3. Those ops, with the metadata that the capture had, equal the eager run with this step's.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ascend_compile.checks import replay as check
from ascend_compile.checks.choices import Choices
from ascend_compile.checks.forward import ForwardComparison
from ascend_compile.frontends.capture.following.follower import Follower
from ascend_compile.frontends.capture.fuser import Guide
from ascend_compile.frontends.capture.segment_job import source_of
from ascend_compile.graph_capture.graph import DeviceGraph
from ascend_compile.graph_capture.observer import CaptureObserver, ObservedOp, tensors_in

Run = Callable[[Follower], object]
"""Runs a forward outside any graph, along the path that its capture took, and gives its result."""


@dataclass(frozen=True)
class FusedGraph:
    """What a fused graph was captured from."""

    guide: Guide
    unfused_steps: list[ObservedOp]
    """The model's own ops, as they were at capture."""

    def check_replay(
        self,
        name: str,
        graph: DeviceGraph,
        replayed: object,
        run: Run,
        eager: Callable[[], object],
        before: check.Snapshot,
        real: int,
    ) -> None:
        """`run` and `eager` start from `before`. All ranks make the same runs, whatever each one finds."""
        device_type, results = graph.observer.device_type, tensors_in(replayed)
        after = check.Snapshot({**before.tensors, **{f"result {i}": x for i, x in enumerate(results)}})

        def real_rows(tensor: Tensor) -> Tensor:
            return tensor[:real] if tensor.shape[:1] == results[0].shape[:1] else tensor

        guided = self.guide.fused()
        unlike_fused, fused_steps = check.difference_from(lambda: run(guided), graph, replayed, before, real)
        unfused, unfused_steps = run_unfused(self.guide, run, device_type)
        unlike_eager, eager_steps = check.difference_from(eager, graph, unfused, before, real)
        wrong_segment = self._wrong_segment(run, device_type, real_rows)
        after.restore()
        if unlike_fused and guided.departure:  # it went on unfused, so only the model's own ops line up
            raise check.differs(name, unlike_fused, self.unfused_steps, unfused_steps)
        if unlike_fused:
            raise check.differs(name, unlike_fused, graph.observer.steps, fused_steps)
        if unlike_eager:
            raise check.differs(name, unlike_eager, unfused_steps, eager_steps)
        if wrong_segment:
            raise check.CheckFailure(f"{name}: {wrong_segment}")

    def _wrong_segment(self, run: Run, device_type: str, visible: Callable[[Tensor], Tensor]) -> str | None:
        comparison, choices = ForwardComparison(self.guide.script.dtypes(), visible), Choices(device_type)
        with choices:
            run(self.guide.unfused(comparison.note_unfused))
            choices.pinned = True
            run(self.guide.fused(comparison.check_fused))
        if not comparison.errors:
            return None
        part, error = min(comparison.errors.items())
        sources = [*filter(None, map(source_of, self.guide.script.parts[part].origins))] or ["compiled code"]
        return (
            f"the fused segment from {sources[0]} to {sources[-1]} differs from the model's own ops, by "
            f"{error:.3g} times the tolerance. Likely cause: a wrong rule or kernel; capture_fusion=false "
            "serves without it."
        )


def run_unfused(guide: Guide, run: Run, device_type: str) -> tuple[object, list[ObservedOp]]:
    """The result of the model's own ops on the capture's path, and those ops."""
    with CaptureObserver(device_type, check=True, capturing=False) as observer:
        return run(guide.unfused()), observer.steps
