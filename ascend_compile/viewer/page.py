"""`index.html`: one file, whose script builds everything from the data in it."""

import base64
import difflib
import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from string import Template

from ascend_compile.files import Json
from ascend_compile.report import Report
from ascend_compile.timing.chips import CURVES
from ascend_compile.viewer.fates import fates
from ascend_compile.viewer.history import Line, Piece
from ascend_compile.viewer.layers import MOST_NODES, Layer, fold_layers, part_of
from ascend_compile.viewer.listing import statement
from ascend_compile.viewer.summary import Miss, fusions, misses


def draw_layers(pieces: Sequence[Piece]) -> list[Json]:
    return [_layer(layer) for layer in fold_layers(pieces) if layer.snapshots[0].launches]


def render(report: Report, pieces: Sequence[Piece], layers: list[Json]) -> str:
    data = {
        **{name: value for name, value in asdict(report).items() if name != "remarks"},
        "timelines": _timelines(report),
        "fusions": [asdict(fusion) for fusion in fusions(report)],
        "misses": [{**asdict(miss), "pieces": _pieces_of(miss, report)} for miss in misses(report)],
        "accepted": [*map(asdict, misses(report, can_be_mended=False))],
        # Most of what a fusion removes is small elementwise kernels, so a price has their spread.
        "price_range": [CURVES["elementwise"].low, CURVES["elementwise"].high],
        "layers": layers,
        "sources": {name: line for piece in pieces for name, line in piece.history.sources.items()},
        "dtype": _dtype(pieces),
        "most_nodes": MOST_NODES,
    }
    html, style, script = (
        (files(__package__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    return Template(html).substitute(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # no text can end the element
    )


def _timelines(report: Report) -> list[Json]:
    """With two, each launch has its counterparts. A generated kernel has the lines that it takes in."""
    lines = {f"triton:{each.kernel}": each.lines for each in report.remarks if each.lines}
    timelines = [asdict(timeline) for timeline in report.timelines]
    others = fates(*(each.bars for each in report.timelines)) if len(timelines) == 2 else ()
    for timeline, counterparts in zip(timelines, others, strict=False):
        for bar, found in zip(timeline["bars"], counterparts, strict=True):
            bar |= {"others": found, "lines": lines.get(bar["name"], ())}
    return timelines


def _pieces_of(miss: Miss, report: Report) -> list[int | None]:
    """A line of the model runs in many pieces, and a rule may miss in only some."""
    same = (miss.rule, miss.reason, miss.source)
    return list({each.piece for each in report.remarks if (each.rule, each.reason, each.source) == same})


def _dtype(pieces: Sequence[Piece]) -> str | None:
    """The commonest among floating-point inputs. Activations count first, as weights may be quantised."""
    inputs = [
        line.type for piece in pieces for line in piece.history.snapshots[0].lines if line.op == "input"
    ]
    floats = [found for text in inputs if (found := re.match(r"(b?)f(16|32|64)\[(T)?", text))]
    names = Counter(f"{each[1]}float{each[2]}" for each in [each for each in floats if each[3]] or floats)
    return next((name for name, _ in names.most_common(1)), None)


def _layer(layer: Layer) -> Json:
    """Views refer to nodes by their place in one table, since most nodes outlive most passes."""
    from ascend_compile.viewer.drawing import draw  # a profile's page needs no Graphviz

    table: dict[str, int] = {}
    nodes: list[Json] = []

    def place(line: Line) -> int:
        if (text := statement(line)) not in table:
            table[text] = len(nodes)
            facts = {
                name: getattr(line, name) for name in ("name", "op", "type", "source", "inputs", "launches")
            }
            nodes.append({**facts, "text": text})
        return table[text]

    first, last = layer.snapshots[0], layer.snapshots[-1]
    kernels = {line.name: line.fusion for line in last.lines if line.fusion}
    launched = {line.name: line.op for line in first.lines if line.launches}
    # One launch that stays the same op was fused by the model's own code.
    ops = {line.fusion["id"]: line.op for line in last.lines if line.fusion and line.launches}
    kernels = {
        name: fusion
        for name, fusion in kernels.items()
        if [launched[each] for each in fusion["covers"] if each in launched] != [ops.get(fusion["id"])]
    }
    covered = {name: fusion for fusion in kernels.values() for name in fusion["covers"]}
    views = {
        view: {
            "nodes": [place(line) for line in shot.lines],
            "launches": shot.launches,
            "fusions": {name: [fusion["id"], fusion["rule"]] for name, fusion in regions.items()},
            "drawing": draw(shot.lines, regions),
        }
        for view, shot, regions in (("before", first, covered), ("after", last, kernels))
    }
    passes = []
    for old, new in itertools.pairwise(layer.snapshots):
        a, b = ([place(line) for line in shot.lines] for shot in (old, new))
        if a != b:
            passes.append({"name": new.name, "stage": new.stage, "rows": _diff(a, b)})
    facts = {
        "part": part_of(first.lines),
        "names": layer.names,
        "tokens": layer.tokens,
        "spans": layer.spans,
        "pieces": sorted(layer.pieces),
    }
    return {**facts, "nodes": nodes, "passes": passes, **views}


def _diff(old: list[int], new: list[int]) -> list[tuple[str, int]]:
    rows = []
    for change, i, j, k, m in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        rows += [(" " if change == "equal" else "-", node) for node in old[i:j]]
        rows += [("+", node) for node in new[k:m] if change != "equal"]
    return rows
