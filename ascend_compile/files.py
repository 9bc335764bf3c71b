"""Where our files go, and how they get there whole."""

import json
import os
import uuid
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """Something that a user gave us cannot be used. The message says why, and needs no traceback."""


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


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """One of our JSON files, in format `newest` or an earlier one."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {kind} {path}: {error}") from error
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise InputError(f"{path} is not a {kind} of ours: it has no format number")
    if data["format"] > newest:
        raise InputError(
            f"{path} is in format {data['format']}, and this release reads up to {newest}; "
            "upgrade ascend-compile"
        )
    return data
