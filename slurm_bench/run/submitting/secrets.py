"""The secrets of a submission: which ones its jobs need, and where their values come from."""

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
from slurm_bench.spec.base import Spec, plain
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.secrets import SecretCollector
from slurm_bench.spec.values import FrozenDict

S = TypeVar("S", Benchmark, ClusterSpec)


class MissingSecret(InputError):
    """A job needs a secret that is neither given nor exported."""


def withdrawn(spec: S, collector: SecretCollector) -> S:
    """Return the recipe or cluster with references in the place of its secrets, which go to `collector`."""
    data = spec.to_dict()
    cleaned = collector.withdraw(data)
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
        found = re.fullmatch(r"(\w+)=(.*)" if is_value else r"(?:--env=|-e)(\w+)=(.*)", word)
        if found and secret_references.is_in(word):
            moved[found[1]] = found[2]
            words = words[:-1] if is_value else words
        else:
            words.append(word)
    if not moved:
        return cluster
    return cluster.model_copy(update={"runtime_args": tuple(words), "env": FrozenDict({**cluster.env, **moved})})


def site_without_secrets(site: Site, collector: SecretCollector) -> Site:
    """Return the site with a clean cluster, and with the values of all that `collector` has taken so far."""
    cluster = _without_secret_arguments(withdrawn(site.cluster, collector))
    return replace(site, cluster=cluster, secrets=dict(collector.values))


def _specs_of(jobs: Iterable[Job]) -> Iterable[Spec]:
    """The parts of the recipe and of the cluster file that these jobs are made from, each once."""
    specs: list[Spec | None] = []
    for job in jobs:
        specs += [job.site.cluster, *job.task.deployments]
        specs += [spec for point in job.points for spec in (point.load, point.accuracy)]
    return {id(spec): spec for spec in specs if spec}.values()


def needed_by(jobs: Iterable[Job]) -> list[str]:
    """The names of the secrets that these jobs refer to."""
    return secret_references.names_in(str([plain(spec) for spec in _specs_of(jobs)]))


def values_of(names: Iterable[str], given: Mapping[str, str]) -> dict[str, str]:
    """Look up each secret in `given`, and then in the environment. One that neither has is left out."""
    return {name: value for name in names if (value := given.get(name) or os.environ.get(name))}


def require(names: Collection[str], given: Mapping[str, str]) -> None:
    if missing := [name for name in names if name not in values_of(names, given)]:
        secret, it = ("secret", "it") if len(missing) == 1 else ("secrets", "them")
        raise MissingSecret(
            f"The jobs need the {secret} {markup.some(missing, 20)}, and a run stores no secret. "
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
    """Refuse jobs whose secrets are not at hand. A rehearsal does without them."""
    require_listed(site.cluster, site.rehearse)
    if not site.rehearse:
        require(needed_by(jobs), site.secrets)


def for_rerun(site: Site, run: RunDirectory, is_retry: bool) -> Site:
    """Add the values that a rerun has beside `--set` and the environment.

    An automatic retry has those that this process submitted the run with. A run of an earlier release holds its own.
    """
    stored = {name: value for name, value in run.stored_secrets.items() if not os.environ.get(name)}
    return replace(site, secrets={**stored, **(run.given_secrets if is_retry else {}), **site.secrets})


def require_again(jobs: Sequence[Job], site: Site, run: RunDirectory) -> None:
    """Refuse a rerun, also of a rehearsal, that lacks a secret which the run's earlier jobs were given."""
    given_before = {name for submission in run.submissions for name in submission.record.secrets}
    require([name for name in needed_by(jobs) if name in given_before], site.secrets)


def variables(cluster: ClusterSpec, names: Iterable[str], given: Mapping[str, str]) -> dict[str, str]:
    """The variables that take the cluster's listed secrets, and the secrets `names`, to the login node or a job."""
    return values_of(cluster.secrets, {}) | secret_references.carriers(values_of(names, given))


def variables_for(jobs: Iterable[Job], site: Site) -> dict[str, str]:
    return variables(site.cluster, needed_by(jobs), site.secrets)


def warnings(jobs: Sequence[Job]) -> list[str]:
    """Name each secret in a user's own command. Only a Python program can be given one off its command line."""
    found: dict[str, None] = {}
    for spec in _specs_of(jobs):
        if not secret_references.names_in(str(data := plain(spec))):
            continue
        settings = flatten(data)
        for path, value in settings.items():
            owner, _, field = path.partition("args.")[0].rstrip(".").rpartition(".")
            is_custom = settings.get(f"{owner}.{field}.kind".lstrip(".")) == "custom"
            if field in ("command", "wrapper", "runtime_args") or (is_custom and "args." in path):
                found |= dict.fromkeys(_visible(name, path) for name in secret_references.names_in(str(value)))
    return list(found)


def _visible(name: str, path: str) -> str:
    unless = "" if path.endswith(("wrapper", "runtime_args")) else ", unless the program is written in Python"
    return (
        f"{path} puts the secret {name} on a command line, which other users of the node can read{unless}. "
        "Give it in `env` or `files` if the program can read it there."
    )
