"""Start a stage's graph of processes, wait until a real request passes through them, and stop them."""

from __future__ import annotations

import re
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from urllib.parse import urlsplit

from slurm_bench.common import shell, web
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents, events
from slurm_bench.contract.placeholders import port_name
from slurm_bench.contract.plan import SessionPlan
from slurm_bench.contract.processes import Process
from slurm_bench.contract.results import Caveat, Command, Dialect, ErrorKind, Progress
from slurm_bench.node.client import handshake
from slurm_bench.node.supervisor.allocation import Allocation, Launched
from slurm_bench.node.supervisor.measuring.prompt_history import PromptHistory
from slurm_bench.node.supervisor.servers import identity, mounts
from slurm_bench.node.supervisor.servers.readiness import Poll

ROUTING_GRACE_S = 20
"""How long a router may refuse requests once all its workers are up."""
NO_CLASS = "No lossless traffic class was found"
NAME_THE_CLASS = "Set fabric.traffic_class and fabric.service_level in the cluster file, or allow `sudo -n nicctl`."
_SHOW_EVERY_S = 2
_POLL = re.compile(r'"GET /\S* HTTP/1\.1" (200|503)')


def tells(line: str) -> bool:
    """An access log's lines of our own polling would push the words that matter out of a quote."""
    return bool(line.strip()) and not _POLL.search(line)


def flush_cache(url: str, patience_s: float = 2) -> bool:
    """While the last request still holds its blocks, SGLang answers 400, and vLLM 200 with `success: false`."""
    deadline = time.monotonic() + patience_s
    while True:
        answer = web.request("POST", url, timeout=30)
        busy = answer.status == 400 or answer.json().get("success") is False
        if not busy or time.monotonic() > deadline:
            return answer.is_success and not busy
        time.sleep(0.05)


