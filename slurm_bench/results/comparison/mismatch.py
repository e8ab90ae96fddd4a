"""Why a comparison has found nothing to compare."""

from __future__ import annotations

import json
from collections.abc import Sequence

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.results import frames
from slurm_bench.results.comparison.series import SeriesPair
from slurm_bench.results.plotting import plots
from slurm_bench.results.result import Result
from slurm_bench.spec.workload import LEVEL, OF_THE_SERVERS


def _values(rows: Sequence[Result], name: str, metric: str) -> list[str]:
    def value(row: Result) -> object:
        stored = {**row.point.load, **row.workload([metric]).to_dict(), "concurrency": row.concurrency}
        return stored.get(name, frames.default_of(f"load.{name}", {}))

    def text(value: object) -> str:
        if value is None:
            return "not set"
        return (json.dumps(value) if isinstance(value, dict | bool) else show(value))[:40]

    return list(dict.fromkeys(text(value(row)) for row in rows))


def explain(duels: Sequence[SeriesPair], rows: Sequence[Result], metric: str, by: str | None) -> str:
    if not duels and by:
        return f"Nothing to compare: no layout was run with two values of {by}."
    if not duels:
        alone = f"there is only {rows[0].label}" if rows else "there are no points"
        return f"Nothing to compare: {alone}. It takes two variants, a sweep, or a second run."
    a, b = duels[0]
    parts = (name for row in (*a.rows, *b.rows) for name, _ in row.workload([metric]).without(*OF_THE_SERVERS).parts)
    sides = {name: (_values(a.rows, name, metric), _values(b.rows, name, metric)) for name in (*parts, *LEVEL)}
    apart = {name: both for name, both in sides.items() if not set(both[0]) & set(both[1])}
    lines = [f"Nothing to compare: A ({a.name}) and B ({b.name}) share no point that has {metric}."]
    for name, (first, second) in apart.items():
        lines.append(f"  load.{name}: {markup.some(first, 8)} in A; {markup.some(second, 8)} in B.")
    if apart and set(apart) <= set(LEVEL):
        lines.append("  --at compares them at equal interactivity or latency.")
    if "window" in apart:
        lines.append("  A whole load counts its opening burst and its drain. Measure both with the same load.window.")
    if len(apart) == 1 and not apart.keys() & {*LEVEL, "arrival"}:
        lines.append(f"  To compare them all the same, add --by load.{next(iter(apart))}.")
    if not apart:
        reasons = [(arm.name, plots.why_nothing([row for row in arm.rows if row.is_trusted], metric)) for arm in (a, b)]
        lines += [f"  {name}: {why}" for name, why in reasons if why] or ["  They succeeded at different loads."]
    return "\n".join(lines)
