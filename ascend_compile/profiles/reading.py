"""Reads `kernel_details.csv`, whose columns differ between CANN releases and profiler levels."""

import csv
import io
import itertools
import json
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ascend_compile.files import InputError
from ascend_compile.timing.work import kind_of

FILE = "kernel_details.csv"
MOST_BYTES, _MOST_FILES, _DEEPEST = 2 << 30, 64, 4
_COLUMNS = {
    "name": ("name", "op name"),
    "start": ("start time(us)", "task start time(us)"),
    "duration": ("duration(us)", "task duration(us)"),
    "type": ("type", "op type"),
    "wait": ("wait time(us)", "task wait time(us)"),
    "stream": ("stream id",),
    "graph": ("model id",),
    "step": ("step id",),
    "device": ("device_id",),
    "inputs": ("input shapes",),
    "outputs": ("output shapes",),
    "dtypes": ("input data types",),
}
"""Each under torch_npu's name and under msprof's. Only the first three must be there."""
_NO_GRAPH, _ABSENT = "4294967295", ("", "N/A")
_ROWS_BETWEEN_REPORTS, _LONGEST_HEADER = 1 << 14, 1 << 16


class MeasuredKernel(NamedTuple):
    """One kernel at one shape."""

    name: str
    kind: str
    inputs: str
    outputs: str
    dtypes: str


@dataclass
class Profile:
    """One rank's launches, in the order of their starts. Each array has an item for each."""

    name: str
    kernels: list[MeasuredKernel] = field(default_factory=list)
    kernel: "array[int]" = field(default_factory=lambda: array("i"))
    stream: "array[int]" = field(default_factory=lambda: array("i"))
    start: "array[float]" = field(default_factory=lambda: array("d"))
    us: "array[float]" = field(default_factory=lambda: array("d"))
    wait: "array[float]" = field(default_factory=lambda: array("d"))
    graph_streams: set[int] | None = None
    """The streams of replayed graphs, if the file tells. Triton's kernels name no graph, even inside one."""
    steps: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def files_in(path: Path) -> list[Path]:
    patterns = ("*/" * depth + FILE for depth in range(_DEEPEST))
    found = sorted(file for each in patterns for file in path.glob(each)) if path.is_dir() else [path]
    if not found:
        is_raw = any(path.glob("PROF_*")) or any(path.glob("*/PROF_*"))
        how = f"; run torch_npu.profiler.profiler.analyse({str(path)!r}) to make one" * is_raw
        raise InputError(f"{path} holds no {FILE}{how}")
    if len(found) > _MOST_FILES:
        raise InputError(
            f"{path} holds {len(found)} profiles, and the limit is {_MOST_FILES}; name a subfolder"
        )
    for file in found:
        if not file.is_file():
            raise InputError(f"there is no file at {file}")
        if file.stat().st_size > MOST_BYTES:
            raise InputError(f"{file} is larger than {MOST_BYTES >> 30} GiB; profile fewer steps")
    return found


def read_profiles(file: Path, on_progress: Callable[[int], None] = lambda position: None) -> list[Profile]:
    """One for each device in the file. `on_progress` is told how many bytes have been read."""
    name = file.parents[1].name if file.parent.name == "ASCEND_PROFILER_OUTPUT" else str(file)
    try:
        with file.open("rb") as binary:
            profiles = _Reader(name, binary).read(lambda: on_progress(binary.tell()))
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"cannot read {file}: {error}") from error
    return [*map(_in_order, profiles)]


