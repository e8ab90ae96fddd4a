"""What the report says first, and what it says only once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.results import findings, pairs, plots
from slurm_bench.results.contest import Contest
from slurm_bench.results.result import Result, grouped
from slurm_bench.spec.metrics import METRICS

_INTERACTIVITY = "interactivity_p90_tokens_per_s"
_MOST_SHAPES = 4


class Failure(NamedTuple):
    where: str
    """The series and loads that it struck."""
    kind: str
    message: str
    points: list[str]


def name_of(row: Result, with_run: bool) -> str:
    return f"{row['label']} in {row['run']}" if with_run else str(row["label"])


def marks(row: Result, among_real: bool) -> str:
    """What stands beside its label in a table."""
    said = {
        row["state"]: row["state"] != "succeeded",
        f"* {row.change}": row["changed"],
        "profiled": row["profiled"],
        "faked output": row["fakes"],
        "simulated": among_real and row["simulated"],
    }
    return ", ".join(word for word, applies in said.items() if applies)


def _where(rows: Sequence[Result], with_run: bool) -> str:
    def loads(own: Sequence[Result]) -> str:
        if own[0]["search"] == own[0]["id"]:
            return "in its search"
        first, *others = dict.fromkeys(row.load for row in own)
        return "at " + markup.some([first, *(other.removeprefix("concurrency ") for other in others)], 6)

    series = [f"{name} {loads(own)}" for name, own in grouped(rows, lambda row: name_of(row, with_run)).items()]
    return "; ".join([*series[:4], *([f"{len(series) - 4} more series"] if len(series) > 4 else [])])


def _figure(row: Result, name: str) -> str:
    return f"{show(row[name])} {METRICS[name].unit}" + (" (p90)" if name == _INTERACTIVITY else "")


def _rivals(best: Result, rows: Sequence[Result], name: str, with_run: bool) -> str:
    near = (row for row in rows if best[name] - row[name] <= pairs.noise_between(best, row, name))
    tied = dict.fromkeys(name_of(row, with_run) for row in near)
    del tied[name_of(best, with_run)]
    return f" Too close to call against {markup.some(list(tied), 3)}." if tied else ""


def _extremes(rows: Sequence[Result], with_run: bool) -> list[str]:
    throughput = plots.throughput_for(rows)
    said = []
    for opening, name, other in (
        ("Most total throughput", throughput, _INTERACTIVITY),
        ("Most interactive", _INTERACTIVITY, throughput),
    ):
        if not (measured := [row for row in rows if row.judged(name) is not None]):
            continue
        best = max(measured, key=itemgetter(name))
        beside = f", at {_figure(best, other)}" if best[other] is not None else ""
        changed = f", run with {best.change}" if best["changed"] else ""
        point = f"{name_of(best, with_run)} at {best.load} ({best.size}{changed})"
        said.append(f"{opening}: {point} gives {_figure(best, name)}{beside}.{_rivals(best, measured, name, with_run)}")
    return said[: len(rows)]


def headlines(rows: Sequence[Result], with_run: bool) -> list[tuple[str, list[str]]]:
    """For each model and lengths, the two ends of the frontier. Real results leave no room for simulated ones."""
    trusted = [row for row in rows if row.is_trusted]
    trusted = [row for row in trusted if not row["simulated"]] or trusted
    several_models = len({row["model"] for row in trusted}) > 1
    groups = grouped(trusted, lambda row: f"{row['model']}, {row.shape}" if several_models else row.shape)
    return [(title, _extremes(own, with_run)) for title, own in list(groups.items())[:_MOST_SHAPES]]


def outcome(contest: Contest, with_shape: bool) -> str:
    """A contest in one line."""
    changes = [change for pair in contest.pairs if (change := pair.changes[contest.metric].change) is not None]
    span = " to ".join(dict.fromkeys(f"{change:+.1%}" for change in (min(changes), max(changes)))) if changes else ""
    wins = Counter(pair.winner for pair in contest.pairs)
    tally = [f"{word} at {wins[arm]}" for arm, word in (("b", "better"), ("a", "worse")) if wins[arm]]
    verdict = f"{' and '.join(tally)} of {markup.count(len(contest.pairs), 'load')}" if tally else "no clear change"
    per_gpu = " per GPU" if contest.metric.endswith("_per_gpu") else ""
    moved = f"{METRICS[contest.metric].words}{per_gpu} {span}; " if span else ""
    return f"{contest.b} against {contest.a}{f' ({contest.shape})' if with_shape else ''}: {moved}{verdict}."


def failures(rows: Sequence[Result], with_run: bool) -> list[Failure]:
    """One for each series and kind of error, with the message of its first point."""
    failed = [row for row in rows if row["error"]]
    groups = grouped(failed, lambda row: (name_of(row, with_run), row["state"], row["error"]["kind"]))
    return [
        Failure(_where(own, with_run), f"{state}, {kind}", own[0]["error"]["message"], [row["id"] for row in own])
        for (_, state, kind), own in groups.items()
    ]


def caveats(rows: Sequence[Result], with_run: bool) -> list[str]:
    """Each once. Of warnings that differ only in their numbers, the last is quoted."""
    kinds: dict[str, list[tuple[str, Result]]] = {}
    for row in rows:
        for warning in [*row["warnings"], *(["Reused from an earlier run."] if row["reused"] else [])]:
            kinds.setdefault(findings.kind_of(warning), []).append((warning, row))
    found = []
    for own in kinds.values():
        concerned, (warning, last) = [row for _, row in own], own[-1]
        where = "Every point" if len(concerned) >= len(rows) > 1 else _where(concerned, with_run)
        example = f" (as for {last['label']} at {last.load})" if len({text for text, _ in own}) > 1 else ""
        found.append(f"{where}{example}: {warning}")
    return found
