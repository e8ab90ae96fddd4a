"""Have Slurm send one mail when all jobs of a submission have ended.

Slurm mails about single jobs only. So a small job without GPUs waits for the others, and Slurm mails about that one.
Its exit code, which the mail's subject shows, says whether every point succeeded.
"""

from __future__ import annotations

from pathlib import Path

from slurm_bench.common import files, shell
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.login import Refusal
from slurm_bench.contract.login.mail import Mail
from slurm_bench.contract.manifest import SubmissionRecord
from slurm_bench.contract.paths import RunPaths, submission_file
from slurm_bench.contract.results import PointResult
from slurm_bench.node.schedulers import slurm_commands

_WHEN = "END,FAIL"


def arrange(mail: Mail, run: RunPaths, ids: dict[str, str], env: Variables) -> str | None:
    """Arrange the mail for the jobs with these ids, by name. Return what to tell the user about it."""
    try:
        states = slurm_commands.query_queue({name: run.job(name).folder for name in ids}, list(ids.values()), env)
    except Refusal as refusal:
        return f"Slurm will send no mail: {refusal}"
    unfinished = [job.id for job in states.values() if job.id and job.state not in slurm_commands.ENDED_STATES]
    if not mail.script:
        if not unfinished:
            return None
        return _mail_about(unfinished[0], mail.address, env) or f"Slurm will mail {mail.address} when the job ends."
    options = [f"--mail-type={_WHEN}", f"--mail-user={mail.address}", "--output=/dev/null"]
    if unfinished:
        options.append(f"--dependency=afterany:{':'.join(unfinished)}")
    done = slurm_commands.sbatch(["sbatch", *options], mail.script_options, env, input=mail.script, cwd=run.root)
    if not done.code:
        return f"Slurm will mail {mail.address} when all jobs have ended. One more job, without GPUs, waits for that."
    warning = f"Slurm refused the job that sends the mail ({slurm_commands.error_message(done)})."
    if not unfinished:
        return warning
    last = max(unfinished, key=int)
    return _mail_about(last, mail.address, env) or f"{warning} The mail comes when the last job, {last}, ends."


def _mail_about(job_id: str, address: str, env: Variables) -> str | None:
    command = ["scontrol", "update", f"JobId={job_id}", f"MailType={_WHEN}", f"MailUser={address}"]
    done = shell.run(command, slurm_commands.TIMEOUT_S, env=slurm_commands.clean_env(env))
    return f"Slurm will send no mail: {slurm_commands.error_message(done)}" if done.code else None


def main(argv: list[str]) -> int:
    """Return 0 if every point of the submission numbered `argv[0]` has succeeded. This runs in the run's folder."""
    run = RunPaths(Path.cwd())
    record = files.read(SubmissionRecord, run.root / submission_file(int(argv[0])))
    if not record:
        return 1
    results = (files.read(PointResult, run.result(*attempt)) for job in record.jobs for attempt in job.attempts.items())
    return 0 if all(result and result.state == "succeeded" for result in results) else 1
