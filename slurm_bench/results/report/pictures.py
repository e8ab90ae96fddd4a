"""Draw the charts of a Markdown report as PNG files. matplotlib does this without a browser."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from slurm_bench import markup
from slurm_bench.metrics.table import METRICS
from slurm_bench.results import frames
from slurm_bench.results.frontier import non_dominated
from slurm_bench.results.plotting import history_plot, plots
from slurm_bench.results.plotting.trace_styles import PALETTE, StyledSeries, style_series
from slurm_bench.results.report import captions
from slurm_bench.results.report.model import Charts, FrontierCharts, HistoryChart
from slurm_bench.results.result import Result
from slurm_bench.results.workloads import WorkloadGroup

_DASHES = {
    "solid": "-",
    "dash": (0, (4, 2)),
    "dot": (0, (1, 1.5)),
    "dashdot": (0, (4, 1.5, 1, 1.5)),
    "longdash": (0, (8, 2)),
    "longdashdot": (0, (8, 1.5, 1, 1.5)),
}
_MARKERS = {
    "circle": "o",
    "square": "s",
    "triangle-up": "^",
    "triangle-down": "v",
    "pentagon": "p",
    "hexagram": "*",
    "cross": "P",
}
"""plotly's names of line styles and symbols, each with its equivalent in matplotlib."""
_STYLE = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}
_INCHES = (8.5, 4.8)
_DOTS_PER_INCH = 130
_LABEL_WIDTH, _LABEL_HEIGHT = 34, 18
"""The width and the height, in pixels, that the label beside a point takes."""


@dataclass(frozen=True)
class Picture:
    description: str
    png: bytes


def _new_axes(x_label: str, y_label: str) -> Any:
    axes = frames.import_extra("matplotlib.figure").Figure(figsize=_INCHES, dpi=_DOTS_PER_INCH).add_subplot()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(color="#e5e7eb")
    axes.yaxis.set_major_formatter("{x:,.10g}")
    return axes


def _finished(axes: Any, title: str, note: str, legend: Sequence[tuple[Any, str]], simulated: bool) -> Picture:
    """Add the title, the note and the legend, and render the PNG. The picture grows to hold them all."""
    title = f"SIMULATED: {title}" if simulated else title
    lines = textwrap.wrap(markup.printable(note), 125)
    axes.set_title(title, loc="left", fontweight="bold", pad=14 + 11 * len(lines))
    axes.text(0, 1.025, "\n".join(lines), transform=axes.transAxes, fontsize=8, color="#4b5563", va="bottom")
    if simulated:
        axes.text(0.5, 0.5, "SIMULATED", transform=axes.transAxes, fontsize=48, color="#b45309", alpha=0.1, ha="center")
    # matplotlib leaves a label that starts with an underscore out of the legend.
    handles, labels = [handle for handle, _ in legend], [f" {markup.printable(name)}" for _, name in legend]
    axes.legend(
        handles, labels, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=8, handlelength=3.5
    )
    file = io.BytesIO()
    axes.figure.savefig(file, format="png", bbox_inches="tight", pad_inches=0.2, facecolor="white")
    return Picture(f"{title}. {note}", file.getvalue())


def _write_beside(axes: Any, texts: Sequence[tuple[float, float, str, str]]) -> None:
    """Write each (x, y, text, colour), unless it would cover another.

    A text whose star marks changed settings is always written.
    """
    axes.autoscale_view()
    taken: list[tuple[float, float]] = []
    for x, y, text, colour in texts:
        pixel_x, pixel_y = axes.transData.transform((x, y))
        is_crowded = any(abs(pixel_x - u) < _LABEL_WIDTH and abs(pixel_y - v) < _LABEL_HEIGHT for u, v in taken)
        if text.endswith("*") or not is_crowded:
            taken.append((pixel_x, pixel_y))
            axes.annotate(text, (x, y), xytext=(4, 4), textcoords="offset points", fontsize=8, color=colour)


