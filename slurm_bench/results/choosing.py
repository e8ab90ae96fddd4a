"""The rows that meet a condition, and the best of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.manifest import StoredSpec
from slurm_bench.contract.results import show
from slurm_bench.errors import InputError, suggest
from slurm_bench.metrics.table import LATENCY_METRICS, METRICS
from slurm_bench.plan.points import matches
from slurm_bench.results.columns import value_of
from slurm_bench.results.frontier import throughput_for
from slurm_bench.results.plotting import plots
from slurm_bench.results.result import Result
from slurm_bench.results.workloads import by_workload
from slurm_bench.spec import conditions
from slurm_bench.spec.conditions import find_metric


def read(text: str) -> Condition:
    try:
        return conditions.read(text)
    except ValueError as error:
        raise InputError(f"The condition {error}") from None


def _own(row: Result, key: str) -> Any:
    return row[key] if key in row else row.settings.get(key)


def check_filter(rows: Sequence[Result], key: str, want: Any) -> None:
    """Refuses what no row could ever match."""
    if key not in rows[0] and not any(key in row.settings for row in rows):
        raise InputError(f'Results have no "{key}". {suggest(key, [*rows[0], *rows[0].settings])}')
    if isinstance(want, str) and (key in METRICS or key in conditions.NUMBERS):
        comparison = want.strip() if want.strip().startswith(tuple("<>=!")) else f"== {want}"
        raise InputError(f'{key} is a number, so the text "{want}" matches no row. Use where("{key} {comparison}").')


def has(row: Result, key: str, want: Any) -> bool:
    """`want` is a value, a list of values, or a glob."""
    value = _own(row, key)
    if isinstance(want, str) and isinstance(value, str):
        return matches(value, want)
    return bool(value in want if isinstance(want, list | tuple | set | range) else value == want)


def why_none_has(rows: Sequence[Result], key: str, want: Any) -> str:
    values = list(dict.fromkeys(show(_own(row, key)) for row in rows))
    return f"No row has {key} {want!r}. They have {markup.some(values, 10)}."


def _judged(row: Result, name: str) -> Any:
    return row.judged(name) if name in METRICS else value_of(row, name)


def meeting(rows: Sequence[Result], text: str) -> list[Result]:
    condition = read(text)
    values = [{name: _judged(row, name) for name in condition.names} for row in rows]
    for path in filter(conditions.is_path, condition.names if rows else ()):
        if all(own[path] is None for own in values):
            known = dict.fromkeys(name for row in rows for name in row.settings)
            raise InputError(f'The condition names "{path}", which no point has. {suggest(path, known)}')
    try:
        return [row for row, own in zip(rows, values, strict=True) if condition.holds(own)]
    except (TypeError, ValueError):
        raise InputError(f'The condition "{text}" takes text for a number, or a number for text.') from None


def _searches(rows: Sequence[Result]) -> list[StoredSpec]:
    return list({id(row.stored_search): row.stored_search.search for row in rows if row.stored_search}.values())


def searched_for(rows: Sequence[Result]) -> list[str]:
    """The limits of the searches that the rows come from."""
    return list(dict.fromkeys(where for search in _searches(rows) for where in search["where"]))


def objective(rows: Sequence[Result], maximize: str | None) -> str:
    """By default what the rows' search maximized, or else the throughput."""
    if maximize is None:
        searched = (search["maximize"] for search in _searches(rows) if "maximize" in search)
        return next(searched, throughput_for(rows))
    if find_metric(maximize).higher_is_better is False:
        raise InputError(f"Less {maximize} is better, so it cannot be maximized. Put a limit on it in the condition.")
    return maximize


@dataclass(frozen=True)
class Ranking:
    """The answer for one workload."""

    title: str
    rows: list[Result]
    """The points that were ranked."""
    by_series: list[Result]
    """The best point of each series that meets the condition, the best first."""


def _is_asked_for(row: Result, condition: Condition) -> bool:
    """Whether the row's settings leave the condition open. `isl == 1024` rules out other lengths by settings alone."""
    values = {name: None if name in METRICS else value_of(row, name) for name in condition.names}
    return condition.excess(values, values).least < 0


def asked_for(rows: Sequence[Result], where: str | None) -> list[Result]:
    """The rows that a condition does not rule out by their settings, whatever their figures."""
    if not where:
        return list(rows)
    meeting(rows, where)  # It refuses a condition that cannot be evaluated.
    condition = read(where)
    return [row for row in rows if _is_asked_for(row, condition)]


def rankings(rows: Sequence[Result], where: str | None, maximize: str) -> list[Ranking]:
    """One ranking for each workload that has a result and that the condition asks about."""
    trusted = [row for row in rows if row.is_trusted and not row.probe and row[maximize] is not None]
    met = {id(row) for row in (meeting(trusted, where) if where else trusted) if row.judged(maximize) is not None}
    found = []
    for group in by_workload(asked_for(trusted, where), [maximize, *(read(where).names if where else ())]):
        best: dict[tuple[Path, str], Result] = {}
        for row in sorted((row for row in group.rows if id(row) in met), key=lambda row: -row[maximize]):
            best.setdefault((row.directory.path, row.label), row)
        found.append(Ranking(group.title, group.rows, list(best.values())))
    return found


def not_ranked(rows: Sequence[Result]) -> list[Result]:
    """The points without a result. One of them might have been the best."""
    return [row for row in rows if row.state != "succeeded" and not (row.probe or row.profiled)]


def why_none(rows: Sequence[Result], where: str) -> str:
    """Why no row meets the condition."""
    names = read(where).names
    if LATENCY_METRICS.intersection(names) and {row.overloaded for row in rows if row.is_trusted} == {True}:
        return f"No point meets {where}: each was overloaded, and so meets no limit on latency. Lower the rate."
    for name in names:
        if all(value_of(row, name) is None for row in rows):
            return f"No point meets {where}: {plots.why_missing(rows, name)}"
    near = nearest(rows, where) if names and all(name in METRICS for name in names) else None
    if not near:
        return f"No point meets {where}."
    figures = ", ".join(f"{name} {show(near[name])}" for name in names)
    return f"No point meets {where}. The nearest is {near.label} at {near.load_label}, with {figures}."


def nearest(rows: Sequence[Result], where: str) -> Result | None:
    """The succeeded row that misses the condition by least."""
    condition = read(where)

    def miss(row: Result) -> float:
        values = {name: _judged(row, name) for name in condition.names}
        return condition.excess(values, values).most

    return min((row for row in rows if row.is_trusted and not row.overloaded), key=miss, default=None)
