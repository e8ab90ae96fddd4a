"""Work out the state of each attempt at a point or a search.

An attempt is one try at measuring a work item. The first submission makes attempt 1, and each unchanged rerun makes the
next. An attempt's state comes from its result.json or, if that file does not exist, from the state of its job.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurm_bench.common import files
from slurm_bench.common.faults import POINT_CANCELLED, Fault
from slurm_bench.contract import wire
from slurm_bench.contract.login import JobState
from slurm_bench.contract.paths import RunPaths
from slurm_bench.contract.results import ACTIVE_STATES, Error, JobEnd, PointResult, State
from slurm_bench.run.store.directory import JobEntry, RunDirectory
from slurm_bench.run.store.migration import migrate_result
from slurm_bench.run.tracking import outcome

_FINAL_STATES = ("succeeded", "invalid", "failed", "cancelled")


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try at measuring a point or running a search."""

    point: str
    number: int
    job: JobEntry | None
    """The job that makes the attempt. None if the result was reused from another run."""
    state: State
    error: Error | None = None
    result: PointResult | None = None
    """The content of result.json without the provenance and the judgement, which are large and seldom needed."""
    is_estimate: bool = False
    """True for a search's trial that was ended early, whose metrics are estimates."""


Attempts = Mapping[str, list[Attempt]]
"""The attempts at each point and search of a run, oldest first, keyed by the id of the point or search."""


def read_result(path: Path, masked: Callable[[Any], Any] = lambda data: data) -> PointResult:
    """Return a result.json without its provenance and judgement. `masked` removes secrets from the raw JSON.

    Raises `FileNotFoundError` if the file does not exist, and `ValueError` if it is damaged.
    """
    data = json.loads(path.read_bytes())
    if isinstance(data, dict):
        data.pop("provenance", None)
        data.pop("judgement", None)
    result = migrate_result(wire.decode(PointResult, masked(data)))
    if result.state not in _FINAL_STATES:
        raise ValueError("not a result")
    if result.state == "succeeded" and not (result.metrics and isinstance(result.metrics, dict)):
        raise ValueError("no metrics")
    return result


class AttemptReader:
    """Reads the attempts of a run from its directory. Results never change, so each result file is read only once."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._with_result: dict[tuple[str, int], Attempt] = {}
        self._job_states: Mapping[str, JobState] = {}
        self._job_ends: dict[str, JobEnd] = {}
        self._unfinished: set[tuple[str, str]] = set()
        """A (job name, point id) pair for each point that an ended job left without a result."""
        self._missing: list[Path] = []
        """The results that should exist, and were not found."""

    def read(self, job_states: Mapping[str, JobState]) -> dict[str, list[Attempt]]:
        """Return the attempts at every point and search, oldest first.

        `job_states` holds Slurm's last known state of each job. A job that is not in it and has not ended is pending.
        """
        run, self._job_states = self._run, job_states
        self._job_ends = {name: end for name in run.jobs if (end := run.end(name))}
        self._unfinished = {(name, point) for name, end in self._job_ends.items() for point in end.unfinished}
        attempts = self._read_all()
        if self._missing:
            files.look_again(run.paths.root, self._missing)
            attempts = self._read_all()
        return attempts

    def _read_all(self) -> dict[str, list[Attempt]]:
        run, self._missing = self._run, []
        return {point: [self._read_attempt(point, *entry) for entry in run.attempts[point]] for point in run.work}

    def _read_attempt(self, point: str, number: int, job: JobEntry | None) -> Attempt:
        if known := self._with_result.get((point, number)):
            return known
        try:
            result = read_result(self._run.paths.result(point, number), self._run.masked)
        except FileNotFoundError:
            return self._without_result(point, number, job)
        except (OSError, ValueError):
            return _unreadable_attempt(point, number, job, "is truncated or damaged")
        is_estimate = number == 1 and point in self._run.ended_early
        self._with_result[point, number] = Attempt(point, number, job, result.state, result.error, result, is_estimate)
        return self._with_result[point, number]

    def _without_result(self, point: str, number: int, job: JobEntry | None) -> Attempt:
        if job and self._run.paths.job(job.name).point_cancel_mark(point).exists():
            return Attempt(point, number, job, "cancelled", Fault("cancelled", POINT_CANCELLED).to_error())
        if job and job.name not in self._job_ends:
            return Attempt(point, number, job, _active_state(point, self._job_states.get(job.name)))
        if job and (job.name, point) in self._unfinished and (error := self._job_ends[job.name].error):
            return Attempt(point, number, job, "cancelled" if error.kind == "cancelled" else "failed", error)
        self._missing.append(self._run.paths.result(point, number))
        return _unreadable_attempt(point, number, job, "is missing")


def _active_state(point: str, job: JobState | None) -> State:
    """Return the state of a point without a result, whose job has not ended.

    Until its first load begins, a job is starting the servers that all its points need, so all count as running.
    """
    if job is None or job.state in outcome.QUEUED:
        return "pending"
    return "running" if job.progress is None or job.progress.point in (None, point) else "pending"


def _unreadable_attempt(point: str, number: int, job: JobEntry | None, problem: str) -> Attempt:
    hint = "`slurm-bench fetch RUN` restores it if the cluster still has it; else rerun the point."
    fault = Fault("unknown", f"{RunPaths(Path()).result(point, number)} {problem}.", hint=hint)
    return Attempt(point, number, job, "failed", fault.to_error())


def best_attempt(attempts: list[Attempt]) -> Attempt:
    """Return the attempt that counts for a point: the newest that succeeded in full or, if none did, the newest."""
    succeeded = (attempt for attempt in reversed(attempts) if attempt.state == "succeeded" and not attempt.is_estimate)
    return next(succeeded, attempts[-1])


def failed_rerun(attempts: list[Attempt]) -> Attempt | None:
    """Return the newest attempt if it ended without success although an earlier attempt had succeeded."""
    newest = attempts[-1]
    return newest if newest.state not in ACTIVE_STATES and best_attempt(attempts) is not newest else None


def summarise_failed_rerun(attempt: Attempt | None) -> dict[str, Any] | None:
    """Return a failed rerun in the form that the JSON of `status` and `results` has under `failed_rerun`."""
    if attempt is None:
        return None
    return {"attempt": attempt.number, "state": attempt.state, "error": wire.encode(attempt.error)}


def describe_failed_rerun(summary: Mapping[str, Any]) -> str:
    """Return the message that describes a failed rerun, given its JSON summary."""
    verb = "failed" if summary["state"] == "failed" else f"was {summary['state']}"
    cause = f": {summary['error']['message'].splitlines()[0]}" if summary["error"] else "."
    return f"Attempt {summary['attempt']} {verb}{cause} The point keeps the metrics of an earlier attempt."


def current_attempt(attempts: list[Attempt]) -> Attempt:
    """Return the attempt that a status shows for a point: a queued or running rerun, or else the best attempt."""
    return attempts[-1] if attempts[-1].state in ACTIVE_STATES else best_attempt(attempts)
