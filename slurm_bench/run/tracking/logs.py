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
    logs = log_files.by_job(run)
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
