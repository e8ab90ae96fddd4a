"""Write a submission into a run directory, then hand it to the cluster. Either half can be repeated."""

from __future__ import annotations

import base64
import contextlib
import logging
import os
import platform
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_bench import markup
from slurm_bench.cluster import code
from slurm_bench.cluster.connection import connect
from slurm_bench.common import files, locks
from slurm_bench.common.run_files import inventory, ledger, ownership, removal, run_index
from slurm_bench.contract import login
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.ids import slug
from slurm_bench.contract.paths import JobPaths, RunPaths, submission_file
from slurm_bench.contract.plan import PointPlan
from slurm_bench.contract.results import JobEnd, Submitted
from slurm_bench.errors import ClusterError, ConnectionLost, InputError, SlurmBenchError
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.planner import Plan
from slurm_bench.plan.points import Point
from slurm_bench.plan.sbatch import CODE, shape_of
from slurm_bench.plan.site import Site
from slurm_bench.run.datasets import sending
from slurm_bench.run.store import folders
from slurm_bench.run.store.defaults import record_points
from slurm_bench.run.store.directory import FORMAT, JobEntry, RunDirectory, Submission
from slurm_bench.run.submitting import api_key, resuming, secrets
from slurm_bench.run.submitting.launching import Launching
from slurm_bench.run.submitting.planning import Inputs
from slurm_bench.run.tracking import access, outcome
from slurm_bench.spec.base import canonical
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.submitit_adapter import sbatch_command
from slurm_bench.version import VERSION

log = logging.getLogger("slurm_bench")


def numbered(points: Sequence[PointPlan], attempts: Mapping[str, int]) -> list[PointPlan]:
    return [replace(point, attempt=attempts[point.id]) for point in points]


def _write_job(paths: JobPaths, job: Job, number: int, attempts: Mapping[str, int], about: Mapping[str, Any]) -> None:
    plan = job.for_node()
    stages = [replace(stage, points=numbered(stage.points, attempts)) for stage in plan.stages]
    files.make_folder(paths.folder)
    files.write_bytes(paths.script, job.script.encode())
    how = {"fail_fast": about.get("fail_fast", False), "hold_s": about.get("hold_s"), "is_step": "allocation" in about}
    files.write(paths.plan, replace(plan, stages=stages, submission=number, **how))


def write_submission(
    path: Path,
    number: int,
    site: Site,
    home: str,
    points: Sequence[Point],
    jobs: Sequence[Job],
    attempts: Mapping[str, int],
    about: Mapping[str, Any],
) -> None:
    """The jobs' files first, and last the record that makes them part of the run."""
    of_jobs = [RunPaths(path).job(job.name) for job in jobs]
    written = [path / submission_file(number), *(file for job in of_jobs for file in (job.script, job.plan))]
    ledger.add(files.make_folder(path), written)
    for job in jobs:
        _write_job(RunPaths(path).job(job.name), job, number, attempts, about)
    if jobs:
        files.write_bytes(files.make_folder(path / "code") / CODE, code.archive())
    record = {
        "format": FORMAT,
        "number": number,
        "created": time.time(),
        "provenance": {
            "slurm_bench": VERSION,
            "python": platform.python_version(),
            "host": platform.node(),
            "account": access.this_account(),
        },
        "cluster": canonical(site.cluster),
        "home": home,
        "simulated": site.rehearse,
        "pins": dict(site.pins),
        "revisions": dict(site.revisions),
        "secrets": list(secrets.values_of(secrets.needed_by(jobs), site.secrets)),
        "protected": any(job.protected for job in jobs),
        **about,
        **record_points(points, site.cluster),
        "jobs": [
            {
                "name": job.name,
                "nodes": job.nodes,
                "gpus": job.gpus,
                "attempts": {p.id: attempts[p.id] for p in job.points},
                **({"prepares": job.prepares} if job.mode == "prefetch" else {}),
            }
            for job in jobs
        ],
    }
    file = submission_file(number)
    files.make_folder((path / file).parent)
    files.write_json(path / file, record, durable=True)


def write_inputs(path: Path, inputs: Inputs) -> None:
    for digest, data in inputs.items():
        if not (file := RunPaths(path).data_set(digest)).exists():
            files.make_folder(file.parent)
            data.write(file)


