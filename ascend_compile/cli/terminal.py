"""Tables on the standard output, and progress on the standard error."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any


@contextlib.contextmanager
def progress(doing: str) -> Iterator[None]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console, start = Console(stderr=True), time.monotonic()
    if not console.is_terminal:
        print(f"{doing} ...", file=sys.stderr, flush=True)
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as display:
        display.add_task(doing)
        yield
    print(f"{doing}: {time.monotonic() - start:.0f} s", file=sys.stderr)


def print_table(rows: Iterable[Sequence[Any]]) -> None:
    """The first column is text, and the rest are aligned as numbers."""
    cells = [[str(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *values in cells:
        print(name.ljust(first), *map(str.rjust, values, widths), sep="  ")
