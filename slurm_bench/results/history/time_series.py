"""Follow each point of a benchmark through its runs as a time series, and find its change points."""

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
from slurm_bench.spec.workload import SERVER_PARTS, Workload, level_of

_BARS = "▁▂▃▄▅▆▇█"
RUNS_IN_A_TREND = 30
"""How many of the latest runs a sparkline shows."""
_FLATTEST = 0.1
"""A sparkline's bars span at least this fraction of its largest value. Otherwise noise would look like a cliff."""


@dataclass(frozen=True)
class RunRef:
    """One run of a history: its name, when it was submitted, and its directory."""

    run: str
    started: str
    path: str


@dataclass(frozen=True)
class ChangePoint:
    """A change in one time series. `run` is the first run with the new value, or the first with a failure."""

    run: str
    started: str
    before: float
    after: float | None
    """The value after the change, or None if the point stopped succeeding."""
    change: float | None
    lasting: bool
    differs: dict[str, list[Any]]
    """The settings and versions that differ from the run before, each as [old, new]."""
    overloaded: bool = False
    """Whether the point has no value because its servers no longer keep up with its rate."""

    @property
    def onset(self) -> tuple[str, str, bool]:
        """A key that is equal for the change points which are reported as one event, and that sorts by time."""
        return self.started, self.run, self.lasting

    def __str__(self) -> str:
        if self.after is None:
            return "is overloaded" if self.overloaded else "fails"
        share = "" if self.change is None else f"{self.change:+.1%}, "
        return f"{share}from {show(self.before)} to {show(self.after)}"


@dataclass(frozen=True)
class TimeSeries:
    """One metric of one point or one search's answer over time. `values` and `states` have an item for each run."""

    label: str
    shape: str
    """The title of the workload."""
    load: str
    concurrency: int | None
    values: list[float | None]
    states: list[str | None]
    changes: list[ChangePoint]
    metric: str = ""
    noise: float = 0
    """The standard deviation between runs that changes were judged against, as a fraction of the value."""

    @property
    def trend(self) -> str:
        """A sparkline of the latest runs, with an x where the point failed or was overloaded."""
        values, states = self.values[-RUNS_IN_A_TREND:], self.states[-RUNS_IN_A_TREND:]
        known = [value for value in values if value is not None] or [0]
        span = max(max(known) - min(known), _FLATTEST * max(known)) or 1
        bottom = (max(known) + min(known) - span) / 2
        gaps = ["x" if state in ("failed", "invalid", "overloaded") else " " for state in states]
        return "".join(
            gap if value is None else _BARS[round((value - bottom) / span * (len(_BARS) - 1))]
            for value, gap in zip(values, gaps, strict=True)
        )


def _change(run: RunRef, old: Result, new: Result, before: float, after: float | None, lasting: bool) -> ChangePoint:
    change = after / before - 1 if before and after is not None else None
    overloaded = after is None and new.is_trusted
    differs = differences.over_time(old, new)
    return ChangePoint(run.run, run.started, before, after, change, lasting, differs, overloaded)


