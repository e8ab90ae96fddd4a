"""Build the HTML page's charts, in groups that share controls and a legend. `templates/report.js` draws them.

A chart's axis may be a template, such as `ttft_{p}_ms`, which the controls fill in. Each trace then carries in its
`meta` every metric that can be chosen, the points that its line joins for each choice, and the views that show it. The
dataclasses here become JSON, so report.js depends on the names of their fields.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from slurm_bench.metrics.table import METRICS, PERCENTILE, THROUGHPUT, Metric
from slurm_bench.results import frames
from slurm_bench.results.frontier import non_dominated
from slurm_bench.results.plotting import history_plot, plots, probe_plot
from slurm_bench.results.plotting.trace_styles import StyledSeries, style_series
from slurm_bench.results.report import captions
from slurm_bench.results.report.model import Charts, FrontierCharts, HistoryChart, ProbeCharts
from slurm_bench.results.result import Result, series_key
from slurm_bench.results.searches import reported_metrics
from slurm_bench.results.workloads import by_workload

Plotly = dict[str, Any]
"""A trace or a layout in plotly's JSON."""
_PERCENTILES = tuple(dict.fromkeys([PERCENTILE, "p50", "p90", "p99", "mean"]))
_X_METRICS = ("interactivity_{p}_tokens_per_s", "tpot_{p}_ms", "ttft_{p}_ms", "e2e_{p}_ms", "itl_{p}_ms")
"""The templates of the metrics that the reader can choose for the frontier's x axis."""
_Y_METRICS = (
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
"""The metrics that the reader can choose for the frontier's y axis."""
_AGAINST_LOAD = ("ttft_{p}_ms", "tpot_{p}_ms", "goodput_requests_per_s", "kv_use_max")
"""The templates of the metrics that each get a small chart against the load."""


@dataclass(frozen=True)
class Control:
    """A drop-down list above a group of charts."""

    name: str
    title: str
    options: dict[str, str]
    """The text that is shown for each value."""
    chosen: str = ""
    """The initial value, if it is not the first option."""


@dataclass(frozen=True)
class Chart:
    layout: Plotly
    x: str = ""
    y: str = ""
    """The templates of the metrics on the axes. A chart without them has a `title` and fixed traces."""
    title: str = ""
    traces: list[Plotly] | None = None
    """The chart's own traces. By default it draws those of its group."""
    small: bool = False


@dataclass(frozen=True)
class View:
    """What changes with the control named `view`, which chooses a workload or, in a history, a load."""

    note: str
    load: str = ""
    """The key of `plots.LOADS` that is on the x axis of the small charts."""
    load_axis: Plotly = field(default_factory=dict)
    frontiers: dict[str, list[list[float]]] = field(default_factory=dict)
    """The Pareto frontier over all series, for each choice of metrics, keyed by "x y"."""


@dataclass(frozen=True)
class ChartGroup:
    """Charts that share their controls and their legend. report.js calls this a board."""

    traces: list[Plotly]
    charts: list[Chart]
    views: dict[str, View]
    controls: list[Control] = field(default_factory=list)
    names: dict[str, dict[str, str]] = field(default_factory=dict)
    """The title, words and axis label of each metric that an axis can show."""
    prints_every_view: bool = False
    levels: list[tuple[str, float]] = field(default_factory=list)
    """The metric and the value of each `--at` target."""


def _filled(templates: Iterable[str]) -> list[str]:
    """Return the metrics that these templates give for all the percentiles."""
    return list(dict.fromkeys(template.format(p=p) for template in templates for p in _PERCENTILES))


def _measured(templates: Iterable[str], rows: Sequence[Result]) -> list[str]:
    """Return the templates for which some row has a value, at any percentile."""
    return [item for item in templates if any(row[name] is not None for name in _filled([item]) for row in rows)]


def _axis_control(name: str, title: str, templates: Sequence[str], first: str) -> Control:
    options = {item: METRICS[item.format(p="p50")].label.replace(" p50", "") for item in templates}
    return Control(name, title, options, next((item for item in templates if first in _filled([item])), ""))


def _wording(metric: Metric) -> dict[str, str]:
    return {"title": metric.title.partition(",")[0], "words": metric.words, "label": metric.label}


def _data_and_layout(figure: Any) -> tuple[list[Plotly], Plotly]:
    """Return a figure's traces and layout as JSON. The title is dropped: the page writes it, outside the plot."""
    chart = json.loads(figure.to_json())
    chart["layout"].pop("title", None)
    return chart["data"], chart["layout"]


def _frontiers(rows: Sequence[Result], xs: Sequence[str], ys: Sequence[str]) -> dict[str, list[list[float]]]:
    """Return `View.frontiers` for the rows of one workload. Goodput under different SLOs has no common frontier."""
    if len(set(map(series_key, rows))) < 2:
        return {}
    comparable = [y for y in ys if len(by_workload(rows, [y])) == 1]
    return {f"{x} {y}": [[row[x], row[y]] for row in non_dominated(rows, x, y)] for x in xs for y in comparable}


def _trace(series: StyledSeries, view: str, xs: Sequence[str], ys: Sequence[str], names: Sequence[str]) -> Plotly:
    position = {id(row): index for index, row in enumerate(series.rows)}
    joined = {
        f"{x} {y}": [position[id(row)] for row in plots.split_dominated(series.rows, x, y)[0]] for x in xs for y in ys
    }
    values = {name: [plots.axis_value(row, name) for row in series.rows] for name in names}
    meta = {"views": [view], "values": values, "joined": joined}
    return plots.series_trace(series, "concurrency", THROUGHPUT, numbered=True) | {"meta": meta}


def _frontier_group(block: FrontierCharts) -> ChartGroup:
    """Return the frontier, and below it the latencies, goodput and KV cache use against the load."""
    rows, (x, y) = block.rows, captions.choose_axes(block, block.rows)
    others = [target.metric for target in block.targets if target.metric not in _filled(_X_METRICS)]
    xs, ys, small = (_measured(templates, rows) for templates in ([*_X_METRICS, *others], _Y_METRICS, _AGAINST_LOAD))
    names = [*plots.LOADS, *_filled([*xs, *ys, *small])]
    view_of = {id(row): group.title for group in block.workloads for row in group.rows}
    styled = style_series(rows, name_workloads=False, metrics=block.ranked_by)
    empty = frames.import_extra("plotly.graph_objects").Figure().update_yaxes(rangemode="tozero")
    _, layout = _data_and_layout(plots.titled(empty, "", "", any(row.simulated for row in rows)))
    frontier = [Chart(layout, "{x}", "{y}")] if xs and ys else []
    views = {
        group.title: View(
            captions.workload_note(block, group),
            plots.load_key(group.rows),
            plots.load_axis(group.rows),
            _frontiers(group.rows, _filled(xs), ys),
        )
        for group in block.workloads
    }
    percentile = next((p for p in _PERCENTILES if f"_{p}_" in x), "")
    controls = [
        Control("view", "Workload", {title: title for title in views}),
        _axis_control("y", "Up", ys, y),
        _axis_control("x", "Across", xs, x),
        Control("p", "Percentile", {p: p for p in _PERCENTILES}, percentile),
    ]
    against_load = small if frontier else [*ys[:1], *small]
    return ChartGroup(
        traces=[_trace(series, view_of[id(series.rows[0])], _filled(xs), ys, names) for series in styled],
        charts=[*frontier, *(Chart(layout, "{load}", name, small=True) for name in against_load)],
        views=views,
        controls=controls,
        names={name: _wording(plots.LOADS.get(name) or METRICS[name]) for name in names},
        prints_every_view=True,
        levels=list(block.targets),
    )


def _probe_group(block: ProbeCharts) -> ChartGroup:
    """Return a chart of the probes for each metric. The charts are separate, so a narrow screen can stack them."""
    ranking, charts = block.ranking, []
    maximized, *constrained = reported_metrics(ranking.maximize, ranking.where)
    for name in (*constrained, maximized):
        traces, layout = _data_and_layout(probe_plot.draw(ranking, name, block.simulated, block.colours))
        charts.append(Chart(layout, title=f"{METRICS[name].title} of the probes", traces=traces, small=True))
    answers = [entry.row for entry in ranking.entries if entry.row]
    workload = ranking.workload or (answers[0].lengths_label if answers else "")
    note = captions.chart_notes(answers, workload, f"the search is within {ranking.where}", probe_plot.KEY)
    return ChartGroup(charts[0].traces or [], charts, {"": View(note)})


def _history_group(block: HistoryChart) -> ChartGroup:
    traces, layout = _data_and_layout(history_plot.draw(block.history).update_traces(visible=True))
    views = dict.fromkeys([history_plot.DEFAULT_VIEW, *(view for trace in traces for view in trace["meta"]["views"])])
    title, note = captions.history_caption(block)
    control = Control("view", "Load", {view: view for view in views})
    return ChartGroup(traces, [Chart(layout, title=title)], dict.fromkeys(views, View(note)), [control])


def build_group(block: Charts) -> ChartGroup:
    """Return the charts of one block of the report. Raise `MissingExtra` if plotly is not installed."""
    if isinstance(block, FrontierCharts):
        return _frontier_group(block)
    return _probe_group(block) if isinstance(block, ProbeCharts) else _history_group(block)
