"""Run load clients against one start of the servers, and watch for stalls while they run."""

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
from slurm_bench.contract.plan import LoadPlan, PointPlan
from slurm_bench.contract.processes import Process
from slurm_bench.contract.results import LaunchedProcess, Progress
from slurm_bench.contract.search import LoadEstimates
from slurm_bench.node.supervisor.allocation import Launched
from slurm_bench.node.supervisor.measuring.stalls import StallWatch
from slurm_bench.node.supervisor.measuring.telemetry import Telemetry
from slurm_bench.node.supervisor.servers.diagnose import describe_exit
from slurm_bench.node.supervisor.servers.lifecycle import Servers


class PromptHistory:
    def __init__(self) -> None:
        self._file_loads = 0
        """The number of loads from prompts files since the caches were last flushed."""
        self._sent: set[tuple[object, ...]] = set()
        """The `_prompt_key` of each load of synthetic prompts since the caches were last flushed."""

    def clear(self) -> None:
        """Forget all loads. Call this once the servers' caches have been flushed."""
        self._file_loads = 0
        self._sent.clear()

    def next_load(self, load: LoadPlan, repeat: int) -> tuple[int, int]:
        """Record a load that is about to be sent, and return what it needs to get uncached prompts.

        That is the number of earlier loads from prompts files that may still be cached, and the seed to use.
        """
        if load.prompts_sha256:
            self._file_loads += 1
            return self._file_loads - 1, load.seed
        if load.client == "aiperf" and not load.sets_lengths:  # Another seed would replay other traces.
            return 0, load.seed
        seed = load.seed
        while _prompt_key(load, seed, repeat) in self._sent:
            seed += 1
        self._sent.add(_prompt_key(load, seed, repeat))
        return 0, seed


def _prompt_key(load: LoadPlan, seed: int, repeat: int) -> tuple[object, ...]:
    """Return the values that determine a load's synthetic prompts.

    An external client draws its prompts from the seed alone, and is given the next seed for each repeat.
    """
    return (load.salt, seed, repeat) if load.client == "builtin" else (load.client, seed + repeat)


class PointCancelled(Exception):
    """Raised when the user has cancelled the point whose load is running."""


class Clients:
    def __init__(self, servers: Servers, can_close_streams: bool = True) -> None:
        self.servers = servers
        self.can_close_streams = can_close_streams
        """False once these servers have been seen to keep working on requests whose streams were closed."""
        self.history = PromptHistory()
        self._allocation = servers.allocation
        self._agents = servers.agents
        self._builtin: tuple[Process, Launched] | None = None
        """The planned process of the built-in client that is running, and its launch."""
        self.cancel_file: Path | None = None
        """The file whose appearance cancels the current point."""

    @cached_property
    def telemetry(self) -> Telemetry:
        return Telemetry(self.servers)

    def start_early(self, points: Iterable[PointPlan]) -> None:
        """Start the built-in client if any of the points uses it, so that it gets ready while weights load."""
        if process := next((point.process for point in points if point.process.is_builtin_client), None):
            self._ensure_builtin(process)

    def _ensure_builtin(self, process: Process) -> Launched:
        """Return the built-in client, starting it unless it already runs with the same planned command."""
        if self._builtin:
            planned, launched = self._builtin
            if planned == process and launched.child not in self._agents.exits:
                return launched
            self._agents.call(process.node, agents.Stop(launched.child))
        self._builtin = process, self._allocation.start(process)
        return self._builtin[1]

    def send(
        self, process: Process, order: agents.LoadOrder, progress: Progress
    ) -> tuple[LaunchedProcess, LoadEstimates | None]:
        """Have the built-in client send one load, and wait until the load ends.

        Return the client's command, and its estimates if the order had it watch the load.
        Raise a fault if the client fails or the servers stall, and `PointCancelled` if the user cancels the point.
        """
        client = self._ensure_builtin(process)
        self._agents.result(client.started)  # An order that overtook the start would be lost.
        self._agents.progress[client.child] = agents.ClientProgress()
        self._agents.call(process.node, agents.SendLoad(client.child, order))
        self._allocation.show(progress)
        watch = StallWatch(self.telemetry)

        def is_over() -> bool:
            return client.child in self._agents.exits or self._agents.progress[client.child].finished

        while not self._agents.until(is_over, 0.25):
            self._check_not_cancelled()
            report = self._agents.progress[client.child]
            if watch.client_is_frozen(report):
                raise self._stop_frozen(process, client)
            watch.check_tokens(report)
            is_warming = report.is_warming and order.records and not order.watch
            shown = Progress("warming up", progress.point) if is_warming else replace(progress, done=report.done)
            self._allocation.show(shown, every_s=0.5)
        if client.child in self._agents.exits:
            raise self._diagnose_exit(process, client)
        return client.command, self._agents.progress[client.child].estimates

    def run(self, process: Process, out: Path, progress: Progress, seed: int = 0) -> LaunchedProcess:
        """Run an external client in the folder `out` until it exits, and return its command.

        Stalls are detected from the engines' counters. Secrets in the client's files are masked, even if it fails.
        """
        shutil.rmtree(out, ignore_errors=True)  # From before a requeue.
        client = self._allocation.start(process, out=files.make_folder(out), seed=seed)
        try:
            self._agents.result(client.started)
        except Fault as fault:
            if fault.kind == "image":
                fault.kind = "client"
            raise
        self._allocation.show(progress)
        watch = StallWatch(self.telemetry)
        try:
            while not self._agents.until(lambda: client.child in self._agents.exits, 0.25):
                self._check_not_cancelled()
                watch.check_engines()
        finally:
            self._agents.gather({0: self._agents.background(self._allocation.mask.folder, out)}, 600)
        if self._agents.exits[client.child] != 0:
            raise self._diagnose_exit(process, client)
        self._agents.call(process.node, agents.Stop(client.child))
        return client.command

    def _check_not_cancelled(self) -> None:
        if self.cancel_file and files.exists(self.cancel_file):
            raise PointCancelled

    def _stop_frozen(self, process: Process, client: Launched) -> Fault:
        """Stop a frozen built-in client, so that the next point gets a new one, and return its fault."""
        self._builtin = None
        self._agents.call(process.node, agents.Stop(client.child))
        what = f"stopped running for {self.servers.session.stall_s:g} s. The servers are not at fault"
        return self._allocation.process_fault("client", process, what)

    def _diagnose_exit(self, process: Process, client: Launched) -> Fault:
        """Return the fault of a client that has exited. If a server has died, raise that fault instead."""
        lines = self._allocation.stop_and_read_log(client)
        self.servers.check_alive()
        fault = self._allocation.process_fault("client", process, describe_exit(self._agents.exits[client.child]))
        fault = causes.explain_from_output(fault, lines, self.servers.session.diagnostics.signatures)
        if fault.kind not in ("disk_full", "node_failure"):
            fault.kind = "client"
        return fault
