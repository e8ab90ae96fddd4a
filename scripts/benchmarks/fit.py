"""`fit` beside what real engines logged on GPUs."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tests.helpers.memory import observed


def _spread(errors: Sequence[float], *limits: float) -> str:
    within = [f"{sum(abs(error) <= limit for error in errors)} within {limit:.0%}" for limit in limits]
    sizes = list(map(abs, errors))
    typical = f"median {statistics.median(sizes):.1%}, mean {statistics.fmean(sizes):.1%}, worst {max(sizes):.1%}"
    return f"of {len(errors)}, {' and '.join(within)}; {typical}"


def fit() -> Iterator[str]:
    """The errors of the weights and the KV tokens. A row for which no figure is given counts as an error of 100%."""
    judged = [observed.judge(row, Path("models")) for row in observed.ROWS]
    groups = {
        "All": judged,
        "Tuning": [one for one in judged if not observed.is_held_out(one.row)],
        "Held-out": [one for one in judged if observed.is_held_out(one.row)],
    }
    for title, group in groups.items():
        yield f"{title} models ({len({one.row['model'] for one in group})}, in {len(group)} rows):"
        yield f"  weights, size known: {_spread(observed.weights_errors(group), 0.02)}"
        yield f"  weights, from config.json alone: {_spread(observed.weights_errors(group, False), 0.02)}"
        yield f"  KV tokens: {_spread(observed.tokens_errors(group), 0.05, 0.1)}"
        yield f"  false refusals: {sum(one.is_false_refusal for one in group)}"
    failures = [one for one in judged if "refusal" in one.row["use"]]
    foreseen = sum(one.fit.fits is False for one in failures)
    yield f"Starts that found no KV memory: {foreseen} of {len(failures)} foreseen"
    if missed := observed.missed_targets(judged):
        sys.exit(f"Missed: {'; '.join(missed)}")
