"""Run the clients of one start of the servers, and watch them for a stall."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents
from slurm_bench.contract.plan import PointPlan
from slurm_bench.contract.processes import Process
from slurm_bench.contract.results import Command, Progress
from slurm_bench.contract.search import LoadEstimates
from slurm_bench.node.supervisor.allocation import Launched
from slurm_bench.node.supervisor.measuring.stalls import StallWatch
from slurm_bench.node.supervisor.measuring.telemetry import Telemetry
from slurm_bench.node.supervisor.servers.diagnose import describe_exit
from slurm_bench.node.supervisor.servers.lifecycle import Servers


class PointCancelled(Exception):
    """The user has cancelled the point whose load is running."""


class Clients:
    def __init__(self, servers: Servers, can_close_streams: bool = True) -> None:
        self.servers = servers
        self.can_close_streams = can_close_streams
        """False once these servers have been seen to keep working on requests whose streams were closed."""
        self._allocation = servers.allocation
        self._agents = servers.agents
        self._speaking: tuple[Process, Launched] | None = None
        self.cancel: Path | None = None
        """The file that cancels the point."""
        self.estimates: LoadEstimates | None = None
        """Of the last load, if it was a search's."""

    @cached_property
    def telemetry(self) -> Telemetry:
        return Telemetry(self.servers)

    def start_early(self, points: Iterable[PointPlan]) -> None:
        """The built-in client starts while the servers load."""
        if process := next((point.process for point in points if point.process.is_builtin_client), None):
            self._running(process)

    def _running(self, process: Process) -> Launched:
        """One process serves every point that plans the same command."""
        if self._speaking:
            planned, launched = self._speaking
            if planned == process and launched.child not in self._agents.exits:
                return launched
            self._agents.call(process.node, agents.Stop(launched.child))
        self._speaking = process, self._allocation.start(process)
        return self._speaking[1]

    def send(self, process: Process, order: agents.LoadOrder, progress: Progress) -> Command:
        """Have the built-in client send one load, to its end."""
        client = self._running(process)
        self._agents.result(client.started)  # An order that overtook the start would be lost.
        self._agents.progress[client.child] = agents.ClientProgress()
        self._agents.call(process.node, agents.Tell(client.child, order))
        self._allocation.show(progress)
        watch = StallWatch(self.servers, self.telemetry)

        def is_over() -> bool:
            return client.child in self._agents.exits or self._agents.progress[client.child].finished

        while not self._agents.until(is_over, 0.25):
            self._check_wanted()
            said = self._agents.progress[client.child]
            if watch.client_is_frozen(said):
                raise self._frozen(process, client)
            watch.check_tokens(said)
            is_warming = said.is_warming and order.records and not order.watch
            now = Progress("warming up", progress.point) if is_warming else replace(progress, done=said.done)
            self._allocation.show(now, every_s=0.5)
        if client.child in self._agents.exits:
            raise self._failure(client)
        self.estimates = self._agents.progress[client.child].estimates
        return client.command

    def run(self, process: Process, out: Path, progress: Progress, seed: int = 0) -> Command:
        """Run a program of someone else's to its end, watching the engines' counters for a stall."""
        shutil.rmtree(out, ignore_errors=True)  # From before a requeue.
        client = self._allocation.start(process, out=files.make_folder(out), seed=seed)
        try:
            self._agents.result(client.started)
        except Fault as fault:
            fault.kind = "client" if fault.kind == "image" else fault.kind
            raise
        self._allocation.show(progress)
        watch = StallWatch(self.servers, self.telemetry)
        try:
            while not self._agents.until(lambda: client.child in self._agents.exits, 0.25):
                self._check_wanted()
                watch.check_engines()
        finally:
            self._agents.gather({0: self._agents.background(self._allocation.mask.folder, out)}, 600)
        if self._agents.exits[client.child] != 0:
            raise self._failure(client)
        self._agents.call(process.node, agents.Stop(client.child))
        return client.command

    def _check_wanted(self) -> None:
        if self.cancel and files.exists(self.cancel):
            raise PointCancelled

    def _fault_of(self, client: Launched, what: str) -> Fault:
        name, node = client.command.name, client.command.node
        headline = f"{name} on {node} {what}."
        return Fault("client", headline, role="client", process=name, node=node, log=self._allocation.log(name))

    def _frozen(self, process: Process, client: Launched) -> Fault:
        """The next point gets a new client."""
        self._speaking = None
        self._agents.call(process.node, agents.Stop(client.child))
        stall_s = self.servers.session.stall_s
        return self._fault_of(client, f"stopped running for {stall_s:g} s. The servers are not at fault")

    def _failure(self, client: Launched) -> Fault:
        lines = self._allocation.last_words(client)
        self.servers.check_alive()
        fault = self._fault_of(client, describe_exit(self._agents.exits[client.child]))
        fault = causes.from_output(fault, lines, self.servers.session.diagnostics.signatures)
        if fault.kind not in ("disk_full", "node_failure"):
            fault.kind = "client"
        return fault
