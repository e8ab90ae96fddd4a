"""Plan the mail that Slurm sends when a submission's jobs have ended. `node/schedulers/mail.py` tells how."""

from dataclasses import replace

from slurm_bench.contract.ids import slug
from slurm_bench.contract.login.mail import Mail
from slurm_bench.contract.manifest import SubmissionRecord
from slurm_bench.plan.prefetch import prefetch_resources
from slurm_bench.plan.sbatch import NODE_ARCHIVE, job_script
from slurm_bench.plan.site import Site

_TIME_LIMIT_S = 300
"""The job only runs the cluster's setup lines and reads the results. A short limit lets Slurm start it in any gap."""


def plan_mail(address: str, title: str, record: SubmissionRecord, site: Site) -> Mail | None:
    """Return the mail for a submission of the benchmark `title`, or None if the submission measures nothing."""
    measuring = [job for job in record.jobs if job.attempts]
    if len(measuring) < 2:
        return Mail(address) if measuring else None
    small = site.cluster.model_copy(update={"cpus_per_gpu": 1, "memory_gb_per_gpu": 1})
    resources = replace(prefetch_resources(small), time_s=_TIME_LIMIT_S)
    program = f"code/{NODE_ARCHIVE} mail-outcome {record.number}"
    return Mail(address, job_script(slug(title), resources, site.script_body, program), resources.option_names)
