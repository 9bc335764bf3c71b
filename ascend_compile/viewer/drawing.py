"""Lays a graph out with Graphviz. It gets only numbers from us, and the page draws the text."""

import re
from collections.abc import Mapping, Sequence

import pygraphviz

from ascend_compile.files import Json
from ascend_compile.report import FusionMark
from ascend_compile.viewer.history import Line
from ascend_compile.viewer.layers import MOST_NODES

_POINTS_PER_INCH, _CHARACTER, _HEIGHT, _LONGEST_LABEL = 72, 6.7, 22, 30


def draw(lines: Sequence[Line], regions: Mapping[str, FusionMark]) -> Json | None:
    """Draws the nodes, grouped by the fusions in `regions`, or gives None if there are too many to read."""
    shown = {line.name: line for line in lines if line.op != "getitem"}
    if len(shown) > MOST_NODES:
        return None
    stands_for = {line.name: line.name for line in shown.values()}
    for line in lines:
        if line.name not in shown:
            stands_for[line.name] = stands_for[line.inputs[0]]
    edges = dict.fromkeys((stands_for[name], line.name) for line in shown.values() for name in line.inputs)
    read = {source for source, _ in edges}
    ids = {name: i for i, (name, line) in enumerate(shown.items()) if line.op != "input" or name in read}

    graph = pygraphviz.AGraph(directed=True, ranksep=0.22, nodesep=0.18)
    graph.node_attr.update(shape="box", fixedsize=True, label="", height=_HEIGHT / _POINTS_PER_INCH)
    graph.edge_attr.update(arrowhead="none")
    for name, i in ids.items():
        graph.add_node(i, width=_width(shown[name]) / _POINTS_PER_INCH)
    graph.add_edges_from((ids[source], ids[target]) for source, target in edges)
    members: dict[tuple[str, str], list[int]] = {}
    for name in ids:
        if fusion := regions.get(name):
            members.setdefault((fusion["id"], fusion["rule"]), []).append(ids[name])
    clusters = {
        key: graph.add_subgraph(nodes, f"cluster{i}", label="x" * (len(key[1]) + 2), fontsize=10, margin=6)
        for i, (key, nodes) in enumerate(members.items())
    }
    graph.layout("dot")

    _, _, width, height = _numbers(graph.graph_attr["bb"] or "0,0,0,0")

    def point(text: str) -> list[int]:
        x, y = _numbers(text)
        return [x, height - y]

    def box(text: str) -> list[int]:
        left, bottom, right, top = _numbers(text)
        return [left, height - top, right - left, top - bottom]

    return {
        "size": [width, height],
        "nodes": [
            [name, _label(shown[name]), *point(graph.get_node(i).attr["pos"]), _width(shown[name])]
            for name, i in ids.items()
        ],
        "edges": [
            [source, target, [point(p) for p in graph.get_edge(ids[source], ids[target]).attr["pos"].split()]]
            for source, target in edges
        ],
        "regions": [[*key, *box(cluster.graph_attr["bb"])] for key, cluster in clusters.items()],
    }


def _label(line: Line) -> str:
    text = line.name if line.op == "input" else line.op.removeprefix("aten.").replace("ascend_compile_", "")
    if line.fusion and "program" in line.fusion and line.op.endswith(".rows"):
        text = next(iter(re.findall(r"\w+_[0-9a-f]{8}", line.arguments)), text)
    return text if len(text) <= _LONGEST_LABEL else "…" + text[1 - _LONGEST_LABEL :]


def _width(line: Line) -> int:
    return round(len(_label(line)) * _CHARACTER + 14)


def _numbers(text: str) -> list[int]:
    return [round(float(number)) for number in text.split(",")]
