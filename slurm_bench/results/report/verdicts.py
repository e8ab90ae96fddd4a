"""Add the comparisons to the report: a line for each in the summary, and a table in the body."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from slurm_bench import markup
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.comparison import findings
from slurm_bench.results.comparison.compare import Comparison
from slurm_bench.results.comparison.iso import IsoComparison
from slurm_bench.results.comparison.series_comparison import SeriesComparison, shared_findings
from slurm_bench.results.frontier import gain_sign
from slurm_bench.results.report.model import Block, Bullets, Finding, Heading, Paragraph, Part, Section, Table, Urgency
from slurm_bench.results.report.pairings import Pairing, Relation
from slurm_bench.results.wording import first_few, percent_range, with_unit

_ID, _TITLE = "comparison", "Comparison"
_ORDER = ". Any clear losses come first, then the largest gains, and ties last"
_MOST_REGRESSIONS = 10
_MOST_OTHERS = 4
"""How many regressions the summary lists, and how many other comparisons of each relation."""


@dataclass(frozen=True)
class _Verdict:
    """The summary's line on one series comparison, with the numbers by which the lines are sorted."""

    relation: Relation
    sides: tuple[str, str, str]
    """The names of A and B, and the title of their workload."""
    text: str
    loss: float
    """B's largest loss beyond the noise, as a fraction. It is 0 if there is none, and infinite if B has no value."""
    gain: float
    """B's largest gain beyond the noise, in the same way."""
    worst_change: float
    """B's worst change, whether or not it is beyond the noise. A change for the worse is negative."""

    @property
    def is_regression(self) -> bool:
        return self.relation is Relation.SUCCESSOR and self.loss > 0

    @property
    def rank(self) -> tuple[bool, float, float, float]:
        """A sort key: regressions, then other losses, then gains, and ties last. The largest of each kind is first."""
        return not self.is_regression, -self.loss, -self.gain, self.worst_change


def _tally(comparison: SeriesComparison) -> str:
    """Count the loads at which B is worse and better, and say where it could not be judged."""
    points, wins = comparison.pairs, Counter(point.winner for point in comparison.pairs)
    counts = [f"{word} at {wins[side]}" for side, word in (("a", "worse"), ("b", "better")) if wins[side]]
    phrases = [f"{' and '.join(counts)} of {markup.count(len(points), 'load')}"] if counts else []
    phrases += findings.describe_forfeits(points, {"a": comparison.a, "b": comparison.b})
    phrases += dict.fromkeys(f"no winner is named, as {point.unlike}" for point in points if point.unlike)
    if unknown := sum(change.has_unknown_noise for change in comparison.changes):
        phrases.append(f"the noise is not known at {markup.count(unknown, 'load')}")
    return "; ".join(phrases) or "no clear change"


def _verdict(comparison: SeriesComparison, relation: Relation, with_workload: bool) -> _Verdict:
    a, b, metric = comparison.a, comparison.b, METRICS[comparison.metric]
    changes = [change.change for change in comparison.changes if change.change is not None]
    per_gpu = " per GPU" if metric.needs == "gpus" else ""
    moved = f"{metric.words}{per_gpu} {percent_range(changes, '+.1%')}; " if changes else ""

    def largest_win(side: str) -> float:
        won = (point.changes[comparison.metric].change for point in comparison.pairs if point.winner == side)
        return max((math.inf if change is None else abs(change) for change in won), default=0)

    workload = f" ({comparison.shape})" if with_workload else ""
    text = f"{b} against {a}{workload}: {moved}{_tally(comparison)}."
    worst_change = min((gain_sign(comparison.metric) * change for change in changes), default=0)
    return _Verdict(relation, (a, b, comparison.shape), text, largest_win("a"), largest_win("b"), worst_change)


def _with_iso_loss(iso: IsoComparison, verdicts: Sequence[_Verdict]) -> list[_Verdict]:
    """Add a successor's loss at an `--at` target to the verdict on the same two series, or give it a new verdict."""
    sides, loss = (iso.a, iso.b, iso.shape), abs(iso.change.change or 0)
    blank = _Verdict(Relation.SUCCESSOR, sides, f"{iso.b} against {iso.a} ({iso.shape}).", 0, 0, 0)
    old = next((verdict for verdict in verdicts if verdict.sides == sides), blank)
    text = f"{old.text} At {METRICS[iso.at].words} = {with_unit(iso.value, iso.at)}: {iso.change}."
    return [*(verdict for verdict in verdicts if verdict is not old), replace(old, text=text, loss=max(old.loss, loss))]


