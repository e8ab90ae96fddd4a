"""`explain`'s verdicts beside what each remedy really gains in the simulator, in virtual time, on held-out seeds."""

from __future__ import annotations

import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from slurm_bench import markup
from tests.helpers.bottlenecks import cases

_HELD_OUT = range(90_000, 90_135)
"""The rules were developed on the seeds below 1,000."""
_TARGET = 0.9


def _confusion(outcomes: Sequence[cases.Outcome]) -> Iterator[str]:
    """Yield a table with a row for each true bottleneck, and a column for each verdict."""
    pairs = Counter((each.verdict if each.verdict in each.right else each.right[0], each.verdict) for each in outcomes)
    verdicts = (*cases.KINDS, "unknown")
    rows = [[truth, *(str(pairs[truth, verdict] or ".") for verdict in verdicts)] for truth in cases.KINDS]
    yield from markup.text_table(["truth \\ verdict", *verdicts], rows).splitlines()


def _share(hits: Sequence[bool]) -> str:
    return f"{sum(hits)} of {len(hits)} ({statistics.fmean(hits):.1%})"


def _gains_most(outcome: cases.Outcome) -> bool:
    """Whether the verdict's remedy gains most of the changes that cost as many GPUs as it does."""
    if outcome.verdict not in outcome.gains or outcome.verdict == "none":
        return outcome.verdict in outcome.right
    cost = outcome.costs[outcome.verdict]
    rivals = [gain for kind, gain in outcome.gains.items() if kind != "none" and outcome.costs[kind] <= cost]
    return bool(outcome.gains[outcome.verdict] * cases.TIE >= max(rivals))


def explain() -> Iterator[str]:
    """How often the remedy of a verdict is the one that raises throughput most. The target is 90%."""
    with ProcessPoolExecutor() as processes:
        outcomes = list(processes.map(cases.outcome, _HELD_OUT))
    right = [each.verdict in each.right for each in outcomes]
    yield f"right: {_share(right)}"
    yield f"right without the 2% allowance for ties: {_share([each.verdict == each.right[0] for each in outcomes])}"
    yield f"no change with as few GPUs gains more: {_share(list(map(_gains_most, outcomes)))}"
    yield f"a naive reading of the same gauges is right: {_share([each.naive in each.right for each in outcomes])}"
    yield f"the planted kind would be right: {_share([each.planted in each.right for each in outcomes])}"
    yield from _confusion(outcomes)
    if statistics.fmean(right) < _TARGET:
        sys.exit(f"explain misses its target of {_TARGET:.0%}.")
