"""Start a run: choose its folder, write its manifest, and send its jobs to the cluster.

If a submission is interrupted, the same command finds the run again by its fingerprint and finishes the submission.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from slurm_bench.common import files, locks
from slurm_bench.common.run_files import inventory, ledger, removal, run_index
from slurm_bench.contract import wire
from slurm_bench.contract.ids import digest_of, slug
from slurm_bench.contract.manifest import Manifest, SubmissionRecord
from slurm_bench.contract.paths import RunPaths
from slurm_bench.errors import ClusterError, InputError, SlurmBenchError
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.planner import Plan
from slurm_bench.plan.points import WorkItem
from slurm_bench.plan.prefetch import PrefetchTask
from slurm_bench.plan.site import Site
from slurm_bench.run.store import folders, index
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.store.writing import new_record, write_inputs, write_submission
from slurm_bench.run.submitting import api_key, submit
from slurm_bench.run.submitting.launching import LaunchOptions
from slurm_bench.run.submitting.planning import Inputs

log = logging.getLogger("slurm_bench")


@dataclass(frozen=True)
class NewRun:
    """Everything that the first submission of a run consists of."""

    benchmark: str
    site: Site
    jobs: Sequence[Job]
    work: Sequence[WorkItem] = ()
    inputs: Inputs = field(default_factory=dict)
    reused: Mapping[str, Path] = field(default_factory=dict)
    """The points that no job measures, each with the folder of an earlier run's result."""
    launching: LaunchOptions = field(default_factory=LaunchOptions)
    arguments: list[str] | None = None
    """The arguments with which `slurm-bench submit` plans the same run. None if a program built the benchmark."""
    api_key: str | None = None
    retries: int = 0
    max_parallel: int | None = None
    fail_fast: bool = False
    pack: bool = False

    @classmethod
    def from_plan(cls, plan: Plan) -> NewRun:
        bench = plan.benchmark
        run = cls(bench.name, plan.site, plan.jobs, plan.points, api_key=plan.api_key, retries=bench.retries)
        return replace(run, max_parallel=bench.max_parallel, fail_fast=bench.fail_fast, pack=bench.pack)

    def record(self, remote_dir: str, jobs: Sequence[Job]) -> SubmissionRecord:
        """Return the submission's record. `jobs` are this run's jobs, with any prefetch jobs that were added."""
        return replace(
            new_record(1, self.site, remote_dir, self.work, jobs, {}),
            max_parallel=self.max_parallel,
            fail_fast=self.fail_fast,
            hold_s=self.launching.hold_s,
            allocation=self.launching.allocation,
            reused={point: str(folder) for point, folder in self.reused.items()},
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the submission. Two submissions with the same hash are interchangeable."""
        record = wire.encode(self.record("", self.jobs))
        # An image's tag may have moved since the interruption, and the same command must still finish the run.
        for key in ("created", "provenance", "pins", "revisions", "secrets"):
            del record[key]
        # A job without points is described by its task alone.
        tasks = [wire.encode(job.task.for_node({})) for job in self.jobs if not job.points]
        return digest_of([record, tasks, [job.script for job in self.jobs], self.benchmark, self.retries, self.pack])


def create(new: NewRun, out: Path | None = None) -> RunDirectory:
    """Start a run in `out`, or in a new folder. If the same submission was interrupted earlier, finish that one."""
    out = out.expanduser().resolve() if out else None
    key = api_key.resolve(new.api_key) if any(job.task.needs_api_key for job in new.jobs) else None
    if run := _find_interrupted(new, out):
        log.warning("Carrying on with the interrupted submission in %s.", run.path)
    else:
        run = _create_directory(new, out)
    run.given_secrets |= new.site.secrets
    if new.jobs:
        with _removed_if_rolled_back(run.path), run.locked():
            submit.send(run, run.submissions[0], key)
    return run


def _find_interrupted(new: NewRun, out: Path | None) -> RunDirectory | None:
    """Return the run that the same submission began, if some of its jobs were never queued and it was not cancelled.

    An interrupted run with other settings is left alone. It gives a warning, or an `InputError` if `out` names it.
    """
    fingerprint = new.fingerprint
    if out:
        paths = [out]
    else:
        entries = [entry for entry in index.entries() if entry.benchmark == new.benchmark]
        paths = [Path(entry.path) for entry in entries if entry.fingerprint == fingerprint or entry is entries[0]]
    runs = []
    for path in paths:
        with contextlib.suppress(InputError):
            runs.append(RunDirectory(path))
    runs = [run for run in runs if run.has_unsent_jobs(run.submissions[0]) and not run.is_cancelled(run.submissions[0])]
    same = next((run for run in runs if run.manifest.fingerprint == fingerprint), None)
    if same or not runs:
        return same
    message = (
        f"{runs[0].path} holds an interrupted submission with other settings, and some of its jobs may be queued. "
        f"`slurm-bench wait` finishes it as it was, and `slurm-bench cancel` ends it."
    )
    if out:
        raise InputError(f"{message} For the new settings, choose another --out.")
    log.warning("%s", message)
    return None


def _create_directory(new: NewRun, out: Path | None) -> RunDirectory:
    """Check the jobs against the cluster, and then create the run directory with all its files."""
    if out:
        folders.check_free(out)
    jobs = list(new.jobs)
    if jobs and not isinstance(jobs[0].task, PrefetchTask):
        jobs += new.launching.prepare(jobs, new.site)
    existed = out is not None and out.exists()
    path = folders.new_folder(new.site.cluster, new.benchmark, out).resolve()
    if existed and not RunPaths(path).ledger.exists():
        ledger.mark_users_folder(path)
    with _removed_if_rolled_back(path), locks.locked(RunPaths(path).lock):
        if out:
            folders.check_free(path)
            removal.empty_run(path)  # A submission that was killed before it wrote its manifest has left files.
        _write_files(new, path, jobs)
    return RunDirectory(path)


def _write_files(new: NewRun, path: Path, jobs: Sequence[Job]) -> None:
    """Write the reused results, the data sets, the jobs and the manifest. If the disk fails, delete them again."""
    uid = os.urandom(4).hex()
    record = new.record(folders.remote_dir_for(new.site.cluster, path, f"{slug(path.name)}-{uid}"), jobs)
    manifest = Manifest(path.name, uid, new.benchmark, record.created, record.simulated, new.retries, new.pack)
    manifest = replace(manifest, fingerprint=new.fingerprint, arguments=new.arguments)
    # The index comes first, so that the same command finds the run as soon as it has a manifest.
    run_index.remember(path, manifest)
    try:
        for point, folder in new.reused.items():
            attempt = RunPaths(path).attempt(point, 1)
            ledger.add(path, [attempt / name for name in inventory.walk(folder, "")])
            shutil.copytree(folder, files.make_folder(attempt), dirs_exist_ok=True)
        write_inputs(path, new.inputs)
        write_submission(path, record, jobs, manifest)
    except OSError as error:
        with contextlib.suppress(OSError):
            removal.empty_run(path)
        is_in_workdir = record.remote_dir == str(path)
        error_type, what = (ClusterError, "workdir") if is_in_workdir else (InputError, "run directory")
        raise error_type(f"Cannot write to the {what} ({path}): {error.strerror}. Free some space.") from None


@contextlib.contextmanager
def _removed_if_rolled_back(path: Path) -> Iterator[None]:
    """Delete the run directory if the block fails and has emptied it.

    A submission that is rolled back leaves its lock behind, which can be deleted only after it is released.
    """
    try:
        yield
    except SlurmBenchError:
        with contextlib.suppress(OSError):
            removal.remove_emptied(path)
        raise
