"""Measure one point on warm servers, with whichever client it names."""

from __future__ import annotations

import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

from . import faults, files, validity
from .autopsy import describe_exit
from .client import figures, readers
from .client.figures import Tally
from .faults import Fault
from .readings import Readings
from .servers import Servers
from .telemetry import Telemetry

_PARTIAL, _TALLY = ".requests.jsonl.partial", ".tally.json"


class CacheTooSmall(Fault):
    """The servers are well, and a point with shorter requests can follow."""


class Meter:
    def __init__(self, servers: Servers) -> None:
        self.servers, self.job, self.crew = servers, servers.job, servers.crew
        self._telemetry: Telemetry | None = None
        self._builtin: tuple[int, dict[str, Any]] | None = None

    @property
    def telemetry(self) -> Telemetry:
        self._telemetry = self._telemetry or Telemetry(self.servers)
        return self._telemetry

    def builtin(self) -> tuple[int, dict[str, Any]]:
        """One process serves every point, and is started while the servers load."""
        if self._builtin is None or self._builtin[0] in self.crew.exits:
            argv = ["<<path:python>>", "-I", "-S", "<<path:code>>", "load"]
            self._builtin = self.job.start(
                {"name": "client-0", "role": "client", "node": 0, "gpus": [], "argv": argv, "env": {}, "speaks": True}
            )[:2]
        return self._builtin

    def measure(self, point: dict[str, Any]) -> dict[str, Any]:
        """The fields of the point's result. A fault that leaves nothing to judge is raised."""
        load, notes = self._usable_load(point)
        folder = self.job.attempt(point)
        dialect = self.servers.dialect(load)
        self.servers.quiet_since = time.monotonic()
        for stale in (folder / _PARTIAL, folder / "requests.jsonl"):  # From before a requeue.
            stale.unlink(missing_ok=True)
        files.make_folder(folder)
        self.job.event("point_started", point=point["id"])
        repeats, fault, began = [], None, time.time()
        try:
            for repeat in range(load["repeats"]):
                notes += [f"{name} did not flush its cache." for name in self.servers.flush()]
                run = self._run_builtin if load["client"] == "builtin" else self._run_external
                tally, command = run(point, load, dialect, repeat, folder)
                readings = self.telemetry.finish(tally.start, tally.end)
                notes += tally.notes
                if tally.failed:
                    self.servers.check_alive()
                counter, seen = readings.server_input_tokens, readings.figures()
                if tally.own_input_count and counter is None:
                    notes.append(
                        f"The input token counts are {load['client']}'s own: the server gave none to check them."
                    )
                fault = validity.judge(tally, load, counter if tally.own_input_count else None)
                if fault:
                    self._blame_small_cache(tally, load, readings)
                fault = fault or validity.judge_transfer(seen, load)
                repeats.append(
                    figures.derive({**tally.figures(), **seen}, point["gpus"], self.job.plan["price_per_gpu_hour"])
                )
                if fault:
                    break
        finally:
            self.telemetry.close()
            (folder / _TALLY).unlink(missing_ok=True)
            if (folder / _PARTIAL).exists():
                os.replace(folder / _PARTIAL, folder / "requests.jsonl")
        metrics, intervals = figures.combine(repeats)
        if not fault:
            notes += validity.warnings(metrics, load, dialect["overhead"]) + dialect["notes"]
        return {
            "state": "invalid" if fault else "succeeded",
            "error": fault and fault.to_dict(),
            "client": load["client"],
            "metrics": metrics,
            "ci95": intervals,
            "repeats": repeats if len(repeats) > 1 else [],
            "requests_by_rank": readings.requests_by_rank,
            "warnings": list(dict.fromkeys(notes)),
            "started_at": began,
            "provenance": {"commands": [*self.servers.commands, command], "engine": self.servers.version,
                           "seed": load["seed"], "dialect": dialect},
        }  # fmt: skip

    def _blame_small_cache(self, tally: Tally, load: dict[str, Any], readings: Readings) -> None:
        """SGLang starts with any KV cache, and then refuses or shortens the requests that do not fit it."""
        size, worker = readings.smallest_cache or (0, "")
        needed = (load["isl"] + load["osl"]) * load["turns"] if load["sets_lengths"] else 0
        refusal = next((error for error in tally.errors if re.search(faults.DOES_NOT_FIT, error)), None)
        if not worker or not (refusal or size < needed):
            return
        process = self.servers.processes[worker]
        node = self.crew.names[process["node"]]
        headline = f"A request does not fit the KV cache, which on {worker} on {node} holds {size:,.0f} tokens."
        line = refusal or f"ISL + OSL is {needed:,}."
        where = {"role": process["role"], "process": worker, "node": node, "log": self.job.log(worker)}
        raise CacheTooSmall("out_of_memory", headline, line=line, hint=faults.LARGER_CACHE, **where)

    def _usable_load(self, point: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        load, notes = point["load"], list(point["notes"])
        if self.job.plan["simulated"] and load["client"] != "custom" and "tool" in point["process"]:
            try:
                self.job.find_tool(point["process"])
            except Fault as fault:
                if fault.kind != "image":
                    raise
                notes.append(f"{load['client']} is not installed, so in this rehearsal the built-in client stands in.")
                load = {**load, "client": "builtin"}
        return load, notes

    def _stalled(self) -> Fault:
        workers = self.telemetry.busy_workers() or list(self.servers.workers)
        return Fault("stall", f"produced no token for {self.servers.stage['stall_s']:g} s", process=workers[-1])

    def _run_builtin(
        self, point: dict[str, Any], load: dict[str, Any], dialect: dict[str, Any], repeat: int, folder: Path
    ) -> tuple[Tally, dict[str, Any]]:
        order = {"url": self.servers.url, "load": load, "dialect": dialect, "repeat": repeat, "records": None,
                 "prompts": str(self.job.run / "inputs" / f"{load['prompts_sha256']}.jsonl")}  # fmt: skip
        if load["warmup"]:
            self._follow(point["id"], "warming up", order, load["warmup"])
            if load["prompts_sha256"]:  # The same prompts come again.
                self.servers.flush()
        self.telemetry.begin(point["id"])
        outputs = {"records": str(folder / _PARTIAL), "tally": str(folder / _TALLY)}
        self._follow(point["id"], "measuring", order | outputs, load["requests"])
        return Tally.from_dict(files.read_json(folder / _TALLY)), self.builtin()[1]

    def _follow(self, point: str, phase: str, order: dict[str, Any], total: int | None) -> None:
        client, crew = self.builtin()[0], self.crew
        crew.messages.pop(client, None)
        crew.ask(0, "tell", child=client, message=order)
        count, changed = 0, time.monotonic()
        self.job.progress(phase, point=point, done=0, total=total)
        while not crew.until(
            lambda: client in crew.exits or crew.messages.get(client, {}).get("slurm_bench") == "done", 0.25
        ):
            report = crew.messages.get(client, {})
            if report.get("activity", 0) != count or not report.get("in_flight", 1):
                count, changed = report["activity"], time.monotonic()
            elif time.monotonic() - changed > self.servers.stage["stall_s"]:
                raise self._stalled()
            self.job.progress(phase, every_s=0.5, point=point, done=report.get("done", 0), total=total)
        if client in crew.exits:
            raise self._client_fault(client, "client-0", self.job.log("client-0"))

    def _client_fault(self, client: int, name: str, log: str) -> Fault:
        lines = [line for _, line in self.crew.result(self.crew.ask(0, "lines")).get(name, ()) if line.strip()]
        self.crew.result(self.crew.ask(0, "stop", child=client, grace_s=0))
        self.servers.check_alive()
        node = self.crew.names[0]
        fault = faults.from_output("client", f"{name} on {node} {describe_exit(self.crew.exits[client])}.", lines,
                                   role="client", process=name, node=node, log=log)  # fmt: skip
        if fault.kind not in ("disk_full", "node_failure"):
            fault.kind = "client"
        return fault

    def run_command(
        self, process: dict[str, Any], out: Path, phase: str, point: str | None, seed: int = 0
    ) -> dict[str, Any]:
        """Run a program of someone else's to its end, watching the engines' counters for a stall."""
        shutil.rmtree(out, ignore_errors=True)  # From before a requeue.
        files.make_folder(out)
        for name, text in process.get("files", {}).items():
            files.write_bytes(out / name, text.encode())
        crew = self.crew
        client, command, started = self.job.start(process, out=str(out), seed=seed)
        try:
            crew.result(started)
        except Fault as fault:
            fault.kind = "client" if fault.kind == "image" else fault.kind
            raise
        self.job.progress(phase, point=point)
        count, changed = 0.0, time.monotonic()
        while not crew.until(lambda: client in crew.exits, 0.25):
            tokens, busy = self.telemetry.activity()
            if tokens != count or not busy:
                count, changed = tokens, time.monotonic()
            elif time.monotonic() - changed > self.servers.stage["stall_s"]:
                raise self._stalled()
        if crew.exits[client] != 0:
            raise self._client_fault(client, process["name"], self.job.log(process["name"]))
        crew.result(crew.ask(0, "stop", child=client, grace_s=0))
        return command

    def _run_external(
        self, point: dict[str, Any], load: dict[str, Any], dialect: dict[str, Any], repeat: int, folder: Path
    ) -> tuple[Tally, dict[str, Any]]:
        out = folder / (load["client"] + (f"-{repeat + 1}" if load["repeats"] > 1 else ""))
        self.telemetry.begin(point["id"])
        command = self.run_command(
            point["process"], out, f"running {load['client']}", point["id"], load["seed"] + repeat
        )
        reading = self.crew.background(readers.read, out, load, dialect["overhead"], repeat, folder / _PARTIAL)
        try:
            return self.crew.result(reading), command
        except (FileNotFoundError, ValueError, KeyError, TypeError, IndexError) as error:
            headline = f"{load['client']} left no result that can be read: {type(error).__name__}: {error}"
            raise Fault("client", headline, role="client", log=self.job.log("client-0")) from None
