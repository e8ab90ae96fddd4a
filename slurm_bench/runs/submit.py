"""Write a submission into a run directory, then hand it to the cluster. Either half can be repeated."""

from __future__ import annotations

import base64
import contextlib
import logging
import os
import platform
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_bench.cluster import code
from slurm_bench.cluster.connection import connect
from slurm_bench.contract import login
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.ids import digest_of, slug
from slurm_bench.contract.paths import MANIFEST, JobPaths, RunPaths, submission_file
from slurm_bench.contract.plan import PointPlan
from slurm_bench.contract.results import Submitted
from slurm_bench.errors import ClusterError, ConnectionLost, InputError
from slurm_bench.node.common import files
from slurm_bench.node.login import places
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.planner import Plan
from slurm_bench.plan.points import Point
from slurm_bench.plan.sbatch import CODE, shape_of
from slurm_bench.plan.site import Site
from slurm_bench.runs import api_key, index, secrets
from slurm_bench.runs.datasets import sending
from slurm_bench.runs.defaults import record_points
from slurm_bench.runs.directory import FORMAT, JobEntry, RunDirectory, Submission
from slurm_bench.runs.launching import Launching
from slurm_bench.runs.planning import Inputs
from slurm_bench.spec.base import canonical
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.submitit_adapter import sbatch_command
from slurm_bench.version import VERSION

log = logging.getLogger("slurm_bench")


def workdir_here(cluster: ClusterSpec) -> Path:
    return places.resolve(cluster.workdir, dict(os.environ)).resolve()


