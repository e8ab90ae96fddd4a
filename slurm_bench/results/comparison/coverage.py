"""Find what succeeded in A and has no result in B to be compared with. A gate must not skip these silently."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from slurm_bench.results.comparison.matching import Matcher
from slurm_bench.results.comparison.series import SeriesPair
from slurm_bench.results.result import Result, grouped
from slurm_bench.results.searches import rank_searches
from slurm_bench.results.wording import at_loads
from slurm_bench.run.searches import statuses


def pruned_losers(a: Sequence[Result], b: Sequence[Result]) -> set[int]:
    """Return the `id()` of each answer that lost to a competing layout in A, and whose search was pruned in B.

    Whether a losing layout reaches its answer depends on which job runs first, so its absence is not a regression.
    """
    if not (a and b and a[0].directory.search_records):
        return set()
    pruned = {(search.series, search.where) for search in statuses(b[0].directory) if search.ending == "outdone"}
    return {
        id(entry.row)
        for ranking in rank_searches(a[0].directory, a)
        for entry in ranking.entries[1:]
        if entry.row and (entry.search.series, ranking.where) in pruned
    }


def _why_not_judged(partner: Result | None) -> str:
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
    is_iso: bool
    """Whether `--at` was given. B then needs only a curve of the same workload, and not a point at each load."""
    excused: Collection[int]
    """The `id()` of each row that does not need a partner."""

    def gaps(self, pairs: Sequence[SeriesPair], baseline: Sequence[Result]) -> list[str]:
        """Return a sentence for each gap in B. `baseline` may hold series of A that are in none of the pairs."""
        paired = {id(row) for old, _ in pairs for row in old.rows}
        unpaired = [row for row in baseline if id(row) not in paired and self._needs_a_partner(row)]
        sentences = [line for pair in pairs for line in self._gaps_within(pair)]
        for label, rows in grouped(unpaired, lambda row: row.label).items():
            sentences.append(f"{rows[0].run} {label}: it cannot be judged, as B has no such series.")
        return sentences

    def _needs_a_partner(self, row: Result) -> bool:
        """Return whether B must have this point.

        A copy from `rerun --set` counts only if it supersedes a planned point or repeats a search's answer. That
        excuses more than the report's experiments: a copy at another load is in its parent's series, and is excused
        too.
        """
        is_planned = bool(not row.parent or row.membership.supersedes_error or row.answered_slos)
        return is_planned and self.matcher.is_usable(row) and not row.profiled and id(row) not in self.excused

    def _gaps_within(self, pair: SeriesPair) -> Iterator[str]:
        matcher, (old, new) = self.matcher, pair
        partners = {(key, id(a)): b for key, a, b in matcher.partners(pair)}
        curves = matcher.curves(new)
        gaps: dict[tuple[str, str], list[str]] = {}
        for key, row, _ in matcher.partners((old, old)):  # Pairing A with itself lists each of its points once.
            partner = partners.get((key, id(row)))
            if not matcher.is_usable(row) or (partner is None and not self._needs_a_partner(row)):
                continue
            if self.is_iso:
                is_judged = matcher.workload(row) in curves and (partner is None or matcher.is_usable(partner))
            else:
                is_judged = partner is not None and any(matcher.compare_points(row, partner))
            if not is_judged:
                gaps.setdefault((matcher.titles[id(row)], _why_not_judged(partner)), []).append(row.load_label)
        for (title, reason), loads in gaps.items():
            yield f"{new.name} ({title}) {at_loads(loads)}: it cannot be judged, as {reason}."