class Servers:
    def __init__(self, allocation: Allocation, session: SessionPlan) -> None:
        self.allocation = allocation
        self.agents = allocation.agents
        self.session = session
        self.processes = {process.name: process for process in session.servers}
        self.urls: dict[str, str] = {}
        self.url = ""
        self.version: str | None = None
        self.began = time.monotonic()
        self._deadline = self.agents.clock() + session.startup_s
        self.quiet_since = self.began
        """Log lines from before this moment are not the cause of a later fault."""
        self.ready = False
        self.is_spent = False
        """No further point may be measured on them."""
        self.history = PromptHistory()
        self._launched: dict[str, Launched] = {}
        self._polls: dict[str, Future[None]] = {}
        self._dialects: list[tuple[handshake.Wish, Dialect]] = []
        self._stopped = threading.Event()

    @property
    def commands(self) -> list[Command]:
        return [launched.command for launched in self._launched.values()]

    @property
    def is_profiled(self) -> bool:
        return any(process.capture for process in self.session.servers)

    @property
    def workers(self) -> list[str]:
        """Those that take requests."""
        return [name for name in self.urls if self.processes[name].is_worker]

    def pages(self, route: str) -> dict[str, str]:
        """The URL of that route, for each worker whose engine has it."""
        paths = {name: self.processes[name].routes.get(route) for name in self.workers}
        return {name: self.urls[name] + path for name, path in paths.items() if path}

    @property
    def _left_s(self) -> float:
        return self._deadline - self.agents.clock()

    def start(self) -> None:
        self._check_fabric()
        self.allocation.identity = None
        self.allocation.checkouts = {}  # Should they not be read, the fault is not recorded with earlier ones.
        self.allocation.checkouts = mounts.read(self.agents, self.session.servers, not self.allocation.plan.simulated)
        self._reserve_ports()
        self._launch_unblocked()
        self._find_tools()
        reading = identity.IdentityReading(self.allocation, self.session.dependencies)
        self._await([name for name, process in self.processes.items() if process.is_worker], "starting workers")
        self.allocation.event(events.WorkersReady())
        self._await(list(self.processes), "starting the router")
        self._check_ports()
        self.allocation.identity = reading.finish()

    def _check_fabric(self) -> None:
        nodes = self.allocation.placeholders.nodes
        bare = [node.name for node in nodes if not node.fabric.devices]
        if self.session.needs_fabric and self.allocation.plan.fabric.check and bare:
            headline = f"MoRI needs RDMA between nodes, and no device is active on {', '.join(bare)}."
            hint = (
                "Check ibv_devinfo there. The cluster file can name fabric.devices, or skip this with `fabric: none`."
            )
            raise Fault("fabric", headline, node=bare[0], hint=hint, blames_node=len(bare) < len(nodes))

    @property
    def caveats(self) -> list[Caveat]:
        """What every result of these servers must say."""
        dirty = {path: checkout for path, checkout in self.allocation.checkouts.items() if checkout.dirty}
        changes = [f"{path} had uncommitted changes, on {checkout.commit:.10}." for path, checkout in dirty.items()]
        changes += identity.caveats(self.session.dependencies, self.allocation.identity)
        lossy = [Caveat("settings", text) for text in self._of_lossy_fabric()]
        return [*(Caveat("provenance", text) for text in changes), *lossy]

    def _of_lossy_fabric(self) -> list[str]:
        fabric = self.allocation.plan.fabric
        lossy = [node.name for node in self.allocation.placeholders.nodes if node.fabric.traffic_class is None]
        if not (self.session.needs_fabric and fabric.check and fabric.needs_class and lossy):
            return []
        return [f"{NO_CLASS} on {', '.join(lossy)}, so MoRI's packets may be dropped under load. {NAME_THE_CLASS}"]

    def _reserve_ports(self) -> None:
        wanted: dict[int, dict[str, int]] = {}
        for name, process in self.processes.items():
            counts = {port_name(name, purpose): count for purpose, count in process.ports.items()}
            wanted.setdefault(process.node, {}).update(counts)
        asked = [self.agents.ask(node, agents.ReservePorts(counts)) for node, counts in wanted.items()]
        fill = self.allocation.placeholders
        fill.ports = {name: port for reserved in self.agents.results(asked) for name, port in reserved.items()}
        self.urls = {name: fill.text(process.url) for name, process in self.processes.items() if process.url}
        self.url = fill.text(self.session.url)
        self.allocation.event(events.ServersStarting(fill.ports))

    def _find_tools(self) -> None:
        """While the weights load, so that a missing program ends the job then, and not after they have."""
        for process in self.session.servers:
            self.allocation.find_tool(process)
        missing = []
        points = [*self.session.points, *(search.template for search in self.session.searches)]
        for point in points:
            try:
                self.allocation.find_tool(point.stand_in or point.process)
            except Fault as fault:
                missing.append(fault)
        if missing and len(missing) == len(points):  # Else the other points can still be measured.
            raise missing[0]

    def _is_up(self, name: str) -> bool:
        poll = self._polls.get(name)
        if poll is None or not poll.done():
            return False
        if error := poll.exception():
            raise Fault("unknown", f"could not be asked whether it is ready ({error!r})", process=name)
        return not self.processes[name].ready.log_line or self._launched[name].child in self.agents.logged_ready

    def _unblocked(self) -> list[Process]:
        waiting = [process for process in self.session.servers if process.name not in self._launched]
        return [process for process in waiting if all(map(self._is_up, process.needs))]

    def _launch_unblocked(self) -> None:
        processes = self._unblocked()
        for process in processes:
            launched = self._launched[process.name] = self.allocation.start(process, self.session.diagnostics)
            self.agents.servers[launched.child] = process.name
        doors = self.agents.results(self._launched[process.name].started for process in processes)
        for process, door in zip(processes, doors):
            if door:
                node = self.agents.names[process.node]
                self.allocation.event(events.WorkerLaunched(process.name, node, shell.own_program("enter", door)))
            pause_s = 0.2 if process.is_worker else 0.02
            poll = Poll(self.allocation.placeholders, self.session.startup_s, pause_s, self._stopped)
            self._polls[process.name] = self.agents.background(poll.wait, process.ready)

    def _await(self, names: list[str], phase: str) -> None:
        """Until these are up, start each process as soon as those that it needs are."""
        served = [name for name in names if not self._is_up(name) and name in self.urls]
        while waiting := [name for name in names if not self._is_up(name)]:
            self._launch_unblocked()
            done = len([name for name in served if name not in waiting])
            elapsed_s = time.monotonic() - self.began
            self.allocation.show(Progress(phase, None, done, len(served), elapsed_s, self._last_lines()))
            patience_s = min(self._left_s, _SHOW_EVERY_S)
            moved = self.agents.until(lambda: any(map(self._is_up, waiting)) or self._unblocked(), patience_s)
            if not moved and self._left_s <= 0:
                late = next(name for name in (*waiting, *self._launched) if self._is_starting(name))
                raise Fault("startup_timeout", f"was not ready after {self.session.startup_s:g} s", process=late)

    def _last_lines(self) -> dict[str, str]:
        by_node = self.agents.gather(self.agents.ask_all(agents.LatestLines(most=10)), 0.5)
        said = {
            name: line.text for logs in by_node.values() for name in logs for line in logs[name] if tells(line.text)
        }
        return {name: said.get(name, "").strip()[:300] for name in self._launched if self._is_starting(name)}

    def _is_starting(self, name: str) -> bool:
        return name in self._launched and not self._is_up(name)

    def _check_ports(self) -> None:
        asked = {}
        for name, url in self.urls.items():
            process = self.processes[name]
            request = agents.HeldByStranger(urlsplit(url).port or 0, contained=bool(process.image or process.spans))
            asked[name] = self.agents.ask(process.node, request)
        for name, taken in zip(asked, self.agents.results(asked.values())):
            if taken:
                headline = (
                    f"Address already in use: a process that is not ours listens at {self.urls[name]}, "
                    f"the address of {name}."
                )
                raise Fault("server_crash", headline, hint="Rerun.", port_in_use=True)

    def dialect(self, wish: handshake.Wish) -> Dialect:
        """How to ask these servers for such a load. The first call is the request that proves them ready."""
        wish = replace(wish, groups_tokens=self.session.groups_tokens)
        for known, dialect in self._dialects:
            if known == wish:
                return dialect
        dialect = self._negotiate(wish) if self.ready else self._first_request(wish)
        self._dialects.append((wish, dialect))
        return dialect

    def _first_request(self, wish: handshake.Wish) -> Dialect:
        self.allocation.show(Progress("sending a first request"))
        dialect = self._negotiate(wish, grace_s=min(ROUTING_GRACE_S, self._left_s))
        self.ready = True
        self.version = self._engine_version()
        self.allocation.event(events.Ready(self.url, self.commands))
        return dialect

    def _negotiate(self, wish: handshake.Wish, grace_s: float = 0) -> Dialect:
        entry = next(name for name, url in self.urls.items() if url == self.url)
        deadline = self.agents.clock() + grace_s
        while True:
            attempt = self.agents.background(
                handshake.negotiate, self.url, self.session.model, self.session.dialect, wish
            )
            if not self.agents.until(attempt.done, self.session.stall_s if self.ready else max(self._left_s, 1)):
                kind: ErrorKind = "stall" if self.ready else "startup_timeout"
                raise Fault(kind, "was healthy, but never answered a first request", process=entry)
            try:
                return attempt.result()
            except handshake.Refused as refusal:
                if not refusal.may_pass or self.agents.clock() > deadline:
                    self.check_alive()
                    raise Fault(
                        "request_errors", f"was up, but a real request failed: {refusal}", process=entry
                    ) from None
            self.agents.pause(0.05)

    def check_alive(self) -> None:
        """After requests have failed: if a node or a server has died, that is the cause, and it is raised."""
        self.agents.pause(0.5)  # A server that is dying takes a moment to exit.
        self.agents.results(self.agents.ask_all(agents.Ping()).values())
        for name, url in self.urls.items():
            if self.agents.result(self.agents.background(web.is_refused, url)):
                raise Fault("server_crash", "stopped listening", process=name)

    def _engine_version(self) -> str | None:
        url = next(iter(self.pages("version").values()), None)
        return web.request("GET", url, timeout=2).json().get("version") if url else None

    def flush(self) -> bool:
        """Empty the prefix caches, and then those that they offload to. Returns false if any would not."""
        fill = self.allocation.placeholders.text
        services = [process for process in self.session.servers if process.role == "service"]
        stores = {process.name: fill(url) for process in services if (url := process.routes.get("flush"))}
        emptied = True
        for pages in (self.pages("flush"), self.pages("flush_offloaded") | stores):
            emptied &= all(self.agents.results([self.agents.background(flush_cache, url) for url in pages.values()]))
        return emptied

    def release(self) -> None:
        """From now on their end is no fault."""
        self.is_spent = True
        self.agents.servers.clear()

    def has_ended(self, name: str) -> bool:
        return self.agents.exits.get(self._launched[name].child) is not None

    def stop(self, grace_s: float = 0.5) -> None:
        self._stopped.set()
        self.agents.stop_all(grace_s)
