"""Compare two runs or two series: each change with its noise, where the winner changes, and what differs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from slurm_bench import markup
from slurm_bench.errors import InputError
from slurm_bench.results import profiling, workloads
from slurm_bench.results.comparison import findings, gate, iso as levels, mismatch, series, start_noise
from slurm_bench.results.comparison.coverage import Coverage, outdone_in_both
from slurm_bench.results.comparison.findings import Match
from slurm_bench.results.comparison.matching import Matcher
from slurm_bench.results.comparison.series import SeriesPair
from slurm_bench.results.comparison.series_comparison import SeriesComparison, contest_of
from slurm_bench.results.frontier import throughput_for
from slurm_bench.results.result import Result
from slurm_bench.results.table import Results
from slurm_bench.spec.conditions import find_metric
from slurm_bench.spec.workload import OF_THE_SERVERS


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `sb.compare` finds.

    Example:
        sb.compare(run, variants=("base", "dflash")).contests[0].crossovers
    """

    simulated: bool
    contests: list[SeriesComparison]
    unmatched: list[str]
    """Points that are left out: they have no partner or no such figure, have not ended, or failed on both sides."""
    profiles: list[profiling.ProfileContest] = field(default_factory=list)
    """Profiled points are compared by their kernels alone."""
    levels: list[levels.Level] = field(default_factory=list)
    """With `at`, the arms at equal interactivity or latency."""
    regressions: list[str] | None = None
    """With `fail_on`, each loss beyond it, and each point of A that is lost or cannot be judged."""
    why_empty: str = ""
    gate_notes: list[str] = field(default_factory=list)
    """With `fail_on`, what the gate took for noise, and the points of B that passed only at a second try."""
    not_judged: list[str] = field(default_factory=list)
    """What succeeded in A and has nothing in B to be held against."""

    def level_tables(self) -> list[tuple[profiling.Table, list[str]]]:
        """One for each level and shape of load, with where its figures were read."""
        groups: dict[str, list[levels.Level]] = {}
        for level in self.levels:
            groups.setdefault(f"{level.title}. {level.shape}.", []).append(level)
        return [
            (
                profiling.Table(title, levels.HEADER, [level.cells() for level in own]),
                list(dict.fromkeys(note for level in own for note in level.notes)),
            )
            for title, own in groups.items()
        ]

    @property
    def gate(self) -> list[str]:
        """The outcome of `fail_on`, in words."""
        if self.regressions is None or self.why_empty:
            return []
        if not self.regressions:
            return ["No regression.", *self.gate_notes]
        return [f"{markup.count(len(self.regressions), 'regression')}:", *self.regressions]

    @property
    def left_out(self) -> list[str]:
        """The sentence that names them, if there are any."""
        if not (self.unmatched and self.contests):
            return []
        return [f"Left out, for lack of a result to hold them against: {markup.some(self.unmatched, 20)}"]

    def to_dict(self) -> dict[str, Any]:
        """What `slurm-bench compare --json` prints."""
        return asdict(self)

    def __repr__(self) -> str:
        lines = [line for contest in self.contests for line in (contest.heading, *contest.verdict)]
        lines += [profile.table().title for profile in self.profiles]
        lines += [f"{level.title}: {level.b} against {level.a}, {level.change}." for level in self.levels]
        return "\n".join([markup.SIMULATED] * self.simulated + lines + self._closing)

    @property
    def _closing(self) -> list[str]:
        return [*self.left_out, *self.gate, *self.why_empty.splitlines()]

    def _repr_html_(self) -> str:
        parts = [
            markup.html_text(c.heading) + markup.html_table(*c.table()) + "".join(map(markup.html_text, c.verdict))
            for c in self.contests
        ]
        parts += [p.table().as_html() + "".join(map(markup.html_text, p.caveats)) for p in self.profiles]
        parts += [table.as_html() + "".join(map(markup.html_text, notes)) for table, notes in self.level_tables()]
        return markup.html_card("Comparison", *parts, *map(markup.html_text, self._closing), simulated=self.simulated)


Titles = Mapping[int, str]
"""The title of each row's workload, by the row's `id()`."""


def _contests(duel: SeriesPair, matcher: Matcher, titles: Titles) -> list[SeriesComparison]:
    tables: dict[tuple[Hashable, str], list[Match]] = {}
    for key, a, b in matcher.partners(duel):
        for metric, match in matcher.matches(a, b):
            tables.setdefault((key, metric), []).append(match)
    found = []
    for (_, metric), matches in tables.items():
        shape = " against ".join(dict.fromkeys(titles[id(row)] for row in matches[0].rows.values()))
        found.append(contest_of((duel[0].name, duel[1].name), shape, matches, metric))
    return found


