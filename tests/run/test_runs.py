import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import slurm_bench as sb
from slurm_bench.contract.events import Started
from slurm_bench.contract.login import JobState
from slurm_bench.run.tracking import outcome
from tests.helpers.support import bench, cli, rehearse, simulate

pytestmark = pytest.mark.slow

THREE = {"load.concurrency": [1, 4, 2]}


def test_one_crash_spares_its_neighbours_and_a_rerun_needs_no_recipe(tmp_path):
    bench(THREE, simulate("fault=oom,at=4,once")).to_yaml("recipe.yaml")
    first = cli("submit", "recipe.yaml", "--cluster", "local", "--rehearse", "--out", "run", "--wait", "--json")
    assert (first.code, [point["state"] for point in first.json["points"]]) == (1, ["succeeded", "failed", "succeeded"])
    assert "HIP out of memory" in cli("status", "run").out and "EngineDeadError" not in cli("status", "run").out
    assert list((tmp_path / "run/jobs/small/diagnostics").iterdir())
    (tmp_path / "recipe.yaml").unlink()
    again = cli("rerun", "run", "--wait", "--json").ok().json
    assert [point["attempts"] for point in again["points"]] == [1, 2, 1]
    assert [row["state"] for row in cli("results", "run", "--attempts", "--json").json] == [
        "succeeded",
        "succeeded",
        "failed",
        "succeeded",
    ]


def test_a_changed_rerun_is_a_new_point_that_names_its_parent():
    run = rehearse(THREE)
    run.rerun("small-c4", set={"deployment.engine.args.max-num-seqs": 2}).wait(progress=False)
    parent, child = run.results().filter(concurrency=4)
    assert (child.parent, child.state) == (parent.id, "succeeded") and child.id != parent.id
    assert sb.diff(parent, child) == {"deployment.engine.args.max-num-seqs": [None, 2]}
    run.rerun(parent.id, set={"timeouts.job": "1h"}).wait(progress=False)
    assert [point.attempts for point in run.status().points] == [1, 2, 1, 1]
    with pytest.raises(sb.InputError, match="could mean"):
        run.rerun("small")


def test_two_reruns_at_once_submit_a_point_once():
    run = rehearse(simulate("startup_s=3"))
    with ThreadPoolExecutor() as pool:
        done = list(pool.map(lambda _: cli("rerun", run.path, "small-c2").ok().err, range(2)))
    assert sum("not submitted again" in text for text in done) == 1
    assert run.wait(progress=False).points[0].attempts == 2


def test_results_show_the_newest_attempt_that_succeeded():
    run = rehearse()
    broken = sb.Cluster.load("local").with_(env={"SLURM_BENCH_SIMULATE": "fault=model"})
    run.rerun("*", cluster=broken).wait(progress=False)
    assert [row["attempt"] for row in run.results()] == [1]
    assert run.results(attempts=True)[1].error["kind"] == "model"


def test_reuse_takes_succeeded_points_but_never_a_rehearsals_for_a_real_run():
    earlier, local = rehearse(), sb.Cluster.load("local")
    later = local.submit(bench({"load.concurrency": [2, 3]}), rehearse=True, reuse=earlier)
    later.wait(progress=False)
    assert [(row.reused, row.state) for row in later.results()] == [(True, "succeeded"), (False, "succeeded")]
    assert later.results()[0].ttft_p50_ms == earlier.results()[0].ttft_p50_ms
    assert local.submit(bench(), rehearse=True, reuse=earlier).wait().jobs == []
    real = local.submit(bench(), reuse=earlier)
    assert not real.wait(progress=False).points[0].reused


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ({"env": {"NCCL_ALGO": "Ring"}}, "cluster.env.NCCL_ALGO"),
        ({"mounts": ["/usr:/src"]}, "cluster.mounts"),
        ({"models": {"org/model": "/usr"}}, "cluster.models.org/model"),
        ({"images": {"org/engine:1": "org/engine:2"}}, "cluster.images.org/engine:1"),
        ({"partition": "other", "models": {"org/unused": "/usr"}}, None),
    ],
)
def test_reuse_diff_and_compare_see_what_the_cluster_changes(change, path, caplog):
    earlier = rehearse()
    later = sb.Cluster.load("local").with_(**change).submit(bench(), rehearse=True, reuse=earlier)
    assert later.wait(progress=False).points[0].reused == (path is None)
    assert list(sb.diff(earlier, later)) == list(sb.compare(earlier, later).contests[0].settings) == [path] * bool(path)
    assert (f"as {path} changed" in caplog.text) == bool(path)


def test_fail_fast_cancels_the_rest():
    run = rehearse(fail_fast=True, variants={"bad": simulate("fault=bad_argument"), "next": {}})
    first, second = run.status().points
    assert (first.error["kind"], second.state) == ("bad_argument", "cancelled") and "fail-fast" in second.error[
        "message"
    ]


def test_retries_are_bounded_and_only_for_faults_that_are_not_the_recipes():
    run = rehearse(retries=2, variants={"runtime": simulate("fault=runtime"), "oom": simulate("fault=oom")})
    assert [point.attempts for point in run.status().points] == [3, 1]


def test_cancel_ends_running_and_queued_jobs():
    run = sb.Cluster.load("local").submit(
        bench(simulate("startup_s=300"), sweep={"deployment.workers.tp": [1, 2]}), rehearse=True
    )
    with pytest.raises(TimeoutError):
        run.wait(2, progress=False)
    assert [point.state for point in run.cancel().points] == ["cancelled", "cancelled"]


def test_a_damaged_or_missing_file_is_named_and_the_other_points_still_read(tmp_path):
    moved = shutil.move(rehearse(THREE).path, tmp_path / "sent to a colleague")
    truncated, _, missing = sorted(moved.glob("points/*/attempt-1/result.json"))
    truncated.write_text(truncated.read_text()[:100])
    missing.unlink()
    rows = cli("results", moved, "--json").ok().json
    assert (
        "truncated" in rows[0]["error"]["message"]
        and "is missing" in rows[2]["error"]["message"]
        and rows[1]["state"] == "succeeded"
    )
    assert cli("rerun", moved, "--wait").code == 0
    manifest = json.loads((moved / "manifest.json").read_text())
    for text, message in ((json.dumps({**manifest, "format": 99}), "newer slurm-bench"), ("{", "truncated")):
        (moved / "manifest.json").write_text(text)
        done = cli("status", moved)
        assert done.code == 2 and message in done.err


def test_an_existing_run_is_never_written_over():
    run = rehearse()
    with pytest.raises(sb.InputError, match="already holds a run"):
        sb.Cluster.load("local").submit(bench(), rehearse=True, out=run.path)
    assert [known.path for known in sb.runs()] == [run.path] == [sb.Run.open(run.name).path]


@pytest.mark.parametrize(
    ("state", "log", "kind"),
    [
        ("TIMEOUT", "", "time_limit"),
        ("OUT_OF_MEMORY", "", "out_of_memory"),
        ("BOOT_FAIL", "", "node_failure"),
        ("COMPLETED", "", "unknown"),
        ("GONE", "", "unknown"),
        (
            "GONE",
            "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***",
            "time_limit",
        ),
        (
            "GONE",
            "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO NODE FAILURE, "
            "SEE SLURMCTLD LOG ***",
            "node_failure",
        ),
        ("GONE", "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", "cancelled"),
    ],
)
def test_a_job_that_left_points_unfinished_is_never_a_success(state, log, kind):
    assert outcome.explain(outcome.JobEvidence("job", JobState(state), [Started("7")], log)).kind == kind
    assert "COMPLETING" not in outcome.ENDED
