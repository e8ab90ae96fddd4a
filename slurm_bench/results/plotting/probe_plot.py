"""Plot the probes of competing searches against their SLO."""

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
from slurm_bench.results.searches import LayoutSearch, SearchRanking
from slurm_bench.spec import conditions

KEY = "○ probe, ◇ rough guess, △ at least, ▽ at most, ★ answer, dotted: the servers failed"
_ONLY_IN_THE_LEGEND = [math.nan]
"""The coordinates of a trace that has no point to draw, but must still appear in the legend."""
_WIDE = 5
"""An axis is logarithmic if its largest value is more than this many times its smallest."""
_TICKS = [round(digit * 10.0**power, 6) for power in range(-3, 8) for digit in (1, 2, 5)]


def _symbol(trial: Trial, name: str) -> str:
    estimate = trial.estimates.metrics[name]
    if estimate.is_two_sided:
        return "diamond-open" if estimate.rough else "circle-open"
    return "triangle-up-open" if estimate.up > estimate.down else "triangle-down-open"


def _scale(values: list[float]) -> dict[str, Any]:
    """Choose the type of an axis. A logarithmic axis cannot show 0, and has no ticks in a narrow range."""
    is_wide = values and 0 < _WIDE * min(values) < max(values)
    return {"type": "log", "tickvals": _TICKS} if is_wide else {"type": "linear"}


def _add_entry(figure: Any, entry: LayoutSearch, name: str, colour: str) -> None:
    """Draw one layout's probes, its answer, and a dotted line at each load level at which its servers failed."""
    label, trials = plots.escaped(entry.search.series), entry.record.trials
    numbered = [(number, trial) for number, trial in enumerate(trials, 1) if trial.id != entry.search.answer]
    drawn = [(number, trial) for number, trial in numbered if name in trial.estimates.metrics]
    values = [trial.estimates.metrics[name].value for _, trial in drawn]
    common = {"mode": "markers", "name": label, "legendgroup": label, "hoverinfo": "text"}
    figure.add_scatter(
        x=[trial.level for _, trial in drawn] or _ONLY_IN_THE_LEGEND,
        y=values or _ONLY_IN_THE_LEGEND,
        hovertext=[f"{label}, probe {number}: {show(value)}" for (number, _), value in zip(drawn, values, strict=True)],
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


def draw(ranking: SearchRanking, name: str, simulated: bool, colours: Mapping[str, str]) -> Any:
    """Return a figure of the probes' metric `name` against their load, with the SLO. `colours` is keyed by label."""
    threshold = conditions.thresholds(Condition(ranking.where)).get(name, 0)
    figure = frames.import_extra("plotly.graph_objects").Figure()
    trials = [trial for entry in ranking.entries for trial in entry.record.trials]
    levels = [trial.level for trial in trials] or [1]
    for index, entry in enumerate(ranking.entries):
        _add_entry(figure, entry, name, colours.get(entry.search.series) or PALETTE[index % len(PALETTE)])
    if threshold > 0:
        figure.add_scatter(
            x=[min(levels) / 1.2, max(levels) * 1.2],
            y=[threshold, threshold],
            mode="lines+text",
            text=[f"limit {show(threshold)}", ""],
            textposition="top right",
            line={"color": "#b91c1c", "dash": "dash"},
            name="limit",
            showlegend=False,
            hoverinfo="skip",
        )
    values = [trial.estimates.metrics[name].value for trial in trials if name in trial.estimates.metrics]
    figure.update_yaxes(title=METRICS[name].label, **_scale(values))
    figure.update_xaxes(title=plots.LOADS[ranking.entries[0].search.axis].label, **_scale(levels))
    return plots.titled(figure, plots.escaped(ranking.where), KEY, simulated)
