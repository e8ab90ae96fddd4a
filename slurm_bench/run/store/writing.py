"""Write a submission into a run directory. The first submission, a rerun and `Endpoint.measure` all use this."""

from __future__ import annotations

import platform
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from slurm_bench.cluster import code
from slurm_bench.common import files
from slurm_bench.common.run_files import ledger
from slurm_bench.contract import wire
from slurm_bench.contract.manifest import JobRecord, Manifest, SubmissionRecord, Submitter
from slurm_bench.contract.paths import RunPaths, submission_file
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.points import WorkItem
from slurm_bench.plan.prefetch import PrefetchTask
from slurm_bench.plan.sbatch import NODE_ARCHIVE
from slurm_bench.plan.site import Site
from slurm_bench.run.store.directory import scheduler_for
from slurm_bench.run.store.stored_work import store_work
from slurm_bench.run.submitting import secrets
from slurm_bench.run.submitting.planning import Inputs
from slurm_bench.run.tracking import access
from slurm_bench.spec.base import canonical
from slurm_bench.version import VERSION


def new_record(
    number: int,
    site: Site,
    remote_dir: str,
    work: Sequence[WorkItem],
    jobs: Sequence[Job],
    attempts: Mapping[str, int],
) -> SubmissionRecord:
    """Return the record of a submission. `attempts` has the number of each item's attempt, which is 1 by default."""
    stored, deployments, defaults = store_work(work, site.cluster)
    return SubmissionRecord(
        number=number,
        created=time.time(),
        cluster=canonical(site.cluster),
        simulated=site.rehearse,
        deployments=deployments,
        defaults=defaults,
        jobs=[_job_record(job, attempts) for job in jobs],
        work=stored,
        remote_dir=remote_dir,
        submitter=Submitter(VERSION, platform.python_version(), platform.node(), access.this_account()),
        pins=dict(site.image_pins),
        revisions=dict(site.revisions),
        secrets=list(secrets.look_up(secrets.needed_by(jobs), site.secrets)),
        needs_api_key=any(job.task.needs_api_key for job in jobs),
    )


def _job_record(job: Job, attempts: Mapping[str, int]) -> JobRecord:
    in_users_template = re.findall(r"^#SBATCH --([\w-]+)=", job.site.script_body, re.MULTILINE)
    return JobRecord(
        name=job.name,
        nodes=job.nodes,
        gpus=job.gpus,
        attempts={item.id: attempts.get(item.id, 1) for item in job.points},
        prepares=[waiting.name for waiting in job.task.waiting] if isinstance(job.task, PrefetchTask) else None,
        resource_key=job.resources.key,
        sbatch_options=[*job.resources.option_names, *in_users_template],
        gpus_held=job.resources.gpus_held if job.resources.gpus_per_node else 0,
    )


def write_submission(
    path: Path, record: SubmissionRecord, jobs: Sequence[Job], manifest: Manifest | None = None
) -> None:
    """Write the jobs' files, and last the record that adds them to the run. A first submission needs `manifest`."""
    paths, record_file = RunPaths(path), path / submission_file(record.number)
    job_files = [file for job in jobs for file in (paths.job(job.name).script, paths.job(job.name).plan)]
    ledger.add(files.make_folder(path), [record_file, *job_files])
    for job, stored in zip(jobs, record.jobs, strict=True):
        plan = replace(
            job.for_node(stored.attempts),
            scheduler=scheduler_for(job.site.cluster, record.allocation),
            submission=record.number,
            fail_fast=record.fail_fast,
            hold_s=record.hold_s,
        )
        files.make_folder(paths.job(job.name).folder)
        files.write_bytes(paths.job(job.name).script, job.script.encode())
        files.write(paths.job(job.name).plan, plan)
    if jobs:
        files.write_bytes(files.make_folder(path / "code") / NODE_ARCHIVE, code.archive())
    files.make_folder(record_file.parent)
    files.write_json(record_file, {**(wire.encode(manifest) or {}), **wire.encode(record)}, durable=True)


def write_inputs(path: Path, inputs: Inputs) -> None:
    """Copy into the run directory the data sets that it does not have yet."""
    for digest, data in inputs.items():
        if not (file := RunPaths(path).data_set(digest)).exists():
            files.make_folder(file.parent)
            data.write(file)
