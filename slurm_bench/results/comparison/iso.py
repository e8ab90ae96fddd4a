"""Two series at equal interactivity or latency: each one's frontier is read between its two nearest points."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from slurm_bench.contract.results import show
from slurm_bench.errors import InputError
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.comparison import findings, point_comparison, start_noise
from slurm_bench.results.comparison.point_comparison import Change
from slurm_bench.results.comparison.series import Series
from slurm_bench.results.comparison.start_noise import StartNoiseEstimator
from slurm_bench.results.frontier import sign_of, unbeaten
from slurm_bench.results.plotting import plots
from slurm_bench.results.result import Result, by_load
from slurm_bench.spec.conditions import find_metric

At = str | Sequence[str] | Mapping[str, float]
"""`METRIC=VALUE`, a list of those, or a mapping."""


class Target(NamedTuple):
    metric: str
    value: float


@dataclass(frozen=True)
class Reading:
    value: float | None
    noise: float | None
    between: list[str]
    """The points that it lies between, or the one that it lies on."""
    note: str
    """Where it was read, or why it could not be."""
    at_least: float | None = None
    """If all the frontier is on the better side of the level, its best value."""
    leverage: float = 1
    """How far the reading moves when a server start is 1% slower, in percent. Such a start moves both axes."""


@dataclass(frozen=True)
class Level:
    """Two arms under one shape of load, where the figure `at` is `value`."""

    a: str
    b: str
    shape: str
    metric: str
    at: str
    value: float
    readings: list[Reading]
    change: Change
    winner: str | None
    caveats: list[str]
    """Of the points that it was read from: their warnings, fakes and changed settings, and the source of the noise."""
    unlike: str | None = None
    """Why no winner is named, if one side fakes what the other does not."""

    @property
    def title(self) -> str:
        return f"{METRICS[self.metric].label} at {self.at} = {show(self.value)}"

    @property
    def is_judged(self) -> bool:
        """Whether A has a figure, and B one or a bound on it."""
        old, new = self.readings
        return old.value is not None and (new.value is not None or new.at_least is not None)

    def cells(self) -> list[str]:
        tie = "?" if self.change.noise is None or self.unlike else "TIE"
        winner = "-" if self.change.change is None else (self.winner or tie).upper()
        return [self.a, self.b, show(self.change.a), show(self.change.b), str(self.change), winner]

    @property
    def notes(self) -> list[str]:
        readings = zip((self.a, self.b), self.readings, strict=True)
        return [*(f"{name}: {reading.note}" for name, reading in readings), *self.caveats]


HEADER = ["A", "B", "in A", "in B", "B against A", "winner"]


def targets(at: At, metric: str) -> list[Target]:
    if isinstance(at, Mapping):
        at = [f"{name}={value}" for name, value in at.items()]
    found = []
    for text in [at] if isinstance(at, str) else at:
        if not (parts := re.fullmatch(r"\s*([^=<>\s]+)\s*=\s*(\d+\.?\d*(?:e\+?\d{1,2})?)\s*", text)):
            raise InputError(f'--at "{text}": write METRIC=NUMBER, such as interactivity_p90_tokens_per_s=50.')
        if find_metric(parts[1]).higher_is_better is None or parts[1] == metric:
            raise InputError(f"--at {parts[1]}: name a metric that {metric} is traded against, such as tpot_p90_ms.")
        found.append(Target(parts[1], float(parts[2])))
    return found


def _between(low: Result, high: Result, target: Target, metric: str) -> Reading:
    """A point's noise along the curve moves the reading by the curve's slope."""
    x, run = target.metric, high[target.metric] - low[target.metric]
    share, slope = (target.value - low[x]) / run, (high[metric] - low[metric]) / run
    widths = [point_comparison.half_widths(row) for row in (low, high)]
    noise = None
    if all(name in own for own in widths for name in (x, metric)):
        each = [math.hypot(own[metric], slope * own[x]) for own in widths]
        noise = math.hypot((1 - share) * each[0], share * each[1])
    loads = " and ".join(row.load_label for row in by_load((low, high))).replace("and concurrency", "and")
    value = low[metric] + slope * (target.value - low[x])
    leverage = 1 + abs(slope * target.value / value) if value else 1
    return Reading(value, noise, [low.id, high.id], f"read between {loads}.", leverage=leverage)


def read(rows: Sequence[Result], target: Target, metric: str) -> Reading:
    """It never extrapolates."""
    x = target.metric
    frontier = sorted(unbeaten(rows, x, metric), key=lambda row: row[x])
    if not frontier:
        return Reading(None, None, [], plots.why_nothing(rows, x, metric))
    for low, high in pairwise(frontier):
        if low[x] <= target.value <= high[x]:
            return _between(low, high, target, metric)
    first, last = frontier[0], frontier[-1]
    if first[x] == target.value:
        return Reading(
            first[metric], point_comparison.half_widths(first).get(metric), [first.id], f"read at {first.load_label}."
        )
    nearest = first if target.value < first[x] else last
    is_beyond = sign_of(x) * (nearest[x] - target.value) > 0
    span = f"from {show(first[x])} to {show(last[x])}" if first is not last else f"only at {show(first[x])}"
    note = f"its frontier has {x} {span}, and is not extrapolated."
    return Reading(None, None, [], note, nearest[metric] if is_beyond else None)


def _caveats(arm: Series, reading: Reading) -> list[str]:
    rows = [row for row in arm.rows if row.id in reading.between]
    warnings = {
        findings.kind_of(text): f"{arm.name} at {row.load_label}: {text}" for row in rows for text in row.warnings
    }
    return [*(f"{arm.name}: {note.removeprefix('* ')}." for note in plots.footnotes(rows)), *warnings.values()]


def level(a: Series, b: Series, shape: str, target: Target, metric: str, noise: StartNoiseEstimator) -> Level:
    """The arms hold only rows of one workload that can be used."""
    first, second = (read(arm.rows, target, metric) for arm in (a, b))
    change, winner = Change(first.value, second.value, None, None), None
    caveats = [*_caveats(a, first), *_caveats(b, second)]
    unlike = point_comparison.fakes_apart(a.rows, b.rows) if a.rows and b.rows else None
    if first.value is not None and second.value is not None:
        old, new = (next(row for row in arm.rows if row.id in one.between) for arm, one in ((a, first), (b, second)))
        spread = noise.spread(old, new, metric, (first.noise, second.noise))
        spread = replace(spread, weight=spread.weight * (first.leverage + second.leverage) / 2)
        change = Change.between(first.value, second.value, spread)
        caveats.append(f"No winner is named, as {unlike}." if unlike else start_noise.in_words([spread]))
        if change.is_beyond_noise and not unlike:
            winner = "b" if sign_of(metric) * (second.value - first.value) > 0 else "a"
    return Level(a.name, b.name, shape, metric, *target, [first, second], change, winner, caveats, unlike)
