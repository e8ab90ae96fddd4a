"""A search's probes against its limit."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.results import show
from slurm_bench.contract.search import Trial
from slurm_bench.metrics.table import METRICS
from slurm_bench.results import frames
from slurm_bench.results.plotting import plots
from slurm_bench.results.plotting.trace_styles import PALETTE
from slurm_bench.results.searches import Entry, Question
from slurm_bench.spec import conditions

KEY = "○ probe, ◇ rough guess, △ at least, ▽ at most, ★ answer, dotted: the servers failed"
_ONLY_IN_THE_LEGEND = [math.nan]
_WIDE = 5
_TICKS = [round(digit * 10.0**power, 6) for power in range(-3, 8) for digit in (1, 2, 5)]


def _symbol(trial: Trial, name: str) -> str:
    estimate = trial.estimates.metrics[name]
    if estimate.is_two_sided:
        return "diamond-open" if estimate.rough else "circle-open"
    return "triangle-up-open" if estimate.up > estimate.down else "triangle-down-open"


def _scale(values: list[float]) -> dict[str, Any]:
    """A logarithmic axis has no room for 0, and no ticks in a narrow range."""
    is_wide = values and 0 < _WIDE * min(values) < max(values)
    return {"type": "log", "tickvals": _TICKS} if is_wide else {"type": "linear"}


def _add_entry(figure: Any, entry: Entry, name: str, colour: str) -> None:
    label, trials = plots.text(entry.search.series), entry.record.trials
    numbered = [(at, trial) for at, trial in enumerate(trials, 1) if trial.id != entry.search.answer]
    drawn = [(at, trial) for at, trial in numbered if name in trial.estimates.metrics]
    values = [trial.estimates.metrics[name].value for _, trial in drawn]
    common = {"mode": "markers", "name": label, "legendgroup": label, "hoverinfo": "text"}
    figure.add_scatter(
        x=[trial.level for _, trial in drawn] or _ONLY_IN_THE_LEGEND,
        y=values or _ONLY_IN_THE_LEGEND,
        hovertext=[f"{label}, probe {at}: {show(value)}" for (at, _), value in zip(drawn, values, strict=True)],
        marker={"color": colour, "size": 9, "symbol": [_symbol(trial, name) for _, trial in drawn] or "circle-open"},
        **common,
    )
    if row := entry.row:
        figure.add_scatter(
            x=[row.rate or row.concurrency],
            y=[row[name]],
            hovertext=[f"{label}, the answer: {show(row[name])}"],
            marker={"color": colour, "size": 16, "symbol": "star"},
            showlegend=False,
            **common,
        )
    for level in {trial.level for trial in trials if trial.problem}:
        figure.add_vline(level, line={"color": colour, "dash": "dot", "width": 1})


def metrics_of(question: Question) -> list[str]:
    """The metrics that the limit names, and then the one that is maximized."""
    return [*question.figures[1:], question.maximize]


def draw(question: Question, name: str, simulated: bool, colours: Mapping[str, str]) -> Any:
    """One metric of the probes against their load, with the limit on that metric. `colours` are by label."""
    limit = conditions.thresholds(Condition(question.where)).get(name, 0)
    figure = frames.optional("plotly.graph_objects").Figure()
    trials = [trial for entry in question.entries for trial in entry.record.trials]
    levels = [trial.level for trial in trials] or [1]
    for at, entry in enumerate(question.entries):
        _add_entry(figure, entry, name, colours.get(entry.search.series) or PALETTE[at % len(PALETTE)])
    if limit > 0:
        figure.add_scatter(
            x=[min(levels) / 1.2, max(levels) * 1.2],
            y=[limit, limit],
            mode="lines+text",
            text=[f"limit {show(limit)}", ""],
            textposition="top right",
            line={"color": "#b91c1c", "dash": "dash"},
            name="limit",
            showlegend=False,
            hoverinfo="skip",
        )
    values = [trial.estimates.metrics[name].value for trial in trials if name in trial.estimates.metrics]
    figure.update_yaxes(title=METRICS[name].label, **_scale(values))
    figure.update_xaxes(title=plots.LOADS[question.entries[0].search.axis].label, **_scale(levels))
    return plots.titled(figure, plots.text(question.where), KEY, simulated)
