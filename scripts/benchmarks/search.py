"""The search beside bisecting and a fixed list of concurrencies, in virtual time, on held-out curves."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.results import Metrics
from tests.helpers.search import cases, curves, virtual
from tests.helpers.search.cases import Case, Measured

SERVER_START_S = 330
_DRAWS = 4
"""How many cases of each kind are drawn from each curve."""
_CONTESTS = 3
_SHORT = 0.95


class Outcome(NamedTuple):
    """How one method did on one case."""

    seconds: float
    share: float
    """The answer's true throughput as a share of the best within the limit, or 0 if there is no answer."""
    excess: float
    """The share by which the answer's true latency is over the limit."""


def _outcome(case: Case, level: int | None, seconds: float) -> Outcome:
    if not level:
        return Outcome(seconds, 0, 0)
    return Outcome(seconds, case.requests_per_s(level) / case.requests_per_s(case.best()), case.excess(level))


def _searched(case: Case) -> Outcome:
    job = virtual.Job(case.point, case.server(), seed=case.seed).run()
    answer = job.answer()
    return _outcome(case, answer.level if answer else None, job.seconds)


def _bisected(case: Case) -> Outcome:
    return _outcome(case, *virtual.bisected(case.point, case.server(), Condition(case.where)))


@cache
def _fixed_list(measured: Measured) -> tuple[dict[int, Metrics], float]:
    """The figures and the time of ordinary points at the concurrencies at which the curve was really measured."""
    point = virtual.planned({"where": f"{cases.TPOT} <= 1"}, isl=measured.isl, osl=measured.osl)
    server, now, figures = virtual.Replayed(measured.curve), virtual.EPOCH, {}
    for level in measured.levels:
        sent = virtual.ordinary(point, server, level, now=now)
        now, figures[level] = sent.now, sent.figures
    return figures, now - virtual.EPOCH


def _listed(case: Case) -> Outcome:
    figures, seconds = _fixed_list(case.measured)
    within = [level for level in figures if Condition(case.where).holds(figures[level])]
    return _outcome(case, max(within, default=None), seconds)


def _quality(outcomes: Sequence[Outcome]) -> str:
    over = [one.excess for one in outcomes if one.excess > 0]
    short, unmet = sum(0 < one.share < _SHORT for one in outcomes), sum(not one.share for one in outcomes)
    return (
        f"of {len(outcomes)}, {len(over)} ({len(over) / len(outcomes):.1%}) are over the limit, by at most "
        f"{max(over, default=0):.1%}; {short} ({short / len(outcomes):.1%}) are over 5% short; {unmet} wrongly have no "
        f"answer; the mean is {statistics.fmean(one.share for one in outcomes):.1%} of the best"
    )


def _time(ours: Sequence[Outcome], theirs: Sequence[Outcome]) -> str:
    """The search's share of the baseline's time. The mean is high wherever a baseline gives up at its first point."""

    def share(start_s: float) -> str:
        shares = [(start_s + own.seconds) / (start_s + other.seconds) for own, other in zip(ours, theirs, strict=True)]
        return f"1/{1 / statistics.fmean(shares):.1f} (median 1/{1 / statistics.median(shares):.1f})"

    return f"{share(0)} of its time, and {share(SERVER_START_S)} with the start on both sides"


def _beside_baselines(drawn: Sequence[Case]) -> Iterator[str]:
    methods = {"the search": _searched, "bisecting": _bisected, "the fixed list": _listed}
    outcomes = {name: {case: method(case) for case in drawn} for name, method in methods.items()}
    groups = {kind: [case for case in drawn if case.kind == kind] for kind in cases.AS_MEASURED}
    for title, group in {**groups, "Measured, both": list(drawn)}.items():
        ours, *baselines = ([by_case[case] for case in group] for by_case in outcomes.values())
        yield f"{title}: {_quality(ours)}; the median takes {statistics.median(one.seconds for one in ours):.0f} s"
        for name, theirs in zip(list(methods)[1:], baselines, strict=True):
            yield f"  beside {name}: {_time(ours, theirs)}"
            yield f"    {name} itself: {_quality(theirs)}"


def _contest(case: Case) -> tuple[float, float, float, bool]:
    """Eight layouts, from 0.3 to 1 times the best one's concurrency: alone, side by side, and one after another."""
    shares = [0.3 + 0.1 * ((3 * at + case.seed) % 8) for at in range(8)]

    def jobs() -> list[virtual.Job]:
        scaled = [curves.scaled(case.curve, share) for share in shares]
        return [virtual.Job(case.point, virtual.Replayed(curve, seed=at)) for at, curve in enumerate(scaled)]

    alone, together, in_turn = [job.run() for job in jobs()], virtual.race(jobs()), jobs()
    for at, job in enumerate(in_turn):
        job.run([earlier.published() for earlier in in_turn[:at]])
    is_found = all(each[shares.index(max(shares))].answer() for each in (together, in_turn))
    alone_s, together_s, in_turn_s = (sum(job.seconds for job in each) for each in (alone, together, in_turn))
    return alone_s, together_s, in_turn_s, is_found


def _layouts(kind: str, drawn: Sequence[Case]) -> str:
    of_kind = [case for case in drawn if case.kind == kind]
    spread = of_kind[:: len(of_kind) // _CONTESTS][:_CONTESTS]
    alone_s, together_s, in_turn_s, found = map(sum, zip(*map(_contest, spread), strict=True))
    return (
        f"8 layouts, {kind}: {together_s / alone_s:.2f} of the time of each alone side by side, and "
        f"{in_turn_s / alone_s:.2f} in turn; the best was found in {found} of {len(spread)}"
    )


def report(measured: Sequence[Measured], draws: int = _DRAWS) -> Iterator[str]:
    """The figures for these curves. While changing the strategy, call it with the tuning part."""
    drawn = [case for one in measured for case in cases.cases_of(one, draws)]
    yield f"{len(measured)} curves, and a server start of {SERVER_START_S} s"
    yield from _beside_baselines([case for case in drawn if case.kind in cases.AS_MEASURED])
    for kind in cases.MADE_UP:
        yield f"{kind}: {_quality([_searched(case) for case in drawn if case.kind == kind])}"
    for kind in cases.AS_MEASURED:
        yield _layouts(kind, drawn)


def search() -> Iterator[str]:
    """Virtual time to the most throughput within a limit, and how good the answers are, on the held-out curves."""
    return report([one for one in cases.measured_curves() if one.is_held_out])
