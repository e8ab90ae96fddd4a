"""What a fetch must leave alone.

A whole result and a submission's record are written once, and a file of the
user's is never replaced.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from slurm_bench.cluster.connection import Connection
from slurm_bench.common import files
from slurm_bench.common.run_files.ownership import FOLDERS, Ownership
from slurm_bench.contract.login import Checksums
from slurm_bench.contract.paths import RunPaths
from slurm_bench.run.store.attempts import read_result
from slurm_bench.run.store.directory import RunDirectory

_IN_RUN = RunPaths(Path())


@dataclass
class Guarded:
    keep: list[str] = field(default_factory=list)
    """Files and folders that are not to be fetched."""
    conflicts: list[str] = field(default_factory=list)
    """The files of which the cluster has another version."""


def _is_whole(result: Path) -> bool:
    try:
        read_result(result)
    except (OSError, ValueError):
        return False
    return True


def _users_files(run: RunDirectory) -> list[str]:
    """The files that are not the run's, in the places that a fetch writes to."""
    running = {job.name for job in run.open_jobs()}
    ownership = Ownership(run.path, frozenset(running))
    inside = [name for folder in FOLDERS for name in ownership.split(folder)[1]]
    at_top = [path.name for path in run.path.glob("stop-*") if not ownership.owns(path.name)]
    # A link to a folder is how a user moves part of a run to another disk, and the fetch follows it.
    return [name for name in [*inside, *at_top] if not (run.path / name).is_dir() and name not in run.problems]


def guard(run: RunDirectory, connection: Connection, home: str) -> Guarded:
    tried = (_IN_RUN.result(point, number) for point, made in run.attempts.items() for number, _ in made)
    results = [str(result) for result in tried if (run.path / result).exists()]
    records = [submission for submission in run.submissions if (run.path / submission.file).exists()]
    theirs = connection.call(Checksums(home, [*results, *(submission.file for submission in records)]))

    def differs(name: str) -> bool:
        return name not in theirs or theirs[name] != files.sha256(run.path / name)

    guarded = Guarded(keep=[str(path.relative_to(run.path)) for path in run.paths.inputs.glob("*")])
    guarded.keep += _users_files(run)
    for name in filter(differs, results):
        if _is_whole(run.path / name):
            guarded.keep.append(str(Path(name).parent))
            guarded.conflicts += [name] if name in theirs else []
    for submission in records:
        if submission.file not in theirs or not differs(submission.file):
            continue
        guarded.keep += [submission.file, str(_IN_RUN.location(submission.record.number))]
        guarded.conflicts.append(submission.file)
        if submission.remote_dir != home:  # Another copy of the run gave the same names to other jobs and attempts.
            for job in submission.record.jobs:
                guarded.keep.append(str(_IN_RUN.job(job.name).folder))
                guarded.keep += [str(_IN_RUN.attempt(*attempt)) for attempt in job.attempts.items()]
    return guarded
