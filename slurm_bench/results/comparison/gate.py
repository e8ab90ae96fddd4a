"""Judge a comparison for `compare --fail-on`, which fails on a loss beyond the noise and on what it cannot judge."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.errors import InputError
from slurm_bench.results.comparison.iso import IsoComparison
from slurm_bench.results.comparison.point_comparison import Change
from slurm_bench.results.comparison.series_comparison import SeriesComparison
from slurm_bench.results.frontier import gain_sign
from slurm_bench.results.wording import percent_range
from slurm_bench.spec.conditions import find_metric


def parse_allowed_loss(given: str | float, metric: str) -> float:
    """Return the loss that `--fail-on` allows, as a fraction. A bare 0.03 could mean 3% or 0.03%, so it is refused."""
    number = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", str(given))
    if not number or float(number[1]) >= 100 or (not number[2] and 0 < float(number[1]) < 1):
        raise InputError(f'--fail-on cannot be "{given}". Write a percentage below 100, such as 3%.')
    if find_metric(metric).higher_is_better is None:
        raise InputError(f"Neither more nor less {metric} is better, so --fail-on cannot judge by it.")
    return float(number[1]) / 100


def _mean_change(changes: Sequence[Change]) -> Change | None:
    """Return a series' mean change over its loads, or None if fewer than two of them have a known noise.

    The noise of the requests averages out over the loads. The noise of the server starts does not.
    """
    known = [(c.a, c.b, c.spread) for c in changes if c.a and c.b and c.spread and c.spread.is_known]
    if len(known) < 2:
        return None
    a, b = geometric_mean(a for a, _, _ in known), geometric_mean(b for _, b, _ in known)
    width_a = a * math.hypot(*((spread.a or 0) / value for value, _, spread in known)) / len(known)
    width_b = b * math.hypot(*((spread.b or 0) / value for _, value, spread in known)) / len(known)
    deviation = fmean(spread.starts.deviation for _, _, spread in known)
    widest = max((spread for _, _, spread in known), key=lambda spread: spread.weight)
    spread = replace(widest, a=width_a, b=width_b, starts=replace(widest.starts, deviation=deviation))
    return Change.between(a, b, spread)


@dataclass(frozen=True)
class Gate:
    """The thresholds of one gate. It makes many tests, so it widens each test's margin (a Bonferroni correction)."""

    allowed: float
    """The loss that `--fail-on` allows, as a fraction."""
    points: int
    """The number of changes that are tested."""
    series: int
    """The number of series pairs. The points of one series share the noise of its server starts."""

    def _margin(self, change: Change, points: int) -> float:
        """Return the widened noise. If the points' intervals are not known, only the noise between starts counts."""
        if not change.spread or not change.a or change.b is None:
            return 0
        return change.spread.margin(change.a, change.b, points, self.series)

    def _describe_loss(self, change: Change, metric: str, points: int) -> str | None:
        """Describe a change if it is a loss beyond both the allowed loss and the noise. Otherwise return None."""
        loss = -gain_sign(metric) * (change.change or 0)
        if loss <= max(self.allowed, self._margin(change, points)):
            return None
        return f"{metric} went from {show(change.a)} to {show(change.b)} ({change})."

    def series_regressions(self, comparison: SeriesComparison) -> list[str]:
        """Test each load. If all of them pass, test the mean change over the loads."""
        name, metric, regressions = f"{comparison.b} ({comparison.shape})", comparison.metric, []
        for point in comparison.pairs:
            where = f"{name} at {point.load} ({point.b})"
            if point.unlike:
                regressions.append(f"{where}: it cannot be judged, as {point.unlike}.")
            elif point.winner == "a" and point.forfeit:
                regressions.append(f"{where}: it {point.forfeit}.")
            elif loss := self._describe_loss(point.changes[metric], metric, self.points):
                regressions.append(f"{where}: {loss}")
        mean = None if regressions else _mean_change(comparison.changes)
        if mean and (loss := self._describe_loss(mean, metric, self.series)):
            return [f"{name}, on average over its {len(comparison.pairs)} loads: {loss}"]
        return regressions

    def iso_regressions(self, comparison: IsoComparison) -> Iterator[str]:
        """Test one target. If all of B's frontier is on the target's better side, B's best value is tested."""
        old, new = comparison.readings
        where = f"{comparison.b} ({comparison.shape}) at {comparison.at} = {show(comparison.value)}"
        if comparison.unlike:
            yield f"{where}: it cannot be judged, as {comparison.unlike}."
        elif old.value is None:
            yield f"{where}: it cannot be judged, as {comparison.a} has no value there: {old.note}"
        elif new.value is None:
            gain = None if new.at_least is None else gain_sign(comparison.metric) * (new.at_least - old.value)
            if gain is None or gain < -self.allowed * old.value:
                yield f"{where}: {comparison.a} has a value there, but {new.note}"
        elif loss := self._describe_loss(comparison.change, comparison.metric, self.points):
            yield f"{where}: {loss}"

    def blind_spot(self, changes: Sequence[Change]) -> list[str]:
        """Return a sentence on how large a loss could have passed as noise, if that is more than the allowed loss."""
        margins = [max(self.allowed, self._margin(c, self.points)) for c in changes if c.change is not None]
        if not margins or max(margins) <= self.allowed:
            return []
        tested, size = markup.count(self.points, "value"), percent_range(margins, ".0%")
        return [f"With {tested} tested, a loss of up to {size} at one load counts as noise."]


def judge(
    allowed: float, by_load: Sequence[SeriesComparison], at_targets: Sequence[IsoComparison]
) -> tuple[list[str], list[str]]:
    """Return the regressions in these comparisons, and the notes on how large a loss counted as noise."""
    changes = [change for item in by_load for change in item.changes] + [item.change for item in at_targets]
    series_pairs = {(item.a, item.b) for item in by_load} | {(item.a, item.b) for item in at_targets}
    gate = Gate(allowed, len(changes), len(series_pairs))
    regressions = [line for item in by_load for line in gate.series_regressions(item)]
    regressions += [line for item in at_targets for line in gate.iso_regressions(item)]
    return list(dict.fromkeys(regressions)), gate.blind_spot(changes)
