"""Read a run directory. The manifest and each rerun are written once, and never changed."""

from __future__ import annotations

import errno
import json
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from slurm_bench.common import files, locks
from slurm_bench.common.masking import Mask
from slurm_bench.contract import events, wire
from slurm_bench.contract.events import Event
from slurm_bench.contract.login import Location
from slurm_bench.contract.paths import MANIFEST, RunPaths
from slurm_bench.contract.results import JobEnd, Submitted
from slurm_bench.contract.search import SearchRecord
from slurm_bench.errors import InputError, suggest
from slurm_bench.plan import labels
from slurm_bench.plan.points import Point, matches
from slurm_bench.run.store.defaults import over_defaults, stored_point
from slurm_bench.run.store.migration import migrate, without_secrets
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing.merge import flatten

FORMAT = 6
_REQUIRED = ("number", "cluster", "home", "simulated", "deployments", "points", "jobs")


@dataclass(frozen=True)
class Submission:
    """The first submission of a run, or a rerun."""

    file: str
    data: dict[str, Any]
    run_path: Path

    @property
    def location(self) -> Location | None:
        """None until a cluster has accepted the submission, and in the runs of earlier releases."""
        return files.read(Location, RunPaths(self.run_path).location(self.data["number"]))

    @property
    def home(self) -> str:
        """The run's folder on the cluster."""
        if self.data["cluster"].get("scheduler") == "local":
            return str(self.run_path)
        location = self.location
        return location.home if location else str(self.data["home"])

    @property
    def earlier_cancels(self) -> list[str]:
        """The marks of the times that the run was cancelled before this submission began."""
        return list(self.data.get("earlier_cancels", ()))

    @cached_property
    def cluster(self) -> ClusterSpec:
        """As its submitter had it. `access.route_to` gives the one to connect with."""
        return ClusterSpec.parse(over_defaults(self.data.get("defaults", {}).get("cluster"), self.data["cluster"]))


@dataclass(frozen=True)
class Route:
    """How this account reaches a submission."""

    cluster: ClusterSpec
    is_owner: bool = True
    """The account on the cluster is the one that the submission belongs to."""
    problem: str | None = None
    """Why the run's folder there cannot be used, although the cluster answers."""


@dataclass(frozen=True)
class JobEntry:
    name: str
    submission: Submission
    attempts: dict[str, int]
    """Its points, and the attempt that it makes at each."""
    nodes: int
    gpus: int
    is_prefetch: bool = False
    waits_for: str | None = None
    """The prefetch job that fills the cache for it."""


