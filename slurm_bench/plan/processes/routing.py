"""This module works out how many consecutive requests the built-in client sends to one of several front ends."""

import math
from collections import Counter
from collections.abc import Sequence

from slurm_bench.contract.processes import Process
from slurm_bench.stack.base import Role
from slurm_bench.stack.routers import ROUTERS

_LONGEST_COMMON_CYCLE = 128
"""A longer cycle would leave most front ends idle, so only the role with the most targets is then kept even."""


def routing_cycle(roles: Sequence[Role], servers: Sequence[Process]) -> int:
    """Return the number of requests with which a front end's round robin reaches a role's targets equally often.

    A target is a process that takes requests, or one of its DP ranks if the router chooses among those.
    """
    deployment = roles[0].deployment
    router = deployment.router
    if not router or router.count == 1:
        return 1
    by_rank = ROUTERS[router.kind].addresses_ranks(deployment)
    serving = Counter(process.role for process in servers if process.is_worker and process.url)
    targets = [serving[role.name] * (role.workers.dp if by_rank else 1) for role in roles]
    common = math.lcm(*targets)
    return common if common <= _LONGEST_COMMON_CYCLE else max(targets)
