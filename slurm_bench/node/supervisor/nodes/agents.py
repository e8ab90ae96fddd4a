"""Send requests to the agent on each node, and handle the agents' notices.

Every wait of the supervisor goes through `Agents`, so that the first fault interrupts it at once.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from slurm_bench.common import disk, slurm
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents
from slurm_bench.contract.processes import Teardown
from slurm_bench.contract.wire import Request
from slurm_bench.node.supervisor.nodes.links import Link, node_names, wait_for_controller
from slurm_bench.node.supervisor.nodes.outages import OUTAGE_S, Outage, Outages

T = TypeVar("T")
_STOP_TIMEOUT_S = 300
"""How long an agent may take to stop its processes, on top of the wait for Slurm's controller."""
_CLOSE_TIMEOUT_S = 25
"""How long the agents get to exit at the end of the job, before they are killed."""


class Terminated(Exception):
    """Raised when the job has been told to end, by a signal, a cancel file or Slurm."""


class ServerExited(Exception):
    """Raised when a server has exited. If `code` is None, it still runs but has logged a fatal error."""

    def __init__(self, name: str, code: int | None) -> None:
        self.name, self.code = name, code


class Incident(NamedTuple):
    """Something on a node that may disturb a measurement. `at` is when it ended, by the supervisor's wall clock."""

    cause: Literal["pause", "silence", "kernel"]
    at: float
    seconds: float
    what: str