def encode(content: bytes) -> str:
    return base64.b64encode(content).decode()


def encoded(run: RunDirectory, paths: Sequence[Path]) -> dict[str, str]:
    return {str(path.relative_to(run.path)): encode(path.read_bytes()) for path in paths}


def _to_store(run: RunDirectory, submission: Submission, cluster: ClusterSpec, jobs: Sequence[str]) -> login.Store:
    numbers = [earlier.data["number"] for earlier in run.submissions]
    earlier = [number for number in numbers if number < submission.data["number"]]
    paths = [run.path / submission.file, *(run.path / submission_file(number) for number in earlier)]
    paths += filter(Path.exists, map(run.paths.location, earlier))
    paths += [run.paths.cancels / mark for mark in run.paths.cancel_marks()]
    small, links = sending.send_large(run, cluster, submission.home)
    shipped = [*small, *(run.path / "code").glob("[!.]*")]
    paths += [path for path in shipped if ownership.is_shipped_with_jobs(str(path.relative_to(run.path)))]
    for job in map(run.paths.job, jobs):
        if not job.submitted.exists():
            paths += filter(Path.exists, [job.script, job.plan])
    return login.Store(submission.home, encoded(run, paths), submission.file, links)


def _queue_entry(job: JobPaths, entry: JobEntry) -> login.QueueEntry:
    submission = entry.submission
    excluded = str(submission.cluster.options.get("exclude", ""))
    return login.QueueEntry(
        name=job.name,
        submission=submission.data["number"],
        command=sbatch_command(job.script.name),
        shape=shape_of(job.script.read_text(encoding="utf-8")),
        exclude_instead=excluded if submission.data.get("avoids") else None,
        is_prefetch=entry.is_prefetch,
        waits_for=entry.waits_for,
    )


def _here(submission: Submission) -> login.Here | None:
    allocation = submission.data.get("allocation")
    return login.Here(allocation, submission.cluster.python or "python3", f"code/{CODE}") if allocation else None


def send(run: RunDirectory, submission: Submission, key: str | None = None, again: bool = False) -> list[str]:
    """Store and submit in one round trip. A submission that the cluster refuses outright is taken back.

    What a limit on the number of jobs holds back stays unsent, for `wait` to try `again`.
    Returns the jobs that were withdrawn by a cancel.
    """
    cluster, data = access.route_to(run, submission).cluster, submission.data
    names = [job["name"] for job in data["jobs"] if not run.end(job["name"])]
    names = [name for name in names if run.paths.job(name).script.exists()]
    jobs = [_queue_entry(run.paths.job(name), run.jobs[name]) for name in names]
    has_begun = any(run.submitted(job["name"]) for job in data["jobs"])
    secrets.require_listed(cluster, data["simulated"])
    secrets.require(data.get("secrets", ()), run.given_secrets)
    variables = secrets.variables(cluster, data.get("secrets", ()), run.given_secrets)
    if data.get("protected"):
        variables[KEY_VARIABLE] = key or api_key.resolve(None)
    try:
        store = _to_store(run, submission, cluster, names)
        request = login.Submit(
            store,
            cluster.workdir,
            jobs,
            variables,
            max_parallel=data.get("max_parallel"),
            here=_here(submission),
            number=data["number"],
            has_begun=has_begun,
            earlier_cancels=submission.earlier_cancels,
        )
        answer = connect(cluster).call(request)
    except ConnectionLost as error:
        raise ConnectionLost(f"{error}\n  Run the same command again: no job is submitted twice.") from None
    except KeyboardInterrupt:
        log.warning(
            "The submission was interrupted, and some of its jobs may be queued.\n"
            "  To submit the rest: slurm-bench wait %s\n  To cancel them all: slurm-bench cancel %s",
            *[shlex.quote(str(run.path))] * 2,
        )
        raise
    if answer.problem and not (answer.any_queued or has_begun):
        _take_back(run, store)
        raise ClusterError(answer.problem)
    _record_answer(run, submission, answer)
    rest = f"{len(answer.ids)} of {len(jobs)} jobs are queued. `slurm-bench wait {run.path}` submits the rest."
    if answer.problem and not answer.at_limit:
        raise ClusterError(f"{answer.problem}\n  {rest}")
    if answer.problem and not again:
        log.warning("%s\n  %s", answer.problem, rest)
    return answer.withdrawn


