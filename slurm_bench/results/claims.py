"""Check stated values of metrics, which a claims file lists, against a run. This implements `slurm-bench check`."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, model_validator

from slurm_bench.contract.results import show
from slurm_bench.errors import FieldError, InputError
from slurm_bench.metrics.table import KINDS
from slurm_bench.results import choosing
from slurm_bench.results.result import Result
from slurm_bench.results.table import Results
from slurm_bench.results.workloads import by_workload
from slurm_bench.spec import conditions
from slurm_bench.spec.base import Spec, with_location
from slurm_bench.spec.conditions import find_metric
from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.values import Count, Fraction, Line, NonNegative, Positive, Text, Tokens


class Claim(Spec):
    name: Text | None = None
    metric: Line
    value: Positive | None = None
    min: Positive | None = None
    max: Positive | None = None
    tolerance: Fraction | None = None
    isl: Tokens | None = None
    osl: Tokens | None = None
    concurrency: Count | None = None
    variant: Line | None = None
    gpus: NonNegative | None = None
    where: Annotated[Line, AfterValidator(lambda text: conditions.parse_condition(text).text)] | None = None
    """A condition that the point which supports the claim must meet too."""
    every: bool = False
    """Whether all the points that the claim covers must meet it, and not just one."""

    @model_validator(mode="after")
    def _check(self) -> Claim:
        try:
            find_metric(self.metric)
        except InputError as error:
            raise FieldError("metric", str(error)) from None
        if (self.value is None) == (self.min is None and self.max is None):
            raise FieldError("value", "must be given, or else min or max, but not both.")
        for name, given in vars(self).items():
            if isinstance(given, str) and name not in ("name", "metric", "variant", "where"):
                raise FieldError(name, "must be a number.")
        return self

    @property
    def slack(self) -> float:
        """The tolerance that applies: the given one, else 5% around a `value`, and none around `min` and `max`."""
        if self.tolerance is not None:
            return self.tolerance
        return 0.05 if self.value else 0

    def holds_for(self, measured: float | None) -> bool:
        low, high = self.value or self.min or 0, self.value or self.max or float("inf")
        return measured is not None and low * (1 - self.slack) <= measured <= high * (1 + self.slack)

    def __str__(self) -> str:
        bounds = [
            f"{word}{show(n)}" for word, n in (("", self.value), ("at least ", self.min), ("at most ", self.max)) if n
        ]
        slack = f" ± {self.slack * 100:g}%" if self.slack else ""
        where = f", where {self.where}" if self.where else ""
        return f"{self.metric} is {' and '.join(bounds)}{slack}{where}{', at every point' if self.every else ''}"


@dataclass(frozen=True)
class Verdict:
    """Whether one claim holds.

    Example:
        all(verdict.ok for verdict in run.check("claims.yaml"))
    """

    claim: str
    ok: bool
    point: str | None
    measured: float | None
    simulated: bool
    message: str


def read_claims(path: str | Path) -> list[tuple[Claim, str]]:
    """Return each claim of a file, with its location for error messages. Raise `InputError` for a bad file."""
    data, source = yamlio.read(path)
    is_wrapped = isinstance(data, dict) and set(data) == {"claims"}
    listed, prefix = (data["claims"], ("claims",)) if is_wrapped else (data, ())
    try:
        if isinstance(listed, dict):
            return [(Claim.parse(listed, prefix), source.locate((*prefix, "metric")))]
        if not isinstance(listed, list) or not listed:
            raise FieldError("claims", "must be a list of claims, each with a metric and a value.")
        return [
            (Claim.parse(item, (*prefix, n)), source.locate((*prefix, n, "metric"))) for n, item in enumerate(listed)
        ]
    except FieldError as error:
        raise with_location(error, source) from None


def _throughput_hint(claim: Claim, judged: Result, rows: Results) -> str:
    """Return a hint if the claim would hold for another kind of throughput. The judged point is tried first."""
    if not claim.metric.startswith(KINDS) or "_per_s" not in claim.metric:
        return ""
    others = [f"{kind}_tokens_per_s{end}" for end in ("", "_per_gpu") for kind in ("total", "output", "input")]
    for row, name in product((judged, *rows), others):
        if name != claim.metric and claim.holds_for(row[name]):
            evidence = f"{name}, which is {show(row[name])}" + ("" if row is judged else f" at {row.id}")
            return f" It would hold for {evidence}: the claim may mean that kind of throughput."
    return ""


def judge(claim: Claim, location: str, results: Results) -> list[Verdict]:
    """Return a verdict for each workload that the claim covers. `location` is the claim's, from `read_claims`.

    Raises `InputError` if the claim covers several lengths.
    """
    selectors = {key: getattr(claim, key) for key in ("isl", "osl", "concurrency", "variant", "gpus")}
    wanted = {key: value for key, value in selectors.items() if value is not None}
    covered = results.filter(profiled=False, **wanted)
    title = claim.name or str(claim)
    if not covered:
        which = ", ".join(f"{key} {value}" for key, value in wanted.items()) or "any lengths"
        return [Verdict(title, False, None, None, results.simulated, f"Not measured: no point has {which}.")]
    names = [claim.metric, *(conditions.parse_condition(claim.where).names if claim.where else ())]
    asked = {id(row) for row in choosing.not_ruled_out(covered, claim.where)}
    groups = by_workload(covered, names)
    groups = [group for group in groups if any(id(row) in asked for row in group.rows)] or groups
    # A point with faked output supports a claim only if the claim covers no real point.
    groups = [group for group in groups if not any(row.fakes for row in group.rows)] or groups
    if len({group.rows[0].lengths_label for group in groups}) > 1:
        raise InputError(f"{location}the claim is ambiguous: the run has several lengths. Give its isl and osl.")
    if len(groups) == 1:
        return [_verdict(claim, title, Results(groups[0].rows))]
    return [_verdict(claim, f"{title} ({group.title})", Results(group.rows)) for group in groups]


def _verdict(claim: Claim, title: str, covered: Results) -> Verdict:
    rows = covered.succeeded().filter(lambda row: row.judged(claim.metric) is not None)
    unmeasured = covered.filter(lambda row: row.state != "succeeded" or row.judged(claim.metric) is None)
    if not rows or (claim.every and unmeasured):
        state = "overloaded" if unmeasured[0].overloaded and unmeasured[0].is_trusted else unmeasured[0].state
        why = f"{unmeasured[0].id} is {state}, and has no trusted {claim.metric}"
        return Verdict(title, False, None, None, covered.simulated, f"Not measured: {why}.")
    target = claim.value or claim.min or claim.max or 0
    meeting = {row.id for row in (rows.where(claim.where) if claim.where else rows)}

    def distance(row: Result) -> tuple[bool, bool, float]:
        return row.id not in meeting, not claim.holds_for(row[claim.metric]), abs(row[claim.metric] - target)

    row = min(rows, key=distance)
    if claim.every:  # The point that misses by most or, if none misses, the one with the least to spare.
        worst = max(rows, key=distance)
        if claim.value or worst.id not in meeting or not claim.holds_for(worst[claim.metric]):
            row = worst
    measured = row[claim.metric]
    ok = claim.holds_for(measured) and row.id in meeting
    message = (
        f"{row.id} ({row.lengths_label}, {row.gpus_label}) has {claim.metric} {show(measured)}, "
        f"{measured / target - 1:+.1%} from the claim."
    )
    if row.id not in meeting:
        message += f" It does not meet {claim.where}."
    elif not ok:
        message += _throughput_hint(claim, row, rows.filter(id=meeting))
    message += "".join(f" {fake} fakes the output." for fake in row.fakes)
    return Verdict(title, ok, row.id, measured, row.simulated, message)
