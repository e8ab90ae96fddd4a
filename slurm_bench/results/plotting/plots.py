"""Figures against each other and against the load, drawn with plotly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from typing import Any

from slurm_bench import markup
from slurm_bench.metrics.table import METRICS, Metric, Requirement
from slurm_bench.results import frames
from slurm_bench.results.frontier import unbeaten
from slurm_bench.results.plotting.trace_styles import Line, lines_of
from slurm_bench.results.result import Result
from slurm_bench.results.workloads import by_workload
from slurm_bench.spec.conditions import find_metric

LOADS = {
    "concurrency": Metric("Concurrency", "requests in flight"),
    "rate": Metric("Rate", "requests/s"),
    "speed": Metric("Trace speed", "times real time"),
}
_REQUIREMENTS: dict[Requirement | None, str] = {
    "goodput": "It needs load.goodput.",
    "price": "It needs the cluster's price_per_gpu_hour.",
    "power": "It needs the GPUs' power readings.",
    "gpus": "It needs a deployment with GPUs.",
}
DOMINATED = "a hollow point is beaten on both axes by another of its series, and is not joined"
_MOST_NUMBERED = 80
_MOST_TICKS = 14
_HEIGHT = 480
_LEGEND_ROW = 20
_LEGEND_CHARACTERS = 90


def load_for(rows: Sequence[Result]) -> str:
    """The key of `LOADS` that says how hard these rows drove the servers."""
    if rows and all("trace" in row.point.load for row in rows):
        return "speed"
    return "rate" if rows and all(row.rate for row in rows) else "concurrency"


def level_on(row: Result, axis: str) -> Any:
    """The row's value on an axis, which is a metric or a key of `LOADS`."""
    return row.point.load.get("speed", 1) if axis == "speed" else row[axis]


def joined_and_apart(rows: Sequence[Result], x: str, y: str) -> tuple[list[Result], list[Result]]:
    """The points of one series that its line joins, in the line's order, and the dominated ones that it leaves out.

    The line is the frontier that `compare --at` reads. Against the load, or a metric of which neither more nor less
    is better, no point beats another, and all are joined.
    """
    drawn = [row for row in rows if level_on(row, x) is not None and row[y] is not None]
    if x in LOADS or any(find_metric(name).higher_is_better is None for name in (x, y)):
        return drawn, []
    joined = unbeaten(drawn, x, y)
    on_the_line = set(map(id, joined))
    return joined, [row for row in drawn if id(row) not in on_the_line]


def why_none_stands(rows: Sequence[Result]) -> str:
    if any(row.profiled and row.state == "succeeded" for row in rows):
        return "Only profiled points have succeeded. Their kernels count, and not their metrics."
    return "No point has succeeded yet."


def why_missing(rows: Sequence[Result], name: str) -> str:
    if not any(row.is_trusted for row in rows):
        return why_none_stands(rows)
    if name == "accuracy":
        return "accuracy was not measured. It needs accuracy in the recipe, and a real run."
    requirement = METRICS[name].needs if name in METRICS else None
    return f"{name} was not measured. {_REQUIREMENTS.get(requirement, '')}".strip()


def why_nothing(rows: Sequence[Result], *names: str) -> str:
    """Why no row has all these figures, if none has."""
    if any(all(row[name] is not None for name in names) for row in rows):
        return ""
    missing = (why_missing(rows, name) for name in names if all(row[name] is None for row in rows))
    return next(missing, f"No point has both {' and '.join(names)}.")


def text(value: object) -> str:
    """plotly reads a few HTML tags in its labels."""
    return escape(str(value), quote=False)


def _in_the_middle(figure: Any, words: str, **style: Any) -> None:
    figure.add_annotation(text=words, xref="paper", yref="paper", x=0.5, y=0.5, showarrow=False, **style)


def titled(figure: Any, title: str, subtitle: str, simulated: bool) -> Any:
    figure.update_layout(
        template="plotly_white",
        title=f"{'SIMULATED: ' if simulated else ''}{title}<br><sup>{subtitle}</sup>",
        showlegend=True,
        hovermode="closest",
        margin={"t": 70, "r": 20},
    )
    if simulated:
        _in_the_middle(figure, "SIMULATED", opacity=0.1, font={"size": 64, "color": "#b45309"})
    return figure