class _Reader:
    """Takes the file as the profiler wrote it, or as a spreadsheet saved it again."""

    def __init__(self, name: str, binary: BinaryIO) -> None:
        encoding = json.detect_encoding(binary.read(4))
        binary.seek(0)
        self._name, text = name, io.TextIOWrapper(binary, encoding, "replace", newline="")
        first = text.readline(_LONGEST_HEADER)
        self._delimiter = max(",;\t", key=first.count)
        self._rows = csv.reader(itertools.chain([first], text), delimiter=self._delimiter, strict=True)
        header = [cell.strip().lower() for cell in next(csv.reader([first], delimiter=self._delimiter), [])]
        self._width = len(header)
        self._at = {
            key: next((header.index(each) for each in names if each in header), -1)
            for key, names in _COLUMNS.items()
        }
        if missing := [_COLUMNS[key][0] for key in ("name", "start", "duration") if self._at[key] < 0]:
            raise ValueError(f"it is no {FILE} of torch_npu's profiler: it has no column {missing[0]!r}")

    def read(self, report: Callable[[], None]) -> list[Profile]:
        at, profiles = self._at, dict[str, Profile]()
        numbers = defaultdict[str, dict[object, int]](dict)
        streams = defaultdict[str, int](itertools.count().__next__)
        for row in self._whole_rows(report):
            if (device := row[at["device"]]) not in profiles:
                profiles[device] = Profile(self._name, graph_streams=set() if at["graph"] >= 0 else None)
            profile, known = profiles[device], numbers[device]
            name, given = _name_of(row[at["name"]], row[at["type"]]), ("inputs", "outputs", "dtypes")
            if (key := (name, row[at["inputs"]], row[at["outputs"]], row[at["dtypes"]])) not in known:
                known[key] = len(profile.kernels)
                texts = ("" if row[at[each]] in _ABSENT else row[at[each]].strip('"') for each in given)
                profile.kernels.append(MeasuredKernel(name, kind_of(name), *texts))
            profile.kernel.append(known[key])
            profile.stream.append(stream := streams[row[at["stream"]]])
            profile.start.append(self._number(row[at["start"]]))
            profile.us.append(self._number(row[at["duration"]]))
            profile.wait.append(-1 if row[at["wait"]] in _ABSENT else self._number(row[at["wait"]]))
            if profile.graph_streams is not None and _names_a_graph(row[at["graph"]]):
                profile.graph_streams.add(stream)
            profile.steps.add(row[at["step"]])
        if not profiles:
            raise ValueError("it lists no kernel; was the server idle while it was profiled?")
        for device, profile in profiles.items():
            profile.name += f", device {device}" * (len(profiles) > 1)
            profile.steps -= {*_ABSENT}
        return [*profiles.values()]

    def _whole_rows(self, report: Callable[[], None]) -> Iterator[list[str]]:
        """Each ends in an empty cell, which stands for every column that the file lacks."""
        try:
            for number, row in enumerate(itertools.islice(self._rows, 1, None)):
                if not number % _ROWS_BETWEEN_REPORTS:
                    report()
                if len(row) < self._width and any(row):
                    raise csv.Error(f"{len(row)} of {self._width} columns")
                if any(row):
                    yield [*row, ""]
        except csv.Error as error:
            raise ValueError(f"it is cut off or damaged at line {self._rows.line_num} ({error})") from error

    def _number(self, text: str) -> float:
        plain = text
        if "," in text:  # a spreadsheet's decimal comma, or its separator of thousands
            is_decimal = text.rfind(",") > text.rfind(".") and text.count(",") == 1
            if is_decimal and self._delimiter == "," and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text.strip()):
                raise ValueError(f"{text!r} at line {self._rows.line_num} could be either of two numbers")
            plain = text.replace(".", "").replace(",", ".") if is_decimal else text.replace(",", "")
        try:
            if 0 <= (number := float(plain)) < math.inf:
                return number
        except ValueError:
            pass
        raise ValueError(f"{text[:40]!r} at line {self._rows.line_num} is no time")


def _names_a_graph(text: str) -> bool:
    return text.isdecimal() and text != _NO_GRAPH  # a spreadsheet writes that number as 4.29E+09


def _name_of(name: str, kernel_type: str) -> str:
    """As the time model spells it. A launch through aclnn is named `api_implementation_type`."""
    if name.startswith("hcom_"):
        return f"Hccl{name[5].upper()}{name[6:].partition('_')[0]}"
    if name.startswith("aclnn"):
        return name.rpartition("_")[2] if kernel_type in _ABSENT else kernel_type
    if "_" in name and name.islower() and kernel_type in (name, *_ABSENT):
        return f"triton:{name}"
    return name if kernel_type in _ABSENT else kernel_type


def _in_order(profile: Profile) -> Profile:
    """Starts count from the first. Where launches never overlap, they follow from the waits.

    A spreadsheet rounds the starts, which have 19 digits, and leaves the waits as they are.
    """
    if any(a > b for a, b in itertools.pairwise(profile.start)):
        order = sorted(range(len(profile.start)), key=profile.start.__getitem__)
        for numbers in profile.kernel, profile.stream:
            numbers[:] = array("i", map(numbers.__getitem__, order))
        for times in profile.start, profile.us, profile.wait:
            times[:] = array("d", map(times.__getitem__, order))
    start, us, first = profile.start, profile.us, profile.start[0]
    is_rounded = all(map(float.is_integer, start)) and not all(map(float.is_integer, us))
    overlaps = not is_rounded and any(
        a + length > b + 1 for a, b, length in zip(start, start[1:], us, strict=False)
    )
    if overlaps or min(profile.wait) < 0:
        profile.start = array("d", (each - first for each in start))
    else:
        profile.start = array("d", _end_to_end(us, profile.wait))
    if is_rounded and len(set(profile.stream)) > 2:
        profile.notes.append(
            "The start times were rounded, so launches on different streams seem not to overlap."
        )
    return profile


def _end_to_end(us: Sequence[float], waits: Sequence[float]) -> Iterator[float]:
    return itertools.accumulate(
        (length + wait for length, wait in zip(us, waits[1:], strict=False)), initial=0.0
    )
