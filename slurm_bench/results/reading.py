"""Turn a run's attempts into the rows of its results."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from slurm_bench.errors import InputError
from slurm_bench.results import starts
from slurm_bench.results.result import Result, sorted_for_display
from slurm_bench.run.rerunning import superseding
from slurm_bench.run.store import index
from slurm_bench.run.store.attempts import Attempt, AttemptReader, best_attempt, failed_rerun
from slurm_bench.run.store.directory import RunDirectory

_MOST_EARLIER_RUNS = 30
"""How many of a benchmark's earlier runs count towards the estimate of its noise."""


def earlier_runs(rows: Sequence[Result]) -> Iterator[list[Result]]:
    """Yield the rows of each run of the same benchmark that came before the run of `rows`, oldest first.

    Nothing is read until the first run is asked for, and no cluster is contacted. An unreadable run is left out.
    """
    if not rows:
        return
    run, earlier = rows[0].directory, {}
    for path in index.find_benchmark_runs(run.path):
        with contextlib.suppress(InputError):
            other = RunDirectory(path)
            if other.manifest.created < run.manifest.created and other.simulated == run.simulated:
                earlier[other.manifest.uid] = other
        if len(earlier) == _MOST_EARLIER_RUNS:
            break
    for other in reversed(earlier.values()):
        yield read_rows(other, AttemptReader(other).read({}))


def read_rows(
    run: RunDirectory, attempts_by_point: Mapping[str, list[Attempt]], attempts: bool = False, probes: bool = False
) -> list[Result]:
    """Return the rows that `Run.results` describes, from the files that are on this machine."""
    memberships = superseding.memberships(run, attempts_by_point)
    rows = []
    for name, tried in attempts_by_point.items():
        if memberships[name].superseded_by and not attempts:
            continue
        shown = tried if attempts else [best_attempt(tried)]
        if name in run.search_records:  # A search that has succeeded is represented by its answers.
            shown = [] if shown[-1].state == "succeeded" else [a for a in shown if a.state != "succeeded"]
        if probes or name not in run.probes:
            rows += [Result(run, a, memberships[name], None if attempts else failed_rerun(tried)) for a in shown]
    return sorted_for_display(rows if attempts else starts.merge_starts(rows))
