"""What all schedulers have in common, and how sbatch is called. Stand-ins play Slurm's commands."""

import os
from pathlib import Path

import pytest

from slurm_bench.contract import login
from slurm_bench.contract.manifest import JobRecord
from slurm_bench.node.login import jobs
from tests.helpers.support import program


def submit(sbatch, scheduler="slurm", sbatch_options=(), exclude_instead=None, **env):
    """Submit one job. `sbatch` is the shell code of its stand-in, whose calls are listed in the file `calls`."""
    program(Path("bin"), "sbatch", f'echo "$@" >>{Path("calls").absolute()}; {sbatch}')
    for name in ("squeue", "scontrol", "srun", "sacct"):
        program(Path("bin"), name, "exit 0")
    record = JobRecord("job", 1, 0, {}, sbatch_options=list(sbatch_options))
    entry = login.QueueEntry(record, ["sbatch", "job.sbatch"], exclude_instead)
    store = login.StoreFiles(str(Path("run").absolute()), {"jobs/job/job.sbatch": ""})
    return jobs.submit(login.Submit(store, "work", [entry], {}, None, scheduler, "7"), {**stand_in_env(), **env})


def stand_in_env():
    return {"PATH": f"{Path('bin').absolute()}:{os.defpath}"}


@pytest.mark.parametrize("scheduler", jobs.SCHEDULERS)
def test_a_job_that_was_cancelled_before_its_submission_is_withdrawn(scheduler):
    ref = login.JobRef("job", str(Path("run").absolute()), scheduler, earlier_cancels=[])
    program(Path("bin"), "squeue", "exit 0")
    jobs.cancel(login.Cancel([ref]), stand_in_env())
    queued = submit("echo 1", scheduler)
    assert (queued.ids, queued.withdrawn) == ({}, ["job"])
    assert jobs.query(login.Query([ref]), stand_in_env())["job"].state == "CANCELLED"


@pytest.mark.parametrize(("named", "account"), [((), "site"), (("account",), "")])
def test_the_sites_default_account_holds_only_if_the_script_names_none(named, account):
    submit('echo "$SBATCH_ACCOUNT" >account; echo 1', sbatch_options=named, SBATCH_ACCOUNT="site")
    assert Path("run/jobs/job/account").read_text().strip() == account


@pytest.mark.parametrize(("error", "calls"), [("Socket timed out", 1), ("node configuration is not available", 2)])
def test_sbatch_is_called_again_without_the_avoided_nodes_only_if_the_job_was_certainly_refused(error, calls):
    submit(f"echo '{error}' >&2; exit 1", exclude_instead="")
    assert len(Path("calls").read_text().splitlines()) == calls
