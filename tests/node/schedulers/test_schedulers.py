"""What all schedulers have in common, and how Slurm's commands are called and read. Stand-ins play the commands."""

import os
from pathlib import Path

import pytest

from slurm_bench.common import files, slurm
from slurm_bench.contract import login
from slurm_bench.contract.manifest import JobRecord
from slurm_bench.contract.paths import RunPaths
from slurm_bench.contract.results import Submitted
from slurm_bench.node.login import jobs
from slurm_bench.run.tracking import outcome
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


def stand_ins(**scripts):
    for name, text in scripts.items():
        program(Path("bin"), name, text)


def the_job(scheduler="slurm"):
    return [login.JobRef("job", str(Path("run").absolute()), scheduler)]


def state(scheduler="slurm", **env):
    return jobs.query(login.Query(the_job(scheduler)), {**stand_in_env(), **env})["job"]


def queue_row(job_state, exit_code="0:0"):
    return f"echo '1|{job_state}|None|{exit_code}|n1|0:05|0|N/A|{Path('run/jobs/job').absolute()}|'"


@pytest.mark.parametrize(
    ("written", "code", "signal"), [("7168", 28, 0), ("9", 0, 9), ("28:0", 28, 0), ("0:9", 0, 9), ("", 0, 0)]
)
def test_squeues_exit_code_is_read_as_a_wait_status_or_as_code_and_signal(written, code, signal):
    submit("echo 1")
    stand_ins(squeue=queue_row("FAILED", written))
    assert (state().code, state().signal) == (code, signal)


def test_a_job_that_waits_for_an_expedited_requeue_is_queued():
    submit("echo 1")
    stand_ins(squeue=queue_row("EXPEDITING"))
    assert state().state in outcome.QUEUED


@pytest.mark.parametrize(("at_submit", "later"), [("gpu", ""), ("gpu", "cpu"), ("", "cpu")])
def test_a_job_is_followed_and_cancelled_on_the_cluster_that_it_was_submitted_to(at_submit, later):
    submit("echo '1;gpu'", **({"SLURM_CLUSTERS": at_submit} if at_submit else {}))
    on_its_cluster = f'[ "$SLURM_CLUSTERS" = "{at_submit}" ] || exit 0'
    stand_ins(
        squeue=f"{on_its_cluster}; [ -e cancelled ] || {queue_row('RUNNING')}",
        scancel=f"{on_its_cluster}; touch cancelled",
    )
    shell = {"SLURM_CLUSTERS": later} if later else {}
    assert state(**shell).state == "RUNNING"
    jobs.cancel(login.Cancel(the_job()), {**stand_in_env(), **shell})
    assert Path("cancelled").exists()


def test_accounting_is_asked_about_the_jobs_cluster_and_not_about_a_local_job_of_the_same_id():
    submit("echo '1;gpu'", SLURM_CLUSTERS="gpu")
    stand_ins(
        sacct="case $* in *--clusters=gpu*) echo '1|TIMEOUT|0:0|n1|4:00';; *) echo '1|COMPLETED|0:0|c1|00:01';; esac"
    )
    assert state().state == "TIMEOUT"


def test_sbatch_is_given_the_cluster_as_an_option_so_that_the_job_does_not_inherit_the_variable():
    submit("env >variables; echo '1;gpu'", SLURM_CLUSTERS="gpu")
    assert "--clusters=gpu" in Path("calls").read_text().split()
    assert "SLURM_CLUSTERS" not in Path("run/jobs/job/variables").read_text()


@pytest.mark.parametrize("clusters", ["gpu,cpu", "all"])
def test_a_choice_among_clusters_is_refused_before_sbatch(clusters):
    assert "Name only one" in submit("echo 1", SLURM_CLUSTERS=clusters).problem
    assert not Path("calls").exists()


def test_sbatchs_variables_cannot_give_what_the_cluster_file_may_not():
    names = ["SBATCH_CLUSTERS", "SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_EXPORT", "SBATCH_OUTPUT", "SLURM_HINT"]
    submit("env >variables; echo 1", **dict.fromkeys(names, "1"))
    assert [name for name in names if name in Path("run/jobs/job/variables").read_text()] == []


def test_a_slurm_without_segments_is_told_which_release_has_them():
    queued = submit("""echo "sbatch: unrecognized option '--segment=2'" >&2; exit 255""")
    assert "--segment needs Slurm 24.05" in queued.problem


@pytest.mark.parametrize(
    ("scontrol", "steps"),
    [
        ("echo 'StepId=7.0 State=RUNNING Tasks=1 Name=agent Network=(null)'", {"7.0": "agent"}),
        ("echo 'Job step 7. not found'; exit 1", {}),
        ("echo 'slurm_get_job_steps(7) failed: Invalid job id specified' >&2; exit 1", {}),
        ("echo 'slurm_get_job_steps(7) failed: Unable to contact slurm controller' >&2; exit 1", None),
    ],
)
def test_a_job_without_steps_is_told_from_a_controller_that_is_down(scontrol, steps):
    stand_ins(scontrol=scontrol)
    assert slurm.list_steps("7", stand_in_env()) == steps


@pytest.mark.parametrize(
    ("srun", "expected"),
    [("true", "CANCELLED"), ("echo 'Unable to create step for job 7: Connection timed out' >&2; exit 1", "RUNNING")],
)
def test_a_job_in_an_allocation_has_lost_its_step_only_if_the_step_manager_responds(srun, expected):
    job = RunPaths(Path("run")).job("job")
    files.make_folder(job.folder)
    files.write(job.submitted, Submitted("7", 1, 0, "slurm-bench-step"))
    job.slurm_log.touch()
    stand_ins(scontrol="echo StepId=7.extern Tasks=1 Name=extern", squeue="true", srun=srun)
    assert state("allocation").state == expected
