"""Compare two arms point by point: each change with its noise, where the winner changes, and what differs."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

from slurm_bench import markup
from slurm_bench.errors import InputError, suggest
from slurm_bench.results import frames, metrics
from slurm_bench.results.result import Result
from slurm_bench.results.table import Results

_WORK = ("isl", "osl", "rate", "arrival", "range_ratio", "shared_prefix", "turns", "prompts_sha256")
_ALSO = ("output_tokens_per_s", "ttft_p50_ms", "tpot_p50_ms")


@dataclass(frozen=True)
class Change:
    a: float
    b: float
    change: float
    """(b - a) / a."""
    noise: float | None
    """The half-width of the change's 95% interval."""

    def __str__(self) -> str:
        return f"{self.change:+.1%} ± {self.noise:.1%}" if self.noise is not None else f"{self.change:+.1%} ± ?"


@dataclass(frozen=True)
class Pair:
    a: str
    b: str
    concurrency: int
    winner: str | None
    """`a`, `b`, or None within the noise."""
    changes: dict[str, Change]
    telemetry: dict[str, list[float | None]]
    """The readings that differ, as [a, b]."""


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
                metrics.show(main.a),
                metrics.show(main.b),
                str(main),
                (pair.winner or "tie").upper(),
                *(f"{pair.changes[name].change:+.0%}" if name in pair.changes else "-" for name in others),
            ]
            for pair in self.pairs
            for main in [pair.changes[self.metric]]
        ]


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `sb.compare` finds.

    Example:
        sb.compare(run, variants=("base", "dflash")).contests[0].crossovers
    """

    simulated: bool
    contests: list[Contest]
    unmatched: list[str]
    """Points that are left out: they have no partner, or did not succeed."""

    def to_dict(self) -> dict[str, Any]:
        """What `slurm-bench compare --json` prints."""
        return asdict(self)

    def __repr__(self) -> str:
        lines = [line for contest in self.contests for line in (contest.title, *contest.findings)]
        return "\n".join([markup.SIMULATED] * self.simulated + lines) or "Nothing to compare."

    def _repr_html_(self) -> str:
        parts = [
            markup.html_text(f"{c.title} {metrics.METRICS[c.metric].title}.")
            + markup.html_table(*c.table())
            + "".join(map(markup.html_text, c.findings))
            for c in self.contests
        ]
        return markup.html_card("Comparison", *parts, simulated=self.simulated)


def _noise(row: Result, name: str) -> float | None:
    """Relative. From repeats where there are any; else from the spread of the requests within the one run."""
    if name in row["ci95"]:
        return float(row["ci95"][name] / row[name])
    # At a fixed concurrency, throughput is concurrency over mean latency, and shares its relative error.
    family = name.partition("_")[0].replace("interactivity", "tpot")
    family = family if family in ("ttft", "tpot", "itl") else "e2e"
    spread, mean = row[f"{family}_std_ms"], row[f"{family}_mean_ms"]
    return (
        float(1.96 * spread / mean / math.sqrt(row["requests"]))
        if spread is not None and mean and row["requests"] > 1
        else None
    )


def _pair(a: Result, b: Result, name: str) -> Pair:
    changes = {}
    for key in dict.fromkeys((name, *_ALSO)):
        if a[key] and b[key]:
            first, second = _noise(a, key), _noise(b, key)
            noise = None if first is None or second is None else math.hypot(first, second) * b[key] / a[key]
            changes[key] = Change(a[key], b[key], b[key] / a[key] - 1, noise)
    main = changes[name]
    gain = -main.change if metrics.METRICS[name].higher_is_better is False else main.change
    ahead = "b" if gain > 0 else "a"
    winner = None if abs(gain) <= (main.noise or 0) else ahead
    readings = {key: [a[key], b[key]] for key in metrics.TELEMETRY if not _alike(a[key], b[key])}
    return Pair(a["id"], b["id"], a["concurrency"], winner, changes, readings)


def _alike(first: float | None, second: float | None) -> bool:
    return first == second or (
        first is not None and second is not None and math.isclose(first, second, rel_tol=0.05, abs_tol=0.02)
    )


def _explain(loser: Result, winner: Result, name: str) -> str | None:
    small, large = loser["kv_capacity_tokens"], winner["kv_capacity_tokens"]
    pressed = (loser["preemptions"] or 0) > (winner["preemptions"] or 0) or (loser["kv_use_max"] or 0) >= 0.9
    queued = (loser["queue_max"] or 0) > (winner["queue_max"] or 0)
    if not (small and large and small < 0.95 * large):
        return None
    sizes = f"{name} has the smaller KV cache, {small:,.0f} tokens against {large:,.0f}"
    counts = f"{metrics.show(loser['preemptions'])} preemptions against {metrics.show(winner['preemptions'])}"
    if pressed or queued:
        return f"{sizes}, and is short of it there: {counts}, and a queue of up to {metrics.show(loser['queue_max'])}."
    return f"{sizes}, though nothing shows that it ran out: {counts}."


def _contest(names: tuple[str, str], matched: list[tuple[Result, Result]], metric: str) -> Contest:
    matched.sort(key=lambda pair: pair[0]["concurrency"])
    pairs = [_pair(a, b, metric) for a, b in matched]
    label = dict(zip("ab", names, strict=True))
    decided = [(pair, rows) for pair, rows in zip(pairs, matched, strict=True) if pair.winner]
    crossovers, findings = [], []
    for (before, _), (after, rows) in pairwise(decided):
        if before.winner and after.winner and before.winner != after.winner:
            loser, winner = rows if after.winner == "b" else rows[::-1]
            cause = _explain(loser, winner, label[before.winner])
            crossovers.append(
                {
                    "below": before.concurrency,
                    "concurrency": after.concurrency,
                    "winner": label[after.winner],
                    "cause": cause,
                }
            )
            findings.append(
                f"Crossover: {label[before.winner]} wins at concurrency {before.concurrency}, and "
                f"{label[after.winner]} from {after.concurrency}. {cause or ''}".strip()
            )
    if not crossovers:
        wins = (
            f"{label[decided[0][0].winner or 'a']} wins at {len(decided)} of {len(pairs)} concurrencies, "
            "and loses at none."
            if decided
            else ""
        )
        findings.append(wins or "No change is larger than its noise.")
    a, b = matched[-1]
    settings = frames.differing([a.settings, b.settings])
    findings += [
        f"{path}: {json.dumps(first)} in A, {json.dumps(second)} in B." for path, (first, second) in settings.items()
    ]
    findings += [
        f"{metrics.METRICS[key].label} at concurrency {a['concurrency']}: {metrics.show(first)} in A, "
        f"{metrics.show(second)} in B."
        for key, (first, second) in pairs[-1].telemetry.items()
    ]
    findings += [
        f"In {name}, {fake} fakes the output." for name, row in zip(names, (a, b), strict=True) for fake in row["fakes"]
    ]
    findings += [f"{row['id']} is invalid." for rows in matched for row in rows if row["state"] == "invalid"]
    repeated = all(row["ci95"] for rows in matched for row in rows)
    source = (
        "the repeats"
        if repeated
        else "the spread of requests within one run, which misses drift between runs; set load.repeats"
    )
    return Contest(*names, a.shape, [a["gpus"], b["gpus"]], metric, source, pairs, crossovers, settings, findings)


def _series(rows: Sequence[Result]) -> dict[str, list[Result]]:
    grouped: dict[str, list[Result]] = {}
    for row in rows:
        grouped.setdefault(row.series, []).append(row)
    return grouped


def _arms(
    a: Results, b: Results | None, variants: Sequence[str]
) -> list[tuple[tuple[str, str], Sequence[Result], Sequence[Result]]]:
    first, second = _series(a), _series(a if b is None else b)
    if variants:
        chosen = []
        for name, rows, series in zip(variants, (a, a if b is None else b), (first, second), strict=True):
            chosen.append(series.get(name) or [row for row in rows if row["variant"] == name])
            if not chosen[-1]:
                raise InputError(f'There is no variant "{name}". {suggest(name, series)}')
        return [((variants[0], variants[1]), chosen[0], chosen[1])]
    if b is None:
        names = list(first)
        return [((names[0], name), first[names[0]], first[name]) for name in names[1:]]
    shared = [(name, name) for name in first if name in second] or [(one, other) for one in first for other in second]
    return [((f"{a[0]['run']} {one}", f"{b[0]['run']} {other}"), first[one], second[other]) for one, other in shared]


def compare(
    a: Results,
    b: Results | None = None,
    variants: Sequence[str] = (),
    metric: str | None = None,
    include_invalid: bool = False,
) -> Comparison:
    if a and b and a.simulated != b.simulated:
        raise InputError("One of the runs is a rehearsal and the other is real. Their figures cannot be compared.")
    if len(variants) not in (0, 2):
        raise InputError("Name two variants, or none.")
    everything = a + b if b else a
    name = metric or "output_tokens_per_s" + ("_per_gpu" if all(row["gpus"] for row in everything) else "")
    metrics.metric(name)
    usable = ("succeeded", "invalid") if include_invalid else ("succeeded",)
    contests, used = [], set()

    def work(row: Result) -> str:
        return json.dumps([row.point["load"].get(key) for key in _WORK])

    for names, left, right in _arms(a, b, variants):
        sides = (
            {(work(r), r["concurrency"]): r for r in rows if r["state"] in usable and r[name]} for rows in (left, right)
        )
        ours, theirs = sides
        shapes: dict[str, list[tuple[Result, Result]]] = {}
        for key in (key for key in ours if key in theirs):
            shapes.setdefault(key[0], []).append((ours[key], theirs[key]))
            used |= {id(ours[key]), id(theirs[key])}
        contests += [_contest(names, matched, name) for matched in shapes.values()]
    wanted = [row for row in everything if not variants or row["variant"] in variants]
    return Comparison(
        everything.simulated, contests, [f"{row['id']} ({row['state']})" for row in wanted if id(row) not in used]
    )
