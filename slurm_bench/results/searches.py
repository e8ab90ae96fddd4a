"""Rank the layouts of a run's searches for each SLO, and say how each search ended."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.results import show
from slurm_bench.contract.search import SearchRecord
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.comparison.point_comparison import noise_between
from slurm_bench.results.result import Result, grouped
from slurm_bench.results.workloads import by_workload
from slurm_bench.run import searches
from slurm_bench.run.searches import SearchStatus
from slurm_bench.run.store.attempts import Attempt
from slurm_bench.run.store.directory import RunDirectory


def _with_interval(row: Result, name: str) -> str:
    width = f" ± {show(row.ci95[name])}" if name in row.ci95 else ""
    return f"{METRICS[name].words} {show(row[name])}{width} {METRICS[name].unit}".strip()


def reported_metrics(maximize: str, where: str | None) -> list[str]:
    """Return the metric that is maximized, and then the metrics that the SLO `where` names."""
    constrained = Condition(where).names if where else []
    return list(dict.fromkeys([maximize, *(name for name in constrained if name in METRICS)]))


def describe_point(row: Result, maximize: str, where: str | None) -> str:
    """Return a sentence that names a point, with its values of the maximized metric and of the SLO's metrics."""
    values = ", ".join(_with_interval(row, name) for name in reported_metrics(maximize, where))
    return f"{row.label} at {row.load_label} ({row.lengths_label}, {row.gpus_label}): {values}."


def placeholder_row(run: RunDirectory, search: str) -> Result:
    """Return a row that has a search's planned settings and no metrics. A search that was pruned has no other row."""
    return Result(run, Attempt(search, 1, None, "pending"))


@dataclass(frozen=True)
class LayoutSearch:
    """One layout's search for one SLO."""

    search: SearchStatus
    record: SearchRecord
    row: Result | None
    """The row of the search's answer, if it has one."""

    @property
    def outcome(self) -> str:
        return self.search.message if self.search.ending else f"It has not ended: {self.search.bracket}."


@dataclass(frozen=True)
class SearchRanking:
    """The searches of competing layouts for one SLO and one workload, with the best layout first."""

    where: str
    maximize: str
    entries: list[LayoutSearch]
    workload: str = ""
    """The title of the workload, if the run's searches have several."""

    @property
    def title(self) -> str:
        return f"The best within {self.where}" + (f", for {self.workload}" if self.workload else "")

    @property
    def verdict(self) -> list[str]:
        """The sentences that name the best layout, and say how certain that is."""
        best, *others = self.entries
        is_open = any(not entry.search.ending for entry in self.entries)
        if not best.row:
            return ["There is no answer yet." if is_open else "No answer was found."]
        sentences = [describe_point(best.row, self.maximize, self.where)]
        # A search that was widened by a rerun has its first version's label, and does not compete with it.
        rivals = [(row, other.search) for other in others if (row := other.row) and row.label != best.row.label]
        if tied := [row.label for row, search in rivals if self._is_tied(best.row, row, search)]:
            sentences.append(f"Too close to call against {', '.join(tied)}.")
        return sentences + (["Some searches have not ended, and may do better."] if is_open else [])

    def _is_tied(self, best: Result, other: Result, search: SearchStatus) -> bool:
        """Return whether `other` could equal `best`, given the noise and the untried loads in its search's bracket."""
        level = other.rate or other.concurrency
        headroom = search.over / level if search.over and search.ending == "limit" and search.over > level + 1 else 1
        return bool(best[self.maximize] - other[self.maximize] * headroom <= noise_between(best, other, self.maximize))


def rank_searches(run: RunDirectory, rows: Sequence[Result]) -> list[SearchRanking]:
    """Return a ranking for each SLO, maximized metric and workload of the run's searches."""
    by_id = {row.id: row for row in rows if row.state == "succeeded"}
    statuses = searches.statuses(run)
    planned = {search.id: placeholder_row(run, search.id) for search in statuses}
    metrics = [name for search in statuses for name in reported_metrics(search.maximize, search.where)]
    groups = by_workload([*planned.values(), *(row for row in rows if row.search in planned)], metrics)
    titles = {row.id: group.title if len(groups) > 1 else "" for group in groups for row in group.rows}
    entries = [
        LayoutSearch(search, run.search_records[search.id], by_id.get(search.answer or "")) for search in statuses
    ]
    competing = grouped(entries, lambda entry: (entry.search.where, entry.search.maximize, titles[entry.search.id]))
    for group in competing.values():  # The best answer comes first, and the searches without an answer last.
        group.sort(key=lambda entry: -(entry.row[entry.search.maximize] or 0) if entry.row else 1)
    return [SearchRanking(where, name, group, title) for (where, name, title), group in competing.items()]
