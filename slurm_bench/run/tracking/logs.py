"""Read a run's logs, and follow them as they grow, in memory that does not depend on their size."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from slurm_bench.errors import InputError, suggest
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.tracking import log_files
from slurm_bench.run.tracking.log_files import LogFile

_FIRST_BLOCK_BYTES = 1 << 16
_LONGEST_SECRET_BYTES = 1 << 13
"""Of one line. A secret of several lines is masked a line at a time."""


def find(run: RunDirectory, pattern: str | None) -> dict[Path, LogFile]:
    """The logs of a job, a point, a role or a process; all of them without a pattern."""
    logs = log_files.by_job(run)
    found = {
        path: file
        for job, own in logs.items()
        for path, file in own.items()
        if any(
            fnmatchcase(name, pattern or "*")
            for name in (job, path.stem, path.stem.partition("-")[0], f"{job}/{path.stem}")
        )
    }
    if found or not pattern or pattern in logs:
        return found
    try:
        jobs = [run.attempts[point][-1][1] for point in run.find_points(pattern)]
    except InputError:
        if run.open_jobs():
            return {}
        names = {*logs, *(path.stem for paths in logs.values() for path in paths)}
        raise InputError(f'No job, point or process is called "{pattern}". {suggest(pattern, sorted(names))}') from None
    return {path: file for job in jobs if job for path, file in logs[job.name].items()}


def _line_ends(data: bytes) -> bytes:
    """The data with a newline as the last byte of each line. A progress bar ends its lines with a carriage return."""
    return data.replace(b"\r\n", b" \n").replace(b"\r", b"\n")


def _start_of_last(lines: int, file: LogFile, size: int) -> int:
    """The offset at which the last `lines` lines begin, found by reading backwards."""
    end, block = size - 1, _FIRST_BLOCK_BYTES  # The file's last byte belongs to its last line, whatever it is.
    while end > 0:
        start = max(0, end - block)
        # One byte more tells whether a carriage return at the block's end is followed by a newline.
        data = _line_ends(file.read(start, end - start + 1))[: end - start]
        if (count := data.count(b"\n")) >= lines:
            at = len(data)
            for _ in range(lines):
                at = data.rindex(b"\n", 0, at)
            return start + at + 1
        end, lines, block = start, lines - count, min(8 * block, file.block_bytes)
    return 0


def _whole_lines(data: bytes) -> int:
    """The length of the data's finished lines. A carriage return at its very end may yet be followed by a newline."""
    return 1 + max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1))


class Follower:
    """Remembers how far each log has been read. It begins with the last `lines` lines of each, or with all of them."""

    def __init__(self, run: RunDirectory, pattern: str | None, lines: int | None) -> None:
        if lines and lines < 0:
            raise InputError(f"The number of lines cannot be {lines}. Give a positive number, or 0 for all.")
        self._run = run
        self._pattern = pattern
        self._lines = lines
        self._offsets: dict[Path, int] = {}
        self._is_first_look = True

    def news(self, to_the_end: bool) -> Iterator[tuple[str, str]]:
        """Yield (path, text) for what the logs have gained. All text of a log that is shown passes through here.

        Each text is whole lines, except that a line of over a megabyte may come in several. An unfinished last line
        is held back unless `to_the_end` is set.
        """
        for path, file in find(self._run, self._pattern).items():
            for data in self._blocks(path, file, to_the_end):
                yield str(path.relative_to(self._run.path)), self._shown(data)
        self._is_first_look = False

    def _shown(self, data: bytes) -> str:
        text: str = self._run.masked(data.decode(errors="replace"))
        return text

    def _division(self, data: bytes) -> int:
        """Where to divide a line that is longer than a block, so that no character and no secret is cut in two."""
        reach = _LONGEST_SECRET_BYTES
        for at in range(len(data) - reach, reach, -1):
            before, after = data[at - reach : at], data[at : at + reach]
            if self._shown(before) + self._shown(after) == self._shown(before + after):
                return at
        return len(data)

    def _blocks(self, path: Path, file: LogFile, to_the_end: bool) -> Iterator[bytes]:
        size = file.size
        if self._is_first_look and self._lines:  # A log that appears later is new from its first line.
            self._offsets[path] = _start_of_last(self._lines, file, size)
        while (start := self._offsets.get(path, 0)) < size:
            data = file.read(start, min(file.block_bytes, size - start))
            if to_the_end and start + len(data) == size:
                length = len(data)
            elif len(data) == file.block_bytes:
                length = _whole_lines(data) or self._division(data)
            else:
                length = _whole_lines(data)
            if not length:
                return
            self._offsets[path] = start + length
            yield data[:length]
