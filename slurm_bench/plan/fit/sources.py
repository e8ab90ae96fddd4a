"""This module says where a role's models are, and under which key the cluster keeps what the role logged."""

from __future__ import annotations

from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.memory.facts import ModelSource
from slurm_bench.contract.memory.logged import MemoryKey
from slurm_bench.contract.placeholders import is_path
from slurm_bench.contract.processes import Process
from slurm_bench.plan import weights
from slurm_bench.plan.site import Site
from slurm_bench.stack.abbreviations import with_full_flags
from slurm_bench.stack.base import Role
from slurm_bench.stack.routers import engine_stack


def model_sources(role: Role, worker: Process | None, site: Site) -> list[ModelSource]:
    """Return where the role's model is, and then where each of its draft models is.

    A rehearsal has no `worker` that loads a model. The sources are then those of a worker outside any container.
    """
    env = {name: value for name, value in {**site.cluster.env, **role.env}.items() if value is not None}
    worker = worker or Process(role.name, role.name, 0, [], [], env)
    model = site.model_path(role.deployment.model)
    drafts = [str(name) for name in engine_stack(role.deployment).draft_models(with_full_flags(role)) if name != model]
    on_hub = {each.weights.repository: each.weights for each in weights.hub_models(role, worker, site)}
    mounts = [*site.cluster.mounts, *role.mounts]

    def source(name: str) -> ModelSource:
        if name in on_hub:
            return ModelSource(repository=on_hub[name])
        return ModelSource(folder=(weights.host_path(name, worker, mounts) if is_path(name) else None) or name)

    return [source(name) for name in (model, *drafts)]


def memory_key(role: Role, site: Site) -> MemoryKey:
    """Return the role's key. It has the image's name and not its digest, which is unknown before a submission."""
    deployment, workers = role.deployment, role.workers
    image = site.cluster.images.get(role.image or "", role.image)
    program = [deployment.engine.kind, image, getattr(deployment.engine, "version", None)]
    parallelism = [workers.tp, workers.dp, workers.ep, workers.pp]
    layout = [*program, site.model_path(deployment.model), deployment.hardware, role.name, parallelism]
    settings = [role.args, {**site.cluster.env, **role.env}, role.setup, role.mounts, repr(workers.moe)]
    return MemoryKey(digest_of(layout)[:24], digest_of(settings)[:24], role.args)
