"""Measure one point on servers that are ready, with the built-in client or an external one."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.common.faults import Fault
from slurm_bench.contract import events
from slurm_bench.contract.agents import LoadOrder
from slurm_bench.contract.diagnostics import LARGER_CACHE
from slurm_bench.contract.evidence import Judgement
from slurm_bench.contract.paths import DISTURBED_REQUESTS, REQUESTS
from slurm_bench.contract.plan import LoadPlan, PointPlan
from slurm_bench.contract.results import Caveat, LaunchedProcess, Metrics, PointResult, Progress
from slurm_bench.contract.search import LoadEstimates, WatchOrder
from slurm_bench.metrics import bottleneck, compute, intervals
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client import readers
from slurm_bench.node.client.handshake import DialectRequirements
from slurm_bench.node.prefetch import own_images
from slurm_bench.node.supervisor.measuring import caveats, disturbances, evidence, front_ends, validity
from slurm_bench.node.supervisor.measuring.clients import Clients
from slurm_bench.node.supervisor.measuring.readings import Readings
from slurm_bench.node.supervisor.nodes.outages import OUTAGE_S
from slurm_bench.node.supervisor.servers.diagnose import blame_failed_transfer

_OUTAGE_SHARE = 0.02
"""An outage that lasts for a smaller share of the load than this is ignored."""
_SOON_IDLE_S = 5
"""Streams may be closed early only if the workers report being idle within this time of their last token."""


class CacheTooSmall(Fault):
    """Raised when a request does not fit the KV cache. The servers are healthy, so other points can follow."""


class StopPolicy:
    """Decides when a measurement's load ends. This policy lets it run to its full length, and a search has its own."""

    def watch_order(self, dollars_per_hour: float | None, can_close_streams: bool) -> WatchOrder | None:
        """Return the condition on which the built-in client ends the load early, or None if it must not."""
        return None

    def with_final_length(self, point: PointPlan, requests: int) -> PointPlan:
        """Return the point to record and to repeat, now that its first load has ended after this many requests."""
        return point


