"""Decide which files of the run directory a fetch must not overwrite.

An intact result and a submission's record are written only once, and a file of the user's is never replaced.
"""

from dataclasses import dataclass, field
from pathlib import Path

from slurm_bench.cluster.connection import Connection
from slurm_bench.common import files
from slurm_bench.common.run_files.ownership import FOLDERS, Ownership
from slurm_bench.contract.login import Checksums
from slurm_bench.contract.paths import RunPaths
from slurm_bench.run.store.attempts import read_result
from slurm_bench.run.store.directory import RunDirectory

_RELATIVE = RunPaths(Path())
"""Gives paths relative to the run directory."""


@dataclass
class ProtectedFiles:
    """What a fetch must leave alone, by path relative to the run directory."""

    keep: list[str] = field(default_factory=list)
    """The files and folders that must not be fetched."""
    conflicts: list[str] = field(default_factory=list)
    """The kept results and records of which the cluster has a different version."""


def _is_intact(result: Path) -> bool:
    try:
        read_result(result)
    except (OSError, ValueError):
        return False
    return True


def _users_files(run: RunDirectory) -> list[str]:
    """Return the files that the run did not write, in the folders that a fetch writes to."""
    ownership = Ownership(run.path, frozenset(job.name for job in run.open_jobs()))
    inside = [name for folder in FOLDERS for name in ownership.split(folder)[1]]
    at_top = [path.name for path in run.path.glob("stop-*") if not ownership.owns(path.name)]
    # A link to a folder is how a user moves part of a run to another disk, and the fetch follows it.
    return [name for name in [*inside, *at_top] if not (run.path / name).is_dir() and name not in run.problems]


def find_protected(run: RunDirectory, connection: Connection, remote_dir: str) -> ProtectedFiles:
    """Compare the results and records here with those in `remote_dir`, and return what a fetch must leave alone."""
    paths = (_RELATIVE.result(point, number) for point, attempts in run.attempts.items() for number, _ in attempts)
    results = [str(result) for result in paths if (run.path / result).exists()]
    records = [submission for submission in run.submissions if (run.path / submission.file).exists()]
    remote_hashes = connection.call(Checksums(remote_dir, [*results, *(submission.file for submission in records)]))

    def differs(name: str) -> bool:
        return name not in remote_hashes or remote_hashes[name] != files.sha256(run.path / name)

    protected = ProtectedFiles(keep=[str(path.relative_to(run.path)) for path in run.paths.inputs.glob("*")])
    protected.keep += _users_files(run)
    for name in filter(differs, results):
        if _is_intact(run.path / name):
            protected.keep.append(str(Path(name).parent))
            if name in remote_hashes:
                protected.conflicts.append(name)
    for submission in records:
        if submission.file not in remote_hashes or not differs(submission.file):
            continue
        protected.keep += [submission.file, str(_RELATIVE.location(submission.record.number))]
        protected.conflicts.append(submission.file)
        if submission.remote_dir != remote_dir:  # Another copy gave the same names to other jobs and attempts.
            for job in submission.record.jobs:
                protected.keep.append(str(_RELATIVE.job(job.name).folder))
                protected.keep += [str(_RELATIVE.attempt(*attempt)) for attempt in job.attempts.items()]
    return protected
