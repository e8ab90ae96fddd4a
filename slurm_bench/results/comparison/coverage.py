"""Find what succeeded in A and has nothing in B to be held against. A gate must not pass over these in silence."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from slurm_bench.results.comparison import findings
from slurm_bench.results.comparison.matching import Matcher
from slurm_bench.results.comparison.series import SeriesPair
from slurm_bench.results.result import Result, grouped
from slurm_bench.results.searches import questions
from slurm_bench.run.searches import statuses


def outdone_in_both(a: Sequence[Result], b: Sequence[Result]) -> set[int]:
    """The `id()` of each answer of A that lost to another layout there, and whose search B stopped for that reason.

    Whether a losing layout reaches its answer depends on which job runs first, so its absence is no regression.
    """
    if not (a and b and a[0].directory.search_records):
        return set()
    stopped = {(one.series, one.where) for one in statuses(b[0].directory) if one.ending == "outdone"}
    return {
        id(entry.row)
        for question in questions(a[0].directory, a)
        for entry in question.entries[1:]
        if entry.row and (entry.search.series, question.where) in stopped
    }


def _reason(partner: Result | None) -> str:
    if partner is None:
        return "B has no such point"
    if partner.state == "succeeded":
        return "one side lacks the metric"
    outcome = "failed" if partner.state == "failed" else f"is {partner.state}"
    kind = f" ({partner.error['kind']})" if partner.error else ""
    return f"{partner.id} {outcome}{kind}"


@dataclass(frozen=True)
class Coverage:
    matcher: Matcher
    titles: Mapping[int, str]
    """The title of each row's workload, by the row's `id()`."""
    by_level: bool
    """Whether the series are compared at a level, for which only a point's curve needs a partner."""
    excused: Collection[int]
    """The `id()` of each row that needs no partner."""

    def gaps(self, duels: Sequence[SeriesPair], side_a: Sequence[Result]) -> list[str]:
        """A sentence for each gap. `side_a` may hold series that are in none of the duels."""
        paired = {id(row) for duel in duels for row in duel[0].rows}
        alone = [row for row in side_a if id(row) not in paired and self._needs_a_partner(row)]
        found = [line for duel in duels for line in self._within(duel)]
        for label, own in grouped(alone, lambda row: row.label).items():
            found.append(f"{own[0].run} {label}: it cannot be judged, as B has no such series.")
        return found

    def _needs_a_partner(self, row: Result) -> bool:
        is_planned = not (row.profiled or row.is_an_extra)
        return row.state in self.matcher.usable and is_planned and id(row) not in self.excused

    def _within(self, duel: SeriesPair) -> Iterator[str]:
        matcher = self.matcher
        partners = {(key, id(a)): b for key, a, b in matcher.partners(duel)}
        curves = matcher.curves(duel[1])
        reasons: dict[tuple[str, str], list[str]] = {}
        for key, row, _ in matcher.partners((duel[0], duel[0])):
            partner = partners.get((key, id(row)))
            if row.state not in matcher.usable or (partner is None and not self._needs_a_partner(row)):
                continue
            if self.by_level:
                is_judged = matcher.workload(row) in curves and (partner is None or partner.state in matcher.usable)
            else:
                is_judged = partner is not None and any(matcher.matches(row, partner))
            if not is_judged:
                reasons.setdefault((self.titles[id(row)], _reason(partner)), []).append(row.load_label)
        for (title, reason), loads in reasons.items():
            yield f"{duel[1].name} ({title}) {findings.at_loads(loads)}: it cannot be judged, as {reason}."
