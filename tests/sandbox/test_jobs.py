"""Whole benchmarks on real Slurm, as a user who is not root."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from tests.helpers.sandbox.rig import HANGS_AT_4, SHORT, assert_nothing_is_left, finish, slurm
from tests.helpers.support import ENVS, ROOT, SPLIT, events, eventually, simulate, tool

DEP8 = {"count": 1, "tp": 1, "dp": 8, "ep": 8, "moe": "mori"}
EXAMPLES = {
    "single-node": {"deployment.workers.tp": 2, "load.concurrency": [1, 4, 16]},
    "disaggregated": {
        **SPLIT,
        "load.concurrency": [4, 16],
        "variants": {"tp8": {}, "dep8": {"deployment": {"prefill": DEP8, "decode": DEP8}}},
    },
}


@pytest.mark.parametrize("way", ["cli", pytest.param("python", marks=pytest.mark.current_slurm)])
@pytest.mark.parametrize(("example", "points", "nodes"), [("single-node", 3, [1]), ("disaggregated", 4, [2, 3])])
def test_an_example_rehearses_with_one_server_start_for_each_deployment(login, example, points, nodes, way):
    login.recipe(EXAMPLES[example])
    if way == "cli":
        status = login.cli("submit", "recipe.yaml", "--cluster=site", "--rehearse", "--wait", "--json").ok().json
    else:
        status = login.python(
            "run = sb.Cluster.load('site').submit(sb.Benchmark.from_yaml('recipe.yaml'), rehearse=True)\n"
            "print(json.dumps(run.wait().to_dict()))"
        )
    run = Path(status["run"])
    assert [point["state"] for point in status["points"]] == ["succeeded"] * points
    assert len(events(run, "servers_starting")) == len(nodes)
    assert sorted(len({node["address"] for node in met["nodes"]}) for met in events(run, "nodes")) == nodes
    assert not [path for path in (run, *run.rglob("*")) if path.stat().st_mode & 0o022 or path.owner() != "sbench"]
    assert_nothing_is_left()


@pytest.mark.parametrize(
    ("file", "more"), [("master.yaml", "--models=models.yaml"), ("overrides.yaml", "--replace-dynamo")]
)
def test_an_imported_disaggregated_recipe_rehearses(login, file, more):
    for path in (ROOT / "tests/interop/inputs").iterdir():
        login.write(path.name, path.read_text())
    written = login.cli("import", file, more, "--out=imported", "--json").ok().json["recipes"]
    recipe = next(path for path in written if "prefill:" in (login.home / path).read_text())
    run = login.cli("submit", recipe, "--cluster=site", "--rehearse", "--json", *SHORT).ok().json["run"]
    assert all({"prefill-0", "decode-0"} <= set(row["requests_by_rank"]) for row in login.results(run))


@pytest.mark.needs("model")
def test_a_real_model_is_measured_and_lm_eval_scores_the_same_servers(login):
    tool("hf/.has-model")
    path = f"{tool('model/bin/lm_eval').parent}:/usr/bin:/bin"
    env = {"PATH": path, "HF_HUB_CACHE": str(ENVS / "hf/hub"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    login.cluster(env=env)
    questions = [("What is the capital of France?", "Paris"), ("What is the capital of Atlantis?", "Qxzzy")]
    data = login.write("tasks/q.jsonl", "".join(f'{{"q": "{q}", "a": "{a}"}}\n' for q, a in questions))
    login.write("tasks/capitals.yaml", TASK % data)
    accuracy = (
        f"--set=accuracy={{task: capitals, min: 0.9, include_path: {data.parent}, max_tokens: 16, concurrency: 1}}"
    )
    done = login.cli(
        "submit", "smollm2-cpu", "--cluster=site", "--set=load.concurrency=1", accuracy, "--wait", "--json"
    )
    run = Path(done.json["run"])
    (row,) = login.cli("results", run, "--json").json
    assert (done.code, row["state"], row["error"]["kind"]) == (1, "invalid", "accuracy"), row["error"]
    assert (row["accuracy"]["score"], row["accuracy"]["samples"]) == (0.5, 2)
    assert (row["simulated"], row["requests"], row["output_tokens"]) == (False, 10, 10 * 16)
    assert row["input_tokens"] == pytest.approx(10 * 96, rel=0.02) and row["ttft_p50_ms"] > 0
    assert len(events(run, "servers_starting")) == 1


TASK = """
task: capitals
dataset_path: json
dataset_kwargs: {data_files: {test: %s}}
test_split: test
output_type: generate_until
doc_to_text: "{{q}}"
doc_to_target: "{{a}}"
filter_list:
  - name: word
    filter: [{function: regex, regex_pattern: "(Paris|the)(?!.*Paris)"}, {function: take_first}]
