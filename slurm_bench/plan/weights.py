"""The models that a role's workers load: folders of the cluster, and repositories on Hugging Face."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from slurm_bench.contract.identity import HubModel, Location
from slurm_bench.contract.placeholders import is_path
from slurm_bench.contract.prefetch import Weights
from slurm_bench.contract.processes import Process
from slurm_bench.plan.processes.containers import on_host
from slurm_bench.plan.site import Site, at_home
from slurm_bench.stack.base import Role
from slurm_bench.stack.routers import engine_of
from slurm_bench.stack.runtimes.base import is_file

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")


def _is_repository(name: str) -> bool:
    return bool(_REPOSITORY.fullmatch(name)) and not is_file(name)


def _with_weights(role: Role, site: Site) -> dict[str, str | None]:
    """The model and its draft model, each with the revision that the recipe gives."""
    engine = engine_of(role.deployment)
    model = site.model_path(role.deployment.model)
    drafts = {str(name): revision for name, revision in engine.repositories(role).items() if name != model}
    return {model: engine.given_revision(role), **drafts}


def _every_model(role: Role, site: Site) -> dict[str, str | None]:
    return engine_of(role.deployment).tokenizers(role) | _with_weights(role, site)


def _key(name: str, role: Role, site: Site) -> str:
    """The deployment's model keeps the recipe's name, so that two clusters' copies of it can be compared."""
    model = role.deployment.model
    return f"weights.{model if name == site.model_path(model) else name}"


def outside(path: str, process: Process, mounts: list[str]) -> str | None:
    """Where a path of this process is on the node. None if it lies in the process's image."""
    if not process.image:
        return path
    return on_host(path, sorted(mounts, key=lambda mount: -len(mount.split(":")[1])))


def _hub_env(role: Role, worker: Process, site: Site) -> dict[str, str]:
    env = {name: value for name, value in worker.env.items() if name.startswith("HF_") or "proxy" in name.lower()}
    if folder := role.args.get("download-dir"):
        env["HF_HUB_CACHE"] = str(folder)
    if worker.image:  # The login shell's does not reach a container.
        env.setdefault("HF_HUB_CACHE", f"{env['HF_HOME']}/hub")
        mounts = [*site.cluster.mounts, *map(at_home, role.mounts)]
        env |= {name: outside(env[name], worker, mounts) or env[name] for name in ("HF_HOME", "HF_HUB_CACHE")}
    return env


def hub_models(role: Role, worker: Process, site: Site) -> Iterator[HubModel]:
    """Each has the revision that this role's engine is told to load."""
    engine = engine_of(role.deployment)
    reads, env = bool(engine.reads_model(role)), _hub_env(role, worker, site)
    certain = reads and not any("MODELSCOPE" in name for name in worker.env)
    pinned = engine.pins(role, site.model_path(role.deployment.model), site.revisions)
    for name, revision in _every_model(role, site).items():
        if not _is_repository(name):
            continue
        weights = Weights(name, str(revision or "main"), env, certain)
        if name in pinned:
            weights = replace(weights, revision=site.revisions[name], pinned_from=weights.revision)
        follows_main = certain and not revision and name in _with_weights(role, site)
        expected = site.revisions.get(name) if follows_main else None
        yield HubModel(_key(name, role, site), weights, reads, follows_main, expected)


def to_fetch(role: Role, worker: Process, site: Site) -> list[Weights]:
    """A tokenizer's repository is left to the engine, because it may hold weights that nobody loads."""
    if engine_of(role.deployment).reads_model(role) is False:
        return []
    models = hub_models(role, worker, site)
    return [model.weights for model in models if model.weights.repository in _with_weights(role, site)]


def folders(role: Role, worker: Process, site: Site) -> Iterator[Location]:
    """The models that are paths. One that lies in the image is identified by the image."""
    required = bool(engine_of(role.deployment).reads_model(role))
    model, mounts = site.model_path(role.deployment.model), [*site.cluster.mounts, *role.mounts]
    for name in _every_model(role, site):
        if is_path(name):
            path = outside(name, worker, mounts) or (name if name == model else None)
            if path:
                yield Location(_key(name, role, site), path, required)
        elif required and not _is_repository(name):  # Such as s3://bucket/model, which nothing here can read.
            yield Location(_key(name, role, site), name)
