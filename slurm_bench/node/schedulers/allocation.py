"""This scheduler serves `--here`: jobs run in turn in an allocation that the user holds, which is never cancelled."""

from __future__ import annotations

import os
import re
import subprocess
import time

from slurm_bench.common import files, shell, slurm
from slurm_bench.contract import login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.paths import JobPaths, RunPaths
from slurm_bench.contract.results import Submitted
from slurm_bench.node.schedulers import slurm_commands
from slurm_bench.node.schedulers.base import Scheduler, never_submitted

_START_TIMEOUT_S = 60
"""How long srun may take to start the step."""
_CHECK_TIMEOUT_S = 10
"""How long the step that tests a step manager may take."""


class AllocationScheduler(Scheduler):
    def submit(self, request: login.Submit, jobs: list[login.QueueEntry], queued: login.Queued) -> None:
        assert request.allocation
        run = self.run_paths(request.store.folder)
        if new := [job.name for job in jobs if not run.job(job.name).submitted.exists()]:
            step = self._start_step(request, run, new)
            for name in new:
                files.write(run.job(name).submitted, Submitted(request.allocation, request.number, time.time(), step))
        queued.ids.update((job.name, request.allocation) for job in jobs)

    def _start_step(self, request: login.Submit, run: RunPaths, names: list[str]) -> str:
        """Start a single step that runs all the named jobs, and return the step's name once it is running."""
        step = f"slurm-bench-{os.urandom(4).hex()}"
        output = run.root / f".{step}"
        python, *options, archive = request.node_command
        program = [os.path.expanduser(python), *options, str(run.root / archive), "run-in-allocation", step]
        with output.open("wb") as log:
            process = subprocess.Popen(
                [*shell.step(step), f"--jobid={request.allocation}", *program, *names],
                cwd=run.root,
                env=slurm_commands.clean_env(self.job_env(request)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_TIMEOUT_S
        while step not in output.read_text(errors="replace").splitlines():
            if process.poll() is not None or time.monotonic() > deadline:
                process.kill()
                complaint = " ".join(output.read_text(errors="replace").splitlines()[-3:])
                raise login.Refusal(f"No step would start in the allocation {request.allocation}: {complaint}")
            time.sleep(0.05)
        return step

    def query(self, jobs: list[login.JobRef]) -> dict[str, login.JobState]:
        """Return each job's state. Slurm is asked first, so that a step which just ended has left its exit codes."""
        states = {job.name: never_submitted(self.job_paths(job), job) for job in jobs}
        records = {job: record for job in map(self.job_paths, jobs) if (record := files.read(Submitted, job.submitted))}
        for allocation in {record.id for record in records.values()}:
            its_jobs = {job: record for job, record in records.items() if record.id == allocation}
            steps = _running_steps(allocation, its_jobs, self.env)
            end_state = _end_state(allocation, self.env)
            for job, record in its_jobs.items():
                states[job.name] = _job_state(job, record, record.queue in steps, end_state)
        return states


def describe(request: login.DescribeAllocation, env: Variables) -> login.HeldAllocation:
    """Return the state and the size of the user's allocation. Raise `Refusal` if Slurm does not know it."""
    done = shell.run(["scontrol", "--details", "show", "job", request.id], 30, env=slurm_commands.clean_env(env))
    state, nodes = re.search(r"JobState=(\w+)", done.out), re.search(r"NumNodes=(\d+)", done.out)
    if not (state and nodes):
        raise login.Refusal(f"Slurm knows no allocation {request.id}: {done.error_summary}")
    gres_lines = re.findall(r"^\s*Nodes=.* GRES=(.*)", done.out, re.MULTILINE)
    gpus = [sum(map(int, re.findall(r"gpu(?::[^:(,]+)??:(\d+)(?=\(|,|$)", line))) for line in gres_lines]
    return login.HeldAllocation(state[1], int(nodes[1]), min(gpus, default=0))


def _list_steps(allocation: str, env: Variables) -> set[str | None]:
    if (steps := slurm.list_steps(allocation, slurm_commands.clean_env(env))) is None:
        raise login.Refusal(f"Slurm did not list the steps of the allocation {allocation}.", "passing")
    return set(steps.values())


def _running_steps(allocation: str, jobs: dict[JobPaths, Submitted], env: Variables) -> set[str | None]:
    """Return the names of the allocation's steps that are running, or that may be.

    While the node of a step manager is silent, Slurm lists only its own step, `extern`, and reports no error. So if a
    job's step is missing and has left no exit code, a test step must first show that the step manager responds.
    """
    steps = _list_steps(allocation, env)
    for job in jobs:
        files.look_again(job.folder, [job.slurm_log, job.done])
    without_step = [job for job, record in jobs.items() if record.queue not in steps]
    if "extern" not in steps or all(job.done.exists() for job in without_step):
        return steps
    command = [*shell.step("slurm-bench-check"), f"--jobid={allocation}", "true"]
    check = shell.run(command, _CHECK_TIMEOUT_S, env=slurm_commands.clean_env(env))
    if check.code == 124 or slurm.is_unreachable(check.err):
        return {record.queue for record in jobs.values()}
    return _list_steps(allocation, env)


def _end_state(allocation: str, env: Variables) -> str | None:
    """Return the allocation's state if it timed out, lost a node or was preempted."""
    options = ["--all", "--states=TIMEOUT,NODE_FAIL,PREEMPTED", f"--jobs={allocation}", "--format=%i|%T"]
    done = shell.run(["squeue", "--noheader", *options], 60, env=slurm_commands.clean_env(env))
    if done.code and "Invalid job id" not in done.err:
        raise login.Refusal(f"squeue failed: {slurm_commands.error_message(done)}", "passing")
    row = re.search(r"^\d+\|(\w+)", done.out, re.MULTILINE)
    return row[1] if row else None


def _job_state(job: JobPaths, record: Submitted, has_step: bool, end_state: str | None) -> login.JobState:
    """Return the state of a submitted job.

    `has_step` is true while the job's step is running. `end_state` is set if the allocation timed out, lost a node or
    was preempted.
    """
    code = files.read_json(job.done)
    if code is None and has_step and job.slurm_log.exists():
        return login.JobState("RUNNING", record.id)
    if job.cancel.exists() or (code is None and not has_step):
        return login.JobState(end_state or "CANCELLED", record.id)
    if code is None:
        return login.JobState("PENDING", record.id, "jobs take turns in the allocation")
    return login.JobState("FAILED" if code else "COMPLETED", record.id, code=max(code, 0), signal=max(-code, 0))
