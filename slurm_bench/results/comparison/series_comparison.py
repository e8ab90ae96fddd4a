"""Two series under one workload, compared load by load on one metric."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import METRICS, TPOT, TTFT
from slurm_bench.results.comparison import differences, findings, start_noise
from slurm_bench.results.comparison.findings import Match
from slurm_bench.results.comparison.point_comparison import Change, Pair
from slurm_bench.spec.workload import level_of


def _percent(change: Change | None) -> str:
    return "-" if change is None or change.change is None else f"{change.change:+.0%}"


def _winner_in_words(pair: Pair, change: Change) -> str:
    if pair.winner:
        return pair.winner.upper()
    return "?" if pair.unlike or (change.noise is None and change.a) else "TIE"


@dataclass(frozen=True)
class SeriesComparison:
    """`a` and `b` name the two series, and `shape` their workload."""

    a: str
    b: str
    shape: str
    gpus: list[int]
    metric: str
    noise_from: str
    """A sentence that says what was taken for the noise between server starts."""
    pairs: list[Pair]
    crossovers: list[dict[str, Any]]
    settings: dict[str, list[Any]]
    findings: list[str]
    caveats: list[str]

    @property
    def verdict(self) -> list[str]:
        """The findings, and all that must go with them."""
        return [*self.findings, *self.caveats, *filter(None, [self.noise_from])]

    @property
    def title(self) -> str:
        first, second = (markup.count(gpus, "GPU") for gpus in self.gpus)
        return f"A: {self.a} ({first}). B: {self.b} ({second}). {self.shape}."

    @property
    def heading(self) -> str:
        """The metric, and then the title."""
        return f"{METRICS[self.metric].title}. {self.title}"

    def table(self) -> tuple[list[str], list[list[str]]]:
        unit = METRICS[self.metric].unit
        others = [name for name in (TTFT, TPOT) if name != self.metric]
        is_closed = all(pair.load.startswith("concurrency") for pair in self.pairs)
        header = ["concurrency" if is_closed else "load", f"A ({unit})", f"B ({unit})", "B against A", "winner"]
        rows = []
        for pair in self.pairs:
            main = pair.changes[self.metric]
            lost = (pair.forfeit or "").removeprefix("is ").partition(" (")[0]
            rows.append(
                [
                    pair.load.removeprefix("concurrency "),
                    *(lost if value is None else show(value) for value in (main.a, main.b)),
                    str(main),
                    _winner_in_words(pair, main),
                    *(_percent(pair.changes.get(name)) for name in others),
                ]
            )
        return [*header, *(METRICS[name].title for name in others)], rows


def contest_of(names: tuple[str, str], shape: str, matches: Sequence[Match], metric: str) -> SeriesComparison:
    matches = sorted(matches, key=lambda match: level_of(match.rows["a"].point.load))
    labels = dict(zip("ab", names, strict=True))
    typical = min(reversed(matches), key=lambda match: sum(bool(row.changed) for row in match.rows.values()))
    a, b = typical.rows.values()
    crossovers, settings = findings.crossovers(matches, labels), differences.of_settings(a, b)
    spreads = [spread for match in matches if (spread := match.pair.changes[metric].spread)]
    return SeriesComparison(
        *names,
        shape=shape,
        gpus=[a.gpus, b.gpus],
        metric=metric,
        noise_from=start_noise.in_words(spreads) if spreads else "",
        pairs=[match.pair for match in matches],
        crossovers=crossovers,
        settings=settings,
        findings=findings.verdict(matches, labels, crossovers, metric)
        + findings.differences(matches, labels, settings),
        caveats=findings.caveats(matches, labels, metric),
    )


def shared_findings(contests: Sequence[SeriesComparison]) -> list[str]:
    """What can be said once for all: the settings that differ alike in each, and the source of the noise."""
    settings = [findings.of_settings(contest.settings) for contest in contests]
    shared = [line for line in settings[0] if all(line in own for own in settings)] if settings else []
    sources = list(dict.fromkeys(contest.noise_from for contest in contests if contest.noise_from))
    return shared + (sources if len(sources) == 1 else [])
