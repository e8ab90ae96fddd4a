"""A whole search: its limits in turn, all on the same trials. It reads no clock and no file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from slurm_bench.contract import expressions, ids
from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Figures
from slurm_bench.contract.search import (
    Drift,
    Estimate,
    Limit,
    Purpose,
    Reading,
    SearchPlan,
    SearchRecord,
    Standing,
    Trial,
    WatchOrder,
)
from slurm_bench.search import outcomes, pruning
from slurm_bench.search.bracket import Bracket
from slurm_bench.search.strategy import Step, Strategy

_UNKNOWN_ERROR = 0.02


@dataclass(frozen=True)
class Order:
    """One trial to make."""

    level: float
    purpose: Purpose
    limit: Limit
    recipe: dict[str, Any]
    """Its load as a recipe holds it."""
    load: LoadPlan


def from_figures(metrics: Figures, ci95: dict[str, float], names: Iterable[str]) -> dict[str, Estimate]:
    found = {}
    for name in names:
        if (value := metrics.get(name)) is not None:
            error = ci95[name] / value / 2 if value and name in ci95 else _UNKNOWN_ERROR
            found[name] = Estimate(value, error, error)
    return found


class Finder:
    """`load` is the one at the upper bound."""

    def __init__(self, plan: SearchPlan, load: LoadPlan, gpus: int, trials: Sequence[Trial] = ()) -> None:
        self.plan = plan
        self.trials = list(trials)
        self.hints = list(plan.hints)
        self.capacity: float | None = None
        self.standings = [Standing(limit.where) for limit in plan.limits]
        self.names = list(dict.fromkeys(name for limit in plan.limits for name in Condition(limit.where).names))
        self._load = load
        self._gpus = gpus

    @property
    def record(self) -> SearchRecord:
        plan = self.plan
        return SearchRecord(plan.label, plan.contest, plan.axis, plan.maximize, self._gpus, self.trials, self.standings)

    def next(self, others: Sequence[SearchRecord], salt: str) -> Order | None:
        """Bring the standings up to date. None once every limit is settled."""
        orders = []
        for at, limit in enumerate(self.plan.limits):
            if self.standings[at].ending:
                continue
            bracket = Bracket(self.plan, limit, [trial for trial in self.trials if not trial.is_void], self.hints)
            advice = Strategy(bracket, pruning.among(others, self.plan, limit, self._gpus), self.capacity).advise()
            self.standings[at] = outcomes.so_far(bracket) if isinstance(advice, Step) else advice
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
        if step.purpose != "answer":
            recipe.pop("repeats", None)
        return recipe

    def _order(self, step: Step, limit: Limit, salt: str) -> Order:
        if not self._load.is_steady:  # Only its own end tells what a whole load measures.
            step = Step(step.level, "answer")
        recipe = self._recipe(step, salt)
        requests, warmup = ids.sizes_of(recipe)
        # Only a rate of full length shows a queue that grows slowly.
        may_end_early = self._load.is_steady and not self._has_length and self.plan.axis == "concurrency"
        load = replace(
            self._load,
            concurrency=recipe.get("concurrency", [1])[0],
            rate=recipe.get("rate"),
            requests=requests,
            warmup=warmup,
            repeats=recipe.get("repeats", 1),
            salt=ids.salt_of(recipe, requests, warmup),
            precision=self._load.precision or (self.plan.precision if may_end_early else None),
        )
        return Order(step.level, step.purpose, limit, recipe, load)

    def watch(self, order: Order, dollars_per_hour: float | None, can_cut: bool) -> WatchOrder:
        drift: dict[str, Drift] = {}
        for trial in self.trials:
            for latency, own in trial.reading.drift.items():
                before = drift.get(latency, Drift())
                drift[latency] = Drift(before.squares + own.squares, before.freedom + own.freedom)
        return WatchOrder(
            where=order.limit.steering,
            purpose=order.purpose,
            settings={**self.plan.settings, self.plan.axis: order.level},
            gpus=self._gpus,
            dollars_per_hour=dollars_per_hour,
            can_cut=can_cut,
            drift=drift,
        )

    def judge(self, order: Order, reading: Reading, metrics: Figures, ci95: dict[str, float]) -> Trial:
        """A valid trial. `metrics` are the point's own figures, which decide whether it can be an answer."""
        values = {**metrics, **self.plan.settings, self.plan.axis: order.level}
        conditions = {text for limit in self.plan.limits for text in (limit.where, limit.steering)}
        is_point = reading.is_whole and order.purpose == "answer"
        can_answer = is_point and not reading.falls_behind
        meets = sorted(text for text in conditions if can_answer and Condition(text).holds(values))
        own = from_figures(metrics, ci95, [*self.names, self.plan.maximize])
        is_final = is_point and order.limit.steering not in meets
        figures = {**reading.figures, **own} if is_final else {**own, **reading.figures}
        if reading.is_whole:  # A verdict may quote these figures, so they must be the ones in the point's result.
            figures |= {name: replace(figures[name], value=own[name].value) for name in own if figures[name].is_solid}
        return Trial(order.level, replace(reading, figures=figures), order.purpose, order.limit.steering, meets=meets)
