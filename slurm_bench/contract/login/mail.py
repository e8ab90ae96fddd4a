"""Define what the login node needs in order to have Slurm send one mail at a submission's end."""

from dataclasses import dataclass, field
from typing import Optional


@dataclass(frozen=True)
class Mail:
    address: str
    script: Optional[str] = None
    """The script of the job that waits for the others. With None there is one job, and the mail is about that job."""
    script_options: list[str] = field(default_factory=list)
    """The names of the sbatch options that the script sets."""
