"""The report's comparisons, the worst first: a line for each in the summary, and a table for each in the body."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from slurm_bench import markup
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.comparison import findings
from slurm_bench.results.comparison.iso import Level
from slurm_bench.results.comparison.series_comparison import SeriesComparison, shared_findings
from slurm_bench.results.frontier import sign_of
from slurm_bench.results.report.model import Block, Bullets, Finding, Heading, Paragraph, Part, Section, Table, Urgency
from slurm_bench.results.report.pairings import Pairing, Relation
from slurm_bench.results.report.wording import amount, first_of

_ID, _TITLE = "comparison", "Comparison"
_MOST_REGRESSIONS = 10
_MOST_OTHERS = 4


@dataclass(frozen=True)
class _Verdict:
    relation: Relation
    sides: tuple[str, str, str]
    """The names of A and B, and their workload."""
    text: str
    loss: float
    """B's largest loss beyond the noise, as a share. It is 0 if there is none, and infinite if B has no figure."""
    gain: float
    """The same for its largest gain."""
    least: float
    """Its worst change, whether or not beyond the noise. A change for the worse is negative."""

    @property
    def is_regression(self) -> bool:
        return self.relation is Relation.SUCCESSOR and self.loss > 0

    @property
    def rank(self) -> tuple[bool, float, float, float]:
        """Regressions, then other losses, then gains, and ties last. The largest of each kind comes first."""
        return not self.is_regression, -self.loss, -self.gain, self.least


def _tally(contest: SeriesComparison) -> str:
    pairs, wins = contest.pairs, Counter(pair.winner for pair in contest.pairs)
    counts = [f"{word} at {wins[side]}" for side, word in (("a", "worse"), ("b", "better")) if wins[side]]
    said = [f"{' and '.join(counts)} of {markup.count(len(pairs), 'load')}"] if counts else []
    forfeits: dict[str, list[str]] = {}
    for pair in pairs:
        if pair.forfeit and pair.winner:
            forfeits.setdefault(f"{contest.b if pair.winner == 'a' else contest.a} {pair.forfeit}", []).append(
                pair.load
            )
    said += [f"{what} {findings.at_loads(loads)}" for what, loads in forfeits.items()]
    said += dict.fromkeys(f"no winner is named, as {pair.unlike}" for pair in pairs if pair.unlike)
    changes = [pair.changes[contest.metric] for pair in pairs]
    if unknown := sum(one.change is not None and one.noise is None for one in changes):
        said.append(f"the noise is not known at {markup.count(unknown, 'load')}")
    return "; ".join(said) or "no clear change"


def _of_contest(contest: SeriesComparison, relation: Relation, with_workload: bool) -> _Verdict:
    changes = [change for pair in contest.pairs if (change := pair.changes[contest.metric].change) is not None]
    moved = ""
    if changes:
        span = " to ".join(dict.fromkeys(f"{change:+.1%}" for change in (min(changes), max(changes))))
        moved = (
            f"{METRICS[contest.metric].words}{' per GPU' if METRICS[contest.metric].needs == 'gpus' else ''} {span}; "
        )

    def largest_win(side: str) -> float:
        won = (pair.changes[contest.metric].change for pair in contest.pairs if pair.winner == side)
        return max((math.inf if change is None else abs(change) for change in won), default=0)

    workload = f" ({contest.shape})" if with_workload else ""
    text = f"{contest.b} against {contest.a}{workload}: {moved}{_tally(contest)}."
    least = min((sign_of(contest.metric) * change for change in changes), default=0)
    return _Verdict(relation, (contest.a, contest.b, contest.shape), text, largest_win("a"), largest_win("b"), least)


def _with_loss_at(level: Level, verdicts: Sequence[_Verdict]) -> list[_Verdict]:
    """Adds a successor's loss at a level to the verdict on the same two series, or gives it a verdict of its own."""
    sides, loss = (level.a, level.b, level.shape), abs(level.change.change or 0)
    without_loads = _Verdict(Relation.SUCCESSOR, sides, f"{level.b} against {level.a} ({level.shape}).", 0, 0, 0)
    own = next((one for one in verdicts if one.sides == sides), without_loads)
    text = f"{own.text} At {METRICS[level.at].words} = {amount(level.value, level.at)}: {level.change}."
    return [*(one for one in verdicts if one is not own), replace(own, text=text, loss=max(own.loss, loss))]


