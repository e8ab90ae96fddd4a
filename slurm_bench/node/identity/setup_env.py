"""Record how setup lines changed PATH and the like, so that the login node can follow them without running them."""

from __future__ import annotations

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


def for_job(login_env: Mapping[str, str]) -> dict[str, str]:
    """The variable that tells a job what the lookup variables were before any setup line."""
    return {LOGIN_ENV_VARIABLE: json.dumps({name: login_env[name] for name in LOOKUP_VARIABLES if name in login_env})}


def at_login(job_env: Mapping[str, str]) -> dict[str, str]:
    """The lookup variables as the job was submitted with them. An empty one was not set."""
    given = json.loads(job_env[LOGIN_ENV_VARIABLE]) if LOGIN_ENV_VARIABLE in job_env else job_env
    return {name: given.get(name, "") for name in LOOKUP_VARIABLES}


def exported(folder: Path) -> dict[str, str]:
    """What the recipe's setup lines exported, from the `export -p` output that their script saved."""
    found: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in (folder / SETUP_EXPORTS).read_text(errors="replace").splitlines():
            with contextlib.suppress(ValueError, IndexError):
                name, _, value = shlex.split(line)[-1].partition("=")
                found[name] = value
    return found


def changes(job_env: Mapping[str, str], own: Mapping[str, str], of_recipe: Mapping[str, str]) -> dict[str, str]:
    """What setup lines did to a process with the variables `own`. `of_recipe` is what the recipe's lines exported."""
    before, after = {**at_login(job_env), **own}, {**job_env, **own, **of_recipe}
    changed = {name: after.get(name, "") for name in LOOKUP_VARIABLES if after.get(name, "") != before.get(name, "")}
    for name in ("PATH", "PYTHONPATH"):
        if name in changed and before.get(name):
            changed[name] = f":{changed[name]}:".replace(f":{before[name]}:", f":{_INHERITED}:")[1:-1]
    return changed


def with_changes(env: Mapping[str, str], changed: Mapping[str, str]) -> dict[str, str]:
    after = {**env, **{name: value.replace(_INHERITED, env.get(name, "")) for name, value in changed.items()}}
    return {name: value for name, value in after.items() if value or name not in LOOKUP_VARIABLES}


def filled(own: Mapping[str, str], cache: Path) -> dict[str, str]:
    """A process's variables, with the home and cache folders of this machine."""
    return {name: placeholders.with_folders(value, cache) for name, value in own.items()}
