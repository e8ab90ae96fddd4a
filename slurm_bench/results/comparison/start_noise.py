"""Estimate the noise between server starts from the best evidence: `load.starts`, earlier runs, or else the default."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

from slurm_bench.contract.results import DEFAULT_BETWEEN_STARTS
from slurm_bench.results.comparison import differences, noise
from slurm_bench.results.comparison.noise import Spread, StartNoise
from slurm_bench.results.result import Result, grouped
from slurm_bench.results.wording import percent_range
from slurm_bench.spec.workload import level_of

_SOURCE_PHRASES = {
    "default": "assumed to be {} (the default; set load.starts to measure it)",
    "starts": "measured as {} over load.starts",
    "history": "estimated as {} from the benchmark's earlier runs",
}


def _point_key(row: Result) -> Hashable:
    """Return a key that is equal for a point and its counterparts in the benchmark's other runs."""
    level = tuple(row.answered_slos) or level_of(row.point.load)
    return row.membership.series, row.hardware, row.workload().without("model"), level


def _share_a_start(a: Result, b: Result) -> bool:
    def starts(row: Result) -> set[Hashable]:
        return {(row.directory.path, start.job, start.point.deployment_digest) for start in row.each_start}

    return starts(a) == starts(b) and not a.reused


def from_runs(rows: Sequence[Result], metric: str, assumed: float = DEFAULT_BETWEEN_STARTS) -> StartNoise:
    """Estimate the noise between starts from one point's results in successive runs.

    A change of the settings or of the software can only widen the gaps between runs. So all the runs can show that the
    noise is less than `assumed`, but only runs in which nothing changed can show that it is more.
    """

    def estimate(groups: Iterable[Sequence[Result]]) -> StartNoise:
        gaps = [gap for group in groups for gap in noise.relative_gaps([row.each_start[0][metric] for row in group])]
        return noise.from_gaps(gaps, assumed)

    overall = estimate([rows])
    return overall if overall.deviation <= assumed else estimate(grouped(rows, differences.setup_key).values())


class StartNoiseEstimator:
    """Estimates the noise between server starts for one comparison.

    `rows` are the points that are compared, and `earlier` holds the rows of the benchmark's earlier runs, oldest first.
    """

    def __init__(self, rows: Sequence[Result] = (), earlier: Iterable[Sequence[Result]] = ()) -> None:
        # A run that is compared with itself must not count twice.
        repeated = {(row.directory.path, row.id): row for row in rows if row.is_trusted and row.starts > 1}
        self._repeated = list(repeated.values())
        self._earlier = earlier
        self._from_starts: dict[str, StartNoise | None] = {}

    @cached_property
    def _history(self) -> dict[Hashable, list[Result]]:
        measured = (row for rows in self._earlier for row in rows if row.is_trusted and not row.reused)
        return grouped(measured, _point_key)

    def _measured_on_starts(self, metric: str) -> StartNoise | None:
        if metric not in self._from_starts:
            rows = [row for row in self._repeated if row.judged(metric) is not None]
            # The loads of one series share its starts, so they add no degrees of freedom.
            series = grouped(rows, lambda row: (row.directory.path, row.point.deployment_digest)).values()
            freedom = sum(max(row.starts for row in group) - 1 for group in series)
            values = [[start[metric] for start in row.each_start] for row in rows]
            self._from_starts[metric] = noise.from_starts(values, freedom)
        return self._from_starts[metric]

    def _measured_over_time(self, row: Result, metric: str) -> StartNoise | None:
        runs = [past for past in self._history.get(_point_key(row), ()) if past.judged(metric) is not None]
        estimate = from_runs(runs, metric)
        return estimate if estimate.source == "history" else None

    def spread(self, a: Result, b: Result, metric: str, widths: tuple[float | None, float | None]) -> Spread:
        """Return the uncertainty in the ratio of two points' values, given their half-widths within their starts."""
        estimate = self._measured_on_starts(metric)
        if estimate is None:
            from_history = filter(None, (self._measured_over_time(row, metric) for row in (a, b)))
            estimate = max(from_history, key=lambda candidate: candidate.deviation, default=noise.DEFAULT)
        weight = 0 if _share_a_start(a, b) else math.sqrt(1 / a.starts + 1 / b.starts)
        return Spread(*widths, estimate, weight)


def describe_start_noise(spreads: Iterable[Spread]) -> str:
    """Return the sentence that says which estimates of the noise between starts a verdict has used."""
    used = [spread.starts for spread in spreads if spread.weight]
    if not used:
        return "Both sides were measured on one server start, so the noise is that of their requests."
    phrases = [
        _SOURCE_PHRASES[source].format(percent_range([estimate.deviation for estimate in estimates]))
        for source, estimates in grouped(used, lambda estimate: estimate.source).items()
    ]
    return f"The noise includes the deviation between server starts, which is {', or '.join(phrases)}."
