"""Write the sentences of a series comparison: who wins at which load, what differs, and the caveats.

Throughout, `points` are the compared points of one series pair, workload and metric, in ascending order of load.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.comparison.point_comparison import ComparedPoints, PointComparison, is_close
from slurm_bench.results.result import Result, grouped
from slurm_bench.results.wording import at_loads, without_numbers
from slurm_bench.run.store.attempts import describe_failed_rerun

Names = Mapping[str, str]
"""The names of the two series, by their sides "a" and "b"."""
_KV_CACHE_FULL = 0.9
"""The fraction in use from which a KV cache counts as full."""


def _kv_pressure_evidence(loser: Result, winner: Result) -> Iterator[str]:
    for name, words in (("preemptions", "{} preemptions against {}"), ("queue_max", "a queue of up to {} against {}")):
        if None not in (loser[name], winner[name]) and loser[name] > winner[name]:
            yield words.format(show(loser[name]), show(winner[name]))
    use, other_use = loser["kv_use_max"] or 0, winner["kv_use_max"]
    if use >= _KV_CACHE_FULL and other_use is not None and use > other_use and not is_close(use, other_use):
        yield f"{use:.0%} of it in use against {other_use:.0%}"


def _cause_of_loss(point: ComparedPoints, lost: str, won: str, names: Names) -> str | None:
    """Explain why the side `lost` loses at this load, if it forfeits or has the smaller KV cache."""
    if point.outcome.forfeit:
        return f"{names[lost]} {point.outcome.forfeit} there."
    loser, winner = point.rows[lost], point.rows[won]
    small, large = loser["kv_capacity_tokens"], winner["kv_capacity_tokens"]
    if not (small and large and small < 0.95 * large):
        return None
    sizes = f"{names[lost]} has the smaller KV cache, {small:,.0f} tokens against {large:,.0f}"
    if evidence := ", ".join(_kv_pressure_evidence(loser, winner)):
        return f"{sizes}, and is short of it there: {evidence}."
    return f"{sizes}, though nothing shows that this is why."


def find_crossovers(points: Sequence[ComparedPoints], names: Names) -> list[dict[str, Any]]:
    """Return the places where the winner changes from one load to the next. Ties between them are skipped."""
    decided = [(point.outcome.winner, point) for point in points if point.outcome.winner]
    return [
        {
            "below": before.outcome.concurrency,
            "concurrency": after.outcome.concurrency,
            "loads": [before.outcome.load, after.outcome.load],
            "loser": names[old_winner],
            "winner": names[new_winner],
            "cause": _cause_of_loss(after, old_winner, new_winner, names),
        }
        for (old_winner, before), (new_winner, after) in pairwise(decided)
        if old_winner != new_winner
    ]


def describe_forfeits(outcomes: Sequence[PointComparison], names: Names) -> list[str]:
    """Return a phrase for each way in which a series forfeits, such as "TP8 is overloaded at 4 requests/s"."""
    forfeited = [outcome for outcome in outcomes if outcome.winner and outcome.forfeit]
    groups = grouped(forfeited, lambda outcome: f"{names['b' if outcome.winner == 'a' else 'a']} {outcome.forfeit}")
    return [f"{phrase} {at_loads([outcome.load for outcome in group])}" for phrase, group in groups.items()]


def describe_winners(
    outcomes: Sequence[PointComparison], names: Names, crossovers: Sequence[dict[str, Any]], metric: str
) -> list[str]:
    """Return the sentences that say which series wins at which loads, or why neither does."""
    sentences = [
        f"Crossover: {crossover['loser']} wins at {crossover['loads'][0]}, and {crossover['winner']} from "
        f"{crossover['loads'][1].removeprefix('concurrency ')}. {crossover['cause'] or ''}".strip()
        for crossover in crossovers
    ]
    winners = [outcome.winner for outcome in outcomes if outcome.winner]
    undecided = [outcome for outcome in outcomes if not outcome.winner and not outcome.unlike]
    unknown_noise = [outcome.load for outcome in undecided if outcome.changes[metric].has_unknown_noise]
    if winners and not crossovers:
        loads = markup.count(len(outcomes), "load")
        sentences.append(f"{names[winners[0]]} wins at {len(winners)} of {loads}, and loses at none.")
    if not winners and len(unknown_noise) < len(undecided):
        where = "" if len(undecided) == len(outcomes) else f" {at_loads([outcome.load for outcome in undecided])}"
        sentences.append(f"No change{where} is larger than its noise.")
    sentences += [f"{phrase}, which counts as a loss." for phrase in describe_forfeits(outcomes, names)]
    sentences += dict.fromkeys(f"No winner is named, as {outcome.unlike}." for outcome in outcomes if outcome.unlike)
    if unknown_noise:
        sentences.append(
            f"No winner is named {at_loads(unknown_noise)}: the noise is not known. "
            "It takes two waves of requests, or load.repeats for a reading of the servers'."
        )
    return sentences


def describe_settings(settings: Mapping[str, list[Any]]) -> list[str]:
    return [f"{path}: {json.dumps(a)} in A, {json.dumps(b)} in B." for path, (a, b) in settings.items()]


def describe_differences(points: Sequence[ComparedPoints], names: Names) -> Iterator[str]:
    """Yield what else sets the sides apart: the searches' answers, telemetry, fakes, reruns and reused results."""
    for a, b in (point.rows.values() for point in points):
        if a.answered_slos and b.answered_slos:
            yield f"Each is its search's answer within {a.answered_slos[0]}: {a.load_label} in A, {b.load_label} in B."
    if highest := next((point.outcome for point in reversed(points) if point.outcome.telemetry), None):
        for metric, (old, new) in highest.telemetry.items():
            if old is not None and new is not None:
                yield f"{METRICS[metric].label} at {highest.load}: {show(old)} in A, {show(new)} in B."
    for side, name in names.items():
        rows = [point.rows[side] for point in points]
        yield from dict.fromkeys(f"In {name}, {fake} fakes the output." for row in rows for fake in row.fakes)
        if any(row.changed != rows[0].changed for row in rows):
            changed = [row for row in rows if row.changed and not row.membership.supersedes_error]
            yield from (f"{name} at {row.load_label} was run with {row.change}." for row in changed)
        yield from hidden_failures(name, rows)
        if reused := [row.load_label for row in rows if row.reused]:
            yield f"{name} {at_loads(reused)} was reused from an earlier run, and not measured again."
    counted = [row for point in points if not point.outcome.forfeit for row in point.rows.values()]
    yield from (f"{row.id} is invalid." for row in counted if row.state == "invalid")


def hidden_failures(name: str, rows: Sequence[Result]) -> Iterator[str]:
    """Yield the failures that a series' metrics do not show: points that were superseded, and reruns that failed."""
    for row in rows:
        if kind := row.membership.supersedes_error:
            yield f"{name} at {row.load_label} failed with the planned settings ({kind}), and ran with {row.change}."
        if row.failed_rerun:
            yield f"{name} at {row.load_label}: {describe_failed_rerun(row.failed_rerun)}"


def describe_caveats(points: Sequence[ComparedPoints], names: Names) -> Iterator[str]:
    """Yield the points' warnings. Warnings that differ only in their numbers are quoted once, from the highest load."""
    for side, name in names.items():
        kinds: dict[str, dict[str, str]] = {}
        for point in points:
            for caveat in point.rows[side].caveats:
                if caveat.code != "few_requests" or METRICS[point.metric].statistic in ("p90", "p99"):
                    kinds.setdefault(without_numbers(caveat.message), {})[point.outcome.load] = caveat.message
        for message_by_load in kinds.values():
            *others, highest = message_by_load
            likewise = f" Likewise {at_loads(others)}." if others else ""
            yield f"{name} at {highest}: {message_by_load[highest]}{likewise}"