def _summary(verdicts: Sequence[_Verdict]) -> Iterator[Finding]:
    ranked = sorted(verdicts, key=lambda verdict: verdict.rank)
    if regressions := [one.text for one in ranked if one.is_regression]:
        worst, *others = regressions
        opening = f"The worst of {len(regressions)} regressions" if others else "Regression"
        details = first_of(others, _MOST_REGRESSIONS, "regression", _TITLE)
        yield Finding(Urgency.REGRESSION, f"{opening}: {worst}", details, section=_ID)
    headings = {
        Relation.SUCCESSOR: "New against old",
        Relation.ALTERNATIVE: "The series against each other",
        Relation.EXPERIMENT: "Experiments with rerun --set, against the points that they changed",
    }
    for relation, heading in headings.items():
        if texts := [one.text for one in ranked if one.relation is relation and not one.is_regression]:
            opening = f"{markup.count(len(texts), 'comparison')}, the worst first:"
            if relation is Relation.SUCCESSOR:
                opening = (
                    f"No regression in {markup.count(len(texts), 'other comparison' if regressions else 'comparison')}:"
                )
            yield Finding(Urgency.CHANGE, opening, first_of(texts, _MOST_OTHERS, "comparison", _TITLE), heading, _ID)


def _why_not_compared(pairing: Pairing) -> Finding:
    first, *reasons = (line.strip() for line in pairing.comparison.why_empty.splitlines())
    if reasons:
        reasons.append("slurm-bench compare has more ways to pair points, such as --by and --variants.")
    return Finding(Urgency.NOTE if pairing.relation is Relation.EXPERIMENT else Urgency.WARNING, first, reasons)


def _level_blocks(pairing: Pairing) -> Iterator[Block]:
    """Where each series was read is left out, as the section on levels says that."""
    caveats = {line for level in pairing.comparison.levels for line in level.caveats}
    for table, notes in pairing.comparison.level_tables():
        own = [note for note in notes if note in caveats]
        yield from (Heading(table.title), Table.of_texts(table.header, table.rows), Bullets(own))


def worst_workload(pairings: Sequence[Pairing]) -> str | None:
    """The title of the workload that has the worst regression, if there is one."""
    verdicts = [_of_contest(contest, one.relation, False) for one in pairings for contest in one.comparison.contests]
    worst = min(verdicts, key=lambda verdict: verdict.rank, default=None)
    return worst.sides[2] if worst and worst.is_regression else None


def part(pairings: Sequence[Pairing], with_workloads: bool) -> Part:
    """`with_workloads` names the workload in each line of the summary."""
    judged = [
        (_of_contest(contest, one.relation, with_workloads), contest)
        for one in pairings
        for contest in one.comparison.contests
    ]
    contests = [contest for _, contest in sorted(judged, key=lambda pair: pair[0].rank)]
    verdicts = [verdict for verdict, _ in judged]
    for level in (level for one in pairings if one.relation is Relation.SUCCESSOR for level in one.comparison.levels):
        if level.winner == "a":
            verdicts = _with_loss_at(level, verdicts)
    summary = list(_summary(verdicts))
    successors = [one.comparison for one in pairings if one.relation is Relation.SUCCESSOR]
    unjudged = [line for one in successors for line in one.not_judged]
    unjudged += [
        f"{contest.b} ({contest.shape}) at {pair.load}: it cannot be judged, as {pair.unlike}."
        for one in successors
        for contest in one.contests
        for pair in contest.pairs
        if pair.unlike
    ]
    if unjudged:
        opening = "A regression cannot be ruled out for what the new side lacks:"
        summary.append(Finding(Urgency.WARNING, opening, list(dict.fromkeys(unjudged)), section=_ID))
    summary += [_why_not_compared(one) for one in pairings if one.comparison.why_empty]
    if noise := list(dict.fromkeys(contest.noise_from for contest in contests if contest.noise_from)):
        summary.append(Finding(Urgency.NOTE, noise[0], first_of(noise[1:], 1, "estimate", _TITLE)))
    shared = shared_findings(contests)
    blocks: list[Block] = [Bullets(shared)] if shared else []
    for contest in contests:
        own = [line for line in (*contest.findings, contest.noise_from) if line and line not in shared]
        blocks += [Heading(contest.heading), Table.of_texts(*contest.table()), Bullets(own)]
    blocks += [block for one in pairings for block in _level_blocks(one)]
    unmatched = dict.fromkeys(name for one in pairings if one.comparison.contests for name in one.comparison.unmatched)
    if unmatched:
        summary.append(
            Finding(Urgency.NOTE, f"The comparisons leave out {markup.count(len(unmatched), 'point')}.", section=_ID)
        )
        reason = "These points have no partner or no such metric, have not ended, or failed on both sides"
        blocks += [Heading("Left out"), Paragraph(f"{reason}: {', '.join(unmatched)}.")]
    return Part(summary, [Section(_ID, _TITLE, blocks)])
