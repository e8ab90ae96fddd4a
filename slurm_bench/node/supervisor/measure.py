"""Measure one point on warm servers, with whichever client it names."""

from __future__ import annotations

import os
import re
import time
from dataclasses import replace
from pathlib import Path

from slurm_bench.contract import events
from slurm_bench.contract.agents import LoadOrder
from slurm_bench.contract.paths import REQUESTS
from slurm_bench.contract.plan import LoadPlan, PointPlan
from slurm_bench.contract.results import Command, Figures, PointResult, Progress
from slurm_bench.contract.signs import LARGER_CACHE
from slurm_bench.node.client import figures, intervals, readers
from slurm_bench.node.client.probe import Wish
from slurm_bench.node.client.tally import Tally
from slurm_bench.node.common import files
from slurm_bench.node.common.faults import Fault
from slurm_bench.node.supervisor import caveats, validity
from slurm_bench.node.supervisor.clients import Clients
from slurm_bench.node.supervisor.diagnose import with_failed_transfer
from slurm_bench.node.supervisor.readings import Readings


class CacheTooSmall(Fault):
    """The servers are well, and a point with shorter requests can follow."""


class Measurement:
    def __init__(self, clients: Clients, point: PointPlan, scratch: Path | None = None) -> None:
        """`scratch` takes the records until the load has ended. By default it is the attempt's folder."""
        self._clients = clients
        self._servers = clients.servers
        self._allocation = clients.servers.allocation
        self._point = self._as_it_can_run(point)
        self._load = self._with_unused_seed(self._point.load) if point.needs_new_prompts else self._point.load
        self._dialect = self._servers.dialect(Wish.of(self._load))
        self._partial = (scratch or self._folder) / f".{REQUESTS}.partial"
        self._tally_file = self._partial.with_name(".tally.json")
        self._notes = [*self._point.notes, *self._servers.caveats]
        self._repeats: list[Figures] = []
        self._intervals: dict[str, float] = {}
        self._commands: list[Command] = []
        self._requests_by_rank: dict[str, dict[str, float]] = {}

    @property
    def _folder(self) -> Path:
        return self._allocation.attempt(self._point)

    def _as_it_can_run(self, point: PointPlan) -> PointPlan:
        if not point.stand_in:
            return point
        try:
            self._allocation.find_tool(point.process)
        except Fault as fault:
            if fault.kind != "image":
                raise
            note = f"{point.load.client} is not installed, so in this rehearsal the built-in client stands in."
            load = replace(point.load, client="builtin")
            return replace(point, load=load, process=point.stand_in, notes=[*point.notes, note])
        return point

    def _with_unused_seed(self, load: LoadPlan) -> LoadPlan:
        """Other clients than the built-in one draw from the seed alone, and take the next for each repeat."""
        sent = self._servers.seeds_sent.setdefault(load.salt if load.client == "builtin" else load.client, set())
        seed = load.seed
        while not sent.isdisjoint(range(seed, seed + load.repeats)):
            seed += 1
        sent.update(range(seed, seed + load.repeats))
        return replace(load, seed=seed)

    def run(self) -> PointResult:
        """A fault that leaves nothing to judge is raised."""
        self._servers.quiet_since = time.monotonic()
        for stale in (self._partial, self._folder / REQUESTS):  # From before a requeue.
            stale.unlink(missing_ok=True)
        files.make_folder(self._partial.parent)
        self._allocation.event(events.PointStarted(self._point.id))
        began = time.time()
        try:
            for repeat in range(self._load.repeats):
                if (fault := self._repeat(repeat)) or self._is_over():
                    break
        finally:
            self._clients.telemetry.close()
            self._tally_file.unlink(missing_ok=True)
            if self._partial.exists():
                os.replace(self._partial, files.make_folder(self._folder) / REQUESTS)
        return self._result(began, fault)

    def _is_over(self) -> bool:
        """Whether the repeats that are left would add nothing."""
        return False

    def _repeat(self, repeat: int) -> Fault | None:
        """Send the load once. Returns what makes it invalid, if anything does."""
        self._notes += [f"{name} did not flush its cache." for name in self._servers.flush()]
        tally = self._run_builtin(repeat) if self._point.process.speaks else self._run_external(repeat)
        readings = self._clients.telemetry.finish(tally.start, tally.end)
        self._notes += tally.notes + caveats.of_timing(tally)
        if tally.failed:
            self._servers.check_alive()
        fault = self._judge(tally, readings)
        load, seen = self._load, readings.figures()
        price = self._allocation.plan.price_per_gpu_hour
        measured = figures.derive(
            {**figures.of(tally, load.concurrency, load.is_open), **seen}, self._point.gpus, price
        )
        self._repeats.append(measured)
        if load.repeats == 1 or load.precision:
            self._intervals = intervals.of_one_run(tally, measured, load.concurrency, load.is_open)
        self._requests_by_rank = readings.requests_by_rank
        if fault and (tally.failed or tally.empty or fault.kind == "kv_transfer"):
            return with_failed_transfer(self._servers, fault, tally.errors, seen["kv_transfer_failures"])
        return fault

    def _judge(self, tally: Tally, readings: Readings) -> Fault | None:
        load = self._load
        counter = readings.server_input_tokens if tally.own_input_count else None
        if tally.own_input_count and counter is None:
            self._notes.append(f"The input token counts are {load.client}'s own: the server gave none to check them.")
        if fault := validity.judge(tally, load, counter):
            self._blame_small_cache(tally, readings)
        return fault or validity.judge_transfer(readings.figures(), load)

    def _caveats(self, metrics: Figures) -> list[str]:
        of_precision = caveats.of_precision(self._repeats[-1], self._intervals, self._load)
        return caveats.of_figures(metrics, self._load, self._dialect.overhead) + of_precision

    def _result(self, began: float, fault: Fault | None) -> PointResult:
        metrics, ci95 = self._repeats[0], self._intervals
        if len(self._repeats) > 1:
            metrics, ci95 = figures.combine(self._repeats)
        if not fault:
            self._notes += self._caveats(metrics) + self._dialect.notes
        provenance = self._allocation.provenance([*self._servers.commands, self._commands[-1]])
        return PointResult(
            id=self._point.id,
            attempt=self._point.attempt,
            state="invalid" if fault else "succeeded",
            simulated=self._allocation.plan.simulated,
            error=fault.to_error() if fault else None,
            client=self._load.client,
            metrics=metrics,
            ci95=ci95,
            repeats=self._repeats if len(self._repeats) > 1 else [],
            requests_by_rank=self._requests_by_rank,
            fakes=self._servers.stage.fakes,
            warnings=list(dict.fromkeys(self._notes)),
            started_at=began,
            provenance=replace(provenance, engine=self._servers.version, seed=self._load.seed, dialect=self._dialect),
        )

    def _blame_small_cache(self, tally: Tally, readings: Readings) -> None:
        """An engine may start with any KV cache, and then refuse or shorten the requests that do not fit it."""
        load, patterns = self._load, self._servers.stage.signs.does_not_fit
        size, worker = readings.smallest_cache or (0, "")
        needed = ((load.isl or 0) + (load.osl or 0)) * load.turns if load.sets_lengths else 0
        refusals = [error for error in tally.errors if any(re.search(pattern, error) for pattern in patterns)]
        if not worker or not (refusals or size < needed):
            return
        process = self._servers.processes[worker]
        node = self._allocation.agents.names[process.node]
        raise CacheTooSmall(
            "out_of_memory",
            f"A request does not fit the KV cache, which on {worker} on {node} holds {size:,.0f} tokens.",
            role=process.role,
            process=worker,
            node=node,
            line=refusals[0] if refusals else f"ISL + OSL is {needed:,}.",
            log=self._allocation.log(worker),
            hint=LARGER_CACHE,
        )

    def _run_builtin(self, repeat: int) -> Tally:
        load = self._load
        digest = load.prompts_sha256 or load.trace_sha256
        data_set = str(self._allocation.run.data_set(digest)) if digest else None
        order = LoadOrder(self._servers.url, load, self._dialect, repeat, data_set)
        self._warm_up(order)
        self._begin_load()
        return self._send(replace(order, records=str(self._partial), tally=str(self._tally_file)))

    def _begin_load(self) -> None:
        self._clients.telemetry.begin(self._point.id)

    def _progress(self, phase: str, total: int | None) -> Progress:
        return Progress(phase, self._point.id, 0, total)

    def _warm_up(self, order: LoadOrder) -> None:
        if order.load.warmup:
            self._clients.send(self._point.process, order, self._progress("warming up", order.load.warmup))
            if order.load.prompts_sha256:  # The same prompts come again.
                self._servers.flush()

    def _send(self, order: LoadOrder) -> Tally:
        progress = self._progress("measuring", order.load.requests)
        self._commands.append(self._clients.send(self._point.process, order, progress))
        return Tally.from_dict(files.read_json(self._tally_file))

    def _run_external(self, repeat: int) -> Tally:
        point, load = self._point, self._load
        out = self._folder / (f"{load.client}-{repeat + 1}" if load.repeats > 1 else load.client)
        self._begin_load()
        progress = Progress(f"running {load.client}", point.id)
        began = time.time()
        self._commands.append(self._clients.run(point.process, out, progress, load.seed + repeat))
        agents, ran = self._allocation.agents, (began, time.time())
        reading = agents.background(readers.read, out, load, self._dialect.overhead, repeat, self._partial, ran)
        try:
            return agents.result(reading)
        except readers.Unreadable as error:
            headline = f"{load.client} left no result that can be read: {error}."
            raise Fault("client", headline, role="client", log=self._allocation.log(point.process.name)) from None
