"""This module distinguishes the files that a run wrote from those that a user keeps in the same folders.

Only a run's own files are ever deleted or replaced. A file is the run's if one of these says so:

- a submission's record, which names its jobs and attempts, in whose folders our own files have fixed names;
- a job's plan, which names the processes that have a log;
- a job's inventory of what other programs wrote for it;
- the ledger of this copy of the run.

A job that was killed, or that an earlier release ran, has no inventory. A file in one of its output folders is then
the job's if it is a profiler's trace, or is no newer than the last file that the job itself wrote.
"""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.common.run_files import inventory, ledger
from slurm_bench.contract.manifest import RecordOutline
from slurm_bench.contract.paths import (
    DISTURBED_REQUESTS,
    JOB_FILE_NAMES,
    MANIFEST,
    REQUESTS,
    RESULT,
    SEARCH,
    JobPaths,
    RunPaths,
)

FOLDERS = ("jobs", "points", "reruns", "locations", "cancels", "inputs", "code")
"""The top-level folders that a run creates."""
_JOB_FILES = {*JOB_FILE_NAMES, ".ballast"}
_JOB_FOLDERS = {*_JOB_FILES, *inventory.JOB_OUTPUTS, "cancelled", ".submitit"}
_NESTED_JOB_FILE = re.compile(
    r"diagnostics/(fault|stacks)-\d+\.txt|inbox/\d+\.json|\.submitit/.+|\.alive\.claim/[0-9a-f]+"
)
_ATTEMPT_FILES = {RESULT, REQUESTS, DISTURBED_REQUESTS, SEARCH, ".accepted.jsonl", ".tally.json"}
_NAMED_BY_CONTENT = re.compile(r"inputs/[0-9a-f]{64}\.jsonl|code/node-[\w.+]+\.pyz|cancels/[0-9a-f]{16}")
_QUEUE_FILE = re.compile(r"\.(queue|slurm-bench)-[0-9a-f]{8}")
_CLAIM = re.compile(r"(\.lock|\.submit\.lock|\.queue-[0-9a-f]{8})\.claim(-[0-9a-f]+)?")
_PARTIAL_FILE = re.compile(r"(?<![^/])(?:\.partial/(?P<by_rsync>[^/]+)|\.(?P<by_us>[^/]+?)(?:\.[0-9a-f]+)?\.partial)$")
_TRACE = re.compile(r"/traces/(?P<process>[^/]+)/[^/]+\.(trace\.json\.gz|nsys-rep)$")
_OLD_REPORT_FOOTER = re.compile(rb'<p class="quiet">Written by slurm-bench [\w.+]+\.</p>')


def is_shipped_with_jobs(name: str) -> bool:
    """Return whether a path in the run is a data set or an archive of the nodes' code."""
    return name.startswith(("inputs/", "code/")) and bool(_NAMED_BY_CONTENT.fullmatch(name))


def is_claim(name: str) -> bool:
    """Return whether a path in the run is the claim folder that exists beside a lock file while the lock is held."""
    return bool(_CLAIM.fullmatch(name))


class _Job:
    def __init__(self, root: Path, paths: JobPaths) -> None:
        self._root = root
        self.paths = paths

    @cached_property
    def planned(self) -> inventory.PlannedFiles:
        return inventory.read_planned(self.paths)

    @cached_property
    def _inventory(self) -> set[str] | None:
        listed = files.read_json(self.paths.inventory)
        return set(listed) if isinstance(listed, list) else None

    @cached_property
    def _last_write_ns(self) -> int:
        paths = self.paths
        written = [paths.events, paths.slurm_log, paths.progress, *map(paths.log, self.planned.processes)]
        return max((path.stat().st_mtime_ns for path in written if path.exists()), default=0)

    def wrote_output(self, name: str) -> bool:
        """Return whether the job wrote `name`, which is a path in one of its output folders."""
        if self._inventory is not None:
            return name in self._inventory
        if (trace := _TRACE.search(name)) and trace["process"] in self.planned.processes:
            return True
        try:
            return (self._root / name).lstat().st_mtime_ns <= self._last_write_ns
        except OSError:
            return False


