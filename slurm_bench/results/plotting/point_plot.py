"""One point over time: its requests, and the workers' batches and caches."""

from __future__ import annotations

from typing import Any

from slurm_bench.results import frames
from slurm_bench.results.plotting import plots
from slurm_bench.results.plotting.trace_styles import PALETTE
from slurm_bench.results.result import Result


def draw(row: Result) -> Any:
    panels = {
        "ttft_ms": "TTFT (ms)",
        "tpot_ms": "TPOT (ms)",
        "running": "Running (requests)",
        "kv_use": "KV use (fraction)",
        "power_w": "Power (W)",
    }
    records = [record for record in frames.request_records(row) if record["start"] is not None]
    samples = frames.samples([row])
    zero = min((*(record["start"] for record in records), *(sample["time"] for sample in samples)), default=0)
    series: dict[str, dict[str, list[tuple[float, Any]]]] = {
        name: {"requests": [(record["start"] - zero, record[name]) for record in records]}
        for name in ("ttft_ms", "tpot_ms")
    }
    for sample in samples:
        if sample["metric"] in panels:
            series.setdefault(sample["metric"], {}).setdefault(sample["source"], []).append(
                (sample["time"] - zero, sample["value"])
            )
    figure = frames.optional("plotly.subplots").make_subplots(
        rows=len(series), shared_xaxes=True, vertical_spacing=0.04
    )
    colours: dict[str, str] = {}
    for at, (name, sources) in enumerate(series.items(), 1):
        for source, pairs in sources.items():
            first = source not in colours
            colour = colours.setdefault(source, PALETTE[len(colours) % len(PALETTE)])
            figure.add_scatter(
                x=[t for t, _ in pairs],
                y=[value for _, value in pairs],
                name=plots.text(source),
                row=at,
                col=1,
                mode="markers" if source == "requests" else "lines+markers",
                showlegend=first,
                legendgroup=source,
                marker={"color": colour},
            )
        figure.update_yaxes(title=panels[name], rangemode="tozero", row=at, col=1)
    figure.update_xaxes(title="Time (s)", row=len(series), col=1)
    title = plots.text(f"{row.id} over time, {row.gpus_label}")
    return plots.titled(figure, title, row.lengths_label, row.simulated).update_layout(height=120 + 170 * len(series))
