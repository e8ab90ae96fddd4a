"""A site's limits, networks and folders, and what a job shows while it starts."""

import json
import shutil

import pytest

from tests.helpers.sandbox.containers import allow_sudo, engine
from tests.helpers.sandbox.rig import HANGS_AT_4, assert_nothing_is_left, finish, slurm, submitted
from tests.helpers.support import ENVS, SPLIT, events, eventually, simulate

pytestmark = pytest.mark.needs("containers")

AT_MOST_TWO_JOBS = """
if [ "$(squeue --noheader | wc -l)" -ge 2 ]; then
    echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
    echo "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy (job submit limit)" >&2
    exit 1
fi
exec /usr/bin/sbatch "$@"
"""
QOS = "DSCP : 24, 26 ==> priority : 3\nPFC no-drop priorities : 3"


def on_path(user, name, text):
    user.env["PATH"] = f"{user.home}/bin:{ENVS}/dev/bin:/usr/bin:/bin"
    return user.program(name, text)


@pytest.mark.current_slurm
def test_at_a_submit_limit_wait_submits_the_rest_as_slots_free_up(login):
    on_path(login, "sbatch", AT_MOST_TWO_JOBS)
    recipe = login.recipe(simulate("startup_s=1"), sweep={"deployment.workers.tp": [1, 2, 4, 8]})
    done = login.cli("submit", recipe, "--cluster=site", "--rehearse", "--json")
    assert done.code == 3 and "2 of 4 jobs are queued" in done.err
    status = login.cli("wait", done.json["run"], "--json").ok().json
    assert submitted(status["run"]) == sorted(job["id"] for job in status["jobs"]) and len(status["jobs"]) == 4


def test_a_submit_that_finds_the_limit_already_reached_waits_for_a_slot(login):
    for _ in range(2):
        login.run("sbatch", "--hold", "--wrap=true").ok()
    on_path(login, "sbatch", AT_MOST_TWO_JOBS)
    waiting = login.start("slurm-bench", "submit", login.recipe(), "--cluster=site", "--rehearse", "--wait", "--json")
    assert any("not submitted yet" in line for line in waiting.stderr)
    slurm("scancel", "--user=sbench")
    assert finish(waiting).ok().json["state"] == "succeeded"


def test_while_workers_start_status_and_wait_show_the_time_and_their_last_lines(login):
    loading = r"printf 'one\n\033[1mLoading shards: 10%%\rLoading shards: 40%%\r'; sleep 300 # {port}"
    run = login.submit({"deployment.engine": {"kind": "custom", "command": ["sh", "-c", loading]}}, options=())
    eventually(lambda: "small/worker-0: Loading shards: 40%\n" in login.cli("status", run).out)
    (job,) = login.cli("status", run, "--json").json["jobs"]
    assert job["detail"].startswith("starting workers 0/1, for ") and job["detail"].endswith(" s")
    assert "    worker-0: Loading shards: 40%\n" in login.cli("wait", run, "--timeout=0.1").err


@pytest.mark.parametrize("sudo", [True, False])
def test_moris_traffic_class_is_asked_with_sudo_and_its_absence_is_told(login, sudo):
    on_path(login, "ibv_devinfo", "echo 'hca_id: rdma0 state: PORT_ACTIVE'")
    nicctl = on_path(login, "nicctl", f"""[ "$(id -u)" = 0 ] && echo '{QOS}'""")
    if sudo:
        allow_sudo(nicctl)
    simulator = f'{login.home}/bin/as-engine "$@"'
    login.program("as-engine", AS_SGLANG)
    login.program("python3", f'case $* in *sglang.launch_server*) exec {simulator};; esac; exec /usr/bin/python3 "$@"')
    login.cluster(fabric="auto", prefetch_on="none", programs={"sglang-router": f"{ENVS}/dev/bin/python3"})
    run = login.submit(SPLIT, {"deployment.decode.count": 1}, options=())
    (row,) = login.results(run)
    assert events(run, "ready")[0]["commands"][0]["env"].get("MORI_RDMA_TC") == ("96" if sudo else None)
    assert any("No lossless traffic class" in warning for warning in row["warnings"]) != sudo
    checks = login.cli("doctor", "recipe.yaml", "--cluster=site", "--deep", "--json").json["checks"]
    (found,) = [check for check in checks if check["name"] == "traffic class"]
    assert (found["ok"], "fabric.traffic_class" in found["fix"]) == ((True, False) if sudo else (None, True))


AS_SGLANG = """#!/usr/bin/python3
import json, os, sys
from slurm_bench.contract.secret_references import fill
from slurm_bench.node.simulator.server import main
def flag(name):
    return sys.argv[sys.argv.index(name) + 1]
about = dict(engine="sglang", role=flag("--disaggregation-mode"), gpus=8, host=flag("--host"), port=flag("--port"))
words = [fill(word, os.environ) for word in sys.argv[sys.argv.index("-m") :]]
main([json.dumps(dict(about, user_flags=[])), "python3", *words])
"""


def test_a_workdir_may_hold_a_percent_sign_and_a_backslash_is_refused(login):
    login.cluster(workdir="~/100%j")
    run = login.submit()
    login.results(run)
    assert "100%j" in str(run) and (run / "jobs/small/slurm.log").exists()
    login.cluster(workdir="~/a\\b")
    for command in (("doctor",), ("submit", "recipe.yaml", "--rehearse")):
        done = login.cli(*command, "--cluster=site")
        assert done.code and "holds a backslash" in done.out + done.err
    assert not slurm("squeue", "--noheader")


