"""Write a submission into a run directory, then hand it to the cluster. Either half can be repeated."""

from __future__ import annotations

import base64
import contextlib
import logging
import os
import platform
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slurm_bench.cluster import code
from slurm_bench.cluster.connection import connect
from slurm_bench.errors import ClusterError, ConnectionLost, InputError
from slurm_bench.node import files, login
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.planner import Plan
from slurm_bench.plan.points import Point, digest_of, slug
from slurm_bench.plan.processes import Site
from slurm_bench.plan.sbatch import CODE
from slurm_bench.runs import api_key, index
from slurm_bench.runs.directory import FORMAT, MANIFEST, RunDirectory, Submission
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.stack.base import KEY_VARIABLE
from slurm_bench.submitit_adapter import sbatch_command
from slurm_bench.version import VERSION

log = logging.getLogger("slurm_bench")


def secrets_for(cluster: ClusterSpec, simulated: bool) -> dict[str, str]:
    missing = [name for name in cluster.secrets if not os.environ.get(name)]
    if missing and not simulated:
        where = cluster.source.locate(("secrets",))
        raise InputError(
            f"{where}secrets names {missing[0]}, which is not set here. Export it, or remove it from the list."
        )
    return {name: os.environ[name] for name in cluster.secrets if name not in missing}


def tools_for(jobs: Sequence[Job], site: Site) -> list[dict[str, Any]]:
    wanted = {}
    for process in (process for job in jobs for process in job.processes if "tool" in process):
        # A rehearsal does without a client that would have to be installed.
        if not site.rehearse or process["role"] == "router" or "==" not in process["tool"]["requirement"]:
            env = {name: value for name, value in process["env"].items() if "<<" not in value}
            wanted[str(process["tool"])] = {
                "tool": process["tool"],
                "program": process["argv"][0],
                "env": env,
                "any_version": site.rehearse,
            }
    return list(wanted.values())


def check_ready(jobs: Sequence[Job], site: Site) -> None:
    """Refuse what would only fail later. It also makes the connection, before anything is written."""
    cluster = site.cluster
    secrets_for(cluster, site.rehearse)
    for job in jobs:
        if cluster.scheduler == "local" and job.nodes > 1 and not site.rehearse:
            raise InputError(
                f"The job {job.name} needs {job.nodes} nodes, and local is one. Choose a cluster, or --rehearse."
            )
    for found in connect(cluster).call("provide", workdir=cluster.workdir, wanted=tools_for(jobs, site)):
        if "problem" in found and not cluster.setup:
            raise ClusterError(f"{found['problem']}\n  If only the nodes have it, put it on PATH in a `setup` line.")
        if "problem" in found:
            log.warning("%s\n  The job will look again, after the cluster's setup lines.", found["problem"])


def _workdir(cluster: ClusterSpec) -> Path:
    return login.resolve(cluster.workdir, dict(os.environ)).resolve()


def home_for(cluster: ClusterSpec, path: Path, folder_name: str) -> str:
    """The job writes straight into the run directory only where the nodes are known to see it."""
    if cluster.scheduler == "local" or (not cluster.ssh and path.is_relative_to(_workdir(cluster))):
        return str(path)
    return f"{cluster.workdir.rstrip('/')}/runs/{folder_name}"


def write_submission(
    path: Path, number: int, site: Site, home: str, points: Sequence[Point], jobs: Sequence[Job],
    attempts: Mapping[str, int], about: Mapping[str, Any], extra_plan: Mapping[str, Any] | None = None,
) -> None:  # fmt: skip
    """The jobs' files first, and last the record that makes them part of the run."""
    for job in jobs:
        plan = {
            **job.node_plan(),
            "submission": number,
            "fail_fast": about.get("fail_fast", False),
            **(extra_plan or {}),
        }
        for stage in plan["stages"]:
            stage["points"] = [{**task, "attempt": attempts[task["id"]]} for task in stage["points"]]
        folder = files.make_folder(path / "jobs" / job.name)
        files.write_bytes(folder / "job.sbatch", job.script.encode())
        files.write_json(folder / "plan.json", plan)
    if jobs:
        files.write_bytes(files.make_folder(path / "code") / CODE, code.archive())
    record = {
        "format": FORMAT,
        "number": number,
        "created": time.time(),
        "provenance": {"slurm_bench": VERSION, "python": platform.python_version(), "host": platform.node()},
        "cluster": site.cluster.to_dict(),
        "home": home,
        "simulated": site.rehearse,
        "protected": any(job.protected for job in jobs),
        **about,
        "deployments": {
            servers: deployment.to_dict() for servers, deployment in {p.servers: p.deployment for p in points}.items()
        },
        "points": [point.to_dict() for point in points],
        "jobs": [
            {
                "name": job.name,
                "nodes": job.nodes,
                "gpus": job.gpus,
                "attempts": {p.id: attempts[p.id] for p in job.points},
            }
            for job in jobs
        ],
    }
    file = MANIFEST if number == 1 else f"reruns/{number:04}.json"
    files.make_folder((path / file).parent)
    files.write_json(path / file, record, durable=True)


def write_inputs(path: Path, inputs: Mapping[str, bytes]) -> None:
    for digest, content in inputs.items():
        files.write_bytes(files.make_folder(path / "inputs") / f"{digest}.jsonl", content)


