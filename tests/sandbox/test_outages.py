"""A job outlasts what Slurm outlasts, needs no `flock`, and has a temporary folder of its own."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.helpers.bad_disk import python_with_bad_disk
from tests.helpers.sandbox.containers import seen, submit, use
from tests.helpers.sandbox.rig import (
    NUMBER,
    SOURCE,
    STATE,
    as_the_job_sees,
    assert_nothing_is_left,
    has_current_slurm,
    on_nodes,
    pids_on,
    slurm,
)
from tests.helpers.support import SPLIT, events, eventually, let_the_fault_last, simulate, temporary_folder


@contextlib.contextmanager
def controller_down():
    slurm("scontrol", "shutdown", "slurmctld")
    try:
        eventually(lambda: not any(b"slurmctld" in command_of(pid) for pid in pids_on("login")))
        yield
    finally:
        slurm("/usr/sbin/slurmctld")


def command_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@contextlib.contextmanager
def frozen(node):
    """Its slurmd still answers, as the sandbox's Slurm waits only 15 s for a node."""
    pids = [pid for pid, _ in on_nodes() if str(pid) in pids_on(node)]
    signal_all(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_all(pids, signal.SIGCONT)


@contextlib.contextmanager
def cut_off(node):
    link = ["ip", "-n", f"sbench{NUMBER}-login", "link", "set", f"to-{node}"]
    subprocess.run([*link, "nomaster"], check=True)
    try:
        yield
    finally:
        subprocess.run([*link, "master", "switch"], check=True)


@contextlib.contextmanager
def unwritable(folder):
    folder.chmod(0o555)
    try:
        yield
    finally:
        folder.chmod(0o755)


def wait_until_measuring(run, count):
    """Until the load of the job's point of this number is being sent."""

    def is_measuring():
        started = events(run, "point_started")
        progress = json.loads((run / "jobs/small/progress.json").read_text())
        shown = progress["phase"], progress.get("point")
        return len(started) >= count and shown == ("measuring", started[-1]["point"])

    eventually(lambda: events(run, "point_started"))
    eventually(is_measuring)


@pytest.mark.both_slurms
def test_a_job_outlasts_its_controller_a_silent_node_and_a_failing_disk(login):
    # With this timeout, a command gives up on the controller in 2 s.
    impatient = login.write("slurm.conf", (STATE / "slurm.conf").read_text() + "MessageTimeout=2\n")
    setup = [f"export SLURM_CONF={impatient}", "touch ~/waiting", "until [ -e ~/go ]; do sleep 0.1; done"]
    python = login.program("python", python_with_bad_disk(login.home / "disk-fault"))
    login.cluster(setup=setup, python=str(python))
    load = {"osl": 26, "warmup": 0, "concurrency": [2, 3, 4], "requests": "${{ concurrency }}"}
    run = login.submit(SPLIT, {"deployment.decode.count": 1, "load": load}, simulate("tpot_ms=100"))

    eventually((login.home / "waiting").exists)
    with controller_down():
        login.write("go", "")
        if has_current_slurm():  # The step manager starts steps without the controller.
            eventually(lambda: events(run, "nodes"))
        else:
            eventually(lambda: "Unable to confirm allocation" in (run / "jobs/small/slurm.log").read_text())
    other = eventually(lambda: events(run, "nodes"))[0]["nodes"][1]["name"]
    wait_until_measuring(run, 1)
    with frozen(other):
        let_the_fault_last(16)
    wait_until_measuring(run, 2)
    with cut_off(other):
        let_the_fault_last(3)
    wait_until_measuring(run, 3)
    with unwritable(run / "jobs/small"):
        let_the_fault_last(3)
    (login.home / "disk-fault").write_text("ESTALE")
    eventually((login.home / "disk-fault.seen").exists)
    (login.home / "disk-fault").unlink()

    rows = login.results(run)
    assert len(events(run, "started")) == len(events(run, "servers_starting")) == 1
    assert [other in str(row["disturbances"]) for row in rows[:2]] == [True, True]
    assert max(row["e2e_p99_ms"] for row in rows) < 16_000
    outages = str([event["what"] for event in events(run, "outage")])
    assert f"{other} was silent" in outages and "the disk failed" in outages
    assert_nothing_is_left()


@pytest.mark.both_slurms
@pytest.mark.needs("containers")
def test_jobs_get_homes_of_their_own_without_flock_and_end_their_steps_with_few_calls_to_slurm(login):
    def python(flock_error):
        return str(login.program(f"python-{flock_error}", python_with_bad_disk(login.home / "unused", flock_error)))

    use(login, "pyxis", python=python(524))
    first = submit(login, {"load.osl": 100_000, "deployment.workers.tp": 8})
    eventually(lambda: events(first, "point_started"))
    for name in ("squeue", "scontrol", "scancel"):
        login.program(name, f'[ -z "$SLURM_STEP_ID" ] || echo {name} >>{login.home}/calls; exec /usr/bin/{name} "$@"')
    use(login, "pyxis", python=python(0))
    second = submit(login, {"deployment.workers": {"count": 6, "tp": 1}})
    assert len(login.results(second)) == 1
    assert len({start["env"]["HOME"] for start in seen(login)}) == 7
    calls = (login.home / "calls").read_text().split()
    assert calls.count("scancel") <= 2 and 0 < len(calls) < 12
    login.cli("cancel", first).ok()
    assert_nothing_is_left()


LOCKING_ENGINE = f"""#!/usr/bin/python3
import json, os, socket, sys, tempfile
open(os.path.join(tempfile.gettempdir(), os.environ["LOCK"]), "w")
socket.socket(socket.AF_UNIX).bind(os.path.join(tempfile.gettempdir(), "s" * 68))
sys.path.insert(0, "{SOURCE}")
from slurm_bench.node.simulator.server import main
main([json.dumps(dict(engine="custom", role="worker", gpus=1, host=sys.argv[1], port=sys.argv[2], user_flags=[]))])
"""


@pytest.fixture
def strangers_lock():
    path = Path(f"/tmp/org-model-{os.urandom(4).hex()}.lock")
    path.touch(0o600)
    yield path
    path.unlink()


@pytest.mark.parametrize("victims", ["agent", "agent-and-guard"])
def test_a_job_has_its_own_temporary_folder_and_a_killed_agent_leaves_neither_it_nor_a_secret(
    login, strangers_lock, victims
):
    if victims == "agent":
        login.env["TMPDIR"] = login.write("too-long-for-a-socket/.keep", "").parent
    engine = {
        "kind": "custom",
        "command": [str(login.program("engine", LOCKING_ENGINE)), "{host}", "{port}"],
        "env": {"LOCK": strangers_lock.name},
        "files": {"store.yaml": "password: hunter2-hunter2\n"},
    }
    run = login.submit({"deployment.engine": engine, "load.osl": 100_000}, options=())
    eventually(lambda: events(run, "point_started"))
    folder, secret = temporary_folder(run), (run / "jobs/small/files/worker-0/files/store.yaml").resolve()
    assert secret.is_relative_to("/dev/shm")
    jobs_folder, jobs_secret = as_the_job_sees(folder), as_the_job_sees(secret)
    assert (jobs_folder / strangers_lock.name).exists() and jobs_folder.stat().st_mode & 0o777 == 0o700
    assert "hunter2" in jobs_secret.read_text()

    both = {pid for pid, command in on_nodes() if command.endswith("agent ") and not command.startswith("srun")}
    agent = {pid for pid in both if int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]) in both}
    if victims == "agent":
        # The supervisor would remove the folders too, so it is held until the guard has.
        supervisor = [pid for pid, command in on_nodes() if command.endswith("supervise ")]
        signal_all(supervisor, signal.SIGSTOP)
        signal_all(agent, signal.SIGKILL)
        eventually(lambda: not jobs_folder.exists() and not jobs_secret.parent.exists(), 20)
        signal_all(supervisor, signal.SIGCONT)
    else:
        signal_all(both, signal.SIGSTOP)
        signal_all(both, signal.SIGKILL)
    (point,) = login.cli("wait", run, "--json").json["points"]
    assert (point["error"]["kind"], point["error"].get("blames_node", False)) == ("node_failure", False)
    assert_nothing_is_left()
    assert not folder.exists() and not secret.parent.exists()
