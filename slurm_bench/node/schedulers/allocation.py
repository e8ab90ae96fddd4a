"""Jobs that run inside an allocation which the user already holds. It is theirs, and is never cancelled."""

from __future__ import annotations

import os
import re
import subprocess
import time

from slurm_bench.common import files, shell
from slurm_bench.contract import login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.paths import JobPaths, RunPaths
from slurm_bench.contract.results import Submitted
from slurm_bench.node.schedulers import slurm_commands

_START_S = 60


def describe(request: login.DescribeAllocation, env: Variables) -> login.HeldAllocation:
    done = shell.run(["scontrol", "--details", "show", "job", request.id], 30, env=slurm_commands.clean(env))
    state, nodes = re.search(r"JobState=(\w+)", done.out), re.search(r"NumNodes=(\d+)", done.out)
    if not (state and nodes):
        raise login.Refusal(f"Slurm knows no allocation {request.id}: {done.complaint}")
    given = re.findall(r"^\s*Nodes=.* GRES=(.*)", done.out, re.MULTILINE)
    gpus = [sum(map(int, re.findall(r"gpu(?::[^:(,]+)??:(\d+)(?=\(|,|$)", line))) for line in given]
    return login.HeldAllocation(state[1], int(nodes[1]), min(gpus, default=0))


def start(run: RunPaths, jobs: list[login.QueueEntry], held: login.Here, env: Variables) -> None:
    """One step runs them all. Returns once it has begun."""
    step = f"slurm-bench-{os.urandom(4).hex()}"
    said = run.root / f".{step}"
    program = [os.path.expanduser(held.python), "-I", "-S", str(run.root / held.code), "run-in-allocation", step]
    with said.open("wb") as log:
        process = subprocess.Popen(
            [*shell.step(step), f"--jobid={held.allocation}", *program, *(job.name for job in jobs)],
            cwd=run.root,
            env=slurm_commands.clean(env),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    deadline = time.monotonic() + _START_S
    while step not in said.read_text(errors="replace").splitlines():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            complaint = " ".join(said.read_text(errors="replace").splitlines()[-3:])
            raise login.Refusal(f"No step would start in the allocation {held.allocation}: {complaint}")
        time.sleep(0.05)
    for job in jobs:
        files.write(run.job(job.name).submitted, Submitted(held.allocation, job.submission, time.time(), step))


def _ask(env: Variables, *options: str) -> list[str]:
    done = shell.run(["squeue", "--noheader", *options], 60, env=slurm_commands.clean(env))
    if done.code and "Invalid job id" not in done.err:
        raise login.Refusal(f"squeue failed: {slurm_commands.complaint(done)}", "passing")
    return done.out.split()


def states(jobs: list[tuple[JobPaths, Submitted]], env: Variables) -> dict[str, login.JobState]:
    """Slurm first and files second, so that a step which has just ended has left its exit codes."""
    ids = f"--jobs={','.join({known.id for _, known in jobs})}"
    steps = _ask(env, "--steps", ids, "--format=%j")
    ended = dict(row.split("|") for row in _ask(env, "--states=TIMEOUT,NODE_FAIL,PREEMPTED", ids, "--format=%i|%T"))
    return {job.name: _state(job, known, known.queue in steps, ended.get(known.id)) for job, known in jobs}


def _state(job: JobPaths, known: Submitted, has_step: bool, ending: str | None) -> login.JobState:
    code = files.read_json(job.done)
    if code is None and has_step and job.slurm_log.exists():
        return login.JobState("RUNNING", known.id)
    if job.cancel.exists() or (code is None and not has_step):
        return login.JobState(ending or "CANCELLED", known.id)
    if code is None:
        return login.JobState("PENDING", known.id, "jobs take turns in the allocation")
    return login.JobState("FAILED" if code else "COMPLETED", known.id, code=max(code, 0), signal=max(-code, 0))
