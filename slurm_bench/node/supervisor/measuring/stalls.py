"""Notice that a load makes no progress, and find whose fault that is."""

from __future__ import annotations

from collections.abc import Callable

from slurm_bench.common import web
from slurm_bench.common.faults import Fault
from slurm_bench.contract.agents import ClientProgress
from slurm_bench.node.supervisor.measuring.telemetry import Telemetry
from slurm_bench.node.supervisor.servers.lifecycle import Servers

_CLIENT_START_S = 120
_ANSWER_S = 2


class _Unchanged:
    """How long a count has stood still."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._count = 0.0
        self._since = clock()

    def restart(self) -> None:
        self._since = self._clock()

    def seconds(self, count: float) -> float:
        if count != self._count:
            self._count = count
            self.restart()
        return self._clock() - self._since


class StallWatch:
    """The checks raise the stall."""

    def __init__(self, servers: Servers, telemetry: Telemetry) -> None:
        self._servers = servers
        self._telemetry = telemetry
        self._limit_s = servers.session.stall_s
        self._tokens, self._blanks, self._beats, self._idle = (_Unchanged(servers.agents.clock) for _ in range(4))

    def client_is_frozen(self, said: ClientProgress) -> bool:
        limit_s = max(self._limit_s, _ANSWER_S if said.beats else _CLIENT_START_S)
        return self._beats.seconds(said.beats) > limit_s

    def check_tokens(self, said: ClientProgress) -> None:
        """By what the built-in client has read."""
        if not said.in_flight:
            self._tokens.restart()
        blanks_come = self._blanks.seconds(said.blanks) < self._limit_s / 2 and said.blanks
        silent_s = self._tokens.seconds(said.activity)
        if silent_s <= self._limit_s or not said.beats or self._beats.seconds(said.beats) > _ANSWER_S / 2:
            return  # A client that does not run reads nothing, which says nothing of the servers.
        if blanks_come and self._telemetry.is_making_tokens(_ANSWER_S):  # They decode to no text.
            self._tokens.restart()
            return
        raise self._frozen_router() or self._stalled_worker()

    def check_engines(self) -> None:
        """By the engines' counters, for a client that tells nothing."""
        tokens, busy = self._telemetry.activity()
        if not busy:
            self._tokens.restart()
        if self._tokens.seconds(tokens) > self._limit_s:
            raise self._frozen_router() or self._stalled_worker()
        if self._idle.seconds(tokens) > self._limit_s:  # The client may only be preparing its prompts.
            self._idle.restart()
            if fault := self._frozen_router():
                raise fault

    def _frozen_router(self) -> Fault | None:
        servers = self._servers
        for name, url in servers.urls.items():
            if servers.processes[name].role != "router":
                continue
            # A router answers a path that it does not have by itself, whatever its workers do.
            asked = servers.agents.background(web.request, "GET", f"{url}/slurm-bench", None, _ANSWER_S)
            if not servers.agents.result(asked).status:
                return Fault("stall", f"stopped answering, and no token came for {self._limit_s:g} s", process=name)
        return None

    def _stalled_worker(self) -> Fault:
        workers = self._telemetry.busy_workers() or self._servers.workers
        return Fault("stall", f"produced no token for {self._limit_s:g} s", process=workers[-1])
