"""This module assigns workers to nodes and GPUs."""

from collections.abc import Sequence

from slurm_bench.errors import FieldError
from slurm_bench.spec import sizes
from slurm_bench.stack.base import AnyDeployment, Member, Role


def first_worker_node(deployment: AnyDeployment) -> int:
    return 1 if deployment.head_node else 0


def place(roles: Sequence[Role]) -> list[Member]:
    """Return the members of every worker, in the order of the roles.

    The largest workers are placed first, each on the first node with enough free GPUs. A head node gets none.
    Raise `FieldError` for a multi-node worker that does not fill whole nodes.
    """
    per_node = roles[0].hardware.gpus_per_node
    first_node = first_worker_node(roles[0].deployment)
    used_gpus: list[int] = []  # For each node, from `first_node` on.
    members: dict[str, list[Member]] = {role.key: [] for role in roles}
    for role in sorted(roles, key=lambda role: -role.workers.gpus):
        size = role.workers.gpus if per_node else 0
        if role.spans_nodes and size % per_node != 0:
            largest = max(("tp", "dp", "pp"), key=lambda name: getattr(role.workers, name))
            raise FieldError(
                role.path(largest),
                f"makes a worker of {size} GPUs (tp × dp × pp), which does not fit nodes of {per_node}. "
                f"Use at most {per_node}, or a multiple of it.",
            )
        count = role.workers.count
        span = size // per_node if role.spans_nodes else 1
        sizes.check_role(role.path("count"), processes=count * span, gpus=count * role.workers.gpus)
        for index in range(count):
            name = f"{role.name}-{index}"
            if span > 1:
                nodes = tuple(first_node + len(used_gpus) + rank for rank in range(span))
                used_gpus += [per_node] * span
                members[role.key] += [Member(role, name, rank, nodes, tuple(range(per_node))) for rank in range(span)]
                continue
            node = next((node for node, taken in enumerate(used_gpus) if taken + size <= per_node), len(used_gpus))
            if node == len(used_gpus):
                used_gpus.append(0)
            gpus = tuple(range(used_gpus[node], used_gpus[node] + size))
            members[role.key].append(Member(role, name, 0, (first_node + node,), gpus))
            used_gpus[node] += size
    return [member for role in roles for member in members[role.key]]
