"""Which series a comparison holds against which."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from slurm_bench import markup
from slurm_bench.errors import InputError, suggest
from slurm_bench.plan import labels
from slurm_bench.plan.points import matches
from slurm_bench.results import columns, frames
from slurm_bench.results.result import Result, grouped
from slurm_bench.spec.workload import ALONG_A_SERIES, Workload

_OF_THE_LAYOUT = ("variant", "label", "gpus", *labels.LAYOUT)


class Series(NamedTuple):
    name: str
    rows: Sequence[Result]

    @property
    def typical(self) -> Result:
        """A row with the series' own settings."""
        return min(self.rows, key=lambda row: bool(row.changed))

    @property
    def layout(self) -> tuple[str, str]:
        return labels.layout_of(self.typical.directory.deployments[self.typical.point.deployment_digest])


SeriesPair = tuple[Series, Series]


def _series(rows: Sequence[Result], with_run: bool = False) -> list[Series]:
    with_run = with_run or len({row.directory.path for row in rows}) > 1
    groups = grouped(rows, lambda row: (row.directory.path, row.label)).values()
    return [Series(f"{own[0].run} {own[0].label}" if with_run else own[0].label, own) for own in groups]


def _distance(a: Series, b: Series) -> int:
    deployments = [
        {path: value for path, value in arm.typical.settings.items() if path not in ALONG_A_SERIES} for arm in (a, b)
    ]
    return len(frames.differing(deployments)) + int(a.typical.variant != b.typical.variant)


def _nearest(first: Sequence[Series], second: Sequence[Series], same_layout: bool = False) -> list[SeriesPair]:
    """The pairs in which each is the other's likeliest partner."""
    candidates = [(a, b) for a in first for b in second if not same_layout or a.layout == b.layout]
    distances = [_distance(*duel) for duel in candidates]
    least: dict[int, int] = {}
    for duel, distance in zip(candidates, distances, strict=True):
        least |= {id(arm): min(distance, least.get(id(arm), distance)) for arm in duel}
    pairs = zip(candidates, distances, strict=True)
    return [duel for duel, distance in pairs if all(least[id(arm)] == distance for arm in duel)]


def _called(name: str, series: Sequence[Series]) -> list[Series]:
    """By label, by the long name of a series, by variant, or else by a glob on labels."""
    for key in ("label", "series", "variant"):
        if found := [arm for arm in series if getattr(arm.typical, key) == name]:
            return found
    if found := [arm for arm in series if matches(arm.typical.label, name)]:
        return found
    known = dict.fromkeys(word for arm in series for word in (arm.typical.label, arm.typical.variant) if word)
    raise InputError(f'There is no variant or label "{name}". {suggest(name, known)}')


def named(a: Sequence[Result], b: Sequence[Result] | None, names: Sequence[str]) -> list[SeriesPair]:
    first, second = _called(names[0], _series(a)), _called(names[1], _series(a if b is None else b))
    if len(first) == len(second) == 1:
        return [(first[0], second[0])]
    return (
        [(one, other) for one in first for other in second]
        if 1 in map(len, (first, second))
        else _nearest(first, second)
    )


def old_side(rows: Sequence[Result], path: str) -> list[Result]:
    """The rows that have the first value at `path`."""
    return next(iter(grouped(rows, lambda row: columns.cell(row, path)).values()), [])


def by_path(rows: Sequence[Result], path: str) -> list[SeriesPair]:
    """The first value at `path` is the old one, and every other is held against it."""
    columns.check_name(rows, path, "path")
    sides = grouped(rows, lambda row: columns.cell(row, path))
    if len(sides) < 2:
        varying = [name for name in frames.differing([row.settings for row in rows]) if name.startswith("deployment")]
        hint = f"These differ: {markup.some(varying, 8)}." if varying else "No setting of the deployment differs."
        raise InputError(f"{path} is {next(iter(sides), 'not set')} at every point, so there is no old and new. {hint}")
    several_runs = len({row.directory.path for row in rows}) > 1
    old, *others = (_series(own, several_runs) for own in sides.values())
    duels = [duel for new in others for duel in _nearest(old, new, same_layout=path not in _OF_THE_LAYOUT)]
    return [_told_apart(duel, path) for duel in duels]


def _told_apart(duel: SeriesPair, path: str) -> SeriesPair:
    if duel[0].name != duel[1].name:
        return duel
    a, b = (
        Series(f"{arm.name} {labels.words({path: columns.value_of(arm.typical, path)})[0]}", arm.rows) for arm in duel
    )
    return a, b


def against_the_first(rows: Sequence[Result]) -> list[SeriesPair]:
    """Each series against the first that shares a workload with it.

    The first series that fakes its output is held against the first real one, which shows what the fake changes.
    """
    series = _series(rows)
    first_of: dict[Workload, Series] = {}
    duels = []
    for arm in series:
        exact = dict.fromkeys(row.workload().without("model", "window") for row in arm.rows)
        workloads = [*exact, *(workload.without("fakes") for workload in exact)]
        if first := next((first_of[workload] for workload in workloads if workload in first_of), None):
            duels.append((first, arm))
        for workload in workloads:
            first_of.setdefault(workload, arm)
    return duels or [(series[0], other) for other in series[1:]]


def across(a: Sequence[Result], b: Sequence[Result]) -> list[SeriesPair]:
    """Each series against its namesake in the other run. Where none has one, all against all."""
    first, second = _series(a, with_run=True), _series(b, with_run=True)
    duels = []
    for one in first:
        kin = [other for other in second if other.typical.series == one.typical.series]
        kin = kin or [other for other in second if other.typical.membership.series == one.typical.membership.series]
        alike = [other for other in kin or second if other.typical.label == one.typical.label]
        duels += [(one, other) for other in alike or kin]
    return list(map(_with_engines, duels or [(one, other) for one in first for other in second]))


def _with_engines(duel: SeriesPair) -> SeriesPair:
    """A label tells series apart only within its run, so two runs' series are also named by their engines."""
    if duel[0].typical.engine == duel[1].typical.engine:
        return duel
    a, b = (
        arm if arm.typical.engine in arm.name else Series(f"{arm.name} {arm.typical.engine}", arm.rows) for arm in duel
    )
    return a, b
