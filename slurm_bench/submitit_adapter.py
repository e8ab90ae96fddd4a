"""Every use of submitit's private hooks. `tests/test_submitit_adapter.py` fails when they move."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from submitit.local.local import LocalExecutor
from submitit.slurm.slurm import SlurmExecutor


class _AnywhereExecutor(SlurmExecutor):
    """Writes sbatch text on a machine that may have no Slurm."""

    @classmethod
    def affinity(cls) -> int:
        return 2


@cache
def _executor() -> _AnywhereExecutor:
    return _AnywhereExecutor(folder=".")


def sbatch_script(options: Mapping[str, Any], body: str) -> str:
    """A batch script with `options` as its #SBATCH lines. None leaves an option out."""
    executor = _executor()
    executor.parameters = {}
    # submitit's defaults serve its pickled jobs: a wckey that sites refuse, and a signal that would end ours early.
    executor.update_parameters(
        use_srun=False,
        wckey=None,
        stderr_to_stdout=True,
        additional_parameters={name.replace("-", "_"): value for name, value in options.items() if value is not None},
    )
    header = executor._make_submission_file_text("", "").partition("\n\n# command")[0].splitlines()
    keep = [line for line in header if line.startswith("#SBATCH") and options.get(_option(line)) is not None]
    return "\n".join([header[0], *dict.fromkeys(keep), "", body])


def _option(line: str) -> str:
    return line.removeprefix("#SBATCH --").partition("=")[0]


def sbatch_command(script: str) -> list[str]:
    return _executor()._make_submission_command(Path(script))


def start_local(folder: Path, command: str, time_limit_s: float) -> int:
    """Start a job on this machine, and return the id of the process that ends with it."""
    executor = LocalExecutor(folder=folder)
    executor.update_parameters(timeout_min=time_limit_s / 60 + 2, signal_delay_s=30, stderr_to_stdout=True)
    return int(executor._submit_command(command).job_id)