class Agents:
    """The agents of all nodes. Nodes are identified by index, and the agents' child processes by `new_id`."""

    def __init__(self, on_slurm: bool, nodes: int, time_s: float | None) -> None:
        self.terminated = False
        self.on_gpus: Callable[[int, list[agents.GpuReading]], None] = lambda node, readings: None
        """The callback that receives the GPU readings of a node."""
        self.on_step: Callable[[agents.StepLogged], None] = lambda notice: None
        """The callback that receives each step of a start that a worker has timed."""
        self.servers: dict[int, str] = {}
        """The name of each running server, by child id. The exit of any of them is a fault."""
        self.exits: dict[int, int | None] = {}
        """The exit code of each child that has ended, or None for one that has logged a fatal error."""
        self.logged_ready: set[int] = set()
        """The children whose log has shown the line that marks them as ready."""
        self.progress: dict[int, agents.ClientProgress] = {}
        """The latest progress report of each built-in client, by child id."""
        self.incidents: list[Incident] = []
        self.outages = Outages()
        self._containers: dict[int, dict[str, Teardown]] = {}
        """The teardown commands by node and process name, for cleaning up after an agent that is lost."""
        self._folders: dict[int, list[str]] = {}
        """The temporary folders on each node, for cleaning up after an agent that is lost."""
        self._relaunched_since: dict[int, float] = {}
        """When each child's step was first relaunched, by the clock `Outages.awake_s`."""
        self._time_s = time_s
        self._began = time.monotonic()
        self._ids = itertools.count(1)
        self._pending: dict[int, tuple[Request[Any], Future[Any]]] = {}
        self._faults: list[Fault] = []
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe to use from a signal handler.
        self.links = [
            Link(name, self.outages, partial(self._handle, node), self._note_reconnect, self.fail)
            for node, name in enumerate(node_names(nodes) if on_slurm else [""] * nodes)
        ]
        for link in self.links:
            link.start()

    @property
    def names(self) -> list[str]:
        return [link.name for link in self.links]

    @property
    def lost(self) -> set[int]:
        return {node for node, link in enumerate(self.links) if link.is_lost}

    def clock(self) -> float:
        """Return a time in seconds that stands still during outages. All timeouts but the job's time limit use it."""
        return self.outages.working_s()

    def _handle(self, node: int, notice: agents.Notice) -> None:
        """Handle a notice from a node's agent. This runs in the thread that listens to that agent."""
        if isinstance(notice, agents.Heartbeat):
            return
        if isinstance(notice, agents.GpusRead):
            return self.on_gpus(node, notice.readings)
        name = self.links[node].name
        if isinstance(notice, agents.AgentResponse):
            self._resolve_reply(notice, name)
        elif isinstance(notice, agents.ChildEnded):
            self.exits.setdefault(notice.child, notice.code)
        elif isinstance(notice, agents.StepNotLaunched):
            self.background(self._launch_again, node, notice)
        elif isinstance(notice, agents.ChildReady):
            self.logged_ready.add(notice.child)
        elif isinstance(notice, agents.ClientReported):
            self.progress[notice.child] = notice.progress
        elif isinstance(notice, agents.NodePaused):
            self._note_pause(name, notice.seconds)
        elif isinstance(notice, agents.KernelBuilt):
            what = f"{notice.process} compiled a kernel under load ({notice.line})"
            self.incidents.append(Incident("kernel", time.time(), 0, what))
        elif isinstance(notice, agents.StepLogged):
            self.on_step(notice)
        elif isinstance(notice, agents.LogFailed):
            error = OSError(notice.errno, os.strerror(notice.errno))
            self.fail(disk.as_fault(error, f"{name} cannot write its logs", name))
        self.wake()

    def _note_pause(self, name: str, seconds: float) -> None:
        self.incidents.append(Incident("pause", time.time(), seconds, f"the job on {name}"))
        # A node that was frozen alone was also silent, and that outage has just been recorded.
        if seconds > OUTAGE_S and not self.outages.since(time.monotonic() - 1):
            self.outages.add(f"the job on {name} did not run", seconds)

    def _note_reconnect(self, outage: Outage) -> None:
        self.incidents.append(Incident("silence", time.time(), outage.seconds, outage.what))
        self.wake()

    def _launch_again(self, node: int, notice: agents.StepNotLaunched) -> None:
        """Relaunch a step that Slurm could not start.

        An outage of the controller is waited out. While the controller is up, the step is retried for as long as Slurm
        would wait for a node.
        """
        self.outages.begin(notice, "Slurm could not start a step")
        try:
            if wait_for_controller(self.outages, lambda: not self.terminated):
                self._relaunched_since.pop(notice.child, None)
            since = self._relaunched_since.setdefault(notice.child, self.outages.awake_s())
            if self.outages.awake_s() - since > slurm.node_timeout_s():
                self.exits.setdefault(notice.child, notice.code)
            else:
                time.sleep(2)
                self.ask(node, agents.StartAgain(notice.child))
        except Fault as fault:
            self.fail(fault)
        finally:
            self.outages.end(notice)

    def _resolve_reply(self, reply: agents.AgentResponse, node: str) -> None:
        request, future = self._pending.pop(reply.id)
        if reply.fault:
            fault = Fault(**reply.fault)
            future.set_exception(replace(fault, headline=f"{node}: {fault.headline}", node=node))
        else:
            future.set_result(request.read_response(reply.value))

    def fail(self, fault: Fault) -> None:
        """End the job with this fault, at the next wait. Any thread may call this."""
        self._faults.append(fault)
        self.wake()

    def wake(self) -> None:
        """Make the current wait check its condition again."""
        self._wake.put(None)

    def terminate(self, *_: object) -> None:
        """Make the current and every later wait raise `Terminated`. This is also the signal handler."""
        self.terminated = True
        self.wake()

    def new_id(self) -> int:
        return next(self._ids)

    def ask(self, node: int, request: Request[T]) -> Future[T]:
        """Send a request to a node's agent, and return the future of its reply.

        An agent handles its requests concurrently. To keep two in order, wait for the reply to the first.
        """
        request_id = self.new_id()
        future: Future[T] = Future()
        self._pending[request_id] = request, future
        self._note_leftovers(node, request)
        self.links[node].send(json.dumps([request_id, request.to_wire()]).encode() + b"\n")
        return future

    def _note_leftovers(self, node: int, request: Request[T]) -> None:
        """Remember the container or folder that a request creates, in case its agent is lost."""
        if isinstance(request, agents.Start) and request.teardown:
            self._containers.setdefault(node, {})[request.name] = request.teardown
        elif isinstance(request, agents.MakeTemporaryFolder):
            self._folders.setdefault(node, []).append(request.path)
        elif isinstance(request, agents.WriteSecretFile):
            self._folders.setdefault(node, []).append(os.path.dirname(request.path))

    def ask_all(self, request: Request[T]) -> dict[int, Future[T]]:
        """Send a request to every agent that is not lost, and return the futures of the replies by node."""
        return {node: self.ask(node, request) for node in range(len(self.links)) if node not in self.lost}

    def call(self, node: int, request: Request[T]) -> T:
        """Send a request to a node's agent, and wait for its reply."""
        return self.result(self.ask(node, request))

    def background(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """Call `work` in a new thread, and return the future of its result."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work(*arguments))
            except Exception as error:
                future.set_exception(error)
            self.wake()

        threading.Thread(target=run, daemon=True).start()
        return future

    def _check_job(self) -> None:
        if self.terminated:
            raise Terminated
        if self._faults:
            raise self._faults[0]

    def _check(self) -> None:
        """Raise if the job was told to end, has a fault or is out of time, or if a server has exited."""
        self._check_job()
        for child, code in list(self.exits.items()):
            if child in self.servers:
                raise ServerExited(self.servers[child], code)
        if self._time_s and time.monotonic() - self._began > self._time_s:
            raise Fault("time_limit", f"The job reached its time limit of {self._time_s:g} s.")

    def until(self, condition: Callable[[], object], timeout: float = float("inf")) -> bool:
        """Wait until `condition` holds, and return False if `timeout` seconds pass first.

        Raise `Terminated`, `ServerExited` or a `Fault` as soon as one occurs.
        """
        deadline = self.clock() + timeout
        while True:
            self._check()
            if condition():
                return True
            if (left_s := deadline - self.clock()) <= 0:
                return False
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=min(left_s, 0.25))

    def wait_out_outages(self) -> None:
        """Wait until every node responds, so that any outage has ended and has been recorded.

        Unlike the other waits, this does not raise when a server exits.
        """
        pings = self.ask_all(agents.Ping()).values()
        while self.outages.any_ongoing or not all_done(pings):
            self._check_job()
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=0.05)
        self._check_job()

    def result(self, future: Future[T]) -> T:
        self.until(future.done)
        return future.result()

    def results(self, futures: Iterable[Future[T]]) -> list[T]:
        """Wait for all futures and return their results. Raise as soon as one of them fails."""
        waiting = list(futures)
        self.until(lambda: all_done(waiting))
        return [future.result() for future in waiting]

    def pause(self, seconds: float) -> None:
        """Sleep, but raise as `until` does."""
        self.until(lambda: False, seconds)

    def gather(self, futures: dict[int, Future[T]], timeout: float) -> dict[int, T]:
        """Return the successful replies that arrive within `timeout` seconds, without waiting for lost nodes.

        This never raises, so it can be used after a fault.
        """
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not all(f.done() or node in self.lost for node, f in futures.items()):
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=0.05)
        return {node: future.result() for node, future in futures.items() if future.done() and not future.exception()}

    def stop_all(self, grace_s: float) -> None:
        """Stop all processes on all nodes.

        If a process survives, the next wait raises a fault, so that no new server starts beside it.
        """
        self.servers.clear()
        replies = self.ask_all(agents.Stop(grace_s=grace_s))
        deadline = self.clock() + _STOP_TIMEOUT_S + slurm.CONTROLLER_TIMEOUT_S
        while not (self.terminated or self._faults) and (late := [n for n in replies if not replies[n].done()]):
            if self.clock() > deadline:
                name = self.names[late[0]]
                self.fail(Fault("unknown", f"The agent on {name} did not end its processes.", node=name))
            self.gather(replies, 0.25)
        errors = (future.exception() for future in replies.values() if future.done())
        self._faults += [error for error in errors if isinstance(error, Fault)]

    def close(self) -> None:
        """End all agents, which stop their processes as their input closes, and clean up after the lost ones."""
        for link in self.links:
            link.close_input()
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        for link in self.links:
            link.end(deadline)
        for node in self.lost:
            containers = list(self._containers.get(node, {}).values())
            if containers or self.links[node].may_be_up:
                self.links[node].clear(agents.Leftovers(containers, folders=self._folders.get(node, [])))


def all_done(futures: Collection[Future[Any]]) -> bool:
    """Return whether all futures are done. If any has failed, raise its error without waiting for the others."""
    finished = [future for future in futures if future.done()]
    for future in finished:
        future.result()
    return len(finished) == len(futures)
