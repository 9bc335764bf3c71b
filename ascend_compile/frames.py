"""Finds the model's line behind a launch, even in code that torch.fx wrote."""

import re
import traceback
from pathlib import PurePath
from types import FrameType

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_WRAPPERS = re.compile(r"/torch/|/vllm/(ir|compilation|model_executor/custom_op)|/ascend_compile/")


def is_generated(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<eval_with_key>")


def traced_line(frame: FrameType) -> str | None:
    """As `file.py:12`, for the node that a graph's generated code is running."""
    module = frame.f_locals.get("self")
    if not (numbers := getattr(module, "_lineno_map", None)):
        return None
    if (key := f"_lines_of_{frame.f_code.co_filename}") not in vars(module):
        vars(module)[key] = [_line_of(node.meta) for node in vars(module)["_graph"].nodes], {}
    lines, found = vars(module)[key]
    if frame.f_lasti not in found:  # Python counts a line from the function's start, and these are long
        number = numbers.get(frame.f_lineno - frame.f_code.co_firstlineno)
        found[frame.f_lasti] = lines[number] if number is not None and number < len(lines) else None
    line: str | None = found[frame.f_lasti]
    return line


def vllms_line() -> str | None:
    """The innermost line of vLLM's or vllm-ascend's that this thread is running, or has compiled."""
    for frame, number in traceback.walk_stack(None):
        if is_generated(frame) and (line := traced_line(frame)):
            return line
        if "/vllm" in (path := frame.f_code.co_filename) and not _WRAPPERS.search(path):
            return "/".join(PurePath(path).parts[-2:]) + f":{number}"
    return None


def _line_of(meta: dict[str, object]) -> str | None:
    """Our graphs keep it among a node's facts, and Dynamo's in a stack trace."""
    frames = [each for each in _FRAME.findall(str(meta.get("stack_trace"))) if not _WRAPPERS.search(each[0])]
    traced = f"{PurePath(frames[-1][0]).name}:{frames[-1][1]}" if frames else None
    return getattr(meta.get("ascend_compile"), "source", None) or traced
