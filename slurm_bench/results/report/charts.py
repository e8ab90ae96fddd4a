"""The page's charts, in groups that share their controls and their legend. `templates/report.js` draws them.

A chart's axis may be a template, such as `ttft_{p}_ms`, which the controls fill in. Each trace then carries in its
`meta` every figure that can be chosen, the points that its line joins for each choice, and the views that show it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from slurm_bench.metrics.table import METRICS, PERCENTILE, THROUGHPUT, Metric
from slurm_bench.results import frames
from slurm_bench.results.frontier import unbeaten
from slurm_bench.results.plotting import history_plot, plots, probe_plot
from slurm_bench.results.plotting.trace_styles import Line, lines_of, series_key
from slurm_bench.results.report import captions
from slurm_bench.results.report.model import Charts, FrontierCharts, HistoryChart, ProbeCharts
from slurm_bench.results.report.wording import chart_notes
from slurm_bench.results.result import Result
from slurm_bench.results.workloads import by_workload

Plotly = dict[str, Any]
"""A trace or a layout in plotly's JSON."""
_PERCENTILES = tuple(dict.fromkeys([PERCENTILE, "p50", "p90", "p99", "mean"]))
_ACROSS = ("interactivity_{p}_tokens_per_s", "tpot_{p}_ms", "ttft_{p}_ms", "e2e_{p}_ms", "itl_{p}_ms")
_UP = (
    "total_tokens_per_s_per_gpu",
    "output_tokens_per_s_per_gpu",
    "total_tokens_per_s",
    "output_tokens_per_s",
    "input_tokens_per_s_per_gpu",
    "requests_per_s",
    "goodput_requests_per_s",
    "total_tokens_per_dollar",
    "output_tokens_per_dollar",
    "dollars_per_million_total_tokens",
    "dollars_per_million_output_tokens",
    "total_tokens_per_joule",
    "output_tokens_per_joule",
)
_AGAINST_LOAD = ("ttft_{p}_ms", "tpot_{p}_ms", "goodput_requests_per_s", "kv_use_max")


@dataclass(frozen=True)
class Control:
    name: str
    title: str
    options: dict[str, str]
    """The text of each value."""
    chosen: str = ""
    """The value at first, if it is not the first option."""


@dataclass(frozen=True)
class Chart:
    layout: Plotly
    x: str = ""
    y: str = ""
    """Templates of the metrics on the axes. A chart without them has a `title` and fixed traces."""
    title: str = ""
    traces: list[Plotly] | None = None
    """By default it draws the board's."""
    small: bool = False


@dataclass(frozen=True)
class View:
    """What differs between the choices of the control `view`."""

    note: str
    load: str = ""
    """The key of `plots.LOADS` that the small charts have across."""
    load_axis: Plotly = field(default_factory=dict)
    frontiers: dict[str, list[list[float]]] = field(default_factory=dict)
    """The frontier of all series, for each choice of "x y"."""


@dataclass(frozen=True)
class Board:
    traces: list[Plotly]
    charts: list[Chart]
    views: dict[str, View]
    controls: list[Control] = field(default_factory=list)
    names: dict[str, dict[str, str]] = field(default_factory=dict)
    prints_every_view: bool = False
    levels: list[tuple[str, float]] = field(default_factory=list)
    """The metrics and values of `--at`."""


def _filled(templates: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(template.format(p=p) for template in templates for p in _PERCENTILES))


def _measured(templates: Iterable[str], rows: Sequence[Result]) -> list[str]:
    return [one for one in templates if any(row[name] is not None for name in _filled([one]) for row in rows)]


def _axis_control(name: str, title: str, templates: Sequence[str], first: str) -> Control:
    options = {one: METRICS[one.format(p="p50")].label.replace(" p50", "") for one in templates}
    return Control(name, title, options, next((one for one in templates if first in _filled([one])), ""))


def _wording(about: Metric) -> dict[str, str]:
    return {"title": about.title.partition(",")[0], "words": about.words, "label": about.label}


def _data_and_layout(figure: Any) -> tuple[list[Plotly], Plotly]:
    """The page writes the title and the legend itself, outside the plot."""
    chart = json.loads(figure.to_json())
    chart["layout"].pop("title", None)
    return chart["data"], chart["layout"]


