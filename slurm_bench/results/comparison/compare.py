"""Run the steps of a comparison, and hold their results. The package's docstring has an overview of the steps."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.errors import InputError
from slurm_bench.results import frames, profiling, wording, workloads
from slurm_bench.results.comparison import coverage, findings, gate, iso, series
from slurm_bench.results.comparison.matching import Matcher
from slurm_bench.results.comparison.series import SeriesPair
from slurm_bench.results.comparison.series_comparison import SeriesComparison, compare_series
from slurm_bench.results.comparison.start_noise import StartNoiseEstimator
from slurm_bench.results.frontier import default_throughput
from slurm_bench.results.result import Result, grouped
from slurm_bench.results.table import Results
from slurm_bench.spec.conditions import find_metric
from slurm_bench.spec.workload import LEVEL_FIELDS, SERVER_PARTS


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `sb.compare`.

    Example:
        sb.compare(run, variants=("base", "dflash")).contests[0].crossovers
    """

    simulated: bool
    """Whether the compared points come from a rehearsal."""
    contests: list[SeriesComparison]
    """The load-by-load comparisons: one for each series pair, workload and judged metric."""
    unmatched: list[str]
    """The points that are left out: they lack a partner or the metric, have not ended, or failed on both sides."""
    profiles: list[profiling.ProfileComparison] = field(default_factory=list)
    """The comparisons of profiled points, which are compared by their kernels alone."""
    levels: list[iso.IsoComparison] = field(default_factory=list)
    """With `at`, the comparisons at an equal interactivity or latency."""
    regressions: list[str] | None = None
    """With `fail_on`, each loss that exceeds it, and each point of A that fails or cannot be judged in B."""
    why_empty: str = ""
    """If nothing could be compared, the reason."""
    gate_notes: list[str] = field(default_factory=list)
    """With `fail_on`, how large a loss counted as noise, and the points of B that also have a failed attempt."""
    not_judged: list[str] = field(default_factory=list)
    """A sentence for each point or series that succeeded in A, and that B has no result to compare with."""
    label_key: list[str] = field(default_factory=list)
    """If the series' labels were shortened, the sentences that say how to read them."""

    def iso_tables(self) -> list[tuple[profiling.Table, list[str]]]:
        """Return a table for each `at` target and workload, with notes on where its values were interpolated."""
        tables = []
        for title, group in grouped(self.levels, lambda item: f"{item.title}. {item.shape}.").items():
            notes = dict.fromkeys(note for item in group for note in item.notes)
            tables.append((profiling.Table(title, iso.HEADER, [item.cells() for item in group]), list(notes)))
        return tables

    @property
    def gate(self) -> list[str]:
        """The lines that report the outcome of `fail_on`."""
        if self.regressions is None or self.why_empty:
            return []
        if not self.regressions:
            return ["No regression.", *self.gate_notes]
        return [f"{markup.count(len(self.regressions), 'regression')}:", *self.regressions]

    @property
    def left_out(self) -> list[str]:
        """A sentence that names the unmatched points, or an empty list if there is nothing to say."""
        if not (self.unmatched and self.contests):
            return []
        return [f"Left out, for lack of a result to hold them against: {markup.join_first(self.unmatched, 20)}"]

    def to_dict(self) -> dict[str, Any]:
        """Return the data that `slurm-bench compare --json` prints.

        Returns:
            Plain dicts, lists and scalars, which `json.dumps` accepts.
        """
        return asdict(self)

    def __repr__(self) -> str:
        lines = [markup.SIMULATED] if self.simulated else []
        lines += [item.table().as_text(item.verdict) for item in self.contests]
        lines += [profile.table().as_text(profile.caveats) for profile in self.profiles]
        lines += [table.as_text(notes) for table, notes in self.iso_tables()]
        return markup.printable("\n\n".join(filter(None, [*lines, "\n".join(self._closing_lines)])))

    @property
    def _closing_lines(self) -> list[str]:
        return [*self.left_out, *self.label_key, *self.gate, *self.why_empty.splitlines()]

    def _repr_html_(self) -> str:
        parts = [item.table().as_html(item.verdict) for item in self.contests]
        parts += [profile.table().as_html(profile.caveats) for profile in self.profiles]
        parts += [table.as_html(notes) for table, notes in self.iso_tables()]
        parts += map(markup.html_text, self._closing_lines)
        return markup.html_card("Comparison", *parts, simulated=self.simulated)


def _compare_profiles(pair: series.SeriesPair, matcher: Matcher) -> Iterable[profiling.ProfileComparison]:
    for _, a, b in matcher.partners(pair, profiled=True):
        yield from profiling.compare_profiles(a, b, (pair[0].name, pair[1].name))


def _unmatched(rows: Sequence[Result], comparisons: Sequence[SeriesComparison]) -> list[str]:
    compared = {name for item in comparisons for point in item.pairs for name in (point.a, point.b)}
    return [f"{row.id} ({row.state})" for row in rows if row.id not in compared and not row.profiled]


