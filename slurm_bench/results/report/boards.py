"""The report's charts, in groups that share their controls and their legend. `templates/report.js` draws them.

A chart's axis may be a template, such as `ttft_{p}_ms`, which the controls fill in. Each trace then carries in its
`meta` every figure that can be chosen, and the views that it belongs to.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from slurm_bench.results import frames, history_plot, plots, probe_plot
from slurm_bench.results.answers import Question
from slurm_bench.results.history import History
from slurm_bench.results.lines import lines_of
from slurm_bench.results.result import Result, grouped
from slurm_bench.spec.metrics import METRICS, Metric

Board = dict[str, Any]
_PERCENTILES = ("p90", "p50", "p99", "mean")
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
    "total_tokens_per_joule",
    "output_tokens_per_joule",
)
_AGAINST_LOAD = ("ttft_{p}_ms", "tpot_{p}_ms", "goodput_requests_per_s", "kv_use_max")


def _filled(templates: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(template.format(p=p) for template in templates for p in _PERCENTILES))


def _measured(templates: Iterable[str], rows: Sequence[Result]) -> list[str]:
    return [one for one in templates if any(row[name] is not None for name in _filled([one]) for row in rows)]


def _control(name: str, title: str, options: dict[str, str]) -> dict[str, Any]:
    return {"name": name, "title": title, "options": list(options.items())}


def _axis_control(name: str, title: str, templates: Iterable[str]) -> dict[str, Any]:
    return _control(name, title, {one: METRICS[one.format(p="p90")].label.replace(" p90", "") for one in templates})


def _wording(about: Metric) -> dict[str, str]:
    return {"title": about.title.partition(",")[0], "words": about.words, "label": about.label}


def _as_json(figure: Any) -> dict[str, Any]:
    """The page writes the title and the legend itself, outside the plot."""
    chart: dict[str, Any] = json.loads(figure.to_json())
    chart["layout"].pop("title", None)
    return chart


def _empty(rows: Sequence[Result]) -> Any:
    figure = frames.optional("plotly.graph_objects").Figure()
    return plots.titled(figure, "", "", any(row["simulated"] for row in rows)).update_yaxes(rangemode="tozero")


def _frontiers(rows: Sequence[Result], across: Sequence[str], up: Sequence[str]) -> dict[str, list[list[float]]]:
    """For every choice of axes. Rows of different models, or real and simulated ones, share no frontier."""
    if len({row["label"] for row in rows}) < 2 or len({(row["model"], row["simulated"]) for row in rows}) > 1:
        return {}
    return {f"{x} {y}": [[row[x], row[y]] for row in plots.pareto(rows, x, y)] for x in _filled(across) for y in up}


def of_results(rows: Sequence[Result]) -> Board:
    """The frontier, and below it the latencies, goodput and KV cache against the load."""
    across, up, small = (_measured(templates, rows) for templates in (_ACROSS, _UP, _AGAINST_LOAD))
    load, shapes = plots.load_for(rows), grouped(rows, lambda row: row.shape)
    names = [load, *_filled([*across, *up, *small])]
    traces = [
        plots.trace_of(line, load, up[0], numbered=True)
        | {"meta": {"views": [line.rows[0].shape], "values": {n: [row[n] for row in line.rows] for n in names}}}
        for line in lines_of(rows, name_shapes=False)
    ]
    frontier = _as_json(_empty(rows)) | {"x": "{x}", "y": "{y}", "numbers": load}
    against_load = _as_json(_empty(rows).update_xaxes(plots.load_axis(rows)))
    charts = [frontier] if across else []
    charts += [against_load | {"x": load, "y": name, "small": True} for name in small]
    controls = [
        _axis_control("y", "Up", up),
        _axis_control("x", "Across", across),
        _control("p", "Percentile", {p: p for p in _PERCENTILES}),
        _control("view", "Lengths", {shape: shape for shape in shapes}),
    ]
    about = {name: plots.LOADS.get(name) or METRICS[name] for name in names}
    return {
        "controls": controls,
        "traces": traces,
        "charts": charts,
        "names": {name: _wording(one) for name, one in about.items()},
        "frontiers": {shape: _frontiers(own, across, up) for shape, own in shapes.items()},
        "notes": {shape: "; ".join([_setup(own), shape, *plots.footnotes(own)]) for shape, own in shapes.items()},
    }


def _setup(rows: Sequence[Result]) -> str:
    setups = dict.fromkeys(f"{row['model'].rpartition('/')[2]} on {row['hardware'].upper()}" for row in rows)
    windows = " and ".join(sorted({row["window"] for row in rows}))
    return f"{', '.join(list(setups)[:3])}, {windows} window"


def _fixed(figure: Any, title: str, notes: dict[str, str], controls: Sequence[dict[str, Any]] = ()) -> Board:
    chart = _as_json(figure)
    return {"controls": controls, "traces": chart.pop("data"), "charts": [chart | {"title": title}], "notes": notes}


def of_search(question: Question, simulated: bool, rows: Sequence[Result]) -> Board:
    colours = {line.rows[0]["label"]: line.colour for line in lines_of(rows, name_shapes=False)}
    figure = probe_plot.draw(question, simulated, colours)
    found = [entry.row for entry in question.entries if entry.row]
    notes = [_setup(found), found[0].shape, *plots.footnotes(found)] if found else []
    return _fixed(figure, f"The most load within {question.where}", {"": "; ".join([*notes, probe_plot.KEY])})


def of_history(history: History, rows: Sequence[Result]) -> Board:
    figure = history_plot.draw(history).update_traces(visible=True)
    views = dict.fromkeys([history_plot.HIGHEST, *(view for trace in figure.data for view in trace.meta["views"])])
    shapes = list(dict.fromkeys(track.shape for track in history.series))
    note = "; ".join([_setup(rows), *shapes[:4], *plots.footnotes(rows), "a ring marks the first run of a change"])
    title = f"{METRICS[history.metric].title} over {len(history.runs)} runs"
    return _fixed(figure, title, dict.fromkeys(views, note), [_control("view", "Load", {one: one for one in views})])
