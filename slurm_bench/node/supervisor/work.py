"""Where a stage's points come from: the plan and its searches, or `serve`'s inbox."""

from __future__ import annotations

import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from slurm_bench.common import files
from slurm_bench.common.relay import Relay
from slurm_bench.contract import events
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.placeholders import host
from slurm_bench.contract.plan import PointPlan
from slurm_bench.contract.results import PointResult, Progress
from slurm_bench.node.client.handshake import Wish
from slurm_bench.node.supervisor.measuring.clients import Clients
from slurm_bench.node.supervisor.measuring.measurement import Measurement
from slurm_bench.node.supervisor.profiling.recording import ProfiledMeasurement
from slurm_bench.node.supervisor.servers.lifecycle import Servers


class PointSource(ABC):
    survives_faults = True
    """Whether the servers are started again after a fault, for the points that are left."""

    def __init__(self, points: Sequence[PointPlan] = ()) -> None:
        self.waiting = list(points)
        """The points that are known, and not yet handed out."""

    def open(self, servers: Servers) -> None:
        """The servers have started."""
        return None

    @property
    def needs_fresh_servers(self) -> bool:
        """Whether the last point has left the servers unfit for the next."""
        return False

    @abstractmethod
    def next(self, results: Sequence[PointResult]) -> PointPlan | None:
        """The point to measure, given the job's results so far. None when there are no more."""

    def measurement(self, clients: Clients, point: PointPlan) -> Measurement:
        is_profiled = any(process.capture for process in clients.servers.stage.servers)
        return ProfiledMeasurement(clients, point) if is_profiled else Measurement(clients, point)

    def drop(self, point: PointPlan) -> None:
        """It has been cancelled."""
        self.waiting = [other for other in self.waiting if other is not point]

    def review(self, results: Sequence[PointResult]) -> None:
        """The point that was handed out has its result. After a fault, this comes before the servers start again."""
        return None

    def close(self) -> None:
        return None


class Inbox(PointSource):
    """Keeps the servers up while they are used, and hands out the points that are dropped in the job's inbox."""

    survives_faults = False
    _servers: Servers
    _relay: Relay | None = None

    def __init__(self, idle_s: float) -> None:
        super().__init__()
        self._idle_s = idle_s
        self._seen: set[Path] = set()

    def open(self, servers: Servers) -> None:
        self._servers = servers
        servers.dialect(Wish())
        entry = urlsplit(servers.url)
        address = (entry.hostname or "", entry.port or 0)
        # The servers' entry is on loopback. Users reach it through a relay, which asks for the key and sees idleness.
        outward = servers.allocation.placeholders.text(host(0))
        key = os.environ[KEY_VARIABLE] if KEY_VARIABLE in servers.allocation.plan.secrets else None
        self._relay = Relay(outward, 0, lambda: socket.create_connection(address), key)
        servers.allocation.event(events.Serving(outward, self._relay.port))

    def next(self, results: Sequence[PointResult]) -> PointPlan | None:
        assert self._relay
        allocation = self._servers.allocation
        self._relay.last_used = time.monotonic()
        allocation.show(Progress("serving"))
        while not self.waiting:
            if time.monotonic() - self._relay.last_used >= self._idle_s:
                allocation.event(events.Idle())
                return None
            allocation.agents.pause(0.1)
            orders = files.access(lambda: set(allocation.paths.inbox.glob("[0-9]*.json")))
            for order in sorted(orders - self._seen):
                self._seen.add(order)
                self.waiting += files.read(list[PointPlan], order) or []
        return self.waiting.pop(0)

    def close(self) -> None:
        if self._relay:
            self._relay.close()
