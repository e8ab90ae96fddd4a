"""A run loses no file of the user's and strands no job, whoever opens it and wherever a command is killed."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.helpers.sandbox.rig import STATE, finish, slurm, submitted
from tests.helpers.support import eventually, program

SUBMIT = ("submit", "recipe.yaml", "--cluster=site", "--rehearse", "--json")
HELD = {"hold": True}


def sweep(jobs):
    return {"deployment.engine.args.seed": list(range(jobs))}


def queued(column="%i"):
    return slurm("squeue", "--noheader", "--sort=i", f"--format={column}").split()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def private(user):
    folder = user.write("private/run/manifest.json", "{}").parents[1]
    folder.chmod(0o700)
    return folder


@pytest.fixture
def slow_sbatch(login):
    """The sbatch of the job named in the file `slow` waits, before Slurm has the job, until that file is deleted."""
    folder = STATE / "home/sbench/bin"
    script = f"""
    if [ "$(basename "$PWD")" = "$(cat {login.home}/slow 2>/dev/null)" ]; then
        touch {login.home}/waiting
        while [ -e {login.home}/slow ]; do sleep 0.1; done
    fi
    exec /usr/bin/sbatch "$@"
    """
    program(folder, "sbatch", script)
    yield folder
    (login.home / "slow").unlink(missing_ok=True)
    shutil.rmtree(folder)


def test_fetch_report_and_rm_leave_the_users_files_and_rm_leaves_none_of_ours(laptop, login):
    theirs = {
        "report.md": "my report",
        "reruns/notes.txt": "my notes",
        "stop-2-servers.sh": "my script",
        "code/train.py": "my code",
        "jobs/small/logs/mine.log": "my log",
    }
    secret = {"files": {"token.txt": "hf_" + "a1" * 17}, "setup": ["true"]}
    laptop.cluster(setup=["export SITE_TOKEN=hunter2-hunter2"])
    theirs["recipe.yaml"] = laptop.recipe({"deployment.engine": secret}).read_text()
    folder = laptop.home / "project"
    for name, text in theirs.items():
        if not name.startswith(("jobs/", "code/")):
            laptop.write(f"project/{name}", text)
    laptop.cli(*SUBMIT, "--out=project", "--wait").ok()
    (far,) = (login.home / "work dir/runs").iterdir()
    assert (far / "jobs/small/inventory.json").exists()
    for name in ("code/train.py", "jobs/small/logs/mine.log"):
        laptop.write(f"project/{name}", theirs[name])
    login.write(far / "jobs/small/logs/mine.log", "a namesake on the cluster")
    laptop.write("elsewhere/weights.bin", "my weights")
    (folder / "points/link").symlink_to(laptop.home / "elsewhere")
    laptop.cli("fetch", folder).ok()
    assert "report-2.md" in laptop.cli("report", folder, "--format=md").ok().err

    refused = laptop.run("sh", "-c", 'cd project && slurm-bench rm "" --yes')
    assert refused.code == 2 and (folder / "manifest.json").exists()
    kept = laptop.cli("rm", folder, "--yes", "--on-cluster", "--json").ok().json["kept"]
    assert kept == {str(folder): sorted([*theirs, "points/link"]), str(far): ["jobs/small/logs/mine.log"]}
    assert contents(folder) == theirs and contents(laptop.home / "elsewhere") == {"weights.bin": "my weights"}


@pytest.mark.parametrize("command", ["killed submit", "rerun"])
def test_cancel_ends_the_jobs_that_are_still_being_submitted(laptop, login, slow_sbatch, command):
    laptop.cluster(options=HELD)
    laptop.recipe(sweep=sweep(4))
    if command == "rerun":
        laptop.cli(*SUBMIT, "--out=run").ok()
        laptop.cli("cancel", "run").ok()
    login.write("slow", "small-6" if command == "rerun" else "small-2")
    submitting = laptop.start("slurm-bench", *(("rerun", "run") if command == "rerun" else (*SUBMIT, "--out=run")))
    eventually((login.home / "waiting").exists)
    assert len(queued()) == 1
    if command == "killed submit":  # Its half on the login node lives on.
        os.killpg(submitting.pid, signal.SIGKILL)
    cancelling = laptop.start("slurm-bench", "cancel", "run", "--json")
    eventually(lambda: not queued())
    assert cancelling.poll() is None
    (login.home / "slow").unlink()
    assert {job["state"] for job in finish(cancelling).ok().json["jobs"]} == {"cancelled"} and not queued()
    finish(submitting)
    (far,) = (login.home / "work dir/runs").iterdir()
    assert len(submitted(far)) == (6 if command == "rerun" else 2) and not queued()


def test_a_run_works_from_the_laptop_the_login_node_and_a_colleagues_account(laptop, login, account):
    project = STATE / "home" / f"project-{os.urandom(2).hex()}"
    project.mkdir(0o755)
    shutil.chown(project, "sbench")
    laptop.cluster(options=HELD, workdir=str(project))
    login.cluster(options=HELD, workdir=str(project))
    run = laptop.submit(sweep=sweep(2))
    laptop.cli("cancel", run).ok()

    (listed,) = login.cli("list", "--json").ok().json
    assert (listed["name"], Path(listed["run"]).parent) == (run.name, project / "runs")
    login.cli("rerun", run.name).ok()
    jobs = laptop.cli("status", run, "--json").ok().json["jobs"]
    assert listed["state"] == "cancelled"
    assert [job["id"] for job in jobs if job["state"] == "pending"] == queued() and len(queued()) == 2

    colleague, their_login = account("laptop", "sbench-laptop"), account("login", "sbench-tcsh")
    shutil.copytree(laptop.home / ".ssh", colleague.home / ".ssh")
    shutil.copytree(run, colleague.home / "copy")
    colleague.cluster(ssh={"host": "login", "user": "sbench-tcsh"}, workdir=str(their_login.home))
    refused = colleague.cli("cancel", "copy")
    assert refused.code == 3 and "Slurm still has 2" in refused.err and len(queued()) == 2
    assert "only the user who submitted a job" in refused.err
    assert "Copy the run directory" in their_login.cli("rerun", listed["run"]).err
    assert "You may not read" in their_login.cli("status", private(login) / "run").err

    assert laptop.cli("cancel", run, "--json").ok().json["state"] == "cancelled" and not queued()
    laptop.cli("fetch", run).ok()
    colleague.cli("rerun", "copy").ok()
    assert queued("%u") == ["sbench-tcsh"] * 2 and list(their_login.home.glob("runs/*/jobs"))
    assert colleague.cli("cancel", "copy", "--json").ok().json["state"] == "cancelled" and not queued()


def test_a_killed_submission_is_repeated_by_the_same_command_and_by_no_other(login, slow_sbatch):
    login.cluster(options=HELD)
    login.env["PATH"] = f"{slow_sbatch}:{STATE}/laptop-bin:/usr/bin"
    login.recipe(sweep=sweep(3))
    run = login.home / "slurm-bench/run"
    dying = login.start_python(f"""
import os, signal
replace = os.replace
os.replace = lambda old, new: os.kill(os.getpid(), 9) if new.name == "manifest.json" else replace(old, new)
sb.Cluster.load("site").submit("recipe.yaml", rehearse=True, out={str(run)!r})""")
    assert finish(dying).code and list(run.glob("jobs/*/plan.json")) and not (run / "manifest.json").exists()

    login.write("slow", "small-2")
    submitting = login.start("slurm-bench", *SUBMIT, "--out", run)
    eventually((login.home / "waiting").exists)
    os.killpg(submitting.pid, signal.SIGKILL)
    finish(submitting)
    (login.home / "slow").unlink()
    edited = login.cli(*SUBMIT, "--out", run, "--set=retries=3")
    assert edited.code == 2 and "other settings" in edited.err and len(queued()) == 1
    jobs = login.cli(*SUBMIT, "--out", run).ok().json["jobs"]
    assert [job["id"] for job in jobs] == queued() and len(jobs) == 3
