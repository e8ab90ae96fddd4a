"""Choose the best evidence of the noise between server starts: `load.starts`, earlier runs, or else the default."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

from slurm_bench.contract.results import DEFAULT_BETWEEN_STARTS
from slurm_bench.results.comparison import differences, noise
from slurm_bench.results.comparison.noise import Spread, StartNoise
from slurm_bench.results.result import Result, grouped
from slurm_bench.spec.workload import level_of


def _same_point(row: Result) -> Hashable:
    """Equal for a point and its counterparts in the benchmark's other runs."""
    level = tuple(row.answered_slos) or level_of(row.point.load)
    return row.membership.series, row.hardware, row.workload().without("model"), level


def _share_a_start(a: Result, b: Result) -> bool:
    def starts(row: Result) -> set[Hashable]:
        return {(row.directory.path, one.job, one.point.deployment_digest) for one in row.each_start}

    return starts(a) == starts(b) and not a.reused


def over_runs(rows: Sequence[Result], metric: str, assumed: float = DEFAULT_BETWEEN_STARTS) -> StartNoise:
    """The noise between starts, from one point's results in successive runs.

    A change of the settings or of the software can only widen the gaps between runs. So all the runs can show that the
    noise is less than `assumed`, but only runs in which nothing changed can show that it is more.
    """

    def estimate(groups: Iterable[Sequence[Result]]) -> StartNoise:
        gaps = [gap for own in groups for gap in noise.gaps_of([row.each_start[0][metric] for row in own])]
        return noise.from_gaps(gaps, assumed)

    found = estimate([rows])
    return found if found.deviation <= assumed else estimate(grouped(rows, differences.all_that_ran).values())


class StartNoiseEstimator:
    """The noise between starts for one comparison.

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
        return grouped(measured, _same_point)

    def _measured_on_starts(self, metric: str) -> StartNoise | None:
        if metric not in self._from_starts:
            rows = [row for row in self._repeated if row.judged(metric) is not None]
            # The loads of one series share its starts, so they add no degrees of freedom.
            series = grouped(rows, lambda row: (row.directory.path, row.point.deployment_digest)).values()
            freedom = sum(max(row.starts for row in own) - 1 for own in series)
            values = [[one[metric] for one in row.each_start] for row in rows]
            self._from_starts[metric] = noise.from_starts(values, freedom)
        return self._from_starts[metric]

    def _measured_over_time(self, row: Result, metric: str) -> StartNoise | None:
        runs = [one for one in self._history.get(_same_point(row), ()) if one.judged(metric) is not None]
        found = over_runs(runs, metric)
        return found if found.source == "history" else None

    def spread(self, a: Result, b: Result, metric: str, widths: tuple[float | None, float | None]) -> Spread:
        """The spread of the ratio of two points' figures, whose intervals within their starts are `widths`."""
        found = self._measured_on_starts(metric)
        if found is None:
            each = filter(None, (self._measured_over_time(row, metric) for row in (a, b)))
            found = max(each, key=lambda one: one.deviation, default=noise.DEFAULT)
        weight = 0 if _share_a_start(a, b) else math.sqrt(1 / a.starts + 1 / b.starts)
        return Spread(*widths, found, weight)


def in_words(spreads: Iterable[Spread]) -> str:
    """The sentence that tells what a verdict has taken for the noise between starts."""
    used = [spread.starts for spread in spreads if spread.weight]
    if not used:
        return "Both sides were measured on one server start, so the noise is that of their requests."
    said = []
    for source in dict.fromkeys(one.source for one in used):
        sizes = [one.deviation for one in used if one.source == source]
        size = " to ".join(dict.fromkeys(f"{value:.1%}" for value in (min(sizes), max(sizes))))
        said.append(
            {
                "default": f"assumed to be {size} (the default; set load.starts to measure it)",
                "starts": f"measured as {size} over load.starts",
                "history": f"estimated as {size} from the benchmark's earlier runs",
            }[source]
        )
    return f"The noise includes the deviation between server starts, which is {', or '.join(said)}."
