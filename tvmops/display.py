"""Tables and text for a terminal."""

from typing import IO

from rich import box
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
