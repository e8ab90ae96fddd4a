import shlex
import shutil

import pytest

import slurm_bench as sb
from tests.helpers.support import RELEASED, bench, cli, rehearse, simulate

pytestmark = pytest.mark.slow

FAULT = "deployment.engine.env.SLURM_BENCH_SIMULATE"
OUT_OF_MEMORY_AT_4 = simulate('${{ "fault=oom" if concurrency == 4 else "speed=1" }}')


def test_a_superseded_point_gives_its_place_to_its_copy_and_is_not_rerun():
    run = rehearse(OUT_OF_MEMORY_AT_4, {"load.concurrency": [2, 4, 8]})
    run.rerun("small-c4", set={FAULT: "fault=crash"}).wait(progress=False)
    assert run.status().state == "failed"
    parent = run.status().points[1].id
    run.rerun(parent, set={FAULT: "speed=2"}).wait(progress=False)
    rows = run.results()
    assert [(row.label, row.concurrency, row.state) for row in rows] == [("TP1", c, "succeeded") for c in (2, 4, 8)]
    assert [row.changed for row in rows] == [{}, {FAULT: "speed=2"}, {}]
    assert [row.mended_by for row in run.results(attempts=True).filter(state="failed")] == [rows[1].id] * 2
    assert repr(run.status()).endswith("succeeded (3 succeeded, 2 superseded)") and run.rerun().resubmitted == []
    assert "rerun" not in cli("status", run.path).ok().out
    numbers = sorted(text for trace in rows.plot().data for text in trace.text)
    assert numbers == ["2", "4*", "8"] and "SLURM_BENCH_SIMULATE=speed=2" in rows.plot().layout.title.text
    for text in (cli("results", run.path).out, rows._repr_html_(), sb.report(run).read_text()):
        assert "SLURM_BENCH_SIMULATE=speed=2" in text


def test_a_failed_point_is_not_queued_again_while_its_changed_copy_runs():
    run = rehearse(OUT_OF_MEMORY_AT_4, {"load.concurrency": 4})
    (copy,) = run.rerun(set={FAULT: "fault=stall"}).resubmitted
    try:
        done = cli("rerun", run.path).ok()
    finally:
        run.cancel()
    assert f"its changed copy {copy} has not ended" in " ".join(done.err.split()) and "Nothing to rerun" in done.err
    assert [point.attempts for point in run.status().points] == [1, 1]


def test_a_rerun_of_a_good_point_that_crashes_says_so_wherever_the_old_metrics_are_shown(tmp_path):
    (already_struck := tmp_path / "struck").touch()
    run = rehearse(simulate(f"fault=oom,once={already_struck}"))
    already_struck.unlink()
    done = cli("rerun", run.path, run.results()[0].id, "--wait")
    assert done.code == 1 and "succeeded" not in done.out
    for text in (done.out, cli("status", run.path).out, cli("results", run.path).out):
        assert " ".join(text.split()).count("Attempt 2 failed") == 1
    assert "Attempt 2 failed" in repr(sb.compare(run.path, run.path))
    (row,) = sb.Run.open(run.path).results()
    assert (row.state, row.attempt, row.failed_rerun["error"]["kind"]) == ("succeeded", 1, "out_of_memory")


def test_dummy_weights_supersede_no_point_and_the_gate_names_a_superseded_point_and_asks_no_partner_for_an_experiment():
    run = rehearse(OUT_OF_MEMORY_AT_4, {"load.concurrency": [2, 4]})
    good, failed = (row.id for row in run.results())
    assert "leaves out 1 point without a result" in " ".join(cli("best", run.path).ok().out.split())
    run.rerun(failed, set={FAULT: "speed=1", "deployment.engine.args.load-format": "dummy"}).wait(progress=False)
    assert run.status().state == "failed"
    run.rerun(failed, set={FAULT: "speed=2"})
    run.rerun(good, set={"deployment.engine.args.block-size": 32}).wait(progress=False)
    found = sb.compare(run, run.results().filter(label="TP1"), fail_on="3%")
    assert (
        found.regressions == []
        and "at concurrency 4 failed with the planned settings (out_of_memory)" in found.gate[-1]
    )


def test_another_load_supersedes_nothing_and_a_changed_copy_of_a_good_point_is_a_series_of_its_own():
    run = rehearse(OUT_OF_MEMORY_AT_4, {"load.concurrency": [2, 4]})
    run.rerun("small-c4", set={FAULT: "speed=1", "load.concurrency": 3})
    run.rerun("small-c2", set={"load.concurrency": 1})
    run.rerun("small-c2", set={"deployment.engine.args.block-size": 32}).wait(progress=False)
    assert run.status().state == "failed"
    assert [(row.label, row.concurrency) for row in run.results()] == [
        ("TP1", 1),
        ("TP1", 2),
        ("TP1", 4),
        ("TP1 SLURM_BENCH_SIMULATE=speed=1", 3),
        ("TP1 block-size=32", 2),
    ]


def test_the_markdowns_commands_give_the_same_points_again_and_hold_no_secret():
    bench(OUT_OF_MEMORY_AT_4, {"load.concurrency": [2, 4]}).to_yaml("my recipe.yaml")
    settings = (
        "--set",
        "deployment.engine.args.x={a: '```'}",
        "--set",
        "deployment.engine.args.api-key=hunter2hunter2",
    )
    cli("submit", "my recipe.yaml", "--cluster", "local", "--rehearse", "--wait", "--out", "first", *settings)
    cli("rerun", "first", "--set", f"{FAULT}=speed=2", "--wait").ok()
    page = cli("report", "first", "--format", "md", "--columns", "ttft_p99_ms").ok().out
    assert "| Series | Concurrency | GPUs | TTFT p99 (ms) |\n" in page and "hunter2" not in page
    assert page.count("Too few requests") == 1
    commands = page.split("````sh\n")[1].split("\n````")[0].splitlines()
    assert [cli(*shlex.split(command)[1:]).code for command in commands] == [1, 0]
    again, first = (cli("results", name, "--json", "--columns", "id,state").json for name in ("small", "first"))
    assert again == first and len(sb.runs()) == 2


def test_a_smaller_model_does_not_supersede_a_point_that_ran_out_of_memory():
    run = rehearse(OUT_OF_MEMORY_AT_4, {"load.concurrency": 4})
    status = run.rerun(set={FAULT: "speed=1", "deployment.model": "org/smaller"}).wait(progress=False)
    assert [(point.state, point.mended_by) for point in status.points] == [("failed", None), ("succeeded", None)]
    assert status.state == "failed"


def test_the_estimates_of_a_probe_are_not_its_result_when_its_rerun_does_not_succeed():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-3", "run"))
    probe = next(row for row in run.results(probes=True) if row.probe and "ended early" in str(row.warnings))
    run.rerun(probe.id, set={"timeouts.startup": 0.001}).wait(progress=False)
    (row,) = run.results().filter(id=probe.id)
    assert (row.state, row.attempt, row.tpot_p50_ms) == ("failed", 2, None)
