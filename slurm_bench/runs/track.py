"""Follow a run's jobs: one scheduler query a poll, files fetched when they change, and each end written down."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable
from typing import Any

from slurm_bench.cluster.connection import Connection, connect
from slurm_bench.cluster.transfer import Progress, is_large
from slurm_bench.errors import ClusterError
from slurm_bench.node import files
from slurm_bench.runs import outcome, submit
from slurm_bench.runs.directory import JobEntry, RunDirectory

_FETCH_EVERY_S = 20


def _by_connection(jobs: Iterable[JobEntry]) -> dict[Connection, dict[str, str]]:
    groups: dict[int, tuple[Connection, dict[str, str]]] = {}
    for job in jobs:
        if id(job.submission) not in groups:
            groups[id(job.submission)] = connect(job.submission.cluster), {}
        groups[id(job.submission)][1][job.name] = job.submission.home
    merged: dict[Connection, dict[str, str]] = {}
    for connection, homes in groups.values():
        merged.setdefault(connection, {}).update(homes)
    return merged


class Tracker:
    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.seen: dict[str, dict[str, Any]] = {}
        """What the cluster last said of each job that had not ended."""
        self._fetched = -float("inf")

    def refresh(self, progress: Progress = lambda name: None, always_fetch: bool = False) -> None:
        self.run.reload()
        for connection, homes in _by_connection(self.run.open_jobs()).items():
            # State first and files second: so a job that is seen to have ended has all its files here.
            seen = connection.call("status", jobs=homes)
            due = always_fetch or time.monotonic() - self._fetched > _FETCH_EVERY_S
            changed = {
                homes[name]
                for name, now in seen.items()
                if now["state"] != "UNSUBMITTED"
                and (
                    due or now["state"] in outcome.ENDED or now["written"] != self.seen.get(name, {}).get("written", 0)
                )
            }
            for home in changed:
                connection.fetch(home, self.run.path, progress=progress)
                self._fetched = time.monotonic()
            self.run.reload()
            for name, now in seen.items():
                if now["state"] == "UNSUBMITTED" and (
                    known := files.read_json(self.run.job_folder(name) / "submitted.json")
                ):
                    now |= {"id": known["id"], "state": "GONE"}  # Its folder on the cluster was deleted.
                if now["state"] in outcome.ENDED or now.get("left_queue"):
                    self.settle(name, now)
            self.seen |= seen

    def settle(self, name: str, seen: dict[str, Any]) -> None:
        run, job = self.run, self.run.jobs[name]
        events = run.events(name)
        final = {event["event"]: event for event in outcome.last_run(events)}
        if seen["state"] == "COMPLETED" and not seen.get("left_queue") and not final.keys() & {"ended", "terminated"}:
            seen["state"] = "COMPLETING"  # The shared disk is behind Slurm.
            return
        # A result that the job announced and that is not here is a missing file, not an unfinished point.
        announced = {event.get("point") for event in events if event["event"] == "point_ended"}
        unfinished = [
            p
            for p, n in job.attempts.items()
            if p not in announced and not (run.attempt_folder(p, n) / "result.json").exists()
        ]
        error = final["ended"]["error"] if "ended" in final else None
        if unfinished or "ended" not in final:
            stop = run.path / f"stop-{job.submission.data['number']}"
            error = outcome.explain(name, seen, events, _tail(run, name), stop.read_text() if stop.exists() else None)
        passed = not error and all(event["state"] == "succeeded" for event in events if event["event"] == "point_ended")
        state = "succeeded" if passed else "cancelled" if error and error["kind"] == "cancelled" else "failed"
        end = {
            "id": seen.get("id"),
            "state": state,
            "slurm_state": seen["state"],
            "error": error,
            "unfinished": unfinished,
        }
        files.write_json(files.make_folder(run.job_folder(name)) / "end.json", end)

    def send_unsent(self) -> None:
        """Finish the submissions that a dropped connection cut short."""
        for submission in list(self.run.submissions):
            if submit.unsent(self.run, submission):
                with self.run.locked():
                    if submit.unsent(self.run, submission) and (self.run.path / submission.file).exists():
                        submit.send(self.run, submission)

    def fetch(self, large: bool, progress: Progress) -> list[str]:
        """Fetch from every cluster that the run was on, ended or not. Returns the large files that were left."""
        self.refresh(progress)
        left = []
        for connection, homes in _by_connection(self.run.jobs.values()).items():
            for home in set(homes.values()):
                if listed := connection.call("listing", folder=home)["files"]:
                    connection.fetch(home, self.run.path, large, progress)
                left += [
                    name for name, size, _ in listed if is_large(name, size) and not (self.run.path / name).exists()
                ]
        self.run.reload()
        return left

    def catch_up(self) -> None:
        """Learn of reruns that another copy of the run has made, if the cluster answers."""
        last = self.run.submissions[-1]
        with contextlib.suppress(ClusterError):
            connect(last.cluster).fetch(last.home, self.run.path)
        self.refresh()

    def cancel(self, patience_s: float = 30) -> None:
        for connection, homes in _by_connection(self.run.open_jobs()).items():
            connection.call("cancel", jobs=homes)
        deadline = time.monotonic() + patience_s
        while True:
            self.refresh()
            for job in self.run.open_jobs():
                if self.seen.get(job.name, {}).get("state") == "UNSUBMITTED":
                    self.settle(job.name, {"state": "CANCELLED"})
            if not self.run.open_jobs() or time.monotonic() > deadline:
                return
            time.sleep(0.5)


def _tail(run: RunDirectory, job: str) -> str:
    try:
        with (run.job_folder(job) / "slurm.log").open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 65536))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
