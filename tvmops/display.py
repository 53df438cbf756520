"""Tables, text and progress for a terminal."""

import contextlib
import copy
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import IO

from rich import box, progress
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Column, Table

WIDTH = 100  # of output that is piped or saved
_GAP = 2  # between columns
_LONGEST_WORD = 40  # a longer one, such as a path, is no number and may be folded


def show(*parts: RenderableType, file: IO[str] | None = None) -> None:
    """A string is never broken, since it may hold a command to copy."""
    console = Console(file=file, markup=False, highlight=False, emoji=False)
    room = console.width if console.is_terminal else WIDTH
    for part in parts:
        shown, console.width = _fitted(part, room) if isinstance(part, Table) else (part, room)
        console.print(shown, soft_wrap=isinstance(part, str))


def _fitted(table: Table, room: int) -> tuple[Table, int]:
    """Less its empty columns, and the width it needs. It overflows rather than cut a number."""
    columns = [
        column
        for column in table.columns
        if not table.rows or any(str(cell) not in ("", "-") for cell in column.cells)
    ]
    gaps = _GAP * (len(columns) - 1)
    widths = _widths(columns, room - gaps)
    fitted = copy.copy(table)
    if sum(widths) + gaps > room:  # the last resort is one space between columns
        fitted.padding, gaps = 0, len(columns) - 1
    fitted.columns = [
        replace(
            column,
            header=_wrapped(column.header, width),
            _cells=[_wrapped(cell, width, indent="  ") for cell in column.cells],
            _index=index,
        )
        for index, (column, width) in enumerate(zip(columns, widths, strict=True))
    ]
    return fitted, max(room, sum(widths) + gaps)


def _widths(columns: list[Column], room: int) -> list[int]:
    """Headings wrap first, then text, and only then are overlong words folded."""

    def longest(cells: Iterable[object], separator: str | None) -> int:
        return max((cell_len(each) for c in cells for each in str(c).split(separator)), default=0)

    def narrowings(column: Column) -> list[int]:
        is_broken = "\n" in str(column.header)  # by its author, who knows best where
        heading = longest([column.header], "\n" if is_broken else None)
        lines = max(longest(column.cells, "\n"), heading)
        words = lines if column.no_wrap else longest([column.header, *column.cells], None)
        whole = max(lines, longest([column.header], "\n"))
        return [whole, lines, words, min(words, _LONGEST_WORD)]

    if not columns:
        return []
    widths, *stages = map(list, zip(*map(narrowings, columns), strict=True))
    for floors in stages:
        while sum(widths) > room and widths != floors:
            loose = (index for index, floor in enumerate(floors) if widths[index] > floor)
            widths[max(loose, key=widths.__getitem__)] -= 1
    return widths


def _wrapped(cell: RenderableType, width: int, indent: str = "") -> RenderableType:
    """The indent tells the rest of a cell from the next row."""
    if max(map(cell_len, str(cell).split("\n"))) <= width:
        return cell
    has_room = all(len(indent + word) <= width for word in str(cell).split())
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent=indent * has_room, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, str(cell).split("\n")))


def new_table(text: list[str], numbers: list[str]) -> Table:
    """Columns of text, then columns of numbers."""
    columns = [Column(name, overflow="fold") for name in text]
    columns += [Column(name, justify="right", no_wrap=True) for name in numbers]
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )


def spell_us(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:,.0f}" if microseconds >= 1000 else f"{microseconds:.1f}"


def spell_speedup(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """On stderr. Where that is no terminal, a line whenever the subject changes."""
    console = Console(stderr=True)
    columns = (
        progress.BarColumn(20),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    # Seldom redrawn: drawing takes a core from whatever is being timed.
    bar = progress.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=1,
        disable=not console.is_terminal,
    )
    task, subjects = bar.add_task("", total=1), [""]

    def report(done: float, doing: str) -> None:
        bar.update(task, completed=done, description=doing)
        subject = doing.partition(":")[0]
        if not console.is_terminal and subject != subjects[-1]:
            print(f"[{done:4.0%}] {doing}", file=sys.stderr)
        subjects[-1] = subject

    with bar:
        yield report
