"""Plot metrics against each other or against the load, with plotly."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from typing import Any

from slurm_bench import markup
from slurm_bench.metrics.table import Metric
from slurm_bench.results import frames, wording
from slurm_bench.results.frontier import non_dominated
from slurm_bench.results.plotting.trace_styles import StyledSeries, style_series
from slurm_bench.results.result import Result
from slurm_bench.results.workloads import by_workload
from slurm_bench.spec.conditions import find_metric

LOADS = {
    "concurrency": Metric("Concurrency", "requests in flight"),
    "rate": Metric("Rate", "requests/s"),
    "speed": Metric("Trace speed", "times real time"),
}
"""The load levels that an axis can show in place of a metric."""
DOMINATED = "a hollow point is beaten on both axes by another of its series, and is not joined"
_MOST_NUMBERED = 80
"""With more points than this, a plot does not write each point's load beside it."""
_MOST_TICKS = 14
"""With more load levels than this, the load axis has plotly's ticks instead of one tick for each level."""
_HEIGHT = 480
_LEGEND_ROW = 20
_LEGEND_CHARACTERS = 90
"""The plot's height and a legend row's height in pixels, and the characters that fit in one legend row."""
_SUBTITLE_ROW = 44
"""The pixels by which the top margin grows for each further line of a subtitle. The title is centred in that margin."""


def load_key(rows: Sequence[Result]) -> str:
    """Return the key of `LOADS` in which these rows' load level is given."""
    if rows and all("trace" in row.point.load for row in rows):
        return "speed"
    return "rate" if rows and all(row.rate for row in rows) else "concurrency"


def axis_value(row: Result, axis: str) -> Any:
    """Return the row's value on an axis, which is a metric or a key of `LOADS`."""
    return row.point.load.get("speed", 1) if axis == "speed" else row[axis]


def split_dominated(rows: Sequence[Result], x: str, y: str) -> tuple[list[Result], list[Result]]:
    """Split one series into the points that its line joins, in the line's order, and the dominated points.

    The line is the frontier that `compare --at` reads. If an axis is the load, or a metric of which neither more nor
    less is better, no point dominates another, and all are joined.
    """
    drawn = [row for row in rows if axis_value(row, x) is not None and row[y] is not None]
    if x in LOADS or any(find_metric(name).higher_is_better is None for name in (x, y)):
        return drawn, []
    joined = non_dominated(drawn, x, y)
    on_the_line = set(map(id, joined))
    return joined, [row for row in drawn if id(row) not in on_the_line]


def escaped(value: object) -> str:
    """Escape text for plotly, which interprets a few HTML tags in its labels."""
    return escape(str(value), quote=False)


def _annotate_centre(figure: Any, words: str, **style: Any) -> None:
    figure.add_annotation(text=words, xref="paper", yref="paper", x=0.5, y=0.5, showarrow=False, **style)


def titled(figure: Any, title: str, subtitle: str, simulated: bool) -> Any:
    """Give a figure its title and the common style, and a watermark if it shows a rehearsal. Return the figure."""
    figure.update_layout(
        template="plotly_white",
        title=f"{'SIMULATED: ' if simulated else ''}{title}<br><sup>{subtitle}</sup>",
        showlegend=True,
        hovermode="closest",
        margin={"t": 70 + _SUBTITLE_ROW * subtitle.count("<br>"), "r": 20},
    )
    if simulated:
        _annotate_centre(figure, "SIMULATED", opacity=0.1, font={"size": 64, "color": "#b45309"})
    return figure


