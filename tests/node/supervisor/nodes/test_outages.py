"""Locks without `flock`, Slurm's answers, and a disk that fails or hangs."""

import errno
import fcntl
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import slurm_bench as sb
from slurm_bench.common import disk, locks, slurm
from slurm_bench.contract.agents import Leftovers
from slurm_bench.node.agent import private_folders, teardown
from slurm_bench.node.supervisor.nodes.outages import Outages
from tests.helpers.bad_disk import python_with_bad_disk
from tests.helpers.support import bench, events, eventually, processes_in, program, simulate, temporary_folder


@pytest.fixture(params=[0, 524], ids=["flock-is-local", "flock-fails"])
def without_flock(request, monkeypatch):
    def flock(descriptor, how):
        if request.param:
            raise OSError(request.param, "Unknown error 524")

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Makes a stand-in for one of Slurm's commands."""
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return lambda name, text: program(tmp_path / "bin", name, text)


def test_a_lock_has_one_holder_at_a_time_without_flock(tmp_path, without_flock):
    (count := tmp_path / "count").write_text("0")

    def add(_):
        with locks.locked(tmp_path / "lock"):
            before = int(count.read_text())
            os.sched_yield()  # Without the lock, another thread would now read the same count.
            count.write_text(str(before + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(20)))
    assert count.read_text() == "20" and not list(tmp_path.glob("lock.claim*"))


def test_the_claim_of_a_killed_process_is_taken_over(tmp_path, without_flock):
    code = "import os, pathlib, slurm_bench.common.locks as l; l.claim(pathlib.Path('lock')); os._exit(0)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert list(tmp_path.glob("lock.claim/*"))
    assert [locks.claim(tmp_path / "lock") for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("silent_s", "squeue", "is_free"),
    [
        (1, "echo FAILED", False),
        (60, "echo RUNNING", False),
        (60, "echo 'Unable to contact slurm controller' >&2; exit 1", False),
        (60, "echo FAILED", True),
        (60, "echo 'Invalid job id specified' >&2; exit 1", True),
        (1000, "exit 1", True),
    ],
)
def test_a_claim_from_another_node_lasts_until_its_job_is_known_to_have_ended(
    tmp_path, commands, silent_s, squeue, is_free
):
    commands("squeue", squeue)
    (tmp_path / "lock.claim").mkdir()
    (holder := tmp_path / "lock.claim/holder").write_text(json.dumps({"host": "n2", "pid": 1, "job": "7"}))
    os.utime(holder, (time.time() - silent_s,) * 2)
    assert locks.claim(tmp_path / "lock") == is_free


def test_all_steps_of_a_node_are_cancelled_with_one_call_once_the_controller_answers(tmp_path, commands):
    down = "[ -e asked ] || { touch asked; echo 'Unable to contact slurm controller' >&2; exit 1; }"
    workers = 'for n in $(seq 11); do echo "StepId=7.$n Tasks=1 Name=worker-$n Network=(null)"; done'
    commands("scontrol", f"{down}\necho StepId=7.99 Tasks=1 Name=other; [ -e calls ] || {workers}")
    commands("scancel", 'echo "$@" >>calls')
    assert teardown.clear(Leftovers(steps=[f"worker-{n}" for n in range(1, 12)])) is None
    (call,) = (tmp_path / "calls").read_text().splitlines()
    assert call.split()[2:] == [f"7.{n}" for n in range(1, 12)]


def test_a_folder_that_is_a_link_or_open_to_others_is_neither_used_nor_removed(tmp_path):
    (target := tmp_path / "target").mkdir(0o700)
    (link := tmp_path / "link").symlink_to(target)
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    assert [private_folders.make(str(path)) for path in (link, shared)] == [False, False]
    private_folders.remove([str(link), str(shared)])
    assert link.exists() and shared.exists()


@pytest.mark.parametrize(
    ("reason", "is_tried_again"),
    [
        ("Unable to contact slurm controller (connect failure)", True),
        ("Memory required by task is not available", True),
        ("Access/permission denied", False),
    ],
)
def test_a_step_is_tried_again_while_the_controller_is_down_or_has_not_heard_from_the_node(reason, is_tried_again):
    assert slurm.step_never_started([f"srun: error: Unable to create step for job 2: {reason}"]) == is_tried_again


def test_time_limits_do_not_run_during_an_outage():
    outages = Outages()
    outages.begin("n2", "n2 was silent")
    before = outages.working_s()
    eventually(lambda: outages.awake_s() > before + 0.01)
    assert outages.working_s() == before


def test_only_an_error_that_may_pass_is_tried_again():
    errors = [errno.ENOENT, errno.ESTALE, errno.EIO]

    def work():
        raise OSError(errors.pop(), "failed")

    with pytest.raises(FileNotFoundError):
        disk.retrying(work)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["EIO", "hang"])
def test_a_disk_that_stays_broken_ends_the_job_and_blames_no_node(tmp_path, fault):
    python = program(tmp_path / "bin", "python", python_with_bad_disk(tmp_path / "fault"))
    cluster = sb.Cluster.load("local").with_(python=str(python), env={disk.PATIENCE_VARIABLE: "1"})
    run = cluster.submit(bench({"load.osl": 100_000}), rehearse=True)
    eventually(lambda: events(run.path, "point_started"))
    (tmp_path / "fault").write_text(fault)
    error = run.wait(60, progress=False).points[0].error
    assert (error["kind"], error.get("blames_node", False)) == ("disk_failure", False)
    eventually(lambda: not processes_in(run.path), 10)
    assert not temporary_folder(run.path).exists()


@pytest.mark.slow
def test_a_point_that_stalls_after_an_outage_is_measured_again_on_new_servers(tmp_path):
    python = program(tmp_path / "bin", "python", python_with_bad_disk(tmp_path / "fault"))
    recipe = bench(simulate("fault=stall,at=2,once"), {"load.osl": 24, "timeouts.stall": 3})
    run = sb.Cluster.load("local").with_(python=str(python)).submit(recipe, rehearse=True)
    eventually((run.path / "simulated-fault").exists)
    (tmp_path / "fault").write_text("EIO")
    eventually((tmp_path / "fault.seen").exists)
    (tmp_path / "fault").unlink()
    assert run.wait(60, progress=False).state == "succeeded"
    assert len(events(run.path, "servers_starting")) == 2
    assert "Measured again after an outage: the disk failed" in str(run.results()[0].warnings)
