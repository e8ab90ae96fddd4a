"""Put a comparison into words: who wins where, what differs, and what to bear in mind."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.comparison.point_comparison import Pair, alike
from slurm_bench.results.result import Result
from slurm_bench.run.store.attempts import failure_in_words

Labels = Mapping[str, str]
"""The names of the arms `a` and `b`."""
_OTHER = {"a": "b", "b": "a"}
_FULL = 0.9
OVERLOADED = "is overloaded"


class Match(NamedTuple):
    pair: Pair
    rows: Mapping[str, Result]


def at_loads(loads: Sequence[str]) -> str:
    """Such as "at concurrency 8, 32" or "at 2 requests/s, 4 requests/s"."""
    first, *others = dict.fromkeys(loads)
    return "at " + markup.some([first, *(other.removeprefix("concurrency ") for other in others)], 8)


def _short_of_cache(loser: Result, winner: Result) -> Iterator[str]:
    for name, words in (("preemptions", "{} preemptions against {}"), ("queue_max", "a queue of up to {} against {}")):
        if None not in (loser[name], winner[name]) and loser[name] > winner[name]:
            yield words.format(show(loser[name]), show(winner[name]))
    use, other_use = loser["kv_use_max"] or 0, winner["kv_use_max"]
    if use >= _FULL and other_use is not None and use > other_use and not alike(use, other_use):
        yield f"{use:.0%} of it in use against {other_use:.0%}"


def _cause(match: Match, lost: str, labels: Labels) -> str | None:
    if match.pair.forfeit:
        return f"{labels[lost]} {match.pair.forfeit} there."
    loser, winner = match.rows[lost], match.rows[_OTHER[lost]]
    small, large = loser["kv_capacity_tokens"], winner["kv_capacity_tokens"]
    if not (small and large and small < 0.95 * large):
        return None
    sizes = f"{labels[lost]} has the smaller KV cache, {small:,.0f} tokens against {large:,.0f}"
    if evidence := ", ".join(_short_of_cache(loser, winner)):
        return f"{sizes}, and is short of it there: {evidence}."
    return f"{sizes}, though nothing shows that this is why."


def crossovers(matches: Sequence[Match], labels: Labels) -> list[dict[str, Any]]:
    decided = [(match.pair.winner, match) for match in matches if match.pair.winner]
    return [
        {
            "below": before.pair.concurrency,
            "concurrency": after.pair.concurrency,
            "loads": [before.pair.load, after.pair.load],
            "loser": labels[won],
            "winner": labels[wins],
            "cause": _cause(after, won, labels),
        }
        for (won, before), (wins, after) in pairwise(decided)
        if won != wins
    ]


def verdict(matches: Sequence[Match], labels: Labels, crossings: Sequence[dict[str, Any]], metric: str) -> list[str]:
    pairs = [match.pair for match in matches]
    found = [
        f"Crossover: {crossing['loser']} wins at {crossing['loads'][0]}, and {crossing['winner']} from "
        f"{crossing['loads'][1].removeprefix('concurrency ')}. {crossing['cause'] or ''}".strip()
        for crossing in crossings
    ]
    winners = [pair.winner for pair in pairs if pair.winner]
    undecided = [pair for pair in pairs if not pair.winner and not pair.unlike]
    unknown = [pair.load for pair in undecided if pair.changes[metric].noise is None and pair.changes[metric].a]
    if winners and not crossings:
        found.append(
            f"{labels[winners[0]]} wins at {len(winners)} of {markup.count(len(pairs), 'load')}, and loses at none."
        )
    if not winners and len(unknown) < len(undecided):
        where = "" if len(undecided) == len(pairs) else f" {at_loads([pair.load for pair in undecided])}"
        found.append(f"No change{where} is larger than its noise.")
    forfeits: dict[str, list[str]] = {}
    for pair in pairs:
        if pair.winner and pair.forfeit:
            forfeits.setdefault(f"{labels[_OTHER[pair.winner]]} {pair.forfeit}", []).append(pair.load)
    found += [f"{what} {at_loads(loads)}, which counts as a loss." for what, loads in forfeits.items()]
    found += dict.fromkeys(f"No winner is named, as {pair.unlike}." for pair in pairs if pair.unlike)
    if unknown:
        found.append(
            f"No winner is named {at_loads(unknown)}: the noise is not known. "
            "It takes two waves of requests, or load.repeats for a reading of the servers'."
        )
    return found


def of_settings(settings: Mapping[str, list[Any]]) -> list[str]:
    return [f"{path}: {json.dumps(a)} in A, {json.dumps(b)} in B." for path, (a, b) in settings.items()]


def differences(matches: Sequence[Match], labels: Labels, settings: Mapping[str, list[Any]]) -> list[str]:
    found = of_settings(settings)
    for a, b in (match.rows.values() for match in matches):
        if a.answered_slos and b.answered_slos:
            found.append(
                f"Each is its search's answer within {a.answered_slos[0]}: {a.load_label} in A, {b.load_label} in B."
            )
    for pair in [match.pair for match in matches if match.pair.telemetry][-1:]:
        found += [
            f"{METRICS[name].label} at {pair.load}: {show(a)} in A, {show(b)} in B."
            for name, (a, b) in pair.telemetry.items()
            if a is not None and b is not None
        ]
    for arm, label in labels.items():
        fakes = dict.fromkeys(fake for match in matches for fake in match.rows[arm].fakes)
        found += [f"In {label}, {fake} fakes the output." for fake in fakes]
        rows = [match.rows[arm] for match in matches]
        if not all(row.changed == rows[0].changed for row in rows):
            extras = [row for row in rows if row.changed and not row.membership.supersedes_error]
            found += [f"{label} at {row.load_label} was run with {row.change}." for row in extras]
        found += setbacks(label, rows)
        if reused := [row.load_label for row in rows if row.reused]:
            found.append(f"{label} {at_loads(reused)} was reused from an earlier run, and not measured again.")
    counted = [row for match in matches if not match.pair.forfeit for row in match.rows.values()]
    return found + [f"{row.id} is invalid." for row in counted if row.state == "invalid"]


def setbacks(name: str, rows: Sequence[Result]) -> list[str]:
    """What a series' figures do not show: a failure that a changed copy has mended, or a rerun that failed."""
    found = []
    for row in rows:
        if row.membership.supersedes_error:
            kind = row.membership.supersedes_error
            found.append(f"{name} at {row.load_label} failed as planned ({kind}), and ran with {row.change}.")
        if row.failed_rerun:
            found.append(f"{name} at {row.load_label}: {failure_in_words(row.failed_rerun)}")
    return found


def kind_of(warning: str) -> str:
    """Equal for warnings that differ only in their numbers."""
    return re.sub(r"[-+]?\d[\d,.]*", "", warning)


def caveats(matches: Sequence[Match], labels: Labels, metric: str) -> list[str]:
    """The points' own warnings. Those that differ only in their numbers are given once, as at the highest load."""
    found = []
    for arm, label in labels.items():
        kinds: dict[str, dict[str, str]] = {}
        for match in matches:
            for caveat in match.rows[arm].caveats:
                if caveat.code != "few_requests" or METRICS[metric].statistic in ("p90", "p99"):
                    kinds.setdefault(kind_of(caveat.message), {})[match.pair.load] = caveat.message
        for warnings in kinds.values():
            *others, highest = warnings
            likewise = f" Likewise {at_loads(others)}." if others else ""
            found.append(f"{label} at {highest}: {warnings[highest]}{likewise}")
    return found
