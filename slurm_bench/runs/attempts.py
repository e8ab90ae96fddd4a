"""The state of each attempt and each point, from the files that are here and what the cluster last said."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slurm_bench.node.faults import Fault
from slurm_bench.runs import outcome
from slurm_bench.runs.directory import JobEntry, RunDirectory

ACTIVE = ("pending", "running")
_FINAL = ("succeeded", "invalid", "failed", "cancelled")


@dataclass(frozen=True, slots=True)
class Attempt:
    point: str
    number: int
    job: JobEntry | None
    state: str
    error: dict[str, Any] | None = None
    result: dict[str, Any] = field(default_factory=dict)
    """result.json, without its provenance, which is large and seldom wanted."""


def read_result(path: Path) -> dict[str, Any]:
    """Raises `FileNotFoundError` if there is none, and `ValueError` if it is damaged."""
    result = json.loads(path.read_bytes())
    if not isinstance(result, dict) or result.get("state") not in _FINAL:
        raise ValueError("not a result")
    if result["state"] == "succeeded" and not isinstance(result.get("metrics"), dict):
        raise ValueError("no figures")
    return result


class AttemptReader:
    """Results never change, so each is read once."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._known: dict[tuple[str, int], Attempt] = {}

    def read(self, seen: Mapping[str, dict[str, Any]]) -> dict[str, list[Attempt]]:
        run = self._run
        ends = {
            name: end and {**end, "unfinished": set(end.get("unfinished", ()))}
            for name in run.jobs
            for end in [run.end(name)]
        }
        return {
            point: [
                self._one(point, number, job, ends[job.name] if job else {}, seen)
                for number, job in run.attempts[point]
            ]
            for point in run.points
        }

    def _one(
        self, point: str, number: int, job: JobEntry | None, end: dict[str, Any] | None, seen: Mapping[str, Any]
    ) -> Attempt:
        if known := self._known.get((point, number)):
            return known
        name = f"points/{point}/attempt-{number}/result.json"
        try:
            result = read_result(self._run.path / name)
        except FileNotFoundError:
            problem = "is missing"
        except (OSError, ValueError):
            problem = "is truncated or damaged"
        else:
            result.pop("provenance", None)
            attempt = self._known[point, number] = Attempt(
                point, number, job, result["state"], result.get("error"), result
            )
            return attempt
        if job and end is None and problem == "is missing":
            now = seen.get(job.name, {})
            # Until its first load begins, a job is starting the servers that all its points wait for.
            current = (now.get("progress") or {}).get("point")
            running = now.get("state", "PENDING") not in outcome.QUEUED and current in (None, point)
            return Attempt(point, number, job, "running" if running else "pending")
        if end and point in end["unfinished"] and problem == "is missing":
            return Attempt(
                point, number, job, "cancelled" if end["error"]["kind"] == "cancelled" else "failed", end["error"]
            )
        hint = "`slurm-bench fetch RUN` restores it if the cluster still has it; else rerun the point."
        return Attempt(point, number, job, "failed", Fault("unknown", f"{name} {problem}.", hint=hint).to_dict())


def best(attempts: list[Attempt]) -> Attempt:
    """The newest that succeeded, else the newest."""
    return next((attempt for attempt in reversed(attempts) if attempt.state == "succeeded"), attempts[-1])


def current(attempts: list[Attempt]) -> Attempt:
    """What stands for the point in a status: a rerun that is under way, else the best."""
    return attempts[-1] if attempts[-1].state in ACTIVE else best(attempts)