def with_legend_below(figure: Any) -> Any:
    """The figure grows by the legend's height, so the plot keeps its size."""
    names = [trace.name for trace in figure.data if trace.showlegend is not False]
    in_a_row = max(1, _LEGEND_CHARACTERS // (8 + max(map(len, names), default=0)))
    legend = _LEGEND_ROW * math.ceil(len(names) / in_a_row)
    return figure.update_layout(
        height=_HEIGHT + legend,
        margin={"b": 70 + legend},
        legend={"orientation": "h", "x": 0, "y": -0.16, "yanchor": "top", "traceorder": "normal"},
    )


def footnotes(rows: Sequence[Result]) -> list[str]:
    """What must stay with a picture of these rows, wherever it is pasted."""
    changes = dict.fromkeys(row.change for row in rows if row.changed)
    fakes = dict.fromkeys(fake for row in rows for fake in row.fakes)
    notes = [f"* run with {markup.some(list(changes), 2)}"] if changes else []
    return notes + [f"{fake} fakes the output" for fake in fakes]


def _hover(row: Result) -> str:
    state = "overloaded" if row.overloaded else row.state
    lines = [
        row.label,
        f"{row.id} ({state})",
        f"{row.load_label}, {row.lengths_label}, {row.gpus_label}",
        *footnotes([row]),
    ]
    return "<br>".join(map(text, lines))


def _hover_template(across: str, up: str) -> str:
    return f"%{{hovertext}}<br>{up}: %{{y:,.4~r}}<br>{across}: %{{x:,.4~r}}<extra></extra>"


def number_of(row: Result, numbered: bool = True) -> str:
    """The text beside a point: its load, and a star if `rerun --set` changed its settings."""
    level = f"{row.rate:g}/s" if row.rate else str(row.concurrency)
    if "trace" in row.point.load:
        level = f"{level_on(row, 'speed'):g}x"
    return (level if numbered else "") + ("*" if row.changed else "")


def trace_of(line: Line, x: str, y: str, numbered: bool) -> dict[str, Any]:
    """`numbered` writes each point's load beside it."""
    rows = line.rows
    symbols = [line.symbol if row.state == "succeeded" else "x" for row in rows]
    return {
        "type": "scatter",
        "mode": "lines+markers+text",
        "name": text(line.name),
        "legendgroup": text(line.name),
        "x": [level_on(row, x) for row in rows],
        "y": [row[y] for row in rows],
        "connectgaps": True,
        "cliponaxis": False,
        "text": [number_of(row, numbered) for row in rows],
        "textposition": "top right" if line.dash == "solid" else "bottom left",
        "textfont": {"color": line.colour},
        "hovertext": list(map(_hover, rows)),
        "line": {"color": line.colour, "dash": line.dash, "width": 2},
        "marker": {"size": 8, "color": line.colour, "symbol": symbols, "line": {"color": line.colour}},
    }


def _traces_of(line: Line, x: str, y: str, numbered: bool) -> list[dict[str, Any]]:
    """The series' line, and its dominated points as hollow markers that share the line's entry in the legend."""
    joined, apart = joined_and_apart(line.rows, x, y)
    traces = [trace_of(replace(line, rows=joined), x, y, numbered)] if joined else []
    if apart:
        hollow = trace_of(replace(line, rows=apart, symbol=f"{line.symbol}-open"), x, y, numbered)
        traces.append(hollow | {"mode": "markers+text", "showlegend": not joined})
    return traces


def load_axis(rows: Sequence[Result]) -> dict[str, Any]:
    load = load_for(rows)
    levels = sorted({level_on(row, load) for row in rows})
    return {"type": "log", "tickvals": levels if len(levels) <= _MOST_TICKS else None}


def draw(rows: Sequence[Result], x: str, y: str, why_empty: str) -> Any:
    across, up = LOADS.get(x) or find_metric(x), find_metric(y)
    drawn = [row for row in rows if level_on(row, x) is not None and row[y] is not None]
    numbered = x not in LOADS and len(drawn) <= _MOST_NUMBERED
    traces = [trace for line in lines_of(drawn, metrics=[x, y]) for trace in _traces_of(line, x, y, numbered)]
    figure = frames.optional("plotly.graph_objects").Figure(traces)
    figure.update_traces(hovertemplate=_hover_template(across.label, up.label))
    figure.update_xaxes(load_axis(drawn) if x in LOADS else {"rangemode": "tozero"}, title=across.label)
    figure.update_yaxes(title=up.label, rangemode="tozero")
    notes = [markup.some([group.title for group in by_workload(drawn, [x, y])], 4), *footnotes(drawn)]
    if any("lines" not in trace["mode"] for trace in traces):
        notes.append(DOMINATED)
    if not drawn:
        notes = [why_empty or why_nothing(rows, *([y] if x in LOADS else [x, y]))]
        _in_the_middle(figure, text(notes[0]))
    simulated = any(row.simulated for row in rows)
    return with_legend_below(titled(figure, f"{up.title} against {across.words}", text("; ".join(notes)), simulated))