def _profiles(duel: SeriesPair, matcher: Matcher) -> list[profiling.ProfileContest]:
    names = (duel[0].name, duel[1].name)
    return [one for _, a, b in matcher.partners(duel, profiled=True) for one in profiling.contests(a, b, names)]


def _levels(duel: SeriesPair, matcher: Matcher, targets: Sequence[levels.Target], titles: Titles) -> list[levels.Level]:
    ours, theirs = map(matcher.curves, duel)
    shared = [(ours[key], theirs[key]) for key in ours if key in theirs and (ours[key].rows or theirs[key].rows)]
    return [
        levels.level(a, b, titles[id([*a.rows, *b.rows][0])], target, matcher.metric, matcher.noise)
        for target in targets
        for a, b in shared
    ]


def _side_a(a: Results, b: Results | None, variants: Sequence[str], by: str | None) -> Sequence[Result]:
    """The rows that a gate must account for, beside those of the series that it has paired."""
    if by:
        return series.old_side(a + b if b else a, by)
    return a if b is not None and not variants else ()


def _duels(a: Results, b: Results | None, variants: Sequence[str], by: str | None) -> list[SeriesPair]:
    if len(variants) not in (0, 2):
        raise InputError("Name two variants, or none.")
    if variants and by:
        raise InputError("--variants and --by each choose the two sides. Give one of them.")
    if variants:
        return series.named(a, b, variants)
    if by:
        return series.by_path(a + b if b else a, by)
    return series.against_the_first(a) if b is None else series.across(a, b)


def _unmatched(rows: Sequence[Result], contests: Sequence[SeriesComparison]) -> list[str]:
    used = {name for contest in contests for pair in contest.pairs for name in (pair.a, pair.b)}
    return [f"{row.id} ({row.state})" for row in rows if row.id not in used and not row.profiled]


def compare(
    a: Results,
    b: Results | None = None,
    variants: Sequence[str] = (),
    metric: str | None = None,
    include_invalid: bool = False,
    by: str | None = None,
    at: levels.At = (),
    fail_on: str | float | None = None,
    earlier: Iterable[Sequence[Result]] = (),
) -> Comparison:
    """`earlier` holds the rows of the benchmark's earlier runs, oldest first, from which the noise is estimated."""
    if a and b and a.simulated != b.simulated:
        raise InputError("One of the runs is a rehearsal and the other is real. Their metrics cannot be compared.")
    everything = a + b if b else a
    name = metric or throughput_for(everything)
    find_metric(name)
    free = [by.removeprefix("load.")] if by else []
    matcher = Matcher(
        metric=name,
        is_default_metric=metric is None,
        is_gate=fail_on is not None,
        usable=("succeeded", "invalid") if include_invalid else ("succeeded",),
        # Within one run, only the user's own variants differ in their window. Between runs, it would pass for a change.
        free=free if b else [*free, "window"],
        noise=start_noise.StartNoiseEstimator(everything, earlier),
    )
    targets, allowed = levels.targets(at, name), None if fail_on is None else gate.allowance(fail_on, name)
    duels = _duels(a, b, variants, by)
    titles = workloads.titles(everything, [name], ignoring=OF_THE_SERVERS)
    contests = [contest for duel in duels for contest in _contests(duel, matcher, titles)]
    profiles = [profile for duel in duels for profile in _profiles(duel, matcher)]
    at_levels = [level for duel in duels for level in _levels(duel, matcher, targets, titles)]
    not_judged: list[str] = []
    if at_levels or any(matcher.partners(duel) for duel in duels):
        coverage = Coverage(matcher, titles, by_level=bool(targets), excused=outdone_in_both(a, b or ()))
        not_judged = coverage.gaps(duels, _side_a(a, b, variants, by))
    regressions: list[str] | None = None
    gate_notes: list[str] = []
    if allowed is not None:
        regressions, gate_notes = gate.judge(allowed, at_levels if targets else contests)
        regressions += not_judged
        gate_notes += [line for duel in duels for line in findings.setbacks(duel[1].name, duel[1].rows)]
    why_empty = ""
    if at_levels and not regressions and not any(level.is_judged for level in at_levels):
        notes = dict.fromkeys(note for level in at_levels for note in level.notes)
        why_empty = "\n  ".join(["Nothing to compare: no two series were both measured around that level.", *notes])
    elif not (contests or at_levels or regressions or (profiles and allowed is None)):
        why_empty = mismatch.explain(duels, everything, name, by)
    named = {id(row) for duel in duels for arm in duel for row in arm.rows}
    unmatched = [] if targets else _unmatched([row for row in everything if not variants or id(row) in named], contests)
    return Comparison(
        everything.simulated, contests, unmatched, profiles, at_levels, regressions, why_empty, gate_notes, not_judged
    )
