"""Start a stage's servers, wait until a real request passes through them, and stop them."""

from __future__ import annotations

import json
import threading
import time
from typing import Any

from . import web
from .client import probe
from .faults import Fault
from .job import Job

ROUTING_GRACE_S = 20
"""How long a router may refuse requests once all its workers are up."""


class PortTaken(Exception):
    pass


def flush_cache(url: str, patience_s: float = 2) -> bool:
    """While the last request still holds its blocks, SGLang answers 400, and vLLM 200 with `success: false`."""
    deadline = time.monotonic() + patience_s
    while True:
        answer = web.request("POST", url, timeout=30)
        busy = answer.status == 400 or answer.json().get("success") is False
        if not busy or time.monotonic() > deadline:
            return answer.status == 200 and not busy
        time.sleep(0.05)


class Servers:
    def __init__(self, job: Job, stage: dict[str, Any]) -> None:
        self.job, self.stage, self.crew = job, stage, job.crew
        self.processes: dict[str, dict[str, Any]] = {process["name"]: process for process in stage["servers"]}
        self.commands: list[dict[str, Any]] = []
        self.urls: dict[str, str] = {}
        self.url = ""
        self.version: str | None = None
        self.began = time.monotonic()
        self.quiet_since = self.began
        """Log lines from before this moment are not the cause of a later fault."""
        self.ready = False
        self._dialects: dict[str, dict[str, Any]] = {}
        self._stopped = threading.Event()

    @property
    def workers(self) -> dict[str, str]:
        return {name: url for name, url in self.urls.items() if self.processes[name]["role"] != "router"}

    def pages(self, route: str) -> dict[str, str]:
        """The URL of that route, for each worker whose engine has it."""
        paths = {name: self.processes[name]["routes"].get(route) for name in self.workers}
        return {name: self.urls[name] + path for name, path in paths.items() if path}

    def start(self) -> None:
        job, blanks = self.job, self.job.blanks
        self._check_fabric()
        wanted: dict[int, dict[str, int]] = {}
        for name, process in self.processes.items():
            wanted.setdefault(process["node"], {}).update({f"{name}.{use}": n for use, n in process["ports"].items()})
        reserved = self.crew.results(self.crew.ask(node, "ports", counts=counts) for node, counts in wanted.items())
        blanks.ports = {name: port for ports in reserved or () for name, port in ports.items()}
        self.urls = {name: blanks.text(process["url"]) for name, process in self.processes.items() if "url" in process}
        self.url = blanks.text(self.stage["url"])
        job.event("servers_starting", ports=blanks.ports)
        late = [process for process in self.processes.values() if process.get("after_workers")]
        self._launch([process for process in self.processes.values() if process not in late])
        self._find_tools(late)
        self._await([name for name in self.urls if name in self.workers], "starting workers")
        job.event("workers_ready")
        self._launch(late)
        self._await([name for name in self.urls if name not in self.workers], "starting the router")
        self._check_ports()

    def _find_tools(self, routers: list[dict[str, Any]]) -> None:
        """While the weights load, so that a missing program ends the job then, and not after they have."""
        for router in routers:
            if fault := self._missing_tool(router):
                raise fault
        if self.job.plan["simulated"]:
            return  # The built-in client stands in for one that is missing.
        faults = [self._missing_tool(point["process"]) for point in self.stage["points"]]
        if faults and faults[0] and all(faults):  # Else the other points can still be measured.
            raise faults[0]

    def _missing_tool(self, process: dict[str, Any]) -> Fault | None:
        try:
            if "tool" in process:
                self.job.find_tool(process)
        except Fault as fault:
            return fault
        return None

    def _check_fabric(self) -> None:
        nodes = self.job.blanks.nodes
        bare = [node["name"] for node in nodes if not node["fabric"].get("devices")]
        if self.stage["needs_fabric"] and self.job.plan["fabric"]["check"] and bare:
            hint = (
                "Check ibv_devinfo there. The cluster file can name fabric.devices, or skip this with `fabric: none`."
            )
            headline = f"MoRI needs RDMA between nodes, and no device is active on {', '.join(bare)}."
            raise Fault("fabric", headline, node=bare[0], hint=hint, blames_node=len(bare) < len(nodes))

    def _launch(self, processes: list[dict[str, Any]]) -> None:
        starts = []
        for process in processes:
            number, command, started = self.job.start(process)
            self.crew.servers[number] = process["name"]
            self.commands.append(command)
            starts.append(started)
        self.crew.results(starts)

    @property
    def _left_s(self) -> float:
        return float(self.began + self.stage["startup_s"] - time.monotonic())

    def _await(self, names: list[str], phase: str) -> None:
        polls = {name: self.crew.background(self._poll, name) for name in names}
        while waiting := [name for name, poll in polls.items() if not poll.done()]:
            self.job.progress(phase, done=len(names) - len(waiting), total=len(names))
            if not self.crew.until(lambda: any(polls[name].done() for name in waiting), self._left_s):
                raise Fault("startup_timeout", f"was not ready after {self.stage['startup_s']:g} s", process=waiting[0])

    def _poll(self, name: str) -> None:
        url, routes = self.urls[name], self.processes[name]["routes"]
        path = routes["health"]
        while not self._stopped.is_set():
            status = web.request("GET", url + path, timeout=30).status
            if status == 200 and (name in self.workers or self._knows_all_workers(url)):
                return
            if status in (404, 405, 501) and routes.get("fallback"):
                if path == routes["fallback"]:
                    return  # It answers, and has neither page. The first real request decides.
                path = routes["fallback"]
            else:
                # A closed port costs nothing to try, but each refusal from an open one is a line in its log.
                self._stopped.wait(0.2 if status and name in self.workers else 0.02)

    def _knows_all_workers(self, router: str) -> bool:
        """sglang-router serves as soon as it has one worker, and the load must not begin on half of them."""
        listed = web.request("GET", router + "/workers").json()
        if "stats" not in listed:
            return True
        healthy = {worker["url"].partition("@")[0] for worker in listed["workers"] if worker.get("is_healthy", True)}
        return len(healthy) >= len(self.workers) or not self.processes["router-0"].get("after_workers")

    def _check_ports(self) -> None:
        asked = {
            name: self.crew.ask(self.processes[name]["node"], "stranger", port=int(url.rpartition(":")[2]),
                                contained="image" in self.processes[name])
            for name, url in self.urls.items()
        }  # fmt: skip
        for name, taken in zip(asked, self.crew.results(asked.values()) or ()):
            if taken:
                raise PortTaken(f"a process that is not ours listens at {self.urls[name]}, the address of {name}")

    def dialect(self, load: dict[str, Any]) -> dict[str, Any]:
        """How to ask these servers for this load. The first call is the request that proves them ready."""
        key = json.dumps(
            [load[name] for name in ("api", "ignore_eos", "extra_body", "prompts_sha256")] + [load["turns"] > 1]
        )
        deadline = time.monotonic() + (0 if self.ready else min(ROUTING_GRACE_S, self._left_s))
        while key not in self._dialects:
            if not self.ready:
                self.job.progress("sending a first request", every_s=0.5)
            attempt = self.crew.background(probe.negotiate, self.url, self.stage["model"], self.stage["dialect"], load)
            if not self.crew.until(attempt.done, self.stage["stall_s"] if self.ready else max(self._left_s, 1)):
                kind = "stall" if self.ready else "startup_timeout"
                raise Fault(kind, "was healthy, but never answered a first request", process=list(self.urls)[-1])
            try:
                self._dialects[key] = attempt.result()
            except probe.Refused as refusal:
                if not refusal.may_pass or time.monotonic() > deadline:
                    self.check_alive()
                    raise Fault(
                        "request_errors", f"was up, but a real request failed: {refusal}", process=list(self.urls)[-1]
                    ) from None
                self.crew.until(lambda: False, 0.05)
        if not self.ready:
            self.ready = True
            self.version = self._engine_version()
            self.job.event("ready", url=self.url, commands=self.commands)
        return self._dialects[key]

    def check_alive(self) -> None:
        """After requests have failed: if a node or a server has died, that is the cause, and it is raised."""
        self.crew.until(lambda: False, 0.5)  # A server that is dying takes a moment to exit.
        self.crew.results(self.crew.ask_all("exists", path="/").values())
        for name, url in self.urls.items():
            if self.crew.result(self.crew.background(web.is_refused, url)):
                raise Fault("server_crash", "stopped listening", process=name)

    def _engine_version(self) -> str | None:
        name, url = next(iter(self.workers.items()))
        path = self.processes[name]["routes"].get("version")
        return web.request("GET", url + path, timeout=2).json().get("version") if path else None

    def flush(self) -> list[str]:
        """Empty the prefix caches. Returns the workers that would not."""
        asked = {name: self.crew.background(flush_cache, url) for name, url in self.pages("flush").items()}
        return [name for name, flushed in zip(asked, self.crew.results(asked.values()) or ()) if not flushed]

    def stop(self, grace_s: float = 0.5) -> None:
        self._stopped.set()
        self.crew.servers.clear()
        self.crew.gather(self.crew.ask_all("stop", grace_s=grace_s), timeout=90)
