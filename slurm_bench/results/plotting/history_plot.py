"""Plot a history, with a line for each time series and a ring at each change point."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from slurm_bench.metrics.table import METRICS
from slurm_bench.results import frames
from slurm_bench.results.plotting import plots
from slurm_bench.results.plotting.trace_styles import PALETTE

if TYPE_CHECKING:
    from slurm_bench.results.history.history import History
    from slurm_bench.results.history.time_series import TimeSeries

DEFAULT_VIEW = "The highest loads, and changes"
"""The name of the view that a history's chart opens with."""


def change_labels(series: TimeSeries, history: History) -> list[str]:
    """Return a label for each run in which a change began, and "" for the others.

    A run in which the point failed has no value to mark, so its label goes to the last run that has one.
    """
    marks = [""] * len(history.runs)
    position = {(ref.run, ref.started): index for index, ref in enumerate(history.runs)}
    for change in series.changes:
        index = position[change.run, change.started]
        while series.values[index] is None:
            index -= 1
        word = f"then {change}" if change.after is None else str(change).partition(",")[0]
        marks[index] = word if change.lasting else f"{word}?"
    return marks


def legend_name(series: TimeSeries, history: History) -> str:
    """Return the legend's name of a time series: its label and load, and its workload if the history has several."""
    has_several = any(other.shape != series.shape for other in history.series)
    return ", ".join([series.label, series.load, *([series.shape] if has_several else [])])


def shown_first(history: History) -> list[TimeSeries]:
    """Return the highest load of each series, and its other loads that changed if the highest load did not."""
    highest = {(series.label, series.shape): series for series in history.series}

    def is_shown(series: TimeSeries) -> bool:
        top = highest[series.label, series.shape]
        return series is top or bool(series.changes and not top.changes)

    return list(filter(is_shown, history.series))


def _trace(series: TimeSeries, history: History, colour: str, views: list[str]) -> dict[str, Any]:
    marks = change_labels(series, history)
    return {
        "type": "scatter",
        "mode": "lines+markers+text",
        "name": plots.escaped(legend_name(series, history)),
        "x": [ref.started for ref in history.runs],
        "y": series.values,
        "text": marks,
        "textposition": "top right",
        "textfont": {"color": colour},
        "cliponaxis": False,
        "hovertext": [plots.escaped(ref.run) for ref in history.runs],
        "hovertemplate": "%{fullData.name}<br>%{hovertext}<br>%{y:,.4~r}<extra></extra>",
        "line": {"color": colour, "width": 2},
        "marker": {
            "size": [13 if mark else 5 for mark in marks],
            "symbol": ["circle-open" if mark else "circle" for mark in marks],
            "opacity": 1,
            "line": {"width": [2 if mark else 0 for mark in marks]},
        },
        "visible": True if DEFAULT_VIEW in views else "legendonly",
        "meta": {"views": views},
    }


def draw(history: History) -> Any:
    lines = dict.fromkeys((series.label, series.shape) for series in history.series)
    colours = {line: PALETTE[index % len(PALETTE)] for index, line in enumerate(lines)}
    shapes = list(dict.fromkeys(series.shape for series in history.series))
    first = set(map(id, shown_first(history)))
    traces = []
    for series in history.series:
        line = series.label, series.shape
        view = f"{series.load[0].upper()}{series.load[1:]}" + (f", {series.shape}" if len(shapes) > 1 else "")
        traces.append(_trace(series, history, colours[line], [DEFAULT_VIEW, view] if id(series) in first else [view]))
    figure = frames.import_extra("plotly.graph_objects").Figure(traces)
    metric = METRICS[history.metric]
    figure.update_layout(xaxis={"title": "Submitted (UTC)"}, yaxis={"title": metric.label})
    return plots.titled(
        figure, plots.escaped(f"{metric.title} of {history.name}"), plots.escaped("; ".join(shapes)), history.simulated
    )
