"""Locate the logs of a run. A log is read in the run directory, or on the cluster if it is too large to be fetched."""

from __future__ import annotations

import base64
import logging
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from slurm_bench.cluster.connection import Connection, connect
from slurm_bench.cluster.transfer import LARGE_BYTES
from slurm_bench.contract import login
from slurm_bench.contract.paths import JobPaths
from slurm_bench.errors import ClusterError
from slurm_bench.run.store.directory import JobEntry, RunDirectory
from slurm_bench.run.tracking import access

log = logging.getLogger("slurm_bench")


@dataclass(frozen=True)
class LocalLog:
    """A log in the run directory."""

    path: Path
    block_bytes: ClassVar[int] = 1 << 20
    """The most that is read at once."""

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def read(self, start: int, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(size)


@dataclass(frozen=True)
class ClusterLog:
    """A log that is read on the cluster, one request for each block."""

    connection: Connection
    path: str
    size: int
    block_bytes: ClassVar[int] = 8 << 20

    def read(self, start: int, size: int) -> bytes:
        return zlib.decompress(base64.b64decode(self.connection.call(login.ReadPart(self.path, start, size))))


LogFile = LocalLog | ClusterLog


def _is_log(path: Path, job: JobPaths) -> bool:
    return path == job.slurm_log or (path.parent == job.logs and path.suffix == ".log")


def _large_files_on_cluster(run: RunDirectory, job: JobEntry) -> dict[Path, LogFile]:
    """Return the files in the job's `remote_dir` that are too large to be fetched and are not complete here.

    The files of the other jobs in that folder are included. Each is keyed by the path that it would have here.
    """
    try:
        connection = connect(access.route_to(run, job.submission).cluster)
        if connection.is_here(job.submission.remote_dir, run.path):
            return {}
        listing = connection.call(login.ListFiles(job.submission.remote_dir))
    except ClusterError as error:
        log.warning(
            "A log of over %d MiB stays on the cluster, and may be cut or missing. %s", LARGE_BYTES >> 20, error
        )
        return {}
    large: dict[Path, LogFile] = {}
    for file in listing.files:
        path = run.path / file.name
        if file.size > LARGE_BYTES and not (path.exists() and path.stat().st_size >= file.size):
            large[path] = ClusterLog(connection, f"{listing.path}/{file.name}", file.size)
    return large


def by_job(run: RunDirectory) -> dict[str, dict[Path, LogFile]]:
    """Return each job's logs, keyed by their paths in the run directory, with slurm.log first."""
    large: dict[Path, LogFile] = {}
    for job in {job.submission.remote_dir: job for job in run.jobs.values()}.values():
        large |= _large_files_on_cluster(run, job)
    logs_by_job = {}
    for name in run.jobs:
        paths = run.paths.job(name)
        local = [paths.slurm_log, *paths.logs.glob("*.log")]
        logs: dict[Path, LogFile] = {path: LocalLog(path) for path in local if path.exists()}
        logs |= {path: file for path, file in large.items() if _is_log(path, paths)}
        logs_by_job[name] = {path: logs[path] for path in sorted(logs, key=lambda path: (len(path.parts), path))}
    return logs_by_job