def compare(
    a: Results,
    b: Results | None = None,
    variants: Sequence[str] = (),
    metric: str | None = None,
    include_invalid: bool = False,
    by: str | None = None,
    at: iso.At = (),
    fail_on: str | float | None = None,
    earlier: Iterable[Sequence[Result]] = (),
) -> Comparison:
    """Compare the rows of `a` with those of `b`, or without `b` with each other. The options are those of `sb.compare`.

    `earlier` holds the rows of the benchmark's earlier runs, oldest first, from which the noise is estimated.
    Raises `InputError` for an invalid option, or if only one side is a rehearsal.
    """
    if a and b and a.simulated != b.simulated:
        raise InputError("One of the runs is a rehearsal and the other is real. Their metrics cannot be compared.")
    rows = a + b if b else a
    name = metric or default_throughput(rows)
    find_metric(name)
    targets = iso.parse_targets(at, name)
    allowed = None if fail_on is None else gate.parse_allowed_loss(fail_on, name)
    pairs = series.choose_pairs(a, b, variants, by)
    may_differ = [by.removeprefix("load.")] if by else []
    matcher = Matcher(
        metric=name,
        is_default_metric=metric is None,
        is_gate=fail_on is not None,
        usable_states=("succeeded", "invalid") if include_invalid else ("succeeded",),
        # Within one run, only the user's own variants differ in their window. Between runs, it would pass for a change.
        may_differ=may_differ if b else [*may_differ, "window"],
        noise=StartNoiseEstimator(rows, earlier),
        titles=workloads.titles(rows, [name], ignoring=SERVER_PARTS),
    )
    by_load = [item for pair in pairs for item in compare_series(pair, matcher)]
    profiles = [item for pair in pairs for item in _compare_profiles(pair, matcher)]
    at_targets = [item for pair in pairs for item in iso.compare_at_targets(pair, matcher, targets)]
    not_judged: list[str] = []
    if at_targets or any(matcher.partners(pair) for pair in pairs):
        check = coverage.Coverage(matcher, is_iso=bool(targets), excused=coverage.pruned_losers(a, b or ()))
        not_judged = check.gaps(pairs, series.baseline_rows(a, b, variants, by))
    regressions: list[str] | None = None
    gate_notes: list[str] = []
    if allowed is not None:
        regressions, gate_notes = gate.judge(allowed, [] if targets else by_load, at_targets)
        regressions += not_judged
        gate_notes += [line for _, new in pairs for line in findings.hidden_failures(new.name, new.rows)]
    why_empty = ""
    if at_targets and not regressions and not any(item.is_judged for item in at_targets):
        notes = dict.fromkeys(note for item in at_targets for note in item.notes)
        why_empty = "\n  ".join(["Nothing to compare: no two series were both measured around that level.", *notes])
    elif not (by_load or at_targets or regressions or (profiles and allowed is None)):
        why_empty = explain_mismatch(pairs, rows, name, by)
    paired = {id(row) for pair in pairs for side in pair for row in side.rows}
    unmatched = [] if targets else _unmatched([row for row in rows if not variants or id(row) in paired], by_load)
    key = wording.label_key(row for row in rows if id(row) in paired)
    return Comparison(
        rows.simulated, by_load, unmatched, profiles, at_targets, regressions, why_empty, gate_notes, not_judged, key
    )


def _load_setting(row: Result, name: str, metric: str) -> str:
    """Return the value of one field of the row's load or workload, as short text."""
    stored = {**row.point.load, **row.workload([metric]).to_dict(), "concurrency": row.concurrency}
    value = stored.get(name, frames.default_setting(f"load.{name}", {}))
    if value is None:
        return "not set"
    return (json.dumps(value) if isinstance(value, dict | bool) else show(value))[:40]


def explain_mismatch(pairs: Sequence[SeriesPair], rows: Sequence[Result], metric: str, by: str | None) -> str:
    """Return the message for an empty comparison. It names the load settings that keep the first series pair apart."""
    if not pairs and by:
        return f"Nothing to compare: no layout was run with two values of {by}."
    if not pairs:
        alone = f"there is only {rows[0].label}" if rows else "there are no points"
        return f"Nothing to compare: {alone}. It takes two variants, a sweep, or a second run."
    a, b = pairs[0]
    parts = (name for row in (*a.rows, *b.rows) for name, _ in row.workload([metric]).without(*SERVER_PARTS).parts)
    lines = [f"Nothing to compare: A ({a.name}) and B ({b.name}) share no point that has {metric}."]
    disjoint = set()
    for name in dict.fromkeys([*parts, *LEVEL_FIELDS]):
        in_a, in_b = (list(dict.fromkeys(_load_setting(row, name, metric) for row in side.rows)) for side in (a, b))
        if set(in_a).isdisjoint(in_b):
            disjoint.add(name)
            lines.append(f"  load.{name}: {markup.join_first(in_a, 8)} in A; {markup.join_first(in_b, 8)} in B.")
    if disjoint and disjoint <= set(LEVEL_FIELDS):
        lines.append("  --at compares them at equal interactivity or latency.")
    if "window" in disjoint:
        lines.append("  A whole load counts its opening burst and its drain. Measure both with the same load.window.")
    if len(disjoint) == 1 and not disjoint & {*LEVEL_FIELDS, "arrival"}:
        lines.append(f"  To compare them all the same, add --by load.{next(iter(disjoint))}.")
    if not disjoint:
        trusted = [(side.name, [row for row in side.rows if row.is_trusted]) for side in (a, b)]
        reasons = [(name, wording.why_none_has_all(side_rows, metric)) for name, side_rows in trusted]
        lines += [f"  {name}: {why}" for name, why in reasons if why] or ["  They succeeded at different loads."]
    return "\n".join(lines)
