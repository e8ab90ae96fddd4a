"""Why a comparison has found nothing to compare."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.results import plots
from slurm_bench.results.arms import Duel
from slurm_bench.results.result import Result
from slurm_bench.runs.lineage import WORK


def _values(rows: Sequence[Result], name: str) -> list[str]:
    found = (row[name] if name in ("concurrency", "window") else row.point["load"].get(name) for row in rows)
    return list(dict.fromkeys("not set" if value is None else show(value)[:12] for value in found))


def explain(duels: Sequence[Duel], rows: Sequence[Result], metric: str, by: str | None) -> str:
    if not duels and by:
        return f"Nothing to compare: no layout was run with two values of {by}."
    if not duels:
        alone = f"there is only {rows[0]['label']}" if rows else "there are no points"
        return f"Nothing to compare: {alone}. It takes two variants, a sweep, or a second run."
    a, b = duels[0]
    sides = {name: (_values(a.rows, name), _values(b.rows, name)) for name in (*WORK, "concurrency")}
    apart = {name: both for name, both in sides.items() if not set(both[0]) & set(both[1])}
    lines = [f"Nothing to compare: A ({a.name}) and B ({b.name}) share no point that has {metric}."]
    for name, (first, second) in apart.items():
        lines.append(f"  load.{name}: {markup.some(first, 8)} in A; {markup.some(second, 8)} in B.")
    if apart and set(apart) <= {"concurrency", "rate"}:
        lines.append("  --at compares them at equal interactivity or latency.")
    if "window" in apart:
        lines.append("  A whole load counts its opening burst and its drain. Measure both with the same load.window.")
    if not apart:
        reasons = [(arm.name, plots.why_nothing([row for row in arm.rows if row.is_trusted], metric)) for arm in (a, b)]
        lines += [f"  {name}: {why}" for name, why in reasons if why] or ["  They succeeded at different loads."]
    return "\n".join(lines)
