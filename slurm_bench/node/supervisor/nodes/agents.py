"""The supervisor's side of its agents. Every wait goes through here, so the first fault ends it at once."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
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
_STOPPING_S = 300
_CLOSING_S = 25


class Terminated(Exception):
    """The job was told to end."""


class Exited(Exception):
    """A server ended. With `code` None it still runs, but has said that it is lost."""

    def __init__(self, name: str, code: int | None) -> None:
        self.name, self.code = name, code


class Incident(NamedTuple):
    """Something on a node that may disturb a measurement. `at` is its end, by this node's clock."""

    cause: Literal["pause", "silence", "kernel"]
    at: float
    seconds: float
    what: str


class Agents:
    def __init__(self, on_slurm: bool, nodes: int, time_s: float | None) -> None:
        self.terminated = False
        self.on_gpus: Callable[[int, list[agents.GpuReading]], None] = lambda node, readings: None
        self.servers: dict[int, str] = {}
        """The children whose end is a fault."""
        self.exits: dict[int, int | None] = {}
        self.logged_ready: set[int] = set()
        self.progress: dict[int, agents.ClientProgress] = {}
        """The latest from each child that speaks."""
        self.incidents: list[Incident] = []
        self.outages = Outages()
        self.temporary: str | None = None
        """The job's temporary folder."""
        self._containers: dict[int, dict[str, Teardown]] = {}
        """By node and process, for when an agent can no longer see to them."""
        self._folders: dict[int, list[str]] = {}
        self._relaunched_since: dict[int, float] = {}
        self._time_s = time_s
        self._began = time.monotonic()
        self._ids = itertools.count(1)
        self._pending: dict[int, tuple[Request[Any], Future[Any]]] = {}
        self._troubles: list[Fault] = []
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe to use from a signal handler.
        self.links = [
            Link(name, self.outages, partial(self._handle, node), self._note_return, self.fail)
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
        """Seconds that do not pass during an outage. Every time limit but the job's own goes by them."""
        return self.outages.working_s()

    def _handle(self, node: int, notice: agents.Notice) -> None:
        if isinstance(notice, agents.Beat):
            return
        if isinstance(notice, agents.GpusRead):
            return self.on_gpus(node, notice.readings)
        name = self.links[node].name
        if isinstance(notice, agents.Reply):
            self._settle(notice, name)
        elif isinstance(notice, agents.ChildEnded):
            self.exits.setdefault(notice.child, notice.code)
        elif isinstance(notice, agents.StepNotLaunched):
            self.background(self._launch_again, node, notice)
        elif isinstance(notice, agents.ChildReady):
            self.logged_ready.add(notice.child)
        elif isinstance(notice, agents.ChildSpoke):
            self.progress[notice.child] = notice.progress
        elif isinstance(notice, agents.NodePaused):
            self._note_pause(name, notice.seconds)
        elif isinstance(notice, agents.KernelBuilt):
            what = f"{notice.process} compiled a kernel under load ({notice.line})"
            self.incidents.append(Incident("kernel", time.time(), 0, what))
        elif isinstance(notice, agents.LogFailed):
            error = OSError(notice.errno, os.strerror(notice.errno))
            self.fail(disk.as_fault(error, f"{name} cannot write its logs", name))
        self.wake()

    def _note_pause(self, name: str, seconds: float) -> None:
        self.incidents.append(Incident("pause", time.time(), seconds, f"the job on {name}"))
        # A node that was frozen alone was also silent, and that outage has just been recorded.
        if seconds > OUTAGE_S and not self.outages.since(time.monotonic() - 1):
            self.outages.add(f"the job on {name} did not run", seconds)

    def _note_return(self, outage: Outage) -> None:
        self.incidents.append(Incident("silence", time.time(), outage.seconds, outage.what))
        self.wake()

    def _launch_again(self, node: int, notice: agents.StepNotLaunched) -> None:
        """While the controller answers, a step is tried for as long as Slurm waits for a node."""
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

    def _settle(self, reply: agents.Reply, node: str) -> None:
        request, future = self._pending.pop(reply.id)
        if reply.fault:
            fault = Fault(**reply.fault)
            future.set_exception(replace(fault, headline=f"{node}: {fault.headline}", node=node))
        else:
            future.set_result(request.read_answer(reply.value))

    def fail(self, fault: Fault) -> None:
        """End the job with this fault, at the next wait. Any thread may call this."""
        self._troubles.append(fault)
        self.wake()

    def wake(self) -> None:
        self._wake.put(None)

    def terminate(self, *_: object) -> None:
        self.terminated = True
        self.wake()

    def new_id(self) -> int:
        return next(self._ids)

    def ask(self, node: int, request: Request[T]) -> Future[T]:
        """An agent works on its requests side by side. To keep two in order, wait for the first."""
        number = self.new_id()
        future: Future[T] = Future()
        self._pending[number] = request, future
        self._note_leftovers(node, request)
        self.links[node].send(json.dumps([number, request.to_wire()]).encode() + b"\n")
        return future

    def _note_leftovers(self, node: int, request: Request[T]) -> None:
        if isinstance(request, agents.Start) and request.teardown:
            self._containers.setdefault(node, {})[request.name] = request.teardown
        elif isinstance(request, agents.MakeTemporary):
            self._folders.setdefault(node, []).append(request.path)
        elif isinstance(request, agents.WriteSecretFile):
            self._folders.setdefault(node, []).append(os.path.dirname(request.path))

    def ask_all(self, request: Request[T]) -> dict[int, Future[T]]:
        return {node: self.ask(node, request) for node in range(len(self.links)) if node not in self.lost}

    def call(self, node: int, request: Request[T]) -> T:
        return self.result(self.ask(node, request))

    def background(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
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
        if self._troubles:
            raise self._troubles[0]

    def check(self) -> None:
        self._check_job()
        for child, code in list(self.exits.items()):
            if child in self.servers:
                raise Exited(self.servers[child], code)
        if self._time_s and time.monotonic() - self._began > self._time_s:
            raise Fault("time_limit", f"The job reached its time limit of {self._time_s:g} s.")

    def until(self, ready: Callable[[], object], timeout: float = float("inf")) -> bool:
        """Wait for `ready`. False if the time runs out; raises at the first fault."""
        deadline = self.clock() + timeout
        while True:
            self.check()
            if ready():
                return True
            if (left := deadline - self.clock()) <= 0:
                return False
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=min(left, 0.25))

    def wait_out_outages(self) -> None:
        """Wait until every node answers, so that any outage has ended and is known. A server's end is not raised."""
        pings = self.ask_all(agents.Ping()).values()
        while self.outages.current or not all_done(pings):
            self._check_job()
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=0.05)
        self._check_job()

    def result(self, future: Future[T]) -> T:
        self.until(future.done)
        return future.result()

    def results(self, futures: Iterable[Future[T]]) -> list[T]:
        """The first to fail raises."""
        waiting = list(futures)
        self.until(lambda: all_done(waiting))
        return [future.result() for future in waiting]

    def pause(self, seconds: float) -> None:
        self.until(lambda: False, seconds)

    def gather(self, futures: dict[int, Future[T]], timeout: float) -> dict[int, T]:
        """Whatever answers come in time from nodes that still live. For use after a fault: it never raises."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not all(f.done() or node in self.lost for node, f in futures.items()):
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=0.05)
        return {node: future.result() for node, future in futures.items() if future.done() and not future.exception()}

    def stop_all(self, grace_s: float) -> None:
        """A node on which something is left is a fault at the next wait, so that no server starts beside it."""
        self.servers.clear()
        asked = self.ask_all(agents.Stop(grace_s=grace_s))
        deadline = self.clock() + _STOPPING_S + slurm.CONTROLLER_PATIENCE_S
        while not (self.terminated or self._troubles) and (late := [n for n in asked if not asked[n].done()]):
            if self.clock() > deadline:
                name = self.names[late[0]]
                self.fail(Fault("unknown", f"The agent on {name} did not end its processes.", node=name))
            self.gather(asked, 0.25)
        errors = (future.exception() for future in asked.values() if future.done())
        self._troubles += [error for error in errors if isinstance(error, Fault)]

    def close(self) -> None:
        """Each agent ends its processes when its input closes."""
        for link in self.links:
            link.close_input()
        deadline = time.monotonic() + _CLOSING_S
        for link in self.links:
            link.end(deadline)
        for node in self.lost:
            containers = list(self._containers.get(node, {}).values())
            if containers or self.links[node].may_be_up:
                self.links[node].clear(agents.Leftovers(containers, folders=self._folders.get(node, [])))


def all_done(futures: Iterable[Future[Any]]) -> bool:
    """Raises as soon as any of them has failed."""
    pending = False
    for future in futures:
        if future.done():
            future.result()
        else:
            pending = True
    return not pending
