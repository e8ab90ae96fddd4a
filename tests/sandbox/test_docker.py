"""Jobs in a real Docker, whose daemon runs outside the job on one node."""

import os
import re
import resource
import signal

import pytest

from slurm_bench.node.agent.teardown import send_signal
from tests.helpers.sandbox.containers import IMAGE, Docker, seen, submit, use
from tests.helpers.sandbox.rig import on_nodes, slurm
from tests.helpers.support import events, eventually

pytestmark = pytest.mark.needs("containers")

THREE_POINTS = {"load": {"osl": 24, "concurrency": [2, 4, 3]}}


@pytest.fixture(scope="module")
def docker(sandbox):
    running = Docker()
    yield running
    running.stop()


@pytest.fixture
def user(account, registry, docker):
    made = account("login", "sbench")
    made.program("docker", f'[ "$(hostname)" = {Docker.NODE} ] || exit 1\nexec {docker.client} "$@"')
    return made


def use_docker(user, **settings):
    # Inside a container or a virtual machine, even root may be unable to raise these limits.
    limits = {"memlock": resource.RLIMIT_MEMLOCK, "nofile": resource.RLIMIT_NOFILE}
    lowered = [f"--ulimit={name}={resource.getrlimit(limit)[1]}" for name, limit in limits.items()]
    use(user, "docker", options={"nodelist": Docker.NODE}, runtime_args=lowered, **settings)


def assert_all_is_gone(docker):
    eventually(lambda: not slurm("squeue", "--noheader"))
    eventually(lambda: not docker.leftovers(), 20)


def test_a_worker_has_the_nodes_pids_and_its_daemon_is_gone_before_the_next_starts(user, docker):
    use_docker(user)
    run = submit(user, THREE_POINTS, env={"SLURM_BENCH_SIMULATE": f"fault=crash,at=4,once={user.home}/struck"})
    done = user.cli("wait", run, "--json").json
    assert [point["error"] and point["error"]["kind"] for point in done["points"]] == [None, "server_crash", None], done
    assert [start["alone"] for start in seen(user)] == [True, True]
    assert {start["pid_namespace"] for start in seen(user)} == {os.readlink("/proc/self/ns/pid")}
    assert list(run.glob("jobs/prefetch*/logs/trial.log"))
    assert_all_is_gone(docker)


def start_stalled(user):
    run = submit(user, THREE_POINTS, env={"SLURM_BENCH_SIMULATE": f"fault=stall,at=4,once={user.home}/struck"})
    eventually((user.home / "struck").exists)
    return run


def test_a_shell_enters_a_container_of_root_and_nothing_outlives_a_cancel(user, docker):
    use_docker(user, container_root=True, prefetch_on="none")
    run = start_stalled(user)
    assert (
        user.cli("shell", run, "worker-0", "--", "sh", "-c", "id -u; cat /build").out == f"0\n{seen(user)[0]['build']}"
    )
    slurm("scancel", events(run, "started", job="small")[0]["job_id"])
    assert_all_is_gone(docker)


def test_a_container_ends_by_itself_when_all_of_its_job_is_killed(user, docker):
    use_docker(user, prefetch_on="none")
    start_stalled(user)
    in_job = [pid for pid, command in on_nodes() if re.search(r"\S/docker .* run | (agent|supervise) $", command)]
    assert len(in_job) >= 4  # Docker's client, the agent, its guard and the supervisor.
    for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none is left to remove the container.
        send_signal(in_job, number)
    assert_all_is_gone(docker)


@pytest.mark.current_slurm
def test_the_temporary_folder_and_a_file_with_a_secret_reach_the_container(only_current_slurm, user):
    """The job's /tmp and /dev/shm are private, and the daemon sees neither."""
    use_docker(user, prefetch_on="none")
    patch = {"deployment.engine.files": {"store.yaml": "password: hunter2-hunter2"}}
    patch["deployment.engine.setup"] = [f"cp {{files}}/store.yaml {user.home}/copy"]
    user.results(submit(user, patch))
    (start,) = seen(user)
    assert start["has_tmpdir"]
    assert start["env"]["TMPDIR"].startswith("/var/tmp/")
    assert (user.home / "copy").read_text() == "password: hunter2-hunter2"


def test_a_loaded_image_runs_though_the_run_is_pinned_to_a_digest_that_the_node_lacks(user, docker, registry):
    use_docker(user, prefetch_on="none")
    build, _ = registry.push()
    for command in (["pull", IMAGE], ["save", "-o", "image.tar", IMAGE], ["rmi", IMAGE], ["load", "-i", "image.tar"]):
        docker.run(*command).ok()
    registry.push()
    pulls = registry.pulls()
    try:
        user.results(submit(user))
    finally:
        docker.run("rmi", IMAGE)
    assert (seen(user)[0]["build"], registry.pulls()) == (build, pulls)
