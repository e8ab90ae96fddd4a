"""Measure a point while its workers are profiled, and reduce their traces to the time in each kernel."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from slurm_bench.common import files, web
from slurm_bench.common.faults import Fault
from slurm_bench.common.masking import masked_excerpt
from slurm_bench.contract import agents
from slurm_bench.contract.plan import PointPlan
from slurm_bench.contract.processes import Process
from slurm_bench.contract.profiling import (
    END_MARK,
    KEPT_KERNELS,
    TRACES,
    Kernel,
    ProfileSummary,
    RankProfile,
    RoleProfile,
)
from slurm_bench.contract.results import Caveat, PointResult, Progress
from slurm_bench.node.supervisor.measuring.clients import Clients
from slurm_bench.node.supervisor.measuring.measurement import Measurement
from slurm_bench.node.supervisor.profiling.window import Window, get_capture

_LONGER_LOAD_HINT = "Send more requests, or longer answers, so that the load outlasts the window."


def average_over_ranks(leader: Process, ranks: Sequence[RankProfile]) -> RoleProfile:
    """Return a role's profile: the longest kernels, with their calls and times averaged over the ranks.

    If any rank has GPU kernels, processes without them, such as a front end, are not counted as ranks.
    """
    ranks = [rank for rank in ranks if rank.on_gpu] or ranks
    sums: dict[str, Kernel] = {}
    for kernel in (kernel for rank in ranks for kernel in rank.kernels):
        before = sums.get(kernel.name, Kernel(kernel.name, 0, 0))
        sums[kernel.name] = Kernel(kernel.name, before.calls + kernel.calls, before.ms + kernel.ms)
    longest = sorted(sums.values(), key=lambda kernel: -kernel.ms)[:KEPT_KERNELS]
    means = [Kernel(kernel.name, kernel.calls / len(ranks), kernel.ms / len(ranks)) for kernel in longest]
    total_ms = sum(kernel.ms for kernel in sums.values()) / len(ranks)
    by_requests = bool(leader.capture and leader.capture.routes.counts_requests)
    return RoleProfile(leader.role, leader.name, ranks[0].on_gpu, len(ranks), total_ms, means, by_requests)


class ProfileRecording:
    """Measures a point with the profiler's window open, and then collects and reduces the workers' traces."""

    def __init__(self, clients: Clients, point: PointPlan) -> None:
        self._clients = clients
        self._point = point
        self._servers = clients.servers
        self._allocation = self._servers.allocation
        self._agents = self._servers.agents
        self._profiled = [process for process in self._servers.session.servers if process.capture]
        """All processes that run under the profiler."""
        self._leaders = [process for process in self._profiled if process.url]
        """The profiled processes that serve HTTP. A worker that spans nodes has only one."""
        self._capture = get_capture(self._leaders[0])
        self._window: Window | None = None

    def _watch_for_window(self, point: PointPlan) -> None:
        """Start waiting for the moment to open the window. Called just before the load is sent."""
        is_warm = point.process.is_builtin_client and not point.load.is_steady
        self._window = Window(self._clients.telemetry, self._leaders, point.load, 0 if is_warm else point.load.warmup)

    def run(self) -> PointResult:
        """Return the point's result with its profile. The point fails if no profile could be collected."""
        try:
            result = Measurement(self._clients, self._point, on_load_start=self._watch_for_window).run()
        except Fault:
            self._servers.needs_restart = True  # The workers may still be recording.
            raise
        finally:
            watching = self._window.close() if self._window else None
        assert self._window and watching
        self._agents.result(watching)
        notes = []
        for leader in self._leaders:
            if first := get_capture(leader).routes.first_step:
                steps = f"{first} to {first + self._capture.steps}"
                notes.append(f"{leader.name} recorded its steps {steps}, which may be in the warm-up.")
        if self._window.is_short:
            notes.append("The load has under two waves of requests, so the profile is not of a steady state.")
        result = result.with_caveats(Caveat("profile", note) for note in notes)
        try:
            result.profile = self._collect(self._window)
        except Fault as fault:
            if fault.kind != "profile":
                raise
            self._servers.needs_restart = True
            result.state, result.error = "failed", result.error or fault.to_error()
        return result

    def _fault(self, process: Process, what: str, hint: str | None = None) -> Fault:
        return self._allocation.process_fault("profile", process, what, hint)

    def _trace_folder(self, process: Process) -> Path:
        return self._allocation.paths.process_folder(process.name) / TRACES

    def _find_traces(self, process: Process) -> list[str]:
        return self._agents.call(process.node, agents.FindTraces(str(self._trace_folder(process)), self._capture.files))

    def _collect(self, window: Window) -> ProfileSummary:
        """Have the workers write their traces, reduce the traces, and keep them with the point."""
        self._allocation.show(Progress("writing the traces of", self._point.id))
        try:
            self._stop_recording(window)
            if self._capture.program:
                self._end_workers()
            self._allocation.show(Progress("reducing the traces of", self._point.id))
            return ProfileSummary(self._capture.kind, self._capture.steps, self._reduce())
        finally:
            self._keep_traces()

    def _stop_recording(self, window: Window) -> None:
        """Wait until every worker that was told to record has written its trace.

        A worker writes within an engine step, so it has finished once it responds to any request that waits for a step.
        That is the stop request, or a cache flush if the engine has already stopped by itself and would not accept a
        second stop.
        """
        routes, responses = self._capture.routes, {}
        with_routes = [leader for leader in self._leaders if routes.start]
        for leader in with_routes:
            if leader.name not in window.asked:
                raise self._fault(leader, "recorded nothing: the load ended before it was steady", _LONGER_LOAD_HINT)
            if not (response := self._agents.result(window.asked[leader.name])).is_success:
                raise self._fault(
                    leader, f"would not record: {response.status or ''} {masked_excerpt(response.text, 200)}"
                )
            path = routes.stop if routes.stops_twice or not self._find_traces(leader) else leader.routes["flush"]
            url = f"{self._servers.urls[leader.name]}{path}"
            responses[leader.name] = self._agents.background(web.request, "POST", url, None, self._capture.timeout_s)
        for leader, response in zip(with_routes, self._agents.results(responses.values())):
            if not response.status:
                raise self._timeout_fault(leader)

    def _timeout_fault(self, process: Process) -> Fault:
        hint = "Raise profile.timeout, or lower profile.steps."
        return self._fault(process, f"had not written its trace after {self._capture.timeout_s:g} s", hint)

    def _end_workers(self) -> None:
        """End the workers, because an external profiler writes its trace only as its worker exits."""
        self._servers.release()
        for process in self._profiled:
            (self._trace_folder(process) / END_MARK).touch(0o644)
        if not self._agents.until(lambda: not self._still_running(), self._capture.timeout_s):
            raise self._timeout_fault(self._still_running()[0])

    def _still_running(self) -> list[Process]:
        return [process for process in self._profiled if not self._servers.has_ended(process.name)]

    def _reduce(self) -> list[RoleProfile]:
        replies = [
            self._agents.ask(process.node, agents.ReduceTraces(self._capture.kind, self._find_traces(process)))
            for process in self._profiled
        ]
        reduced = list(zip(self._profiled, self._agents.results(replies)))
        roles = []
        for role in dict.fromkeys(leader.role for leader in self._leaders):
            leader = next(leader for leader in self._leaders if leader.role == role)
            ranks = [rank for process, process_ranks in reduced if process.role == role for rank in process_ranks]
            if not ranks:
                raise self._fault(leader, "wrote no trace with a kernel in it", f"Read the log. {_LONGER_LOAD_HINT}")
            roles.append(average_over_ranks(leader, ranks))
        return roles

    def _keep_traces(self) -> None:
        """Move each worker's traces into the point's attempt folder."""
        for process in self._profiled:
            destination = files.make_folder(self._allocation.attempt_folder(self._point) / TRACES) / process.name
            shutil.rmtree(destination, ignore_errors=True)  # From before a requeue.
            files.make_folder(destination)
            for path in self._trace_folder(process).glob("[!.]*"):
                os.replace(path, destination / path.name)
