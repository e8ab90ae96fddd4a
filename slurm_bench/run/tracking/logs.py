"""Read a run's logs, and follow them as they grow, in memory that does not depend on their size.

A log is read in the run directory, or on the cluster if it is too large to be fetched.
"""

from __future__ import annotations

import base64
import logging
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import ClassVar

from slurm_bench.cluster.connection import Connection, connect
from slurm_bench.cluster.transfer import LARGE_BYTES
from slurm_bench.contract import login
from slurm_bench.contract.paths import JobPaths
from slurm_bench.errors import ClusterError, InputError, suggest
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


def logs_by_job(run: RunDirectory) -> dict[str, dict[Path, LogFile]]:
    """Return each job's logs, keyed by their paths in the run directory, with slurm.log first."""
    large: dict[Path, LogFile] = {}
    for job in {job.submission.remote_dir: job for job in run.jobs.values()}.values():
        large |= _large_files_on_cluster(run, job)
    by_job = {}
    for name in run.jobs:
        paths = run.paths.job(name)
        local = [paths.slurm_log, *paths.logs.glob("*.log")]
        logs: dict[Path, LogFile] = {path: LocalLog(path) for path in local if path.exists()}
        logs |= {path: file for path, file in large.items() if _is_log(path, paths)}
        by_job[name] = {path: logs[path] for path in sorted(logs, key=lambda path: (len(path.parts), path))}
    return by_job


_FIRST_BLOCK_BYTES = 1 << 16
"""The size of the first block that is read backwards from the end of a log. Later blocks are larger."""
_LONGEST_SECRET_BYTES = 1 << 13
"""The longest line of a secret that is allowed for. A secret of several lines is masked a line at a time."""


def _matches(pattern: str, job: str, process: str) -> bool:
    """Return whether a glob matches a log's job, its process, its role or `job/process`."""
    return any(fnmatchcase(name, pattern) for name in (job, process, process.partition("-")[0], f"{job}/{process}"))


def _find_logs(run: RunDirectory, pattern: str | None) -> dict[Path, LogFile]:
    """Return the logs of a job, a point, a role or a process, or all logs without a pattern.

    A pattern that matches nothing raises `InputError` once the run has ended. Until then, the log may still appear.
    """
    logs = logs_by_job(run)
    matching = {path: logs[job][path] for job in logs for path in logs[job] if _matches(pattern or "*", job, path.stem)}
    if matching or not pattern or pattern in logs:
        return matching
    try:
        jobs = [run.attempts[point][-1][1] for point in run.find_points(pattern)]
    except InputError:
        if run.open_jobs():
            return {}
        names = {*logs, *(path.stem for paths in logs.values() for path in paths)}
        raise InputError(f'No job, point or process is called "{pattern}". {suggest(pattern, sorted(names))}') from None
    return {path: file for job in jobs if job for path, file in logs[job.name].items()}


def _normalise_line_ends(data: bytes) -> bytes:
    """Return data of the same length in which every line ends with a newline. Progress bars end theirs with `\\r`."""
    return data.replace(b"\r\n", b" \n").replace(b"\r", b"\n")


def _tail_offset(lines: int, file: LogFile, size: int) -> int:
    """Return the offset at which the last `lines` lines begin, by reading backwards."""
    end, block = size - 1, _FIRST_BLOCK_BYTES  # The file's last byte belongs to its last line, whatever it is.
    while end > 0:
        start = max(0, end - block)
        # One byte more tells whether a carriage return at the block's end is followed by a newline.
        data = _normalise_line_ends(file.read(start, end - start + 1))[: end - start]
        if (count := data.count(b"\n")) >= lines:
            offset = len(data)
            for _ in range(lines):
                offset = data.rindex(b"\n", 0, offset)
            return start + offset + 1
        end, lines, block = start, lines - count, min(8 * block, file.block_bytes)
    return 0


def _complete_lines_length(data: bytes) -> int:
    """Return the length of the complete lines in `data`. A final carriage return may still be followed by a newline."""
    return 1 + max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1))


class Follower:
    """Reads logs incrementally. The first read gives the last `lines` lines of each, or all lines for None or 0."""

    def __init__(self, run: RunDirectory, pattern: str | None, lines: int | None) -> None:
        if lines and lines < 0:
            raise InputError(f"The number of lines cannot be {lines}. Give a positive number, or 0 for all.")
        self._run = run
        self._pattern = pattern
        self._lines = lines
        self._offsets: dict[Path, int] = {}
        self._is_first_read = True

    def read_new_text(self, to_the_end: bool) -> Iterator[tuple[str, str]]:
        """Yield (path, text) for what was added to the logs since the last call, with secrets masked.

        All log text that is shown passes through here. Each text consists of whole lines, except that a line of over a
        megabyte may come in several parts. An unfinished last line is held back unless `to_the_end` is set.
        """
        for path, file in _find_logs(self._run, self._pattern).items():
            for data in self._blocks(path, file, to_the_end):
                yield str(path.relative_to(self._run.path)), self._masked_text(data)
        self._is_first_read = False

    def _masked_text(self, data: bytes) -> str:
        return str(self._run.masked(data.decode(errors="replace")))

    def _split_offset(self, data: bytes) -> int:
        """Return where to split a line that is longer than a block, so that no character or secret is cut in two."""
        reach = _LONGEST_SECRET_BYTES
        for offset in range(len(data) - reach, reach, -1):
            before, after = data[offset - reach : offset], data[offset : offset + reach]
            if self._masked_text(before) + self._masked_text(after) == self._masked_text(before + after):
                return offset
        return len(data)

    def _blocks(self, path: Path, file: LogFile, to_the_end: bool) -> Iterator[bytes]:
        """Yield the unread part of one log in blocks of whole lines, and advance the log's offset."""
        size = file.size
        if self._is_first_read and self._lines:  # A log that appears later is new from its first line.
            self._offsets[path] = _tail_offset(self._lines, file, size)
        while (start := self._offsets.get(path, 0)) < size:
            data = file.read(start, min(file.block_bytes, size - start))
            if to_the_end and start + len(data) == size:
                length = len(data)
            elif len(data) == file.block_bytes:
                length = _complete_lines_length(data) or self._split_offset(data)
            else:
                length = _complete_lines_length(data)
            if not length:
                return
            self._offsets[path] = start + length
            yield data[:length]
