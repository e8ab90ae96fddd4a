"""The regression gate of `compare --fail-on`. It fails on a loss beyond the noise, and on what it cannot judge."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.errors import InputError
from slurm_bench.results.comparison.iso import Level
from slurm_bench.results.comparison.point_comparison import Change
from slurm_bench.results.comparison.series_comparison import SeriesComparison
from slurm_bench.results.frontier import sign_of
from slurm_bench.spec.conditions import find_metric


def allowance(given: str | float, metric: str) -> float:
    """The loss that `--fail-on` allows, as a share. A bare 0.03 could mean 3% or 0.03%, so it is refused."""
    number = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", str(given))
    if not number or float(number[1]) >= 100 or (not number[2] and 0 < float(number[1]) < 1):
        raise InputError(f'--fail-on cannot be "{given}". Write a percentage below 100, such as 3%.')
    if find_metric(metric).higher_is_better is None:
        raise InputError(f"Neither more nor less {metric} is better, so --fail-on cannot judge by it.")
    return float(number[1]) / 100


def _over_all_loads(changes: Sequence[Change]) -> Change | None:
    """The mean change of a series. The noise of its requests averages out, and that of its server starts does not."""
    known = [(one.a, one.b, one.spread) for one in changes if one.a and one.b and one.spread and one.spread.is_known]
    if len(known) < 2:
        return None
    a, b = geometric_mean(a for a, _, _ in known), geometric_mean(b for _, b, _ in known)
    first = a * math.hypot(*((spread.a or 0) / value for value, _, spread in known)) / len(known)
    second = b * math.hypot(*((spread.b or 0) / value for _, value, spread in known)) / len(known)
    deviation = fmean(spread.starts.deviation for _, _, spread in known)
    widest = max((spread for _, _, spread in known), key=lambda spread: spread.weight)
    spread = replace(widest, a=first, b=second, starts=replace(widest.starts, deviation=deviation))
    return Change.between(a, b, spread)


@dataclass(frozen=True)
class Gate:
    """One gate makes many tests, so each needs a wider margin for the whole to raise few false alarms."""

    allowed: float
    points: int
    """The number of figures that are tested."""
    series: int
    """The number of pairs of series. The points of one series share the noise of its server starts."""

    def _margin(self, change: Change, points: int) -> float:
        """Where a point's own noise is not known, only that between server starts is allowed for."""
        if not change.spread or not change.a or change.b is None:
            return 0
        return change.spread.margin(change.a, change.b, points, self.series)

    def _loss(self, change: Change, metric: str, points: int) -> str | None:
        if change.change is None:
            return None
        if -sign_of(metric) * change.change <= max(self.allowed, self._margin(change, points)):
            return None
        return f"{metric} went from {show(change.a)} to {show(change.b)} ({change})."

    def of_contest(self, contest: SeriesComparison) -> Iterator[str]:
        name, found = f"{contest.b} ({contest.shape})", False
        changes = [pair.changes[contest.metric] for pair in contest.pairs if not pair.unlike]
        for pair in contest.pairs:
            change = pair.changes[contest.metric]
            if pair.unlike:
                problem: str | None = f"it cannot be judged, as {pair.unlike}."
            elif pair.winner == "a" and pair.forfeit:
                problem = f"it {pair.forfeit}."
            else:
                problem = self._loss(change, contest.metric, self.points)
            if problem:
                found = True
                yield f"{name} at {pair.load} ({pair.b}): {problem}"
        mean = None if found else _over_all_loads(changes)
        if mean and (problem := self._loss(mean, contest.metric, self.series)):
            yield f"{name}, on average over its {len(changes)} loads: {problem}"

    def of_level(self, level: Level) -> Iterator[str]:
        old, new = level.readings
        where = f"{level.b} ({level.shape}) at {level.at} = {show(level.value)}"
        if level.unlike:
            yield f"{where}: it cannot be judged, as {level.unlike}."
        elif old.value is None:
            yield f"{where}: it cannot be judged, as {level.a} has no value there: {old.note}"
        elif new.value is None:
            gain = None if new.at_least is None else sign_of(level.metric) * (new.at_least - old.value)
            if gain is None or gain < -self.allowed * old.value:
                yield f"{where}: {level.a} has a value there, but {new.note}"
        elif problem := self._loss(level.change, level.metric, self.points):
            yield f"{where}: {problem}"

    def blind_spot(self, changes: Sequence[Change]) -> str:
        """The sentence that says how large a loss could have passed as noise, if that is more than was allowed."""
        margins = [self._margin(change, self.points) for change in changes if change.change is not None]
        if not margins or max(margins) <= self.allowed:
            return ""
        sizes = (max(self.allowed, min(margins)), max(margins))
        size = " to ".join(dict.fromkeys(f"{margin:.0%}" for margin in sizes))
        return f"With {markup.count(self.points, 'value')} tested, a loss of up to {size} at one load counts as noise."


def judge(allowed: float, tested: Sequence[SeriesComparison] | Sequence[Level]) -> tuple[list[str], list[str]]:
    """The regressions among contests or among levels, and the sentences that say what was taken for noise."""
    contests = [one for one in tested if isinstance(one, SeriesComparison)]
    levels = [one for one in tested if isinstance(one, Level)]
    changes = [pair.changes[one.metric] for one in contests for pair in one.pairs] + [one.change for one in levels]
    gate = Gate(allowed, max(1, len(changes)), max(1, len({(one.a, one.b) for one in tested})))
    found = [line for one in contests for line in gate.of_contest(one)]
    found += [line for one in levels for line in gate.of_level(one)]
    return list(dict.fromkeys(found)), list(filter(None, [gate.blind_spot(changes)]))
