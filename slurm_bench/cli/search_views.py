"""Searches and their answers, as the terminal shows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from slurm_bench import markup
from slurm_bench.cli import output
from slurm_bench.contract.results import show
from slurm_bench.results import choosing, columns, searches as answers
from slurm_bench.results.comparison import point_comparison
from slurm_bench.results.plotting import plots

if TYPE_CHECKING:
    from slurm_bench import Results
    from slurm_bench.run.searches import SearchStatus


def standings(searches: Sequence[SearchStatus]) -> None:
    for search in searches:
        stands = search.message if search.ending else search.bracket
        answer = f"The answer is {search.answer}. " if search.answer else ""
        output.say(f"{search.series}, {search.where}, after {markup.count(search.probes, 'probe')}: {answer}{stands}")


def questions(asked: Sequence[answers.Question]) -> None:
    for question in asked:
        output.say(f"\n{question.title}", "bold")
        output.say("\n".join(question.verdict))
        for entry in question.entries:
            found = f"{entry.row.load_label}, after " if entry.row else "after "
            output.say(f"  {entry.search.series}, {found}{markup.count(entry.search.probes, 'probe')}. {entry.outcome}")


def best(rows: Results, rankings: Sequence[choosing.Ranking], where: str, maximize: str) -> None:
    heading = f"The best within {where}" if where else "The best"
    if not rankings:
        output.say(heading, "bold")
        has_figures = any(row.is_trusted and row[maximize] is not None for row in rows)
        output.say(choosing.why_none(rows, where) if has_figures else plots.why_missing(rows, maximize))
    for ranking in rankings:
        output.say(f"\n{heading}, for {ranking.title}" if len(rankings) > 1 else heading, "bold")
        _ranking(ranking, where, maximize)


def _ranking(ranking: choosing.Ranking, where: str, maximize: str) -> None:
    if not ranking.by_series:
        output.say("No point meets it." if where else f"Every point is overloaded, and so has no {maximize}.")
        if where and (near := choosing.nearest(ranking.rows, where)):
            output.say(f"The nearest is {answers.sentence(near, maximize, where)}")
        return
    winner, *others = ranking.by_series
    output.say(answers.sentence(winner, maximize, where))
    if tied := [row.label for row in others if point_comparison.is_tied(winner, row, maximize)]:
        output.say(f"Too close to call against {markup.some(tied, 5)}.")
    for note in winner.notes:
        output.say(f"  {note}")
    names = answers.Question(where or "true", maximize, []).figures
    lines = [
        (row.label, row.id, show(row.rate or row.concurrency), row.gpus, *(show(row[n]) for n in names))
        for row in ranking.by_series
    ]
    output.table(("series", "point", "load", "GPUs", *map(columns.heading, names)), lines, left=2)
