"""Explain why a comparison has found nothing to compare."""

from __future__ import annotations

import json
from collections.abc import Sequence

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.results import frames, wording
from slurm_bench.results.comparison.series import SeriesPair
from slurm_bench.results.result import Result
from slurm_bench.spec.workload import LEVEL_FIELDS, SERVER_PARTS


def _load_setting(row: Result, name: str, metric: str) -> str:
    """Return the value of one field of the row's load or workload, as short text."""
    stored = {**row.point.load, **row.workload([metric]).to_dict(), "concurrency": row.concurrency}
    value = stored.get(name, frames.default_setting(f"load.{name}", {}))
    if value is None:
        return "not set"
    return (json.dumps(value) if isinstance(value, dict | bool) else show(value))[:40]


def explain(pairs: Sequence[SeriesPair], rows: Sequence[Result], metric: str, by: str | None) -> str:
    """Return the message for an empty comparison. It names the load settings that keep the first series pair apart."""
    if not pairs and by:
        return f"Nothing to compare: no layout was run with two values of {by}."
    if not pairs:
        alone = f"there is only {rows[0].label}" if rows else "there are no points"
        return f"Nothing to compare: {alone}. It takes two variants, a sweep, or a second run."
    a, b = pairs[0]
    parts = (name for row in (*a.rows, *b.rows) for name, _ in row.workload([metric]).without(*SERVER_PARTS).parts)
    lines = [f"Nothing to compare: A ({a.name}) and B ({b.name}) share no point that has {metric}."]
    disjoint = set()
    for name in dict.fromkeys([*parts, *LEVEL_FIELDS]):
        in_a, in_b = (list(dict.fromkeys(_load_setting(row, name, metric) for row in side.rows)) for side in (a, b))
        if set(in_a).isdisjoint(in_b):
            disjoint.add(name)
            lines.append(f"  load.{name}: {markup.join_first(in_a, 8)} in A; {markup.join_first(in_b, 8)} in B.")
    if disjoint and disjoint <= set(LEVEL_FIELDS):
        lines.append("  --at compares them at equal interactivity or latency.")
    if "window" in disjoint:
        lines.append("  A whole load counts its opening burst and its drain. Measure both with the same load.window.")
    if len(disjoint) == 1 and not disjoint & {*LEVEL_FIELDS, "arrival"}:
        lines.append(f"  To compare them all the same, add --by load.{next(iter(disjoint))}.")
    if not disjoint:
        trusted = [(side.name, [row for row in side.rows if row.is_trusted]) for side in (a, b)]
        reasons = [(name, wording.why_none_has_all(side_rows, metric)) for name, side_rows in trusted]
        lines += [f"  {name}: {why}" for name, why in reasons if why] or ["  They succeeded at different loads."]
    return "\n".join(lines)