metric_list: [{metric: exact_match}]
"""


@pytest.mark.needs("aiperf", "model")
def test_aiperf_runs_under_slurm_and_an_accuracy_override_gets_its_own_start(login):
    login.cluster(
        programs={"aiperf": str(tool("aiperf/bin/aiperf")), "lm-eval": str(tool("model/bin/lm_eval"))},
        env={"HF_HUB_OFFLINE": "1"},
    )
    data = login.write("tasks/q.jsonl", '{"q": "Say it.", "a": "the"}\n')
    login.write("tasks/capitals.yaml", TASK % data)
    override = {"args": {"max-model-len": 9000}}
    accuracy = {"task": "capitals", "min": 0.9, "include_path": str(data.parent), "max_tokens": 4, "override": override}
    run = login.submit({"load.client": "aiperf", "load.goodput.ttft_ms": 60_000}, accuracy=accuracy)
    (row,) = login.results(run)
    assert (row["client"], row["output_tokens"], row["goodput_requests_per_s"]) == ("aiperf", 32, row["requests_per_s"])
    assert list(run.glob("points/*/attempt-1/aiperf/profile_export_aiperf.json"))
    assert ["9000" in ready["commands"][0]["argv"] for ready in events(run, "ready")] == [True, False]
    assert "scored 1.000, with the override" in " ".join(login.cli("results", run).out.split())


ENGINE = """#!/usr/bin/python3
import json, os, sys
record = open(f"{sys.argv[1]}/seen-{sys.argv[3]}", "w")
gpus = [n for n in range(8) if os.access(f"{sys.argv[4]}/../dev/gpu{n}", os.R_OK)]
json.dump(dict(os.environ, INSIDE=os.path.exists("/inside-the-image"), OPEN=gpus), record)
record.close()
sys.path.insert(0, sys.argv[4])
from slurm_bench.node.simulator.server import main
main([json.dumps(dict(engine="custom", role="worker", gpus=1, host=sys.argv[2], port=sys.argv[3], user_flags=[]))])
"""


def recording_engine(login):
    engine = login.program("engine", ENGINE)
    code = login.env["PYTHONPATH"]
    return {"kind": "custom", "command": [str(engine), str(login.home), "{host}", "{port}", str(code)]}


def seen(login):
    return [json.loads(path.read_text()) for path in login.home.glob("seen-*")]


@pytest.mark.current_slurm
def test_workers_of_two_jobs_share_a_node_and_each_sees_only_its_own_gpus(login):
    login.cluster(options={"nodelist": "n2"})
    changes = {"deployment.engine": recording_engine(login), "deployment.workers": {"count": 2, "tp": 2}}
    sweep = {"deployment.engine.env.ARM": ["a", "b"]}
    run = login.submit(changes, {"load.duration": 3, "load.requests": None}, sweep=sweep, options=())
    assert not any(row["simulated"] for row in login.results(run))
    # As ROCr counts: among the devices that the job's cgroup leaves open.
    devices = [[env["OPEN"][int(n)] for n in env["ROCR_VISIBLE_DEVICES"].split(",")] for env in seen(login)]
    assert sorted(devices) == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.needs("containers")
def test_a_job_runs_inside_apptainer(login):
    apptainer, image = tool("apptainer/bin/apptainer"), login.home / "image"
    for folder in ("usr", "etc", "tmp", "proc", "sys", "dev", "var/tmp", "inside-the-image"):
        (image / folder).mkdir(parents=True)
    for link in ("bin", "lib", "lib64"):
        (image / link).symlink_to(f"usr/{link}")
    mounts = ["/usr:/usr:ro", f"{login.env['PYTHONPATH']}", str(login.home)]
    path = f"{apptainer.parent}:/usr/bin:/bin"
    login.cluster(runtime="apptainer", mounts=mounts, secrets=["HF_TOKEN"], env={"PATH": path})
    login.env["HF_TOKEN"] = "hunter2-hunter2"
    engine = {**recording_engine(login), "image": str(image), "env": {"NOTE": "$(id) `id` 'a b'"}}
    run = login.submit({"deployment.engine": engine, "deployment.workers.tp": 2}, options=())
    login.results(run)
    (env,) = seen(login)
    assert (env["INSIDE"], env["NOTE"], env["HF_TOKEN"]) == (True, "$(id) `id` 'a b'", "hunter2-hunter2")
    assert env["ROCR_VISIBLE_DEVICES"] == "0,1" and "SLURM_JOB_ID" not in env
    assert not [path for path in run.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert_nothing_is_left()


def test_mori_without_a_fabric_fails_before_any_server_starts(login):
    login.cluster(fabric="auto")
    run = login.submit(SPLIT, options=())
    (point,) = login.cli("wait", run, "--json").json["points"]
    assert point["error"]["kind"] == "fabric" and not events(run, "servers_starting")


@pytest.mark.current_slurm
def test_max_parallel_holds_jobs_back(login):
    run = login.submit(sweep={"deployment.workers.tp": [1, 2, 4]}, max_parallel=1)
    login.results(run)
    times = sorted((event["time"], name) for name in ("started", "ended") for event in events(run, name))
    assert [name for _, name in times] == ["started", "ended"] * 3


@pytest.mark.current_slurm
def test_a_benchmark_can_be_submitted_from_inside_a_slurm_job(login):
    command = ["slurm-bench", "submit", login.recipe(SPLIT), "--cluster=site", "--rehearse", "--wait", "--json"]
    status = login.run("srun", "--gres=gpu:1", "--mem=100M", "--cpus-per-task=3", *command).ok().json
    assert status["state"] == "succeeded"


@pytest.mark.current_slurm
def test_ctrl_c_leaves_the_job_running_and_each_poll_is_one_query(login):
    run = login.submit(HANGS_AT_4, sweep={"deployment.workers.tp": [1, 2, 4]})
    eventually(lambda: len(events(run, "point_ended")) == 7)
    for name in ("squeue", "sacct", "scontrol"):
        login.program(name, f'echo {name} >>"$HOME/calls"; exec /usr/bin/{name} "$@"')
    login.cli("status", run, PATH=f"{login.home}/bin:{ENVS}/dev/bin:/usr/bin").ok()
    assert (login.home / "calls").read_text() == "squeue\n"
    waiting, following = (
        login.start("slurm-bench", "wait", run),
        login.start("slurm-bench", "logs", run, "worker", "-f"),
    )
    assert any("warming up" in line for line in waiting.stderr)
    assert any("is ready" in line for line in following.stdout)
    os.killpg(waiting.pid, signal.SIGINT)
    assert "slurm-bench wait" in finish(waiting).err
    assert slurm("squeue", "--noheader", "--format=%T").split() == ["RUNNING"]
    assert login.cli("cancel", run, "--json").json["state"] == "cancelled"
    finish(following).ok()
    assert_nothing_is_left()


def test_status_has_slurms_expected_start_and_its_time_for_the_gpus_held(login):
    login.cluster(setup=["sleep 600"], options={"begin": "now+2hours"})  # The job never reaches its engine.
    run = login.submit({"deployment.model": str(login.home), "deployment.workers.tp": 4}, options=())

    def status():
        return login.cli("status", run, "--json").json

    queued = status()
    (job,) = queued["jobs"]
    assert job["expected_start"] == pytest.approx(time.time() + 7200, abs=120) and queued["gpu_hours_used"] == 0
    slurm("scontrol", "update", f"JobId={job['id']}", "StartTime=now")
    eventually(lambda: status()["gpu_hours_used"])
    used = login.cli("cancel", run, "--json").json["gpu_hours_used"]
    eventually(lambda: status()["state"] == "cancelled")
    minutes, seconds = slurm("squeue", "--noheader", "--states=all", f"--jobs={job['id']}", "--format=%M").split(":")
    assert used == status()["gpu_hours_used"] == pytest.approx(4 * (60 * int(minutes) + int(seconds)) / 3600, abs=1e-6)


@pytest.mark.current_slurm
def test_a_queued_job_shows_its_reason_and_fail_fast_cancels_it(login):
    variants = {"bad": simulate("fault=oom,startup_s=3"), "queued": {}}
    run = login.submit(variants=variants, max_parallel=1, fail_fast=True)
    eventually(lambda: "Dependency" in login.cli("status", run).out, 10)
    points = login.cli("wait", run, "--json").json["points"]
    assert [point["error"]["kind"] for point in points] == ["out_of_memory", "cancelled"]


@pytest.mark.current_slurm
def test_a_failed_setup_line_and_a_missing_python_are_named(login):
    for settings, said in (({"setup": ["no-such-module rocm"]}, "setup"), ({"python": "/no/python"}, "/no/python")):
        login.cluster(**settings)
        done = login.cli("wait", login.submit(), "--json")
        assert done.code == 1 and said in done.json["points"][0]["error"]["message"]


@pytest.mark.current_slurm
def test_an_executor_runs_a_function_on_a_node_with_the_clusters_settings(login):
    login.cluster(time="7m", env={"SITE": "here"}, cpus_per_gpu=1)
    node, gpus, site, about = login.python("""
import os, subprocess
def look():
    about = subprocess.check_output(["scontrol", "show", "job", os.environ["SLURM_JOB_ID"]], text=True)
    return os.environ["SLURMD_NODENAME"], os.environ["SLURM_GPUS_ON_NODE"], os.environ["SITE"], about
executor = sb.Cluster.load("site").executor(gpus=2)
executor.update_parameters(name="mine")
print(__import__("json").dumps(executor.submit(look).result()))""")
    assert node.startswith("n") and (gpus, site) == ("2", "here")
    assert "TimeLimit=00:07:00" in about and "JobName=mine" in about