def _read_record(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError:
        data = None
    if isinstance(data, dict) and isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise InputError(f"{path} has format {data['format']}, from a newer slurm-bench. Upgrade to read it.")
    if not isinstance(data, dict) or any(key not in data for key in _REQUIRED):
        raise InputError(f"{path} is truncated or damaged. The run's folder in the cluster's workdir has a copy.")
    return migrate(data)


def _version_of(path: Path) -> tuple[int, int] | None:
    try:
        about = path.stat()
    except FileNotFoundError:
        return None
    return about.st_size, about.st_mtime_ns


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        if not (self.path / MANIFEST).exists():
            raise InputError(f"{path} is not a run directory: its {MANIFEST} is missing.")
        self.paths = RunPaths(self.path)
        self.given_secrets: dict[str, str] = {}
        """The secrets with which this process submitted the run, for its held-back jobs and its retries."""
        self._read_all()

    def _read_all(self) -> None:
        self.submissions: list[Submission] = []
        self.points: dict[str, dict[str, Any]] = {}
        self.deployments: dict[str, dict[str, Any]] = {}
        self._stored_by: dict[str, Submission] = {}
        self.jobs: dict[str, JobEntry] = {}
        self.attempts: dict[str, list[tuple[int, JobEntry | None]]] = {}
        """By point. An attempt that was reused from another run has no job."""
        self.searches: dict[str, SearchRecord] = {}
        """The newest record of each search that has begun."""
        self.found_by: dict[str, str] = {}
        """The points that the jobs made, and the search of each."""
        self.probes: set[str] = set()
        """Those of them that are no answer."""
        self.problems: dict[str, str] = {}
        self.routes: dict[str, Route] = {}
        """Those that have been found, by the submission's file."""
        self._versions: dict[Path, tuple[int, int]] = {}
        self._unwritten_ends: dict[str, JobEnd] = {}
        self.stored_secrets: dict[str, str] = {}
        """The secrets that an earlier release wrote into the run. Everything that is shown is masked of them."""
        self._mask: Mask | None = None
        self._add(MANIFEST)
        self.manifest = self.submissions[0].data
        self.reload()

    def _add(self, file: str) -> None:
        data = _read_record(self.path / file)
        if "secrets" not in data:
            data, self.stored_secrets = without_secrets(data, self.stored_secrets)
            self._mask = Mask(self.stored_secrets.values()) if self.stored_secrets else None
        submission = Submission(file, data, self.path)
        self.submissions.append(submission)
        self.deployments |= data["deployments"]
        self._label([point for point in data["points"] if "label" not in point])
        for point in data["points"]:
            self.points[point["id"]] = point
            self._stored_by[point["id"]] = submission
            self.attempts.setdefault(point["id"], [(1, None)] if point["id"] in data.get("reused", ()) else [])
        waits = {name: job["name"] for job in data["jobs"] for name in job.get("prepares", ())}
        for job in data["jobs"]:
            name = job["name"]
            entry = self.jobs[name] = JobEntry(
                name, submission, job["attempts"], job["nodes"], job["gpus"], "prepares" in job, waits.get(name)
            )
            for point, attempt in job["attempts"].items():
                self.attempts.setdefault(point, []).append((attempt, entry))
        for point in data.get("inbox", {}).get("attempts", ()):  # Measured on servers that were already up.
            entry = self.jobs[data["inbox"]["job"]]
            entry.attempts[point] = data["inbox"]["attempts"][point]
            self.attempts[point].append((entry.attempts[point], entry))

    def _label(self, points: list[dict[str, Any]]) -> None:
        """Before format 4, a record held no labels."""
        outlines = [labels.Outline(one["variant"], one["swept"], self.deployments[one["servers"]]) for one in points]
        for point, label in zip(points, labels.labels_of(outlines), strict=True):
            earlier = self.points.get(point["id"]) or self.points.get(point["parent"], {})
            point["label"] = earlier.get("label", label)

    def reload(self) -> None:
        """Take in the reruns that have appeared since, and forget any that was taken back."""
        versions = {path: version for path in self.paths.records() if (version := _version_of(path))}
        if not self._versions.items() <= versions.items():
            return self._read_all()
        for path, version in versions.items():
            if path not in self._versions:
                file = f"reruns/{path.name}"
                try:
                    self._add(file)
                    self._versions[path] = version
                    self.problems.pop(file, None)
                except InputError as error:
                    self.problems[file] = str(error)
        self._read_searches()

    def _read_searches(self) -> None:
        answers: set[str | None] = set()
        for search in [name for name, about in self.points.items() if about.get("search")]:
            for number, job in self.attempts[search]:
                if record := files.read(SearchRecord, self.paths.search(search, number)):
                    self.searches[search] = record
                    self._add_trials(search, record, job)
                    answers |= {standing.answer for standing in record.standings}
        # One that was rerun has been measured in full.
        self.probes = {name for name in self.found_by if name not in answers and len(self.attempts[name]) == 1}

    def _add_trials(self, search: str, record: SearchRecord, job: JobEntry | None) -> None:
        for trial in record.trials:
            if trial.id not in self.found_by:
                self.found_by[trial.id] = search
                own = {"id": trial.id, "digest": trial.digest, "load": trial.load, "parent": None, "search": None}
                self.points.setdefault(trial.id, {**self.points[search], **own})
                self._stored_by.setdefault(trial.id, self._stored_by[search])
                self.attempts.setdefault(trial.id, []).insert(0, (1, job))

    @property
    def name(self) -> str:
        return str(self.manifest["name"])

    @property
    def simulated(self) -> bool:
        return bool(self.manifest["simulated"])

    @cached_property
    def swept_images(self) -> dict[tuple[str, str], int]:
        """The place of each in the sweep, by the setting's path and the image's `repr`."""
        settings = (pair for point in self.manifest["points"] for pair in flatten(point["swept"]).items())
        images = dict.fromkeys((path, repr(value)) for path, value in settings if labels.is_image(path))
        return {image: at for at, image in enumerate(images)}

    def locked(self) -> AbstractContextManager[None]:
        return locks.locked(self.paths.lock)

    def point(self, name: str) -> Point:
        """As it was planned."""
        return stored_point(self.points[name], self._stored_by[name].data)

    def settings_of(self, name: str) -> dict[str, Any]:
        """What was set for a point, by dotted path."""
        about = self.points[name]
        return flatten({"deployment": self.deployments[about["servers"]], "load": about["load"]})

    def fakes_of(self, point: str) -> list[str]:
        """The settings that fake the output of a point's servers, as its job was told. It needs no result."""
        job = self.attempts[point][-1][1]
        plan = files.read_json(self.paths.job(job.name).plan) if job else None
        stages = plan.get("stages", ()) if isinstance(plan, dict) else ()
        own = [stage for stage in stages if any(planned["id"] == point for planned in stage["points"])]
        return [fake for stage in own for fake in stage.get("fakes", ())]

    def masked(self, data: Any) -> Any:
        """Return text or JSON from the run's files without the secrets that an earlier release left there."""
        return self._mask.values(data) if self._mask else data

    def events(self, job: str) -> list[Event]:
        return events.read(map(self.masked, files.read_lines(self.paths.job(job).events)))

    def submitted(self, job: str) -> Submitted | None:
        return files.read(Submitted, self.paths.job(job).submitted)

    def end(self, job: str) -> JobEnd | None:
        end = files.read(JobEnd, self.paths.job(job).end) or self._unwritten_ends.get(job)
        return wire.decode(JobEnd, self.masked(wire.encode(end))) if end and self._mask else end

    def record_end(self, job: str, end: JobEnd) -> None:
        """In a directory that is someone else's, the end is only remembered."""
        try:
            files.make_folder(self.paths.job(job).folder)
            files.write(self.paths.job(job).end, end)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):
                raise
            self._unwritten_ends[job] = end

    def has_unsent_jobs(self, submission: Submission) -> bool:
        jobs = (self.paths.job(job["name"]) for job in submission.data["jobs"])
        return any(job.script.exists() and not job.submitted.exists() and not self.end(job.name) for job in jobs)

    def is_cancelled(self, submission: Submission) -> bool:
        """Whether the whole run has been cancelled since the submission began, as far as this copy knows."""
        return bool(self.paths.cancel_marks() - set(submission.earlier_cancels))

    def open_jobs(self) -> list[JobEntry]:
        return [job for job in self.jobs.values() if not self.end(job.name)]

    def find_points(self, pattern: str) -> list[str]:
        """POINT is an id, a unique prefix, a glob or a label. A probe is found by its whole id alone."""
        if pattern in self.points:
            return [pattern]
        return self._find(pattern, [point for point in self.points if point not in self.probes])

    def find_point(self, pattern: str) -> str:
        first, *others = self.find_points(pattern)
        if others:
            raise InputError(f'"{pattern}" matches {len(others) + 1} points. Name one, such as {first}.')
        return first

    def _find(self, pattern: str, points: list[str]) -> list[str]:
        if any(char in pattern for char in "*?["):
            found = [point for point in points if fnmatchcase(point, pattern)]
        else:
            # tp8-c1 means that point, although tp8-c16 starts the same way.
            whole = [point for point in points if point.rpartition("-")[0] == pattern]
            whole = [point for point in whole if not self.points[point].get("profile")] or whole
            found = whole or [point for point in points if pattern and point.startswith(pattern)]
            if len(found) > 1:
                raise InputError(
                    f'"{pattern}" could mean {", ".join(found[:6])}. Give more of the id, or "{pattern}*" for all.'
                )
        found = found or [point for point in points if matches(self.points[point]["label"], pattern)]
        if not found:
            raise InputError(f'The run has no point "{pattern}". {suggest(pattern, self.points)}')
        return found
