"""These fail when submitit moves one of the private hooks that the adapter uses."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from slurm_bench import submitit_adapter
from tests.helpers.support import plan


def test_the_header_is_submitits_and_has_no_default_that_would_harm_the_job(monkeypatch):
    monkeypatch.setenv("PATH", "")
    options = {"job-name": "a b", "nodes": 2, "exclusive": True, "qos": None, "output": "slurm.log"}
    assert submitit_adapter.sbatch_script(options, "true\n").splitlines() == [
        "#!/bin/bash",
        "",
        "# Parameters",
        "#SBATCH --exclusive",
        "#SBATCH --job-name='a b'",
        "#SBATCH --nodes=2",
        "#SBATCH --open-mode=append",
        "#SBATCH --output=slurm.log",
        "#SBATCH --signal=B:USR2@0",
        "",
        "true",
    ]


def test_plans_made_in_many_threads_keep_their_own_partition_and_time():
    def script(minutes):
        return plan(partition=f"p{minutes}", time=minutes).jobs[0].script

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            scripts = dict(zip(range(1, 400), pool.map(script, range(1, 400)), strict=True))
    finally:
        sys.setswitchinterval(interval)
    for minutes, text in scripts.items():
        assert f"--partition=p{minutes}\n" in text and f"--time={minutes}\n" in text


def test_the_submission_command_is_sbatch():
    assert submitit_adapter.sbatch_command("job.sbatch") == ["sbatch", "job.sbatch"]


def test_a_local_job_runs_its_command(tmp_path):
    os.waitpid(submitit_adapter.start_local(tmp_path / "logs", "touch 'it ran'", 60), 0)
    assert (tmp_path / "it ran").exists()