class Ownership:
    """Decides which files belong to one copy of a run, from the records that exist when this object is created.

    `running` names the jobs that are still writing. Everything in their output folders counts as theirs.
    """

    def __init__(self, root: Path, running: frozenset[str] = frozenset()) -> None:
        self._root, self._paths, self._running = root, RunPaths(root), running
        self.ledger = ledger.read(root)
        self._names = {MANIFEST, self._paths.ledger.name, *self.ledger.names}
        self._jobs: dict[str, _Job] = {}
        self._attempts: dict[tuple[str, str], _Job | None] = {}
        """The job of each attempt, keyed by point and folder name. An attempt reused from another run has no job."""
        self._points: set[str] = set()
        self._first_record: RecordOutline | None = None
        for path in (root / MANIFEST, *self._paths.records()):
            if record := files.read(RecordOutline, path):
                self._first_record = self._first_record or record
                self._add_record(path, record)

    def _add_record(self, file: Path, record: RecordOutline) -> None:
        owned = [file, self._paths.location(record.number)]
        if record.fail_fast:
            owned.append(self._paths.stop(record.number))
        self._names.update(str(path.relative_to(self._root)) for path in owned)
        self._add_attempts(dict.fromkeys(record.reused, 1), None)
        for entry in record.jobs:
            job = self._jobs[entry.name] = _Job(self._root, self._paths.job(entry.name))
            self._add_attempts(entry.attempts, job)
        if inbox := record.inbox:
            self._add_attempts(inbox.attempts, self._jobs.get(inbox.job))

    def _add_attempts(self, numbers: dict[str, int], job: _Job | None) -> None:
        self._points.update(numbers)
        self._attempts.update({(point, f"attempt-{number}"): job for point, number in numbers.items()})

    @cached_property
    def _jobs_by_logged_point(self) -> dict[str, _Job]:
        """The first job whose events name each point. Trials are found this way, because no record lists them."""
        return {point: job for job in reversed(self._jobs.values()) for point in inventory.logged_points(job.paths)}

    def owns(self, name: str) -> bool:
        """Return whether the run wrote the file or symbolic link `name`, which is relative to the run directory."""
        if "partial" in name and (partial := _PARTIAL_FILE.search(name)):
            final_name = name[: partial.start()] + (partial["by_rsync"] or partial["by_us"])
            if final_name in self.ledger.checksums or self.owns(final_name):
                return True
        if _NAMED_BY_CONTENT.fullmatch(name) or is_claim(name):
            return True
        if name in self._names:
            return not self._is_link(name)
        folder, *rest = name.split("/")
        if folder == "jobs" and len(rest) > 1:
            return self._owns_in_job(name, rest[0], "/".join(rest[1:]))
        if folder == "points" and len(rest) > 2:
            return self._owns_in_attempt(name, rest[0], rest[1], rest[2:])
        return not rest and self._owns_at_top(name)

    def _is_link(self, name: str) -> bool:
        return (self._root / name).is_symlink()

    def _is_output(self, job: _Job, name: str) -> bool:
        return job.paths.name in self._running or job.wrote_output(name)

    def _owns_in_job(self, name: str, job_name: str, inside: str) -> bool:
        if not (job := self._jobs.get(job_name)):
            return False
        folder, _, below = inside.partition("/")
        if not below:
            return inside in _JOB_FILES and not self._is_link(name)
        if folder == job.paths.logs.name:
            return below.endswith(".log") and below[:-4] in job.planned.processes
        if folder in inventory.JOB_OUTPUTS:
            return inside in job.planned.process_files or self._is_output(job, name)
        if folder == job.paths.point_cancel_mark(below).parent.name:
            return below in self._points
        return bool(_NESTED_JOB_FILE.fullmatch(inside))

    def _job_for_attempt(self, point: str, attempt: str) -> _Job | None:
        """Return the job that made a point's attempt. `attempt` is the name of the attempt's folder."""
        if job := self._attempts.get((point, attempt)):
            return job
        return self._jobs_by_logged_point.get(point) if attempt == "attempt-1" else None

    def _owns_in_attempt(self, name: str, point: str, attempt: str, inside: list[str]) -> bool:
        if len(inside) == 1:
            is_known = (point, attempt) in self._attempts or self._job_for_attempt(point, attempt) is not None
            return is_known and inside[0] in _ATTEMPT_FILES and not self._is_link(name)
        job = self._job_for_attempt(point, attempt)
        return job is not None and job.planned.is_output_folder(inside[0]) and self._is_output(job, name)

    def _owns_at_top(self, name: str) -> bool:
        path, paths = self._root / name, self._paths
        if path.is_symlink() or not path.is_file():
            return False
        if name in self.ledger.checksums:
            return files.sha256(path) in self.ledger.checksums[name]
        if path in (paths.lock, paths.submit_lock) or name == "simulated-fault":
            return path.stat().st_size == 0
        if name == "report.html" and self._first_record and self._first_record.format < 6:  # No ledger before 6.
            return bool(_OLD_REPORT_FOOTER.search(path.read_bytes()))
        return path == paths.remote_dir_mark or bool(_QUEUE_FILE.fullmatch(name))

    def made_folder(self, name: str) -> bool:
        """Return whether the run creates this folder, which is `jobs`, `points` or a folder below them."""
        top, *rest = name.split("/")
        if not rest:
            return True
        if top == "jobs":
            return rest[0] in self._jobs and (len(rest) == 1 or rest[1] in _JOB_FOLDERS)
        if len(rest) == 1:
            return rest[0] in self._points or rest[0] in self._jobs_by_logged_point
        job = self._job_for_attempt(rest[0], rest[1])
        return job is not None and (len(rest) == 2 or job.planned.is_output_folder(rest[2]))

    def split(self, folder: str) -> tuple[list[str], list[str]]:
        """Return the files below `folder` as two lists: the run's files, and all others."""
        owned: list[str] = []
        others: list[str] = []
        for name in inventory.walk(self._root, folder):
            (owned if self.owns(name) else others).append(name)
        return owned, others
