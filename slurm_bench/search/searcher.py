"""Drive a whole search: keep its trials, ask the strategy of each SLO for a step, and turn that step into a load."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from slurm_bench.contract import expressions, ids
from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Metrics, PointResult
from slurm_bench.contract.search import (
    SLO,
    Drift,
    Estimate,
    LoadEstimates,
    SearchParameters,
    SearchRecord,
    SearchState,
    Trial,
    TrialKind,
    WatchOrder,
)
from slurm_bench.search import outcomes, pruning
from slurm_bench.search.bracket import Bracket
from slurm_bench.search.strategy import Step, Strategy

_DEFAULT_ERROR = 0.02
"""The relative standard error that is assumed for a metric that has no confidence interval."""


@dataclass(frozen=True)
class TrialOrder:
    """A trial that is still to be sent."""

    level: float
    kind: TrialKind
    slo: SLO
    """The SLO that asked for the trial, and against which the client watches it."""
    stored_load: dict[str, Any]
    """The load as a recipe holds it, without defaults."""
    load: LoadPlan
    """The same load with every value resolved, for the client."""


def _as_estimates(metrics: Metrics, ci95: dict[str, float], names: Iterable[str]) -> dict[str, Estimate]:
    """Return the measured metrics with these names as estimates. The half-width of an interval is two errors."""
    estimates = {}
    for name in names:
        if (value := metrics.get(name)) is not None:
            error = ci95[name] / value / 2 if value and name in ci95 else _DEFAULT_ERROR
            estimates[name] = Estimate(value, error, error)
    return estimates


def hint_from(level: float, result: PointResult) -> Trial:
    """Turn the result of an ordinary point into a hint, from which a search chooses its first load."""
    return Trial(level, LoadEstimates(_as_estimates(result.metrics, result.ci95, result.metrics)))


class Searcher:
    """One layout's search, for all its SLOs.

    `load` is the load at the upper bound, from which each trial's load is derived. `trials` are those to resume from.
    """

    def __init__(self, plan: SearchParameters, load: LoadPlan, gpus: int, trials: Sequence[Trial] = ()) -> None:
        self.parameters = plan
        self.trials = list(trials)
        """The trials so far, in order. The caller appends each new one."""
        self.hints = list(plan.hints)
        self.kv_capacity: float | None = None
        """The concurrency that the KV cache holds. The caller sets it once the servers have reported the size."""
        self.states = [SearchState(slo.where) for slo in plan.slos]
        """The state of each SLO, as of the last call of `next_trial`."""
        self._load = load
        self._gpus = gpus

    @property
    def record(self) -> SearchRecord:
        """The content of search.json."""
        plan = self.parameters
        return SearchRecord(
            plan.label, plan.axis, plan.maximize, self._gpus, self.trials, self.states, plan.workload_key
        )

    def next_trial(self, others: Sequence[SearchRecord], salt: str) -> TrialOrder | None:
        """Update `states`, and return the trial that the first unfinished SLO asks for, or None if all have ended.

        `others` are the run's other searches, which may compete with this one. `salt` seeds the trial's prompts.
        """
        trials = [trial for trial in self.trials if not trial.is_void]
        order = None
        for at, slo in enumerate(self.parameters.slos):
            if self.states[at].outcome:
                continue
            bracket = Bracket(self.parameters, slo, trials, self.hints)
            competitor = pruning.best_competitor(others, self.parameters.workload_key, slo, self._gpus)
            decision = Strategy(bracket, competitor, self.kv_capacity).next_step()
            if isinstance(decision, Step):
                self.states[at] = outcomes.current_state(bracket)
                order = order or self._order_for(decision, slo, salt)
            else:
                self.states[at] = decision
        return order

    def _order_for(self, step: Step, slo: SLO, salt: str) -> TrialOrder:
        if not self._load.is_steady:  # With `window: whole`, no load can be judged before its end.
            step = Step(step.level, TrialKind.FULL)
        stored = self._stored_load(step, salt)
        requests, warmup = ids.request_counts(stored)
        has_fixed_length = "requests" in self.parameters.load or "duration" in self.parameters.load
        # A full trial may end once it is precise. But a rate needs its full length to show a queue that grows slowly.
        may_end_early = self._load.is_steady and not has_fixed_length and self.parameters.axis == "concurrency"
        load = replace(
            self._load,
            concurrency=ids.stored_concurrency(stored),
            rate=stored.get("rate"),
            requests=requests,
            warmup=warmup,
            repeats=stored.get("repeats", 1),
            salt=ids.prompt_salt(stored, requests, warmup),
            precision=self._load.precision or (self.parameters.precision if may_end_early else None),
        )
        return TrialOrder(step.level, step.kind, slo, stored, load)

    def _stored_load(self, step: Step, salt: str) -> dict[str, Any]:
        """Return a step's load as a recipe would hold it, so that the trial can be rerun like any other point."""
        plan = self.parameters
        stored = {**plan.load, "salt": salt}
        if plan.axis == "rate":
            sizes = {} if self._load.is_steady else ids.default_counts_at_rate(step.level)
            if "duration" in stored:
                sizes.pop("requests", None)
            stored = {**sizes, **stored, "rate": step.level}
        else:
            for name, text in plan.sizes.items():
                stored[name] = math.ceil(expressions.value_of(expressions.parse(text), plan.settings_at(step.level)))
            stored["concurrency"] = [step.level]
        if stored.get("concurrency") == [1]:  # A recipe leaves its defaults out.
            del stored["concurrency"]
        if self._load.is_steady and stored.get("warmup") == 0:  # A trial would take its opening burst for the load.
            del stored["warmup"]
        if step.kind != TrialKind.FULL:
            stored.pop("repeats", None)
        return stored

    def watch_order(self, order: TrialOrder, dollars_per_hour: float | None, can_close_streams: bool) -> WatchOrder:
        """Return what the client needs to watch this trial, with the drift that all earlier trials have shown."""
        pooled: dict[str, Drift] = {}
        for trial in self.trials:
            for latency, drift in trial.estimates.drift.items():
                before = pooled.get(latency, Drift())
                pooled[latency] = Drift(before.squares + drift.squares, before.freedom + drift.freedom)
        settings = self.parameters.settings_at(order.level)
        where = order.slo.monotone
        return WatchOrder(where, order.kind, settings, self._gpus, dollars_per_hour, can_close_streams, pooled)

    def judge(self, order: TrialOrder, estimates: LoadEstimates, metrics: Metrics, ci95: dict[str, float]) -> Trial:
        """Return the record of a trial that ended without an error.

        `estimates` are the client's projections for a load of full length. `metrics` and `ci95` are what the trial
        measured, as for any point, and only they decide whether the trial can be an answer.
        """
        is_full_point = estimates.ran_to_end and order.kind == TrialKind.FULL
        meets = []
        if is_full_point and not estimates.falls_behind:
            conditions = {text for slo in self.parameters.slos for text in (slo.where, slo.monotone)}
            values = {**metrics, **self.parameters.settings_at(order.level)}
            meets = sorted(text for text in conditions if Condition(text).holds(values))
        names = [name for slo in self.parameters.slos for name in Condition(slo.where).names]
        measured = _as_estimates(metrics, ci95, [*names, self.parameters.maximize])
        # The client's estimates take precedence, except where a full point has missed the SLO by its measured metrics.
        has_missed = is_full_point and order.slo.monotone not in meets
        merged = estimates.metrics | measured if has_missed else measured | estimates.metrics
        if estimates.ran_to_end:  # A message may quote these values, so they must be the ones in the point's result.
            for name in measured:
                if merged[name].is_reliable:
                    merged[name] = replace(merged[name], value=measured[name].value)
        return Trial(order.level, replace(estimates, metrics=merged), order.kind, order.slo.monotone, meets=meets)
