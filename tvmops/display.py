"""Tables, text and progress for a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import IO

from rich import box, progress
from rich.console import Console, RenderableType
from rich.table import Column, Table

_PIPED_WIDTH = 240  # so that a saved table has one line for each row


def show(*parts: RenderableType, file: IO[str] | None = None) -> None:
    console = Console(file=file, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, str))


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
