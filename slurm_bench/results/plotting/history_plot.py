"""A history as a plot: a line for each point, with a ring where a change began."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from slurm_bench.metrics.table import METRICS
from slurm_bench.results import frames
from slurm_bench.results.plotting import plots
from slurm_bench.results.plotting.trace_styles import PALETTE

if TYPE_CHECKING:
    from slurm_bench.results.history.history import History
    from slurm_bench.results.history.time_series import TimeSeries

HIGHEST = "The highest loads, and changes"


def marks_of(track: TimeSeries, history: History) -> list[str]:
    """For each run, the change that began in it. A failure has no figure, so it is marked at the run before."""
    marks = [""] * len(history.runs)
    position = {(night.run, night.started): at for at, night in enumerate(history.runs)}
    for shift in track.changes:
        at = position[shift.run, shift.started]
        while track.values[at] is None:
            at -= 1
        word = f"then {shift}" if shift.after is None else str(shift).partition(",")[0]
        marks[at] = word if shift.lasting else f"{word}?"
    return marks


def name_of(track: TimeSeries, history: History) -> str:
    """The track's series and load, and its workload if the history has several."""
    has_several = any(other.shape != track.shape for other in history.series)
    return ", ".join([track.label, track.load, *([track.shape] if has_several else [])])


def shown_first(history: History) -> list[TimeSeries]:
    """The highest load of each series. A change at another load is added if the highest load does not show one."""
    highest = {(track.label, track.shape): track for track in history.series}

    def is_shown(track: TimeSeries) -> bool:
        top = highest[track.label, track.shape]
        return track is top or bool(track.changes and not top.changes)

    return list(filter(is_shown, history.series))


def _trace(track: TimeSeries, history: History, colour: str, views: list[str]) -> dict[str, Any]:
    marks = marks_of(track, history)
    return {
        "type": "scatter",
        "mode": "lines+markers+text",
        "name": plots.text(name_of(track, history)),
        "x": [night.started for night in history.runs],
        "y": track.values,
        "text": marks,
        "textposition": "top right",
        "textfont": {"color": colour},
        "cliponaxis": False,
        "hovertext": [plots.text(night.run) for night in history.runs],
        "hovertemplate": "%{fullData.name}<br>%{hovertext}<br>%{y:,.4~r}<extra></extra>",
        "line": {"color": colour, "width": 2},
        "marker": {
            "size": [13 if mark else 5 for mark in marks],
            "symbol": ["circle-open" if mark else "circle" for mark in marks],
            "opacity": 1,
            "line": {"width": [2 if mark else 0 for mark in marks]},
        },
        "visible": True if HIGHEST in views else "legendonly",
        "meta": {"views": views},
    }


def draw(history: History) -> Any:
    lines = dict.fromkeys((track.label, track.shape) for track in history.series)
    colours = {line: PALETTE[at % len(PALETTE)] for at, line in enumerate(lines)}
    shapes = list(dict.fromkeys(track.shape for track in history.series))
    first = set(map(id, shown_first(history)))
    traces = []
    for track in history.series:
        line = track.label, track.shape
        view = f"{track.load[0].upper()}{track.load[1:]}" + (f", {track.shape}" if len(shapes) > 1 else "")
        traces.append(_trace(track, history, colours[line], [HIGHEST, view] if id(track) in first else [view]))
    figure = frames.optional("plotly.graph_objects").Figure(traces)
    about = METRICS[history.metric]
    figure.update_layout(xaxis={"title": "Submitted (UTC)"}, yaxis={"title": about.label})
    return plots.titled(
        figure, plots.text(f"{about.title} of {history.name}"), plots.text("; ".join(shapes)), history.simulated
    )
