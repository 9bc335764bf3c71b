"""Replaces something of vLLM's, vllm-ascend's or torch's, where no hook would do.

Each replacement is a function under `@patch`, so a search for that word lists every patch with its reason.
"""

import contextlib
import operator
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Patch:
    """One replacement, and the place that it takes."""

    target: str
    """`module:attribute`, or `:attribute` for an attribute of one object."""
    reason: str
    replace: Callable[..., Any]
    """Takes any context that `apply` is given and then the original, and returns what takes its place."""

    def locate(self, instance: object = None) -> tuple[object, str]:
        module, _, path = self.target.partition(":")
        root = pkgutil.resolve_name(module) if module else instance
        parents, _, name = path.rpartition(".")
        return operator.attrgetter(parents)(root) if parents else root, name


def patch(target: str, reason: str) -> Callable[[Callable[..., object]], Patch]:
    return lambda replace: Patch(target, reason, replace)


def apply(patches: Sequence[Patch], *context: object, to: object = None) -> None:
    """A patch that has no context serves every engine of the process, and so is applied only once."""
    for each in patches:
        owner, name = each.locate(to)
        original = getattr(owner, name)
        if context or getattr(original, "ascend_compile_patch", None) != each:
            replacement = each.replace(*context, original)
            if not context:
                replacement.ascend_compile_patch = each
            setattr(owner, name, replacement)


@contextlib.contextmanager
def applied(patches: Sequence[Patch], *context: object, to: object = None) -> Iterator[None]:
    """Applies the patches for the length of a `with` block."""
    places = [each.locate(to) for each in patches]
    originals = [getattr(*place) for place in places]
    try:
        apply(patches, *context, to=to)
        yield
    finally:
        for place, original in zip(places, originals, strict=True):
            setattr(*place, original)


def incompatibility(patches: Sequence[Patch]) -> str | None:
    """Says which target is missing, if the patches cannot all be applied."""
    for each in patches:
        try:
            getattr(*each.locate())
        except (ImportError, AttributeError) as error:
            return f"it patches {each.target}, and {error}"
    return None
