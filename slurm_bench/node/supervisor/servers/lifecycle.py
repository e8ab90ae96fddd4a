"""Start a session's servers in the order of their dependencies, wait until they serve a request, and stop them."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from urllib.parse import urlsplit

from slurm_bench.common import shell, web
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents, events
from slurm_bench.contract.placeholders import port_name
from slurm_bench.contract.plan import SessionPlan
from slurm_bench.contract.processes import Process
from slurm_bench.contract.results import Caveat, Dialect, LaunchedProcess, Progress
from slurm_bench.node.client import handshake
from slurm_bench.node.supervisor.allocation import Allocation, Launched
from slurm_bench.node.supervisor.servers.identity import IdentityReading, read_mounts, revision_warnings
from slurm_bench.node.supervisor.servers.readiness import Poll
from slurm_bench.node.supervisor.startup.watch import StartWatch

Logs = dict[str, list[agents.LogLine]]
"""The last log lines of each process, by its name."""
ROUTING_GRACE_S = 20
"""How long a router may refuse requests once all its workers are up."""
NO_TRAFFIC_CLASS = "No lossless traffic class was found"
TRAFFIC_CLASS_HINT = "Set fabric.traffic_class and fabric.service_level in the cluster file, or allow `sudo -n nicctl`."
_SHOW_EVERY_S = 2
"""The longest time between two progress updates while the servers start."""
_NO_FIRST_RESPONSE = "was healthy, but never answered a first request"
_POLLING_LINE = re.compile(r'"GET /\S* HTTP/1\.1" (200|503)')


def is_informative(line: str) -> bool:
    """Return whether a log line is worth quoting. Access-log lines of our polling would crowd out the others."""
    return bool(line.strip()) and not _POLLING_LINE.search(line)


def flush_cache(url: str, patience_s: float = 2) -> bool:
    """Flush a cache through its HTTP route, and return whether that succeeded.

    A busy engine is asked again for `patience_s` seconds: while the last request still holds its blocks, SGLang
    responds with 400, and vLLM with 200 and `success: false`.
    """
    deadline = time.monotonic() + patience_s
    while True:
        response = web.request("POST", url, timeout=30)
        busy = response.status == 400 or response.json().get("success") is False
        if not busy or time.monotonic() > deadline:
            return response.is_success and not busy
        time.sleep(0.05)


class Servers:
    """One start of a session's workers, router and services. A restart makes a new instance."""

    def __init__(self, allocation: Allocation, session: SessionPlan) -> None:
        self.allocation = allocation
        self.agents = allocation.agents
        self.session = session
        self.processes = {process.name: process for process in session.servers}
        self.urls: dict[str, str] = {}
        """The base URL of each process that serves HTTP, by its name."""
        self.url = ""
        """The URL to which a client that takes only one sends its requests."""
        self.front_ends: list[str] = []
        """The URLs over which the built-in client spreads its requests."""
        self.version: str | None = None
        self.began = time.monotonic()
        self.watch = StartWatch(allocation, session)
        self.logs_since = self.began
        """Log lines from before this `time.monotonic` value are not considered as the cause of a fault."""
        self.ready = False
        """True once a real request has passed through the servers."""
        self.needs_restart = False
        """True if no further point may be measured on these servers."""
        self._gpu_warnings: list[Caveat] = []
        self._launched: dict[str, Launched] = {}
        self._polls: dict[str, Future[None]] = {}
        self._dialects: list[tuple[handshake.DialectRequirements, Dialect]] = []
        self._stopped = threading.Event()

    @property
    def commands(self) -> list[LaunchedProcess]:
        return [launched.command for launched in self._launched.values()]

    @property
    def is_profiled(self) -> bool:
        return any(process.capture for process in self.session.servers)

    @property
    def workers(self) -> list[str]:
        """The names of the workers that take HTTP requests."""
        return [name for name in self.urls if self.processes[name].is_worker]

    def route_urls(self, route: str) -> dict[str, str]:
        """Return the URL of a route such as `metrics`, for each worker whose engine has that route."""
        paths = {name: self.processes[name].routes.get(route) for name in self.workers}
        return {name: self.urls[name] + path for name, path in paths.items() if path}

    @property
    def _worker_nodes(self) -> list[agents.Node]:
        used = {node for process in self.session.servers if process.is_worker for node in process.nodes}
        return [self.allocation.placeholders.nodes[node] for node in sorted(used)]

    def start(self) -> None:
        """Start all processes and wait until each is up. They count as `ready` only after the first `dialect`."""
        self._check_fabric()
        self.allocation.identity = None
        self.allocation.checkouts = {}  # If reading fails, the failed result must not list the previous mounts.
        self.allocation.checkouts = read_mounts(self.agents, self.session.servers, not self.allocation.plan.simulated)
        self._gpu_warnings = self.allocation.gpu_check.run(self.allocation.placeholders.nodes, self.session.servers)
        self._reserve_ports()
        self.watch.begin()
        self._launch_unblocked()
        self._find_tools()
        reading = IdentityReading(self.allocation, self.session.dependencies)
        workers = [name for name, process in self.processes.items() if process.is_worker]
        self.allocation.event(events.WorkersReady(last=self._wait_until_up(workers, "starting workers")))
        self.allocation.weight_reading.end()
        self._wait_until_up(list(self.processes), "starting the router")
        self._check_ports()
        self.allocation.identity = reading.finish()

    def _check_fabric(self) -> None:
        """Raise a fault if the servers need RDMA and a node has no active device."""
        nodes = self._worker_nodes
        without_rdma = [node.name for node in nodes if not node.fabric.devices]
        if self.session.needs_fabric and self.allocation.plan.fabric.check and without_rdma:
            headline = f"MoRI needs RDMA between nodes, and no device is active on {', '.join(without_rdma)}."
            hint = (
                "Check ibv_devinfo there. The cluster file can name fabric.devices, or skip this with `fabric: none`."
            )
            raise Fault("fabric", headline, node=without_rdma[0], hint=hint, blames_node=len(without_rdma) < len(nodes))

    @property
    def caveats(self) -> list[Caveat]:
        """The warnings that belong on every result from these servers."""
        dirty = {path: checkout for path, checkout in self.allocation.checkouts.items() if checkout.dirty}
        changes = [f"{path} had uncommitted changes, on {checkout.commit:.10}." for path, checkout in dirty.items()]
        changes += revision_warnings(self.session.dependencies, self.allocation.identity)
        caveats = [Caveat("provenance", text) for text in changes] + self._gpu_warnings
        fabric = self.allocation.plan.fabric
        lossy = [node.name for node in self._worker_nodes if node.fabric.traffic_class is None]
        if self.session.needs_fabric and fabric.check and fabric.needs_class and lossy:
            problem = f"{NO_TRAFFIC_CLASS} on {', '.join(lossy)}, so MoRI's packets may be dropped under load."
            caveats.append(Caveat("settings", f"{problem} {TRAFFIC_CLASS_HINT}"))
        return caveats

    def _reserve_ports(self) -> None:
        counts_by_node: dict[int, dict[str, int]] = {}
        for name, process in self.processes.items():
            counts = {port_name(name, purpose): count for purpose, count in process.ports.items()}
            counts_by_node.setdefault(process.node, {}).update(counts)
        replies = [self.agents.ask(node, agents.ReservePorts(counts)) for node, counts in counts_by_node.items()]
        fill = self.allocation.placeholders
        fill.ports = {name: port for reserved in self.agents.results(replies) for name, port in reserved.items()}
        self.urls = {name: fill.text(process.url) for name, process in self.processes.items() if process.url}
        self.url = fill.text(self.session.url)
        self.front_ends = [fill.text(url) for url in self.session.front_ends]
        self.allocation.event(events.ServersStarting(fill.ports))

    def _find_tools(self) -> None:
        """Find the programs of the servers and of the clients.

        This is done while the weights load, so that a missing program ends the job early.
        """
        for process in self.session.servers:
            self.allocation.find_tool(process)
        missing = []
        points = [*self.session.points, *(search.template for search in self.session.searches)]
        for point in points:
            try:
                self.allocation.find_tool(point.stand_in or point.process)
            except Fault as fault:
                missing.append(fault)
        if missing and len(missing) == len(points):  # Otherwise the other points can still be measured.
            raise missing[0]

    def _is_up(self, name: str) -> bool:
        poll = self._polls.get(name)
        if poll is None or not poll.done():
            return False
        if error := poll.exception():
            raise Fault("unknown", f"could not be asked whether it is ready ({error!r})", process=name)
        return not self.processes[name].ready.log_line or self._launched[name].child in self.agents.logged_ready

    def _unblocked(self) -> list[Process]:
        """Return the processes that have not been launched, and whose dependencies are all up."""
        waiting = [process for process in self.session.servers if process.name not in self._launched]
        return [process for process in waiting if all(map(self._is_up, process.needs))]

    def _launch_unblocked(self) -> None:
        processes = self._unblocked()
        for process in processes:
            launched = self._launched[process.name] = self.allocation.start(process, self.session.diagnostics)
            self.agents.servers[launched.child] = process.name
        attach_paths = self.agents.results(self._launched[process.name].started for process in processes)
        for process, attach_path in zip(processes, attach_paths):
            if attach_path:
                node = self.agents.names[process.node]
                attach_command = shell.own_program("enter", attach_path)
                self.allocation.event(events.WorkerLaunched(process.name, node, attach_command))
            pause_s = 0.2 if process.is_worker else 0.02
            poll = Poll(self.allocation.placeholders, self.watch.limits.longest_s, pause_s, self._stopped)
            self._polls[process.name] = self.agents.background(poll.wait, process.ready)

    def _wait_until_up(self, names: list[str], phase: str) -> str | None:
        """Wait until the named processes are up, launching each process once its dependencies are up.

        Return the process that was waited for last. `phase` is what `status` shows meanwhile. Raise a fault if the
        start hangs, or at the startup timeout.
        """
        counted = [name for name in names if not self._is_up(name) and name in self.urls]
        last = None
        while waiting := [name for name in names if not self._is_up(name)]:
            last = waiting[-1]
            self._launch_unblocked()
            done = len([name for name in counted if name not in waiting])
            elapsed_s = time.monotonic() - self.began
            progress = Progress(self.watch.phase(phase), None, done, len(counted), elapsed_s, self._last_lines())
            self.allocation.show(progress)
            if self._wait_a_while(lambda: any(map(self._is_up, waiting)) or self._unblocked()):
                continue
            if late := [name for name in (*waiting, *self._launched) if self._is_starting(name)]:
                self.watch.check(self._launched, late, "was not ready")
        return last

    def _wait_a_while(self, condition: Callable[[], object]) -> bool:
        """Wait for `condition` until the start is due to be checked again, and return whether it holds."""
        return self.agents.until(condition, min(max(self.watch.left_s, 0), self.watch.interval_s, _SHOW_EVERY_S))

    def latest_logs(self, timeout_s: float, max_lines: int | None = None) -> Logs:
        """Return the last log lines of the processes on every node that replies within `timeout_s`."""
        by_node = self.agents.gather(self.agents.ask_all(agents.LatestLines(max_lines)), timeout_s)
        return {name: lines for logs in by_node.values() for name, lines in logs.items()}

    def _last_lines(self) -> dict[str, str]:
        """Return the last informative log line of each process that is still starting."""
        logs = self.latest_logs(0.5, max_lines=10)
        last = {name: line.text for name, lines in logs.items() for line in lines if is_informative(line.text)}
        return {name: last.get(name, "").strip()[:300] for name in self._launched if self._is_starting(name)}

    def _is_starting(self, name: str) -> bool:
        return name in self._launched and not self._is_up(name)

    def _check_ports(self) -> None:
        """Raise a fault if a server's port is held by a process that is not part of this job."""
        replies = {}
        for name, url in self.urls.items():
            process = self.processes[name]
            request = agents.IsPortTaken(urlsplit(url).port or 0, contained=bool(process.image or process.spans))
            replies[name] = self.agents.ask(process.node, request)
        for name, taken in zip(replies, self.agents.results(replies.values())):
            if taken:
                address = f"{self.urls[name]}, the address of {name}"
                headline = f"Address already in use: a process that is not ours listens at {address}."
                raise Fault("server_crash", headline, hint="Rerun.", port_in_use=True)

    def dialect(self, wish: handshake.DialectRequirements) -> Dialect:
        """Return the request format that these servers accept for a kind of load.

        The first call also sends the request that proves the servers ready.
        """
        wish = replace(wish, groups_tokens=self.session.groups_tokens)
        for known, dialect in self._dialects:
            if known == wish:
                return dialect
        try:
            dialect = self._negotiate(self.url, wish) if self.ready else self._first_request(wish)
        except Fault as fault:
            plain = handshake.DialectRequirements(groups_tokens=wish.groups_tokens)
            is_special = wish.extra_body or wish.api != plain.api
            if fault.kind != "request_errors" or not is_special:
                raise
            if not (self.ready or self._answers_first_request(plain)):
                raise
            raise replace(fault, hint="Check the load's extra_body and api against the engine's answer.") from None
        self._dialects.append((wish, dialect))
        return dialect

    def _answers_first_request(self, wish: handshake.DialectRequirements) -> bool:
        """Return whether the servers accept this request. If so they are ready, and other loads can be measured."""
        try:
            self._first_request(wish, grace_s=0)
        except Fault:
            return False
        return True

    def _first_request(self, wish: handshake.DialectRequirements, grace_s: float = ROUTING_GRACE_S) -> Dialect:
        self.allocation.show(Progress("sending a first request"))
        # Each front end finds the workers by itself, so each has to prove that it has.
        dialect, *_ = (self._negotiate(url, wish, min(grace_s, self.watch.left_s)) for url in self.front_ends)
        self.ready = True
        self.version = self._engine_version()
        self.allocation.event(events.Ready(self.url, self.commands))
        return dialect

    def _negotiate(self, url: str, wish: handshake.DialectRequirements, grace_s: float = 0) -> Dialect:
        """Find the dialect by sending real requests. A transient refusal is retried for `grace_s` seconds."""
        front_end = next(name for name, own_url in self.urls.items() if own_url == url)
        deadline = self.agents.clock() + grace_s
        session = self.session
        while True:
            attempt = self.agents.background(handshake.negotiate, url, session.model, session.dialect, wish)
            if not self.ready:
                self._wait_for_first_response(attempt, front_end)
            elif not self.agents.until(attempt.done, session.stall_s):
                raise Fault("stall", _NO_FIRST_RESPONSE, process=front_end)
            try:
                return attempt.result()
            except handshake.Refused as refusal:
                if not refusal.is_transient or self.agents.clock() > deadline:
                    self.check_alive()
                    headline = f"was up, but a real request failed: {refusal}"
                    raise Fault("request_errors", headline, process=front_end, hint="Read the servers' logs.") from None
            self.agents.pause(0.05)

    def _wait_for_first_response(self, attempt: Future[Dialect], front_end: str) -> None:
        """Wait for a request that is part of the start, because an engine may compile kernels for it."""
        self.agents.until(attempt.done, 1)
        while not self._wait_a_while(attempt.done):
            self.allocation.show(Progress(self.watch.phase("sending a first request")))
            self.watch.check(self._launched, [front_end], _NO_FIRST_RESPONSE)

    def check_alive(self) -> None:
        """Raise the fault of any node or server that has died. Call this to explain failed requests."""
        self.agents.pause(0.5)  # A server that is dying takes a moment to exit.
        self.agents.results(self.agents.ask_all(agents.Ping()).values())
        for name, url in self.urls.items():
            if self.agents.result(self.agents.background(web.is_refused, url)):
                raise Fault("server_crash", "stopped listening", process=name)

    def _engine_version(self) -> str | None:
        url = next(iter(self.route_urls("version").values()), None)
        return web.request("GET", url, timeout=2).json().get("version") if url else None

    def flush(self) -> bool:
        """Flush the prefix caches, and then the caches that they offload to. Return whether all were flushed."""
        fill = self.allocation.placeholders.text
        services = [process for process in self.session.servers if process.role == "service"]
        stores = {process.name: fill(url) for process in services if (url := process.routes.get("flush"))}
        flushed: list[bool] = []
        for urls in (self.route_urls("flush"), self.route_urls("flush_offloaded") | stores):
            flushed += self.agents.results([self.agents.background(flush_cache, url) for url in urls.values()])
        return all(flushed)

    def release(self) -> None:
        """Stop treating the exit of a server as a fault. No further point is measured on these servers."""
        self.needs_restart = True
        self.agents.servers.clear()

    def has_ended(self, name: str) -> bool:
        return self.agents.exits.get(self._launched[name].child) is not None

    def stop(self, grace_s: float = 0.5) -> None:
        self._stopped.set()
        self.agents.stop_all(grace_s)
