"""What a release wrote opens in every later one. The files in released/ are never changed."""

import shutil
from pathlib import Path

import slurm_bench as sb

RELEASED = Path(__file__).with_name("released")


def test_a_run_of_format_1_reads_whole_and_can_be_rerun():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-1", "moved"))
    attempts = run.results(attempts=True)
    assert [(row.concurrency, row.state) for row in attempts] == [(1, "succeeded"), (2, "failed"), (2, "succeeded")]
    assert attempts[1].error["kind"] == "out_of_memory"
    assert [(row.input_tokens, row.output_tokens) for row in run.results()] == [(32, 8), (32, 8)]
    assert len(run.results().requests()) == 4 and "first-c2" in sb.report(run).read_text()
    assert run.rerun("first-c1").wait(120, progress=False).points[0].attempts == 2
    assert run.results()[0].attempt == 2


def test_its_recipe_still_gives_its_points():
    planned = sb.Cluster().plan(RELEASED / "recipe-1.yaml").points
    assert {point.id for point in planned} == {path.name for path in (RELEASED / "format-1/points").iterdir()}
