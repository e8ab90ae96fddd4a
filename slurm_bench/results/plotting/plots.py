"""Figures against each other and against the load, drawn with plotly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from typing import Any

from slurm_bench import markup
from slurm_bench.results import frames
from slurm_bench.results.plotting.trace_styles import Line, lines_of
from slurm_bench.results.result import Result
from slurm_bench.results.workloads import by_workload
from slurm_bench.spec import metrics

LOADS = {
    "concurrency": metrics.Metric("Concurrency", "requests in flight"),
    "rate": metrics.Metric("Rate", "requests/s"),
    "speed": metrics.Metric("Trace speed", "times real time"),
}
_NEEDS = {
    "goodput": "It needs load.goodput.",
    "dollar": "It needs the cluster's price_per_gpu_hour.",
    "joule": "It needs the GPUs' power readings.",
    "_per_gpu": "It needs a deployment with GPUs.",
    "accuracy": "It needs accuracy in the recipe, and a real run.",
}
DOMINATED = "a hollow point is beaten on both axes by another of its series, and is not joined"
_MOST_NUMBERED = 80
_MOST_TICKS = 14
_HEIGHT = 480
_LEGEND_ROW = 20
_LEGEND_CHARACTERS = 90


def throughput_for(rows: Sequence[Result]) -> str:
    """The default metric. It is per GPU, unless a deployment had none."""
    return metrics.THROUGHPUT if all(row["gpus"] for row in rows) else "total_tokens_per_s"


def load_for(rows: Sequence[Result]) -> str:
    """The key of `LOADS` that says how hard these rows drove the servers."""
    if rows and all("trace" in row.point["load"] for row in rows):
        return "speed"
    return "rate" if rows and all(row["rate"] for row in rows) else "concurrency"


def level_on(row: Result, axis: str) -> Any:
    """The row's value on an axis, which is a metric or a key of `LOADS`."""
    return row.point["load"].get("speed", 1) if axis == "speed" else row[axis]


def sign_of(name: str) -> int:
    """1 if more is better, or neither is; -1 if less is."""
    return -1 if metrics.metric(name).higher_is_better is False else 1


def unbeaten(rows: Sequence[Result], x: str, y: str) -> list[Result]:
    """The rows that no other beats on both metrics, the best in `x` first. They must be of one workload."""
    sign_x, sign_y = sign_of(x), sign_of(y)
    kept: list[Result] = []
    measured = (row for row in rows if row.judged(x) is not None and row.judged(y) is not None)
    for row in sorted(measured, key=lambda row: (-sign_x * row[x], -sign_y * row[y])):
        if not kept or sign_y * row[y] > sign_y * kept[-1][y]:
            kept.append(row)
    return kept


def pareto(rows: Sequence[Result], x: str, y: str) -> list[Result]:
    """The Pareto frontier of each workload, one after the other."""
    return [row for group in by_workload(rows, [x, y]) for row in unbeaten(group.rows, x, y)]


def joined_and_apart(rows: Sequence[Result], x: str, y: str) -> tuple[list[Result], list[Result]]:
    """The points of one series that its line joins, in the line's order, and the dominated ones that it leaves out.

    The line is the frontier that `compare --at` reads. Against the load, or a metric of which neither more nor less
    is better, no point beats another, and all are joined.
    """
    drawn = [row for row in rows if level_on(row, x) is not None and row[y] is not None]
    if x in LOADS or any(metrics.metric(name).higher_is_better is None for name in (x, y)):
        return drawn, []
    joined = unbeaten(drawn, x, y)
    on_the_line = set(map(id, joined))
    return joined, [row for row in drawn if id(row) not in on_the_line]


def why_none_stands(rows: Sequence[Result]) -> str:
    if any(row["profiled"] and row["state"] == "succeeded" for row in rows):
        return "Only profiled points have succeeded. Their kernels count, and not their figures."
    return "No point has succeeded yet."


def why_missing(rows: Sequence[Result], name: str) -> str:
    if not any(row.is_trusted for row in rows):
        return why_none_stands(rows)
    return " ".join([f"{name} was not measured.", *(need for word, need in _NEEDS.items() if word in name)])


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
    changes = dict.fromkeys(row.change for row in rows if row["changed"])
    fakes = dict.fromkeys(fake for row in rows for fake in row["fakes"])
    notes = [f"* run with {markup.some(list(changes), 2)}"] if changes else []
    return notes + [f"{fake} fakes the output" for fake in fakes]


def _hover(row: Result) -> str:
    state = "overloaded" if row["overloaded"] else row["state"]
    lines = [row["label"], f"{row['id']} ({state})", f"{row.load}, {row.shape}, {row.size}", *footnotes([row])]
    return "<br>".join(map(text, lines))


def _hover_template(across: str, up: str) -> str:
    return f"%{{hovertext}}<br>{up}: %{{y:,.4~r}}<br>{across}: %{{x:,.4~r}}<extra></extra>"


def number_of(row: Result, numbered: bool = True) -> str:
    """The text beside a point: its load, and a star if `rerun --set` changed its settings."""
    level = f"{row['rate']:g}/s" if row["rate"] else str(row["concurrency"])
    if "trace" in row.point["load"]:
        level = f"{level_on(row, 'speed'):g}x"
    return (level if numbered else "") + ("*" if row["changed"] else "")


def trace_of(line: Line, x: str, y: str, numbered: bool) -> dict[str, Any]:
    """`numbered` writes each point's load beside it."""
    rows = line.rows
    symbols = [line.symbol if row["state"] == "succeeded" else "x" for row in rows]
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
    across, up = LOADS.get(x) or metrics.metric(x), metrics.metric(y)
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
    simulated = any(row["simulated"] for row in rows)
    return with_legend_below(titled(figure, f"{up.title} against {across.words}", text("; ".join(notes)), simulated))
