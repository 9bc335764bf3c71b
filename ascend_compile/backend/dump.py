"""Writes each stage's graph as Python that an editor can open."""

from pathlib import Path

from torch.fx import Graph

from ascend_compile.files import write_atomically

STAGES = ("aten", "lifted", "fused", "lowered")


def write_stage(folder: Path, piece: int, stage: str, graph: Graph) -> None:
    source = graph.python_code("self", verbose=True).src.strip()
    write_atomically(folder / f"piece_{piece}_{STAGES.index(stage)}_{stage}.py", source + "\n")
