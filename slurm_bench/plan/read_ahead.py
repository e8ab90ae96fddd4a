"""This module decides which nodes read the weights ahead. A node does so only where that is certain to be of use."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench.contract.processes import Process
from slurm_bench.contract.read_ahead import NodeWeights
from slurm_bench.plan.fit.sources import model_sources
from slurm_bench.plan.site import Site
from slurm_bench.stack.base import Role
from slurm_bench.stack.routers import engine_stack

_GIB_PER_GPU = 8
"""The host memory that is left for each rank of an engine: its libraries, its buffers and its compilers."""
_GIB_PER_CPU_WORKER = 2
_COPIES_PER_CPU_WORKER = 2
"""A worker without GPUs holds the weights in host memory, and may convert them to a type of twice the size."""


def _loads_whole_checkpoint(role: Role) -> bool:
    """Return whether each of the role's nodes reads all the weights through the page cache.

    A node of a worker that spans nodes needs only some layers under PP, and only some experts under EP.
    """
    takes_a_part = role.spans_nodes and (role.workers.pp > 1 or role.workers.ep > 1)
    return engine_stack(role.deployment).reads_through_page_cache(role) and not takes_a_part


def _for_node(node: int, workers: Sequence[tuple[Role, Process]], site: Site) -> NodeWeights | None:
    """Return what a node reads, or None if one of its workers loads otherwise or offloads an unknown amount."""
    models, reserved_gib, copies = [], 0.0, 0
    for role, process in workers:
        offloaded_gib = engine_stack(role.deployment).offloaded_gib_per_gpu(role)
        if offloaded_gib is None or not _loads_whole_checkpoint(role):
            return None
        models += [model for model in model_sources(role, process, site) if model not in models]
        if role.hardware.vendor == "none":
            reserved_gib += role.workers.gpus * (_GIB_PER_CPU_WORKER + offloaded_gib)
            copies += role.workers.dp * _COPIES_PER_CPU_WORKER
        else:
            reserved_gib += len(process.gpus) * (_GIB_PER_GPU + offloaded_gib)
    return NodeWeights(node, models, reserved_gib, copies)


def weights_by_node(roles: Sequence[Role], servers: Sequence[Process], site: Site) -> list[NodeWeights]:
    """Return the weights that each node reads ahead. A node without a worker reads none."""
    if site.rehearse or not site.cluster.read_ahead:
        return []
    by_name = {role.name: role for role in roles}
    on_node: dict[int, list[tuple[Role, Process]]] = {}
    for process in (process for process in servers if process.is_worker):
        for node in process.nodes:
            on_node.setdefault(node, []).append((by_name[process.role], process))
    return [weights for node, workers in on_node.items() if (weights := _for_node(node, workers, site))]
