"""Compare two arms point by point: each change with its noise, where the winner changes, and what differs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.errors import InputError
from slurm_bench.results import arms, differences, findings, kernels, levels, mismatch, pairs, regressions
from slurm_bench.results.arms import Arm, Duel
from slurm_bench.results.findings import Match
from slurm_bench.results.pairs import Change, Pair
from slurm_bench.results.result import Result, grouped
from slurm_bench.results.table import Results
from slurm_bench.runs.lineage import work_of
from slurm_bench.spec import metrics

_LOST = ("failed", "invalid")


def _percent(change: Change | None) -> str:
    return "-" if change is None or change.change is None else f"{change.change:+.0%}"


@dataclass(frozen=True)
class Contest:
    """Two arms under one shape of load."""

    a: str
    b: str
    shape: str
    gpus: list[int]
    metric: str
    noise_from: str
    pairs: list[Pair]
    crossovers: list[dict[str, Any]]
    settings: dict[str, list[Any]]
    findings: list[str]
    caveats: list[str]

    @property
    def verdict(self) -> list[str]:
        """The findings, and all that must go with them."""
        return [*self.findings, *self.caveats, f"Noise is from {self.noise_from}."]

    @property
    def title(self) -> str:
        first, second = (markup.count(gpus, "GPU") for gpus in self.gpus)
        return f"A: {self.a} ({first}). B: {self.b} ({second}). {self.shape}."

    def table(self) -> tuple[list[str], list[list[str]]]:
        unit, others = metrics.METRICS[self.metric].unit, ("ttft_p50_ms", "tpot_p50_ms")
        header = [
            "concurrency",
            f"A ({unit})",
            f"B ({unit})",
            "B against A",
            "winner",
            *(metrics.METRICS[name].title for name in others),
        ]
        return header, [
            [
                str(pair.concurrency),
                *("failed" if value is None else show(value) for value in (main.a, main.b)),
                str(main),
                (pair.winner or ("?" if main.noise is None and main.a else "tie")).upper(),
                *(_percent(pair.changes.get(name)) for name in others),
            ]
            for pair in self.pairs
            for main in [pair.changes[self.metric]]
        ]


def shared_findings(contests: Sequence[Contest]) -> list[str]:
    """What can be said once for all: the settings that differ alike in each, and the source of the noise."""
    settings = [findings.of_settings(contest.settings) for contest in contests]
    shared = [line for line in settings[0] if all(line in own for own in settings)] if settings else []
    return shared + list(dict.fromkeys(contest.verdict[-1] for contest in contests))


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `sb.compare` finds.

    Example:
        sb.compare(run, variants=("base", "dflash")).contests[0].crossovers
    """

    simulated: bool
    contests: list[Contest]
    unmatched: list[str]
    """Points that are left out: they have no partner or no such figure, have not ended, or failed on both sides."""
    profiles: list[kernels.ProfileContest] = field(default_factory=list)
    """Profiled points are compared by their kernels alone."""
    levels: list[levels.Level] = field(default_factory=list)
    """With `at`, the arms at equal interactivity or latency."""
    regressions: list[str] | None = None
    """With `fail_on`, each loss beyond it, and each point that no longer succeeds."""
    why_empty: str = ""

    def level_tables(self) -> list[tuple[kernels.Table, list[str]]]:
        """One for each level and shape of load, with where its figures were read."""
        groups: dict[str, list[levels.Level]] = {}
        for level in self.levels:
            groups.setdefault(f"{level.title}. {level.shape}.", []).append(level)
        return [
            (
                kernels.Table(title, levels.HEADER, [level.cells() for level in own]),
                list(dict.fromkeys(note for level in own for note in level.notes)),
            )
            for title, own in groups.items()
        ]

    @property
    def gate(self) -> list[str]:
        """The outcome of `fail_on`, in words."""
        if not self.regressions:
            return [] if self.regressions is None or self.why_empty else ["No regression."]
        return [f"{markup.count(len(self.regressions), 'regression')}:", *self.regressions]

    @property
    def left_out(self) -> list[str]:
        """The sentence that names them, if there are any."""
        return [f"Left out: {markup.some(self.unmatched, 20)}"] if self.unmatched and self.contests else []

    def to_dict(self) -> dict[str, Any]:
        """What `slurm-bench compare --json` prints."""
        return asdict(self)

    def __repr__(self) -> str:
        lines = [line for contest in self.contests for line in (contest.title, *contest.verdict)]
        lines += [profile.table().title for profile in self.profiles]
        lines += [f"{level.title}: {level.b} against {level.a}, {level.change}." for level in self.levels]
        return "\n".join([markup.SIMULATED] * self.simulated + lines + self._closing)

    @property
    def _closing(self) -> list[str]:
        return [*self.left_out, *self.gate, *self.why_empty.splitlines()]

    def _repr_html_(self) -> str:
        parts = [
            markup.html_text(f"{c.title} {metrics.METRICS[c.metric].title}.")
            + markup.html_table(*c.table())
            + "".join(map(markup.html_text, c.verdict))
            for c in self.contests
        ]
        parts += [p.table().as_html() + "".join(map(markup.html_text, p.caveats)) for p in self.profiles]
        parts += [table.as_html() + "".join(map(markup.html_text, notes)) for table, notes in self.level_tables()]
        return markup.html_card("Comparison", *parts, *map(markup.html_text, self._closing), simulated=self.simulated)