@dataclass(frozen=True)
class _FollowedPoint:
    """One point and one of its metrics, from which a `TimeSeries` is built."""

    rows: Mapping[int, Result]
    """The point's row in each run that has it, by the run's index."""
    load: str
    metric: str

    @cached_property
    def fakes(self) -> list[str]:
        """The fakes of the runs that are followed: none if any run has real output, else the latest run's."""
        per_run = [row.fakes for row in self.rows.values() if row.is_trusted]
        return list(per_run[-1]) if per_run and all(per_run) else []

    def _state(self, row: Result) -> str:
        if row.is_trusted and row.fakes != self.fakes:
            return "faked"
        has_no_latency = row.is_trusted and row.overloaded and self.metric in LATENCY_METRICS
        return "overloaded" if has_no_latency else str(row.state)

    def _value(self, row: Result) -> float | None:
        return row.judged(self.metric) if row.is_trusted and row.fakes == self.fakes else None

    @cached_property
    def measured(self) -> list[tuple[int, Result]]:
        """The runs that measured a value. A reused result is only a copy, and would make the noise look too small."""
        return [(index, row) for index, row in self.rows.items() if self._value(row) is not None and not row.reused]

    @cached_property
    def scatter(self) -> noise.StartNoise:
        """The noise between runs. Until there are enough runs, it comes from the default and the points' intervals."""
        rows, metric = [row for _, row in self.measured], self.metric
        widths = [row.ci95[metric] / row[metric] for row in rows if row[metric] and metric in row.ci95]
        within = median(widths or [0]) / noise.critical_value(noise.ONE_SIDE)
        assumed = math.hypot(DEFAULT_BETWEEN_STARTS, within)
        return start_noise.from_runs(rows, metric, assumed)

    def _steps(self, refs: Sequence[RunRef], series_count: int) -> Iterator[ChangePoint]:
        """Yield the change points at which the value moved. The history has `series_count` time series in all."""
        values = [row[self.metric] for _, row in self.measured]
        precision = max((row.search_precision for _, row in self.measured), default=0)
        for step in changepoints.find(values, self.scatter, series_count, precision):
            (_, old), (index, new) = self.measured[step.at - 1 : step.at + 1]
            yield _change(refs[index], old, new, step.before, step.after, step.is_lasting)

    def _failures(self, refs: Sequence[RunRef]) -> Iterator[ChangePoint]:
        """Yield the change points from which the point fails or is overloaded, lastingly or up to the latest run."""
        final_states = ("succeeded", "failed", "invalid", "overloaded")
        ended = [(index, row) for index, row in self.rows.items() if self._state(row) in final_states]
        by_outcome = itertools.groupby(ended, key=lambda pair: self._state(pair[1]) == "succeeded")
        streaks = [list(streak) for _, streak in by_outcome]
        for before, streak in itertools.pairwise(streaks):
            (_, old), (index, new) = before[-1], streak[0]
            is_lasting, value = len(streak) >= changepoints.LASTING, self._value(old)
            if value is not None and (is_lasting or streak is streaks[-1]):
                yield _change(refs[index], old, new, value, None, is_lasting)

    def build(self, label: str, shape: str, refs: Sequence[RunRef], series_count: int) -> TimeSeries:
        latest = self.rows[max(self.rows)]
        per_run = [self.rows.get(index) for index in range(len(refs))]
        return TimeSeries(
            label=label,
            shape=shape,
            load=self.load,
            concurrency=None if latest.slos else latest.concurrency,
            values=[self._value(row) if row else None for row in per_run],
            states=[self._state(row) if row else None for row in per_run],
            changes=sorted(
                [*self._steps(refs, series_count), *self._failures(refs)], key=lambda change: change.started
            ),
            metric=self.metric,
            noise=self.scatter.deviation,
        )


def _loads(row: Result) -> list[str]:
    """Name the loads that a row is followed as.

    An answer's load varies between runs, so it is followed by its SLOs. A failed search counts for all its SLOs.
    """
    return [f"the best within {where}" for where in row.slos] or [row.load_label]


def _followed_metrics(rows: Mapping[int, Result], default: str) -> list[str]:
    """Choose the metrics to follow a point by. At a rate, throughput is only the offered load, so latency is used."""
    paced = [row for row in rows.values() if judging.is_paced(row)]
    succeeded = [row for row in rows.values() if row.is_trusted]
    kept_up = [row for row in paced if row.is_trusted] if succeeded else paced
    return judging.latency_metrics(kept_up[0]) if kept_up else [default]


def follow_points(
    runs: Sequence[Sequence[Result]], refs: Sequence[RunRef], metric: str, is_default: bool
) -> list[TimeSeries]:
    """Return the time series of all points. `runs` holds the rows of each run of `refs`, oldest first.

    With `is_default`, the user did not name `metric`, and a point at a rate is followed by its latencies instead.
    """
    points: dict[tuple[str, str, Workload, str], dict[int, Result]] = {}
    for index, rows in enumerate(runs):
        unprofiled = [row for row in rows if not row.profiled]
        # Of two rows for one point, the one that succeeded comes last, and replaces the other.
        for row in sorted(unprofiled, key=lambda row: (row.is_trusted, bool(row.parent))):
            workload = row.workload([metric]).without(*SERVER_PARTS)
            for load in _loads(row):
                points.setdefault((row.membership.series, row.hardware, workload, load), {})[index] = row
    latest = {key: rows[max(rows)] for key, rows in points.items()}
    titles = workloads.titles(list(latest.values()), [metric], ignoring=SERVER_PARTS)
    order = {label: n for n, label in enumerate(dict.fromkeys(row.label for rows in runs[::-1] for row in rows))}
    names_hardware = len({row.hardware for row in latest.values()}) > 1

    def rank(key: tuple[str, str, Workload, str]) -> tuple[object, ...]:
        row = latest[key]
        level = () if row.slos else level_of(row.point.load)
        return order[row.label], row.hardware, row.isl or 0, row.osl or 0, titles[id(row)], level

    followed: list[tuple[_FollowedPoint, str, str]] = []
    for key in sorted(points, key=rank):
        row, load = latest[key], key[-1]
        label = f"{row.label} {row.hardware}" if names_hardware else row.label
        metrics = _followed_metrics(points[key], metric) if is_default else [metric]
        followed += [(_FollowedPoint(points[key], load, name), label, titles[id(row)]) for name in metrics]
    return [point.build(label, title, refs, len(followed)) for point, label, title in followed]
