"""Patches and shells in real containers, profilers' programs, large data sets over SSH, and a held allocation."""

import json
import re
from pathlib import Path

import pytest

from tests.helpers.sandbox.containers import allow_sudo, containers_left, engine, seen, submit, use
from tests.helpers.sandbox.rig import ENDLESS, SOURCE, assert_nothing_is_left, finish
from tests.helpers.support import SPLIT, events, eventually, in_terminal

pytestmark = pytest.mark.needs("containers")


@pytest.fixture
def user(request, account, registry):
    made = account("login", "sbench")
    if request.param == "sudo-podman":
        allow_sudo("/usr/bin/podman")
    use(made, request.param)
    return made


def on(*runtimes):
    return pytest.mark.parametrize("user", runtimes, indirect=True)


@on("podman", "apptainer")
def test_a_patched_and_a_stock_variant_each_run_their_own_code_with_their_own_kernels(user):
    user.write("patch/version", "patched")
    patch = {
        "mounts": "~/patch:/opt/packages:ro",
        "setup": "export VERSION=$(cat /opt/packages/version)",
        "wrapper": "env WRAPPED=1",
    }
    run = submit(user, variants={"patched": {"deployment.engine": patch}, "stock": {}}, pack=True)
    assert len(user.results(run)) == 2
    found = [(start["env"].get("VERSION"), start["env"].get("WRAPPED"), start["warm"]) for start in seen(user)]
    assert found == [("patched", "1", False), (None, None, False)]


@on("podman", "sudo-podman", "pyxis", "apptainer")
def test_a_shell_finds_the_live_worker_and_after_its_crash_a_container_like_it(user):
    changes = {"deployment.engine.setup": "export FROM_SETUP=1", "load.osl": 100_000}
    recipe = user.recipe(engine(user, NOTE="a 'b'"), {"deployment.hardware": None}, changes)
    run = Path(user.cli("submit", recipe, "--cluster=site", "--json", "--hold-on-failure=5m").ok().json["run"])
    eventually(lambda: events(run, "point_started"))
    (start,) = seen(user)
    look = 'echo "$NOTE|$FROM_SETUP|$HOME|$(cat /build 2>/dev/null)"'
    expected = f"a 'b'|1|{start['env']['HOME']}|{start['build'] or ''}\n"
    crash = f"{look}; pkill -KILL -f '^/usr/bin/python3 {user.home}/bin/engine'; exit 3"
    live = user.cli("shell", run, "worker-0", "--", "sh", "-c", crash)
    assert live.out == expected and "has ended" not in live.err
    held = eventually(lambda: (now := user.cli("status", run, "--json").json)["jobs"][0]["shell"] and now)
    assert held["points"][0]["error"]["kind"] == "server_crash"
    after = user.run(*held["jobs"][0]["shell"].split(), "--", "sh", "-c", f"{look}; exit 4")
    assert (after.code, after.out) == (4, expected), after.err
    user.cli("cancel", run).ok()
    assert_nothing_is_left()
    assert not containers_left(user, [node["name"] for node in events(run, "nodes")[0]["nodes"]])


@pytest.mark.current_slurm
def test_over_ssh_a_shell_has_a_terminal_on_the_workers_node(laptop, login):
    run = laptop.submit(SPLIT, ENDLESS, {"deployment.decode.env.NOTE": "it's $here"})
    (far,) = (login.home / "work dir/runs").iterdir()
    eventually(lambda: events(far, "point_started"))
    node = next(one["node"] for one in events(far, "worker_launched") if one["process"] == "decode-1")
    done = laptop.cli("shell", run, "decode-1", "--", "sh", "-c", 'echo "$NOTE"; hostname >&2; exit 3')
    assert (done.code, done.out.splitlines()[-1]) == (3, "it's $here") and f"{node}\n" in done.err
    typed = [("$ ", "tty; hostname\n"), ("/dev/pts/", "sh -c 'echo $((6 * 7)); exec sleep 600'\n")]
    typed += [("42", "\x03"), ("$ ", "exit 6\n")]
    code, screen = in_terminal(laptop.command("slurm-bench", "shell", run, "decode-1"), typed)
    assert code == 6 and f"{node}\r\n" in screen, screen


def test_a_large_data_set_is_sent_once_and_rm_touches_the_clusters_copy_only_when_told(laptop, login):
    laptop.write("asks.jsonl", "".join(json.dumps({"prompt": f"{n} " * 500}) + "\n" for n in range(8000)))
    recipe = laptop.recipe({"load.isl": None, "load.prompts": "asks.jsonl"})
    submits = [laptop.cli("submit", recipe, "--cluster=site", "--rehearse", "--wait", "--json").ok() for _ in range(2)]
    assert ["Sending a data set" in done.err for done in submits] == [True, False]
    (cached,) = (login.home / "work dir/cache/inputs").glob("*.jsonl")
    assert cached.stat().st_size > 16 << 20 and cached.stat().st_nlink == 3
    first, second = (done.json["run"] for done in submits)
    assert laptop.cli("rm", first, "--yes", "--json").ok().json == {"removed": [first]}
    assert len(laptop.cli("rm", second, "--yes", "--on-cluster", "--json").ok().json["removed"]) == 2
    assert [path.name.rpartition("-")[0] for path in (login.home / "work dir/runs").iterdir()] == [Path(first).name]


