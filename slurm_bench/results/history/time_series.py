"""Follow each point of a benchmark through its runs, and find where its figure changed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

from slurm_bench.contract.results import DEFAULT_BETWEEN_STARTS, show
from slurm_bench.metrics.table import LATENCY_METRICS
from slurm_bench.results import workloads
from slurm_bench.results.comparison import differences, judging, noise, start_noise
from slurm_bench.results.history import changepoints
from slurm_bench.results.result import Result
from slurm_bench.spec.workload import OF_THE_SERVERS, Workload, level_of

_BARS = "▁▂▃▄▅▆▇█"
RUNS_IN_A_TREND = 30
_FLATTEST = 0.1
"""A trend's bars span at least this share of its figure, or noise would look like a cliff."""


@dataclass(frozen=True)
class RunRef:
    run: str
    started: str
    path: str


@dataclass(frozen=True)
class ChangePoint:
    """`run` is the first with the new level, or the first that failed."""

    run: str
    started: str
    before: float
    after: float | None
    """None where the point stopped succeeding."""
    change: float | None
    lasting: bool
    differs: dict[str, list[Any]]
    """From the run before it, as [old, new]."""
    overloaded: bool = False
    """Whether the point has no figure because its servers no longer keep up with its rate."""

    def __str__(self) -> str:
        if self.after is None:
            return "is overloaded" if self.overloaded else "fails"
        share = "" if self.change is None else f"{self.change:+.1%}, "
        return f"{share}from {show(self.before)} to {show(self.after)}"


@dataclass(frozen=True)
class TimeSeries:
    """One point, or one search's answer. Its lists have an item for each run."""

    label: str
    shape: str
    load: str
    concurrency: int | None
    values: list[float | None]
    states: list[str | None]
    changes: list[ChangePoint]
    metric: str = ""
    noise: float = 0
    """The standard deviation between runs that a change was judged against, as a share of the figure."""

    @property
    def trend(self) -> str:
        values, states = self.values[-RUNS_IN_A_TREND:], self.states[-RUNS_IN_A_TREND:]
        known = [value for value in values if value is not None] or [0]
        span = max(max(known) - min(known), _FLATTEST * max(known)) or 1
        bottom = (max(known) + min(known) - span) / 2
        gaps = ["x" if state in ("failed", "invalid", "overloaded") else " " for state in states]
        return "".join(
            gap if value is None else _BARS[round((value - bottom) / span * (len(_BARS) - 1))]
            for value, gap in zip(values, gaps, strict=True)
        )


def _shift(night: RunRef, old: Result, new: Result, before: float, after: float | None, lasting: bool) -> ChangePoint:
    change = after / before - 1 if before and after is not None else None
    overloaded = after is None and new.is_trusted
    return ChangePoint(
        night.run, night.started, before, after, change, lasting, differences.over_time(old, new), overloaded
    )