def _summary(verdicts: Sequence[_Verdict]) -> Iterator[Finding]:
    ranked = sorted(verdicts, key=lambda verdict: verdict.rank)
    if regressions := [verdict.text for verdict in ranked if verdict.is_regression]:
        worst, *others = regressions
        opening = f"The worst of {len(regressions)} regressions" if others else "Regression"
        details = first_few(others, _MOST_REGRESSIONS, "regression", _TITLE)
        yield Finding(Urgency.REGRESSION, f"{opening}: {worst}", details, section=_ID)
    headings = {
        Relation.SUCCESSOR: "New against old",
        Relation.ALTERNATIVE: "The series against each other",
        Relation.EXPERIMENT: "Experiments with rerun --set, against the points that they changed",
    }
    for relation, heading in headings.items():
        if texts := [verdict.text for verdict in ranked if verdict.relation is relation and not verdict.is_regression]:
            opening = f"{markup.count(len(texts), 'comparison')}{_ORDER if len(texts) > 1 else ''}:"
            if relation is Relation.SUCCESSOR:
                noun = "other comparison" if regressions else "comparison"
                opening = f"No regression in {markup.count(len(texts), noun)}:"
            yield Finding(Urgency.CHANGE, opening, first_few(texts, _MOST_OTHERS, "comparison", _TITLE), heading, _ID)


def _why_not_compared(pairing: Pairing) -> Finding:
    first, *reasons = (line.strip() for line in pairing.comparison.why_empty.splitlines())
    if reasons:
        reasons.append("slurm-bench compare has more ways to pair points, such as --by and --variants.")
    return Finding(Urgency.NOTE if pairing.relation is Relation.EXPERIMENT else Urgency.WARNING, first, reasons)


def _iso_blocks(comparison: Comparison) -> Iterator[Block]:
    """Yield the `--at` tables with their caveats. Where each value was interpolated is in the iso ranking's section."""
    caveats = {line for iso in comparison.levels for line in iso.caveats}
    for table, notes in comparison.iso_tables():
        shown = [note for note in notes if note in caveats]
        yield from (Heading(table.title), Table.from_texts(table.header, table.rows), Bullets(shown))


def _judged(pairings: Sequence[Pairing], with_workload: bool) -> list[tuple[_Verdict, SeriesComparison]]:
    return [(_verdict(item, p.relation, with_workload), item) for p in pairings for item in p.comparison.contests]


def worst_workload(pairings: Sequence[Pairing]) -> str | None:
    """Return the title of the workload that has the worst regression, if there is a regression."""
    worst = min((verdict for verdict, _ in _judged(pairings, False)), key=lambda verdict: verdict.rank, default=None)
    return worst.sides[2] if worst and worst.is_regression else None


def part(pairings: Sequence[Pairing], with_workloads: bool) -> Part:
    """Return the findings and the section on all comparisons. `with_workloads` names the workload in each finding."""
    comparisons = [pairing.comparison for pairing in pairings]
    successors = [pairing.comparison for pairing in pairings if pairing.relation is Relation.SUCCESSOR]
    judged = _judged(pairings, with_workloads)
    worst_first = [item for _, item in sorted(judged, key=lambda pair: pair[0].rank)]
    verdicts = [verdict for verdict, _ in judged]
    for loss in (iso for comparison in successors for iso in comparison.levels if iso.winner == "a"):
        verdicts = _with_iso_loss(loss, verdicts)
    summary = list(_summary(verdicts))
    unjudged = [line for comparison in successors for line in comparison.not_judged]
    for item in (item for comparison in successors for item in comparison.contests):
        unlike = [point for point in item.pairs if point.unlike]
        unjudged += [f"{item.b} ({item.shape}) at {p.load}: it cannot be judged, as {p.unlike}." for p in unlike]
    if unjudged:
        opening = "A regression cannot be ruled out for what the new side lacks:"
        summary.append(Finding(Urgency.WARNING, opening, list(dict.fromkeys(unjudged)), section=_ID))
    summary += [_why_not_compared(pairing) for pairing in pairings if pairing.comparison.why_empty]
    if noise := list(dict.fromkeys(item.noise_from for item in worst_first if item.noise_from)):
        summary.append(Finding(Urgency.NOTE, noise[0], first_few(noise[1:], 1, "estimate", _TITLE)))
    shared = shared_findings(worst_first)
    blocks: list[Block] = [Bullets(shared)] if shared else []
    for item in worst_first:
        title, header, rows = item.table()
        lines = [line for line in (*item.findings, item.noise_from) if line and line not in shared]
        blocks += [Heading(title), Table.from_texts(header, rows), Bullets(lines)]
    blocks += [block for comparison in comparisons for block in _iso_blocks(comparison)]
    if unmatched := dict.fromkeys(name for c in comparisons if c.contests for name in c.unmatched):
        points = markup.count(len(unmatched), "point")
        summary.append(Finding(Urgency.NOTE, f"The comparisons leave out {points}.", section=_ID))
        reason = "These points have no partner or no such metric, have not ended, or failed on both sides"
        blocks += [Heading("Left out"), Paragraph(f"{reason}: {', '.join(unmatched)}.")]
    return Part(summary, [Section(_ID, _TITLE, blocks)])
