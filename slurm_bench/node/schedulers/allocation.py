"""The scheduler of `--here`. Jobs run in turn inside an allocation that the user holds, which is never cancelled."""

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
from slurm_bench.node.schedulers.base import Scheduler, never_submitted

_START_S = 60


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
        """Start the one step that runs all these jobs, and return its name once it has begun."""
        step = f"slurm-bench-{os.urandom(4).hex()}"
        output = run.root / f".{step}"
        python, *options, archive = request.node_command
        program = [os.path.expanduser(python), *options, str(run.root / archive), "run-in-allocation", step]
        with output.open("wb") as log:
            process = subprocess.Popen(
                [*shell.step(step), f"--jobid={request.allocation}", *program, *names],
                cwd=run.root,
                env=slurm_commands.clean(self.job_env(request)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_S
        while step not in output.read_text(errors="replace").splitlines():
            if process.poll() is not None or time.monotonic() > deadline:
                process.kill()
                complaint = " ".join(output.read_text(errors="replace").splitlines()[-3:])
                raise login.Refusal(f"No step would start in the allocation {request.allocation}: {complaint}")
            time.sleep(0.05)
        return step

    def query(self, jobs: list[login.JobRef]) -> dict[str, login.JobState]:
        """Slurm is asked before the files are read, so that a step which has just ended has left its exit codes."""
        found = {job.name: never_submitted(self.job_paths(job), job) for job in jobs}
        submitted = [
            (job, known) for job in map(self.job_paths, jobs) if (known := files.read(Submitted, job.submitted))
        ]
        if submitted:
            ids = f"--jobs={','.join({known.id for _, known in submitted})}"
            steps = _ask(self.env, "--steps", ids, "--format=%j")
            rows = _ask(self.env, "--states=TIMEOUT,NODE_FAIL,PREEMPTED", ids, "--format=%i|%T")
            ended = dict(row.split("|") for row in rows)
            found |= {
                job.name: _state(job, known, known.queue in steps, ended.get(known.id)) for job, known in submitted
            }
        return found


def describe(request: login.DescribeAllocation, env: Variables) -> login.HeldAllocation:
    done = shell.run(["scontrol", "--details", "show", "job", request.id], 30, env=slurm_commands.clean(env))
    state, nodes = re.search(r"JobState=(\w+)", done.out), re.search(r"NumNodes=(\d+)", done.out)
    if not (state and nodes):
        raise login.Refusal(f"Slurm knows no allocation {request.id}: {done.complaint}")
    given = re.findall(r"^\s*Nodes=.* GRES=(.*)", done.out, re.MULTILINE)
    gpus = [sum(map(int, re.findall(r"gpu(?::[^:(,]+)??:(\d+)(?=\(|,|$)", line))) for line in given]
    return login.HeldAllocation(state[1], int(nodes[1]), min(gpus, default=0))


def _ask(env: Variables, *options: str) -> list[str]:
    done = shell.run(["squeue", "--noheader", *options], 60, env=slurm_commands.clean(env))
    if done.code and "Invalid job id" not in done.err:
        raise login.Refusal(f"squeue failed: {slurm_commands.complaint(done)}", "passing")
    return done.out.split()


def _state(job: JobPaths, known: Submitted, has_step: bool, ending: str | None) -> login.JobState:
    code = files.read_json(job.done)
    if code is None and has_step and job.slurm_log.exists():
        return login.JobState("RUNNING", known.id)
    if job.cancel.exists() or (code is None and not has_step):
        return login.JobState(ending or "CANCELLED", known.id)
    if code is None:
        return login.JobState("PENDING", known.id, "jobs take turns in the allocation")
    return login.JobState("FAILED" if code else "COMPLETED", known.id, code=max(code, 0), signal=max(-code, 0))
