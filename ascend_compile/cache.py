"""Stored compilations: one JSON file each, named by everything that went into it.

Nothing that goes wrong here is an error. It costs a compilation and a warning.
"""

import dataclasses
import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ascend_compile.files import InputError, as_type, read_versioned, write_atomically
from ascend_compile.report import CacheStatus, Timing

logger = logging.getLogger(__name__)

FORMAT = 1
T = TypeVar("T")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@functools.cache
def source_digest(code: Path = Path(__file__).parent) -> str:
    """A digest of one module or of a whole package, which is ours by default."""
    files = [code] if code.is_file() else sorted(code.rglob("*"))
    return digest(
        [
            hashlib.sha256(path.read_bytes()).hexdigest()
            for path in files
            if path.suffix in (".py", ".c", ".h")
        ]
    )


class Cache:
    """One folder of stored compilations and self-check verdicts."""

    def __init__(self, folder: Path, subject: str, context: Mapping[str, object]) -> None:
        """A miss is explained by comparing with the last compilation of the same `subject`, such as a model.

        `context` is whatever shapes the graph, such as the model's config. It only serves that explanation.
        """
        self._folder = folder
        self._history = folder / f"last-{digest(subject)[:32]}.json"
        self._context = json.loads(json.dumps(context, default=str))
        self._last = self._read_history()
        self._recorded: object = None
        self._writable = True
        self.status = CacheStatus("off", "nothing was compiled")

    def load(self, graph: str, factors: Mapping[str, object], decode: Callable[[Any], T]) -> T | None:
        key = digest([FORMAT, graph, factors])
        path, result, reason = self._folder / f"{key}.json", None, None
        try:
            entry = json.loads(path.read_bytes())
            if entry["digest"] != digest([key, entry["compilation"]]):
                raise ValueError("its content does not match its name")
            result = decode(entry["compilation"])
        except (FileNotFoundError, NotADirectoryError):
            reason = self._explain(factors)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            logger.warning("Compiling again, because cache entry %s cannot be used: %r", path, error)
            reason = "a cache entry was damaged"
        if self.status.status != "miss":
            self.status = CacheStatus("hit") if reason is None else CacheStatus("miss", reason)
        self._remember(factors)
        return result

    def store(self, graph: str, factors: Mapping[str, object], compilation: object) -> None:
        key = digest([FORMAT, graph, factors])
        entry = {"format": FORMAT, "digest": digest([key, compilation]), "compilation": compilation}
        self._write(self._folder / f"{key}.json", entry)

    def load_timings(self, key: str) -> list[Timing] | None:
        """What an earlier self-check measured of a kernel that gave right results; None if there was none."""
        return self._load_verdict(key, "timings", list[Timing])

    def store_timings(self, key: str, timings: list[Timing]) -> None:
        content = {"format": FORMAT, "timings": list(map(dataclasses.asdict, timings))}
        self._write(self._folder / f"verdict-{key}.json", content)

    def has_passed(self, key: str) -> bool:
        """Whether an earlier self-check found right results."""
        return bool(self._load_verdict(key, "passed", bool))

    def store_pass(self, key: str) -> None:
        self._write(self._folder / f"verdict-{key}.json", {"format": FORMAT, "passed": True})

    def load_fault(self, key: str) -> str | None:
        """How a kernel stopped an earlier start, if it did."""
        fault = self._load_verdict(key, "fault", str)
        return (
            fault
            and f"{fault}, at an earlier start. Delete {self._folder / f'verdict-{key}.json'} to try it again"
        )

    def store_fault(self, key: str, fault: str) -> None:
        self._write(self._folder / f"verdict-{key}.json", {"format": FORMAT, "fault": fault})

    def _load_verdict(self, key: str, field: str, kind: type[T]) -> T | None:
        if not os.path.exists(path := self._folder / f"verdict-{key}.json"):  # noqa: PTH110  (never raises)
            return None
        try:
            return as_type(kind, read_versioned(path, "verdict", FORMAT).get(field), str(path))
        except InputError as error:
            logger.warning("Checking a kernel again, because %s", error)
            return None

    def _remember(self, factors: Mapping[str, object]) -> None:
        record = {"format": FORMAT, "factors": factors, "context": self._context}
        if record not in (self._last, self._recorded):
            self._recorded = record
            self._write(self._history, record)

    def _write(self, path: Path, content: object) -> None:
        try:
            if self._writable:
                write_atomically(path, json.dumps(content))
        except OSError as error:
            self._writable = False
            logger.warning(
                "The compile cache in %s cannot be written, so the next start compiles again: %s",
                self._folder,
                error,
            )

    def _read_history(self) -> Any:
        try:
            last = json.loads(self._history.read_bytes())
            return {**last, "factors": dict(last["factors"]), "context": dict(last["context"])}
        except (OSError, ValueError, LookupError, TypeError):
            return None  # a miss then says that there is nothing to compare with

    def _explain(self, factors: Mapping[str, object]) -> str:
        if self._last is None:
            return "no earlier compilation of this model is on record"
        for then, now in (self._last["factors"], factors), (self._last["context"], self._context):
            if changed := sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
                return f"{', '.join(changed)} changed"
        return "the graph changed"
