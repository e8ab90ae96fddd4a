"""Decide whether a failure is due to an outage, so that the work is repeated and not reported as failed."""

from __future__ import annotations

import time

from slurm_bench.common import disk
from slurm_bench.contract import events
from slurm_bench.contract.results import Error
from slurm_bench.node.supervisor.allocation import Allocation
from slurm_bench.node.supervisor.nodes.outages import Outage

_MAX_RETRIES = 3
"""How often one point may be repeated because of outages."""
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
"""The kinds of error that are never retried, whatever outage came before them."""


class Retries:
    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self._healthy_at = time.monotonic()
        self._reasons: dict[str | None, list[str]] = {}
        """The cause of each retry, by point id. The key None is for failures outside any point."""
        self._last_outage: Outage | None = None
        """The outage for which the latest retry was granted."""

    def mark_healthy(self, moment: float) -> None:
        """Note that the servers were healthy at `moment`, so that earlier outages explain no failure.

        Any later outage may, because a server can fail some time after an outage has ended.
        """
        self._healthy_at = moment

    def allows(self, error: Error, point_id: str | None, *, on_same_servers: bool = False) -> bool:
        """Return whether an outage explains the error, and if so record the retry.

        This first waits for any outage to end, and raises the fault of one that lasts. One outage allows one retry on
        the same servers, and one on new servers.
        """
        earlier = self._reasons.setdefault(point_id, [])
        allocation = self._allocation
        if error.kind in _NEVER_FROM_OUTAGES or len(earlier) == _MAX_RETRIES or allocation.disk.fault:
            return False
        allocation.disk.wait_until_it_works()
        outage = allocation.agents.outages.since(self._healthy_at)
        if on_same_servers and outage is self._last_outage:
            outage = None
        if not outage and (earlier or not _mentions_disk_error(error)):
            return False
        self._last_outage = outage
        cause = str(outage or "the disk failed")
        earlier.append(cause)
        allocation.event(events.Retry(f"{cause}. " + error.message.partition("\n")[0], point_id))
        return True

    def reasons(self, point_id: str) -> list[str]:
        """Return descriptions of the outages for which the point was measured again."""
        return list(dict.fromkeys(self._reasons.get(point_id, ())))


def _mentions_disk_error(error: Error) -> bool:
    """Return whether the error's message shows a disk error.

    The supervisor may have missed a disk failure that was brief, on another node, or limited to one folder.
    """
    is_client_or_disk = error.role == "client" or error.kind == "disk_failure"
    return disk.mentions_broken_disk(error.message) or (
        is_client_or_disk and disk.mentions_unwritable_disk(error.message)
    )
