"""The standard pictures, drawn with plotly."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import Any

from slurm_bench.contract.results import show
from slurm_bench.results import frames
from slurm_bench.results.result import Result
from slurm_bench.spec import metrics


def throughput_for(rows: Sequence[Result]) -> str:
    """Per GPU, unless there were none."""
    return metrics.THROUGHPUT if any(row["gpus"] for row in rows) else "total_tokens_per_s"


def pareto(rows: Sequence[Result], x: str, y: str) -> list[Result]:
    sign_x, sign_y = (-1 if metrics.metric(name).higher_is_better is False else 1 for name in (x, y))
    best: dict[Any, float] = {}
    kept = []
    measured = (row for row in rows if row[x] is not None and row[y] is not None)
    for row in sorted(measured, key=lambda row: (-sign_x * row[x], -sign_y * row[y])):
        alike = (row["model"], row["isl"], row["osl"], row["simulated"])
        if sign_y * row[y] > best.get(alike, -float("inf")):
            best[alike] = sign_y * row[y]
            kept.append(row)
    return kept


def text(value: object) -> str:
    """plotly reads a few HTML tags in its labels."""
    return escape(str(value), quote=False)


def _figure(rows: Sequence[Result], title: str, figure: Any = None) -> Any:
    figure = figure or frames.optional("plotly.graph_objects").Figure()
    shapes = list(dict.fromkeys(row.shape for row in rows))
    subtitle = "; ".join(shapes[:4]) or "No point has succeeded yet"
    return titled(figure, title, subtitle, any(row["simulated"] for row in rows))


def titled(figure: Any, title: str, subtitle: str, simulated: bool) -> Any:
    figure.update_layout(
        template="plotly_white",
        title=f"{'SIMULATED: ' if simulated else ''}{title}<br><sup>{subtitle}</sup>",
        showlegend=True,
        hovermode="closest",
        margin={"t": 70, "r": 20},
    )
    if simulated:
        figure.add_annotation(
            text="SIMULATED",
            xref="paper",
            yref="paper",
            x=0.5,
            y=0.5,
            showarrow=False,
            opacity=0.12,
            font={"size": 64, "color": "#b45309"},
        )
    return figure


def _add_lines(figure: Any, rows: Sequence[Result], x: str, y: str) -> None:
    several_runs, several_shapes = len({row["run"] for row in rows}) > 1, len({row.shape for row in rows}) > 1
    lines: dict[str, list[Result]] = {}
    for row in rows:
        if row[x] is not None and row[y] is not None:
            parts = [
                row["run"] if several_runs else "",
                row.series,
                row.shape if several_shapes else "",
                row.size,
            ]
            lines.setdefault(
                ", ".join(filter(None, parts)) + (" (simulated)" if several_runs and row["simulated"] else ""), []
            ).append(row)
    traces = []
    for name, line in lines.items():
        line.sort(key=lambda row: (row["concurrency"], row.point["load"].get("rate", 0)))
        hover = [
            f"{text(row['id'])} ({row['state']})<br>concurrency {row['concurrency']}, {row.shape}, {row.size}"
            + "".join(f"<br>{metrics.METRICS[key].label}: {show(row[key])}" for key in (y, x) if key in metrics.METRICS)
            + "".join(f"<br>{text(fake)} fakes the output" for fake in row["fakes"])
            for row in line
        ]
        traces.append(
            {
                "type": "scatter",
                "mode": "lines+markers",
                "name": text(name),
                "x": [row[x] for row in line],
                "y": [row[y] for row in line],
                "hovertext": hover,
                "hoverinfo": "text",
                "marker": {"size": 8, "symbol": ["circle" if row["state"] == "succeeded" else "x" for row in line]},
            }
        )
    figure.add_traces(traces)


def tradeoff(rows: Sequence[Result], x: str, y: str) -> Any:
    across, up = metrics.metric(x), metrics.metric(y)
    figure = _figure(rows, f"{up.title} against {across.title.lower()}")
    _add_lines(figure, rows, x, y)
    return figure.update_layout(
        xaxis={"title": across.label, "rangemode": "tozero"}, yaxis={"title": up.label, "rangemode": "tozero"}
    )


def mark_frontier(figure: Any, rows: Sequence[Result], x: str, y: str) -> Any:
    best = pareto(rows, x, y)
    ring = {"size": 16, "symbol": "circle-open", "color": "#111"}
    return figure.add_scatter(
        x=[r[x] for r in best],
        y=[r[y] for r in best],
        mode="markers",
        marker=ring,
        name="Pareto frontier",
        hoverinfo="skip",
    )


def against_concurrency(rows: Sequence[Result], name: str) -> Any:
    metric = metrics.metric(name)
    figure = _figure(rows, f"{metric.title} against concurrency")
    _add_lines(figure, rows, "concurrency", name)
    levels = sorted({row["concurrency"] for row in rows})
    across = {
        "title": "Concurrency (requests in flight)",
        "type": "log",
        "tickvals": levels if len(levels) <= 12 else None,
    }
    return figure.update_layout(xaxis=across, yaxis={"title": metric.label, "rangemode": "tozero"})


def over_time(row: Result) -> Any:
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
    palette, colours = frames.optional("plotly.colors").qualitative.Plotly, dict[str, str]()
    for at, (name, sources) in enumerate(series.items(), 1):
        for source, pairs in sources.items():
            first = source not in colours
            colour = colours.setdefault(source, palette[len(colours) % len(palette)])
            figure.add_scatter(
                x=[t for t, _ in pairs],
                y=[value for _, value in pairs],
                name=text(source),
                row=at,
                col=1,
                mode="markers" if source == "requests" else "lines+markers",
                showlegend=first,
                legendgroup=source,
                marker={"color": colour},
            )
        figure.update_yaxes(title=panels[name], rangemode="tozero", row=at, col=1)
    figure.update_xaxes(title="Time (s)", row=len(series), col=1)
    return _figure([row], f"{text(row['id'])} over time, {row.size}", figure).update_layout(
        height=120 + 170 * len(series)
    )
