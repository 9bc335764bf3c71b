"""Cuts graphs into layers, and folds the identical ones."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ascend_compile.viewer.history import GraphSnapshot, Line, Piece

MOST_NODES = 600
"""A larger layer is listed, and not drawn."""
_PARTS = {
    "embedding": r"^embedding$",
    "experts": r"moe|expert|grouped_matmul",
    "attention": r"attention|attn|rope|rotary|cache|mla|gdn|mamba|indexer",
    "MLP": r"glu|silu|gelu|activation",
}


@dataclass
class Layer:
    """One kind of layer, as the page draws it."""

    names: list[str]
    """One for each time that it occurs."""
    snapshots: list[GraphSnapshot]
    tokens: tuple[int, int] | None
    spans: list[str]
    """The model's layers that its first occurrence has nodes of."""
    pieces: set[int] = field(default_factory=set)


def fold_layers(pieces: Sequence[Piece]) -> list[Layer]:
    """The distinct layers of these pieces, first those in which we save the most launches."""
    layers: dict[object, Layer] = {}
    for piece in pieces:
        for name, snapshots in _cut(piece):
            ends = (line for shot in (snapshots[0], snapshots[-1]) for line in shot.lines)
            look = tuple((line.op, line.type, line.source) for line in ends if line.op != "output")
            spans = list(dict.fromkeys(line.layer for line in snapshots[0].lines if line.layer))
            layer = layers.setdefault((look, piece.tokens), Layer([], snapshots, piece.tokens, spans))
            layer.names.append(name)
            layer.pieces.add(piece.number)

    def saved(layer: Layer) -> tuple[int, int]:
        return len(layer.names) * (layer.snapshots[0].launches - layer.snapshots[-1].launches), len(
            layer.names
        )

    return sorted(layers.values(), key=saved, reverse=True)


def part_of(lines: Sequence[Line]) -> str:
    """Names a layer's nodes after the parts of a model that their ops speak of, or else after those ops."""
    ops = [line.op.rpartition(".")[2].removeprefix("npu_") for line in lines if line.launches]
    found = (next((part for part, sign in _PARTS.items() if re.search(sign, op)), None) for op in ops)
    parts = [*filter(None, dict.fromkeys(found))]
    parts = [part for part in parts if part != "MLP" or "experts" not in parts]
    return ", then ".join(parts) or ", ".join([*dict.fromkeys(ops)][:2])


def _cut(piece: Piece) -> Iterator[tuple[str, list[GraphSnapshot]]]:
    snapshots = piece.history.snapshots
    labels = dict.fromkeys(line.layer for line in snapshots[0].lines if line.op not in ("input", "output"))
    # Between two attention calls lie the end of one layer and the start of the next.
    if len(labels.keys() - {None}) <= 2:
        yield f"piece {piece.number}", snapshots
        return
    parts = [_by_layer(shot.lines) for shot in snapshots]
    for label in labels:
        shots = [
            shot._replace(lines=part.get(label, [])) for shot, part in zip(snapshots, parts, strict=True)
        ]
        yield f"piece {piece.number}, {label or 'outside the layers'}", shots


def _by_layer(lines: list[Line]) -> dict[str | None, list[Line]]:
    """Each layer's nodes, after an input for each value that it takes from elsewhere."""
    known = {line.name: line for line in lines}
    own: dict[str | None, list[Line]] = {}
    for line in lines:
        if line.op not in ("input", "output"):
            own.setdefault(line.layer, []).append(line)
    for part in own.values():
        inside = {line.name for line in part}
        taken = dict.fromkeys(name for line in part for name in line.inputs if name not in inside)
        part[:0] = [Line(name, "input", "", [], known[name].type, 0) for name in taken]
    return own
