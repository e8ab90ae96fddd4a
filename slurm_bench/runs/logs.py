"""A run's logs, and following them as they grow."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from slurm_bench.contract.paths import JobPaths
from slurm_bench.errors import InputError, suggest
from slurm_bench.runs.directory import RunDirectory

_WINDOW = 1 << 20


def _of_job(job: JobPaths) -> list[Path]:
    return [*filter(Path.exists, [job.slurm_log]), *sorted(job.logs.glob("*.log"))]


def find(run: RunDirectory, pattern: str | None) -> list[Path]:
    """The logs of a job, a point, a role or a process; all of them without a pattern."""
    logs = {name: _of_job(run.paths.job(name)) for name in run.jobs}
    if not pattern:
        return [path for paths in logs.values() for path in paths]
    found = [
        path
        for job, paths in logs.items()
        for path in paths
        if any(
            fnmatchcase(name, pattern) for name in (job, path.stem, path.stem.partition("-")[0], f"{job}/{path.stem}")
        )
    ]
    if found or pattern in logs:
        return found
    try:
        jobs = [run.attempts[point][-1][1] for point in run.find_points(pattern)]
    except InputError:
        if run.open_jobs():
            return []
        names = {*logs, *(path.stem for paths in logs.values() for path in paths)}
        raise InputError(f'No job, point or process is called "{pattern}". {suggest(pattern, sorted(names))}') from None
    return [path for name in dict.fromkeys(job.name for job in jobs if job) for path in logs[name]]


class Follower:
    def __init__(self, lines: int | None) -> None:
        self._lines = lines
        self._read: dict[Path, int] = {}

    def news(self, paths: list[Path]) -> Iterator[tuple[Path, str]]:
        """What each log has gained. The first time, its last lines."""
        for path in paths:
            with path.open("rb") as file:
                first = path not in self._read and self._lines is not None
                file.seek(max(0, file.seek(0, 2) - _WINDOW) if first else self._read.get(path, 0))
                text = file.read().decode(errors="replace")
                self._read[path] = file.tell()
            if first and self._lines:
                text = "".join(text.splitlines(keepends=True)[-self._lines :])
            if text:
                yield path, text