def test_a_run_that_is_moved_while_it_runs_says_so_frees_its_nodes_and_reruns(login):
    run = login.submit(HANGS_AT_4, simulate(f"fault=stall,at=4,once={login.home}/struck"))
    eventually((login.home / "struck").exists)
    moved = run.rename(login.home / "moved")
    points = login.cli("wait", moved, "--json").json["points"]
    assert [point["error"] and point["error"]["kind"] for point in points] == [None, "moved", "moved"]
    assert_nothing_is_left()
    assert not run.exists()
    login.cli("rerun", moved, "--wait").ok()


def test_a_run_that_is_moved_while_it_is_queued_says_so(login):
    login.cluster(options={"hold": True})
    moved = login.submit().rename(login.home / "moved")
    slurm("scontrol", "release", slurm("squeue", "--noheader", "--format=%i").strip())
    assert login.cli("wait", moved, "--json").json["points"][0]["error"]["kind"] == "moved"


@pytest.mark.parametrize("who", ["login", "laptop"])
def test_wait_ends_on_a_finished_run_whose_jobs_folder_was_deleted(login, laptop, who):
    user = {"login": login, "laptop": laptop}[who]
    user.results(run := user.submit())
    for folder in (run, *login.home.glob("work dir/runs/*")):
        shutil.rmtree(folder / "jobs")
    status = user.cli("wait", run, "--timeout=20", "--json").ok().json
    assert (status["state"], status["jobs"][0]["state"]) == ("succeeded", "succeeded")
    assert not slurm("squeue", "--noheader")


@pytest.mark.both_slurms
def test_a_job_that_failed_is_not_judged_before_a_lagging_disk_shows_its_last_words(login):
    run = login.submit(simulate("fault=oom"))
    eventually(lambda: not slurm("squeue", "--noheader"))
    log = run / "jobs/small/events.jsonl"
    whole, points = log.read_text(), (run / "points").rename(login.home / "unseen")
    log.write_text(whole.splitlines(keepends=True)[0])
    assert login.cli("status", run, "--json").json["state"] == "running"
    log.write_text(whole)
    points.rename(run / "points")
    assert login.cli("status", run, "--json").json["points"][0]["error"]["kind"] == "out_of_memory"


@pytest.mark.parametrize("path", [None, "/nowhere"], ids=["rsync", "sftp"])
def test_fetch_keeps_a_whole_result_that_the_cluster_has_damaged_and_repairs_one_damaged_here(laptop, login, path):
    laptop.results(run := laptop.submit({"load.concurrency": [1, 2]}))
    kept, mended = sorted(run.glob("points/*/*/result.json"))
    good = {file: file.read_bytes() for file in (kept, kept.with_name("requests.jsonl"), mended, run / "manifest.json")}
    (far,) = login.home.glob("work dir/runs/*")
    for file in good.keys() - {mended}:
        (far / file.relative_to(run)).write_text('{"id": ')
    mended.write_text("")
    done = laptop.run(f"{ENVS}/dev/bin/slurm-bench", "fetch", run, "--json", **({"PATH": path} if path else {})).ok()
    assert {file: file.read_bytes() for file in good} == good
    assert done.json["conflicts"] == [str(kept.relative_to(run)), "manifest.json"] and "is kept" in done.err


def test_a_copy_of_a_run_keeps_its_own_second_attempt_and_names_the_conflict(login):
    login.results(original := login.submit())
    login.run("cp", "-a", original, "copy").ok()
    login.cli("rerun", "copy", "*", "--cluster=local", "--wait").ok()
    second = [*login.home.glob("copy/points/*/attempt-2/*"), *login.home.glob("copy/jobs/small-2/*.json*")]
    before = {file: file.read_bytes() for file in second}
    login.cli("rerun", original, "*", "--wait").ok()
    conflicts = login.cli("fetch", "copy", "--json").ok().json["conflicts"]
    assert {file: file.read_bytes() for file in second} == before
    assert [name.rpartition("/")[2] for name in conflicts] == ["result.json", "0002.json"]


QUOTING = """#!/usr/bin/python3
import json, os, sys
sys.path.insert(0, sys.argv[4])
from slurm_bench.node.simulator import generation, server
token, check, calls = os.environ["SITE_SECRET"], generation.Generator._refusal, []
def quoting(*given):
    calls.append(1)
    return (401, "x" * (len(calls) % 60 + 100) + f" bad token {token}") if len(calls) > 12 else check(*given)
generation.Generator._refusal = quoting
about = dict(engine="custom", role="worker", gpus=1, host=sys.argv[2], port=sys.argv[3], user_flags=[])
server.main([json.dumps(about)])
"""


def test_a_secret_that_a_server_quotes_or_that_setup_traces_is_in_no_file_and_no_output(login):
    secret = "hunter2-hunter2-it's-long-enough-to-be-cut"
    login.env["SITE_SECRET"] = secret
    login.cluster(secrets=["SITE_SECRET"], setup=["set -x", 'export COPY="$SITE_SECRET"', 'echo "is $SITE_SECRET"'])
    custom = engine(login)
    login.program("engine", QUOTING)
    run = login.submit(custom, {"load.requests": 80}, options=())
    shown = login.cli("wait", run).out + login.cli("results", run, "--json").out
    login.cli("report", run).ok()
    written = [path.read_bytes() for path in run.rglob("*") if path.is_file()]
    assert "bad token [secret]" in next(run.glob("points/*/*/requests.jsonl")).read_text()
    assert "hunt" not in shown and not any(b"hunter" in content for content in written)
    assert "is [secret]" in (run / "jobs/small/slurm.log").read_text()
    login.cluster(secrets=["SITE_SECRET"], setup=["set -x", 'no-such-program "$SITE_SECRET"'])
    message = json.dumps(login.cli("wait", login.submit(), "--json").json)
    assert "setup failed" in message and "no-such-program" in message and "hunter" not in message
