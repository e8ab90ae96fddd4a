"""The Markdown's charts, as PNG files that matplotlib draws without a browser."""

from __future__ import annotations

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
from slurm_bench.results.frontier import unbeaten
from slurm_bench.results.plotting import history_plot, plots
from slurm_bench.results.plotting.trace_styles import PALETTE, Line, lines_of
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
_STYLE = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}
_INCHES = (8.5, 4.8)
_DOTS_PER_INCH = 130
_ROOM_OF_A_NUMBER = (34, 18)
"""In pixels, across and up."""


@dataclass(frozen=True)
class Picture:
    description: str
    png: bytes


def _new_axes(across: str, up: str) -> Any:
    axes = frames.optional("matplotlib.figure").Figure(figsize=_INCHES, dpi=_DOTS_PER_INCH).add_subplot()
    axes.set(xlabel=across, ylabel=up)
    axes.grid(color="#e5e7eb")
    axes.yaxis.set_major_formatter("{x:,.10g}")
    return axes


def _finished(axes: Any, title: str, note: str, legend: Sequence[tuple[Any, str]], simulated: bool) -> Picture:
    """The picture grows to hold its notes and its whole legend."""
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
    """Writes each (x, y, text, colour), unless it would cover another. A star for changed settings always stays."""
    axes.autoscale_view()
    taken: list[tuple[float, float]] = []
    for x, y, text, colour in texts:
        across, up = axes.transData.transform((x, y))
        is_crowded = any(
            abs(across - u) < _ROOM_OF_A_NUMBER[0] and abs(up - v) < _ROOM_OF_A_NUMBER[1] for u, v in taken
        )
        if text.endswith("*") or not is_crowded:
            taken.append((across, up))
            axes.annotate(text, (x, y), xytext=(4, 4), textcoords="offset points", fontsize=8, color=colour)


def _of_workload(block: FrontierCharts, group: WorkloadGroup, lines: Sequence[Line]) -> Picture:
    x, y = captions.axes_of(block, group.rows)
    across = plots.LOADS.get(x) or METRICS[x]
    axes = _new_axes(across.label, METRICS[y].label)

    def coordinates(rows: Sequence[Result]) -> tuple[list[float], list[float]]:
        return [plots.level_on(row, x) for row in rows], [row[y] for row in rows]

    notes = [captions.of_workload(block, group)]
    if x not in plots.LOADS:
        notes.append(f"numbers give the {plots.LOADS[plots.load_for(group.rows)].words}, where there is room")
    if x not in plots.LOADS and len(lines) > 1:
        axes.plot(*coordinates(unbeaten(group.rows, x, y)), color="#6b7280", alpha=0.16, linewidth=9)
        notes.append("the grey band is the Pareto frontier")
    legend, numbers = [], []
    for line in lines:
        joined, apart = plots.joined_and_apart(line.rows, x, y)
        style = {"color": line.colour, "marker": _MARKERS[line.symbol], "markersize": 5}
        legend.append((axes.plot(*coordinates(joined), linestyle=_DASHES[line.dash], **style)[0], line.name))
        axes.plot(*coordinates(apart), linestyle="", markerfacecolor="none", **style)
        if apart:
            notes.append(plots.DOMINATED)
        numbers += [(plots.level_on(row, x), row[y], plots.number_of(row), line.colour) for row in (*joined, *apart)]
    for level in (target.value for target in block.targets if target.metric == x):
        axes.axvline(level, color="#374151", linestyle=":", linewidth=1)
        notes.append("a dotted upright line marks a level")
    axes.set_ylim(bottom=0)
    _write_beside(axes, numbers[::-1])
    title = f"{METRICS[y].title} against {across.words}"
    return _finished(axes, title, "; ".join(dict.fromkeys(notes)), legend, group.rows[0].simulated)


def _of_results(block: FrontierCharts) -> list[Picture]:
    lines = lines_of(block.rows, name_workloads=False, metrics=block.ranked_by)
    pictures = []
    for group in block.workloads:
        members = set(map(id, group.rows))
        pictures.append(_of_workload(block, group, [line for line in lines if id(line.rows[0]) in members]))
    return pictures


def _of_history(block: HistoryChart) -> Picture:
    history, dates = block.history, frames.optional("matplotlib.dates")
    axes = _new_axes("Submitted (UTC)", METRICS[history.metric].label)
    days = dates.date2num([datetime.fromisoformat(night.started) for night in history.runs])
    axes.xaxis.set_major_locator(locator := dates.AutoDateLocator())
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    legend, words = [], []
    for at, track in enumerate(history_plot.shown_first(history)):
        colour, dash = PALETTE[at % len(PALETTE)], list(_DASHES.values())[at // len(PALETTE) % len(_DASHES)]
        (line,) = axes.plot(days, track.values, color=colour, linestyle=dash, marker="o", markersize=3)
        legend.append((line, history_plot.name_of(track, history)))
        for day, value, mark in zip(days, track.values, history_plot.marks_of(track, history), strict=True):
            if mark and value is not None:
                axes.plot(day, value, color=colour, marker="o", markersize=10, markerfacecolor="none")
                words.append((day, value, mark, colour))
    _write_beside(axes, words)
    return _finished(axes, *captions.of_history(block), legend, history.simulated)


def pictures_of(block: Charts) -> list[Picture]:
    """A picture for each workload's frontier, or one for a history. A search's probes are only on the page.

    Raises `MissingExtra` without matplotlib.
    """
    with frames.optional("matplotlib").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The Markdown's text has every label in full.
        if isinstance(block, FrontierCharts):
            return _of_results(block)
        return [_of_history(block)] if isinstance(block, HistoryChart) else []
