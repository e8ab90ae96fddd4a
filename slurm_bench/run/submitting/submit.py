"""Send a submission that is written in the run directory to the cluster. Sending it again is safe.

Small files travel with the request. A large data set is uploaded once into the cluster's cache, and runs link to it.
"""

from __future__ import annotations

import base64
import logging
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from slurm_bench import markup
from slurm_bench.cluster.connection import connect
from slurm_bench.common import files
from slurm_bench.common.run_files import ownership, removal
from slurm_bench.contract import login
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.login.mail import Mail
from slurm_bench.contract.paths import JobPaths, submission_file
from slurm_bench.contract.results import JobEnd, Submitted
from slurm_bench.errors import ClusterError, ConnectionLost
from slurm_bench.plan.mail import plan_mail
from slurm_bench.plan.sbatch import NODE_ARCHIVE
from slurm_bench.run.store.directory import JobEntry, RunDirectory, Submission
from slurm_bench.run.submitting import api_key, planning, secrets
from slurm_bench.run.tracking import access, outcome
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.submitit_adapter import sbatch_command

log = logging.getLogger("slurm_bench")
_SMALL_DATA_SET_BYTES = 1 << 20
"""A data set up to this size travels with the submission, and costs no extra round trip."""
_CHUNK_BYTES = 16 << 20
"""How much of a large data set is uploaded in one request."""


def encode(content: bytes) -> str:
    return base64.b64encode(content).decode()


def encode_files(run: RunDirectory, paths: Sequence[Path]) -> dict[str, str]:
    """Return the content of each file in base64, keyed by its path relative to the run directory."""
    return {str(path.relative_to(run.path)): encode(path.read_bytes()) for path in paths}


def upload_data_sets(run: RunDirectory, cluster: ClusterSpec, remote_dir: str) -> tuple[list[Path], dict[str, str]]:
    """Upload the run's large data sets to the cluster's cache.

    Returns the small data sets, which the caller must send itself, and the cache path that each large one must link to.
    """
    if connect(cluster).is_here(remote_dir, run.path):
        return [], {}
    data_sets = sorted(run.paths.inputs.glob("[0-9a-f]" * 64 + ".jsonl"))
    large = [path for path in data_sets if path.stat().st_size > _SMALL_DATA_SET_BYTES]
    links = {str(path.relative_to(run.path)): _upload(path, cluster) for path in large}
    return [path for path in data_sets if path not in large], links


def _upload(path: Path, cluster: ClusterSpec) -> str:
    """Upload a file to the cache, and return its path there. An interrupted upload resumes where it stopped."""
    size = path.stat().st_size

    def send_chunk(offset: int, chunk: bytes) -> login.Uploaded:
        return connect(cluster).call(login.Upload(cluster.workdir, path.name, size, offset, encode(chunk)))

    uploaded = send_chunk(0, b"")
    if uploaded.size < size:
        log.warning("Sending a data set to the cluster, once: %s MB.", f"{(size - uploaded.size) / 1e6:,.0f}")
    with path.open("rb") as file:
        while uploaded.size < size:
            file.seek(uploaded.size)
            uploaded = send_chunk(uploaded.size, file.read(_CHUNK_BYTES))
    return uploaded.path


def _to_store(run: RunDirectory, submission: Submission, cluster: ClusterSpec, jobs: Sequence[str]) -> login.StoreFiles:
    """Return the request that stores what these jobs need in the run's folder on the cluster.

    It holds the records of this submission and the earlier ones, the cancel marks, the data sets, the nodes' code, and
    the scripts and plans of the jobs that are not queued yet.
    """
    earlier = [other.record.number for other in run.submissions if other.record.number < submission.record.number]
    paths = [run.path / submission.file, *(run.path / submission_file(number) for number in earlier)]
    paths += filter(Path.exists, map(run.paths.location, earlier))
    paths += [run.paths.cancels / mark for mark in run.paths.cancel_marks()]
    small, links = upload_data_sets(run, cluster, submission.remote_dir)
    shipped = [*small, *(run.path / "code").glob("[!.]*")]
    paths += [path for path in shipped if ownership.is_shipped_with_jobs(str(path.relative_to(run.path)))]
    for job in map(run.paths.job, jobs):
        if not job.submitted.exists():
            paths += filter(Path.exists, [job.script, job.plan])
    return login.StoreFiles(submission.remote_dir, encode_files(run, paths), submission.file, links)


