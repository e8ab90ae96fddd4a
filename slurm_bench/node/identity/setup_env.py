"""Record how setup lines changed the lookup variables, such as PATH, PYTHONPATH and HF_HOME.

The login node can then apply the same changes without running the setup lines.
"""

import contextlib
import json
import shlex
from collections.abc import Mapping
from pathlib import Path

from slurm_bench.contract import placeholders
from slurm_bench.contract.environment import LOGIN_ENV_VARIABLE
from slurm_bench.contract.identity import LOOKUP_VARIABLES
from slurm_bench.contract.processes import SETUP_EXPORTS

_INHERITED = "<<inherited>>"
"""In a recorded value, the placeholder for the value that the variable had before the setup lines."""


def for_job(login_env: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that gives a job the login shell's lookup variables, from before any setup line."""
    return {LOGIN_ENV_VARIABLE: json.dumps({name: login_env[name] for name in LOOKUP_VARIABLES if name in login_env})}


def at_login(job_env: Mapping[str, str]) -> dict[str, str]:
    """Return the lookup variables that the job was submitted with. One that was not set is empty."""
    login_env = json.loads(job_env[LOGIN_ENV_VARIABLE]) if LOGIN_ENV_VARIABLE in job_env else job_env
    return {name: login_env.get(name, "") for name in LOOKUP_VARIABLES}


def read_exports(folder: Path) -> dict[str, str]:
    """Return the variables that the recipe's setup lines exported, from the `export -p` output saved in `folder`."""
    exports: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in (folder / SETUP_EXPORTS).read_text(errors="replace").splitlines():
            with contextlib.suppress(ValueError, IndexError):
                name, _, value = shlex.split(line)[-1].partition("=")
                exports[name] = value
    return exports


def find_changes(
    job_env: Mapping[str, str], process_env: Mapping[str, str], exports: Mapping[str, str]
) -> dict[str, str]:
    """Return the lookup variables that setup lines changed for a process, with their new values.

    `job_env` is the job's environment after the cluster's setup lines, `process_env` holds the process's planned
    variables, and `exports` holds what the recipe's setup lines exported.
    """
    before, after = {**at_login(job_env), **process_env}, {**job_env, **process_env, **exports}
    changed = {name: after.get(name, "") for name in LOOKUP_VARIABLES if after.get(name, "") != before.get(name, "")}
    for name in ("PATH", "PYTHONPATH"):
        if name in changed and before.get(name):
            changed[name] = f":{changed[name]}:".replace(f":{before[name]}:", f":{_INHERITED}:")[1:-1]
    return changed


def apply_changes(env: Mapping[str, str], changed: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with the result of `find_changes` applied. Lookup variables that end up empty are removed."""
    after = {**env, **{name: value.replace(_INHERITED, env.get(name, "")) for name, value in changed.items()}}
    return {name: value for name, value in after.items() if value or name not in LOOKUP_VARIABLES}


def expand_folders(process_env: Mapping[str, str], cache: Path) -> dict[str, str]:
    """Return a process's variables with this machine's home and cache folders filled in."""
    return {name: placeholders.with_folders(value, cache) for name, value in process_env.items()}