def _match(a: Result, b: Result, metric: str, usable: Sequence[str]) -> Match | None:
    rows = {"a": a, "b": b}
    standing = [arm for arm, row in rows.items() if row["state"] in usable and row[metric] is not None]
    lost = [row for row in rows.values() if row["state"] in _LOST and row["state"] not in usable]
    if len(standing) == 2:
        return Match(pairs.measured(a, b, metric), rows)
    return Match(pairs.forfeited(a, b, metric, standing[0]), rows) if standing and lost else None


def _shape(row: Result) -> str:
    """Points of one contest share their rate, unless a search chose it."""
    return f"{row.shape}, {row.load}" if row["rate"] and not row["search"] else row.shape


def _contest(names: tuple[str, str], matches: list[Match], metric: str) -> Contest:
    matches.sort(key=lambda match: match.pair.concurrency)
    labels = dict(zip("ab", names, strict=True))
    typical = min(reversed(matches), key=lambda match: sum(bool(row["changed"]) for row in match.rows.values()))
    a, b = typical.rows.values()
    crossovers, settings = findings.crossovers(matches, labels), differences.of_settings(a, b)
    repeated = all(row.point["load"].get("repeats", 1) > 1 for match in matches for row in match.rows.values())
    one_run = "the requests of one run, which misses drift between runs; set load.repeats"
    return Contest(
        *names,
        shape=" against ".join(dict.fromkeys(map(_shape, (a, b)))),
        gpus=[a["gpus"], b["gpus"]],
        metric=metric,
        noise_from="the repeats" if repeated else one_run,
        pairs=[match.pair for match in matches],
        crossovers=crossovers,
        settings=settings,
        findings=findings.verdict(matches, labels, crossovers, metric)
        + findings.differences(matches, labels, settings),
        caveats=findings.caveats(matches, labels, metric),
    )


@dataclass(frozen=True)
class _Rules:
    metric: str
    usable: Sequence[str]
    free: Sequence[str]
    """The field of the load that the arms are meant to differ in, if any."""

    def _by_load(self, rows: Sequence[Result], by_limit: bool) -> dict[tuple[str, int], Result]:
        """Of several at one load, the last that can be used."""
        found: dict[tuple[str, int], Result] = {}
        for row in sorted(rows, key=lambda row: row["state"] in self.usable):
            load = row.point["load"]
            if by_limit and row.limits:
                found |= {(work_of(load, [*self.free, "rate"]) + where, 0): row for where in row.limits}
            else:
                found[work_of(load, self.free), row["concurrency"]] = row
        return found

    def partners(self, duel: Duel, profiled: bool = False) -> list[tuple[str, Result, Result]]:
        """Points of the same load, or where both arms were searched the answers to one limit, each under its shape."""
        by_limit = all(any(row.limits for row in arm.rows) for arm in duel)
        ours, theirs = (
            self._by_load([row for row in arm.rows if row["profiled"] == profiled], by_limit) for arm in duel
        )
        return [(key[0], row, theirs[key]) for key, row in ours.items() if key in theirs]

    def curves(self, arm: Arm) -> dict[str, Arm]:
        """By the shape of their load, along which only the concurrency or the rate changes."""
        rows = [row for row in arm.rows if not row["profiled"]]
        shapes = grouped(rows, lambda row: work_of(row.point["load"], [*self.free, "rate", "speed"]))
        return {key: Arm(arm.name, [row for row in own if row["state"] in self.usable]) for key, own in shapes.items()}


def _contests(duel: Duel, rules: _Rules) -> list[Contest]:
    shapes: dict[str, list[Match]] = {}
    for work, a, b in rules.partners(duel):
        if match := _match(a, b, rules.metric, rules.usable):
            shapes.setdefault(work, []).append(match)
    return [_contest((duel[0].name, duel[1].name), matches, rules.metric) for matches in shapes.values()]