class Measurement:
    """One point's measurement, with all its repeats.

    `scratch` is the folder that holds the per-request records until the load has ended, by default the attempt's
    folder. `progress` replaces what `status` would show. `on_load_start` is called just before each measured load is
    sent.
    """

    def __init__(
        self,
        clients: Clients,
        point: PointPlan,
        stop: StopPolicy | None = None,
        scratch: Path | None = None,
        progress: Progress | None = None,
        on_load_start: Callable[[PointPlan], None] = lambda point: None,
    ) -> None:
        self.estimates: LoadEstimates | None = None
        """What the client estimated, if the stop policy had it watch the load."""
        self._stop = stop or StopPolicy()
        self._progress = progress
        self._on_load_start = on_load_start
        self._clients = clients
        self._servers = clients.servers
        self._allocation = clients.servers.allocation
        self._point = self._with_available_client(point)
        self._load = self._point.load
        self._dialect = self._servers.dialect(DialectRequirements.for_load(self._load))
        self._current = (scratch or self._folder) / f".{REQUESTS}.partial"
        """The request records of the running load.

        They are moved to `_accepted`, or to `_disturbed` if the load is measured again.
        """
        self._accepted = self._current.with_name(".accepted.jsonl")
        self._disturbed = self._current.with_name(f".{DISTURBED_REQUESTS}.partial")
        self._tally_file = self._current.with_name(".tally.json")
        self._caveats = [*(Caveat("settings", note) for note in self._point.notes), *self._servers.caveats]
        self._repeats: list[Metrics] = []
        self._intervals: dict[str, float] = {}
        self._commands: list[LaunchedProcess] = []
        self._requests_by_rank: dict[str, dict[str, float]] = {}
        self._disturbances: list[str] = []
        self._is_overloaded = False
        self._seeds: list[int] = []
        self._judgements: list[Judgement] = []

    @property
    def _folder(self) -> Path:
        return self._allocation.attempt_folder(self._point)

    def _with_available_client(self, point: PointPlan) -> PointPlan:
        """Return the point, with the built-in client in a rehearsal that lacks the planned one."""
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

    @property
    def _dollars_per_hour(self) -> float | None:
        price = self._allocation.plan.price_per_gpu_hour
        return price and price * self._point.gpus_held

    def run(self) -> PointResult:
        """Return the point's result, which may be invalid. Raise a fault that leaves the point without metrics."""
        self._servers.logs_since = time.monotonic()
        for stale in (self._accepted, self._current, self._disturbed, self._folder / REQUESTS):
            files.remove(stale)  # From before a requeue.
        files.make_folder(self._accepted.parent)
        self._allocation.event(events.PointStarted(self._point.id))
        began = time.time()
        try:
            for repeat in range(self._load.repeats):
                if (fault := self._measure_repeat(repeat)) or self._stopped_early:
                    break
        finally:
            self._clients.telemetry.close(self._point.id)
            files.remove(self._tally_file)
            self._move_records(self._accepted)
            for records, name in ((self._accepted, REQUESTS), (self._disturbed, DISTURBED_REQUESTS)):
                if files.exists(records):
                    files.access(partial(os.replace, records, files.make_folder(self._folder) / name))
        return self._result(began, fault)

    @property
    def _stopped_early(self) -> bool:
        return bool(self.estimates and not self.estimates.ran_to_end)

    def _move_records(self, target: Path) -> None:
        """Move the current request records to the end of the file `target`."""
        if not files.exists(self._current):
            return
        if not files.exists(target):
            return files.access(lambda: os.replace(self._current, target))
        size = files.access(target.stat).st_size

        def append() -> None:
            with self._current.open("rb") as source, target.open("ab") as output:
                output.truncate(size)  # An earlier try may have failed half-way.
                shutil.copyfileobj(source, output)

        files.access(append)
        files.remove(self._current)

    def _run_load(self, repeat: int) -> tuple[Tally, Readings]:
        """Send the load once, with prompts that the servers have not cached."""
        self._allocation.agents.wait_out_outages()
        history = self._clients.history
        if self._servers.flush() and not self._point.needs_new_prompts:
            history.clear()
        earlier_loads, seed = history.next_load(self._load, repeat)
        self._seeds.append(seed)
        load = replace(self._load, seed=seed)
        if self._point.process.is_builtin_client:
            tally = self._run_builtin(load, repeat, earlier_loads)
        else:
            tally = self._run_external(load, repeat)
        self._allocation.agents.wait_out_outages()  # A node reports a pause only once it runs again.
        return tally, self._clients.telemetry.finish(tally.start, tally.end)

    def _find_disturbances(self, tally: Tally, readings: Readings) -> list[disturbances.Disturbance]:
        if self._servers.is_profiled:  # The profiler itself stalls the servers, and such a point is never ranked.
            return []
        allocation = self._allocation
        return disturbances.find_disturbances(
            tally, self._load, readings, allocation.agents.incidents, allocation.plan.simulated
        )

    def _run_undisturbed(self, repeat: int) -> tuple[Tally, Readings, Fault | None]:
        """Send the load, and send it once more if it was disturbed.

        Return the last measurement, with a fault if that was disturbed too.
        """
        tally, readings = self._run_load(repeat)
        first = self._find_disturbances(tally, readings)
        if tally.failed and validity.check_request_counts(tally, self._load):
            return tally, readings, None
        if not first or self._servers.needs_restart:
            return tally, readings, self._outage_fault(tally)
        self._move_records(self._disturbed)
        self._disturbances.append(first[0].what)
        self._allocation.event(events.PointDisturbed(self._point.id, first[0].what))
        if any(disturbance.cause == "client" for disturbance in first) and not self._load.processes:
            self._load = replace(self._load, processes=2 * tally.processes)
        tally, readings = self._run_load(repeat)
        second = self._find_disturbances(tally, readings)
        if remaining := disturbances.remaining_after_retry(first, second):
            self._disturbances.append(remaining[0].what)
            headline = f"The point was disturbed twice: {first[0].what}; and then {remaining[0].what}."
            return tally, readings, Fault("disturbed", headline, hint=disturbances.HINTS[remaining[0].cause])
        if second:
            note = f"Measured twice, and both times {second[0].what}. That is the servers' own latency."
        else:
            note = f"Measured again, as the first measurement was disturbed: {first[0].what}."
        self._caveats.append(Caveat("remeasured", note))
        return tally, readings, self._outage_fault(tally)

    def _outage_fault(self, tally: Tally) -> Fault | None:
        """Return a fault if a long outage overlapped a load whose records cannot show the effect.

        Only the built-in client is known not to wait for the disk, and a profiled load is not checked for disturbances.
        """
        is_profiled = self._servers.is_profiled
        if self._point.process.is_builtin_client and not is_profiled and not self._servers.needs_restart:
            return None
        outage = self._allocation.agents.outages.longest_between(tally.start, tally.end)
        if not outage or outage.seconds < max(OUTAGE_S, _OUTAGE_SHARE * (tally.end - tally.start)):
            return None
        if is_profiled:  # The profiler records only once for each start of the servers.
            self._servers.needs_restart = True
        return Fault("disturbed", f"The point was disturbed: {outage}.")

    def _measure_repeat(self, repeat: int) -> Fault | None:
        """Measure one repeat of the load, and return the fault that makes it invalid, if any."""
        tally, readings, disturbed = self._run_undisturbed(repeat)
        self._move_records(self._accepted)
        if not repeat and not self._stopped_early:
            requests = tally.completed + tally.failed
            self._point = self._stop.with_final_length(replace(self._point, load=self._load), requests)
            self._load = self._point.load
        self._clients.telemetry.close(self._point.id)
        load = self._load
        telemetry = readings.measured_metrics(tally, load) | front_ends.cpu_metrics(readings)
        self._caveats += [Caveat("load", note) for note in tally.notes]
        self._caveats += caveats.timing_caveats(tally) + caveats.warmup_caveats(tally, load)
        if tally.failed:
            self._servers.check_alive()
        fault = self._judge(tally, readings, telemetry)
        fault = disturbed or fault  # Another client's requests also distort the counts that the other checks use.
        client_metrics = compute.compute_metrics(tally, load.concurrency, load.is_open)
        measured = compute.add_derived({**client_metrics, **telemetry}, self._point.gpus, self._dollars_per_hour)
        self._repeats.append(measured)
        if not repeat and not self._allocation.plan.simulated:
            self._caveats += front_ends.limit_caveats(readings, measured)
        if load.rate and compute.queue_growth(tally).is_overload:
            self._is_overloaded = True
        if load.repeats == 1 or load.precision:
            self._intervals = intervals.confidence_intervals(tally, measured, load.concurrency, load.is_open)
        self._requests_by_rank = readings.requests_by_rank
        self._find_bottleneck(tally, readings, measured)
        if fault and (tally.failed or tally.empty or fault.kind == "kv_transfer"):
            return blame_failed_transfer(self._servers, fault, tally.errors, telemetry["kv_transfer_failures"])
        return fault

    def _find_bottleneck(self, tally: Tally, readings: Readings, metrics: Metrics) -> None:
        """Judge what limited a repeat, unless it was cut short or a profiler slowed it."""
        if self._stopped_early or self._servers.is_profiled or not tally.completed:
            return
        limits = evidence.batch_limits(self._servers.processes, self._servers.session.diagnostics.metric_names)
        with contextlib.suppress(ArithmeticError, ValueError):  # Odd telemetry may cost the verdict, never the result.
            gathered = evidence.gather(tally, self._load, readings, metrics, limits)
            self._judgements.append(Judgement(bottleneck.judge(gathered), gathered))

    def _judge(self, tally: Tally, readings: Readings, telemetry: Metrics) -> Fault | None:
        """Return the fault of the first validity check that the load fails, if any."""
        load = self._load
        if self._stopped_early:  # Only the requests that have ended can be judged.
            fault = validity.check_request_counts(tally, replace(load, requests=None)) if tally.ends else None
            if fault:
                self._check_cache_size(tally, readings)
            return fault
        server_tokens = readings.server_input_tokens if tally.has_client_input_counts else None
        if tally.has_client_input_counts and server_tokens is None:
            note = f"The input token counts are {load.client}'s own: the server gave none to check them."
            self._caveats.append(Caveat("load", note))
        if fault := validity.check_request_counts(tally, load, server_tokens):
            self._check_cache_size(tally, readings)
        fault = fault or validity.check_kv_transfer(telemetry, load)
        return fault or validity.check_applied_load(tally, load, telemetry, self._dialect.overhead)

    def _result(self, began: float, fault: Fault | None) -> PointResult:
        metrics, ci95 = self._repeats[0], self._intervals
        if len(self._repeats) > 1:
            metrics, ci95 = compute.combine_repeats(self._repeats)
        if not fault and not self._stopped_early:
            self._caveats += caveats.metric_caveats(metrics, self._load, self._is_overloaded)
            self._caveats += caveats.precision_caveats(self._repeats[-1], self._intervals, self._load)
        if not fault:
            self._caveats += [Caveat("load", note) for note in self._dialect.notes]
        provenance = self._allocation.provenance([*self._servers.commands, self._commands[-1]])
        self._caveats += [Caveat("provenance", note) for note in own_images.caveats(provenance.images)]
        judgement = bottleneck.representative(self._judgements[-1:] if fault else self._judgements)
        if fault and judgement and judgement.verdict.bottleneck != "client":
            judgement = None  # Any other verdict rests on invalid metrics.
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
            fakes=self._servers.session.fakes,
            started_at=began,
            overloaded=self._is_overloaded,
            disturbances=self._disturbances,
            gpus_held=self._point.gpus_held,
            bottleneck=judgement.verdict.bottleneck if judgement else "unknown",
            judgement=judgement,
            provenance=replace(provenance, engine=self._servers.version, seed=self._seeds[-1], dialect=self._dialect),
        ).with_caveats(self._caveats)

    def _check_cache_size(self, tally: Tally, readings: Readings) -> None:
        """Raise `CacheTooSmall` if the size of the KV cache explains why the load is invalid.

        An engine may start with a KV cache of any size, and then refuse or shorten the requests that do not fit.
        """
        load, patterns = self._load, self._servers.session.diagnostics.does_not_fit
        size, worker = readings.smallest_cache or (0, "")
        needed = ((load.isl or 0) + (load.osl or 0)) * load.turns if load.sets_lengths else 0
        refusals = [error for error in tally.errors if any(re.search(pattern, error) for pattern in patterns)]
        if not worker or not (refusals or size < needed):
            return
        process = self._servers.processes[worker]
        node = self._allocation.agents.names[process.node]
        headline = f"A request does not fit the KV cache, which on {worker} on {node} holds {size:,.0f} tokens."
        line = refusals[0] if refusals else f"ISL + OSL is {needed:,}."
        fault = CacheTooSmall("out_of_memory", headline, line=line, hint=LARGER_CACHE)
        raise self._allocation.attribute(fault, process)

    def _run_builtin(self, load: LoadPlan, repeat: int, earlier_loads: int) -> Tally:
        """Send the load with the built-in client. The stop policy may end the first repeat early.

        A load that is not steady gets its warm-up as a separate load.
        """
        digest = load.prompts_sha256 or load.trace_sha256
        data_set = str(self._allocation.run.data_set(digest)) if digest else None
        urls, cycle = self._servers.front_ends, self._servers.session.routing_cycle
        order = LoadOrder(urls, load, self._dialect, repeat, data_set, earlier_loads=earlier_loads, routing_cycle=cycle)
        if load.warmup and not load.is_steady:
            self._clients.send(self._point.process, order, Progress("warming up", self._point.id, 0, load.warmup))
        self._begin_load()
        groups_tokens = self._servers.session.groups_tokens
        order = replace(order, records=str(self._current), tally=str(self._tally_file), groups_tokens=groups_tokens)
        clients = self._clients
        can_close_streams = clients.telemetry.reports_running_requests and clients.can_close_streams
        watch = None if repeat else self._stop.watch_order(self._dollars_per_hour, can_close_streams)
        progress = self._progress or Progress("measuring", self._point.id, 0, load.requests)
        command, estimates = clients.send(self._point.process, replace(order, watch=watch), progress)
        self._commands.append(command)
        tally = Tally.from_dict(json.loads(files.access(self._tally_file.read_bytes)))
        if watch:
            self.estimates = estimates
        if self._stopped_early:
            tally.start, tally.end = min(tally.start, tally.opened_at), time.time()
            if can_close_streams:
                self._wait_for_closed_streams()
        return tally

    def _begin_load(self) -> None:
        self._clients.telemetry.begin()
        self._on_load_start(self._point)

    def _wait_for_closed_streams(self) -> None:
        """Wait until the workers have dropped the requests whose streams the client closed."""
        late_s = self._clients.telemetry.wait_until_idle()
        self._clients.can_close_streams = late_s is not None and late_s < _SOON_IDLE_S
        if late_s is None:  # The requests would slow every later load.
            self._servers.needs_restart = True
            note = "The workers held on to the requests that were closed, so they were started again."
            self._caveats.append(Caveat("load", note))

    def _run_external(self, load: LoadPlan, repeat: int) -> Tally:
        """Send the load with an external client, and read the files that it has written."""
        point = self._point
        out = self._folder / (f"{load.client}-{repeat + 1}" if load.repeats > 1 else load.client)
        self._begin_load()
        progress = Progress(f"running {load.client}", point.id)
        began = time.time()
        self._commands.append(self._clients.run(point.process, out, progress, load.seed + repeat))
        agents, interval = self._allocation.agents, (began, time.time())
        reading = agents.background(
            readers.read_client_output, out, load, self._dialect.overhead, repeat, self._current, interval
        )
        try:
            return agents.result(reading)
        except readers.Unreadable as error:
            headline = f"{load.client} left no result that can be read: {error}."
            raise Fault("client", headline, role="client", log=self._allocation.log_path(point.process.name)) from None
