"""Run a search in a job: measure each load that the searcher asks for, and keep search.json up to date.

`search/searcher.py` chooses the loads. This module adds the clock, the files and the servers.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from slurm_bench.common import files
from slurm_bench.common.faults import Fault
from slurm_bench.contract import ids
from slurm_bench.contract.plan import PointPlan, SearchPlan
from slurm_bench.contract.results import Caveat, Error, ErrorKind, LaunchedProcess, PointResult, Progress, State
from slurm_bench.contract.search import (
    ANSWER_SIGMAS,
    LoadEstimates,
    SearchOutcome,
    SearchRecord,
    Trial,
    TrialKind,
    WatchOrder,
)
from slurm_bench.metrics.table import TELEMETRY
from slurm_bench.node.supervisor.measuring.clients import Clients
from slurm_bench.node.supervisor.measuring.measurement import Measurement, StopPolicy
from slurm_bench.node.supervisor.records import Records
from slurm_bench.node.supervisor.work import Work
from slurm_bench.search.searcher import Searcher, TrialOrder, hint_from

_FAULTS_OF_LOAD: set[ErrorKind] = {"server_crash", "out_of_memory", "stall", "request_errors", "fabric", "unknown"}
"""Faults that too much load can cause. They bound the search from above. Any other would recur, and ends the search."""
_COUNTS = ("requests", "requests_failed", "duration_s", "input_tokens", "output_tokens")
"""The metrics that a trial which was ended early reports as measured, and not as estimates."""
_ENDED_EARLY = Caveat("load", "A probe that was ended early. Its metrics are estimates for a load of full length.")
_Published = dict[str, SearchRecord]
"""What a job publishes for competing searches: the record of each of its searches, without the trials, by id."""


class _TrialPolicy(StopPolicy):
    """Has the client watch one trial and end it early, and gives the trial the id of the load that was really sent."""

    def __init__(self, searcher: Searcher, order: TrialOrder) -> None:
        self.searcher = searcher
        self.order = order
        self.stored_load = order.stored_load
        self.began = time.monotonic()

    @property
    def digest(self) -> str:
        return ids.point_digest(
            self.searcher.parameters.deployment_digest, self.stored_load, *ids.request_counts(self.stored_load)
        )

    @property
    def point_id(self) -> str:
        return ids.point_id(self.searcher.parameters.id_prefix, self.order.load.concurrency, self.digest)

    def watch_order(self, dollars_per_hour: float | None, can_close_streams: bool) -> WatchOrder:
        return self.searcher.watch_order(self.order, dollars_per_hour, can_close_streams)

    def with_final_length(self, point: PointPlan, requests: int) -> PointPlan:
        """Give a trial that had no fixed length the number of requests that it sent, so that a rerun sends as many."""
        load = point.load
        if not load.precision and (load.requests or load.duration):
            return point
        kept = {name: value for name, value in self.stored_load.items() if name not in ("precision", "duration")}
        self.stored_load = {**kept, "requests": requests}
        return replace(point, id=self.point_id, load=replace(load, requests=requests, duration=None, precision=None))


class RunningSearch(Work):
    """A search as a work item. It hands out one trial after another, until every SLO has an outcome."""

    def __init__(self, records: Records, plan: SearchPlan) -> None:
        super().__init__(records, plan, plan.template)
        self._parameters = plan.parameters
        self._allocation = records.allocation
        self._file = self._allocation.run.search(plan.id, plan.attempt)
        self._order: TrialOrder | None = None

    @cached_property
    def _searcher(self) -> Searcher:
        """The searcher. It is made when the search's turn comes, so that the session's earlier points are hints."""
        parameters, before_requeue = self._parameters, files.read(SearchRecord, self._file)
        trials = before_requeue.trials if before_requeue else parameters.resumed_trials
        searcher = Searcher(parameters, self.template.load, self.template.gpus, trials)
        for result in self._records.results:
            if result.id in parameters.sibling_levels and result.state == "succeeded":
                searcher.hints.append(hint_from(parameters.sibling_levels[result.id], result))
        return searcher

    def next_point(self) -> PointPlan | None:
        if not self._order:
            self._note_kv_capacity(self._allocation.kv_capacity_tokens)
            self._choose_next_trial()
        if not self._order:
            return None
        self._policy = _TrialPolicy(self._searcher, self._order)
        return replace(self.template, id=self._policy.point_id, attempt=1, load=self._order.load)

    def _note_kv_capacity(self, tokens: float | None) -> None:
        """Tell the searcher the concurrency that KV caches of this many tokens hold."""
        load = self.template.load
        if tokens and self._parameters.axis == "concurrency" and load.isl and load.osl:
            self._searcher.kv_capacity = tokens / (load.isl + load.osl)

    def _choose_next_trial(self) -> None:
        """Ask the searcher for the next trial, and save and publish its state. Conclude if there is no trial."""
        self._order = self._searcher.next_trial(self._other_searches(), salt=os.urandom(4).hex())
        self._save()
        path = self._allocation.paths.search_states
        published = files.read(_Published, path) or {}
        files.write(path, {**published, self.plan.id: replace(self._searcher.record, trials=[])})
        if not self._order:
            self._conclude(self._final_error())

    def _save(self) -> None:
        files.make_folder(self._file.parent)
        files.write(self._file, self._searcher.record, durable=True)

    def _other_searches(self) -> list[SearchRecord]:
        """Return what the run's other searches have published, in this job and in the others."""
        run = self._allocation.run
        jobs = files.access(lambda: os.listdir(run.jobs))
        published = (files.read(_Published, run.job(name).search_states) or {} for name in jobs)
        return [record for by_id in published for name, record in by_id.items() if name != self.plan.id]

    def measure(self, clients: Clients, point: PointPlan) -> PointResult:
        """Send the trial. If it was ended early, the result holds the client's estimates for a load of full length."""
        order = self._policy.order
        self._policy.stored_load = order.stored_load  # A try that an outage spoiled may have fixed another length.
        activity = "measuring the answer at" if order.kind is TrialKind.FULL else "probing"
        progress = Progress(f"{activity} {self._parameters.axis} {order.level:g} for", self.plan.id)
        measurement = Measurement(clients, point, self._policy, scratch=self._file.parent, progress=progress)
        result = measurement.run()
        estimates = measurement.estimates or LoadEstimates()
        self._estimates, self._measured_metrics = estimates, result.metrics
        if estimates.ran_to_end:
            return result
        telemetry = {name: result.metrics[name] for name in TELEMETRY}
        if result.metrics["requests"] < point.load.concurrency and not point.load.rate:
            self._measured_metrics = telemetry  # Less than one wave of requests has ended, which shows nothing.
        reliable = {name: estimate for name, estimate in estimates.metrics.items() if estimate.is_reliable}
        counts = {name: result.metrics[name] for name in _COUNTS}
        return replace(
            result.with_caveats([] if result.error else [_ENDED_EARLY]),
            metrics={name: estimate.value for name, estimate in reliable.items()} | counts | telemetry,
            ci95={name: each.high(ANSWER_SIGMAS) - each.value for name, each in reliable.items() if each.up},
            overloaded=estimates.falls_behind,
        )

    def fail(self, point: PointPlan, fault: Fault, commands: Sequence[LaunchedProcess]) -> None:
        # The trial has another id than `point` if its length was fixed before the fault.
        self.complete(self._records.failed_result(replace(point, id=self._policy.point_id), fault, commands))

    def complete(self, result: PointResult) -> None:
        """Store the result as a point, add it to the searcher's trials, and choose the next trial."""
        self._records.add(result, is_trial=True)
        policy, order, error = self._policy, self._policy.order, result.error
        if error:
            problem, is_void = error.message.partition("\n")[0], error.kind not in _FAULTS_OF_LOAD
            trial = Trial(order.level, LoadEstimates(), order.kind, order.slo.monotone, problem, is_void)
        else:
            estimates = replace(self._estimates, falls_behind=result.overloaded)
            trial = self._searcher.judge(order, estimates, self._measured_metrics, result.ci95)
        trial = replace(trial, id=policy.point_id, digest=policy.digest, load=policy.stored_load)
        self._searcher.trials.append(replace(trial, seconds=round(time.monotonic() - policy.began, 3)))
        self._note_kv_capacity(result.metrics.get("kv_capacity_tokens"))
        if trial.is_void:
            self._save()
            self._conclude(error)
        else:
            self._choose_next_trial()

    def _final_error(self) -> Error | None:
        """Return the search's error if an SLO has no answer and was not pruned, and else None."""
        states = self._searcher.states
        missed = [state for state in states if not state.answer and state.outcome is not SearchOutcome.PRUNED]
        if not missed:
            return None
        evidence = files.read(PointResult, self._allocation.run.result(missed[0].evidence or "", 1))
        if evidence and evidence.error:
            return evidence.error
        return Fault("limit", " ".join(f"No answer for {state.where}. {state.message}" for state in missed)).to_error()

    def _conclude(self, error: Error | None) -> None:
        """Write the result of the search as a whole. Its only metric is the time that its trials took."""
        state: State = "failed" if error else "succeeded"
        result = PointResult(self.plan.id, self.plan.attempt, state, self._allocation.plan.simulated, error)
        result.metrics = {"duration_s": sum(trial.seconds for trial in self._searcher.trials)}
        self._records.add(replace(result, provenance=self._allocation.provenance([])))
        self.is_done = True
