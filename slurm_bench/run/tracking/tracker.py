"""Follow a run's jobs. Each poll queries the scheduler once, fetches the files that changed, and records job ends."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Collection, Iterable
from dataclasses import replace

from slurm_bench.cluster.connection import Connection, connect
from slurm_bench.cluster.transfer import FetchOptions, Progress, is_large
from slurm_bench.common import files
from slurm_bench.common.run_files import removal
from slurm_bench.contract import events
from slurm_bench.contract.environment import EXIT_TERMINATED
from slurm_bench.contract.login import JobState, ListFiles, ListRecords, Query
from slurm_bench.contract.results import Error, JobEnd, PointResult, State
from slurm_bench.errors import ClusterError, InputError
from slurm_bench.run.store.directory import JobEntry, RunDirectory, Submission
from slurm_bench.run.submitting import submit
from slurm_bench.run.tracking import access, conflicts, job_time, outcome, usage

log = logging.getLogger("slurm_bench")
_FETCH_EVERY_S = 20
"""How often the files of open jobs are fetched if no job has logged a new event."""
_NFS_LAG_S = 60
"""How long NFS may go on showing the old content of a file."""


def by_connection(
    run: RunDirectory, jobs: Iterable[JobEntry], errors: list[ClusterError] | None = None
) -> dict[Connection, dict[str, str]]:
    """Group jobs by the connection to their cluster. Each group maps a job's name to its `remote_dir`.

    A submission that this account cannot reach raises `ClusterError`. If `errors` is given, the error is added to that
    list instead, and the submission's jobs are left out.
    """
    by_submission: dict[str, tuple[Submission, list[str]]] = {}
    for job in jobs:
        by_submission.setdefault(job.submission.file, (job.submission, []))[1].append(job.name)
    groups: dict[Connection, dict[str, str]] = {}
    for submission, names in by_submission.values():
        try:
            route = access.route_to(run, submission)
            if route.problem:
                raise ClusterError(route.problem)
        except ClusterError as error:
            if errors is None:
                raise
            errors.append(error)
        else:
            groups.setdefault(connect(route.cluster), {}).update(dict.fromkeys(names, submission.remote_dir))
    return groups


class Tracker:
    """Keeps one copy of a run up to date with the clusters that run its jobs."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.job_states: dict[str, JobState] = {}
        """The state that the cluster last reported for each job that had not ended at the time."""
        self.conflicts: list[str] = []
        """The files that a fetch kept as they are here, although the cluster has a different version."""
        self.learned_cancels: set[str] = set()
        """The cancel marks that `look_for_reruns` has copied from the cluster."""
        self.names_on_cluster: set[str] = set()
        """The job folders that `look_for_reruns` has seen on the cluster. A new job must not get such a name."""
        self._last_fetch = -float("inf")
        self._ended_since: dict[str, float] = {}
        """When each job was first seen to have ended without its last events, in monotonic time."""

    def refresh(self, progress: Progress = lambda name: None, always_fetch: bool = False) -> None:
        """Query the jobs that have not ended, fetch their new files, and record the ends of those that have now ended.

        `progress` is called with the name of each file that is fetched. With `always_fetch`, files are fetched even if
        no job has logged a new event. Raises `ClusterError` if a cluster cannot be reached.
        """
        self.run.reload()
        for connection, remote_dirs in by_connection(self.run, self.run.open_jobs()).items():
            # The state is read before the files, so that a job that is seen to have ended has all its files here.
            refs = self.run.job_refs(remote_dirs)
            unsent = {ref.name for ref in refs if ref.earlier_cancels is not None}
            states = connection.call(Query(refs))
            due = always_fetch or time.monotonic() - self._last_fetch > _FETCH_EVERY_S
            for remote_dir in {remote_dirs[name] for name, job in states.items() if self._needs_fetch(name, job, due)}:
                self._fetch_from(connection, remote_dir, progress=progress)
                self._last_fetch = time.monotonic()
            self._look_for_results(name for name, job in states.items() if _has_ended(job) or self._has_news(name, job))
            self.run.reload()
            states = {name: job for name, job in states.items() if name in self.run.jobs}  # A rerun may be gone now.
            for name in sorted(states, key=lambda name: not self.run.jobs[name].record.is_prefetch):
                job = states[name]
                if job.state == "UNSUBMITTED":
                    self._correct_unsubmitted(name, job, was_submitted=name not in unsent)
                if _has_ended(job):
                    self._record_end(name, job)
            self.job_states |= states

    def _has_news(self, name: str, job: JobState) -> bool:
        """Return whether a job has logged an event since the last poll."""
        return job.events_bytes != (self.job_states[name].events_bytes if name in self.job_states else 0)

    def _look_for_results(self, names: Iterable[str]) -> None:
        """Make the results of these jobs visible. Earlier polls may have taught NFS that they are missing."""
        paths, jobs = self.run.paths, filter(None, map(self.run.jobs.get, names))
        files.look_again(paths.root, (paths.result(*attempt) for job in jobs for attempt in job.attempts.items()))

    def look_for_reruns(self, strict: bool = False, progress: Progress = lambda name: None) -> list[ClusterError]:
        """Fetch what other copies of the run have submitted or cancelled, even if every job known here has ended.

        Returns the errors of the clusters that could not be asked. With `strict`, it raises the first of them.
        """
        run = self.run
        errors: list[ClusterError] = []
        asked: set[tuple[Connection, str]] = set()
        run.reload()
        while unasked := self._remote_dirs(errors) - asked:  # A rerun may name another cluster.
            asked |= unasked
            for connection, remote_dir in unasked:
                try:
                    self._sync_records(connection, remote_dir, progress)
                except ClusterError as error:
                    errors.append(error)
            if errors:
                break
        if strict and errors:
            raise errors[0]
        return errors

    def _remote_dirs(self, errors: list[ClusterError]) -> set[tuple[Connection, str]]:
        """Return the run's folders on all its clusters, each with its connection. `by_connection` explains `errors`."""
        groups = by_connection(self.run, self.run.jobs.values(), errors)
        return {(connection, remote_dir) for connection, by_job in groups.items() for remote_dir in by_job.values()}

    def _sync_records(self, connection: Connection, remote_dir: str, progress: Progress) -> None:
        """Copy the new cancel marks from `remote_dir`, and fetch its files if it has a rerun that this copy lacks."""
        run = self.run
        if connection.is_here(remote_dir, run.path) or not os.access(run.path, os.W_OK):
            return
        remote = connection.call(ListRecords(remote_dir))
        self.names_on_cluster.update(remote.job_folders)
        for mark in set(remote.cancels) - run.paths.cancel_marks():
            (files.make_folder(run.paths.cancels) / mark).touch(0o644)
            self.learned_cancels.add(mark)
        local_hashes = {str(path.relative_to(run.path)): files.sha256(path) for path in run.paths.records()}
        if not remote.reruns.items() <= local_hashes.items():
            self._fetch_from(connection, remote_dir, progress=progress)
            run.reload()

    def _drop_overtaken_reruns(self, connection: Connection, remote_dir: str, conflicting: Collection[str]) -> bool:
        """Remove this copy's reruns that queued no job, if another copy of the run has since used their numbers.

        `conflicting` holds the files of which `remote_dir` has a different version. Returns whether a rerun was
        removed.
        """
        run = self.run
        reruns = [rerun for rerun in run.submissions[1:] if rerun.file in conflicting and rerun.record.jobs]
        unsent = [rerun for rerun in reruns if not any(run.submitted(job.name) for job in rerun.record.jobs)]
        candidates = [rerun.file for rerun in unsent if rerun.remote_dir == remote_dir]
        intact_there = connection.call(ListRecords(remote_dir)).reruns if candidates else {}
        overtaken = [file for file in candidates if file in intact_there]
        for file in overtaken:
            log.warning("A rerun that queued no job is dropped, as another copy of the run has been rerun since.")
            removal.roll_back(run.path, file)
            run.reload()
        return bool(overtaken)

    def _fetch_from(
        self, connection: Connection, folder: str, large: bool = False, progress: Progress = lambda name: None
    ) -> None:
        """Fetch the run's `folder` on the cluster, except the protected files. With `large`, large files come too."""
        if connection.is_here(folder, self.run.path):
            return
        if not os.access(self.run.path, os.W_OK):
            raise InputError(f"{self.run.path} is read-only to you, and cannot be updated. Copy it, or open {folder}.")
        protected = conflicts.find_protected(self.run, connection, folder)
        if self._drop_overtaken_reruns(connection, folder, protected.conflicts):
            protected = conflicts.find_protected(self.run, connection, folder)
        for name in protected.conflicts:
            if name not in self.conflicts:
                self.conflicts.append(name)
                log.warning("%s differs from the cluster's, in %s. The one here is whole, and is kept.", name, folder)
        connection.fetch(folder, FetchOptions(self.run.path, large, progress, frozenset(protected.keep)))

    def _correct_unsubmitted(self, name: str, job: JobState, was_submitted: bool) -> None:
        """Correct the state of a job that the cluster reports as UNSUBMITTED, if the job can no longer be submitted.

        The cluster also has no trace of a job whose folder was deleted, there or here. `was_submitted` must be from
        before the query, because another command may have submitted the job since.
        """
        if was_submitted and (submitted := self.run.submitted(name)):
            job.id, job.state = submitted.id, "GONE"
        elif self._lost_its_folder(name) and not job.is_stored:
            job.state = "GONE"
        elif self._prefetch_error(name):
            job.state = "CANCELLED"

    def _lost_its_folder(self, name: str) -> bool:
        return not self.run.paths.job(name).script.exists()

    def _prefetch_error(self, name: str) -> Error | None:
        """Return the error of the prefetch job that this job waited for, if that prefetch failed."""
        prefetch = self.run.jobs[name].waits_for
        if not prefetch:
            return None
        end = self.run.end(prefetch) or events.last(events.Ended, self.run.events(prefetch))
        return end.error if end else None

    def _awaits_last_events(self, name: str, job: JobState, job_events: list[events.Event]) -> bool:
        """Return whether the supervisor exited by itself, and the shared disk does not show its last events yet."""
        if job.left_queue or job.remote_dir_is_gone or self._lost_its_folder(name):
            return False
        if events.last(events.Ended, job_events) or events.last(events.Terminated, job_events):
            return False
        if job.state == "COMPLETED":
            return True
        since = self._ended_since.setdefault(name, time.monotonic())
        return bool(job_events) and job.code in (1, EXIT_TERMINATED) and time.monotonic() - since < _NFS_LAG_S

    def _needs_fetch(self, name: str, job: JobState, due: bool) -> bool:
        """Return whether a job has files to fetch. `due` is true if it is time for the periodic fetch."""
        if job.state == "UNSUBMITTED" or job.remote_dir_is_gone:
            return job.is_stored and self._lost_its_folder(name)
        return due or job.state in outcome.ENDED or self._has_news(name, job)

    def _record_end(self, name: str, final: JobState) -> None:
        """Write the end.json of a job that has left Slurm, with its state, its error and its unfinished points.

        If the job's last events are not visible yet, the job is shown as COMPLETING until a later poll.
        """
        run, job = self.run, self.run.jobs[name]
        logged = run.events(name)
        latest = events.since_last_start(logged)
        ended = events.last(events.Ended, latest)
        if self._awaits_last_events(name, final, latest):
            final.state = "COMPLETING"
            return
        # A result that the job announced and that is not here is a missing file, not an unfinished point.
        point_ends = events.every(events.PointEnded, logged)
        announced = {event.point: event.state for event in point_ends if not event.is_trial}
        unannounced = {point: number for point, number in job.attempts.items() if point not in announced}
        unfinished = [point for point, number in unannounced.items() if not run.paths.result(point, number).exists()]
        error = ended.error if ended else None
        if not logged and (cause := self._prefetch_error(name)):
            error = replace(cause, message=f"The prefetch failed, so no GPU was held. {cause.message}")
        elif not logged and final.state == "CANCELLED" and not final.id:
            error = outcome.withdrawn()
        elif not logged and self._lost_its_folder(name) and final.state != "CANCELLED":
            error = outcome.deleted(name) if unfinished else None
            results = [files.read(PointResult, run.paths.result(*attempt)) for attempt in job.attempts.items()]
            announced = {result.id: result.state for result in results if result}
        elif unfinished or not ended:
            stop = run.paths.stop(job.submission.record.number)
            stopped_by = stop.read_text() if stop.exists() else None
            error = outcome.explain(outcome.JobEvidence(name, final, latest, _slurm_log_tail(run, name), stopped_by))
        state, held_s = _job_state(error, announced.values()), usage.held_seconds(logged, final)
        submitted, unlogged_s = run.submitted(name), held_s - usage.held_seconds(logged, None)
        time_s = job_time.from_events(logged, submitted.time if submitted else None, unlogged_s)
        run.record_end(name, JobEnd(state, final.id, final.state, error, unfinished, held_s, time_s))

    def send_unsent(self) -> None:
        """Finish the submissions that a dropped connection cut short, or a submit limit held back."""
        for submission in list(self.run.submissions):
            if self.run.has_unsent_jobs(submission) and access.route_to(self.run, submission).is_owner:
                with self.run.locked():
                    self.run.reload()
                    if submission in self.run.submissions and self.run.has_unsent_jobs(submission):
                        submit.send(self.run, submission, again=True)

    def fetch(self, large: bool, progress: Progress) -> list[str]:
        """Fetch from every cluster that the run was on, even if it has ended. Return the large files left there."""
        self.look_for_reruns(strict=True, progress=progress)
        self.refresh(progress)
        skipped = []
        for connection, remote_dirs in by_connection(self.run, self.run.jobs.values()).items():
            for remote_dir in set(remote_dirs.values()):
                if listed := connection.call(ListFiles(remote_dir)).files:
                    self._fetch_from(connection, remote_dir, large, progress)
                large_files = [file.name for file in listed if is_large(file.name, file.size)]
                skipped += [name for name in large_files if not (self.run.path / name).exists()]
        self.run.reload()
        return skipped


def _has_ended(job: JobState) -> bool:
    return job.state in outcome.ENDED or job.left_queue


def _job_state(error: Error | None, states: Iterable[State]) -> State:
    """Return the final state of a job, from its error and the states of its points."""
    if error:
        return "cancelled" if error.kind == "cancelled" else "failed"
    return "succeeded" if all(state == "succeeded" for state in states) else "failed"


def _slurm_log_tail(run: RunDirectory, job: str) -> str:
    """Return the last 64 KiB of a job's slurm.log with secrets masked, or nothing if it cannot be read."""
    try:
        with run.paths.job(job).slurm_log.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 65536))
            return str(run.masked(file.read().decode(errors="replace")))
    except OSError:
        return ""
