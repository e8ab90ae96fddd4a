"""What `wait` prints into a pipe while it follows a run."""

import time

from slurm_bench.api import display
from slurm_bench.run.tracking.status import JobStatus, Status


def status(*jobs):
    return Status("path", "run", "running", False, list(jobs), [])


def test_a_job_that_has_not_been_asked_about_is_not_shown_with_an_empty_state(capsys):
    with display.live(True) as show:
        show(status(JobStatus("fe", "1", "pending", None, "")), "")
    assert capsys.readouterr().err.splitlines()[1] == "  fe (1): pending"


def test_an_hour_of_progress_in_a_long_queue_takes_few_lines_and_a_lost_connection_is_told_at_once(capsys, monkeypatch):
    queued = [JobStatus(f"job-{n}", str(n), "pending", "PENDING", "queued: Priority") for n in range(300)]
    with display.live(True) as show:
        for second in range(3600):
            monkeypatch.setattr(time, "monotonic", lambda second=second: second)
            now = status(JobStatus("first", "1", "running", "RUNNING", f"measuring {second}/3600"), *queued)
            show(now, "")
        assert 10 < capsys.readouterr().err.count("measuring") < 20
        show(now, "The connection was lost.")
    assert capsys.readouterr().err.endswith("and 299 more jobs in the queue\nThe connection was lost.\n")
