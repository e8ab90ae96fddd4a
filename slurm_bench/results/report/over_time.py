"""Add a benchmark's history to the report: its changes with the worst first, a chart for each metric, and a table."""

import math
from collections.abc import Sequence
from dataclasses import replace

from slurm_bench.results.frontier import gain_sign
from slurm_bench.results.history.history import ChangeEvent, History
from slurm_bench.results.history.time_series import TimeSeries
from slurm_bench.results.report.model import (
    Block,
    Bullets,
    Finding,
    Heading,
    HistoryChart,
    Part,
    Section,
    Table,
    Urgency,
)
from slurm_bench.results.result import Result
from slurm_bench.results.wording import first_few

_ID, _TITLE = "over-time", "History"
_MOST_EVENTS = 5
_MOST_LINES = 4
"""How many events the summary shows, and how many points and differences it lists for each."""


def _worst_loss(series: TimeSeries) -> float:
    """Return the largest fraction by which a change made the metric worse. A point that fails has an infinite loss."""
    sign = gain_sign(series.metric)
    losses = (math.inf if change.after is None else -sign * (change.change or 0) for change in series.changes)
    return max(losses, default=-math.inf)


def _events(history: History) -> list[tuple[float, ChangeEvent]]:
    """Return each event with its largest loss. The worst event comes first, and so does the worst point within each."""
    events = []
    for onset in dict.fromkeys(change.onset for series in history.series for change in series.changes):
        in_event = [replace(s, changes=[c for c in s.changes if c.onset == onset]) for s in history.series]
        in_event.sort(key=_worst_loss, reverse=True)
        events.append((_worst_loss(in_event[0]), replace(history, series=in_event).events[0]))
    return sorted(events, key=lambda pair: -pair[0])


def _finding(loss: float, event: ChangeEvent) -> Finding:
    details = [
        *first_few(event.moves, _MOST_LINES, "point", _TITLE),
        *first_few(event.differs, _MOST_LINES, "difference", _TITLE),
    ]
    return Finding(Urgency.REGRESSION if loss > 0 else Urgency.ANSWER, event.headline, details, section=_ID)


def part(history: History, latest_rows: Sequence[Result]) -> Part:
    events = _events(history)
    summary = [_finding(loss, event) for loss, event in events[:_MOST_EVENTS]]
    if hidden := events[_MOST_EVENTS:]:
        worse = sum(loss > 0 for loss, _ in hidden)
        text = f'"{_TITLE}" lists {len(hidden)} more of {len(events)} changes, {worse} of them for the worse.'
        summary.append(Finding(Urgency.REGRESSION if worse else Urgency.NOTE, text, section=_ID))
    for line in history.verdict:
        is_aside = line in (*history.notes, *history.noise_from)
        summary.append(Finding(Urgency.NOTE if is_aside else Urgency.ANSWER, line))
    blocks: list[Block] = []
    if history.series:
        for metric in history.metrics:
            chart_id = f"history-{metric}" if blocks else "history"
            blocks.append(HistoryChart(chart_id, history.only_metric(metric), latest_rows))
        blocks.append(Table.from_texts(*history.table(), style="trend"))
    for _, event in events:
        blocks += [Heading(event.headline), Bullets([*event.moves, *event.differs])]
    return Part(summary, [Section(_ID, _TITLE, blocks)])
