"""Plot one point over time: the latency of each request, and the workers' batches, queues, KV caches and power."""

import textwrap
from typing import Any

from slurm_bench.contract.evidence import QUEUES, Bottleneck
from slurm_bench.results import frames
from slurm_bench.results.explaining.explanation import Explanation, explain_row
from slurm_bench.results.plotting import plots
from slurm_bench.results.plotting.trace_styles import PALETTE
from slurm_bench.results.result import Result

_PANEL_TITLES = {
    "ttft_ms": "TTFT (ms)",
    "tpot_ms": "TPOT (ms)",
    "running": "Running",
    "waiting": "Waiting",
    "queued_bootstrap": "In bootstrap",
    "queued_sending": "Sending KV",
    "queued_prealloc": "In prealloc",
    "queued_receiving": "Awaiting KV",
    "kv_use": "KV use",
    "thread_cpu_share": "Router CPU",
    "power_w": "Power (W)",
}
_EVIDENCE_PANELS: dict[Bottleneck, tuple[str, ...]] = {
    "prefill": ("ttft_ms", "waiting"),
    "decode": ("tpot_ms", "running"),
    "kv_cache": ("kv_use", "waiting", "queued_prealloc"),
    "batch_limit": ("running", "waiting", "queued_prealloc"),
    "kv_transfer": ("queued_sending", "queued_receiving"),
    "router": ("thread_cpu_share",),
    "slow_worker": ("running", "waiting"),
}
"""The panels that show each bottleneck. They are tinted."""
_TINT = "#fff7e0"
_WINDOW_LINE = {"color": "#6b7280", "width": 1, "dash": "dash"}
_TIME_TITLE = "Time (s). Dashed lines bound the measured window. A request is drawn where it was sent."
_CAPTION_CHARACTERS, _CAPTION_LINE = 95, 18
Panels = dict[str, dict[str, list[tuple[float, Any]]]]
"""For each metric and each of its sources, the times and the values."""
Records = list[dict[str, Any]]


def _panels(records: Records, samples: Records, zero: float) -> Panels:
    panels: Panels = {
        name: {"requests": [(record["start"] - zero, record[name]) for record in records]}
        for name in ("ttft_ms", "tpot_ms")
    }
    readings: dict[tuple[str, float], dict[str, float]] = {}
    for sample in samples:
        readings.setdefault((sample["source"], sample["time"]), {})[sample["metric"]] = sample["value"]
    for (source, time), values in readings.items():
        if "queued" in values:
            values["waiting"] = max(0, values["queued"] - sum(values.get(queue, 0) for queue in QUEUES))
        for name in values.keys() & _PANEL_TITLES.keys():
            panels.setdefault(name, {}).setdefault(source, []).append((time - zero, values[name]))
    for queue in QUEUES:  # Each of these belongs to one role.
        sources = panels.get(queue, {}).items()
        panels[queue] = {source: pairs for source, pairs in sources if any(value for _, value in pairs)}
    return {name: panels[name] for name in _PANEL_TITLES if panels.get(name)}


def _mark_windows(figure: Any, records: Records, zero: float) -> None:
    """Draw a line through all panels at both ends of each repeat's measured window."""
    for repeat in dict.fromkeys(record.get("repeat") for record in records):
        own = [record for record in records if record.get("repeat") == repeat]
        start = min(record["start"] for record in own)
        end = max(record["start"] + (record["e2e_ms"] or 0) / 1000 for record in own)
        for x in (start - zero, end - zero):
            figure.add_shape(type="line", xref="x", yref="paper", x0=x, x1=x, y0=0, y1=1, line=_WINDOW_LINE)


def _add_verdict(figure: Any, explanation: Explanation, panels: list[str]) -> None:
    """Write the verdict above the panels, and tint those that show it."""
    sentences = filter(None, (explanation.summary, explanation.remedy))
    lines = [plots.escaped(line) for text in sentences for line in textwrap.wrap(text, _CAPTION_CHARACTERS)]
    place = {"xref": "paper", "yref": "paper", "x": 0, "y": 1, "xanchor": "left", "yanchor": "bottom", "yshift": 6}
    figure.add_annotation(text="<br>".join(lines), align="left", showarrow=False, **place)
    top = 80 + _CAPTION_LINE * len(lines)
    figure.update_layout(margin={"t": top}, height=top + 60 + 130 * len(panels), title_y=1, title_pad_t=28)
    for panel, name in enumerate(panels, 1):
        if name in _EVIDENCE_PANELS.get(explanation.bottleneck, ()):
            whole = {"xref": "x domain", "yref": "y domain", "x0": 0, "x1": 1, "y0": 0, "y1": 1}
            figure.add_shape(type="rect", fillcolor=_TINT, line_width=0, layer="below", row=panel, col=1, **whole)


def draw(row: Result) -> Any:
    """Return a figure with a panel for each metric, and in each panel a trace for each source of the metric."""
    records = [record for record in frames.request_records(row.each_start[0]) if record["start"] is not None]
    samples = frames.samples(row.each_start[:1])
    zero = min((*(record["start"] for record in records), *(sample["time"] for sample in samples)), default=0)
    panels = _panels(records, samples, zero)
    subplots = frames.import_extra("plotly.subplots")
    figure = subplots.make_subplots(rows=len(panels), shared_xaxes=True, vertical_spacing=0.02)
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
        if name in ("kv_use", "thread_cpu_share"):  # On an axis of its own range, a use of 1% would look full.
            figure.update_yaxes(range=[0, 1.05], tickformat=".0%", row=panel, col=1)
    figure.update_xaxes(title=_TIME_TITLE if records else "Time (s)", row=len(panels), col=1)
    title = plots.escaped(f"{row.id} over time, {row.gpus_label}")
    plots.titled(figure, title, row.lengths_label, row.simulated)
    _add_verdict(figure, explain_row(row), list(panels))
    _mark_windows(figure, records, zero)
    return figure