def _draw_frontier(block: FrontierCharts, group: WorkloadGroup, styled: Sequence[StyledSeries]) -> Picture:
    x, y = captions.choose_axes(block, group.rows)
    x_axis = plots.LOADS.get(x) or METRICS[x]
    axes = _new_axes(x_axis.label, METRICS[y].label)

    def coordinates(rows: Sequence[Result]) -> tuple[list[float], list[float]]:
        return [plots.axis_value(row, x) for row in rows], [row[y] for row in rows]

    notes = [captions.workload_note(block, group)]
    if x not in plots.LOADS:
        notes.append(f"numbers give the {plots.LOADS[plots.load_key(group.rows)].words}, where there is room")
        if len(styled) > 1:
            axes.plot(*coordinates(non_dominated(group.rows, x, y)), color="#6b7280", alpha=0.16, linewidth=9)
            notes.append("the grey band is the Pareto frontier")
    legend, labels = [], []
    for series in styled:
        joined, dominated = plots.split_dominated(series.rows, x, y)
        style = {"color": series.colour, "marker": _MARKERS[series.symbol], "markersize": 5}
        legend.append((axes.plot(*coordinates(joined), linestyle=_DASHES[series.dash], **style)[0], series.name))
        axes.plot(*coordinates(dominated), linestyle="", markerfacecolor="none", **style)
        if dominated:
            notes.append(plots.DOMINATED)
        for row in (*joined, *dominated):
            labels.append((plots.axis_value(row, x), row[y], plots.point_label(row), series.colour))
    for value in (target.value for target in block.targets if target.metric == x):
        axes.axvline(value, color="#374151", linestyle=":", linewidth=1)
        notes.append("a dotted upright line marks a level")
    axes.set_ylim(bottom=0)
    _write_beside(axes, labels[::-1])
    title = f"{METRICS[y].title} against {x_axis.words}"
    return _finished(axes, title, "; ".join(dict.fromkeys(notes)), legend, group.rows[0].simulated)


def _draw_frontiers(block: FrontierCharts) -> list[Picture]:
    styled = style_series(block.rows, name_workloads=False, metrics=block.ranked_by)
    pictures = []
    for group in block.workloads:
        members = set(map(id, group.rows))
        pictures.append(_draw_frontier(block, group, [series for series in styled if id(series.rows[0]) in members]))
    return pictures


def _draw_history(block: HistoryChart) -> Picture:
    history, dates = block.history, frames.import_extra("matplotlib.dates")
    axes = _new_axes("Submitted (UTC)", METRICS[history.metric].label)
    days = dates.date2num([datetime.fromisoformat(ref.started) for ref in history.runs])
    axes.xaxis.set_major_locator(locator := dates.AutoDateLocator())
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    legend, labels = [], []
    for index, series in enumerate(history_plot.shown_first(history)):
        colour, dash = PALETTE[index % len(PALETTE)], list(_DASHES.values())[index // len(PALETTE) % len(_DASHES)]
        (line,) = axes.plot(days, series.values, color=colour, linestyle=dash, marker="o", markersize=3)
        legend.append((line, history_plot.legend_name(series, history)))
        for day, value, mark in zip(days, series.values, history_plot.change_labels(series, history), strict=True):
            if mark and value is not None:
                axes.plot(day, value, color=colour, marker="o", markersize=10, markerfacecolor="none")
                labels.append((day, value, mark, colour))
    _write_beside(axes, labels)
    return _finished(axes, *captions.history_caption(block), legend, history.simulated)


def draw(block: Charts) -> list[Picture]:
    """Return a picture for each workload's frontier, or one for a history. A search's probes are only on the page.

    Raises `MissingExtra` if matplotlib is not installed.
    """
    with frames.import_extra("matplotlib").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The Markdown's text has every label in full.
        if isinstance(block, FrontierCharts):
            return _draw_frontiers(block)
        return [_draw_history(block)] if isinstance(block, HistoryChart) else []
