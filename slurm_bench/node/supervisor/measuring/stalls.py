"""Detect that a load makes no progress, and decide whether the client, the router or a worker is at fault."""

from __future__ import annotations

from collections.abc import Callable

from slurm_bench.common import web
from slurm_bench.common.faults import Fault
from slurm_bench.contract.agents import ClientProgress
from slurm_bench.node.supervisor.measuring.telemetry import Telemetry

_CLIENT_START_S = 120
"""The least time that the built-in client gets to send its first heartbeat."""
_RESPONSE_S = 2
"""The time within which a healthy process shows a sign of life: a heartbeat, a response or a token."""


class _StallTimer:
    """Measures for how long a counter has not changed."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._count = 0.0
        self._since = clock()

    def restart(self) -> None:
        self._since = self._clock()

    def seconds(self, count: float) -> float:
        """Take the counter's current value, and return the seconds since it last changed."""
        if count != self._count:
            self._count = count
            self.restart()
        return self._clock() - self._since


class StallWatch:
    """Watches one load. Call the checks repeatedly while the load runs."""

    def __init__(self, telemetry: Telemetry) -> None:
        servers = self._servers = telemetry.servers
        self._telemetry = telemetry
        self._timeout_s = servers.session.stall_s
        self._tokens, self._blanks, self._beats, self._idle = (_StallTimer(servers.agents.clock) for _ in range(4))

    def client_is_frozen(self, report: ClientProgress) -> bool:
        """Return whether the built-in client's heartbeat has stopped."""
        timeout_s = max(self._timeout_s, _RESPONSE_S if report.beats else _CLIENT_START_S)
        return self._beats.seconds(report.beats) > timeout_s

    def check_tokens(self, report: ClientProgress) -> None:
        """Raise a `stall` fault if the built-in client has requests in flight and receives no tokens."""
        if not report.in_flight:
            self._tokens.restart()
        gets_empty_events = self._blanks.seconds(report.blanks) < self._timeout_s / 2 and report.blanks
        silent_s = self._tokens.seconds(report.activity)
        if silent_s <= self._timeout_s or not report.beats or self._beats.seconds(report.beats) > _RESPONSE_S / 2:
            return  # A client that does not run reads nothing, so its silence says nothing about the servers.
        if gets_empty_events and self._telemetry.is_making_tokens(_RESPONSE_S):  # The tokens decode to no text.
            self._tokens.restart()
            return
        raise self._frozen_router() or self._stalled_worker()

    def check_engines(self) -> None:
        """Raise a `stall` fault if the engines' token counters stand still while there is work.

        This is for external clients, which report no progress.
        """
        tokens = self._telemetry.token_count()
        if not self._telemetry.busy_workers():
            self._tokens.restart()
        if self._tokens.seconds(tokens) > self._timeout_s:
            raise self._frozen_router() or self._stalled_worker()
        if self._idle.seconds(tokens) > self._timeout_s:  # The client may only be preparing its prompts.
            self._idle.restart()
            if fault := self._frozen_router():
                raise fault

    def _frozen_router(self) -> Fault | None:
        """Return the fault of a router that no longer responds, if there is one."""
        servers = self._servers
        for name, url in servers.urls.items():
            if servers.processes[name].role != "router":
                continue
            # A router responds to an unknown path by itself, whatever its workers do.
            response = servers.agents.background(web.request, "GET", f"{url}/slurm-bench", None, _RESPONSE_S)
            if not servers.agents.result(response).status:
                return Fault("stall", f"stopped answering, and no token came for {self._timeout_s:g} s", process=name)
        return None

    def _stalled_worker(self) -> Fault:
        workers = self._telemetry.busy_workers() or self._servers.workers
        return Fault("stall", f"produced no token for {self._timeout_s:g} s", process=workers[-1])
