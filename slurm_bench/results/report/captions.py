"""Choose the axes, titles and notes that a chart has both on the HTML page and as a picture for Markdown."""

from collections.abc import Sequence

from slurm_bench.metrics.table import E2E, INTERACTIVITY, METRICS
from slurm_bench.results.frontier import default_throughput
from slurm_bench.results.plotting import plots
from slurm_bench.results.report.model import FrontierCharts, HistoryChart
from slurm_bench.results.result import Result
from slurm_bench.results.wording import chart_key, footnotes
from slurm_bench.results.workloads import WorkloadGroup


def chart_notes(rows: Sequence[Result], *more: str) -> str:
    """Return the note that must stay with a chart of these rows wherever it is pasted, including the phrases `more`."""
    setups = dict.fromkeys(f"{row.model.rpartition('/')[2]} on {row.hardware.upper()}" for row in rows)
    windows = " and ".join(sorted({row.window for row in rows}))
    setup = f"{', '.join(setups)}, {windows} window" if rows else ""
    return "; ".join(filter(None, [setup, *more, *footnotes(rows), *chart_key(rows)]))


def choose_axes(block: FrontierCharts, rows: Sequence[Result]) -> tuple[str, str]:
    """Return the x and y metrics. x is an `--at` metric, else interactivity, else E2E latency, else the load."""
    candidates = [*(target.metric for target in block.targets), INTERACTIVITY, E2E]
    measured = (name for name in candidates if any(row[name] is not None for row in rows))
    return next(measured, plots.load_key(rows)), default_throughput(block.rows)


def workload_note(block: FrontierCharts, group: WorkloadGroup) -> str:
    return chart_notes(group.rows, group.title, f"only points with {block.condition}" if block.condition else "")


def history_caption(block: HistoryChart) -> tuple[str, str]:
    """Return the title and the note of a history's chart."""
    history = block.history
    workloads = dict.fromkeys(series.shape for series in history.series)
    title = f"{METRICS[history.metric].title} over {len(history.runs)} runs"
    return title, chart_notes(block.latest_rows, *workloads, "a ring marks the first run of a change")
