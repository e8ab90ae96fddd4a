"""Cancel some points, hold after a fault, list runs and remove them."""

import subprocess
import sys
from pathlib import Path

import pytest

import slurm_bench as sb
from tests.helpers.support import bench, cli, events, eventually, in_terminal, rehearse, simulate

pytestmark = pytest.mark.slow


def hanging(*changes, **fields):
    """The second of four points hangs."""
    load = {"load.concurrency": [2, 4, 3, 1], "load.osl": 24}
    run = sb.Cluster.load("local").submit(
        bench(simulate("fault=stall,at=4,once"), load, *changes, **fields), rehearse=True
    )
    eventually(lambda: len(events(run.path, "point_started")) == 2)
    return run


def states(run):
    return [point.state for point in run.wait(120, progress=False).points]


def test_cancelled_points_are_dropped_and_the_rest_of_their_job_goes_on_with_new_servers():
    run = hanging(fail_fast=True)
    shown = cli("cancel", run.path, "small-c3", "--json").ok().json
    assert [point["state"] for point in shown["points"]] == ["succeeded", "running", "cancelled", "pending"]
    run.cancel("small-c4")
    assert states(run) == ["succeeded", "cancelled", "cancelled", "succeeded"]
    assert (len(events(run.path, "point_started")), len(events(run.path, "servers_starting"))) == (3, 2)
    assert run.status().state == "cancelled" and states(run.rerun("small-c3"))[2] == "succeeded"


def test_a_job_whose_every_point_is_cancelled_ends_and_other_jobs_do_not():
    run = hanging(variants={"a": {}, "b": {"deployment.engine.env.SLURM_BENCH_SIMULATE": "speed=2"}})
    assert "ended already" in cli("cancel", run.path, "a-c2").ok().err
    run.cancel("a-*")
    assert states(run) == ["succeeded", *["cancelled"] * 3, *["succeeded"] * 4]


def test_a_search_is_cancelled_and_the_next_one_runs():
    search = {"where": "ttft_p90_ms <= 60000", "concurrency": {"max": 2}}
    variants = {"slow": {"load.osl": 100_000}, "quick": {}}
    run = sb.Cluster.load("local").submit(
        bench({"load.concurrency": None}, search=search, variants=variants), rehearse=True
    )
    eventually(lambda: events(run.path, "point_started"))
    run.cancel("slow-search*")
    assert states(run)[:2] == ["cancelled", "succeeded"]


def test_a_job_is_held_once_after_a_fault_with_the_result_written_and_then_goes_on():
    bench(simulate("fault=crash,at=2"), {"load.concurrency": [2, 3, 1], "load.osl": 24}).to_yaml("recipe.yaml")
    done = cli("submit", "recipe.yaml", "--cluster=local", "--rehearse", "--hold-on-failure=3s", "--wait", "--out=run")
    assert done.code == 1 and f"slurm-bench shell {Path('run').resolve()} small/worker-0" in done.err
    starts, ends = (events(Path("run"), name) for name in ("servers_starting", "point_ended"))
    assert [end["state"] for end in ends] == ["failed", "failed", "succeeded"]
    assert starts[1]["time"] - ends[0]["time"] >= 3 and done.err.count("Get in with") == 1
    refused = cli("submit", "recipe.yaml", "--cluster=local", "--hold-on-failure=soon")
    assert refused.code == 2 and "--hold-on-failure must be seconds" in refused.err


def test_a_shell_has_the_workers_variables_and_returns_the_commands_code():
    run = hanging({"deployment.engine.env.NOTE": "a 'b' $c"})
    done = cli("shell", run.path, "worker", "--", "sh", "-c", 'echo "$NOTE" "$1"; exit 5', "sh", "--")
    assert (done.code, done.out) == (5, "a 'b' $c --\n")
    assert 'Did you mean "worker-0"' in cli("shell", run.path, "worker-1").err
    run.cancel()
    assert "has no worker that is running" in cli("shell", run.path, "worker-0").err


def test_rm_refuses_a_live_run_asks_first_and_keeps_what_is_not_the_runs():
    run = hanging()
    assert "has not ended" in cli("rm", run.path, "--yes").err
    run.cancel()
    assert (
        "Add --yes"
        in subprocess.run(
            [sys.executable, "-m", "slurm_bench", "rm", run.name],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        ).stderr
    )
    command = [sys.executable, "-m", "slurm_bench", "rm", run.name]
    assert in_terminal(command, [("[y/N]", "\n")])[0] == 1 and run.results()
    (run.path / "notes.txt").touch()
    assert in_terminal(command, [("[y/N]", "y\n")])[0] == 0
    assert [path.name for path in run.path.iterdir()] == ["notes.txt"] and sb.runs() == []
    with pytest.raises(sb.InputError, match="not a run directory"):
        sb.Run.open(run.path)


def test_list_gives_the_date_model_cluster_and_state():
    run = rehearse()
    (row,) = cli("list", "--json").ok().json
    assert (row["model"], row["cluster"], row["state"]) == ("org/model", "local", "succeeded")
    day = "{}{}{}{}-{}{}-{}{}".format(*run.name.split("-")[1])
    assert all(word in cli("list").ok().out for word in (day, "model", "local, simulated", "succeeded"))
    assert run.remove() == [str(run.path)] and not run.path.exists()
