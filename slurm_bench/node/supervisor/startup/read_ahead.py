"""Have each node read its workers' weights into its page cache while the engine is still starting."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from slurm_bench.contract import events
from slurm_bench.contract.plan import SessionPlan
from slurm_bench.contract.read_ahead import Outcome, ReadAhead, StopReadingAhead
from slurm_bench.node.supervisor.nodes.agents import Agents

_STOP_TIMEOUT_S = 2
"""How long servers that are ready wait for a silent node to confirm that it has stopped reading."""


class WeightReading:
    def __init__(self, agents: Agents, cache: Path, record: Callable[[events.Event], None]) -> None:
        self._agents = agents
        self._cache = cache
        self._record = record
        self._session: SessionPlan | None = None
        self._outcomes: dict[int, Future[Outcome]] = {}

    def begin(self, session: SessionPlan) -> None:
        """Start reading for a session, without waiting for any node. This happens only once for each session."""
        if session is self._session:
            return
        self._session = session
        self._outcomes = {
            weights.node: self._agents.ask(weights.node, ReadAhead(weights, str(self._cache)))
            for weights in session.read_ahead
        }
        for node, outcome in self._outcomes.items():
            outcome.add_done_callback(partial(self._report, node))

    def _report(self, node: int, outcome: Future[Outcome]) -> None:
        if not outcome.exception():
            self._agents.background(self._record, events.WeightsReadAhead(self._agents.names[node], outcome.result()))

    def end(self) -> None:
        """Stop the nodes that are still reading, so that nothing is measured beside them."""
        reading = [node for node, outcome in self._outcomes.items() if not outcome.done()]
        self._agents.gather({node: self._agents.ask(node, StopReadingAhead()) for node in reading}, _STOP_TIMEOUT_S)
