"""Comparisons and histories, as the terminal shows them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from slurm_bench.cli import output, views
from slurm_bench.results.comparison.series_comparison import SeriesComparison, shared_findings

if TYPE_CHECKING:
    from slurm_bench import Comparison, History


def _contest(contest: SeriesComparison, shared: list[str]) -> None:
    output.say(f"\n{contest.heading}", "bold")
    header, rows = contest.table()
    headings = [title.replace(" (", "\n").replace(")", "").replace(" p", "\np") for title in header[1:]]
    output.table([header[0].replace("concurrency", "conc"), *headings], rows, left=0)
    output.say("\n".join(line for line in contest.verdict if line not in shared))


def comparison(found: Comparison) -> None:
    output.banner(found.simulated)
    shared = shared_findings(found.contests)
    for contest in () if found.levels else found.contests:
        _contest(contest, shared)
    for table, notes in found.level_tables():
        output.say(f"\n{table.title}", "bold")
        output.table(table.header, table.rows, left=2)
        output.say("\n".join(notes))
    if found.levels:  # Each level has said what it took for the noise.
        shared = [line for line in shared if all(line != contest.noise_from for contest in found.contests)]
    if shared:
        output.say("\n" + "\n".join(shared))
    for profile in found.profiles:
        views.kernel_table(profile.table())
        output.say("\n".join(profile.caveats))
    for sentence in found.left_out:
        output.say(f"\n{sentence}")
    if found.gate:
        output.say("\n" + "\n  ".join(found.gate), "red" if found.regressions else "green")


def history(found: History) -> None:
    output.banner(found.simulated)
    output.say(found.title, "bold")
    output.table(*found.table(), left=3)
    for event in found.events:
        output.say(f"\n{event.headline}", "bold")
        output.say("\n".join(f"  {line}" for line in (*event.moves, *event.differs)))
    if found.verdict:
        output.say("\n" + "\n".join(found.verdict))
