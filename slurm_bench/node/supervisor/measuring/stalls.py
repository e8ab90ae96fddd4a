"""Detect that a load makes no progress, and decide whether the client, the router or a worker is at fault."""

from __future__ import annotations

from collections.abc import Callable

from slurm_bench.common import web
from slurm_bench.common.faults import Fault
from slurm_bench.contract.agents import ClientProgress
from slurm_bench.node.supervisor.measuring.telemetry import Telemetry
from slurm_bench.node.supervisor.nodes.agents import Agents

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


def _responds(router_url: str, timeout_s: float) -> bool:
    """Every router responds to this path by itself, if only with 404. vllm-router would forward an unknown one."""
    return bool(web.request("GET", f"{router_url}/liveness", None, timeout_s).status)


class _FrontEndWatch:
    """Asks one of several front ends for a response now and then.

    If one freezes, the others keep the tokens flowing, so the client's progress would never show it.
    """

    def __init__(self, agents: Agents, name: str, url: str, timeout_s: float) -> None:
        self._agents, self._name, self._url, self._timeout_s = agents, name, url, timeout_s
        self._asked_at = self._responded_at = agents.clock()

    def _ask(self) -> None:
        if _responds(self._url, self._timeout_s):
            self._responded_at = self._agents.clock()

    def check(self) -> None:
        now = self._agents.clock()
        if now - self._responded_at > self._timeout_s + _RESPONSE_S:
            raise Fault("stall", f"stopped answering for {self._timeout_s:g} s", process=self._name)
        if now - self._asked_at > self._timeout_s / 4:
            self._asked_at = now
            self._agents.background(self._ask)


class StallWatch:
    """Watches one load. Call the checks repeatedly while the load runs."""

    def __init__(self, telemetry: Telemetry) -> None:
        servers = self._servers = telemetry.servers
        self._telemetry = telemetry
        self._timeout_s = servers.session.stall_s
        self._tokens, self._blanks, self._beats, self._idle = (_StallTimer(servers.agents.clock) for _ in range(4))
        self._routers = {name: url for name, url in servers.urls.items() if servers.processes[name].role == "router"}
        several = self._routers if len(self._routers) > 1 else {}
        self._front_ends = [_FrontEndWatch(servers.agents, *router, self._timeout_s) for router in several.items()]

    def client_is_frozen(self, report: ClientProgress) -> bool:
        """Return whether the built-in client's heartbeat has stopped."""
        timeout_s = max(self._timeout_s, _RESPONSE_S if report.beats else _CLIENT_START_S)
        return self._beats.seconds(report.beats) > timeout_s

    def check_tokens(self, report: ClientProgress) -> None:
        """Raise a `stall` fault if the built-in client has requests in flight and receives no tokens."""
        self._check_front_ends()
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
        self._check_front_ends()
        tokens = self._telemetry.token_count()
        if not self._telemetry.busy_workers():
            self._tokens.restart()
        if self._tokens.seconds(tokens) > self._timeout_s:
            raise self._frozen_router() or self._stalled_worker()
        if self._idle.seconds(tokens) > self._timeout_s:  # The client may only be preparing its prompts.
            self._idle.restart()
            if fault := self._frozen_router():
                raise fault

    def _check_front_ends(self) -> None:
        for front_end in self._front_ends:
            front_end.check()

    def _frozen_router(self) -> Fault | None:
        """Return the fault of a router that no longer responds, if there is one."""
        agents = self._servers.agents
        for name, url in self._routers.items():
            if not agents.result(agents.background(_responds, url, _RESPONSE_S)):
                return Fault("stall", f"stopped answering, and no token came for {self._timeout_s:g} s", process=name)
        return None

    def _stalled_worker(self) -> Fault:
        workers = self._telemetry.busy_workers() or self._servers.workers
        return Fault("stall", f"produced no token for {self._timeout_s:g} s", process=workers[-1])
