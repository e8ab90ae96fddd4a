"""Find each point's partner in the other series of a pair, and compare the two by each metric that applies."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from slurm_bench.metrics.table import LATENCY_METRICS
from slurm_bench.results.comparison import judging
from slurm_bench.results.comparison.point_comparison import ComparedPoints, by_forfeit, by_measurement
from slurm_bench.results.comparison.series import Series, SeriesPair
from slurm_bench.results.comparison.start_noise import StartNoiseEstimator
from slurm_bench.results.result import Result, grouped
from slurm_bench.spec.workload import SERVER_PARTS, Workload, level_of


@dataclass(frozen=True)
class Matcher:
    """The rules by which one comparison pairs points and judges them."""

    metric: str
    is_default_metric: bool
    is_gate: bool
    usable_states: Sequence[str]
    """The states of the points whose metrics count."""
    may_differ: Sequence[str]
    """The fields of the load in which the two sides are meant to differ."""
    noise: StartNoiseEstimator
    titles: Mapping[int, str]
    """The title of each row's workload, by the row's `id()`."""

    def is_usable(self, row: Result) -> bool:
        return row.state in self.usable_states

    def workload(self, row: Result) -> Workload:
        """Return what partners must share. They may differ in the model or the fakes, which the findings then say."""
        return row.workload([self.metric]).without(*SERVER_PARTS, *self.may_differ)

    def _index(self, series: Series, profiled: bool, by_slo: bool) -> dict[tuple[Workload, Hashable], Result]:
        """Index a series' rows by their workload, and their SLO or load level.

        Among rows with the same key, a usable one is preferred, and then a rerun's copy, and then the last.
        """
        rows = [row for row in series.rows if row.profiled == profiled]
        index: dict[tuple[Workload, Hashable], Result] = {}
        for row in sorted(rows, key=lambda row: (self.is_usable(row), bool(row.parent))):
            if by_slo and row.slos:
                index |= {(self.workload(row), slo): row for slo in row.slos}
            else:
                load = {name: value for name, value in row.point.load.items() if name not in self.may_differ}
                index[self.workload(row), level_of(load)] = row
        return index

    def partners(self, pair: SeriesPair, profiled: bool = False) -> list[tuple[Hashable, Result, Result]]:
        """Pair the points that have the same load or, if both series were searched, the answers for the same SLO.

        Return (key, A's row, B's row) for each. The key is equal for the partners that belong in one table.
        `profiled` pairs the profiled points instead of the others.
        """
        by_slo = all(any(row.slos for row in series.rows) for series in pair)
        old, new = (self._index(series, profiled, by_slo) for series in pair)
        return [
            ((workload, slo_or_level if isinstance(slo_or_level, str) else None), row, new[workload, slo_or_level])
            for (workload, slo_or_level), row in old.items()
            if (workload, slo_or_level) in new
        ]

    def curves(self, series: Series) -> dict[Workload, Series]:
        """Split a series by workload, and keep only the usable points. A curve may be left without any."""
        groups = grouped([row for row in series.rows if not row.profiled], self.workload)
        return {workload: Series(series.name, list(filter(self.is_usable, rows))) for workload, rows in groups.items()}

    def _judged_metrics(self, a: Result, b: Result) -> list[str]:
        """Choose the metrics for two partners. At a rate, throughput is only the offered load, so latency is judged."""
        paced = [row for row in (a, b) if self.is_usable(row) and judging.is_paced(row)]
        if not paced or not judging.follows_the_offered_load(self.metric):
            return [self.metric]
        latencies = judging.latency_metrics(paced[0])
        if self.is_default_metric:
            return latencies
        return [self.metric, *latencies] if self.is_gate else [self.metric]

    def compare_points(self, a: Result, b: Result) -> Iterator[ComparedPoints]:
        """Yield a comparison of two partners for each metric by which they can be judged. There may be none."""
        rows = {"a": a, "b": b}
        for metric in self._judged_metrics(a, b):
            measured = [side for side, row in rows.items() if self.is_usable(row) and row.judged(metric) is not None]
            if len(measured) == 2:
                yield ComparedPoints(metric, by_measurement(a, b, metric, self.noise), rows)
            elif measured and (reason := self._forfeit_reason(b if measured == ["a"] else a, metric)):
                yield ComparedPoints(metric, by_forfeit(a, b, metric, measured[0], reason), rows)

    def _forfeit_reason(self, row: Result, metric: str) -> str | None:
        """Return why a point that lacks the metric counts as a loss, or None if it does not."""
        if self.is_usable(row):
            return "is overloaded" if row.overloaded and metric in LATENCY_METRICS else None
        if row.state not in ("failed", "invalid"):
            return None
        kind = (row.error or {}).get("kind", "unknown")
        return f"{'is invalid' if row.state == 'invalid' else 'failed'} ({kind})"
