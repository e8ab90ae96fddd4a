"""The fault matrix. Each fault strikes the second of three points of a job on two nodes."""

import os
import signal
import subprocess

import pytest

from tests.helpers.sandbox.rig import (
    HANGS_AT_4,
    SCRIPT,
    STATE,
    as_the_job_sees,
    assert_nothing_is_left,
    on_nodes,
    slurm,
)
from tests.helpers.support import ENVS, SPLIT, events, eventually, simulate, temporary_folder

TWO_NODES = {
    "deployment.decode.count": 1,
    "deployment.engine.env.SLURM_BENCH_SIMULATE": "fault=stall,at=4,once,role=decode",
}


def hanging_job(login, **fields):
    """Returns the run, its job's id and its nodes."""
    run = login.submit(SPLIT, HANGS_AT_4, TWO_NODES, **fields)
    eventually((run / "simulated-fault").exists)
    return run, events(run, "started")[0]["job_id"], [node["name"] for node in events(run, "nodes")[0]["nodes"]]


def finished_files(run):
    folders = [path.parent for path in run.glob("points/*/attempt-1/result.json") if "succeeded" in path.read_text()]
    return {path: path.read_bytes() for folder in folders for path in folder.iterdir()}


def kinds(status):
    return [point["error"] and point["error"]["kind"] for point in status["points"]]


def assert_one_rerun_completes(login, run, kept):
    assert_nothing_is_left()
    status = login.cli("rerun", run, "--wait", "--json").ok().json
    assert status["state"] == "succeeded" and status["points"][0]["attempts"] == 1
    assert kept and all(path.read_bytes() == content for path, content in kept.items())


def once_slurm_has_forgotten(login, run, sacct):
    """The status as it reads to someone who first looks after the job has left squeue, minutes later."""
    login.program("squeue", "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1")
    login.program(
        "sacct", 'exec /usr/bin/sacct "$@"' if sacct else "echo 'Slurm accounting storage is disabled' >&2; exit 1"
    )
    (run / "jobs/small/end.json").unlink()
    return login.cli("status", run, "--json", PATH=f"{login.home}/bin:{ENVS}/dev/bin:/usr/bin").json


@pytest.fixture
def crash():
    crashed = []

    def kill(node):
        crashed.append(node)
        subprocess.run([SCRIPT, "crash", node], check=True)

    def boot():
        while crashed:
            subprocess.run([SCRIPT, "boot", crashed.pop()], check=True)
        eventually(lambda: slurm("sinfo", "--noheader", "--partition=gpu", "--format=%t/%D").strip() == "idle/4")

    kill.boot = boot
    yield kill
    if crashed:
        boot()


@pytest.mark.current_slurm
@pytest.mark.parametrize(("fault", "kind"), [("crash", "server_crash"), ("oom", "out_of_memory"), ("stall", "stall")])
def test_a_server_that_fails_under_load_is_restarted_for_the_next_point(login, fault, kind):
    run = login.submit(
        SPLIT, HANGS_AT_4, TWO_NODES, simulate(f"fault={fault},at=4,once,role=decode"), {"timeouts.stall": 3}
    )
    status = login.cli("wait", run, "--json").json
    error = status["points"][1]["error"]
    assert kinds(status) == [None, kind, None]
    assert (error["role"], error["node"]) == ("decode", events(run, "nodes")[0]["nodes"][1]["name"])
    assert "sigquit" not in error["message"] and list(run.glob("jobs/*/diagnostics/fault-1.txt"))
    assert_one_rerun_completes(login, run, finished_files(run))


def kill_supervisor(job, nodes):
    os.kill(next(pid for pid, command in on_nodes() if command.endswith("supervise ")), signal.SIGKILL)


ENDINGS = {
    "scancel": ("cancelled", lambda job, nodes: slurm("scancel", job)),
    "time-limit": ("time_limit", lambda job, nodes: slurm("scontrol", "update", f"JobId={job}", "EndTime=now+1")),
    "preemption": ("preempted", lambda job, nodes: slurm("srun", "--partition=urgent", "--exclusive", "-N4", "true")),
    "killed-supervisor": ("unknown", kill_supervisor),
}


@pytest.mark.both_slurms
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_job_that_is_ended_from_outside_says_why_with_or_without_sacct(login, ending):
    kind, strike = ENDINGS[ending]
    run, job, nodes = hanging_job(login)
    kept = finished_files(run)
    assert as_the_job_sees(temporary_folder(run)).is_dir()
    strike(job, nodes)
    assert kinds(login.cli("wait", run, "--json").json) == [None, kind, kind]
    eventually(lambda: "RUNNING" not in slurm("sacct", "--noheader", "--allocations", f"--jobs={job}"))
    for sacct in (True, False):
        assert kinds(once_slurm_has_forgotten(login, run, sacct)) == [None, kind, kind]
    assert_nothing_is_left()
    assert not temporary_folder(run).exists()
    assert_one_rerun_completes(login, run, kept)


@pytest.mark.both_slurms
@pytest.mark.parametrize("which", [0, 1], ids=["the-supervisors", "another"])
def test_a_dead_node_is_named_and_a_rerun_avoids_it(login, crash, which):
    login.cluster(options={"no-requeue": True})
    run, _, nodes = hanging_job(login)
    kept = finished_files(run)
    crash(nodes[which])
    status = login.cli("wait", run, "--json").json
    assert kinds(status) == [None, "node_failure", "node_failure"]
    assert status["points"][1]["error"]["node"] == nodes[which]
    for sacct in (True, False):
        assert kinds(once_slurm_has_forgotten(login, run, sacct)) == kinds(status)
    crash.boot()
    assert_one_rerun_completes(login, run, kept)
    newest = max(events(run, "nodes"), key=lambda met: met["time"])
    assert nodes[which] not in [node["name"] for node in newest["nodes"]]


@pytest.mark.current_slurm
def test_a_requeued_job_does_not_measure_a_finished_point_again(login):
    run, job, _ = hanging_job(login)
    kept = finished_files(run)
    slurm("scontrol", "requeue", job)
    eventually(lambda: slurm("squeue", "--noheader", "--format=%T").strip() == "PENDING")
    assert login.cli("status", run, "--json").json["state"] == "pending"
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert len(login.results(run)) == 3
    assert [event["restart"] for event in events(run, "started")] == [0, 1]
    assert len(events(run, "point_started")) == 4
    assert_one_rerun_completes(login, run, kept)


@pytest.mark.current_slurm
def test_retries_resubmit_after_a_preemption(login):
    run, job, nodes = hanging_job(login, retries=1)
    ENDINGS["preemption"][1](job, nodes)
    assert [point["attempts"] for point in login.cli("wait", run, "--json").ok().json["points"]] == [1, 2, 2]


@pytest.mark.current_slurm
def test_a_full_disk_ends_the_job_and_keeps_what_was_measured(login):
    disk = STATE / "small-disk"
    login.cluster(workdir=str(disk / login.home.name), env={"SLURM_BENCH_DISK_PATIENCE": "1"})
    run, _, _ = hanging_job(login)
    kept = finished_files(run)
    try:
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k"], capture_output=True)
        assert kinds(login.cli("wait", run, "--json").json) == [None, "disk_full", "disk_full"]
        refused = login.cli("submit", "recipe.yaml", "--cluster=site", "--rehearse")
        assert refused.code == 3 and "No space left" in refused.err
    finally:
        (disk / "filler").unlink()
    assert_one_rerun_completes(login, run, kept)
    subprocess.run(["rm", "-rf", disk / login.home.name], check=True)
