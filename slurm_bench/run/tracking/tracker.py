"""Follow a run's jobs: one scheduler query a poll, files fetched when they change, and each end written down."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Collection, Iterable
from dataclasses import replace

from slurm_bench.cluster.connection import Connection, connect
from slurm_bench.cluster.transfer import Fetch, Progress, is_large
from slurm_bench.common import files
from slurm_bench.common.run_files import removal
from slurm_bench.contract import events
from slurm_bench.contract.environment import EXIT_TERMINATED
from slurm_bench.contract.login import JobState, ListFiles, ListRecords, Query
from slurm_bench.contract.results import Error, JobEnd, PointResult, State
from slurm_bench.errors import ClusterError, InputError
from slurm_bench.run.store.directory import JobEntry, RunDirectory, Submission
from slurm_bench.run.submitting import submit
from slurm_bench.run.tracking import access, conflicts, outcome

log = logging.getLogger("slurm_bench")
_FETCH_EVERY_S = 20
_LAG_S = 60
"""How long NFS may show a file as it was."""


def by_connection(
    run: RunDirectory, jobs: Iterable[JobEntry], errors: list[ClusterError] | None = None
) -> dict[Connection, dict[str, str]]:
    """For each cluster, the jobs' names and the run's folder of each.

    A submission that this account cannot reach raises an error, or with `errors` adds it there and is left out.
    """
    names: dict[str, tuple[Submission, list[str]]] = {}
    for job in jobs:
        names.setdefault(job.submission.file, (job.submission, []))[1].append(job.name)
    groups: dict[Connection, dict[str, str]] = {}
    for submission, own in names.values():
        try:
            route = access.route_to(run, submission)
            if route.problem:
                raise ClusterError(route.problem)
        except ClusterError as error:
            if errors is None:
                raise
            errors.append(error)
        else:
            groups.setdefault(connect(route.cluster), {}).update(dict.fromkeys(own, submission.remote_dir))
    return groups


class Tracker:
    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.seen: dict[str, JobState] = {}
        """What the cluster last said of each job that had not ended."""
        self.conflicts: list[str] = []
        """The files that were kept, though the cluster has another version."""
        self.learned_cancels: set[str] = set()
        """The cancel marks that `look_for_reruns` has brought from the cluster."""
        self.names_on_cluster: set[str] = set()
        """The job folders that `look_for_reruns` has seen there. A new job must not be given such a name."""
        self._fetched = -float("inf")
        self._ended_since: dict[str, float] = {}

    def refresh(self, progress: Progress = lambda name: None, always_fetch: bool = False) -> None:
        self.run.reload()
        for connection, homes in by_connection(self.run, self.run.open_jobs()).items():
            # State first and files second: so a job that is seen to have ended has all its files here.
            refs = self.run.job_refs(homes)
            unsent = {ref.name for ref in refs if ref.earlier_cancels is not None}
            seen = connection.call(Query(refs))
            due = always_fetch or time.monotonic() - self._fetched > _FETCH_EVERY_S
            for home in {homes[name] for name, now in seen.items() if self._has_news(name, now, due)}:
                self._bring(connection, home, progress=progress)
                self._fetched = time.monotonic()
            self.run.reload()
            seen = {name: now for name, now in seen.items() if name in self.run.jobs}  # Unless it was taken back.
            for name in sorted(seen, key=lambda name: not self.run.jobs[name].record.is_prefetch):
                now = seen[name]
                if now.state == "UNSUBMITTED":
                    self._doubt_unsubmitted(name, now, was_submitted=name not in unsent)
                if now.state in outcome.ENDED or now.left_queue:
                    self.settle(name, now)
            self.seen |= seen

    def look_for_reruns(self, strict: bool = False, progress: Progress = lambda name: None) -> list[ClusterError]:
        """Fetch what other copies of the run have submitted or cancelled, even if every job known here has ended.

        Returns the errors of the clusters that could not be asked. With `strict`, it raises the first of them.
        """
        run = self.run
        errors: list[ClusterError] = []
        asked: set[tuple[Connection, str]] = set()
        run.reload()
        while places := self._places(errors) - asked:  # A rerun may name another cluster.
            asked |= places
            for connection, home in places:
                try:
                    self._learn_from(connection, home, progress)
                except ClusterError as error:
                    errors.append(error)
            if errors:
                break
        if strict and errors:
            raise errors[0]
        return errors

    def _places(self, errors: list[ClusterError]) -> set[tuple[Connection, str]]:
        groups = by_connection(self.run, self.run.jobs.values(), errors)
        return {(connection, home) for connection, homes in groups.items() for home in set(homes.values())}

    def _learn_from(self, connection: Connection, home: str, progress: Progress) -> None:
        run = self.run
        if connection.is_here(home, run.path) or not os.access(run.path, os.W_OK):
            return
        theirs = connection.call(ListRecords(home))
        self.names_on_cluster.update(theirs.job_folders)
        for mark in set(theirs.cancels) - run.paths.cancel_marks():
            (files.make_folder(run.paths.cancels) / mark).touch(0o644)
            self.learned_cancels.add(mark)
        ours = {str(path.relative_to(run.path)): files.sha256(path) for path in run.paths.records()}
        if not theirs.reruns.items() <= ours.items():
            self._bring(connection, home, progress=progress)
            run.reload()

    def _give_way(self, connection: Connection, home: str, conflicting: Collection[str]) -> bool:
        """Take back our reruns that queued no job, where another copy of the run has since used their numbers."""
        run = self.run
        lost = [
            one for one in run.submissions[1:] if one.file in conflicting and one.remote_dir == home and one.record.jobs
        ]
        lost = [one for one in lost if not any(run.submitted(job.name) for job in one.record.jobs)]
        whole = connection.call(ListRecords(home)).reruns if lost else {}
        lost = [one for one in lost if one.file in whole]
        for submission in lost:
            log.warning("A rerun that queued no job is dropped, as another copy of the run has been rerun since.")
            removal.take_back(self.run.path, submission.file)
            run.reload()
        return bool(lost)

    def _bring(
        self, connection: Connection, home: str, large: bool = False, progress: Progress = lambda name: None
    ) -> None:
        if connection.is_here(home, self.run.path):
            return
        if not os.access(self.run.path, os.W_OK):
            raise InputError(f"{self.run.path} is read-only to you, and cannot be updated. Copy it, or open {home}.")
        guarded = conflicts.guard(self.run, connection, home)
        if self._give_way(connection, home, guarded.conflicts):
            guarded = conflicts.guard(self.run, connection, home)
        for name in guarded.conflicts:
            if name not in self.conflicts:
                self.conflicts.append(name)
                log.warning("%s differs from the cluster's, in %s. The one here is whole, and is kept.", name, home)
        connection.fetch(home, Fetch(self.run.path, large, progress, frozenset(guarded.keep)))

    def _doubt_unsubmitted(self, name: str, now: JobState, was_submitted: bool) -> None:
        """The cluster has no trace of the job. That may also be because its folder was deleted, there or here.

        `was_submitted` is from before the cluster was asked, as another command may have submitted the job since.
        """
        if was_submitted and (known := self.run.submitted(name)):
            now.id, now.state = known.id, "GONE"
        elif self._lost_its_folder(name) and not now.is_stored:
            now.state = "GONE"
        elif self._prefetch_error(name):
            now.state = "CANCELLED"

    def _lost_its_folder(self, name: str) -> bool:
        return not self.run.paths.job(name).script.exists()

    def _prefetch_error(self, name: str) -> Error | None:
        """Why the job that it waited for failed."""
        prefetch = self.run.jobs[name].waits_for
        if not prefetch:
            return None
        end = self.run.end(prefetch) or events.last(events.Ended, self.run.events(prefetch))
        return end.error if end else None

    def _disk_lags(self, name: str, seen: JobState, happened: list[events.Event]) -> bool:
        """Slurm says that the supervisor ended by itself, and its last words are not yet to be seen."""
        if seen.left_queue or seen.remote_dir_is_gone or self._lost_its_folder(name):
            return False
        if events.last(events.Ended, happened) or events.last(events.Terminated, happened):
            return False
        if seen.state == "COMPLETED":
            return True
        since = self._ended_since.setdefault(name, time.monotonic())
        return bool(happened) and seen.code in (1, EXIT_TERMINATED) and time.monotonic() - since < _LAG_S

    def _has_news(self, name: str, now: JobState, due: bool) -> bool:
        written = self.seen[name].written if name in self.seen else 0
        if now.state == "UNSUBMITTED" or now.remote_dir_is_gone:
            return now.is_stored and self._lost_its_folder(name)
        return due or now.state in outcome.ENDED or now.written != written

    def settle(self, name: str, seen: JobState) -> None:
        run, job = self.run, self.run.jobs[name]
        happened = run.events(name)
        latest = events.since_last_start(happened)
        ended = events.last(events.Ended, latest)
        if self._disk_lags(name, seen, latest):
            seen.state = "COMPLETING"
            return
        # A result that the job announced and that is not here is a missing file, not an unfinished point.
        announced = {
            event.point: event.state for event in events.every(events.PointEnded, happened) if not event.is_trial
        }
        silent = {point: number for point, number in job.attempts.items() if point not in announced}
        unfinished = [point for point, number in silent.items() if not run.paths.result(point, number).exists()]
        error = ended.error if ended else None
        if not happened and (failed_first := self._prefetch_error(name)):
            error = replace(failed_first, message=f"The prefetch failed, so no GPU was held. {failed_first.message}")
        elif not happened and seen.state == "CANCELLED" and not seen.id:
            error = outcome.withdrawn()
        elif not happened and self._lost_its_folder(name) and seen.state != "CANCELLED":
            error = outcome.deleted(name) if unfinished else None
            results = [files.read(PointResult, run.paths.result(*attempt)) for attempt in job.attempts.items()]
            announced = {result.id: result.state for result in results if result}
        elif unfinished or not ended:
            stop = run.paths.stop(job.submission.record.number)
            stopped_by = stop.read_text() if stop.exists() else None
            error = outcome.explain(outcome.Remains(name, seen, latest, _tail(run, name), stopped_by))
        run.record_end(name, JobEnd(_verdict(error, announced.values()), seen.id, seen.state, error, unfinished))

    def send_unsent(self) -> None:
        """Finish the submissions that a dropped connection cut short, or a submit limit held back."""
        for submission in list(self.run.submissions):
            if self.run.has_unsent_jobs(submission) and access.route_to(self.run, submission).is_owner:
                with self.run.locked():
                    self.run.reload()
                    if submission in self.run.submissions and self.run.has_unsent_jobs(submission):
                        submit.send(self.run, submission, again=True)

    def fetch(self, large: bool, progress: Progress) -> list[str]:
        """Fetch from every cluster that the run was on, ended or not. Returns the large files that were left."""
        self.look_for_reruns(strict=True, progress=progress)
        self.refresh(progress)
        left = []
        for connection, homes in by_connection(self.run, self.run.jobs.values()).items():
            for home in set(homes.values()):
                if listed := connection.call(ListFiles(home)).files:
                    self._bring(connection, home, large, progress)
                large_files = [file.name for file in listed if is_large(file.name, file.size)]
                left += [name for name in large_files if not (self.run.path / name).exists()]
        self.run.reload()
        return left


def _verdict(error: Error | None, states: Iterable[State]) -> State:
    if error:
        return "cancelled" if error.kind == "cancelled" else "failed"
    return "succeeded" if all(state == "succeeded" for state in states) else "failed"


def _tail(run: RunDirectory, job: str) -> str:
    try:
        with run.paths.job(job).slurm_log.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 65536))
            return str(run.masked(file.read().decode(errors="replace")))
    except OSError:
        return ""
