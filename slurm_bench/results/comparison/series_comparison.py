"""Compare two series load by load, under one workload and by one metric."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import METRICS, TPOT, TTFT
from slurm_bench.results.comparison import differences, findings, start_noise
from slurm_bench.results.comparison.matching import Matcher
from slurm_bench.results.comparison.point_comparison import Change, ComparedPoints, PointComparison
from slurm_bench.results.comparison.series import SeriesPair
from slurm_bench.results.profiling import Table
from slurm_bench.spec.workload import level_of


def _percent(change: Change | None) -> str:
    return "-" if change is None or change.change is None else f"{change.change:+.0%}"


@dataclass(frozen=True)
class SeriesComparison:
    """One table of a comparison. `a` and `b` are the names of the two series, and `shape` is their workload's title."""

    a: str
    b: str
    shape: str
    gpus: list[int]
    """The number of GPUs of A and of B."""
    metric: str
    noise_from: str
    """A sentence that says which estimate was used for the noise between server starts."""
    pairs: list[PointComparison]
    """The point comparisons, in ascending order of load."""
    crossovers: list[dict[str, Any]]
    """The loads at which the winner changes."""
    settings: dict[str, list[Any]]
    """The settings that differ, as {path: [in A, in B]}."""
    findings: list[str]
    caveats: list[str]

    @property
    def verdict(self) -> list[str]:
        """All the sentences that go with the table: the findings, the caveats and the source of the noise."""
        return [*self.findings, *self.caveats, *filter(None, [self.noise_from])]

    @property
    def changes(self) -> list[Change]:
        """The change of the judged metric at each load."""
        return [point.changes[self.metric] for point in self.pairs]

    @property
    def heading(self) -> str:
        gpus_a, gpus_b = (markup.count(gpus, "GPU") for gpus in self.gpus)
        return f"{METRICS[self.metric].title}. A: {self.a} ({gpus_a}). B: {self.b} ({gpus_b}). {self.shape}."

    def table(self) -> Table:
        unit = METRICS[self.metric].unit
        latencies = [name for name in (TTFT, TPOT) if name != self.metric]
        is_closed_loop = all(point.load.startswith("concurrency") for point in self.pairs)
        header = ["concurrency" if is_closed_loop else "load", f"A ({unit})", f"B ({unit})", "B against A", "winner"]
        rows = []
        for point, change in zip(self.pairs, self.changes, strict=True):
            forfeit = (point.forfeit or "").removeprefix("is ").partition(" (")[0]
            values = [forfeit if value is None else show(value) for value in (change.a, change.b)]
            no_winner = "?" if point.unlike or change.has_unknown_noise else "TIE"
            cells = [point.load.removeprefix("concurrency "), *values, str(change), (point.winner or no_winner).upper()]
            rows.append(cells + [_percent(point.changes.get(name)) for name in latencies])
        return Table(self.heading, header + [METRICS[name].title for name in latencies], rows)


def compare_series(pair: SeriesPair, matcher: Matcher) -> list[SeriesComparison]:
    """Compare two series. Each workload, SLO and judged metric gets a comparison of its own."""
    tables: dict[tuple[Hashable, str], list[ComparedPoints]] = {}
    for key, a, b in matcher.partners(pair):
        for point in matcher.compare_points(a, b):
            tables.setdefault((key, point.metric), []).append(point)
    return [_summarize({"a": pair[0].name, "b": pair[1].name}, points, matcher) for points in tables.values()]


def _summarize(names: findings.Names, points: Sequence[ComparedPoints], matcher: Matcher) -> SeriesComparison:
    titles = dict.fromkeys(matcher.titles[id(row)] for row in points[0].rows.values())
    points = sorted(points, key=lambda point: level_of(point.rows["a"].point.load))
    metric, outcomes = points[0].metric, [point.outcome for point in points]
    # The settings are taken from the highest load among those that `rerun --set` has changed least.
    typical = min(reversed(points), key=lambda point: sum(bool(row.changed) for row in point.rows.values()))
    a, b = typical.rows.values()
    crossovers, settings = findings.find_crossovers(points, names), differences.differing_settings(a, b)
    spreads = [spread for outcome in outcomes if (spread := outcome.changes[metric].spread)]
    sentences = findings.describe_winners(outcomes, names, crossovers, metric) + findings.describe_settings(settings)
    return SeriesComparison(
        a=names["a"],
        b=names["b"],
        shape=" against ".join(titles),
        gpus=[a.gpus, b.gpus],
        metric=metric,
        noise_from=start_noise.describe_start_noise(spreads) if spreads else "",
        pairs=outcomes,
        crossovers=crossovers,
        settings=settings,
        findings=[*sentences, *findings.describe_differences(points, names)],
        caveats=list(findings.describe_caveats(points, names)),
    )


def shared_findings(comparisons: Sequence[SeriesComparison]) -> list[str]:
    """Return the sentences that hold for all the comparisons: common differing settings, and the noise's source."""
    settings = [findings.describe_settings(item.settings) for item in comparisons]
    shared = [line for line in settings[0] if all(line in lines for lines in settings)] if settings else []
    sources = list(dict.fromkeys(item.noise_from for item in comparisons if item.noise_from))
    return shared + (sources if len(sources) == 1 else [])
