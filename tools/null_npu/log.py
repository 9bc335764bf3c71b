"""Reads the null NPU's launch log."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LaunchLog:
    lines: list[str]

    @classmethod
    def read(cls, folder: Path) -> "LaunchLog":
        """The log of the busiest process, which is a worker."""
        texts = [path.read_text() for path in folder.glob("*.log")]
        return cls(max(texts, key=len, default="").split())

    def graphs(self) -> list[list[str]]:
        """What each capture recorded."""
        parts = " ".join(self.lines).split("aclmdlRICaptureBegin")[1:]
        return [part.split("aclmdlRICaptureEnd")[0].split() for part in parts]

    def piecewise_graphs(self) -> list[list[str]]:
        return [kernels(graph) for graph in self.graphs() if "aclmdlRICaptureTaskGrpBegin" not in graph]

    def full_graphs(self) -> list[list[str]]:
        """Only these hold attention, which vllm-ascend marks as a task group so that it can update it."""
        return [graph for graph in self.graphs() if "aclmdlRICaptureTaskGrpBegin" in graph]

    def captured(self) -> int:
        """The launches of all graphs together."""
        return sum(len(kernels(graph)) for graph in self.graphs())

    def largest_full_graph(self) -> list[str]:
        return kernels(self.full_graphs()[0])

    def layer(self) -> list[str]:
        """The launches from one attention call to the next, in the first FULL graph, which is the largest."""
        return kernels(" ".join(self.full_graphs()[0]).split("aclmdlRICaptureTaskGrpBegin")[1].split())


def kernels(lines: list[str]) -> list[str]:
    return [line.removeprefix("aclnn") for line in lines if not line.startswith(("aclmdl", "aclsk"))]
