"""A whole search: its limits in turn, all on the same trials. It reads no clock and no file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from slurm_bench.contract import expressions, ids
from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.ids import concurrency_of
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

_UNKNOWN_ERROR = 0.02


@dataclass(frozen=True)
class TrialOrder:
    """One trial to make."""

    level: float
    kind: TrialKind
    slo: SLO
    stored_load: dict[str, Any]
    """Its load as a recipe holds it."""
    load: LoadPlan


def estimates_from_result(metrics: Metrics, ci95: dict[str, float], names: Iterable[str]) -> dict[str, Estimate]:
    found = {}
    for name in names:
        if (value := metrics.get(name)) is not None:
            error = ci95[name] / value / 2 if value and name in ci95 else _UNKNOWN_ERROR
            found[name] = Estimate(value, error, error)
    return found


def hint_from(level: float, result: PointResult) -> Trial:
    """Turn the result of an ordinary point into a hint, from which a search chooses its first load."""
    return Trial(level, LoadEstimates(estimates_from_result(result.metrics, result.ci95, result.metrics)))


class Searcher:
    """`load` is the one at the upper bound."""

    def __init__(self, plan: SearchParameters, load: LoadPlan, gpus: int, trials: Sequence[Trial] = ()) -> None:
        self.plan = plan
        self.trials = list(trials)
        self.hints = list(plan.hints)
        self.capacity: float | None = None
        self.states = [SearchState(limit.where) for limit in plan.slos]
        self.names = list(dict.fromkeys(name for limit in plan.slos for name in Condition(limit.where).names))
        self._load = load
        self._gpus = gpus

    @property
    def record(self) -> SearchRecord:
        plan = self.plan
        return SearchRecord(
            plan.label, plan.axis, plan.maximize, self._gpus, self.trials, self.states, plan.workload_key
        )

    def next_trial(self, others: Sequence[SearchRecord], salt: str) -> TrialOrder | None:
        """Bring the standings up to date. None once every limit is settled."""
        orders = []
        for at, limit in enumerate(self.plan.slos):
            if self.states[at].outcome:
                continue
            bracket = Bracket(self.plan, limit, [trial for trial in self.trials if not trial.is_void], self.hints)
            advice = Strategy(bracket, pruning.among(others, self.plan, limit, self._gpus), self.capacity).next_step()
            self.states[at] = outcomes.so_far(bracket) if isinstance(advice, Step) else advice
            if isinstance(advice, Step):
                orders.append((advice, limit))
        return self._order(*orders[0], salt) if orders else None

    @property
    def _has_length(self) -> bool:
        return "requests" in self.plan.load or "duration" in self.plan.load

    def _recipe(self, step: Step, salt: str) -> dict[str, Any]:
        plan = self.plan
        recipe = {**plan.load, "salt": salt}
        if plan.axis == "rate":
            sizes = {} if self._load.is_steady else ids.whole_sizes_at(step.level)
            if "duration" in recipe:
                sizes.pop("requests", None)
            recipe = {**sizes, **recipe, "rate": step.level}
        else:
            names = {**plan.settings, "concurrency": step.level}
            sizes = {name: expressions.value_of(expressions.parse(text), names) for name, text in plan.sizes.items()}
            recipe |= {name: math.ceil(size) for name, size in sizes.items()} | {"concurrency": [step.level]}
        if recipe.get("concurrency") == [1]:  # A recipe leaves its defaults out.
            del recipe["concurrency"]
        if self._load.is_steady and recipe.get("warmup") == 0:  # A probe would take its opening burst for the load.
            del recipe["warmup"]
        if step.kind != TrialKind.FULL:
            recipe.pop("repeats", None)
        return recipe

    def _order(self, step: Step, limit: SLO, salt: str) -> TrialOrder:
        if not self._load.is_steady:  # Only its own end tells what a whole load measures.
            step = Step(step.level, TrialKind.FULL)
        recipe = self._recipe(step, salt)
        requests, warmup = ids.sizes_of(recipe)
        # Only a rate of full length shows a queue that grows slowly.
        may_end_early = self._load.is_steady and not self._has_length and self.plan.axis == "concurrency"
        load = replace(
            self._load,
            concurrency=concurrency_of(recipe),
            rate=recipe.get("rate"),
            requests=requests,
            warmup=warmup,
            repeats=recipe.get("repeats", 1),
            salt=ids.salt_of(recipe, requests, warmup),
            precision=self._load.precision or (self.plan.precision if may_end_early else None),
        )
        return TrialOrder(step.level, step.kind, limit, recipe, load)

    def watch(self, order: TrialOrder, dollars_per_hour: float | None, can_cut: bool) -> WatchOrder:
        drift: dict[str, Drift] = {}
        for trial in self.trials:
            for latency, own in trial.estimates.drift.items():
                before = drift.get(latency, Drift())
                drift[latency] = Drift(before.squares + own.squares, before.freedom + own.freedom)
        return WatchOrder(
            where=order.slo.monotone,
            kind=order.kind,
            settings={**self.plan.settings, self.plan.axis: order.level},
            gpus=self._gpus,
            dollars_per_hour=dollars_per_hour,
            can_close_streams=can_cut,
            drift=drift,
        )

    def judge(self, order: TrialOrder, reading: LoadEstimates, metrics: Metrics, ci95: dict[str, float]) -> Trial:
        """A valid trial. `metrics` are the point's own figures, which decide whether it can be an answer."""
        values = {**metrics, **self.plan.settings, self.plan.axis: order.level}
        conditions = {text for limit in self.plan.slos for text in (limit.where, limit.monotone)}
        is_point = reading.ran_to_end and order.kind == TrialKind.FULL
        can_answer = is_point and not reading.falls_behind
        meets = sorted(text for text in conditions if can_answer and Condition(text).holds(values))
        own = estimates_from_result(metrics, ci95, [*self.names, self.plan.maximize])
        is_final = is_point and order.slo.monotone not in meets
        figures = {**reading.metrics, **own} if is_final else {**own, **reading.metrics}
        if reading.ran_to_end:  # A verdict may quote these figures, so they must be the ones in the point's result.
            figures |= {name: replace(figures[name], value=own[name].value) for name in own if figures[name].is_solid}
        return Trial(order.level, replace(reading, metrics=figures), order.kind, order.slo.monotone, meets=meets)
