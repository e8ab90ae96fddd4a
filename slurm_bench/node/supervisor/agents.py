"""The supervisor's side of its agents. Every wait goes through here, so the first fault ends it at once."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar

from slurm_bench.contract import agents, wire
from slurm_bench.contract.processes import Ending
from slurm_bench.contract.wire import Request, read_message
from slurm_bench.node.common import shell
from slurm_bench.node.common.faults import Fault

T = TypeVar("T")
SILENCE_S = 15
_CLEARING_S = 10
_STOPPING_S = 150


class Terminated(Exception):
    """The job was told to end."""


class Exited(Exception):
    """A server ended. With `code` None it still runs, but has said that it is lost."""

    def __init__(self, name: str, code: int | None) -> None:
        self.name, self.code = name, code


class Incident(NamedTuple):
    """Something on a node that may disturb a measurement. `at` is its end, by this node's clock."""

    cause: Literal["pause", "kernel"]
    at: float
    seconds: float
    what: str


class Agents:
    def __init__(self, scheduler: str, nodes: int, time_s: float | None) -> None:
        self.terminated = False
        self.on_gpus: Callable[[int, list[agents.GpuReading]], None] = lambda node, readings: None
        self.servers: dict[int, str] = {}
        """The children whose end is a fault."""
        self.exits: dict[int, int | None] = {}
        self.logged_ready: set[int] = set()
        self.progress: dict[int, agents.ClientProgress] = {}
        """The latest from each child that speaks."""
        self.incidents: list[Incident] = []
        self.lost: set[int] = set()
        self.endings: dict[int, dict[str, Ending]] = {}
        """By node and process, for when an agent can no longer see to them."""
        self._time_s = time_s
        self._began = time.monotonic()
        self._ids = itertools.count(1)
        self._pending: dict[int, tuple[Request[Any], Future[Any]]] = {}
        self._troubles: list[Fault] = []
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe to use from a signal handler.
        self._heard: dict[int, float] = {}
        self._checked = time.monotonic()
        self._sending = threading.Lock()
        self._closing = False
        self.names = _node_names(nodes) if scheduler == "slurm" else [""] * nodes
        self._steps_on = list(self.names)
        self._agents = [_launch(name) for name in self.names]
        for node in range(nodes):
            threading.Thread(target=self._listen, args=(node,), daemon=True).start()

    def _listen(self, node: int) -> None:
        for line in self._agents[node].stdout or ():
            try:
                self._handle(node, read_message(json.loads(line), agents.Notice.__subclasses__()))
            except (ValueError, KeyError, TypeError):  # A site's task prolog may print here.
                sys.stderr.buffer.write(line)
        self._lose(node, "its step ended")

    def _handle(self, node: int, notice: agents.Notice) -> None:
        self._heard[node] = time.monotonic()
        if isinstance(notice, agents.Beat):
            return
        if isinstance(notice, agents.GpusRead):
            return self.on_gpus(node, notice.readings)
        if isinstance(notice, agents.Reply):
            self._settle(notice, self.names[node])
        elif isinstance(notice, agents.ChildEnded):
            self.exits.setdefault(notice.child, notice.code)
        elif isinstance(notice, agents.ChildReady):
            self.logged_ready.add(notice.child)
        elif isinstance(notice, agents.ChildSpoke):
            self.progress[notice.child] = notice.progress
        elif isinstance(notice, agents.NodePaused):
            self.incidents.append(Incident("pause", time.time(), notice.seconds, f"the job on {self.names[node]}"))
        elif isinstance(notice, agents.KernelBuilt):
            what = f"{notice.process} compiled a kernel under load ({notice.line})"
            self.incidents.append(Incident("kernel", time.time(), 0, what))
        elif isinstance(notice, agents.DiskFull):
            name = self.names[node]
            self._troubles.append(Fault("disk_full", f"The disk is full: {name} cannot write its logs.", node=name))
        self.wake()

    def _settle(self, reply: agents.Reply, node: str) -> None:
        request, future = self._pending.pop(reply.id)
        if reply.fault:
            fault = Fault(**reply.fault)
            future.set_exception(replace(fault, headline=f"{node}: {fault.headline}", node=node))
        else:
            future.set_result(request.read_answer(reply.value))

    def _lose(self, node: int, how: str) -> None:
        if node not in self.lost and not self._closing:
            self.lost.add(node)
            self._troubles.append(
                Fault("node_failure", f"The node {self.names[node]} is lost: {how}.", node=self.names[node])
            )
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
        pipe = self._agents[node].stdin
        assert pipe
        with self._sending, contextlib.suppress(OSError, ValueError):
            pipe.write(json.dumps([number, request.to_wire()]).encode() + b"\n")
            pipe.flush()
        return future

    def ask_all(self, request: Request[T]) -> dict[int, Future[T]]:
        return {node: self.ask(node, request) for node in range(len(self._agents)) if node not in self.lost}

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

    def check(self) -> None:
        now = time.monotonic()
        paused = now - self._checked > 5
        self._checked = now
        for node, heard in list(self._heard.items()):
            if paused:  # We were suspended or busy, and not they.
                self._heard[node] = now
            elif now - heard > SILENCE_S:
                self._lose(node, f"it has been silent for {SILENCE_S} s")
        if self.terminated:
            raise Terminated
        if self._troubles:
            raise self._troubles[0]
        for child, code in list(self.exits.items()):
            if child in self.servers:
                raise Exited(self.servers[child], code)
        if self._time_s and now - self._began > self._time_s:
            raise Fault("time_limit", f"The job reached its time limit of {self._time_s:g} s.")

    def until(self, ready: Callable[[], object], timeout: float = float("inf")) -> bool:
        """Wait for `ready`. False if the time runs out; raises at the first fault."""
        deadline = time.monotonic() + timeout
        while True:
            self.check()
            if ready():
                return True
            if (left := deadline - time.monotonic()) <= 0:
                return False
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=min(left, 0.25))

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
        for node in asked.keys() - self.gather(asked, _STOPPING_S).keys() - self.lost:
            name = self.names[node]
            self._troubles.append(
                Fault("node_failure", f"A process on {name} would not end, though killed.", node=name)
            )

    def close(self) -> None:
        """Each agent ends its processes when its input closes. An srun whose node died would hang, so it is killed."""
        self._closing = True
        for agent in self._agents:
            with contextlib.suppress(OSError):
                agent.stdin.close()  # type: ignore[union-attr]
        deadline = time.monotonic() + 25
        for node, agent in enumerate(self._agents):
            while agent.poll() is None and node not in self.lost and time.monotonic() < deadline:
                time.sleep(0.005)
            agent.kill()
        for node in self.lost & set(self.endings):
            left = json.dumps(wire.encode(list(self.endings[node].values())))
            shell.run(_on_node(self._steps_on[node], "clear"), _CLEARING_S, input=left)


def all_done(futures: Iterable[Future[Any]]) -> bool:
    """Raises as soon as any of them has failed."""
    pending = False
    for future in futures:
        if future.done():
            future.result()
        else:
            pending = True
    return not pending


def _on_node(node: str, program: str) -> list[str]:
    command = shell.own_program(program)
    return [*shell.step(program), f"--nodelist={node}", *command] if node else command


def _launch(node: str) -> subprocess.Popen[bytes]:
    command = _on_node(node, "agent")
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=not node)


def _node_names(nodes: int) -> list[str]:
    """The job's nodes, this one first: the router and the client run beside the supervisor."""
    here = os.environ["SLURMD_NODENAME"]
    others = (
        shell.run(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]).out.split() if nodes > 1 else []
    )
    return [here, *(name for name in others if name != here)][:nodes]
