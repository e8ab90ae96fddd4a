"""Plot one point over time: the latency of each request, and the workers' batches, KV caches and power."""

from typing import Any

from slurm_bench.results import frames
from slurm_bench.results.plotting import plots
from slurm_bench.results.plotting.trace_styles import PALETTE
from slurm_bench.results.result import Result

_PANEL_TITLES = {
    "ttft_ms": "TTFT (ms)",
    "tpot_ms": "TPOT (ms)",
    "running": "Running (requests)",
    "kv_use": "KV use (fraction)",
    "power_w": "Power (W)",
}


def draw(row: Result) -> Any:
    """Return a figure with a panel for each metric, and in each panel a trace for each source of the metric."""
    records = [record for record in frames.request_records(row) if record["start"] is not None]
    samples = frames.samples([row])
    zero = min((*(record["start"] for record in records), *(sample["time"] for sample in samples)), default=0)
    panels: dict[str, dict[str, list[tuple[float, Any]]]] = {
        name: {"requests": [(record["start"] - zero, record[name]) for record in records]}
        for name in ("ttft_ms", "tpot_ms")
    }
    for sample in samples:
        if sample["metric"] in _PANEL_TITLES:
            sources = panels.setdefault(sample["metric"], {})
            sources.setdefault(sample["source"], []).append((sample["time"] - zero, sample["value"]))
    subplots = frames.import_extra("plotly.subplots")
    figure = subplots.make_subplots(rows=len(panels), shared_xaxes=True, vertical_spacing=0.04)
    colours: dict[str, str] = {}
    for panel, (name, sources) in enumerate(panels.items(), 1):
        for source, pairs in sources.items():
            is_new = source not in colours
            colour = colours.setdefault(source, PALETTE[len(colours) % len(PALETTE)])
            figure.add_scatter(
                x=[t for t, _ in pairs],
                y=[value for _, value in pairs],
                name=plots.escaped(source),
                row=panel,
                col=1,
                mode="markers" if source == "requests" else "lines+markers",
                showlegend=is_new,
                legendgroup=source,
                marker={"color": colour},
            )
        figure.update_yaxes(title=_PANEL_TITLES[name], rangemode="tozero", row=panel, col=1)
    figure.update_xaxes(title="Time (s)", row=len(panels), col=1)
    title = plots.escaped(f"{row.id} over time, {row.gpus_label}")
    return plots.titled(figure, title, row.lengths_label, row.simulated).update_layout(height=120 + 170 * len(panels))
