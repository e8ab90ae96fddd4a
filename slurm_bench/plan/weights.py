"""This module lists the models that a role's workers load: folders on the cluster, and Hugging Face repositories."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from slurm_bench.contract.identity import FingerprintedPath, HubModel
from slurm_bench.contract.placeholders import is_path
from slurm_bench.contract.prefetch import Weights
from slurm_bench.contract.processes import Process
from slurm_bench.plan.processes.containers import on_host
from slurm_bench.plan.site import Site, expand_home
from slurm_bench.stack.base import Role
from slurm_bench.stack.routers import engine_stack
from slurm_bench.stack.runtimes.base import is_file

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")


def _is_repository(name: str) -> bool:
    return bool(_REPOSITORY.fullmatch(name)) and not is_file(name)


def _weight_sources(role: Role, site: Site) -> dict[str, str | None]:
    """Return the model and its draft model, each with the revision that the recipe gives."""
    engine = engine_stack(role.deployment)
    model = site.model_path(role.deployment.model)
    drafts = {str(name): revision for name, revision in engine.draft_models(role).items() if name != model}
    return {model: engine.model_revision(role), **drafts}


def _all_sources(role: Role, site: Site) -> dict[str, str | None]:
    """Return the sources of weights and also of tokenizers, each with the revision that the recipe gives."""
    return engine_stack(role.deployment).tokenizers(role) | _weight_sources(role, site)


def _identity_key(name: str, role: Role, site: Site) -> str:
    """Return a model's key in a result. The main model keeps the recipe's name, so that clusters can be compared."""
    model = role.deployment.model
    return f"weights.{model if name == site.model_path(model) else name}"


def host_path(path: str, process: Process, mounts: list[str]) -> str | None:
    """Return where a path that the process sees is on the node, or None if it is inside the process's image."""
    if not process.image:
        return path
    return on_host(path, sorted(mounts, key=lambda mount: -len(mount.split(":")[1])))


def _hub_env(role: Role, worker: Process, site: Site) -> dict[str, str]:
    """Return the worker's Hugging Face and proxy variables, with their paths as they are outside the container."""
    env = {name: value for name, value in worker.env.items() if name.startswith("HF_") or "proxy" in name.lower()}
    if folder := role.args.get("download-dir"):
        env["HF_HUB_CACHE"] = str(folder)
    if worker.image:  # The login shell's HF_HUB_CACHE does not reach a container.
        env.setdefault("HF_HUB_CACHE", f"{env['HF_HOME']}/hub")
        mounts = [*site.cluster.mounts, *map(expand_home, role.mounts)]
        env |= {name: host_path(env[name], worker, mounts) or env[name] for name in ("HF_HOME", "HF_HUB_CACHE")}
    return env


def hub_models(role: Role, worker: Process, site: Site) -> Iterator[HubModel]:
    """Yield the role's Hugging Face repositories, each at the revision that the engine is told to load."""
    engine = engine_stack(role.deployment)
    required, env = bool(engine.loads_weights(role)), _hub_env(role, worker, site)
    certain = required and not any("MODELSCOPE" in name for name in worker.env)
    pinned = engine.revision_flags(role, site.model_path(role.deployment.model), site.revisions)
    for name, revision in _all_sources(role, site).items():
        if not _is_repository(name):
            continue
        weights = Weights(name, str(revision or "main"), env, certain)
        if name in pinned:
            weights = replace(weights, revision=site.revisions[name], pinned_from=weights.revision)
        follows_main = certain and not revision and name in _weight_sources(role, site)
        expected = site.revisions.get(name) if follows_main else None
        yield HubModel(_identity_key(name, role, site), weights, required, follows_main, expected)


def to_fetch(role: Role, worker: Process, site: Site) -> list[Weights]:
    """Return the repositories to prefetch. A tokenizer's is left to the engine, as it may hold weights nobody loads."""
    if engine_stack(role.deployment).loads_weights(role) is False:
        return []
    models = hub_models(role, worker, site)
    return [model.weights for model in models if model.weights.repository in _weight_sources(role, site)]


def folders(role: Role, worker: Process, site: Site) -> Iterator[FingerprintedPath]:
    """Yield the models that are not on Hugging Face.

    One inside the image is left out, since the image identifies it.
    """
    required = bool(engine_stack(role.deployment).loads_weights(role))
    model, mounts = site.model_path(role.deployment.model), [*site.cluster.mounts, *role.mounts]
    for name in _all_sources(role, site):
        if is_path(name):
            path = host_path(name, worker, mounts) or (name if name == model else None)
            if path:
                yield FingerprintedPath(_identity_key(name, role, site), path, required)
        elif required and not _is_repository(name):  # Such as s3://bucket/model, which nothing here can read.
            yield FingerprintedPath(_identity_key(name, role, site), name)
