"""These fail when submitit moves one of the private hooks that the adapter uses."""

import os

from slurm_bench import submitit_adapter


def test_sbatch_text_has_our_options_and_none_of_submitits_defaults(monkeypatch):
    monkeypatch.setenv("PATH", "")
    text = submitit_adapter.sbatch_script({"job-name": "a b", "nodes": 2, "exclusive": True, "qos": None}, "true\n")
    assert text == "#!/bin/bash\n#SBATCH --exclusive\n#SBATCH --job-name='a b'\n#SBATCH --nodes=2\n\ntrue\n"


def test_the_submission_command_is_sbatch():
    assert submitit_adapter.sbatch_command("job.sbatch") == ["sbatch", "job.sbatch"]


def test_a_local_job_runs_its_command(tmp_path):
    os.waitpid(submitit_adapter.start_local(tmp_path / "logs", "touch 'it ran'", 60), 0)
    assert (tmp_path / "it ran").exists()