@dataclass(frozen=True)
class _Followed:
    """One point and one of its metrics, with the point's row in each run that has it."""

    rows: Mapping[int, Result]
    load: str
    metric: str

    @cached_property
    def fakes(self) -> list[str]:
        """A track follows the runs with real output or, if there are none, those that fake the same as the latest."""
        each = [row.fakes for row in self.rows.values() if row.is_trusted]
        return list(each[-1]) if each and all(each) else []

    def state_of(self, row: Result) -> str:
        if row.is_trusted and row.fakes != self.fakes:
            return "faked"
        has_no_latency = row.is_trusted and row.overloaded and self.metric in LATENCY_METRICS
        return "overloaded" if has_no_latency else str(row.state)

    def value_of(self, row: Result) -> float | None:
        return row.judged(self.metric) if row.is_trusted and row.fakes == self.fakes else None

    @cached_property
    def measured(self) -> list[tuple[int, Result]]:
        """A reused result is a copy, which would make the noise look small."""
        return [(at, row) for at, row in self.rows.items() if self.value_of(row) is not None and not row.reused]

    @cached_property
    def scatter(self) -> noise.StartNoise:
        """Until the runs show their own scatter, it is taken from the default and the points' intervals."""
        rows, metric = [row for _, row in self.measured], self.metric
        widths = [row.ci95[metric] / row[metric] for row in rows if row[metric] and metric in row.ci95]
        within = median(widths or [0]) / noise.deviations(noise.ONE_SIDE)
        assumed = math.hypot(DEFAULT_BETWEEN_STARTS, within)
        return start_noise.over_runs(rows, metric, assumed)

    def shifts(self, nights: Sequence[RunRef], tracks: int) -> Iterator[ChangePoint]:
        values = [row[self.metric] for _, row in self.measured]
        precision = max((row.search_precision for _, row in self.measured), default=0)
        for step in changepoints.find(values, self.scatter, tracks, precision):
            (_, old), (at, new) = self.measured[step.at - 1 : step.at + 1]
            yield _shift(nights[at], old, new, step.before, step.after, step.is_lasting)

    def breakdowns(self, nights: Sequence[RunRef]) -> Iterator[ChangePoint]:
        """Where a point that had a figure fails or is overloaded for some runs in a row, or up to the latest."""
        endings = ("succeeded", "failed", "invalid", "overloaded")
        ended = [(at, row) for at, row in self.rows.items() if self.state_of(row) in endings]
        by_outcome = itertools.groupby(ended, key=lambda pair: self.state_of(pair[1]) == "succeeded")
        streaks = [list(streak) for _, streak in by_outcome]
        for before, streak in itertools.pairwise(streaks):
            (_, old), (at, new) = before[-1], streak[0]
            is_lasting, value = len(streak) >= changepoints.LASTING, self.value_of(old)
            if value is not None and (is_lasting or streak is streaks[-1]):
                yield _shift(nights[at], old, new, value, None, is_lasting)

    def track(self, label: str, shape: str, nights: Sequence[RunRef], tracks: int) -> TimeSeries:
        latest = self.rows[max(self.rows)]
        each = [self.rows.get(at) for at in range(len(nights))]
        return TimeSeries(
            label=label,
            shape=shape,
            load=self.load,
            concurrency=None if latest.slos else latest.concurrency,
            values=[self.value_of(row) if row else None for row in each],
            states=[self.state_of(row) if row else None for row in each],
            changes=sorted([*self.shifts(nights, tracks), *self.breakdowns(nights)], key=lambda shift: shift.started),
            metric=self.metric,
            noise=self.scatter.deviation,
        )


def _loads(row: Result) -> list[str]:
    """An answer's load differs from run to run, so it goes by its limits. A search that failed stands for all."""
    return [f"the best within {where}" for where in row.slos] or [row.load_label]


def _metrics_of(rows: Mapping[int, Result], default: str) -> list[str]:
    """At a rate, throughput is only the offered load, so the point is followed by its latencies."""
    paced = [row for row in rows.values() if judging.is_paced(row)]
    succeeded = [row for row in rows.values() if row.is_trusted]
    kept_up = [row for row in paced if row.is_trusted] if succeeded else paced
    return judging.latencies_of(kept_up[0]) if kept_up else [default]


def tracks_of(
    runs: Sequence[Sequence[Result]], nights: Sequence[RunRef], metric: str, is_default: bool
) -> list[TimeSeries]:
    found: dict[tuple[str, str, Workload, str], dict[int, Result]] = {}
    for at, rows in enumerate(runs):
        # Of two rows for one point, the one that succeeded is taken.
        for row in sorted(
            (row for row in rows if not row.profiled), key=lambda row: (row.is_trusted, bool(row.parent))
        ):
            workload = row.workload([metric]).without(*OF_THE_SERVERS)
            for load in _loads(row):
                found.setdefault((row.membership.series, row.hardware, workload, load), {})[at] = row
    latest = {key: rows[max(rows)] for key, rows in found.items()}
    titles = workloads.titles(list(latest.values()), [metric], ignoring=OF_THE_SERVERS)
    order = {label: at for at, label in enumerate(dict.fromkeys(r.label for rows in runs[::-1] for r in rows))}
    several_kinds = len({row.hardware for row in latest.values()}) > 1

    def rank(key: tuple[str, str, Workload, str]) -> tuple[object, ...]:
        row = latest[key]
        level = () if row.slos else level_of(row.point.load)
        return order[row.label], row.hardware, row.isl or 0, row.osl or 0, titles[id(row)], level

    followed = [
        (latest[key], _Followed(found[key], key[3], name))
        for key in sorted(found, key=rank)
        for name in (_metrics_of(found[key], metric) if is_default else [metric])
    ]
    tracks = []
    for row, one in followed:
        label = f"{row.label} {row.hardware}" if several_kinds else row.label
        tracks.append(one.track(label, titles[id(row)], nights, len(followed)))
    return tracks
