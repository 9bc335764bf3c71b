"""The errors of capture and replay, and the model's line that they name."""

import re
import traceback
from pathlib import Path

_NOT_THE_MODEL = (
    str(Path(__file__).parents[1]),
    "/torch/",
    "/torch_npu/",
    "/triton/runtime/",
    "/contextlib.py",
    "<",
)
_MOST_CAUSES, _LONGEST_GIST = 3, 600


class CaptureError(RuntimeError):
    """The code cannot be captured."""


class NoMoreGraphs(CaptureError):
    """The device would not begin a capture, so no other way to capture the same forward can help."""


class StaleGraphError(RuntimeError):
    """A replay would read memory that is no longer its input."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or repr(error)


def gist(error: BaseException) -> str:
    """For a report. A compiler's message starts with a banner or a place, and has the cause further down."""
    lines = [line.strip(" -=*") for line in str(error).splitlines() if re.search(r"[^\W\d_]", line)]
    causes = [line for line in lines[1:] if re.search(r"error\b|exception", line, re.IGNORECASE)]
    return ": ".join(dict.fromkeys([*lines[:1], *causes[:_MOST_CAUSES]]))[:_LONGEST_GIST] or repr(error)


def is_plumbing(path: str) -> bool:
    """Whether a file is ours, torch's or Python's, and so says nothing about the model."""
    return any(part in path for part in _NOT_THE_MODEL)


def model_line(error: BaseException | None = None) -> str:
    """The innermost line of model code on the stack, or in `error`'s traceback."""
    frames = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack()
    for frame in reversed(frames):
        if not is_plumbing(frame.filename):
            return f"{Path(frame.filename).name}:{frame.lineno}"
    return "an unknown line"
