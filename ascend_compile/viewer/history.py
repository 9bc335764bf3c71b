"""A graph after each pass, as plain data."""

from dataclasses import dataclass
from typing import NamedTuple

from ascend_compile.files import Json
from ascend_compile.report import FusionMark

STAGES = ("aten", "lifted", "fused", "lowered")


class Line(NamedTuple):
    """One node."""

    name: str
    op: str
    arguments: str
    inputs: list[str]
    type: str
    launches: int
    source: str | None = None
    layer: str | None = None
    fusion: FusionMark | None = None
    """For a kernel: its `rule`, an `id`, and the names of the traced nodes that it `covers`."""


class GraphSnapshot(NamedTuple):
    """A graph as one pass left it."""

    name: str
    """The pass that made it."""
    stage: str
    lines: list[Line]

    @property
    def launches(self) -> int:
        return sum(line.launches for line in self.lines)


@dataclass(frozen=True)
class History:
    """One piece's snapshots, in the order of the passes."""

    snapshots: list[GraphSnapshot]
    sources: dict[str, list[str]]
    """The path and the text of each `file.py:line`."""
    bytes_per_token: int

    def at_end_of(self, stage: str) -> GraphSnapshot:
        return [shot for shot in self.snapshots if STAGES.index(shot.stage) <= STAGES.index(stage)][-1]

    def to_json(self) -> Json:
        return vars(self)

    @classmethod
    def from_json(cls, data: Json) -> "History":
        shots = [
            GraphSnapshot(name, stage, [Line(*x) for x in lines]) for name, stage, lines in data["snapshots"]
        ]
        return cls(**{**data, "snapshots": shots})


class Piece(NamedTuple):
    """Identical pieces share one history."""

    number: int
    history: History
    tokens: tuple[int, int] | None
