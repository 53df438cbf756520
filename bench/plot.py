"""Charts as a picture."""

import io
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tvmops.bench.views.chart import Bar, Chart

_MOST_LABELS = 200  # in a chart; a longer one is cut into several
_WIDTH_INCHES, _BAR_INCHES, _FRAME_INCHES = 11, 0.125, 1.1
_ROOM_FOR_TEXT = 0.35  # beside the longest bar, as a share of the bars' range
_KEYS_IN_A_LINE = 3
_PALE = 0.4
_STYLE: Any = {"font.size": 8, "text.parse_math": False, "svg.fonttype": "none"}


def draw(title: str, charts: list[Chart], path: Path) -> bytes:
    """In the format that the path's suffix names."""
    charts = [part for chart in charts for part in chart.in_parts(_MOST_LABELS)]
    columns = 2 if len(charts) > 4 else 1
    lines = [charts[start : start + columns] for start in range(0, len(charts), columns)]
    heights = [max(map(_inches, line)) for line in lines] or [_FRAME_INCHES]
    with matplotlib.rc_context(_STYLE):
        size = _WIDTH_INCHES * columns**0.6, sum(heights)
        figure = Figure(size, dpi=min(110, 30_000 / sum(heights)), layout="constrained")
        figure.suptitle(title, fontweight="bold")
        grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
        for position, chart in enumerate(charts):
            _draw_bars(figure.add_subplot(grid[position]), chart)
        picture = io.BytesIO()
        figure.savefig(picture, format=path.suffix[1:].lower())
    return picture.getvalue()


def _inches(chart: Chart) -> float:
    return _FRAME_INCHES + _BAR_INCHES * len(chart.labels) * (len(chart.series) + 0.5)


def _draw_bars(axes: Any, chart: Chart) -> None:
    """Speed-ups grow from 1, so that losses point left."""
    values = [bar.value for bars in chart.series.values() for bar in bars if bar.value] or [1]
    base = min(values) / 2 if chart.are_times else 1
    thickness, keys = 1 / (len(chart.series) + 0.5), []
    for rank, (name, bars) in enumerate(chart.series.items()):
        colour, offset = f"C{rank}", (rank - (len(chart.series) - 1) / 2) * thickness
        keys.append(Patch(color=colour, label=name))
        for line, bar in enumerate(bars):
            _draw_bar(axes, bar, base, line + offset, thickness, colour)
    if any(bar.is_unused for bars in chart.series.values() for bar in bars):
        keys.append(Patch(color="grey", alpha=_PALE, label="pale: mode auto falls back"))

    left = base if chart.are_times else min(*values, 1) / 1.2
    right = max(*values, 1.25 * base)
    _draw_axis(axes, left, right * (right / left) ** _ROOM_FOR_TEXT, chart.are_times)
    axes.set_ylim(len(chart.labels) - 0.5, -0.5)
    axes.set_yticks(range(len(chart.labels)), chart.labels)
    axes.axvline(base, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title(chart.title, pad=10 + 12 * math.ceil(len(keys) / _KEYS_IN_A_LINE))
    axes.legend(
        handles=keys,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=_KEYS_IN_A_LINE,
        frameon=False,
        borderpad=0,
    )


def _draw_bar(
    axes: Any, bar: Bar, base: float, place: float, thickness: float, colour: str
) -> None:
    value = bar.value or base
    axes.barh(
        place, value - base, thickness, base, color=colour, alpha=_PALE if bar.is_unused else 1
    )
    if bar.quartiles:
        axes.plot(bar.quartiles, [place, place], color="black", linewidth=1)
    end = max(base, value, *(bar.quartiles or ()))
    figure = axes.text(end, place, f" {bar.text}", va="center", fontsize=7)
    if bar.note:
        axes.annotate(
            f"  {bar.note}", (1, 0.5), xycoords=figure, va="center", fontsize=7, color="dimgrey"
        )


def _draw_axis(axes: Any, left: float, right: float, are_times: bool) -> None:
    """A logarithmic axis has no ticks of its own within a narrow range."""
    axes.set_xscale("log")
    axes.set_xlim(left, right)
    decades = math.log10(right / left)
    if decades < 0.7:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(8, steps=[1, 2, 2.5, 5, 10]))
    else:
        multiples = (1, 2, 3, 5) if decades < 2 else (1, 3) if decades < 4 else (1,)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=multiples, numticks=99))
    axes.xaxis.set_major_formatter("{x:,.10g}" if are_times else "{x:g}x")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.grid(axis="x", color="0.92")
    axes.set_axisbelow(True)
    axes.set_xlabel("Time, µs" if are_times else "Speed-up: the framework's time over this one's")
