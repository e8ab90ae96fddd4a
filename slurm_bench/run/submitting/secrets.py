"""Work out which secrets the jobs of a submission need, and where their values come from.

A run stores only references such as `<<secret:HF_TOKEN>>`. The values reach the jobs in environment variables.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from slurm_bench import markup
from slurm_bench.contract import secret_references
from slurm_bench.errors import InputError
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.site import Site
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec.base import Spec, to_plain
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.secrets import SecretCollector
from slurm_bench.spec.values import FrozenDict

S = TypeVar("S", Benchmark, ClusterSpec)


class MissingSecret(InputError):
    """A job needs a secret that is neither given nor exported."""


def spec_without_secrets(spec: S, collector: SecretCollector) -> S:
    """Return the recipe or cluster with references in the place of its secrets, which go to `collector`."""
    data = spec.to_dict()
    cleaned = collector.extract(data)
    if cleaned == data:
        return spec
    copy = spec.parse(cleaned)
    copy._source = spec.source
    return copy


def _without_secret_arguments(cluster: ClusterSpec) -> ClusterSpec:
    """Move a variable that `runtime_args` sets to a secret into `env`, whose values are on no command line."""
    words: list[str] = []
    moved: dict[str, str] = {}
    for word in cluster.runtime_args:
        is_value = words[-1:] in (["-e"], ["--env"])
        match = re.fullmatch(r"(\w+)=(.*)" if is_value else r"(?:--env=|-e)(\w+)=(.*)", word)
        if match and secret_references.has_reference(word):
            moved[match[1]] = match[2]
            words = words[:-1] if is_value else words
        else:
            words.append(word)
    if not moved:
        return cluster
    return cluster.model_copy(update={"runtime_args": tuple(words), "env": FrozenDict({**cluster.env, **moved})})


def site_without_secrets(site: Site, collector: SecretCollector) -> Site:
    """Return the site with references in its cluster file, and with every value that `collector` has taken."""
    cluster = _without_secret_arguments(spec_without_secrets(site.cluster, collector))
    return replace(site, cluster=cluster, secrets=dict(collector.values))


def _job_specs(jobs: Iterable[Job]) -> Iterable[Spec]:
    """Return the parts of the recipe and of the cluster file that these jobs are made from, each once."""
    specs: list[Spec | None] = []
    for job in jobs:
        specs += [job.site.cluster, *job.task.deployments]
        specs += [spec for point in job.points for spec in (point.load, point.accuracy)]
    return {id(spec): spec for spec in specs if spec}.values()


def needed_by(jobs: Iterable[Job]) -> list[str]:
    """Return the names of the secrets that these jobs refer to."""
    return secret_references.names_in(str([to_plain(spec) for spec in _job_specs(jobs)]))


def look_up(names: Iterable[str], given: Mapping[str, str]) -> dict[str, str]:
    """Return the value of each secret from `given`, or else from the environment. A secret in neither is left out."""
    return {name: value for name in names if (value := given.get(name) or os.environ.get(name))}


def require(names: Collection[str], given: Mapping[str, str]) -> None:
    """Raise `MissingSecret` if any of these secrets is neither in `given` nor in the environment."""
    if missing := [name for name in names if name not in look_up(names, given)]:
        secret, it = ("secret", "it") if len(missing) == 1 else ("secrets", "them")
        raise MissingSecret(
            f"The jobs need the {secret} {markup.join_first(missing, 20)}, and a run stores no secret. "
            f"Export {it} in this shell, and run the command again."
        )


def require_listed(cluster: ClusterSpec, simulated: bool) -> None:
    """Refuse a real run if a variable that the cluster file lists under `secrets` is not exported."""
    missing = [name for name in cluster.secrets if not os.environ.get(name)]
    if missing and not simulated:
        where = cluster.source.locate(("secrets",))
        raise MissingSecret(
            f"{where}secrets names {missing[0]}, which is not set here. Export it, or remove it from the list."
        )


def require_for(jobs: Sequence[Job], site: Site) -> None:
    """Raise `MissingSecret` if a secret that these jobs need is not available. A rehearsal needs none."""
    require_listed(site.cluster, site.rehearse)
    if not site.rehearse:
        require(needed_by(jobs), site.secrets)


def for_rerun(site: Site, run: RunDirectory, is_retry: bool) -> Site:
    """Return the site with the secret values that a rerun has in addition to `--set` and the environment.

    An automatic retry has the values that this process submitted the run with. A run of an earlier release has the
    values that are stored in its files.
    """
    stored = {name: value for name, value in run.stored_secrets.items() if not os.environ.get(name)}
    return replace(site, secrets={**stored, **(run.given_secrets if is_retry else {}), **site.secrets})


def require_for_rerun(jobs: Sequence[Job], site: Site, run: RunDirectory) -> None:
    """Refuse a rerun, also of a rehearsal, that lacks a secret which the run's earlier jobs were given."""
    given_before = {name for submission in run.submissions for name in submission.record.secrets}
    require([name for name in needed_by(jobs) if name in given_before], site.secrets)


def variables(cluster: ClusterSpec, names: Iterable[str], given: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables that carry the cluster's listed secrets, and the secrets `names`, to a job.

    The login node gets the same variables.
    """
    return look_up(cluster.secrets, {}) | secret_references.carriers(look_up(names, given))


def variables_for(jobs: Iterable[Job], site: Site) -> dict[str, str]:
    """Return the environment variables that carry the secrets of these jobs."""
    return variables(site.cluster, needed_by(jobs), site.secrets)


def warnings(jobs: Sequence[Job]) -> list[str]:
    """Return a warning for each secret in a user's own command, where other users of the node may read it.

    Only for a Python program can a secret argument be kept off the command line.
    """
    messages: list[str] = []
    for spec in _job_specs(jobs):
        if not secret_references.names_in(str(data := to_plain(spec))):
            continue
        settings = flatten(data)
        for path, value in settings.items():
            owner, _, field = path.partition("args.")[0].rstrip(".").rpartition(".")
            is_custom = settings.get(f"{owner}.{field}.kind".lstrip(".")) == "custom"
            if field in ("command", "wrapper", "runtime_args") or (is_custom and "args." in path):
                messages += [_command_line_warning(name, path) for name in secret_references.names_in(str(value))]
    return list(dict.fromkeys(messages))


def _command_line_warning(name: str, path: str) -> str:
    unless = "" if path.endswith(("wrapper", "runtime_args")) else ", unless the program is written in Python"
    return (
        f"{path} puts the secret {name} on a command line, which other users of the node can read{unless}. "
        "Give it in `env` or `files` if the program can read it there."
    )
