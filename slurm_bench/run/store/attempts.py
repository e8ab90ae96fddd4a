"""The state of each attempt and each point, from the files that are here and what the cluster last said."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurm_bench.common.faults import POINT_CANCELLED, Fault
from slurm_bench.contract import wire
from slurm_bench.contract.login import JobState
from slurm_bench.contract.paths import RunPaths
from slurm_bench.contract.results import ACTIVE_STATES, Error, JobEnd, PointResult, State
from slurm_bench.run.store.directory import JobEntry, RunDirectory
from slurm_bench.run.store.migration import migrate_result
from slurm_bench.run.tracking import outcome

_FINAL = ("succeeded", "invalid", "failed", "cancelled")


@dataclass(frozen=True, slots=True)
class Attempt:
    point: str
    number: int
    job: JobEntry | None
    state: State
    error: Error | None = None
    result: PointResult | None = None
    """Without its provenance, which is large and seldom wanted."""


def read_result(path: Path, masked: Callable[[Any], Any] = lambda data: data) -> PointResult:
    """Raises `FileNotFoundError` if there is none, and `ValueError` if it is damaged."""
    data = json.loads(path.read_bytes())
    if isinstance(data, dict):
        data.pop("provenance", None)
    result = migrate_result(wire.decode(PointResult, masked(data)))
    if result.state not in _FINAL:
        raise ValueError("not a result")
    if result.state == "succeeded" and not (result.metrics and isinstance(result.metrics, dict)):
        raise ValueError("no metrics")
    return result


class AttemptReader:
    """Results never change, so each is read once."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._known: dict[tuple[str, int], Attempt] = {}
        self._ends: dict[str, JobEnd] = {}
        self._unfinished: set[tuple[str, str]] = set()
        """Jobs that have ended, and the points that they left."""

    def read(self, seen: Mapping[str, JobState]) -> dict[str, list[Attempt]]:
        run = self._run
        self._ends = {name: end for name in run.jobs if (end := run.end(name))}
        self._unfinished = {(name, point) for name, end in self._ends.items() for point in end.unfinished}
        return {point: [self._one(point, *made, seen) for made in run.attempts[point]] for point in run.work}

    def _one(self, point: str, number: int, job: JobEntry | None, seen: Mapping[str, JobState]) -> Attempt:
        if known := self._known.get((point, number)):
            return known
        try:
            result = read_result(self._run.paths.result(point, number), self._run.masked)
        except FileNotFoundError:
            return self._without_result(point, number, job, seen)
        except (OSError, ValueError):
            return _unreadable(point, number, job, "is truncated or damaged")
        attempt = self._known[point, number] = Attempt(point, number, job, result.state, result.error, result)
        return attempt

    def _without_result(self, point: str, number: int, job: JobEntry | None, seen: Mapping[str, JobState]) -> Attempt:
        if job and self._run.paths.job(job.name).cancel_of(point).exists():
            return Attempt(point, number, job, "cancelled", Fault("cancelled", POINT_CANCELLED).to_error())
        if job and job.name not in self._ends:
            return Attempt(point, number, job, "running" if _is_running(point, seen.get(job.name)) else "pending")
        if job and (job.name, point) in self._unfinished and (error := self._ends[job.name].error):
            return Attempt(point, number, job, "cancelled" if error.kind == "cancelled" else "failed", error)
        return _unreadable(point, number, job, "is missing")


def _is_running(point: str, job: JobState | None) -> bool:
    """Until its first load begins, a job is starting the servers that all its points wait for."""
    if job is None or job.state in outcome.QUEUED:
        return False
    return job.progress is None or job.progress.point in (None, point)


def _unreadable(point: str, number: int, job: JobEntry | None, problem: str) -> Attempt:
    hint = "`slurm-bench fetch RUN` restores it if the cluster still has it; else rerun the point."
    fault = Fault("unknown", f"{RunPaths(Path()).result(point, number)} {problem}.", hint=hint)
    return Attempt(point, number, job, "failed", fault.to_error())


def best(attempts: list[Attempt]) -> Attempt:
    """The newest that succeeded, else the newest."""
    return next((attempt for attempt in reversed(attempts) if attempt.state == "succeeded"), attempts[-1])


def failed_rerun(attempts: list[Attempt]) -> Attempt | None:
    """The newest attempt, if it ended without a result although an earlier attempt had succeeded."""
    newest = attempts[-1]
    return newest if newest.state not in ACTIVE_STATES and best(attempts) is not newest else None


def summary_of_failure(attempt: Attempt | None) -> dict[str, Any] | None:
    """A failed rerun as the JSON of `status` and `results` holds it."""
    if attempt is None:
        return None
    return {"attempt": attempt.number, "state": attempt.state, "error": wire.encode(attempt.error)}


def failure_in_words(summary: Mapping[str, Any]) -> str:
    outcome = "failed" if summary["state"] == "failed" else f"was {summary['state']}"
    cause = f": {summary['error']['message'].splitlines()[0]}" if summary["error"] else "."
    return f"Attempt {summary['attempt']} {outcome}{cause} The point keeps the metrics of an earlier attempt."


def current(attempts: list[Attempt]) -> Attempt:
    """What stands for the point in a status: a rerun that is under way, else the best."""
    return attempts[-1] if attempts[-1].state in ACTIVE_STATES else best(attempts)
