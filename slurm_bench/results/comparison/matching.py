"""Find the points of two series that were sent the same load, and judge each such pair."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from slurm_bench.metrics.table import LATENCY_METRICS
from slurm_bench.results.comparison import findings, judging, point_comparison
from slurm_bench.results.comparison.findings import Match
from slurm_bench.results.comparison.series import Series, SeriesPair
from slurm_bench.results.comparison.start_noise import StartNoiseEstimator
from slurm_bench.results.result import Result, grouped
from slurm_bench.spec.workload import LEVEL, OF_THE_SERVERS, Workload, level_of

_LOST = ("failed", "invalid")


@dataclass(frozen=True)
class Matcher:
    """The rules of one comparison."""

    metric: str
    is_default_metric: bool
    is_gate: bool
    usable: Sequence[str]
    """The states of the points whose figures count."""
    free: Sequence[str]
    """The fields of the load in which the two sides are meant to differ."""
    noise: StartNoiseEstimator

    @property
    def ignored(self) -> list[str]:
        """A comparison names a difference in the model or in the fakes, and does not keep such points apart."""
        return [*OF_THE_SERVERS, *self.free]

    def workload(self, row: Result) -> Workload:
        return row.workload([self.metric]).without(*self.ignored)

    def _by_load(self, rows: Sequence[Result], by_limit: bool) -> dict[tuple[Workload, Hashable], Result]:
        """Of several points at one load, the last that can be used. A point's copy comes after it."""
        found: dict[tuple[Workload, Hashable], Result] = {}
        for row in sorted(rows, key=lambda row: (row.state in self.usable, bool(row.parent))):
            if by_limit and row.slos:
                found |= {(self.workload(row), where): row for where in row.slos}
            else:
                load = {name: row.point.load[name] for name in row.point.load.keys() & set(LEVEL) - {*self.free}}
                found[self.workload(row), level_of(load)] = row
        return found

    def partners(self, duel: SeriesPair, profiled: bool = False) -> list[tuple[Hashable, Result, Result]]:
        """Points of the same load, or the answers to one limit if both series were searched.

        Each pair comes with a key that is equal for the pairs that belong in one table.
        """
        by_limit = all(any(row.slos for row in arm.rows) for arm in duel)
        ours, theirs = (self._by_load([row for row in arm.rows if row.profiled == profiled], by_limit) for arm in duel)
        return [
            ((workload, level if isinstance(level, str) else None), row, theirs[workload, level])
            for (workload, level), row in ours.items()
            if (workload, level) in theirs
        ]

    def curves(self, arm: Series) -> dict[Workload, Series]:
        """The usable points of a series, by their workload."""
        workloads = grouped([row for row in arm.rows if not row.profiled], self.workload)
        usable = {key: [row for row in own if row.state in self.usable] for key, own in workloads.items()}
        return {key: Series(arm.name, rows) for key, rows in usable.items()}

    def _metrics(self, a: Result, b: Result) -> list[str]:
        """At a rate, throughput is only the offered load, so latency is judged in its place."""
        measured = [row for row in (a, b) if row.state in self.usable]
        paced = [row for row in measured if judging.is_paced(row)]
        if not paced or not judging.follows_the_offered_load(self.metric):
            return [self.metric]
        latencies = judging.latencies_of(paced[0])
        if self.is_default_metric:
            return latencies
        return [self.metric, *latencies] if self.is_gate else [self.metric]

    def matches(self, a: Result, b: Result) -> Iterator[tuple[str, Match]]:
        """The pair under each metric that it is judged by. A pair that cannot be judged gives nothing."""
        rows = {"a": a, "b": b}
        for metric in self._metrics(a, b):
            standing = [arm for arm, row in rows.items() if self._has(row, metric)]
            if len(standing) == 2:
                yield metric, Match(point_comparison.measured(a, b, metric, self.noise), rows)
            elif standing and (how := self._how_it_lost(b if standing == ["a"] else a, metric)):
                yield metric, Match(point_comparison.forfeited(a, b, metric, standing[0], how), rows)

    def _has(self, row: Result, metric: str) -> bool:
        return row.state in self.usable and row.judged(metric) is not None

    def _how_it_lost(self, row: Result, metric: str) -> str | None:
        if row.state in self.usable:
            return findings.OVERLOADED if row.overloaded and metric in LATENCY_METRICS else None
        if row.state not in _LOST:
            return None
        kind = (row.error or {}).get("kind", "unknown")
        return f"{'is invalid' if row.state == 'invalid' else 'failed'} ({kind})"
