"""Reads a table of batch sizes and their counts.

Two columns of numbers could as well be swapped, cumulative, or a log of steps. So only names decide.
"""

import contextlib
import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ascend_compile.files import InputError

_DELIMITERS = ",;\t| "
# A column's name is compared in lower case, without spaces and marks.
_SIZE = re.compile(r"(batch)?sizes?(intokens|tokens)?|(batch|num|unpadded)?tokens|批次?大小|批量大小")
_COUNT = re.compile(r"counts?|freq(uency)?|occurrences|次数|频次|频数|计数")
_CUMULATIVE = re.compile(r"le|bucket|upperbound|cum(ulative|sum).*|累[计积].*")
_INDEX = re.compile(r"step|iter(ation)?|.*(id|idx|index)|step(no|num|number)|.*(time|date).*|ts|序号|时间")
_WANTED = "a row for each batch size, under the header batch_size,count"

_NUMBER = re.compile(r"\+?(\d+)(?:[.,]0{1,2}|\.0{4,})?")
_SCIENTIFIC = re.compile(r"\d(\.\d+)?[eE]\+?[01]?\d")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[, '\N{RIGHT SINGLE QUOTATION MARK}]\d{3})+")
_ONLY_NUMBERS = re.compile(r"\W*\d[\d\W]*")
# A comment, a sum or a ruled line, but not a spreadsheet's error such as #REF!
_NOT_DATA = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$|#+$)|(grand )?total\b|[合总]计|[-=+:`]{3,}$", re.IGNORECASE)
_FROM_UNIQ = re.compile(r"(?=[ \d]{6}\d ) *(\d+) (\d+)")
"""GNU's `uniq -c` puts the count in the first seven columns, aligned right."""


@dataclass(frozen=True)
class _Header:
    """What a table's first row says of the others."""

    delimiter: str
    width: int
    size: int
    count: int


def read_counts(text: str) -> Counter[int]:
    """How many steps had each batch size."""
    lines = unicodedata.normalize("NFKC", text).splitlines()
    steps: Counter[int] = Counter()
    counted = [_FROM_UNIQ.fullmatch(line) for line in lines if line]
    if all(counted) and any(line.startswith(" ") for line in lines):
        for match in filter(None, counted):
            steps[int(match[2])] += int(match[1])
        return steps
    for size, count in _rows(lines):
        steps[size] += count
    return steps


def _rows(lines: Sequence[str]) -> Iterator[tuple[int, int]]:
    header, title = None, ""
    for number, line in enumerate(lines, 1):
        is_numbers = _ONLY_NUMBERS.fullmatch(line)
        if not is_numbers and (found := _header(line)):
            header = found
        elif header:
            yield from _row(header, line, number)
        elif is_numbers and len(re.findall(r"\d+", line)) > 1 and not re.search(r"\d[-/:]\d", line):
            raise InputError(_why_unreadable(title, number))
        elif re.search(r"\w", line) and not is_numbers:
            title = line
    if not header and any(map(str.strip, lines)):
        raise InputError(_why_unreadable(next(filter(str.strip, lines)), None))


def _header(line: str) -> _Header | None:
    for delimiter in _DELIMITERS:
        names = _names(line, delimiter)
        sizes, counts = ([i for i, x in enumerate(names) if kind.fullmatch(x)] for kind in (_SIZE, _COUNT))
        if len(sizes) == len(counts) == 1:
            return _Header(delimiter, len(names), *sizes, *counts)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    line = line.strip() if delimiter == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _names(line: str, delimiter: str) -> list[str]:
    with contextlib.suppress(csv.Error):  # a line that is too long for a cell is no header
        return [re.sub(r"[\W_]", "", cell.lower()) for cell in _cells(line, delimiter)]
    return []


def _row(header: _Header, line: str, number: int) -> Iterator[tuple[int, int]]:
    cells = _cells(line, header.delimiter)
    if not any(cells) or _NOT_DATA.match(next(filter(None, cells))):
        return
    if any(cells[header.width :]):
        raise InputError(
            f"line {number} has more cells than the table has columns; quote or drop thousands separators"
        )
    size, count = (_whole_number("".join(cells[i : i + 1]), number) for i in (header.size, header.count))
    if not size:
        raise InputError(f"line {number}: a batch has at least 1 token, not 0")
    yield size, count


def _why_unreadable(title: str, first_row: int | None) -> str:
    """`title` is the line that would be the header."""
    names = max((_names(title, delimiter) for delimiter in _DELIMITERS[:-1]), key=len)
    names = names if len(names) > 1 else [*names, *_names(title, " ")]
    if not title or _ONLY_NUMBERS.fullmatch(title):
        cause = f"no header before line {first_row or 1} says which numbers are sizes and which are counts"
    elif "\N{REPLACEMENT CHARACTER}" in title:
        cause = "its header is not UTF-8 or UTF-16 text"
    elif any(map(_CUMULATIVE.fullmatch, names)):
        cause = "it looks like a histogram's cumulative buckets, which are read only from the /metrics page"
    elif any(map(_INDEX.fullmatch, names)) and not any(map(_COUNT.fullmatch, names)):
        cause = "it looks like a log with a row for each step"
    else:
        cause = f"{title[:80]!r} does not name one column of sizes and one of counts"
    return f"{cause}. Give {_WANTED}"


def _whole_number(cell: str, line: int) -> int:
    if match := _NUMBER.fullmatch(cell):
        return int(match[1])
    if _SCIENTIFIC.fullmatch(cell) and float(cell).is_integer():
        return int(float(cell))
    if _GROUPED.fullmatch(cell):
        return int(re.sub(r"\D", "", cell))
    raise InputError(f"line {line}: {cell!r} is not a whole number; write it with digits only")
