"""Read a run directory: its submissions, points, searches and jobs.

The manifest and the record of each rerun are written once and never changed. A run can have several copies, such as one
on a laptop and one in the cluster's workdir. The copy on the cluster is called the run's `remote_dir`.
"""

from __future__ import annotations

import errno
import json
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from slurm_bench.common import files, locks
from slurm_bench.common.masking import Mask
from slurm_bench.contract import events, wire
from slurm_bench.contract.events import Event
from slurm_bench.contract.ids import id_ending
from slurm_bench.contract.login import JobRef, SubmissionLocation
from slurm_bench.contract.manifest import (
    FORMAT,
    JobRecord,
    Manifest,
    StoredPoint,
    StoredSearch,
    StoredSpec,
    StoredWork,
    SubmissionRecord,
)
from slurm_bench.contract.paths import MANIFEST, RunPaths
from slurm_bench.contract.plan import SchedulerKind
from slurm_bench.contract.results import JobEnd, Submitted
from slurm_bench.contract.search import SearchRecord, Trial
from slurm_bench.errors import InputError, suggest
from slurm_bench.plan import labels
from slurm_bench.plan.points import WorkItem, matches_label
from slurm_bench.run.store.migration import fakes_in_plan, migrate_record
from slurm_bench.run.store.stored_work import over_defaults, restore_work
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing.merge import flatten


@dataclass(frozen=True)
class Submission:
    """The first submission of a run, or a rerun."""

    file: str
    """The path of the submission's record, relative to the run directory."""
    record: SubmissionRecord
    run_path: Path

    @property
    def location(self) -> SubmissionLocation | None:
        """Where the cluster keeps the submission.

        None until a cluster has accepted it, and in runs of earlier releases.
        """
        return files.read(SubmissionLocation, RunPaths(self.run_path).location(self.record.number))

    @property
    def remote_dir(self) -> str:
        """The run's folder on the cluster."""
        if self.cluster.is_local:
            return str(self.run_path)
        location = self.location
        return location.remote_dir if location else self.record.remote_dir

    @property
    def scheduler(self) -> SchedulerKind:
        return scheduler_for(self.cluster, self.record.allocation)

    @cached_property
    def cluster(self) -> ClusterSpec:
        """The cluster file as the submitter had it.

        `access.route_to` gives the settings that this account connects with.
        """
        return ClusterSpec.parse(over_defaults(self.record.defaults.cluster, self.record.cluster))


def scheduler_for(cluster: ClusterSpec, allocation: str | None) -> SchedulerKind:
    """Return what runs the jobs: the user's own allocation if `--here` named one, or else the cluster's scheduler."""
    return "allocation" if allocation else cluster.scheduler


@dataclass(frozen=True)
class Route:
    """How this account reaches the cluster of a submission. `tracking/access.py` finds routes."""

    cluster: ClusterSpec
    is_owner: bool = True
    """True if the route logs in to the cluster as the user who owns the submission."""
    problem: str | None = None
    """Why the run's folder on the cluster cannot be used, although the cluster is reachable."""


@dataclass(frozen=True)
class JobEntry:
    """A job of the run, with the submission that it belongs to."""

    name: str
    record: JobRecord
    submission: Submission
    attempts: dict[str, int]
    """The ids of the job's points and searches, each with the number of the attempt that the job makes."""
    waits_for: str | None = None
    """The name of the prefetch job that must fill the cache before this job starts."""


def _read_json(path: Path) -> Any:
    """Return the JSON of a submission's record. Raise `InputError` if it is unreadable or has a newer format."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if data["format"] > FORMAT:
        raise InputError(f"{path} has format {data['format']}, from a newer slurm-bench. Upgrade to read it.")
    return data


def _file_version(path: Path) -> tuple[int, int] | None:
    """Return a file's size and modification time, or None if the file does not exist."""
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    return stat.st_size, stat.st_mtime_ns


