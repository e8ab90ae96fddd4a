"""For each limit of a run's searches: the best layout, and how the others ended."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.results import show
from slurm_bench.contract.search import SearchRecord
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.comparison.point_comparison import noise_between
from slurm_bench.results.result import Result
from slurm_bench.results.workloads import by_workload
from slurm_bench.run import searches
from slurm_bench.run.searches import SearchStatus
from slurm_bench.run.store.attempts import Attempt
from slurm_bench.run.store.directory import RunDirectory


def figures_of(row: Result, names: Sequence[str]) -> str:
    def one(name: str) -> str:
        width = f" ± {show(row['ci95'][name])}" if name in row["ci95"] else ""
        return f"{METRICS[name].words} {show(row[name])}{width} {METRICS[name].unit}".strip()

    return ", ".join(one(name) for name in dict.fromkeys(names) if name in METRICS)


def sentence(row: Result, maximize: str, where: str | None) -> str:
    names = [maximize, *(Condition(where).names if where else ())]
    return f"{row.label} at {row.load_label} ({row.lengths_label}, {row.gpus_label}): {figures_of(row, names)}."


@dataclass(frozen=True)
class Entry:
    search: SearchStatus
    record: SearchRecord
    row: Result | None
    """The answer's."""

    @property
    def outcome(self) -> str:
        search = self.search
        return search.message if search.ending else f"It has not ended: {search.bracket}."


@dataclass(frozen=True)
class Question:
    """One limit, among layouts of the same workload. The best comes first."""

    where: str
    maximize: str
    entries: list[Entry]
    workload: str = ""
    """The title of the workload, if the run's searches have several."""

    @property
    def title(self) -> str:
        return f"The best within {self.where}" + (f", for {self.workload}" if self.workload else "")

    @property
    def figures(self) -> list[str]:
        return list(dict.fromkeys([self.maximize, *(name for name in Condition(self.where).names if name in METRICS)]))

    @property
    def verdict(self) -> list[str]:
        best, *others = (entry.row for entry in self.entries)
        is_open = any(not entry.search.ending for entry in self.entries)
        if not best:
            return ["There is no answer yet." if is_open else "No answer was found."]
        said = [sentence(best, self.maximize, self.where)]
        if tied := [row.label for row in others if row and self._is_tied(best, row)]:
            said.append(f"Too close to call against {', '.join(tied)}.")
        return said + (["Some searches have not ended, and may do better."] if is_open else [])

    def _is_tied(self, best: Result, other: Result) -> bool:
        """Within the noise, or within what the other's bracket leaves open."""
        noise = noise_between(best, other, self.maximize)
        search = next(entry.search for entry in self.entries if entry.row is other)
        level = other.rate or other.concurrency
        room = search.over / level if search.over and search.ending == "limit" and search.over > level + 1 else 1
        return bool(best[self.maximize] - other[self.maximize] * room <= noise)


def questions(run: RunDirectory, rows: Sequence[Result]) -> list[Question]:
    by_id = {row.id: row for row in rows if row.state == "succeeded"}
    statuses = searches.statuses(run)
    # A search that was pruned has no row, so each search's workload is read from its planned point.
    planned = {search.id: Result(run, Attempt(search.id, 1, None, "pending")) for search in statuses}
    members = [*planned.values(), *(row for row in rows if row.search in planned)]
    groups = by_workload(members, [name for one in statuses for name in (one.maximize, *Condition(one.where).names)])
    titles = {row.id: group.title if len(groups) > 1 else "" for group in groups for row in group.rows}
    grouped: dict[tuple[str, str, str], list[Entry]] = {}
    for search in statuses:
        entry = Entry(search, run.search_records[search.id], by_id.get(search.answer or ""))
        grouped.setdefault((search.where, search.maximize, titles[search.id]), []).append(entry)
    return [
        Question(where, name, sorted(entries, key=lambda entry: -(entry.row[name] or 0) if entry.row else 1), title)
        for (where, name, title), entries in grouped.items()
    ]
