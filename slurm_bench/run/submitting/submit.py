"""Send a submission that is written in the run directory to the cluster. Sending it again is safe."""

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
from slurm_bench.contract.paths import JobPaths, submission_file
from slurm_bench.contract.results import JobEnd, Submitted
from slurm_bench.errors import ClusterError, ConnectionLost
from slurm_bench.plan.sbatch import NODE_ARCHIVE
from slurm_bench.run.datasets import sending
from slurm_bench.run.store.directory import JobEntry, RunDirectory, Submission
from slurm_bench.run.submitting import api_key, secrets
from slurm_bench.run.tracking import access, outcome
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.submitit_adapter import sbatch_command

log = logging.getLogger("slurm_bench")


def encode(content: bytes) -> str:
    return base64.b64encode(content).decode()


def encoded(run: RunDirectory, paths: Sequence[Path]) -> dict[str, str]:
    return {str(path.relative_to(run.path)): encode(path.read_bytes()) for path in paths}


def _to_store(run: RunDirectory, submission: Submission, cluster: ClusterSpec, jobs: Sequence[str]) -> login.Store:
    numbers = [earlier.record.number for earlier in run.submissions]
    earlier = [number for number in numbers if number < submission.record.number]
    paths = [run.path / submission.file, *(run.path / submission_file(number) for number in earlier)]
    paths += filter(Path.exists, map(run.paths.location, earlier))
    paths += [run.paths.cancels / mark for mark in run.paths.cancel_marks()]
    small, links = sending.send_large(run, cluster, submission.remote_dir)
    shipped = [*small, *(run.path / "code").glob("[!.]*")]
    paths += [path for path in shipped if ownership.is_shipped_with_jobs(str(path.relative_to(run.path)))]
    for job in map(run.paths.job, jobs):
        if not job.submitted.exists():
            paths += filter(Path.exists, [job.script, job.plan])
    return login.Store(submission.remote_dir, encoded(run, paths), submission.file, links)


def _queue_entry(job: JobPaths, entry: JobEntry) -> login.QueueEntry:
    submission = entry.submission
    excluded = str(submission.cluster.options.get("exclude", "")) if submission.record.avoided_nodes else None
    return login.QueueEntry(entry.record, sbatch_command(job.script.name), excluded, entry.waits_for)


def send(run: RunDirectory, submission: Submission, key: str | None = None, again: bool = False) -> list[str]:
    """Store and submit in one round trip. A submission that the cluster refuses outright is taken back.

    What a limit on the number of jobs holds back stays unsent, for `wait` to try `again`.
    Returns the jobs that were withdrawn by a cancel.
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
            earlier_cancels=submission.record.earlier_cancels,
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
    number = submission.record.number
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
