"""Charts as a picture."""

import io
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure

from tvmops.bench.views.chart import Chart

_MOST_LABELS = 200  # in a chart; a longer one is cut into several
_WIDTH_INCHES, _BAR_INCHES, _FRAME_INCHES = 11, 0.125, 1.1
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
    left = base if chart.are_times else min(*values, 1) / 1.2
    thickness = 1 / (len(chart.series) + 0.5)
    for rank, (name, bars) in enumerate(chart.series.items()):
        places = [
            line + (rank - (len(chart.series) - 1) / 2) * thickness for line in range(len(bars))
        ]
        lengths = [(bar.value or base) - base for bar in bars]
        axes.barh(places, lengths, thickness, base, label=name)
        for place, bar in zip(places, bars, strict=True):
            if bar.quartiles:
                axes.plot(bar.quartiles, [place, place], color="black", linewidth=1)
            end = max(base, bar.value or base, *(bar.quartiles or ()))
            axes.text(end, place, f" {bar.text}", va="center", fontsize=7)
    axes.set_xscale("log", base=10 if chart.are_times else 2)
    right = max(*values, 1)
    axes.set_xlim(left, right * math.pow(right / left, 0.2))
    axes.set_ylim(len(chart.labels) - 0.5, -0.5)
    axes.set_yticks(range(len(chart.labels)), chart.labels)
    axes.xaxis.set_major_formatter("{x:g}" if chart.are_times else "{x:g}x")
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.set_xlabel("µs" if chart.are_times else "The framework's time over this one's")
    axes.axvline(base, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title(chart.title, pad=20)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, borderpad=0)