class RunDirectory:
    """One copy of a run, read from its manifest, the records of its reruns, and its searches' records."""

    manifest: Manifest

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        if not (self.path / MANIFEST).exists():
            raise InputError(f"{path} is not a run directory: its {MANIFEST} is missing.")
        self.paths = RunPaths(self.path)
        self.given_secrets: dict[str, str] = {}
        """The secrets with which this process submitted the run. Its unsent jobs and its retries need them."""
        self._read_all()

    def _read_all(self) -> None:
        """Discard everything that was read so far, and read the directory from the start."""
        self.submissions: list[Submission] = []
        self.work: dict[str, StoredWork] = {}
        """Every point and search by its id, including the points that the searches chose."""
        self.deployments: dict[str, StoredSpec] = {}
        self._stored_by: dict[str, Submission] = {}
        """The submission whose record holds the newest version of each work item."""
        self.jobs: dict[str, JobEntry] = {}
        self.attempts: dict[str, list[tuple[int, JobEntry | None]]] = {}
        """The number and the job of each attempt, keyed by work item. An attempt reused from another run has no job."""
        self.search_records: dict[str, SearchRecord] = {}
        """The newest record of each search that has begun."""
        self.probes: set[str] = set()
        """The ids of the searches' trials that are not an answer."""
        self.ended_early: set[str] = set()
        """The ids of the trials that were ended before their full length."""
        self.problems: dict[str, str] = {}
        """An error message for each rerun whose record cannot be read, keyed by the record's file."""
        self.routes: dict[str, Route] = {}
        """The routes that `access.route_to` has found so far, keyed by the submission's file."""
        self._versions: dict[Path, tuple[int, int]] = {}
        """The size and modification time that each rerun's record had when it was read."""
        self._unwritten_ends: dict[str, JobEnd] = {}
        """The job ends that could not be written, because the directory is read-only."""
        self.stored_secrets: dict[str, str] = {}
        """The secrets that an earlier release wrote into the run's files. They are masked in all output."""
        self._mask: Mask | None = None
        self._add_submission(MANIFEST)
        self.reload()

    def _add_submission(self, file: str) -> None:
        """Read the record of one submission, and add its work items, jobs and attempts to the run."""
        path, known_labels = self.path / file, {name: item.label for name, item in self.work.items()}
        try:
            data, self.stored_secrets = migrate_record(_read_json(path), known_labels, self.stored_secrets)
            record = wire.decode(SubmissionRecord, data)
            if file == MANIFEST:
                self.manifest = wire.decode(Manifest, data)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            advice = "The run's folder in the cluster's workdir has a copy."
            raise InputError(f"{path} is truncated or damaged. {advice}") from None
        self._mask = Mask(self.stored_secrets.values()) if self.stored_secrets else None
        submission = Submission(file, record, self.path)
        self.submissions.append(submission)
        self.deployments |= record.deployments
        for item in record.work:
            search = self.search_of(item.id)  # A trial that is rerun still belongs to its search.
            self.work[item.id] = replace(item, search_id=search.id) if search and item.kind == "point" else item
            self._stored_by[item.id] = submission
            self.attempts.setdefault(item.id, [(1, None)] if item.id in record.reused else [])
        waits_for = {name: job.name for job in record.jobs for name in job.prepares or ()}
        for job in record.jobs:
            self.jobs[job.name] = JobEntry(job.name, job, submission, {}, waits_for.get(job.name))
            self._add_attempts(self.jobs[job.name], job.attempts)
        if record.inbox:
            self._add_attempts(self.jobs[record.inbox.job], record.inbox.attempts)

    def _add_attempts(self, job: JobEntry, attempts: Mapping[str, int]) -> None:
        job.attempts.update(attempts)
        for name, number in attempts.items():
            self.attempts.setdefault(name, []).append((number, job))

    def reload(self) -> None:
        """Read the reruns and search records that are new, and forget any rerun whose record has been removed."""
        versions = {path: version for path in self.paths.records() if (version := _file_version(path))}
        if not self._versions.items() <= versions.items():
            return self._read_all()
        for path, version in versions.items():
            if path not in self._versions:
                file = f"reruns/{path.name}"
                try:
                    self._add_submission(file)
                    self._versions[path] = version
                    self.problems.pop(file, None)
                except InputError as error:
                    self.problems[file] = str(error)
        self._read_searches()

    def _read_searches(self) -> None:
        """Read each search.json, add its trials to the run as points, and work out which of them are probes."""
        answers: set[str | None] = set()
        for search in [item for item in self.work.values() if isinstance(item, StoredSearch)]:
            for number, job in self.attempts[search.id]:
                if record := files.read(SearchRecord, self.paths.search(search.id, number)):
                    self.search_records[search.id] = record
                    answers |= {state.answer for state in record.states}
                    for trial in record.trials:
                        self._add_trial(trial, search, job)
        trials = (name for name in self.work if self.search_of(name))
        # A rerun measures a trial in full, which makes it an ordinary point.
        self.probes = {name for name in trials if name not in answers and len(self.attempts[name]) == 1}

    def _add_trial(self, trial: Trial, search: StoredSearch, job: JobEntry | None) -> None:
        """Add the point that a search chose. Apart from its load, it has the settings of the search."""
        if self.search_of(trial.id):
            return
        if not trial.estimates.ran_to_end:
            self.ended_early.add(trial.id)
        shared = {field.name: getattr(search, field.name) for field in fields(StoredWork)}
        point = replace(StoredPoint(**shared), id=trial.id, digest=trial.digest, load=trial.load, parent=None)
        rerun = self.work.get(trial.id)
        self.work[trial.id] = replace(rerun if isinstance(rerun, StoredPoint) else point, search_id=search.id)
        self._stored_by.setdefault(trial.id, self._stored_by[search.id])
        self.attempts.setdefault(trial.id, []).insert(0, (1, job))

    def search_of(self, point: str) -> StoredSearch | None:
        """Return the search that chose this point, or None if the point is not a trial."""
        item = self.work.get(point)
        search = self.work[item.search_id] if isinstance(item, StoredPoint) and item.search_id else None
        return search if isinstance(search, StoredSearch) else None

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def simulated(self) -> bool:
        return self.manifest.simulated

    @cached_property
    def swept_images(self) -> dict[tuple[str, str], int]:
        """The position of each image in the run's sweep, keyed by the setting's path and the image's `repr`."""
        settings = (pair for item in self.submissions[0].record.work for pair in flatten(item.swept).items())
        images = dict.fromkeys((path, repr(value)) for path, value in settings if labels.is_image(path))
        return {image: position for position, image in enumerate(images)}

    def locked(self) -> AbstractContextManager[None]:
        """Return the lock that a command holds from when it decides what to submit until it has submitted it."""
        return locks.locked(self.paths.lock)

    def planned(self, name: str) -> WorkItem:
        """Return a point or a search as it was planned."""
        return restore_work(self.work[name], self._stored_by[name].record)

    def settings_of(self, name: str) -> dict[str, Any]:
        """Return the deployment's and the load's settings of a point, by dotted path."""
        item = self.work[name]
        return flatten({"deployment": self.deployments[item.deployment_digest], "load": item.load})

    def faking_settings(self, point: str) -> list[str]:
        """Return the settings that fake the output of a point's servers. This works for a point without a result."""
        job = self.attempts[point][-1][1]
        plan = files.read_json(self.paths.job(job.name).plan) if job else None
        return fakes_in_plan(plan, point) if isinstance(plan, dict) else []

    def next_attempts(self, work: Iterable[WorkItem]) -> dict[str, int]:
        """Return the number that the next attempt at each of these points or searches gets."""
        return {item.id: 1 + max((number for number, _ in self.attempts.get(item.id, ())), default=0) for item in work}

    def job_refs(self, names: Iterable[str]) -> list[JobRef]:
        """Describe these jobs for a request to the login node."""
        jobs = [self.jobs[name] for name in names if name in self.jobs]
        submissions = {job.submission.file: job.submission for job in jobs}
        remote_dirs = {file: submission.remote_dir for file, submission in submissions.items()}
        refs = []
        for job in jobs:
            is_sent = self.paths.job(job.name).submitted.exists()
            cancels = None if is_sent else job.submission.record.earlier_cancels
            remote_dir = remote_dirs[job.submission.file]
            refs.append(JobRef(job.name, remote_dir, job.submission.scheduler, bool(self.end(job.name)), cancels))
        return refs

    def masked(self, data: Any) -> Any:
        """Return text or JSON from the run's files without the secrets that an earlier release left there."""
        return self._mask.values(data) if self._mask else data

    def events(self, job: str) -> list[Event]:
        """Return the events that a job's supervisor has logged, as far as they have been fetched."""
        return events.read(map(self.masked, files.read_lines(self.paths.job(job).events)))

    def submitted(self, job: str) -> Submitted | None:
        """Return the record that the scheduler accepted a job, or None if this copy has no such record."""
        return files.read(Submitted, self.paths.job(job).submitted)

    def end(self, job: str) -> JobEnd | None:
        """Return how a job ended, or None if this copy has not recorded its end."""
        end = files.read(JobEnd, self.paths.job(job).end) or self._unwritten_ends.get(job)
        return wire.decode(JobEnd, self.masked(wire.encode(end))) if end and self._mask else end

    def record_end(self, job: str, end: JobEnd) -> None:
        """Write a job's end.json. If the directory is read-only, as another user's is, keep the end in memory."""
        try:
            files.make_folder(self.paths.job(job).folder)
            files.write(self.paths.job(job).end, end)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):
                raise
            self._unwritten_ends[job] = end

    def has_unsent_jobs(self, submission: Submission) -> bool:
        """Return whether the submission has jobs that are written here, and have neither been queued nor ended."""
        jobs = (self.paths.job(job.name) for job in submission.record.jobs)
        return any(job.script.exists() and not job.submitted.exists() and not self.end(job.name) for job in jobs)

    def is_cancelled(self, submission: Submission) -> bool:
        """Return whether the whole run has been cancelled since the submission began, as far as this copy knows."""
        return bool(self.paths.cancel_marks() - set(submission.record.earlier_cancels))

    def open_jobs(self) -> list[JobEntry]:
        """Return the jobs whose end this copy has not recorded."""
        return [job for job in self.jobs.values() if not self.end(job.name)]

    def find_points(self, pattern: str) -> list[str]:
        """Return the ids of the points that an id, its ending, a unique prefix, a glob or a label selects.

        A probe is found only by its id or that id's ending. Raises `InputError` if nothing matches, or if a prefix is
        ambiguous.
        """
        if pattern in self.work:
            return [pattern]
        points = [point for point in self.work if point not in self.probes]
        if by_ending := [point for point in self.work if id_ending(point) == pattern]:
            return by_ending
        if any(char in pattern for char in "*?["):
            by_id = [point for point in points if fnmatchcase(point, pattern)]
        else:
            # tp8-c1 means that point, although tp8-c16 starts the same way.
            exact = [point for point in points if point.rpartition("-")[0] == pattern]
            unprofiled = [point for point in exact if not self.work[point].profile]
            by_id = unprofiled or exact or [point for point in points if pattern and point.startswith(pattern)]
            if len(by_id) > 1:
                examples = ", ".join(by_id[:6])
                raise InputError(f'"{pattern}" could mean {examples}. Give more of the id, or "{pattern}*" for all.')
        if matching := by_id or [point for point in points if matches_label(self.work[point], pattern)]:
            return matching
        raise InputError(f'The run has no point "{pattern}". {suggest(pattern, self.work)}')

    def find_point(self, pattern: str) -> str:
        """Return the id of the one point that `pattern` selects. Raise `InputError` if it selects none or several."""
        first, *others = self.find_points(pattern)
        if others:
            raise InputError(f'"{pattern}" matches {len(others) + 1} points. Name one, such as {first}.')
        return first
