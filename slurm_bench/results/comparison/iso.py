"""Compare two series at an equal interactivity or latency (`--at`), by interpolating along their Pareto frontiers."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import NamedTuple

from slurm_bench.contract.results import show
from slurm_bench.errors import InputError
from slurm_bench.metrics.table import METRICS
from slurm_bench.results import wording
from slurm_bench.results.comparison.matching import Matcher
from slurm_bench.results.comparison.point_comparison import Change, half_widths, unlike_fakes
from slurm_bench.results.comparison.series import Series, SeriesPair
from slurm_bench.results.comparison.start_noise import StartNoiseEstimator, describe_start_noise
from slurm_bench.results.frontier import gain_sign, non_dominated
from slurm_bench.results.result import Result, sorted_by_load
from slurm_bench.spec.conditions import find_metric, in_unit_of

At = str | Sequence[str] | Mapping[str, float | str]
"""The targets as the user gives them: `METRIC=VALUE`, a list of such strings, or a mapping."""


class Target(NamedTuple):
    """One `--at` option: the metric that is held equal, and its value."""

    metric: str
    value: float


@dataclass(frozen=True)
class Reading:
    """The value of the compared metric where one series' frontier meets a target."""

    value: float | None
    noise: float | None
    """The half-width of the value's 95% interval within its server starts, if it is known."""
    between: list[str]
    """The ids of the two points between which the value was interpolated, or of the one point that is on the target."""
    note: str
    """A phrase that says where the value was read, or why there is none."""
    at_least: float | None = None
    """If the whole frontier is on the better side of the target, the frontier's best value."""
    leverage: float = 1
    """How far the value moves when a server start is 1% slower, in percent. Such a start moves both axes."""


@dataclass(frozen=True)
class IsoComparison:
    """Two series of one workload, compared by `metric` where the metric `at` equals `value`.

    `a` and `b` are the names of the series, and `shape` is the title of their workload.
    """

    a: str
    b: str
    shape: str
    metric: str
    at: str
    value: float
    readings: list[Reading]
    """A's reading and B's reading."""
    change: Change
    winner: str | None
    caveats: list[str]
    """The warnings, fakes and changed settings of the points that were used, and the source of the noise."""
    unlike: str | None = None
    """Why no winner is named, if one side fakes what the other does not."""

    @property
    def title(self) -> str:
        return f"{METRICS[self.metric].label} at {self.at} = {show(self.value)}"

    @property
    def is_judged(self) -> bool:
        """Whether A has a value, and B has a value or a bound on its value."""
        old, new = self.readings
        return old.value is not None and (new.value is not None or new.at_least is not None)

    def cells(self) -> list[str]:
        """Return this comparison's row in a table with the header `HEADER`."""
        tie = "?" if self.change.noise is None or self.unlike else "TIE"
        winner = "-" if self.change.change is None else (self.winner or tie).upper()
        return [self.a, self.b, show(self.change.a), show(self.change.b), str(self.change), winner]

    @property
    def notes(self) -> list[str]:
        readings = zip((self.a, self.b), self.readings, strict=True)
        return [*(f"{name}: {reading.note}" for name, reading in readings), *self.caveats]


HEADER = ["A", "B", "in A", "in B", "B against A", "winner"]


def parse_targets(at: At, metric: str) -> list[Target]:
    """Parse `--at`. Raise `InputError` for bad syntax, or for a metric that `metric` is not traded against."""
    if isinstance(at, Mapping):
        at = [f"{name}={value}" for name, value in at.items()]
    parsed = []
    for text in [at] if isinstance(at, str) else at:
        name, _, amount = (side.strip() for side in text.partition("="))
        if not (
            parts := re.fullmatch(r"([^=<>\s]+)=(\d+\.?\d*(?:e\+?\d{1,2})?)", f"{name}={in_unit_of(name, amount)}")
        ):
            raise InputError(f'--at "{text}": write METRIC=NUMBER, such as interactivity_p90_tokens_per_s=50.')
        if find_metric(parts[1]).higher_is_better is None or parts[1] == metric:
            raise InputError(f"--at {parts[1]}: name a metric that {metric} is traded against, such as tpot_p90_ms.")
        parsed.append(Target(parts[1], float(parts[2])))
    return parsed


