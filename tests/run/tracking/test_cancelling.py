"""`cancel` against submissions that are under way, interrupted or held back, from either copy of a run."""

from collections import Counter
from pathlib import Path
from random import Random

import pytest

import slurm_bench as sb
from slurm_bench.common import shell
from slurm_bench.run.tracking import cancelling, tracker
from tests.helpers import interleaving
from tests.helpers.interleaving import Command
from tests.helpers.support import bench


@pytest.fixture
def slurm(monkeypatch):
    return interleaving.install(monkeypatch)


def submit(jobs=3, **fields):
    """The run directory is outside the workdir, so the cluster has a second copy of the run."""
    recipe = bench(sweep={"deployment.engine.args.seed": list(range(jobs))}, **fields)
    return sb.Cluster(workdir=str(Path("workdir").resolve())).submit(recipe, rehearse=True, out="run")


def copies():
    return [manifest.parent for manifest in (*Path().glob("run/manifest.json"), *Path().glob("*/runs/*/manifest.json"))]


@pytest.mark.parametrize("seed", range(40))
def test_no_job_outlives_a_cancel_however_it_interleaves_with_submissions_and_their_interruptions(slurm, seed, caplog):
    random, looked, cancelled = Random(seed), set(), []
    slurm.limit = random.choice([None, None, 2, 4])

    def any_copy():
        return sb.Run.open(random.choice(copies()))

    def command(work, may_start=copies, dies=0.4):
        killed_at = random.randrange(1, 70) if random.random() < dies else None
        return Command(work, may_start, killed_at, remote_half_survives=random.random() < 0.5)

    def rerun(osl):
        run = any_copy()
        look = run._tracker.look_for_reruns

        def first_contact():
            look()
            looked.add(osl)

        run._tracker.look_for_reruns = first_contact
        run.rerun(list(run.directory.work)[:2], set={"load.osl": osl})

    def last_cancel():
        status = any_copy().cancel()
        cancelled.append(len(slurm.jobs))
        assert not slurm.alive and status.done

    reruns = {osl: command(lambda osl=osl: rerun(osl)) for osl in range(20, 20 + random.randrange(3))}

    def all_have_begun():
        return copies() and all(osl in looked or one.is_done for osl, one in reruns.items())

    last = command(last_cancel, all_have_begun, dies=0)
    others = [
        command(lambda: tracker.Tracker(any_copy().directory).send_unsent()),
        command(lambda: any_copy().status()),
        command(lambda: (run := any_copy()).cancel(next(iter(run.directory.work)))),
        command(lambda: any_copy().cancel(), dies=1),
    ]
    commands = [command(submit, lambda: True), *reruns.values(), *random.sample(others, 2), last]

    def nothing_false_is_recorded():
        ended = {end.parent.name for copy in copies() for end in copy.glob("jobs/*/end.json")}
        assert not ended & {job.folder.name for job in slurm.alive}

    interleaving.interleave(commands, random, nothing_false_is_recorded)
    slurm.limit = None
    states = {sb.Run.open(copy).wait(5, progress=False).state for copy in copies()}
    assert states <= {"cancelled"} and not slurm.alive and "had not ended yet" not in caplog.text
    assert cancelled == [len(slurm.jobs)] * bool(copies())
    assert set(Counter(job.folder for job in slurm.jobs).values()) <= {1}


def test_a_rerun_after_a_cancel_is_not_withdrawn_by_it_in_either_copy(slurm):
    submit().cancel()
    for copy in copies():
        run = sb.Run.open(copy).rerun()
        assert len(slurm.alive) == len(run.resubmitted) == 3
        run.cancel()


def test_a_later_cancel_finds_jobs_that_were_recorded_as_ended(slurm):
    run = submit()
    for job in (run.path / "jobs").iterdir():
        (job / "end.json").write_text('{"state": "cancelled"}')
    run.cancel()
    assert not slurm.alive


@pytest.mark.parametrize("answer", [shell.Output(0, "", ""), shell.Output(1, "", "Access/permission denied")])
def test_a_job_that_slurm_keeps_is_an_error_and_is_not_reported_as_cancelled(slurm, monkeypatch, answer):
    run = submit()
    monkeypatch.setattr(cancelling, "PATIENCE_S", 0)
    monkeypatch.setattr(shell, "run", lambda argv, *_, **__: answer if argv[0] == "scancel" else slurm.run(argv))
    with pytest.raises(sb.ClusterError, match="Slurm still has 3"):
        run.cancel()
    assert run.status().state == "pending"


def test_wait_does_not_retry_a_node_failure_from_before_a_cancel(slurm):
    run = submit(jobs=1, retries=1)
    slurm.jobs[0].state = "NODE_FAIL"
    sb.Run.open(copies()[1]).cancel()
    assert run.wait(5, progress=False).state == "failed" and len(slurm.jobs) == 1
