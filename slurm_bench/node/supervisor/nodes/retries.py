"""Decide whether a failure is due to an outage, so that the work is repeated and not reported as failed."""

from __future__ import annotations

import time

from slurm_bench.common import disk
from slurm_bench.contract import events
from slurm_bench.contract.results import Error
from slurm_bench.node.supervisor.allocation import Allocation
from slurm_bench.node.supervisor.nodes.outages import Outage

_MOST_RETRIES = 3
_NEVER_FROM_OUTAGES = (
    "out_of_memory",
    "bad_argument",
    "cache_hits",
    "node_failure",
    "slurm",
    "time_limit",
    "moved",
    "cancelled",
)


class Retries:
    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self._healthy_at = time.monotonic()
        self._reasons: dict[str | None, list[str]] = {}
        self._last_excuse: Outage | None = None

    def servers_were_healthy(self, moment: float) -> None:
        """A server may fail some time after an outage, so only an outage before this moment explains nothing."""
        self._healthy_at = moment

    def allows(self, error: Error, point: str | None, *, on_same_servers: bool = False) -> bool:
        """Waits for any outage to end, and raises the fault of one that does not.

        One outage allows one retry on the same servers, and one on new ones.
        """
        earlier = self._reasons.setdefault(point, [])
        if error.kind in _NEVER_FROM_OUTAGES or len(earlier) == _MOST_RETRIES:
            return False
        allocation = self._allocation
        if allocation.disk.fault:
            return False
        allocation.disk.wait_until_it_works()
        outage = allocation.agents.outages.since(self._healthy_at)
        if on_same_servers and outage is self._last_excuse:
            outage = None
        if not outage and (earlier or not _names_the_disk(error)):
            return False
        self._last_excuse = outage
        cause = str(outage or "the disk failed")
        earlier.append(cause)
        allocation.event(events.Retry(f"{cause}. " + error.message.partition("\n")[0], point))
        return True

    def reasons(self, point: str) -> list[str]:
        """The outages for which this point was measured again."""
        return list(dict.fromkeys(self._reasons.get(point, ())))


def _names_the_disk(error: Error) -> bool:
    """The supervisor may have missed a failure that was brief, on another node, or in one folder alone."""
    is_clients = error.role == "client" or error.kind == "disk_failure"
    return disk.is_named_in(error.message) or (is_clients and disk.is_refusal_in(error.message))
