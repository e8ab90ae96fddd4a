"""Select the rows that match a filter or meet a condition, and rank them to find the best."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.manifest import StoredSpec
from slurm_bench.contract.results import show
from slurm_bench.errors import InputError, suggest
from slurm_bench.metrics.table import LATENCY_METRICS, METRICS
from slurm_bench.plan.points import matches
from slurm_bench.results import wording
from slurm_bench.results.columns import get_value
from slurm_bench.results.frontier import default_throughput
from slurm_bench.results.result import Result, grouped, series_key
from slurm_bench.results.workloads import by_workload
from slurm_bench.spec import conditions
from slurm_bench.spec.conditions import find_metric


def parse_condition(text: str) -> Condition:
    """Parse a condition. Raise `InputError` if it is not valid."""
    try:
        return conditions.parse_condition(text)
    except ValueError as error:
        raise InputError(f"The condition {error}") from None


def _key_or_setting(row: Result, key: str) -> Any:
    return row[key] if key in row else row.settings.get(key)


def check_filter(rows: Sequence[Result], key: str, want: Any) -> None:
    """Raise `InputError` for a filter that no row could ever match."""
    if key not in rows[0] and not any(key in row.settings for row in rows):
        raise InputError(f'Results have no "{key}". {suggest(key, [*rows[0], *rows[0].settings])}')
    if isinstance(want, str) and (key in METRICS or key in conditions.NUMBERS):
        comparison = want.strip() if want.strip().startswith(tuple("<>=!")) else f"== {want}"
        raise InputError(f'{key} is a number, so the text "{want}" matches no row. Use where("{key} {comparison}").')


def matches_filter(row: Result, key: str, want: Any) -> bool:
    """Return whether the row's key or setting matches `want`, which is a value, a list of values or a glob."""
    value = _key_or_setting(row, key)
    if isinstance(want, str) and isinstance(value, str):
        return matches(value, want) or (key == "label" and matches(row.membership.full_label, want))
    return bool(value in want if isinstance(want, list | tuple | set | range) else value == want)


def with_label(rows: Sequence[Result], label: str) -> list[Result]:
    """Return the rows of the series with exactly this label. Probes and profiled copies count only if they are all."""
    series = [row for row in rows if label in (row.label, row.membership.full_label)]
    return [row for row in series if not (row.probe or row.profiled)] or series


def why_none_matches(rows: Sequence[Result], key: str, want: Any) -> str:
    values = list(dict.fromkeys(show(_key_or_setting(row, key)) for row in rows))
    return f"No row has {key} {want!r}. They have {markup.join_first(values, 10)}."


def _judged(row: Result, name: str) -> Any:
    return row.judged(name) if name in METRICS else get_value(row, name)


def meeting(rows: Sequence[Result], text: str) -> list[Result]:
    """Return the rows that meet a condition. Raise `InputError` if the condition cannot be evaluated for them."""
    condition = parse_condition(text)
    values = [{name: _judged(row, name) for name in condition.names} for row in rows]
    unset = [name for name in condition.names if conditions.is_path(name) and all(v[name] is None for v in values)]
    if rows and unset:
        known = dict.fromkeys(name for row in rows for name in row.settings)
        raise InputError(f'The condition names "{unset[0]}", which no point has. {suggest(unset[0], known)}')
    try:
        return [row for row, row_values in zip(rows, values, strict=True) if condition.holds(row_values)]
    except (TypeError, ValueError):
        raise InputError(f'The condition "{text}" takes text for a number, or a number for text.') from None


def _searches(rows: Sequence[Result]) -> list[StoredSpec]:
    return list({id(row.stored_search): row.stored_search.search for row in rows if row.stored_search}.values())


def searched_slos(rows: Sequence[Result]) -> list[str]:
    """Return the SLOs of the searches that the rows come from."""
    return list(dict.fromkeys(where for search in _searches(rows) for where in search["where"]))


def objective(rows: Sequence[Result], maximize: str | None) -> str:
    """Return the metric to rank by: `maximize`, else what the rows' search maximized, else the throughput."""
    if maximize is None:
        searched = (search["maximize"] for search in _searches(rows) if "maximize" in search)
        return next(searched, default_throughput(rows))
    if find_metric(maximize).higher_is_better is False:
        raise InputError(f"Less {maximize} is better, so it cannot be maximized. Put a limit on it in the condition.")
    return maximize


@dataclass(frozen=True)
class Ranking:
    """The best points of one workload."""

    title: str
    rows: list[Result]
    """The points that were ranked."""
    by_series: list[Result]
    """The best point of each series among those that meet the condition. The best series comes first."""


def _may_meet(row: Result, condition: Condition) -> bool:
    """Return whether the row's settings allow the condition to hold. `isl == 1024` rules out other lengths."""
    values = {name: None if name in METRICS else get_value(row, name) for name in condition.names}
    return condition.excess(values, values).least < 0


def not_ruled_out(rows: Sequence[Result], where: str | None) -> list[Result]:
    """Return the rows that a condition does not rule out by their settings alone, whatever their metrics are."""
    if not where:
        return list(rows)
    meeting(rows, where)  # Raises if the condition cannot be evaluated.
    condition = parse_condition(where)
    return [row for row in rows if _may_meet(row, condition)]


def rankings(rows: Sequence[Result], where: str | None, maximize: str) -> list[Ranking]:
    """Return a ranking for each workload that has a result, and that the condition does not rule out."""
    trusted = [row for row in rows if row.is_trusted and not row.probe and row[maximize] is not None]
    met = {id(row) for row in (meeting(trusted, where) if where else trusted) if row.judged(maximize) is not None}
    ranked = []
    for group in by_workload(
        not_ruled_out(trusted, where), [maximize, *(parse_condition(where).names if where else ())]
    ):
        best_first = sorted((row for row in group.rows if id(row) in met), key=lambda row: -row[maximize])
        ranked.append(Ranking(group.title, group.rows, [best for best, *_ in grouped(best_first, series_key).values()]))
    return ranked


def not_ranked(rows: Sequence[Result]) -> list[Result]:
    """Return the points that have no result. One of them might have been the best."""
    return [row for row in rows if row.state != "succeeded" and not (row.probe or row.profiled)]


def why_none_meets(rows: Sequence[Result], where: str) -> str:
    """Explain why no row meets the condition."""
    names = parse_condition(where).names
    if LATENCY_METRICS.intersection(names) and {row.overloaded for row in rows if row.is_trusted} == {True}:
        return f"No point meets {where}: each was overloaded, and so meets no limit on latency. Lower the rate."
    for name in names:
        if all(get_value(row, name) is None for row in rows):
            return f"No point meets {where}: {wording.why_missing(rows, name)}"
    near = nearest_miss(rows, where) if names and all(name in METRICS for name in names) else None
    if not near:
        return f"No point meets {where}."
    values = ", ".join(f"{name} {show(near[name])}" for name in names)
    return f"No point meets {where}. The nearest is {near.label} at {near.load_label}, with {values}."


def nearest_miss(rows: Sequence[Result], where: str) -> Result | None:
    """Return the succeeded row that misses the condition by the least."""
    condition = parse_condition(where)

    def miss(row: Result) -> float:
        values = {name: _judged(row, name) for name in condition.names}
        return condition.excess(values, values).most

    return min((row for row in rows if row.is_trusted and not row.overloaded), key=miss, default=None)
