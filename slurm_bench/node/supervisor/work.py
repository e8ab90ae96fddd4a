"""The work that is done on running servers: a queue of work items, each of which hands out points to measure."""

from __future__ import annotations

import itertools
import os
import socket
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from slurm_bench.common import files
from slurm_bench.common.faults import Fault
from slurm_bench.common.relay import Relay
from slurm_bench.contract import events
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.placeholders import host
from slurm_bench.contract.plan import PointPlan, SearchPlan
from slurm_bench.contract.results import LaunchedProcess, PointResult, Progress
from slurm_bench.node.client.handshake import DialectRequirements
from slurm_bench.node.supervisor.measuring.clients import Clients
from slurm_bench.node.supervisor.measuring.measurement import Measurement
from slurm_bench.node.supervisor.profiling.recording import ProfileRecording
from slurm_bench.node.supervisor.records import Records
from slurm_bench.node.supervisor.servers.lifecycle import Servers


class Work(ABC):
    """A fixed point or a search. It stays in the queue until it is done, so it outlasts a restart of the servers."""

    def __init__(self, records: Records, plan: PointPlan | SearchPlan, template: PointPlan) -> None:
        self.plan = plan
        self.template = template
        """A point that has the same client and the same kind of load as all of the item's points."""
        self.is_done = False
        self._records = records

    @abstractmethod
    def next_point(self) -> PointPlan | None:
        """Return the point to measure, which stays the same until it has a result. None if the item has just ended."""

    @abstractmethod
    def measure(self, clients: Clients, point: PointPlan) -> PointResult:
        """Measure the point once. The session may call this again, as after an outage."""

    @abstractmethod
    def complete(self, result: PointResult) -> None:
        """Record the point's result, and move on."""

    @abstractmethod
    def fail(self, point: PointPlan, fault: Fault, commands: Sequence[LaunchedProcess]) -> None:
        """Record that a fault has left the point without metrics, and move on."""


class FixedPoint(Work):
    """A work item that consists of one point."""

    def __init__(self, records: Records, point: PointPlan) -> None:
        super().__init__(records, point, point)

    def next_point(self) -> PointPlan:
        return self.template

    def measure(self, clients: Clients, point: PointPlan) -> PointResult:
        if clients.servers.is_profiled:
            return ProfileRecording(clients, point).run()
        return Measurement(clients, point).run()

    def complete(self, result: PointResult) -> None:
        self._records.add(result)
        self.is_done = True

    def fail(self, point: PointPlan, fault: Fault, commands: Sequence[LaunchedProcess]) -> None:
        self._records.fail([point], fault, commands)
        self.is_done = True


class WorkQueue:
    """The planned work of one session, in order."""

    survives_faults = True
    """Whether the servers are started again after a fault, for the work that is left."""

    def __init__(self, items: Iterable[Work] = ()) -> None:
        self._items = deque(items)

    @property
    def remaining(self) -> list[Work]:
        return [item for item in self._items if not item.is_done]

    def next_item(self) -> Work | None:
        """Return the first item that is not done, or None if there is no more work."""
        while self._items and self._items[0].is_done:
            self._items.popleft()
        return self._items[0] if self._items else None

    def open(self, servers: Servers) -> None:
        """Called once the servers have started."""

    def close(self) -> None:
        """Called before the servers stop."""


class Inbox(WorkQueue):
    """The queue of `serve`: it keeps the servers up until they are idle, and hands out points from the job's inbox."""

    survives_faults = False
    _servers: Servers
    _relay: Relay | None = None

    def __init__(self, records: Records, idle_s: float) -> None:
        super().__init__()
        self._records = records
        self._idle_s = idle_s
        self._seen: set[Path] = set()

    def open(self, servers: Servers) -> None:
        self._servers = servers
        servers.dialect(DialectRequirements())
        addresses = itertools.cycle([(url.hostname or "", url.port or 0) for url in map(urlsplit, servers.front_ends)])
        # Users reach the front ends through a relay, which gives each connection to the next in turn. It also checks
        # the API key and tracks idle time.
        public_host = servers.allocation.placeholders.text(host(0))
        key = os.environ[KEY_VARIABLE] if KEY_VARIABLE in servers.allocation.plan.secrets else None
        self._relay = Relay(public_host, 0, lambda: socket.create_connection(next(addresses)), key)
        servers.allocation.event(events.Serving(public_host, self._relay.port))

    def next_item(self) -> Work | None:
        assert self._relay
        allocation = self._servers.allocation
        self._relay.last_used = time.monotonic()
        allocation.show(Progress("serving"))
        while not (item := super().next_item()):
            if time.monotonic() - self._relay.last_used >= self._idle_s:
                allocation.event(events.Idle())
                return None
            allocation.agents.pause(0.1)
            files.access(lambda: files.look_again(allocation.paths.folder, [allocation.paths.inbox]))
            paths = files.access(lambda: set(allocation.paths.inbox.glob("[0-9]*.json")))
            for path in sorted(paths - self._seen):
                self._seen.add(path)
                self._items += (FixedPoint(self._records, point) for point in files.read(list[PointPlan], path) or [])
        return item

    def close(self) -> None:
        if self._relay:
            self._relay.close()
