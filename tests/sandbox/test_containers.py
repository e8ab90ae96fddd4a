"""Jobs in real podman and Apptainer, and through a stand-in for pyxis, on Slurm with cgroups."""

import os
import platform
import shutil
import signal
from pathlib import Path

import pytest

from tests.helpers.sandbox import containers
from tests.helpers.sandbox.containers import IMAGE, allow_sudo, containers_left, engine, seen, submit, use
from tests.helpers.sandbox.rig import SOURCE, STATE, assert_nothing_is_left, on_nodes, slurm
from tests.helpers.support import commands_of, events, eventually, need

pytestmark = pytest.mark.needs("containers")

THREE_POINTS = {"load": {"osl": 24, "concurrency": [2, 4, 3]}}


@pytest.fixture
def user(request, account, registry):
    """Of the runtime that the test names. `root-podman` is podman for the user root."""
    runtime = request.param
    made = account("login", "root" if runtime == "root-podman" else "sbench")
    if runtime == "sudo-podman":
        allow_sudo("/usr/bin/podman")
    use(made, runtime.removeprefix("root-"))
    return made


def on(*runtimes):
    return pytest.mark.parametrize("user", runtimes, indirect=True)


def assert_all_is_gone(user, run):
    assert_nothing_is_left()
    assert not containers_left(user, {node["name"] for met in events(run, "nodes") for node in met["nodes"]})


def not_the_users(user):
    paths = (user.home / "slurm-bench").rglob("*")
    return [path for path in paths if path.lstat().st_uid != user.home.stat().st_uid]


def test_slurm_confines_a_job_to_its_cpus_and_gpus(login):
    need((STATE / "cgroup.conf").exists(), "cgroup v1")
    look = f"nproc; cat {STATE}/dev/gpu[0-7] 2>&1 | grep -c 'No such device'"
    assert login.run("srun", "--cpus-per-task=1", "--gres=gpu:3", "sh", "-c", look).ok().out.split() == ["1", "3"]


@on("podman", "root-podman", "sudo-podman", "pyxis")
@pytest.mark.parametrize("fault", ["stall", "crash"])
def test_the_next_server_starts_only_once_the_last_has_gone_with_its_daemon(user, fault):
    env = {"SLURM_BENCH_SIMULATE": f"fault={fault},at=4,once={user.home}/struck"}
    run = submit(user, THREE_POINTS, {"timeouts.stall": 2}, env=env)
    points = user.cli("wait", run, "--json").json["points"]
    kinds = [point["error"] and point["error"]["kind"] for point in points]
    assert kinds == [None, {"stall": "stall", "crash": "server_crash"}[fault], None], points
    assert [start["alone"] for start in seen(user)] == [True, True]
    assert_all_is_gone(user, run)


@on("podman", "apptainer")
def test_a_service_runs_in_the_engines_image_and_ends_with_the_job(user):
    store = {"command": "python3 -m http.server {port} --bind {host} --directory /", "health": "/build"}
    run = submit(user, {"deployment.services.store": store}, env={"STORE": "{store.host}:{store.port}"})
    user.cli("wait", run).ok()
    (log,), (start,) = run.glob("jobs/*/logs/store-0.log"), seen(user)
    assert '"GET /build HTTP/1.1" 200' in log.read_text()  # Only the image has that file.
    argv = commands_of(run)["store-0"]["argv"]
    assert start["env"]["STORE"] == f"{argv[5]}:{argv[3]}"
    assert_all_is_gone(user, run)


def agents():
    """The guard first."""
    return sorted(
        pid for pid, command in on_nodes() if command.endswith(" agent ") and "srun" not in command.split()[0]
    )