def home_for(cluster: ClusterSpec, path: Path, folder_name: str) -> str:
    """The job writes straight into the run directory only where the nodes are known to see it."""
    if cluster.scheduler == "local" or (not cluster.ssh and path.is_relative_to(workdir_here(cluster))):
        return str(path)
    return f"{cluster.workdir.rstrip('/')}/runs/{folder_name}"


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
    for job in jobs:
        _write_job(RunPaths(path).job(job.name), job, number, attempts, about)
    if jobs:
        files.write_bytes(files.make_folder(path / "code") / CODE, code.archive())
    record = {
        "format": FORMAT,
        "number": number,
        "created": time.time(),
        "provenance": {"slurm_bench": VERSION, "python": platform.python_version(), "host": platform.node()},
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


def unsent(run: RunDirectory, submission: Submission) -> bool:
    jobs = (run.paths.job(job["name"]) for job in submission.data["jobs"])
    return any(job.script.exists() and not job.submitted.exists() and not job.end.exists() for job in jobs)


def _to_store(run: RunDirectory, submission: Submission, jobs: Sequence[str]) -> login.Store:
    number = submission.data["number"]
    paths = [run.path / earlier.file for earlier in run.submissions if earlier.data["number"] <= number]
    small, links = sending.send_large(run, submission.cluster, submission.home)
    paths += [*small, *(run.path / "code").glob("[!.]*")]
    for job in map(run.paths.job, jobs):
        if not job.submitted.exists():
            paths += [job.script, job.plan]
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


def send(run: RunDirectory, submission: Submission, key: str | None = None, again: bool = False) -> None:
    """Store and submit in one round trip. A submission that the cluster refuses outright is taken back.

    What a limit on the number of jobs holds back stays unsent, for `wait` to try `again`.
    """
    cluster, data = submission.cluster, submission.data
    names = [job["name"] for job in data["jobs"] if not run.end(job["name"])]
    names = [name for name in names if run.paths.job(name).script.exists()]
    jobs = [_queue_entry(run.paths.job(name), run.jobs[name]) for name in names]
    secrets.require_listed(cluster, data["simulated"])
    secrets.require(data.get("secrets", ()), run.given_secrets)
    variables = secrets.variables(cluster, data.get("secrets", ()), run.given_secrets)
    if data.get("protected"):
        variables[KEY_VARIABLE] = key or api_key.resolve(None)
    try:
        store = _to_store(run, submission, names)
        request = login.Submit(store, cluster.workdir, jobs, variables, data.get("max_parallel"), _here(submission))
        answer = connect(cluster).call(request)
    except ConnectionLost as error:
        raise ConnectionLost(f"{error}\n  Run the same command again: no job is submitted twice.") from None
    for name, number in answer.ids.items():
        if not run.submitted(name):
            files.write(run.paths.job(name).submitted, Submitted(number, data["number"], time.time()))
    rest = f"{len(answer.ids)} of {len(jobs)} jobs are queued. `slurm-bench wait {run.path}` submits the rest."
    if answer.at_limit:
        if not again:
            log.warning("%s\n  %s", answer.problem, rest)
        return
    if answer.problem and (answer.any_queued or any(run.submitted(job["name"]) for job in data["jobs"])):
        raise ClusterError(f"{answer.problem}\n  {rest}")
    if answer.problem:
        _take_back(run, submission)
        raise ClusterError(answer.problem)


def _take_back(run: RunDirectory, submission: Submission) -> None:
    (run.path / submission.file).unlink(missing_ok=True)
    folders = [run.paths.job(job["name"]).folder for job in submission.data["jobs"]]
    if submission.file == MANIFEST:
        folders = [run.path / name for name in ("jobs", "code", "inputs", "points")]
        for name in (".lock", ".submit.lock", ".home"):
            (run.path / name).unlink(missing_ok=True)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        run.path.rmdir()


def _interrupted(fingerprint: str, out: Path | None) -> RunDirectory | None:
    """The run that this very submission began, if it never got all its jobs into the queue."""
    paths = [out] if out else [Path(entry["path"]) for entry in index.entries() if entry["fingerprint"] == fingerprint]
    for path in paths:
        if (path / MANIFEST).exists():
            run = RunDirectory(path)
            if run.manifest["fingerprint"] == fingerprint and unsent(run, run.submissions[0]):
                return run
    return None


def _new_folder(cluster: ClusterSpec, name: str, out: Path | None) -> Path:
    if out:
        if (out / MANIFEST).exists():
            raise InputError(f"{out} already holds a run. Choose another --out, or use `slurm-bench rerun {out}`.")
        if out.exists() and (
            not out.is_dir() or any((out / own).exists() for own in ("jobs", "points", "code", "inputs"))
        ):
            raise InputError(f"{out} is a file, or holds folders that a run would write to. Choose another --out.")
    shared = not out and not cluster.ssh and cluster.scheduler == "slurm"
    parent = (workdir_here(cluster) if shared else Path.cwd()) / "runs"
    stem = f"{slug(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    try:
        if out:
            return files.make_folder(out)
        files.make_folder(parent)
        for number in range(1, 10_000):
            with contextlib.suppress(FileExistsError):
                (path := parent / (stem if number == 1 else f"{stem}-{number}")).mkdir(0o755)
                break
        return path
    except OSError as error:
        kind, what = (ClusterError, "workdir") if shared else (InputError, "run directory")
        raise kind(f"Cannot write to the {what} ({out or parent}): {error.strerror}.") from None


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
    shape = [
        [
            job.script,
            job.mode,
            job.idle_s,
            [point.digest for point in job.points],
            canonical(job.stages[0].target.deployment),
        ]
        for job in plan.jobs
    ]
    fingerprint = digest_of([shape, canonical(site.cluster), site.rehearse, *launching.to_record().items()])
    if run := _interrupted(fingerprint, out):
        log.warning("Carrying on with the interrupted submission in %s.", run.path)
    else:
        jobs = list(plan.jobs)
        if jobs and jobs[0].mode != "prefetch" and not (out and (out / MANIFEST).exists()):
            jobs += launching.prepare(jobs, site)
        path, uid = _new_folder(site.cluster, bench.name, out).resolve(), os.urandom(4).hex()
        about = {
            "name": path.name,
            "uid": uid,
            "benchmark": bench.name,
            "fingerprint": fingerprint,
            "retries": bench.retries,
            "max_parallel": bench.max_parallel,
            "fail_fast": bench.fail_fast,
            "pack": bench.pack,
            "arguments": arguments,
            "reused": {point: str(folder) for point, folder in reused.items()},
            **launching.to_record(),
        }
        home = home_for(site.cluster, path, f"{slug(path.name)}-{uid}")
        try:
            for point, folder in reused.items():
                shutil.copytree(folder, files.make_folder(RunPaths(path).attempt(point, 1)), dirs_exist_ok=True)
            write_inputs(path, inputs)
            write_submission(path, 1, site, home, plan.points, jobs, {p.id: 1 for p in plan.points}, about)
        except OSError as error:
            for own in ("jobs", "points", "code", "inputs"):
                shutil.rmtree(path / own, ignore_errors=True)
            kind, what = (ClusterError, "workdir") if home == str(path) else (InputError, "run directory")
            raise kind(f"Cannot write to the {what} ({path}): {error.strerror}. Free some space.") from None
        run = RunDirectory(path)
        index.remember(path, run.manifest)
    run.given_secrets |= site.secrets
    if plan.jobs:
        with run.locked():
            send(run, run.submissions[0], key)
    return run
