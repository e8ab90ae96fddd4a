"""Turn a run's attempts into the rows of its results."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from slurm_bench.errors import InputError
from slurm_bench.results import starts
from slurm_bench.results.result import Result, in_order
from slurm_bench.run.rerunning import superseding
from slurm_bench.run.store import index
from slurm_bench.run.store.attempts import Attempt, AttemptReader, best, failed_rerun
from slurm_bench.run.store.directory import RunDirectory

_MOST_EARLIER_RUNS = 30


def earlier_runs(rows: Sequence[Result]) -> Iterator[list[Result]]:
    """The rows of the same benchmark's runs that came before the run of these rows, oldest first.

    Nothing is read until the first is asked for, and no cluster is asked. A run that cannot be read is left out.
    """
    if not rows:
        return
    run, found = rows[0].directory, {}
    for path in index.runs_of(run.path):
        with contextlib.suppress(InputError):
            other = RunDirectory(path)
            if other.manifest.created < run.manifest.created and other.simulated == run.simulated:
                found[other.manifest.uid] = other
        if len(found) == _MOST_EARLIER_RUNS:
            break
    for other in reversed(found.values()):
        yield rows_of(other, AttemptReader(other).read({}))


def rows_of(
    run: RunDirectory, made: Mapping[str, list[Attempt]], attempts: bool = False, probes: bool = False
) -> list[Result]:
    """The rows that `Run.results` describes, from the files that are on this machine."""
    places = superseding.memberships(run, made)
    rows = []
    for name, tried in made.items():
        if places[name].superseded_by and not attempts:
            continue
        shown = tried if attempts else [best(tried)]
        if name in run.search_records:
            shown = [] if shown[-1].state == "succeeded" else [one for one in shown if one.state != "succeeded"]
        if probes or name not in run.probes:
            rows += [Result(run, one, places[name], None if attempts else failed_rerun(tried)) for one in shown]
    return in_order(rows if attempts else starts.joined(rows))
