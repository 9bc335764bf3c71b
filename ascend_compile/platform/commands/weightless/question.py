"""What `estimate` and `dump` ask of an engine, and what it says of itself. Neither needs vLLM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ascend_compile.report import Setting


@dataclass(frozen=True)
class Question:
    """Which decode steps to count, and how."""

    chip: str
    requests: Sequence[int]
    context: int
    runs_all_layers: bool = False
    dump_dir: Path | None = None
    prompt: int = 0
    """The tokens of a prompt that each step also holds."""
    scheme: str | None = None
    """How the model is quantised, where its folder does not say."""
    factors: Mapping[str, float] = field(default_factory=dict)
    """What a profile says of the device, as in `Chip.factors`."""
    wants_sources: bool = False
    """Whether the trace is to have each launch's line, which is slow."""


@dataclass(frozen=True)
class Deployment:
    """The model and the flags, as the engine took them."""

    versions: dict[str, str]
    layers: int
    layers_run: int
    ranks: int
    tokens_per_request: int
    cudagraph_mode: str
    level: int
    weights_gib: float
    ignored: list[Setting]