def encode(content: bytes) -> str:
    return base64.b64encode(content).decode()


def encoded(run: RunDirectory, names: Sequence[str]) -> dict[str, str]:
    return {name: encode((run.path / name).read_bytes()) for name in names}


def unsent(run: RunDirectory, submission: Submission) -> bool:
    folders = (run.job_folder(job["name"]) for job in submission.data["jobs"])
    return any(not (folder / "submitted.json").exists() and not (folder / "end.json").exists() for folder in folders)


def send(run: RunDirectory, submission: Submission, key: str | None = None) -> None:
    """Stage and submit in one round trip. A submission that the cluster refuses outright is taken back."""
    cluster, data = submission.cluster, submission.data
    names = [job["name"] for job in data["jobs"] if not run.end(job["name"])]
    staged = [earlier.file for earlier in run.submissions if earlier.data["number"] <= data["number"]]
    staged += [
        str(path.relative_to(run.path)) for folder in ("code", "inputs") for path in (run.path / folder).glob("[!.]*")
    ]
    staged += [f"jobs/{name}/{file}" for name in names for file in ("job.sbatch", "plan.json")]
    jobs = []
    for name in names:
        header = re.findall(
            r"^#SBATCH --(?!job-name).*",
            (run.job_folder(name) / "job.sbatch").read_text(encoding="utf-8"),
            re.MULTILINE,
        )
        jobs.append(
            {
                "name": name,
                "submission": data["number"],
                "command": sbatch_command("job.sbatch"),
                "shape": digest_of(header),
                "exclude_instead": str(cluster.options.get("exclude", "")) if data.get("avoids") else None,
            }
        )
    secrets = secrets_for(cluster, data["simulated"])
    if data.get("protected"):
        secrets[KEY_VARIABLE] = key or api_key.resolve(None)
    try:
        answer = connect(cluster).call(
            "submit",
            folder=submission.home,
            workdir=cluster.workdir,
            contents=encoded(run, staged),
            record=submission.file,
            jobs=jobs,
            secrets=secrets,
            max_parallel=data.get("max_parallel"),
        )
    except ConnectionLost as error:
        raise ConnectionLost(f"{error}\n  Run the same command again: no job is submitted twice.") from None
    for name, number in answer["ids"].items():
        if not (run.job_folder(name) / "submitted.json").exists():
            files.write_json(
                run.job_folder(name) / "submitted.json",
                {"id": number, "submission": data["number"], "time": time.time()},
            )
    if answer["problem"] and answer["queued"]:
        rest = f"{len(answer['ids'])} of {len(jobs)} jobs are queued. `slurm-bench wait {run.path}` submits the rest."
        raise ClusterError(f"{answer['problem']}\n  {rest}")
    if answer["problem"]:
        _take_back(run, submission)
        raise ClusterError(answer["problem"])


def _take_back(run: RunDirectory, submission: Submission) -> None:
    (run.path / submission.file).unlink(missing_ok=True)
    folders = [run.job_folder(job["name"]) for job in submission.data["jobs"]]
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
    parent = (_workdir(cluster) if shared else Path.cwd()) / "runs"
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
    plan: Plan, out: Path | None, inputs: Mapping[str, bytes], reused: Mapping[str, Path] | None = None,
    extra_plan: Mapping[str, Any] | None = None,
) -> RunDirectory:  # fmt: skip
    """Start a run. `reused` holds the attempt folders to take over, for points that no job of the plan measures."""
    bench, site, reused = plan.benchmark, plan.site, reused or {}
    out = out.expanduser().resolve() if out else None
    key = api_key.resolve(plan.api_key) if any(job.protected for job in plan.jobs) else None
    shape = [
        [job.script, [point.digest for point in job.points], job.stages[0].target.deployment.to_dict()]
        for job in plan.jobs
    ]
    fingerprint = digest_of([shape, site.cluster.to_dict(), site.rehearse, extra_plan])
    if run := _interrupted(fingerprint, out):
        log.warning("Carrying on with the interrupted submission in %s.", run.path)
    else:
        if plan.jobs and not (out and (out / MANIFEST).exists()):
            check_ready(plan.jobs, site)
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
            "reused": {point: str(folder) for point, folder in reused.items()},
        }
        home = home_for(site.cluster, path, f"{slug(path.name)}-{uid}")
        try:
            for point, folder in reused.items():
                shutil.copytree(folder, files.make_folder(path / "points" / point) / "attempt-1")
            write_inputs(path, inputs)
            write_submission(
                path, 1, site, home, plan.points, plan.jobs, {p.id: 1 for p in plan.points}, about, extra_plan
            )
        except OSError as error:
            for own in ("jobs", "points", "code", "inputs"):
                shutil.rmtree(path / own, ignore_errors=True)
            kind, what = (ClusterError, "workdir") if home == str(path) else (InputError, "run directory")
            raise kind(f"Cannot write to the {what} ({path}): {error.strerror}. Free some space.") from None
        run = RunDirectory(path)
        index.remember(path, run.manifest)
    if plan.jobs:
        with run.locked():
            send(run, run.submissions[0], key)
    return run
