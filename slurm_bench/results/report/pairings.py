"""Choose which series a report compares with which, and compare them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from slurm_bench.plan import labels
from slurm_bench.results.comparison import iso
from slurm_bench.results.comparison.compare import Comparison, compare
from slurm_bench.results.experiments import is_experiment, planned_label
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.result import grouped, series_key
from slurm_bench.results.table import Results
from slurm_bench.spec.parsing.merge import flatten


class Relation(Enum):
    """What side B of a comparison is to side A. Only a successor's loss is a regression."""

    SUCCESSOR = auto()
    ALTERNATIVE = auto()
    EXPERIMENT = auto()


@dataclass(frozen=True)
class Pairing:
    relation: Relation
    comparison: Comparison


def _compared(scope: Scope, at: iso.At, a: Results, b: Results | None = None, by: str | None = None) -> Comparison:
    """Compare load by load, and also at the targets `at`.

    This takes two calls, because `compare` names the unmatched points only if it is given no target.
    """
    by_load = compare(a, b, by=by, earlier=scope.earlier_than(b or a))
    if not at:
        return by_load
    at_targets = compare(a, b, by=by, at=at, earlier=scope.earlier_than(b or a))
    return replace(by_load, levels=at_targets.levels, why_empty=at_targets.why_empty and by_load.why_empty)


def _within(scope: Scope, at: iso.At, rows: Results) -> Pairing:
    """Compare one run's series: old against new if layouts ran with several images, else each against the first."""
    if len({row.image for row in rows}) > 1:
        comparison = _compared(scope, at, rows, by="image")
        compared = {name for item in comparison.contests for name in (item.a, item.b)}
        is_swept = any(labels.is_image(path) for row in rows for path in flatten(row.swept))
        if (compared and is_swept) or compared == {row.label for row in rows}:
            is_one_engine = len({row.engine for row in rows}) == 1
            return Pairing(Relation.SUCCESSOR if is_one_engine else Relation.ALTERNATIVE, comparison)
    return Pairing(Relation.ALTERNATIVE, _compared(scope, at, rows))


def _across(scope: Scope, at: iso.At, old: Results, new: Results) -> Pairing:
    if old.simulated != new.simulated:
        why = f"{old[0].run} and {new[0].run} are not compared: one is a rehearsal and the other is real."
        return Pairing(Relation.ALTERNATIVE, Comparison(True, [], [], why_empty=why))
    shares_an_engine = {row.engine for row in old} & {row.engine for row in new}
    return Pairing(Relation.SUCCESSOR if shares_an_engine else Relation.ALTERNATIVE, _compared(scope, at, old, new))


def _experiments(scope: Scope, at: iso.At, rows: Results) -> Iterator[Pairing]:
    """Compare each experiment with the series that it was copied from. That series' other loads need no partner."""
    for experiment in grouped(filter(is_experiment, rows), series_key).values():
        origin = planned_label(experiment[0])
        if original := [row for row in rows if row.label == origin]:
            comparison = _compared(scope, at, Results([*original, *experiment]))
            yield Pairing(Relation.EXPERIMENT, replace(comparison, unmatched=[]))


def pairings(scope: Scope, at: iso.At) -> list[Pairing]:
    """Compare later runs with the first, or the series of a single run with each other. Then add the experiments."""
    planned = [kept for _, rows in scope.runs if (kept := rows.filter(lambda row: not is_experiment(row)))]
    chosen = [_across(scope, at, planned[0], other) for other in planned[1:]]
    if len(planned) == 1:
        swept = planned[0].filter(search=None)  # A search ranks its layouts itself.
        if len({row.label for row in swept}) > 1:
            chosen.append(_within(scope, at, swept))
    return chosen + [pairing for _, rows in scope.runs for pairing in _experiments(scope, at, rows)]