def kill(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


STRIKES = {
    "scancel": ("cancelled", lambda job: slurm("scancel", job)),
    "killed-agent": ("node_failure", lambda job: kill(agents()[1:])),
    "killed-agent-and-guard": ("node_failure", lambda job: kill(agents())),
}


@on("podman", "sudo-podman", "pyxis")
@pytest.mark.parametrize("strike", STRIKES)
def test_no_step_container_or_daemon_outlives_a_job_that_is_struck(user, strike):
    kind, do = STRIKES[strike]
    run = submit(user, THREE_POINTS, env={"SLURM_BENCH_SIMULATE": f"fault=stall,at=4,once={user.home}/struck"})
    eventually((user.home / "struck").exists)
    do(events(run, "started", job="small")[0]["job_id"])
    points = user.cli("wait", run, "--json").json["points"]
    assert [point["error"] and point["error"]["kind"] for point in points] == [None, kind, kind]
    assert_all_is_gone(user, run)


@on("pyxis")
def test_no_server_starts_beside_a_step_that_will_not_end(user):
    user.env["PYTHONPATH"] = impatient = shutil.copytree(SOURCE, user.home / "impatient")
    endings = impatient / "slurm_bench/node/agent/teardown.py"
    endings.write_text(endings.read_text().replace("PATIENCE_S = 60", "PATIENCE_S = 2"))
    stuck = 'case $* in *"show step"*) echo "StepId=9.9 State=RUNNING Name=slurm-bench-worker-0"; esac'
    user.program("scontrol", f'[ ! -e {user.home}/struck ] || {stuck}\nexec /usr/bin/scontrol "$@"')
    run = submit(user, THREE_POINTS, env={"SLURM_BENCH_SIMULATE": f"fault=crash,at=4,once={user.home}/struck"})
    points = user.cli("wait", run, "--json").json["points"]
    assert [point["error"] and point["error"]["kind"] for point in points] == [None, "server_crash", "node_failure"]
    assert len(seen(user)) == 1


@on("podman", "sudo-podman", "apptainer")
def test_kernels_can_be_compiled_and_are_kept_for_their_image_alone(user, registry):
    first_build, first_digest = registry.push()
    user.results(run := submit(user))
    user.results(submit(user))
    second_build, _ = registry.push()
    user.results(submit(user))
    user.cli("rerun", run, "*", "--wait").ok()
    starts = seen(user)
    assert [start["build"] for start in starts] == [first_build, first_build, second_build, first_build]
    assert [start["warm"] for start in starts] == [False, True, False, True]
    for start in starts:
        assert start["writes"]["aiter"] and start["writes"]["flashinfer"] and start["prebuilt"], start
        assert not start["stale_lock"]
        assert start["has_tmpdir"]
    (found,) = user.python(f"print(json.dumps(sb.Run.open({str(run)!r}).results()[0].provenance))")["images"].values()
    assert found["digest"] == f"localhost:5000/org/engine@{first_digest}"
    assert not not_the_users(user)


@on("apptainer")
def test_aiters_tables_go_to_the_workers_own_folder_and_not_the_nodes(user):
    user.results(submit(user))
    assert list(user.home.glob("slurm-bench/cache/homes/*/worker-0/scratch/merged.csv"))


@on("podman")
def test_workers_that_start_at_once_each_compile_into_a_home_of_their_own(user):
    held = {"deployment.workers.count": 2, "load.duration": 300, "load.requests": None, "load.rate": 1}
    submit(user, held, sweep={"deployment.engine.env.ROLE": ["a", "b"]})
    eventually(lambda: len(list(user.home.glob("seen-*"))) == 4 and all(map(os.path.getsize, user.home.glob("seen-*"))))
    assert len({start["env"]["HOME"] for start in seen(user)}) == 4


@on("sudo-podman")
def test_root_in_the_container_is_asked_for_and_what_it_writes_is_the_users(user):
    user.env["HF_TOKEN"] = "hunter2-hunter2"
    user.results(submit(user))
    use(user, "sudo-podman", container_root=True, secrets=["HF_TOKEN"])
    run = submit(user, env={"NOTE": "$(id) 'a b' #c"})
    user.results(run)
    plain, root = seen(user)
    assert (plain["uid"], plain["writes"]["image"]) == (user.home.stat().st_uid, False)
    assert (root["uid"], root["writes"]["image"]) == (0, True)
    assert (root["env"]["NOTE"], root["env"]["HF_TOKEN"]) == ("$(id) 'a b' #c", "hunter2-hunter2")
    assert_nothing_is_left()
    assert not not_the_users(user)
    assert not [path for path in run.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@on("podman")
def test_a_site_that_forbids_sudo_is_told_of_in_doctor_and_before_any_gpu_is_held(user):
    use(user, "sudo-podman")
    run = submit(user)
    (point,) = user.cli("wait", run, "--json").json["points"]
    assert "Remove `sudo` from the cluster file" in point["error"]["message"]
    assert not events(run, "started", job="small")
    checks = user.cli("doctor", "--cluster=site", "--json").json["checks"]
    assert [(check["name"], "remove `sudo`" in check["fix"]) for check in checks if check["ok"] is False] == [
        ("sudo", True)
    ]


@on("pyxis")
def test_a_site_that_forbids_root_is_told_of_before_any_gpu_is_held(user):
    use(user, "pyxis", container_root=True)
    refusal = 'case $* in *--container-remap-root*) echo "pyxis: couldn\'t start container"; exit 1; esac'
    user.program("srun", f'{refusal}\nexec /usr/bin/srun "$@"')
    run = submit(user)
    (point,) = user.cli("wait", run, "--json").json["points"]
    assert "remove `container_root`" in point["error"]["message"] and not events(run, "started", job="small")
    assert "remove `container_root`" in user.cli("doctor", "recipe.yaml", "--cluster=site", "--deep").out


@on("pyxis")
def test_a_prefetch_node_of_another_architecture_imports_for_the_gpu_nodes_and_runs_no_container(user):
    other = {"x86_64": "arm64", "aarch64": "amd64"}[platform.machine()]
    types = {"hardware": "other", "hardware_types": {"other": {"vendor": "nvidia", "cpu": other}}}
    use(user, "pyxis", container_root=True, prefetch_options={"nodelist": "n4"}, **types)
    user.cli("prefetch", user.recipe(engine(user), {"deployment.hardware": None}), "--cluster=site").ok()
    (file,) = user.home.glob("slurm-bench/cache/images/**/*.sqsh")
    assert file.parent.name == {"arm64": "aarch64", "amd64": "images"}[other]
    assert "--container-image" not in (user.home / "bin/srun-calls").read_text()


LOGIN = {"PYTHONSTARTUP": "/x", "NCCL_ALGO": "Tree", "ROCM_PATH": "/opt/old", "XDG_RUNTIME_DIR": "/run/user/none"}
RELIED_ON = {"https_proxy": "http://proxy:3128", "no_proxy": "localhost", "HF_TOKEN": "hunter2-hunter2"}


@on("pyxis")
def test_under_pyxis_only_proxies_tokens_and_what_env_names_come_from_the_login_shell(user, registry):
    _, digest = registry.push()
    user.env |= LOGIN | RELIED_ON
    user.results(submit(user, {"deployment.workers.tp": 2}, env={"NCCL_DEBUG": "WARN"}))
    (env,) = [start["env"] for start in seen(user)]
    assert env.pop("XDG_RUNTIME_DIR") == env["TMPDIR"]
    assert not {*LOGIN, "PYTHONPATH"} & set(env) and RELIED_ON.items() <= env.items()
    assert (env["NCCL_DEBUG"], env["ROCR_VISIBLE_DEVICES"], "CUDA_VISIBLE_DEVICES" in env) == ("WARN", "0,1", False)
    assert (user.home / "imports").read_text() == f"docker://localhost:5000#org/engine:{digest} gpus=\n"


def test_without_a_container_the_result_records_what_the_login_shell_gave(login):
    login.env |= LOGIN | {"VLLM_OTHER_TOKEN": "hunter2-hunter2"}
    run = login.submit(containers.engine(login, ROCM_PATH="/opt/new"), options=())
    login.results(run)
    recorded = login.python(f"print(json.dumps(sb.Run.open({str(run)!r}).results()[0].provenance))")["inherited_env"]
    assert recorded == {"NCCL_ALGO": "Tree", "PYTHONPATH": str(login.env["PYTHONPATH"]), "VLLM_OTHER_TOKEN": "[secret]"}


@on("pyxis")
def test_a_rerun_refuses_an_image_file_that_was_replaced_and_takes_a_copy(user):
    file = user.write("engine.sqsh", "first")
    user.results(run := submit(user, {"deployment.engine.image": str(file)}))
    file.write_text("other")
    refused = user.cli("rerun", run, "*")
    assert refused.code == 3 and "no longer the one" in refused.err and not slurm("squeue", "--noheader")
    file.write_text("first")
    user.cli("rerun", run, "*", "--wait").ok()


@on("pyxis")
def test_a_point_is_not_reused_once_its_image_file_is_another(user):
    file = user.write("engine.sqsh", "first")
    changes = {"deployment.engine.image": str(file)}
    user.results(run := submit(user, changes))

    def again():
        recipe = user.recipe(engine(user), {"deployment.hardware": None}, changes)
        done = user.cli("submit", recipe, "--cluster=site", "--reuse", run, "--wait", "--json").ok()
        return done.json["run"], done.json["points"][0]["reused"]

    assert again()[1]
    file.write_text("other")
    later, reused = again()
    assert not reused and [line["path"] for line in user.cli("diff", run, later, "--json").json] == [
        f"images.{file}.id"
    ]


@on("podman")
def test_the_gpu_nodes_download_no_image_and_a_second_submit_needs_no_prefetch(user, registry):
    use(user, "podman", options={"nodelist": "n2"}, prefetch_options={"nodelist": "n4"})
    before = registry.pulls()
    first = user.cli("wait", submit(user), "--json").ok().json
    second = user.cli("wait", submit(user), "--json").ok().json
    assert [host for host, pulls in registry.pulls().items() if pulls > before[host]] == ["n4"]
    assert ([job["state"] for job in first["prefetch"]], second["prefetch"]) == (["succeeded"], [])
    assert IMAGE.partition(":latest")[0] in user.cli("prefetch", "recipe.yaml", "--cluster=site").ok().out


def build_own(user, base, text, *where):
    """Build an image under the registry's tag, on the login node or with `where` on a node."""
    user.write("own/build", text)
    user.write("own/Containerfile", f"FROM {base}\nCOPY build /build\n")
    user.run(*where, "podman", "build", "--quiet", "--tag", IMAGE, "own").ok()


@on("podman")
def test_the_users_own_image_runs_in_place_of_the_pin_and_an_old_copy_of_the_registrys_does_not(user, registry):
    use(user, "podman", options={"nodelist": "n2"}, prefetch_on="none")
    on_the_node = ("srun", "--nodelist=n2")
    user.run(*on_the_node, "podman", "pull", IMAGE).ok()
    newer, digest = registry.push()
    base = f"localhost:5000/org/engine@{digest}"
    user.cli("wait", pulled := submit(user)).ok()

    build_own(user, base, "on the node", *on_the_node)
    (row,) = user.results(built := submit(user))
    assert "built or loaded on the cluster" in str(row["warnings"])
    user.cli("rerun", pulled, "*", "--wait").ok()
    build_own(user, base, "rebuilt", *on_the_node)
    user.cli("rerun", built, "*", "--wait").ok()

    def reusing(run):
        done = user.cli("submit", "recipe.yaml", "--cluster=site", "--reuse", run, "--json").ok()
        assert "Not reused" in done.err
        return done.json["run"]

    use(user, "podman", options={"nodelist": "n2", "begin": "now+1hour"}, prefetch_on="none")
    user.cli("cancel", reusing(pulled))
    use(user, "podman", options={"nodelist": "n3"}, prefetch_on="none")
    build_own(user, base, "on the login node")
    user.cli("wait", copied := reusing(built)).ok()

    assert [start["build"] for start in seen(user)] == [newer, "on the node", newer, "on the node", "on the login node"]
    recorded = [next(iter(events(run, "images")[0]["images"].values())) for run in (pulled, built, Path(copied))]
    assert [found["digest"] for found in recorded] == [base, None, None]
    assert [found["own_tag"] for found in recorded] == [None, IMAGE, IMAGE]
    assert len({found["id"] for found in recorded}) == 3
