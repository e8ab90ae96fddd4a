"""This module holds every use of submitit's private API. `tests/test_submitit_adapter.py` fails if that changes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from submitit import AutoExecutor, Executor
from submitit.local.local import LocalExecutor
from submitit.slurm.slurm import SlurmExecutor


class _AnywhereExecutor(SlurmExecutor):
    """A `SlurmExecutor` that can generate sbatch scripts on a machine without Slurm."""

    @classmethod
    def affinity(cls) -> int:
        return 2


_NAMED = ("job_name", "time", "nodes", "partition", "account", "gres", "gpus_per_node", "cpus_per_task", "mem")
"""The options that submitit has a parameter for, and that `update_parameters` can therefore change later."""


def _parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert sbatch options to submitit's parameters. An option whose value is None is left out."""
    named = {name: options.get(name.replace("_", "-")) for name in _NAMED}
    given = {name: value for name, value in options.items() if value is not None}
    rest = {name: value for name, value in given.items() if name.replace("-", "_") not in _NAMED}
    return {**named, "wckey": None, "additional_parameters": rest}  # Many sites refuse submitit's own wckey.


def sbatch_script(options: Mapping[str, Any], body: str) -> str:
    """Return submitit's #SBATCH header for these options, followed by `body` in place of submitit's command."""
    executor = _AnywhereExecutor(folder=".")
    # submitit always asks for a signal. By default it would end our steps 90 s early; at 0 s Slurm sends none.
    signal = options.get("signal") or "B:USR2@0"
    executor.update_parameters(stderr_to_stdout=True, **_parameters({**options, "signal": signal}))
    header = executor._make_submission_file_text("", "").partition("\n\n# command")[0]
    return f"{header}\n\n{body}"


def sbatch_command(script: str) -> list[str]:
    return _AnywhereExecutor(folder=".")._make_submission_command(Path(script))


def slurm_executor(folder: Path, options: Mapping[str, Any], setup: list[str]) -> Executor:
    executor = AutoExecutor(folder, cluster="slurm")
    parameters = {**_parameters(options), "setup": setup}
    executor.update_parameters(**{f"slurm_{name}": value for name, value in parameters.items()})
    return executor


def local_executor(folder: Path, minutes: int, gpus: int, setup: list[str]) -> Executor:
    executor = AutoExecutor(folder, cluster="local")
    executor.update_parameters(timeout_min=minutes, gpus_per_node=gpus, local_setup=setup)
    return executor


def start_local(folder: Path, command: str, time_limit_s: float) -> int:
    """Start a job on this machine, and return the id of the process that ends with it."""
    executor = LocalExecutor(folder=folder)
    executor.update_parameters(timeout_min=time_limit_s / 60 + 2, signal_delay_s=30, stderr_to_stdout=True)
    return int(executor._submit_command(command).job_id)
