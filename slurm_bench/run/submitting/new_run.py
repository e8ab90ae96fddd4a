"""Start a run: choose its folder, write its manifest, and send its jobs to the cluster."""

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
from slurm_bench.run.store import folders
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.store.writing import new_record, write_inputs, write_submission
from slurm_bench.run.submitting import api_key, resuming, submit
from slurm_bench.run.submitting.launching import Launching
from slurm_bench.run.submitting.planning import Inputs

log = logging.getLogger("slurm_bench")


@dataclass(frozen=True)
class NewRun:
    """All that the first submission of a run consists of."""

    benchmark: str
    site: Site
    jobs: Sequence[Job]
    work: Sequence[WorkItem] = ()
    inputs: Inputs = field(default_factory=dict)
    reused: Mapping[str, Path] = field(default_factory=dict)
    """The points that no job measures, each with the folder of an earlier run's result."""
    launching: Launching = field(default_factory=Launching)
    arguments: list[str] | None = None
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
        """A hash that is equal for two submissions only if either one may stand in for the other."""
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
    if run := resuming.find_interrupted(new.fingerprint, new.benchmark, out):
        log.warning("Carrying on with the interrupted submission in %s.", run.path)
    else:
        run = _create_directory(new, out)
    run.given_secrets |= new.site.secrets
    if new.jobs:
        with _gone_if_emptied(run.path), run.locked():
            submit.send(run, run.submissions[0], key)
    return run


def _create_directory(new: NewRun, out: Path | None) -> RunDirectory:
    if out:
        folders.check_free(out)
    jobs = list(new.jobs)
    if jobs and not isinstance(jobs[0].task, PrefetchTask):
        jobs += new.launching.prepare(jobs, new.site)
    existed = out is not None and out.exists()
    path = folders.new_folder(new.site.cluster, new.benchmark, out).resolve()
    if existed and not RunPaths(path).ledger.exists():
        ledger.mark_users_folder(path)
    with _gone_if_emptied(path), locks.locked(RunPaths(path).lock):
        if out:
            folders.check_free(path)
            removal.empty_run(path)  # A submission that was killed before it wrote its manifest has left files.
        _write_files(new, path, jobs)
    return RunDirectory(path)


def _write_files(new: NewRun, path: Path, jobs: Sequence[Job]) -> None:
    uid = os.urandom(4).hex()
    record = new.record(folders.home_for(new.site.cluster, path, f"{slug(path.name)}-{uid}"), jobs)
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
        kind, what = (ClusterError, "workdir") if record.remote_dir == str(path) else (InputError, "run directory")
        raise kind(f"Cannot write to the {what} ({path}): {error.strerror}. Free some space.") from None


@contextlib.contextmanager
def _gone_if_emptied(path: Path) -> Iterator[None]:
    """A run that is taken back leaves its lock behind, which can be deleted only after it is released."""
    try:
        yield
    except SlurmBenchError:
        with contextlib.suppress(OSError):
            removal.remove_emptied(path)
        raise
