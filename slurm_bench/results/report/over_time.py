"""A benchmark's history in the report: its changes with the worst first, a chart for each metric, and a table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from slurm_bench.results.frontier import sign_of
from slurm_bench.results.history.history import Event, History
from slurm_bench.results.history.time_series import ChangePoint, TimeSeries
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
from slurm_bench.results.report.wording import first_of
from slurm_bench.results.result import Result

_ID, _TITLE = "over-time", "History"
_MOST_EVENTS = 5
_MOST_LINES = 4


def _loss(track: TimeSeries, shift: ChangePoint) -> float:
    """The share by which the change made the metric worse. It is infinite if the point no longer has a figure."""
    return math.inf if shift.after is None else -sign_of(track.metric) * (shift.change or 0)


def _worst_loss(track: TimeSeries) -> float:
    return max((_loss(track, shift) for shift in track.changes), default=-math.inf)


def _events(history: History) -> list[tuple[float, Event]]:
    """Each event with its largest loss. The worst event comes first, and so does the worst point within each."""
    found = []
    for start in dict.fromkeys(_start(shift) for track in history.series for shift in track.changes):
        tracks = [replace(one, changes=[s for s in one.changes if _start(s) == start]) for one in history.series]
        tracks.sort(key=_worst_loss, reverse=True)
        found.append((_worst_loss(tracks[0]), replace(history, series=tracks).events[0]))
    return sorted(found, key=lambda pair: -pair[0])


def _start(shift: ChangePoint) -> tuple[str, str, bool]:
    return shift.started, shift.run, shift.lasting


def _finding(loss: float, event: Event) -> Finding:
    details = [
        *first_of(event.moves, _MOST_LINES, "point", _TITLE),
        *first_of(event.differs, _MOST_LINES, "difference", _TITLE),
    ]
    return Finding(Urgency.REGRESSION if loss > 0 else Urgency.ANSWER, event.headline, details, section=_ID)


def part(history: History, latest_rows: Sequence[Result]) -> Part:
    events = _events(history)
    summary = [_finding(*one) for one in events[:_MOST_EVENTS]]
    if hidden := events[_MOST_EVENTS:]:
        worse = sum(loss > 0 for loss, _ in hidden)
        text = f'"{_TITLE}" lists {len(hidden)} more of {len(events)} changes, {worse} of them for the worse.'
        summary.append(Finding(Urgency.REGRESSION if worse else Urgency.NOTE, text, section=_ID))
    for line in history.verdict:
        is_aside = line in (*history.notes, *history.noise_from)
        summary.append(Finding(Urgency.NOTE if is_aside else Urgency.ANSWER, line))
    blocks: list[Block] = []
    if history.series:
        ids = ["history", *(f"history-{metric}" for metric in history.metrics[1:])]
        blocks += [
            HistoryChart(id, history.of_metric(name), latest_rows)
            for id, name in zip(ids, history.metrics, strict=True)
        ]
        blocks.append(Table.of_texts(*history.table(), style="trend"))
    for _, event in events:
        blocks += [Heading(event.headline), Bullets([*event.moves, *event.differs])]
    return Part(summary, [Section(_ID, _TITLE, blocks)])