def with_legend_below(figure: Any) -> Any:
    """Move the legend below the plot. The figure grows by the legend's height, so that the plot keeps its size."""
    names = [trace.name for trace in figure.data if trace.showlegend is not False]
    per_row = max(1, _LEGEND_CHARACTERS // (8 + max(map(len, names), default=0)))
    legend_height = _LEGEND_ROW * math.ceil(len(names) / per_row)
    return figure.update_layout(
        height=_HEIGHT + legend_height,
        margin={"b": 70 + legend_height},
        legend={"orientation": "h", "x": 0, "y": -0.16, "yanchor": "top", "traceorder": "normal"},
    )


def _hover(row: Result) -> str:
    state = "overloaded" if row.overloaded else row.state
    name = textwrap.wrap(row.membership.full_label, 60, break_on_hyphens=False)
    lines = [*name, f"{row.id} ({state})", f"{row.load_label}, {row.lengths_label}, {row.gpus_label}"]
    return "<br>".join(map(escaped, lines + wording.footnotes([row])))


def point_label(row: Result, numbered: bool = True) -> str:
    """Return the text beside a point: its load level if `numbered`, and a star if `rerun --set` changed it."""
    level = f"{row.rate:g}/s" if row.rate else str(row.concurrency)
    if "trace" in row.point.load:
        level = f"{axis_value(row, 'speed'):g}x"
    return (level if numbered else "") + ("*" if row.changed else "")


def series_trace(series: StyledSeries, x: str, y: str, numbered: bool) -> dict[str, Any]:
    """Return a series as a plotly trace. `numbered` writes each point's load level beside it."""
    rows = series.rows
    symbols = [series.symbol if row.state == "succeeded" else "x" for row in rows]
    return {
        "type": "scatter",
        "mode": "lines+markers+text",
        "name": escaped(series.name),
        "legendgroup": escaped(series.name),
        "x": [axis_value(row, x) for row in rows],
        "y": [row[y] for row in rows],
        "connectgaps": True,
        "cliponaxis": False,
        "text": [point_label(row, numbered) for row in rows],
        "textposition": "top right" if series.dash == "solid" else "bottom left",
        "textfont": {"color": series.colour},
        "hovertext": list(map(_hover, rows)),
        "line": {"color": series.colour, "dash": series.dash, "width": 2},
        "marker": {"size": 8, "color": series.colour, "symbol": symbols, "line": {"color": series.colour}},
    }


def _line_and_dominated(series: StyledSeries, x: str, y: str, numbered: bool) -> list[dict[str, Any]]:
    """Return a series' line, and its dominated points as hollow markers that share the line's entry in the legend."""
    joined, dominated = split_dominated(series.rows, x, y)
    traces = [series_trace(replace(series, rows=joined), x, y, numbered)] if joined else []
    if dominated:
        hollow = series_trace(replace(series, rows=dominated, symbol=f"{series.symbol}-open"), x, y, numbered)
        traces.append(hollow | {"mode": "markers+text", "showlegend": not joined})
    return traces


def load_axis(rows: Sequence[Result]) -> dict[str, Any]:
    load = load_key(rows)
    levels = sorted({axis_value(row, load) for row in rows})
    return {"type": "log", "tickvals": levels if len(levels) <= _MOST_TICKS else None}


def draw(rows: Sequence[Result], x: str, y: str, why_empty: str) -> Any:
    """Return a figure of the metric `y` against `x`, which is a metric or a key of `LOADS`.

    If there is nothing to draw, the figure says why. `why_empty` is the reason, if the caller already knows it.
    """
    x_axis, y_axis = LOADS.get(x) or find_metric(x), find_metric(y)
    drawn = [row for row in rows if axis_value(row, x) is not None and row[y] is not None]
    numbered = x not in LOADS and len(drawn) <= _MOST_NUMBERED
    traces = [
        trace for series in style_series(drawn, metrics=[x, y]) for trace in _line_and_dominated(series, x, y, numbered)
    ]
    figure = frames.import_extra("plotly.graph_objects").Figure(traces)
    values = f"{y_axis.label}: %{{y:,.4~r}}<br>{x_axis.label}: %{{x:,.4~r}}"
    figure.update_traces(hovertemplate=f"%{{hovertext}}<br>{values}<extra></extra>")
    figure.update_xaxes(load_axis(drawn) if x in LOADS else {"rangemode": "tozero"}, title=x_axis.label)
    figure.update_yaxes(title=y_axis.label, rangemode="tozero")
    notes = [markup.join_first([group.title for group in by_workload(drawn, [x, y])], 4), *wording.footnotes(drawn)]
    if any("lines" not in trace["mode"] for trace in traces):
        notes.append(DOMINATED)
    if not drawn:
        notes = [why_empty or wording.why_none_has_all(rows, *([y] if x in LOADS else [x, y]))]
        _annotate_centre(figure, escaped(notes[0]))
    simulated = any(row.simulated for row in rows)
    key = [part for line in wording.chart_key(drawn) for part in textwrap.wrap(line, _LEGEND_CHARACTERS)]
    subtitle = "<br>".join(map(escaped, ["; ".join(notes), *key]))
    return with_legend_below(titled(figure, f"{y_axis.title} against {x_axis.words}", subtitle, simulated))