def _frontiers(rows: Sequence[Result], across: Sequence[str], up: Sequence[str]) -> dict[str, list[list[float]]]:
    """The rows are of one workload. Goodput under different limits still has no common frontier."""
    if len(set(map(series_key, rows))) < 2:
        return {}
    comparable = [y for y in up if len(by_workload(rows, [y])) == 1]
    return {f"{x} {y}": [[row[x], row[y]] for row in unbeaten(rows, x, y)] for x in across for y in comparable}


def _trace(line: Line, view: str, across: Sequence[str], up: Sequence[str], names: Sequence[str]) -> Plotly:
    position = {id(row): at for at, row in enumerate(line.rows)}
    joined = {
        f"{x} {y}": [position[id(row)] for row in plots.joined_and_apart(line.rows, x, y)[0]]
        for x in across
        for y in up
    }
    values = {name: [plots.level_on(row, name) for row in line.rows] for name in names}
    meta = {"views": [view], "values": values, "joined": joined}
    return plots.trace_of(line, "concurrency", THROUGHPUT, numbered=True) | {"meta": meta}


def _of_results(block: FrontierCharts) -> Board:
    """The frontier, and below it the latencies, goodput and KV cache against the load."""
    rows, (x, y) = block.rows, captions.axes_of(block, block.rows)
    others = [target.metric for target in block.targets if target.metric not in _filled(_ACROSS)]
    across, up, small = (_measured(templates, rows) for templates in ([*_ACROSS, *others], _UP, _AGAINST_LOAD))
    names = [*plots.LOADS, *_filled([*across, *up, *small])]
    view_of = {id(row): group.title for group in block.workloads for row in group.rows}
    lines = lines_of(rows, name_workloads=False, metrics=block.ranked_by)
    empty = frames.optional("plotly.graph_objects").Figure().update_yaxes(rangemode="tozero")
    _, layout = _data_and_layout(plots.titled(empty, "", "", any(row.simulated for row in rows)))
    frontier = [Chart(layout, "{x}", "{y}")] if across and up else []
    views = {
        group.title: View(
            captions.of_workload(block, group),
            plots.load_for(group.rows),
            plots.load_axis(group.rows),
            _frontiers(group.rows, _filled(across), up),
        )
        for group in block.workloads
    }
    percentile = next((p for p in _PERCENTILES if f"_{p}_" in x), "")
    controls = [
        Control("view", "Workload", {title: title for title in views}),
        _axis_control("y", "Up", up, y),
        _axis_control("x", "Across", across, x),
        Control("p", "Percentile", {p: p for p in _PERCENTILES}, percentile),
    ]
    against_load = small if frontier else [*up[:1], *small]
    return Board(
        traces=[_trace(line, view_of[id(line.rows[0])], _filled(across), up, names) for line in lines],
        charts=[*frontier, *(Chart(layout, "{load}", name, small=True) for name in against_load)],
        views=views,
        controls=controls,
        names={name: _wording(plots.LOADS.get(name) or METRICS[name]) for name in names},
        prints_every_view=True,
        levels=list(block.targets),
    )


def _of_search(block: ProbeCharts) -> Board:
    """Each metric has a chart of its own, so that a narrow screen can stack them."""
    question, charts = block.question, []
    for name in probe_plot.metrics_of(question):
        traces, layout = _data_and_layout(probe_plot.draw(question, name, block.simulated, block.colours))
        charts.append(Chart(layout, title=f"{METRICS[name].title} of the probes", traces=traces, small=True))
    found = [entry.row for entry in question.entries if entry.row]
    workload = question.workload or (found[0].lengths_label if found else "")
    note = chart_notes(found, workload, f"the search is within {question.where}", probe_plot.KEY)
    return Board(charts[0].traces or [], charts, {"": View(note)})


def _of_history(block: HistoryChart) -> Board:
    traces, layout = _data_and_layout(history_plot.draw(block.history).update_traces(visible=True))
    views = dict.fromkeys([history_plot.HIGHEST, *(view for trace in traces for view in trace["meta"]["views"])])
    title, note = captions.of_history(block)
    control = Control("view", "Load", {one: one for one in views})
    return Board(traces, [Chart(layout, title=title)], dict.fromkeys(views, View(note)), [control])


def board_of(block: Charts) -> Board:
    """Raises `MissingExtra` without plotly."""
    if isinstance(block, FrontierCharts):
        return _of_results(block)
    return _of_search(block) if isinstance(block, ProbeCharts) else _of_history(block)
