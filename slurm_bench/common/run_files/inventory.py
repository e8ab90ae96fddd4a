"""This module lists the files that engines, clients and profilers wrote for a job.

The names of these files cannot be known in advance, so the job records them in inventory.json as it ends.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slurm_bench.common import files
from slurm_bench.contract import events
from slurm_bench.contract.paths import JobPaths, RunPaths
from slurm_bench.contract.profiling import TRACES

JOB_OUTPUTS = ("files", "accuracy", "tokenizer")
"""The folders of a job that other programs write to."""


@dataclass
class PlannedFiles:
    """The names in a job's plan and inbox that determine which files the job writes."""

    processes: set[str] = field(default_factory=set)
    process_files: set[str] = field(default_factory=set)
    """The files that the supervisor writes for a server, relative to the job's folder."""
    clients: set[str] = field(default_factory=set)
    attempts: set[tuple[str, int]] = field(default_factory=set)
    """The id and the attempt number of each work item."""

    def is_output_folder(self, name: str) -> bool:
        """Return whether a client or a profiler writes to a folder of this name in one of the job's attempts."""
        return name == TRACES or name in self.clients or re.sub(r"-\d+$", "", name) in self.clients


def read_planned(job: JobPaths) -> PlannedFiles:
    """Read the names from a job's plan and inbox. Every JSON object is inspected, so any release's format works."""
    planned = PlannedFiles()

    def collect(part: dict[str, Any]) -> dict[str, Any]:
        if "argv" in part and "name" in part:
            planned.processes.add(part["name"])
            planned.process_files.update(f"files/{part['name']}/{name}" for name in part.get("files") or ())
        if isinstance(part.get("client"), str):
            planned.clients.add(part["client"])
        if "id" in part and "attempt" in part:
            planned.attempts.add((part["id"], part["attempt"]))
        return part

    for path in (job.plan, *job.inbox.glob("*.json")):
        with contextlib.suppress(OSError, ValueError):
            json.loads(path.read_bytes(), object_hook=collect)
    return planned


def logged_points(job: JobPaths) -> set[str]:
    """Return the ids of the points that the job started or ended, which include the trials of its searches."""
    kinds = (events.PointStarted, events.PointEnded)
    return {event.point for event in files.read_events(job.events) if isinstance(event, kinds)}


def walk(root: Path, folder: str) -> Iterator[str]:
    """Yield the files and symbolic links below `folder`, relative to `root`. No link is followed."""
    try:
        with os.scandir(root / folder) as listing:
            entries = list(listing)
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        name = f"{folder}/{entry.name}" if folder else entry.name
        if entry.is_dir(follow_symlinks=False):
            yield from walk(root, name)
        else:
            yield name


def write(job: JobPaths) -> None:
    """List what is in the job's output folders now. The supervisor calls this once its processes have ended."""
    run, planned = RunPaths(job.folder.parent.parent), read_planned(job)
    with contextlib.suppress(OSError):  # Without the list, files are told apart by their times.
        folders = [job.folder / name for name in JOB_OUTPUTS]
        trials = logged_points(job) - {point for point, _ in planned.attempts}
        for point, number in planned.attempts | {(trial, 1) for trial in trials}:
            folders += [path for path in run.attempt(point, number).glob("*") if planned.is_output_folder(path.name)]
        names = [name for folder in folders for name in walk(run.root, str(folder.relative_to(run.root)))]
        files.write_json(job.inventory, sorted(names))
