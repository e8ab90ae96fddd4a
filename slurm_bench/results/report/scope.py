"""Decide which points a report covers, given its `--where` condition."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from slurm_bench import markup
from slurm_bench.errors import InputError
from slurm_bench.metrics.table import METRICS
from slurm_bench.results import choosing, columns, reading
from slurm_bench.results.frontier import default_throughput
from slurm_bench.results.plotting.trace_styles import SeriesNames
from slurm_bench.results.result import Result
from slurm_bench.results.table import Results
from slurm_bench.results.workloads import WorkloadGroup, by_workload
from slurm_bench.run.store.directory import RunDirectory

Runs = Sequence[tuple[RunDirectory, Results]]


def all_rows(runs: Runs) -> Results:
    return Results(row for _, rows in runs for row in rows)


def narrowed(runs: Runs, where: str | None) -> Runs:
    """Return the runs without the points that the condition rules out by their settings."""
    asked = set(map(id, choosing.not_ruled_out(all_rows(runs), where)))
    return [(run, Results(row for row in rows if id(row) in asked)) for run, rows in runs]


@dataclass(frozen=True)
class Scope:
    """The runs that a report covers in detail, and their points as the report's condition selects them."""

    whole_runs: Runs
    """The runs with all their points, whatever the condition."""
    where: str | None
    _earlier: dict[Path, list[list[Result]]] = field(default_factory=dict)

    def earlier_than(self, rows: Sequence[Result]) -> Iterator[list[Result]]:
        """Yield the benchmark's runs before the run of `rows`. They are read once for all the comparisons."""
        path = rows[0].directory.path
        if path not in self._earlier:
            self._earlier[path] = list(reading.earlier_runs(rows))
        yield from self._earlier[path]

    def check(self) -> None:
        """Raise `InputError` if no point meets the condition."""
        if not self.where or choosing.meeting(self.shown, self.where):
            return
        rows = self.asked or all_rows(self.whole_runs)
        why = choosing.why_none_meets(rows, self.where)
        if not self.asked and rows:
            names = [name for name in choosing.parse_condition(self.where).names if name not in METRICS]
            values = {name: list(dict.fromkeys(columns.cell(row, name) for row in rows)) for name in names}
            why += "".join(f" The points have {name} {markup.join_first(cells, 12)}." for name, cells in values.items())
        raise InputError(why)

    @cached_property
    def runs(self) -> Runs:
        return narrowed(self.whole_runs, self.where)

    @cached_property
    def asked(self) -> Results:
        """The points that the condition does not rule out by their settings.

        Comparisons use these, so that a bound on a metric cannot hide a regression.
        """
        return all_rows(self.runs)

    @cached_property
    def shown(self) -> Results:
        """The points of the tables and charts: those of `asked`, except trusted ones that miss a bound on a metric."""
        if not self.where:
            return self.asked
        met = set(map(id, choosing.meeting(self.asked, self.where)))
        return Results(row for row in self.asked if id(row) in met or not row.is_trusted)

    @cached_property
    def workloads(self) -> list[WorkloadGroup]:
        """The points of `asked`, by their workload."""
        return by_workload(self.asked, self.ranked_by)

    @property
    def ranked_by(self) -> list[str]:
        """The names in the condition. With goodput among them, different goodput SLOs make different workloads."""
        return list(choosing.parse_condition(self.where).names) if self.where else []

    @cached_property
    def shown_workloads(self) -> list[WorkloadGroup]:
        """The points of `shown`, by their workload. A workload may be left without any."""
        shown = set(map(id, self.shown))
        return [replace(group, rows=[row for row in group.rows if id(row) in shown]) for group in self.workloads]

    @cached_property
    def names(self) -> SeriesNames:
        return SeriesNames(all_rows(self.whole_runs))

    @cached_property
    def throughput(self) -> str:
        return default_throughput(self.asked)

    @property
    def left_out(self) -> list[str]:
        """Sentences that count the points which the condition leaves out."""
        if not self.where:
            return []
        everything = len(all_rows(self.whole_runs))
        share = f"{everything - len(self.shown):,} of {markup.count(everything, 'point')}"
        count = f"The condition {self.where} leaves out {share}."
        note = "Points that only miss its limits still count in comparisons and at levels, so no regression is hidden."
        return [count, note] if len(self.shown) < len(self.asked) else [count]