def _queue_entry(job: JobPaths, entry: JobEntry) -> login.QueueEntry:
    submission = entry.submission
    excluded = str(submission.cluster.options.get("exclude", "")) if submission.record.avoided_nodes else None
    return login.QueueEntry(entry.record, sbatch_command(job.script.name), excluded, entry.waits_for)


def _mail(run: RunDirectory, submission: Submission) -> Mail | None:
    """Return the mail that the cluster file asks for at the submission's end, if any."""
    if not submission.cluster.mail or submission.scheduler != "slurm":
        return None
    site = planning.site_for(submission.cluster, submission.record.simulated)
    return plan_mail(submission.cluster.mail, run.manifest.name, submission.record, site)


def send(run: RunDirectory, submission: Submission, key: str | None = None, again: bool = False) -> list[str]:
    """Store a submission on the cluster and queue its jobs in one round trip. Return the jobs that a cancel withdrew.

    `key` is the API key, if the jobs need one. Jobs that Slurm's limit on submitted jobs holds back stay unsent, with a
    warning. `wait` sends them later with `again`, which suppresses that warning.

    Raises `ClusterError` if the cluster refuses for any other reason. If no job was queued at all, the submission is
    also removed from the run directory.
    """
    cluster, record = access.route_to(run, submission).cluster, submission.record
    names = [job.name for job in record.jobs if not run.end(job.name)]
    names = [name for name in names if run.paths.job(name).script.exists()]
    jobs = [_queue_entry(run.paths.job(name), run.jobs[name]) for name in names]
    has_begun = any(run.submitted(job.name) for job in record.jobs)
    secrets.require_listed(cluster, record.simulated)
    secrets.require(record.secrets, run.given_secrets)
    variables = secrets.variables(cluster, record.secrets, run.given_secrets)
    if record.needs_api_key:
        variables[KEY_VARIABLE] = key or api_key.resolve(None)
    try:
        store = _to_store(run, submission, cluster, names)
        request = login.Submit(
            store,
            cluster.workdir,
            jobs,
            variables,
            max_parallel=record.max_parallel,
            scheduler=submission.scheduler,
            allocation=record.allocation,
            node_command=[submission.cluster.python or "python3", "-I", "-S", f"code/{NODE_ARCHIVE}"],
            number=record.number,
            has_begun=has_begun,
            earlier_cancels=record.earlier_cancels,
            mail=_mail(run, submission),
        )
        response = connect(cluster).call(request)
    except ConnectionLost as error:
        raise ConnectionLost(f"{error}\n  Run the same command again: no job is submitted twice.") from None
    except KeyboardInterrupt:
        log.warning(
            "The submission was interrupted, and some of its jobs may be queued.\n"
            "  To submit the rest: slurm-bench wait %s\n  To cancel them all: slurm-bench cancel %s",
            *[shlex.quote(str(run.path))] * 2,
        )
        raise
    if response.problem and not (response.any_queued or has_begun):
        # If the run directory is the run's folder on the cluster, the login node has already removed the submission.
        if (run.path / submission.file).exists() and not store.conflicts_with(run.path):
            removal.roll_back(run.path, submission.file)
        raise ClusterError(response.problem)
    _record_response(run, submission, response)
    for warning in response.warnings:
        log.warning("%s", warning)
    rest = f"{len(response.ids)} of {len(jobs)} jobs are queued. `slurm-bench wait {run.path}` submits the rest."
    if response.problem and not response.at_limit:
        raise ClusterError(f"{response.problem}\n  {rest}")
    if response.problem and not again:
        log.warning("%s\n  %s", response.problem, rest)
    return response.withdrawn


def _record_response(run: RunDirectory, submission: Submission, response: login.Queued) -> None:
    """Write down where the cluster keeps the submission, each queued job's id, and each withdrawn job's end."""
    number = submission.record.number
    if response.location and not submission.location:
        files.make_folder(run.paths.location(number).parent)
        files.write(run.paths.location(number), response.location)
    for name, job_id in response.ids.items():
        if not run.submitted(name):
            files.write(run.paths.job(name).submitted, Submitted(job_id, number, time.time()))
    for name in response.withdrawn:
        points = list(run.jobs[name].attempts)
        run.record_end(name, JobEnd("cancelled", None, "CANCELLED", outcome.withdrawn(), points))
    if count := len(response.withdrawn):
        log.warning("A cancel came during the submission, and withdrew %s.", markup.count(count, "job"))
