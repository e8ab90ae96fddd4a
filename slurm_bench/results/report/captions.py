"""The axes, titles and notes that a chart has both on the page and as a picture beside the Markdown."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench.metrics.table import E2E, INTERACTIVITY, METRICS
from slurm_bench.results.frontier import throughput_for
from slurm_bench.results.plotting import plots
from slurm_bench.results.report.model import FrontierCharts, HistoryChart
from slurm_bench.results.report.wording import chart_notes
from slurm_bench.results.result import Result
from slurm_bench.results.workloads import WorkloadGroup


def axes_of(block: FrontierCharts, rows: Sequence[Result]) -> tuple[str, str]:
    """The metrics across and up. Across is that of the first level, else the interactivity, or else the load."""
    candidates = [*(target.metric for target in block.targets), INTERACTIVITY, E2E]
    measured = (name for name in candidates if any(row[name] is not None for row in rows))
    return next(measured, plots.load_for(rows)), throughput_for(block.rows)


def of_workload(block: FrontierCharts, group: WorkloadGroup) -> str:
    """The note of one workload's charts."""
    return chart_notes(group.rows, group.title, f"only points with {block.condition}" if block.condition else "")


def of_history(block: HistoryChart) -> tuple[str, str]:
    """The title and the note."""
    history = block.history
    workloads = dict.fromkeys(track.shape for track in history.series)
    title = f"{METRICS[history.metric].title} over {len(history.runs)} runs"
    return title, chart_notes(block.latest_rows, *workloads, "a ring marks the first run of a change")
