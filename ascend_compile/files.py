"""Where our files go, and how they get there whole."""

import dataclasses
import json
import math
import os
import types
import typing
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

Json = dict[str, Any]
"""A JSON object that we store or print."""
_MAX_BYTES = 64 << 20


class InputError(ValueError):
    """Something that a user gave us cannot be used. The message says why, and needs no traceback."""


class NeedsReplicas(InputError):
    """An engine with data parallelism starts only together with its other replicas."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.count = count


def user_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ascend_compile"


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the new one, even if this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_versioned(path: Path, kind: str, newest: int) -> Json:
    """One of our JSON files, in format `newest` or an earlier one."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        data = json.loads(content)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read the {kind} {path}: {error}") from error
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise InputError(f"{path} is not a {kind} of ours: it has no format number")
    if data["format"] > newest:
        raise InputError(
            f"{path} is in format {data['format']}, and this release reads up to {newest}; "
            "upgrade ascend-compile"
        )
    return data


def as_type(kind: object, value: Any, name: str) -> Any:
    """Parsed JSON as the annotated type `kind`, or an InputError that names the field that does not fit.

    A dataclass ignores fields that it does not know, since a later release may add some within one format.
    """
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None and type(None) in members else as_type(members[0], value, name)
    if origin in (list, Sequence) and isinstance(value, list):
        return [as_type(members[0], item, f"{name}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: as_type(members[1], item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        known = {field.name: field.type for field in dataclasses.fields(kind) if field.name in value}
        try:
            return kind(**{key: as_type(each, value[key], f"{name}.{key}") for key, each in known.items()})
        except TypeError as error:
            raise InputError(f"{name} lacks a field: {error}") from error
    is_number = kind is float and type(value) in (int, float) and abs(value) < math.inf
    if (
        kind is object
        or is_number
        or (origin is Literal and value in members)
        or (type(value) is kind and kind is not float)
    ):
        return value
    raise InputError(f"{name} cannot be {str(value)[:40]!r}, a {type(value).__name__}")
