"""`init`, `doctor` and `serve`, from the laptop."""

import json
import os
import signal
import subprocess

import pytest

from tests.helpers.sandbox.rig import NUMBER, assert_nothing_is_left, finish, slurm
from tests.helpers.support import SPLIT, events, eventually, simulate


def verdicts(done):
    return {check["name"]: check for check in done.json["checks"]}


@pytest.mark.both_slurms
def test_init_writes_a_cluster_file_that_runs_a_job(laptop, login):
    done = laptop.cli("init", "site", "--ssh=sbench@login", f"--workdir={login.home}", "--force", "--json").ok()
    wanted = {"partition": "gpu", "hardware": "mi355x", "gpus_per_node": 8}
    assert wanted.items() <= done.json["cluster"].items()
    assert laptop.cli("init", "site", "--ssh=sbench@login").code == 2
    laptop.results(laptop.submit())


def test_doctor_passes_a_good_cluster_and_what_it_cannot_reach_is_not_a_failure(laptop):
    checks = verdicts(laptop.cli("doctor", laptop.recipe(SPLIT), "--cluster=site", "--json").ok())
    assert checks.pop("model org/model")["ok"] is None
    assert {name for name, check in checks.items() if check["ok"]} == {
        "ssh",
        "rsync",
        "slurm",
        "workdir",
        "python",
        "partition",
        "size of small",
        "sglang-router",
    }
    assert not slurm("squeue", "--noheader")


def test_doctor_gives_each_failure_its_fix(laptop):
    laptop.cluster(workdir="/usr/slurm-bench", runtime="pyxis", secrets=["HF_TOKEN"], python="/no/python")
    recipe = laptop.recipe(SPLIT, {"deployment.decode.count": 9, "deployment.model": "/no/model"})
    done = laptop.cli("doctor", recipe, "--cluster=site", "--json")
    failed = {name: check["fix"] for name, check in verdicts(done).items() if check["ok"] is False}
    assert done.code == 1 and all(failed.values())
    assert set(failed) == {"workdir", "python", "runtime", "secret HF_TOKEN", "size of small", "model /no/model"}


PARSER = """
class ServerArgs:
    def add_cli_args(parser):
        for flag in "model-path served-model-name host port tp-size nccl-port api-key".split():
            parser.add_argument("--" + flag)
        parser.add_argument("--enable-metrics", action="store_true")
"""


def test_doctor_deep_finds_a_flag_that_the_engine_lacks_in_one_job(laptop, login):
    login.write("engine/sglang/srt/server_args.py", PARSER)
    laptop.cluster(env={"PYTHONPATH": str(login.home / "engine")}, fabric="auto")
    variants = {"good": {}, "stale": {"deployment.engine.args.enable-flashinfer-mla": True}}
    recipe = laptop.recipe({"deployment.engine.kind": "sglang", "deployment.workers.tp": 4}, variants=variants)
    checks = verdicts(laptop.cli("doctor", recipe, "--cluster=site", "--deep", "--json"))
    names = ("shared disk", "GPUs", "fabric", "flags of good-worker", "flags of stale-worker")
    assert [checks[name]["ok"] for name in names] == [True, True, None, True, False]
    assert "--enable-flashinfer-mla" in checks["flags of stale-worker"]["detail"]
    assert_nothing_is_left()


def test_an_endpoint_chats_and_measures_through_the_tunnel_and_leaving_frees_the_nodes(laptop):
    url, answer, states, run = laptop.python(f"""
deployment = sb.Benchmark.from_yaml({str(laptop.recipe(SPLIT))!r}).deployment
with sb.Cluster.load("site").serve(deployment, rehearse=True) as endpoint:
    answer = endpoint.chat("Hello", max_tokens=3)
    rows = endpoint.measure(sb.Load(isl=64, osl=4, concurrency=[1, 2])) + endpoint.measure(sb.Load(isl=64, osl=4))
print(json.dumps([endpoint.url, answer, [(row.state, row.attempt) for row in rows], endpoint.run.name]))""")
    assert url.startswith("http://127.0.0.1:") and len(answer.split()) == 3
    assert states == [["succeeded", 1], ["succeeded", 1], ["succeeded", 2]]
    assert len(events(laptop.home / "runs" / run, "servers_starting")) == 1
    assert_nothing_is_left()


def test_serve_listens_on_loopback_only_and_ends_with_its_terminal(laptop):
    serving = laptop.start("slurm-bench", "serve", laptop.recipe(), "--cluster=site", "--rehearse", "--json")
    url = json.loads(serving.stdout.readline())["url"]
    listening = subprocess.check_output(["ss", f"--net=sbench{NUMBER}-laptop", "-Hltn"], text=True)
    assert [f"http://{row.split()[3]}" for row in listening.splitlines()] == [url]
    os.killpg(serving.pid, signal.SIGHUP)
    assert "Freeing the GPUs" in finish(serving).err
    assert_nothing_is_left()


def test_idle_servers_stop_even_if_the_laptop_is_gone(laptop, login):
    serving = laptop.start("slurm-bench", "serve", laptop.recipe(), "--cluster=site", "--rehearse", "--idle=5s")
    assert any("/v1" in line for line in serving.stdout)
    laptop.stop()
    (run,) = (login.home / "work dir/runs").iterdir()
    eventually(lambda: events(run, "idle"))
    assert_nothing_is_left()


def test_a_deployment_that_does_not_come_up_says_why(laptop):
    done = laptop.cli("serve", laptop.recipe(simulate("fault=oom")), "--cluster=site", "--rehearse")
    assert done.code == 1 and "out of memory" in done.err
