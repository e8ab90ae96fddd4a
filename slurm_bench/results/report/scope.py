"""Which points a report is about: those that its condition asks for, and among them the user's experiments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from slurm_bench import markup
from slurm_bench.errors import InputError
from slurm_bench.metrics.table import METRICS
from slurm_bench.results import choosing, columns, reading
from slurm_bench.results.frontier import throughput_for
from slurm_bench.results.plotting.trace_styles import SeriesNames
from slurm_bench.results.result import Result
from slurm_bench.results.table import Results
from slurm_bench.results.workloads import WorkloadGroup, by_workload
from slurm_bench.run.store.directory import RunDirectory

Runs = Sequence[tuple[RunDirectory, Results]]


def rows_of(runs: Runs) -> Results:
    return Results(row for _, rows in runs for row in rows)


def planned_label(row: Result) -> str:
    """Return the label of the recipe's point or search from which the row descends."""
    run, item = row.directory, row.point
    while origin := run.work.get(item.parent or "") or run.search_of(item.id):
        item = origin
    return item.label


def is_experiment(row: Result) -> bool:
    """Whether `rerun --set` made the row a series of its own. A copy that mends a failed point is no experiment."""
    return bool(row.changed) and row.label != planned_label(row)


def narrowed(runs: Runs, where: str | None) -> Runs:
    """The runs without the points that the condition rules out by their settings."""
    asked = set(map(id, choosing.asked_for(rows_of(runs), where)))
    return [(run, Results(row for row in rows if id(row) in asked)) for run, rows in runs]


@dataclass(frozen=True)
class Scope:
    """The runs that a report gives in detail, and its condition."""

    whole_runs: Runs
    where: str | None
    _earlier: dict[Path, list[list[Result]]] = field(default_factory=dict)

    def earlier_than(self, rows: Sequence[Result]) -> Iterator[list[Result]]:
        """The benchmark's runs before that of these rows. They are read once, however many comparisons need them."""
        path = rows[0].directory.path
        if path not in self._earlier:
            self._earlier[path] = list(reading.earlier_runs(rows))
        yield from self._earlier[path]

    def check(self) -> None:
        """Raises `InputError` if no point meets the condition."""
        if not self.where or choosing.meeting(self.shown, self.where):
            return
        rows = self.asked or rows_of(self.whole_runs)
        why = choosing.why_none(rows, self.where)
        if not self.asked and rows:
            names = [name for name in choosing.read(self.where).names if name not in METRICS]
            values = {name: list(dict.fromkeys(columns.cell(row, name) for row in rows)) for name in names}
            why += "".join(f" The points have {name} {markup.some(own, 12)}." for name, own in values.items())
        raise InputError(why)

    @cached_property
    def runs(self) -> Runs:
        return narrowed(self.whole_runs, self.where)

    @cached_property
    def asked(self) -> Results:
        """The points whose settings meet the condition. A limit on a metric must not hide a regression among them."""
        return rows_of(self.runs)

    @cached_property
    def shown(self) -> Results:
        """The points of the tables and charts: those asked for, unless they succeeded and miss a limit."""
        if not self.where:
            return self.asked
        met = set(map(id, choosing.meeting(self.asked, self.where)))
        return Results(row for row in self.asked if id(row) in met or not row.is_trusted)

    @cached_property
    def workloads(self) -> list[WorkloadGroup]:
        """The points that are asked for, by their workload."""
        return by_workload(self.asked, self.ranked_by)

    @property
    def ranked_by(self) -> list[str]:
        """The names in the condition. A limit on goodput keeps points with different goodput limits apart."""
        return list(choosing.read(self.where).names) if self.where else []

    @cached_property
    def shown_workloads(self) -> list[WorkloadGroup]:
        """The points that are shown, by their workload. A workload may be left without any."""
        shown = set(map(id, self.shown))
        return [replace(group, rows=[row for row in group.rows if id(row) in shown]) for group in self.workloads]

    @cached_property
    def names(self) -> SeriesNames:
        return SeriesNames(rows_of(self.whole_runs))

    @cached_property
    def throughput(self) -> str:
        return throughput_for(self.asked)

    @property
    def left_out(self) -> list[str]:
        """Sentences that count the points which the condition leaves out."""
        if not self.where:
            return []
        everything = len(rows_of(self.whole_runs))
        share = f"{everything - len(self.shown):,} of {markup.count(everything, 'point')}"
        said = [f"The condition {self.where} leaves out {share}."]
        if len(self.shown) < len(self.asked):
            said.append(
                "Points that only miss its limits still count in comparisons and at levels, so no regression is hidden."
            )
        return said
