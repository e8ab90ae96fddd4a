"""Print comparisons and histories in the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from slurm_bench.cli import output, views
from slurm_bench.results.comparison.series_comparison import SeriesComparison, shared_findings

if TYPE_CHECKING:
    from slurm_bench import Comparison, History


def _series_comparison(comparison: SeriesComparison, shared: list[str]) -> None:
    """Print one table with its verdict, except for the `shared` lines, which are printed once after all tables."""
    title, header, rows = comparison.table()
    output.say(f"\n{title}", "bold")
    headings = [text.replace(" (", "\n").replace(")", "").replace(" p", "\np") for text in header[1:]]
    output.table([header[0].replace("concurrency", "conc"), *headings], rows, left=0)
    output.say("\n".join(line for line in comparison.verdict if line not in shared))


def comparison(comparison: Comparison) -> None:
    output.banner(comparison.simulated)
    shared = shared_findings(comparison.contests)
    if comparison.levels:  # Iso comparisons replace the load-by-load tables, and each names its own source of noise.
        shared = [line for line in shared if all(line != item.noise_from for item in comparison.contests)]
    else:
        for item in comparison.contests:
            _series_comparison(item, shared)
    for table, notes in comparison.iso_tables():
        output.say(f"\n{table.title}", "bold")
        output.table(table.header, table.rows, left=2, cut_first=True)
        output.say("\n".join(notes))
    if shared:
        output.say("\n" + "\n".join(shared))
    for profile in comparison.profiles:
        views.kernel_table(profile.table())
        output.say("\n".join(profile.caveats))
    for sentence in comparison.left_out:
        output.say(f"\n{sentence}")
    views.label_key(comparison.label_key)
    if comparison.gate:
        output.say("\n" + "\n  ".join(comparison.gate), "red" if comparison.regressions else "green")


def history(history: History) -> None:
    output.banner(history.simulated)
    output.say(history.title, "bold")
    output.table(*history.table(), left=3, cut_first=True)
    for event in history.events:
        output.say(f"\n{event.headline}", "bold")
        output.say("\n".join(f"  {line}" for line in (*event.moves, *event.differs)))
    if history.verdict:
        output.say("\n" + "\n".join(history.verdict))
