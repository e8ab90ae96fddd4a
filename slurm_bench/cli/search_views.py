"""Print searches, their answers and the best points in the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from slurm_bench import markup
from slurm_bench.cli import output
from slurm_bench.contract.results import show
from slurm_bench.results import choosing, columns, searches, wording
from slurm_bench.results.comparison import point_comparison

if TYPE_CHECKING:
    from slurm_bench import Results
    from slurm_bench.run.searches import SearchStatus


def statuses(all_searches: Sequence[SearchStatus]) -> None:
    """Print a line for each search: its answer and how it ended, or its bracket so far."""
    for search in all_searches:
        state = search.message if search.ending else search.bracket
        answer = f"The answer is {search.answer}. " if search.answer else ""
        output.say(f"{search.series}, {search.where}, after {markup.count(search.probes, 'probe')}: {answer}{state}")


def rankings(by_slo: Sequence[searches.SearchRanking]) -> None:
    """Print the best layout for each SLO, and a line on each layout's search."""
    for ranking in by_slo:
        output.say(f"\n{ranking.title}", "bold")
        output.say("\n".join(ranking.verdict))
        for entry in ranking.entries:
            load = f"{entry.row.load_label}, " if entry.row else ""
            probes = markup.count(entry.search.probes, "probe")
            output.say(f"  {entry.search.series}, {load}after {probes}. {entry.outcome}")


def best(rows: Results, by_workload: Sequence[choosing.Ranking], where: str, maximize: str) -> None:
    """Print the output of `best` for one condition: each workload's best point, or why there is none."""
    heading = f"The best within {where}" if where else "The best"
    if not by_workload:
        output.say(heading, "bold")
        is_measured = any(row.is_trusted and row[maximize] is not None for row in rows)
        output.say(choosing.why_none_meets(rows, where) if is_measured else wording.why_missing(rows, maximize))
    for ranking in by_workload:
        output.say(f"\n{heading}, for {ranking.title}" if len(by_workload) > 1 else heading, "bold")
        _best_of_workload(ranking, where, maximize)


def _best_of_workload(ranking: choosing.Ranking, where: str, maximize: str) -> None:
    if not ranking.by_series:
        output.say("No point meets it." if where else f"Every point is overloaded, and so has no {maximize}.")
        if where and (near := choosing.nearest_miss(ranking.rows, where)):
            output.say(f"The nearest is {searches.describe_point(near, maximize, where)}")
        return
    winner, *others = ranking.by_series
    output.say(searches.describe_point(winner, maximize, where))
    if tied := [row.label for row in others if point_comparison.is_tied(winner, row, maximize)]:
        output.say(f"Too close to call against {markup.join_first(tied, 5)}{'' if len(tied) > 5 else '.'}")
    for note in winner.notes:
        output.say(f"  {note}")
    names = searches.reported_metrics(maximize, where)
    lines = [
        (
            row.id,
            row.label,
            f"{show(row.rate)}/s" if row.rate else row.concurrency,
            row.gpus,
            *(show(row[n]) for n in names),
        )
        for row in ranking.by_series
    ]
    load = "load" if any(row.rate for row in ranking.by_series) else "conc"
    header = ("point", "series", load, "GPUs", *map(columns.heading, names))
    output.table(header, output.with_ids_to_fit(header, lines), left=2)