ROCPROF = """#!/usr/bin/python3
import os, subprocess, sys, time
if sys.argv[1] == "--version":
    sys.exit(print("version: 1.0.0"))
subprocess.call(sys.argv[sys.argv.index("--") + 1:])
time.sleep(2)
with open(f"{sys.argv[sys.argv.index('--output-directory') + 1]}/{os.getpid()}_kernel_trace.csv", "w") as file:
    file.write("Kernel_Name,Start_Timestamp,End_Timestamp\\ngemm,0,3000000\\n")
"""
SGLANG = f"""
import json, sys
sys.path.append("{SOURCE}")
from slurm_bench.node.simulator.server import main
flags = [word[2:] for word in sys.argv if word.startswith("--")]
main([json.dumps(dict(engine="sglang", role="worker", gpus=1, user_flags=flags)), *sys.argv[1:]])
"""


def test_a_profiler_that_writes_as_the_worker_ends_gets_its_time_and_doctor_finds_it_missing(laptop, login):
    login.write("sglang/launch_server.py", SGLANG)
    env = {"PATH": f"{login.home}/bin:/usr/bin:/bin", "PYTHONPATH": str(login.home)}
    changes = {"deployment.engine": {"kind": "sglang", "env": env}, "load": {"osl": 48, "concurrency": [2, 3]}}
    recipe = laptop.recipe(changes, profile="rocprof")

    def check():
        checks = laptop.cli("doctor", recipe, "--cluster=site", "--deep", "--json").json["checks"]
        return next(check for check in checks if check["name"].startswith("rocprofv3"))

    assert (missing := check())["ok"] is False and "rocprofv3" in missing["detail"]
    login.program("rocprofv3", ROCPROF)
    assert check()["ok"]
    run = Path(laptop.cli("submit", recipe, "--cluster=site", "--json").ok().json["run"])
    assert [row["profile"]["roles"][0]["total_ms"] for row in laptop.results(run)] == [3, 3]
    assert not list(run.rglob("*_kernel_trace.csv"))
    laptop.cli("fetch", run, "--large").ok()
    assert len(list(run.glob("points/*/attempt-1/traces/worker-0/*_kernel_trace.csv"))) == 2
    assert_nothing_is_left()


HERE = "slurm-bench submit recipe.yaml --cluster=site --here --json"


@pytest.mark.both_slurms
def test_here_runs_in_the_held_allocation_and_leaves_it_to_its_owner(login):
    hangs = {**ENDLESS, "deployment.decode.env.NOTE": "This variable gives the variant a job of its own."}
    login.recipe(SPLIT, variants={"one": {}, "two": {"deployment.decode.count": 1}, "hangs": hangs}, fail_fast=True)
    script = f"""
        {HERE} --rehearse --out=run >/dev/null
        timeout 60 sh -c 'until grep -qs point_started slurm-bench/runs/*/jobs/hangs/events.jsonl; do sleep 1; done'
        slurm-bench shell run hangs/decode-1 -- hostname >node
        slurm-bench cancel run --json
        squeue --noheader --format=%T >queue
        {HERE} 2>refusal
    """
    done = finish(login.start("salloc", "--nodes=3", "sh", "-c", script))
    assert [job["state"] for job in done.json["jobs"]] == ["succeeded", "succeeded", "cancelled"], done.err
    assert {job["id"] for job in done.json["jobs"]} == set(re.findall(r"Granted job allocation (\d+)", done.err))
    said = {name: (login.home / name).read_text() for name in ("node", "queue", "refusal")}
    assert re.fullmatch(r"n\d\n", said["node"]) and said["queue"] == "RUNNING\n"
    assert "needs 3 nodes with 8 GPUs each" in said["refusal"] and "has 3 with 0" in said["refusal"]
    assert "this shell is in none" in login.run(*HERE.split()).err
    assert_nothing_is_left()


@pytest.mark.both_slurms
def test_here_gives_a_worker_the_allocations_gpus_and_its_end_cancels_what_is_left(login):
    login.recipe(engine(login), {"deployment.workers.tp": 2, "load.osl": 100_000})
    script = f"{HERE} --out=run && until ls seen-* >/dev/null 2>&1; do sleep 0.2; done"
    finish(login.start("salloc", "--gres=gpu:mi355x:2", "--cpus-per-task=2", "sh", "-c", script)).ok()
    assert seen(login)[0]["env"]["ROCR_VISIBLE_DEVICES"] == "0,1"
    assert login.cli("wait", "run", "--json").json["state"] == "cancelled"
    assert_nothing_is_left()