def _profiles(duel: Duel, rules: _Rules) -> list[kernels.ProfileContest]:
    names = (duel[0].name, duel[1].name)
    return [one for _, a, b in rules.partners(duel, profiled=True) for one in kernels.contests(a, b, names)]


def _levels(duel: Duel, rules: _Rules, targets: Sequence[levels.Target]) -> list[levels.Level]:
    ours, theirs = map(rules.curves, duel)
    shared = [(ours[shape], theirs[shape]) for shape in ours if shape in theirs]
    return [levels.level(a, b, target, rules.metric) for target in targets for a, b in shared if a.rows or b.rows]


def _lost(duel: Duel, rules: _Rules) -> Iterator[str]:
    """Points and searches that gave a figure in A and give none in B."""
    lost = [b for _, a, b in rules.partners(duel) if a["state"] in rules.usable and b["state"] not in rules.usable]
    answered = [{where for row in arm.rows for where in row.limits} for arm in duel]
    if answered[0] - answered[1]:
        lost += [row for row in duel[1].rows if row["search"] == row["id"]]
    for row in lost:
        kind = f" ({row['error']['kind']})" if row["error"] else ""
        where = "in its search" if row["search"] == row["id"] else f"at {row.load}"
        yield f"{duel[1].name} {where} ({row['id']}) no longer succeeds: it is {row['state']}{kind}."


def _duels(a: Results, b: Results | None, variants: Sequence[str], by: str | None) -> list[Duel]:
    if len(variants) not in (0, 2):
        raise InputError("Name two variants, or none.")
    if variants and by:
        raise InputError("--variants and --by each choose the two sides. Give one of them.")
    if variants:
        return arms.named(a, b, variants)
    if by:
        return arms.by_path(a + b if b else a, by)
    return arms.against_the_first(a) if b is None else arms.across(a, b)


def _unmatched(rows: Sequence[Result], contests: Sequence[Contest]) -> list[str]:
    used = {name for contest in contests for pair in contest.pairs for name in (pair.a, pair.b)}
    return [f"{row['id']} ({row['state']})" for row in rows if row["id"] not in used and not row["profiled"]]


def compare(
    a: Results,
    b: Results | None = None,
    variants: Sequence[str] = (),
    metric: str | None = None,
    include_invalid: bool = False,
    by: str | None = None,
    at: levels.At = (),
    fail_on: str | float | None = None,
) -> Comparison:
    if a and b and a.simulated != b.simulated:
        raise InputError("One of the runs is a rehearsal and the other is real. Their figures cannot be compared.")
    everything = a + b if b else a
    name = metric or "output_tokens_per_s" + ("_per_gpu" if all(row["gpus"] for row in everything) else "")
    metrics.metric(name)
    usable = ("succeeded", "invalid") if include_invalid else ("succeeded",)
    free = [by.removeprefix("load.")] if by else []
    # Within one run, only the user's own variants differ in their window. Between runs, it would pass for a change.
    rules = _Rules(name, usable, free if b else [*free, "window"])
    targets, allowed = levels.targets(at, name), None if fail_on is None else regressions.allowance(fail_on, name)
    duels = _duels(a, b, variants, by)
    contests = [contest for duel in duels for contest in _contests(duel, rules)]
    profiles = [profile for duel in duels for profile in _profiles(duel, rules)]
    at_levels = [level for duel in duels for level in _levels(duel, rules, targets)]
    found = None
    if allowed is not None:
        found = [line for duel in duels for line in _lost(duel, rules)]
        found += [line for level in at_levels for line in regressions.of_level(level, allowed)]
        for contest in () if targets else contests:
            found += regressions.of_pairs(f"{contest.b} ({contest.shape})", contest.pairs, name, allowed)
    why_empty = ""
    if at_levels and not found and not any(level.is_judged for level in at_levels):
        notes = dict.fromkeys(note for level in at_levels for note in level.notes)
        why_empty = "\n  ".join(["Nothing to compare: no two series were both measured around that level.", *notes])
    elif not (contests or at_levels or found or (profiles and allowed is None)):
        why_empty = mismatch.explain(duels, everything, name, by)
    named = {id(row) for duel in duels for arm in duel for row in arm.rows}
    unmatched = [] if targets else _unmatched([row for row in everything if not variants or id(row) in named], contests)
    return Comparison(everything.simulated, contests, unmatched, profiles, at_levels, found, why_empty)