def _interpolate(low: Result, high: Result, target: Target, metric: str) -> Reading:
    """Interpolate linearly between two points. A point's noise on the x axis moves the value by the slope."""
    x, distance = target.metric, high[target.metric] - low[target.metric]
    fraction, slope = (target.value - low[x]) / distance, (high[metric] - low[metric]) / distance
    widths = [half_widths(row) for row in (low, high)]
    noise = None
    if all(x in width and metric in width for width in widths):
        at_low, at_high = (math.hypot(width[metric], slope * width[x]) for width in widths)
        noise = math.hypot((1 - fraction) * at_low, fraction * at_high)
    loads = " and ".join(row.load_label for row in sorted_by_load((low, high))).replace("and concurrency", "and")
    value = low[metric] + slope * (target.value - low[x])
    leverage = 1 + abs(slope * target.value / value) if value else 1
    return Reading(value, noise, [low.id, high.id], f"read between {loads}.", leverage=leverage)


def read_frontier(rows: Sequence[Result], target: Target, metric: str) -> Reading:
    """Return the value of `metric` where the rows' frontier meets the target. The frontier is never extrapolated."""
    x = target.metric
    frontier = sorted(non_dominated(rows, x, metric), key=lambda row: row[x])
    if not frontier:
        return Reading(None, None, [], wording.why_none_has_all(rows, x, metric))
    for low, high in pairwise(frontier):
        if low[x] <= target.value <= high[x]:
            return _interpolate(low, high, target, metric)
    first, last = frontier[0], frontier[-1]
    if first[x] == target.value:
        return Reading(first[metric], half_widths(first).get(metric), [first.id], f"read at {first.load_label}.")
    nearest = first if target.value < first[x] else last
    beats_target = gain_sign(x) * (nearest[x] - target.value) > 0
    span = f"from {show(first[x])} to {show(last[x])}" if first is not last else f"only at {show(first[x])}"
    note = f"its frontier has {x} {span}, and is not extrapolated."
    return Reading(None, None, [], note, nearest[metric] if beats_target else None)


def _caveats(series: Series, reading: Reading) -> list[str]:
    rows = [row for row in series.rows if row.id in reading.between]
    notes = [f"{series.name}: {note.removeprefix('* ')}." for note in wording.footnotes(rows)]
    warnings = [(text, f"{series.name} at {row.load_label}: {text}") for row in rows for text in row.warnings]
    return [*notes, *{wording.without_numbers(text): sentence for text, sentence in warnings}.values()]


def compare_at(
    a: Series, b: Series, title: str, target: Target, metric: str, noise: StartNoiseEstimator
) -> IsoComparison:
    """Compare two series at one target. They must hold only usable rows of one workload, whose title is `title`."""
    old, new = (read_frontier(series.rows, target, metric) for series in (a, b))
    change, winner = Change(old.value, new.value, None, None), None
    caveats = [*_caveats(a, old), *_caveats(b, new)]
    unlike = unlike_fakes(a.rows, b.rows) if a.rows and b.rows else None
    if old.value is not None and new.value is not None:
        old_row = next(row for row in a.rows if row.id in old.between)
        new_row = next(row for row in b.rows if row.id in new.between)
        spread = noise.spread(old_row, new_row, metric, (old.noise, new.noise))
        spread = replace(spread, weight=spread.weight * (old.leverage + new.leverage) / 2)
        change = Change.between(old.value, new.value, spread)
        caveats.append(f"No winner is named, as {unlike}." if unlike else describe_start_noise([spread]))
        if change.is_beyond_noise and not unlike:
            winner = "b" if gain_sign(metric) * (new.value - old.value) > 0 else "a"
    return IsoComparison(a.name, b.name, title, metric, *target, [old, new], change, winner, caveats, unlike)


def compare_at_targets(pair: SeriesPair, matcher: Matcher, targets: Sequence[Target]) -> Iterator[IsoComparison]:
    """Yield a comparison for each target, and for each workload that both series have."""
    old, new = map(matcher.curves, pair)
    for target, workload in product(targets, old):
        if workload in new and (rows := [*old[workload].rows, *new[workload].rows]):
            title = matcher.titles[id(rows[0])]
            yield compare_at(old[workload], new[workload], title, target, matcher.metric, matcher.noise)
