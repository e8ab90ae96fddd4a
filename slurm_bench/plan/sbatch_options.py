"""This module checks the user's sbatch options, and refuses those whose jobs could not be run or followed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from slurm_bench.errors import FieldError, InputError

_LAYOUT = "is set by the planner. The layout comes from the recipe."
_OWN_VALUE = "is set by the planner. The job needs its own value."
_OTHER_CLUSTER = "would hide the job from `status` and `cancel`. Name one cluster, with `options: {clusters: NAME}`."
_OTHER_USER = "would run the job as someone who cannot write the run's folder. Submit as that user instead."
_CONTAINER = "would put the whole job in a container, away from Slurm's commands. Set `runtime` instead."
_REFUSED = {
    **dict.fromkeys(("nodes", "array", "hetjob", "packjob"), _LAYOUT),
    **dict.fromkeys(("ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu", "ntasks-per-tres"), _LAYOUT),
    **dict.fromkeys(("output", "error", "chdir", "export", "export-file", "wrap"), _OWN_VALUE),
    **dict.fromkeys(("clusters", "cluster-constraint"), _OTHER_CLUSTER),
    **dict.fromkeys(("uid", "gid"), _OTHER_USER),
    **dict.fromkeys(("container", "container-image"), _CONTAINER),
    **dict.fromkeys(("help", "usage", "version"), "would queue no job. Remove it."),
    "quiet": "would keep sbatch from printing the job's id. Remove it.",
    "wait": "would keep sbatch from returning. Use `submit --wait` instead.",
    "test-only": "would queue no job. `doctor` asks Slurm whether it would accept the jobs.",
}
"""The refused options, each with the reason."""
_LONG_NAMES = {
    "N": "nodes",
    "n": "ntasks",
    "a": "array",
    "o": "output",
    "e": "error",
    "D": "chdir",
    "M": "clusters",
    "h": "help",
    "V": "version",
    "Q": "quiet",
    "W": "wait",
}
"""The long names of those of the refused options that have a short name."""
_CLUSTER_OPTIONS = ("clusters", "cluster")
_HANDLED_SIGNAL = re.compile(r"(B|BR|RB):(SIG)?(TERM|INT|HUP|USR2)(@\d+)?", re.IGNORECASE)
"""The values of `--signal` that go to the supervisor alone, and on which it ends the job in order."""
_PLANNED_VALUES = re.compile(r"\s--(export[= ]ALL|ntasks-per-node[= ]1)(?!\S)")
"""The options that every job has. A template may repeat them."""


def as_text(value: Any) -> str:
    """Return an option's value as sbatch takes it."""
    return ",".join(map(str, value if isinstance(value, list) else [value]))


def named_cluster(options: Mapping[str, Any]) -> str | None:
    """Return the cluster to which a cluster file's `options` send its jobs, or None for the login node's own."""
    return next((as_text(options[name]) for name in _CLUSTER_OPTIONS if options.get(name)), None)


def fixed_gpus(options: Mapping[str, Any]) -> tuple[str, int] | None:
    """Return the option that fixes the number of GPUs on each node, and that number, or None if none does."""
    for name, pattern in (
        ("gres", r"(?:^|,)gpu(?::[\w.-]+)?:(\d+)(?=,|$)"),
        ("gpus-per-node", r"(?:^|[,:])(\d+)(?=,|$)"),
    ):
        if counts := re.findall(pattern, as_text(options.get(name))):
            return name, sum(map(int, counts))
    return None


def _why_refused(option: str) -> str | None:
    """Return why a job may not have this sbatch option, as the rest of a sentence, or None if it may.

    `option` is a name without dashes. sbatch also takes any unambiguous beginning of a long name.
    """
    name = _LONG_NAMES.get(option, "") if len(option) == 1 else option
    return next((reason for refused, reason in _REFUSED.items() if name and refused.startswith(name)), None)


def check_options(options: Mapping[str, Any], field: str) -> None:
    """Raise `FieldError` for an sbatch option that the cluster file may not give. `field` is its section there."""
    for name, value in options.items():
        if name.startswith("-") or len(name) == 1:
            raise FieldError((field, name), "is a short option. Write its long name.")
        if field == "options" and name in _CLUSTER_OPTIONS:
            if value is True or not re.fullmatch(r"(?!all$)[\w.-]*", as_text(value), re.IGNORECASE):
                raise FieldError((field, name), "must name one cluster, because a run's jobs wait for each other.")
        elif reason := _why_refused(name):
            raise FieldError((field, name), reason)
        elif name == "signal" and value and not _HANDLED_SIGNAL.fullmatch(as_text(value)):
            raise FieldError((field, name), "would kill the job's processes. Write B:TERM@SECONDS to end it early.")
        if isinstance(value, dict) or re.search(r"[\x00-\x1f]", as_text(value)):
            raise FieldError((field, name), "must be one line of text, since it goes on an #SBATCH line.")


def check_directives(template: str, body: str) -> None:
    """Raise `InputError` for a refused option in a template's #SBATCH lines, which count until its first command."""
    for number, line in enumerate(body.splitlines(), start=1):
        if line.strip() and not line.lstrip().startswith("#"):
            return
        if not line.startswith("#SBATCH"):
            continue
        unquoted = re.sub(r""""[^"]*"|'[^']*'""", "TEXT", line.removeprefix("#SBATCH")).partition("#")[0]
        for names in re.findall(r"\s(?:--([\w-]+)|-(\w)|(hetjob|packjob))", _PLANNED_VALUES.sub("", unquoted)):
            if reason := _why_refused(name := "".join(names)):
                raise InputError(f"{template}:{number}: the sbatch option `{name}` {reason}")