def _record_answer(run: RunDirectory, submission: Submission, answer: login.Queued) -> None:
    number = submission.data["number"]
    if answer.location and not submission.location:
        files.make_folder(run.paths.location(number).parent)
        files.write(run.paths.location(number), answer.location)
    for name, job_id in answer.ids.items():
        if not run.submitted(name):
            files.write(run.paths.job(name).submitted, Submitted(job_id, number, time.time()))
    for name in answer.withdrawn:
        points = list(run.jobs[name].attempts)
        run.record_end(name, JobEnd("cancelled", None, "CANCELLED", outcome.withdrawn(), points))
    if answer.withdrawn:
        log.warning("A cancel came during the submission, and withdrew %s.", markup.count(len(answer.withdrawn), "job"))


def _take_back(run: RunDirectory, store: login.Store) -> None:
    """If the run directory is the cluster's own folder, the login node's half has already done it."""
    assert store.record
    if (run.path / store.record).exists() and not store.conflicts_with(run.path):
        removal.take_back(run.path, store.record)


def _write_run(
    path: Path, plan: Plan, jobs: Sequence[Job], inputs: Inputs, reused: Mapping[str, Path], about: Mapping[str, Any]
) -> None:
    site, uid = plan.site, os.urandom(4).hex()
    about = {"name": path.name, "uid": uid, **about}
    home = folders.home_for(site.cluster, path, f"{slug(path.name)}-{uid}")
    # The index comes first, so that the same command finds the run as soon as it has a manifest.
    run_index.remember(path, {**about, "created": time.time()})
    try:
        for point, folder in reused.items():
            attempt = RunPaths(path).attempt(point, 1)
            ledger.add(path, [attempt / name for name in inventory.walk(folder, "")])
            shutil.copytree(folder, files.make_folder(attempt), dirs_exist_ok=True)
        write_inputs(path, inputs)
        write_submission(path, 1, site, home, plan.points, jobs, {p.id: 1 for p in plan.points}, about)
    except OSError as error:
        with contextlib.suppress(OSError):
            removal.empty_run(path)
        kind, what = (ClusterError, "workdir") if home == str(path) else (InputError, "run directory")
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


def create(
    plan: Plan,
    out: Path | None,
    inputs: Inputs,
    reused: Mapping[str, Path] | None = None,
    launching: Launching | None = None,
    arguments: Sequence[str] | None = None,
) -> RunDirectory:
    """Start a run. `reused` holds the attempt folders to take over, for points that no job of the plan measures.

    `arguments` are those with which `submit` plans the same.
    """
    bench, site = plan.benchmark, plan.site
    reused, launching = reused or {}, launching or Launching()
    out = out.expanduser().resolve() if out else None
    key = api_key.resolve(plan.api_key) if any(job.protected for job in plan.jobs) else None
    fingerprint = resuming.fingerprint_of(plan, reused, launching)
    if run := resuming.find_interrupted(fingerprint, bench.name, out):
        log.warning("Carrying on with the interrupted submission in %s.", run.path)
    else:
        if out:
            folders.check_free(out)
        jobs = list(plan.jobs)
        if jobs and jobs[0].mode != "prefetch":
            jobs += launching.prepare(jobs, site)
        existed = out is not None and out.exists()
        path = folders.new_folder(site.cluster, bench.name, out).resolve()
        about = {
            **resuming.settings_of(bench),
            "fingerprint": fingerprint,
            "arguments": arguments,
            "reused": {point: str(folder) for point, folder in reused.items()},
            **launching.to_record(),
        }
        if existed and not RunPaths(path).ledger.exists():
            ledger.mark_users_folder(path)
        with _gone_if_emptied(path), locks.locked(RunPaths(path).lock):
            if out:
                folders.check_free(path)
                removal.empty_run(path)  # A submission that was killed before it wrote its manifest has left files.
            _write_run(path, plan, jobs, inputs, reused, about)
        run = RunDirectory(path)
    run.given_secrets |= site.secrets
    if plan.jobs:
        with _gone_if_emptied(run.path), run.locked():
            send(run, run.submissions[0], key)
    return run
