"""A submission that was cut short is finished by the same command, and by no other."""

import itertools
import shutil
from pathlib import Path
from random import Random

import pytest

import slurm_bench as sb
from tests.helpers import interleaving
from tests.helpers.support import bench


@pytest.fixture
def slurm(monkeypatch):
    return interleaving.install(monkeypatch)


def submit(*changes, out="run", **cluster):
    recipe = bench(*changes, sweep={"deployment.engine.args.seed": [1, 2]}, accuracy={"task": "gsm8k", "min": 0.5})
    return sb.Cluster(workdir=str(Path("workdir").resolve()), **cluster).submit(recipe, rehearse=True, out=out)


@pytest.mark.parametrize("out", ["run", "workdir/run"], ids=["with-a-copy-on-the-cluster", "in-the-workdir"])
def test_a_submission_that_is_killed_at_any_step_can_be_repeated_and_submits_no_job_twice(slurm, out):
    for step in itertools.count(1):
        command = interleaving.Command(lambda: submit(out=out), lambda: True, step, remote_half_survives=False)
        interleaving.interleave([command], Random(0), lambda: None)
        if len(list(Path(out).glob("jobs/*/submitted.json"))) == 2:
            break
        run = submit(out=out)
        assert [job.id for job in run.status().jobs] == [job.id for job in slurm.jobs] == ["1", "2"], step
        slurm.jobs.clear()
        for folder in ("run", "workdir"):
            shutil.rmtree(folder, ignore_errors=True)
    assert step > 15


@pytest.mark.parametrize(
    ("change", "cluster"),
    [
        ({"accuracy.min": 0.6}, {}),
        ({"timeouts.stall": 77}, {}),
        ({"retries": 3}, {}),
        ({"max_parallel": 1}, {}),
        ({"fail_fast": True}, {}),
        ({"timeouts.job": "77m"}, {}),
        ({}, {"time": "77m"}),
    ],
    ids=str,
)
def test_an_interrupted_submission_is_not_resumed_with_edited_settings(slurm, change, cluster, caplog):
    slurm.limit = 1
    first = submit(out=None)
    slurm.limit = None
    with pytest.raises(sb.InputError, match="other settings"):
        submit(change, out=first.path, **cluster)
    assert submit(change, out=None, **cluster).path != first.path and "other settings" in caplog.text
    assert submit(out=None).path == first.path and len(slurm.jobs) == 4


def test_ctrl_c_during_a_submission_says_how_to_finish_or_cancel_it(slurm, monkeypatch, caplog):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("slurm_bench.run.submitting.submit._to_store", interrupt)
    with pytest.raises(KeyboardInterrupt):
        submit()
    run = Path("run").resolve()
    assert f"slurm-bench wait {run}" in caplog.text and f"slurm-bench cancel {run}" in caplog.text
