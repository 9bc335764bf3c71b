"""Tables on the standard output, and progress on the standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence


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


@contextlib.contextmanager
def progress_bar(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes how much of `total` is done. Only a terminal shows anything."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
        task = display.add_task(doing, total=total)
        yield lambda done: display.update(task, completed=done)


def print_table(rows: Iterable[Sequence[object]], text: Collection[int] = (0,)) -> None:
    """The columns in `text` are aligned to the left, and the rest as numbers. No line is wrapped."""
    from rich.console import Console
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(str, row))
    for i, column in enumerate(table.columns):
        column.justify = "left" if i in text else "right"
    console = Console(width=10_000, markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        console.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")
