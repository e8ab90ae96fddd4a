"""GPU-hours, expected starts and owed retries, with a stand-in for Slurm whose answers the test sets."""

import json
import shutil
import time
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.common import shell
from slurm_bench.contract import events
from slurm_bench.contract.login import JobState
from slurm_bench.run.tracking import usage
from tests.helpers import interleaving
from tests.helpers.support import RELEASED, bench

HOUR = 3600


def at(seconds, event):
    event.time = seconds
    return event


FIRST = [at(100, events.Started("1")), at(700, events.Terminated())]
SECOND = [*FIRST, at(9000, events.Started("1", restart=1)), at(9100, events.Ready("url"))]


@pytest.mark.parametrize(
    ("logged", "live", "seconds"),
    [
        ([], JobState("PENDING", elapsed_s=0, restarts=0), 0),
        ([], JobState("FAILED", elapsed_s=40, restarts=0), 40),
        (FIRST, JobState("CANCELLED", elapsed_s=630, restarts=0), 630),
        (FIRST, JobState("GONE"), 600),
        (FIRST, JobState("PENDING", elapsed_s=0, restarts=1), 600),
        (FIRST, JobState("RUNNING", elapsed_s=20, restarts=1), 620),
        (FIRST, JobState("CANCELLED", elapsed_s=0, left_queue=True), 600),
        (SECOND, JobState("RUNNING", elapsed_s=500, restarts=1), 1100),
        (SECOND, JobState("NODE_FAIL", elapsed_s=500, left_queue=True), 1100),
        (SECOND, None, 700),
    ],
)
def test_a_job_holds_its_nodes_from_each_start_to_its_end_and_not_while_it_is_queued(logged, live, seconds):
    assert usage.held_seconds(logged, live) == seconds


def test_a_running_job_outside_the_queue_counts_until_now(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1100)
    assert usage.held_seconds(FIRST[:1], JobState("RUNNING")) == 1000


@pytest.fixture
def slurm(monkeypatch):
    return interleaving.install(monkeypatch)


def submit(rehearse=False, retries=0, **cluster):
    recipe = bench({"deployment.workers.tp": 2, "deployment.model": str(Path.cwd())}, retries=retries)
    site = sb.Cluster(workdir=str(Path("workdir").resolve()), runtime="none", **cluster)
    return site.submit(recipe, rehearse=rehearse)


@pytest.mark.parametrize(
    ("options", "hours"), [({}, 2 * 25.5), ({"exclusive": True}, 8 * 25.5), ({"exclusive": True, "rehearse": True}, 0)]
)
def test_the_gpus_that_a_job_holds_are_counted_while_it_runs_and_after_slurm_has_forgotten_it(slurm, options, hours):
    run = submit(**options)
    assert run.status().gpu_hours_used == 0
    slurm.jobs[0].state, slurm.jobs[0].used = "RUNNING", "1-01:30:00"
    assert run.status().gpu_hours_used == hours
    assert run.cancel().gpu_hours_used == hours
    slurm.jobs.clear()
    assert sb.Run.open(run.path).status().to_dict()["gpu_hours_used"] == hours


def test_reruns_add_to_the_cost_and_a_price_can_be_given_afterwards(slurm):
    run = submit(price_per_gpu_hour=2.5)
    slurm.jobs[0].state, slurm.jobs[0].used = "TIMEOUT", "4:00:00"
    run.rerun()
    slurm.jobs[1].state, slurm.jobs[1].used = "RUNNING", "30:00"
    status = run.status()
    assert status.usage_line == "It has used 9 GPU-hours so far, or $22.50."
    assert status.with_price(10).dollars_used == 90
    with pytest.raises(sb.InputError, match="above 0"):
        status.with_price(float("nan"))


@pytest.mark.parametrize("name", ["format-1", "format-4", "format-5"])
def test_a_run_of_an_earlier_release_is_counted_from_its_events(name):
    run = Path(shutil.copytree(RELEASED / name, "run"))
    assert sb.Run.open(run).status(refresh=False).gpu_hours_used == 0  # It was a rehearsal.
    manifest = json.loads((run / "manifest.json").read_text())
    (run / "manifest.json").write_text(json.dumps({**manifest, "simulated": False}))
    for job in manifest["jobs"]:
        lines = ({"time": 0, "event": "started", "job_id": "1"}, {"time": HOUR, "event": "ended"})
        (run / "jobs" / job["name"] / "events.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert sb.Run.open(run).status(refresh=False).gpu_hours_used == sum(job["gpus"] for job in manifest["jobs"])


def test_a_queued_jobs_expected_start_comes_with_the_one_squeue_of_a_poll(slurm, monkeypatch):
    run, calls = submit(rehearse=True), []
    assert (run.status().jobs[0].expected_start, run.status().jobs[0].shown_detail) == (None, "queued")
    slurm.jobs[0].start = start = int(time.time()) + 2 * HOUR - 1
    monkeypatch.setattr(shell, "run", lambda argv, *_, **options: calls.append(argv[0]) or slurm.run(argv))
    (job,) = run.status().jobs
    assert (job.expected_start, calls) == (start, ["squeue"])
    assert job.shown_detail == f"queued; expected to start at {time.strftime('%H:%M', time.localtime(start))} (in 2 h)"


@pytest.mark.parametrize(("state", "is_owed"), [("NODE_FAIL", True), ("PREEMPTED", True), ("TIMEOUT", False)])
def test_a_retry_is_owed_after_the_clusters_fault_until_the_retries_are_used_up(slurm, state, is_owed):
    run = submit(rehearse=True, retries=1)
    slurm.jobs[0].state = state
    assert run.status().points[0].retry_owed == is_owed
    assert not run.wait(progress=False, until=lambda status: True).points[0].retry_owed
    assert len(slurm.jobs) == 1 + is_owed
    slurm.jobs[-1].state = state
    assert not run.status().points[0].retry_owed
