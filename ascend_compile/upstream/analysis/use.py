"""One use of vLLM by a plugin, and how it fares in one release."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Grade = Literal["breaking", "review"]
Kind = Literal["import", "string", "attribute", "call", "override", "abstract", "patch"]
NO_BASE = "the method that it overrides is gone"


class Place(NamedTuple):
    """The same in every release."""

    file: str
    line: int
    column: int
    kind: Kind
    name: str


@dataclass
class Use:
    """What one release makes of one place where the plugin uses vLLM."""

    form: str | None
    """A path or a signature; None if vLLM does not have it."""
    problems: dict[str, Grade] = field(default_factory=dict)
    stands_alone: bool = False
    """Whether its problems are certain even if no earlier release shows that it once worked."""
    siblings: frozenset[str] = frozenset()
    """The names beside it, of which a new one may be its new name."""
    binding: tuple[str, ...] = ()
    """The parameters that a call's positional arguments go to."""
    source: str | None = None
    """Of the function that the plugin replaces."""
    logic: str | None = None
    """The same without its signature, docstring, comments or layout."""
