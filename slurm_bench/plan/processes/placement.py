"""Put workers on nodes and GPUs."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench.errors import FieldError
from slurm_bench.spec import sizes
from slurm_bench.stack.base import Member, Role


def place(roles: Sequence[Role]) -> list[Member]:
    """The processes of every worker, in the order of the roles. The largest go first, each where it first fits."""
    per_node = roles[0].hardware.gpus_per_node
    used: list[int] = []
    members: dict[str, list[Member]] = {role.key: [] for role in roles}
    for role in sorted(roles, key=lambda role: -role.workers.gpus):
        size = role.workers.gpus if per_node else 0
        span = -(-size // per_node) if per_node else 1
        if span > 1 and size % per_node:
            largest = max(("tp", "dp", "pp"), key=lambda name: getattr(role.workers, name))
            raise FieldError(
                role.path(largest),
                f"makes a worker of {size} GPUs (tp × dp × pp), which does not fit nodes of {per_node}. "
                f"Use at most {per_node}, or a multiple of it.",
            )
        count = role.workers.count
        sizes.check_role(role.path("count"), processes=count * span, gpus=count * role.workers.gpus)
        for index in range(count):
            name = f"{role.name}-{index}"
            if span > 1:
                nodes = tuple(range(len(used), len(used) + span))
                used += [per_node] * span
                members[role.key] += [Member(role, name, rank, nodes, tuple(range(per_node))) for rank in range(span)]
                continue
            node = next((node for node, taken in enumerate(used) if taken + size <= per_node), len(used))
            if node == len(used):
                used.append(0)
            members[role.key].append(Member(role, name, 0, (node,), tuple(range(used[node], used[node] + size))))
            used[node] += size
    return [member for role in roles for member in members[role.key]]
