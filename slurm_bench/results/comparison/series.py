"""Choose the pairs of series that a comparison compares."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from slurm_bench import markup
from slurm_bench.errors import InputError, suggest
from slurm_bench.plan import labels
from slurm_bench.plan.points import matches
from slurm_bench.results import columns, frames
from slurm_bench.results.experiments import is_experiment, planned_label
from slurm_bench.results.result import Result, grouped, series_key
from slurm_bench.spec.workload import SERIES_AXES, Workload

_LAYOUT_PATHS = ("variant", "label", "gpus", *labels.LAYOUT)
"""The values of `--by` that themselves change the layout, so that the two series of a pair cannot share one."""


class Series(NamedTuple):
    name: str
    rows: Sequence[Result]

    @property
    def typical(self) -> Result:
        """A row that represents the series' settings: if possible, one that `rerun --set` has not changed."""
        return min(self.rows, key=lambda row: bool(row.changed))

    @property
    def layout(self) -> tuple[str, str]:
        return labels.describe_layout(self.typical.directory.deployments[self.typical.point.deployment_digest])


SeriesPair = tuple[Series, Series]
"""The series of side A, which is the baseline, and the series of side B."""


def choose_pairs(
    a: Sequence[Result], b: Sequence[Result] | None, variants: Sequence[str], by: str | None
) -> list[SeriesPair]:
    """Return the series pairs that the options of `compare` ask for. Raise `InputError` for invalid options."""
    if len(variants) not in (0, 2):
        raise InputError("Name two variants, or none.")
    if variants and by:
        raise InputError("--variants and --by each choose the two sides. Give one of them.")
    if variants:
        old, new = _find_by_name(variants[0], a), _find_by_name(variants[1], a if b is None else b)
        return list(product(old, new)) if len(old) == 1 or len(new) == 1 else _nearest_pairs(old, new)
    if by:
        return _pairs_by_setting([*a, *(b or ())], by)
    return _pairs_within_run(a) if b is None else _pairs_across_runs(a, b)


def baseline_rows(
    a: Sequence[Result], b: Sequence[Result] | None, variants: Sequence[str], by: str | None
) -> Sequence[Result]:
    """Return the rows of side A that a gate must account for, even if their series is in no pair."""
    if by:
        return next(iter(grouped([*a, *(b or ())], lambda row: columns.cell(row, by)).values()), [])
    return a if b is not None and not variants else ()


def _split(rows: Sequence[Result], with_run: bool = False) -> list[Series]:
    """Split rows into series. Their names include the run's with `with_run`, or if the rows are of several runs."""
    with_run = with_run or len({row.directory.path for row in rows}) > 1
    groups = grouped(rows, series_key).values()
    return [Series(f"{group[0].run} {group[0].label}" if with_run else group[0].label, group) for group in groups]


def _distance(a: Series, b: Series) -> int:
    """Count the settings in which two series differ. The variant's name counts as one."""
    settings = [
        {path: value for path, value in row.settings.items() if path not in SERIES_AXES} | {"variant": row.variant}
        for row in (a.typical, b.typical)
    ]
    return len(frames.differing(settings))


def _nearest_pairs(old: Sequence[Series], new: Sequence[Series], same_layout: bool = False) -> list[SeriesPair]:
    """Return the pairs in which each series is the other's nearest by `_distance`."""
    candidates = [(a, b, _distance(a, b)) for a, b in product(old, new) if not same_layout or a.layout == b.layout]
    least: dict[int, int] = {}
    for a, b, distance in candidates:
        least |= {id(series): min(distance, least.get(id(series), distance)) for series in (a, b)}
    return [(a, b) for a, b, distance in candidates if least[id(a)] == least[id(b)] == distance]


def _labels(series: Series) -> tuple[str, str]:
    """Return a series' label and its full label. Only the full one means the same in every run."""
    return series.typical.label, series.typical.membership.full_label


def _find_by_name(name: str, rows: Sequence[Result]) -> list[Series]:
    """Find series by their label, else by their long name, else by their variant, else by a glob on their labels."""
    candidates = _split(rows)
    for key in ("label", "series", "variant"):
        if named := [series for series in candidates if getattr(series.typical, key) == name]:
            return named
    if named := [series for series in candidates if any(matches(label, name) for label in _labels(series))]:
        return named
    words = (word for series in candidates for word in (series.typical.label, series.typical.variant) if word)
    raise InputError(f'There is no variant or label "{name}". {suggest(name, dict.fromkeys(words))}')


def _pairs_by_setting(rows: Sequence[Result], path: str) -> list[SeriesPair]:
    """Pair the series that have the first value of the setting `path` with the nearest series of each other value."""
    columns.check_name(rows, path, "path")
    sides = grouped(rows, lambda row: columns.cell(row, path))
    if len(sides) < 2:
        varying = [name for name in frames.differing([row.settings for row in rows]) if name.startswith("deployment")]
        hint = f"These differ: {markup.join_first(varying, 8)}." if varying else "No setting of the deployment differs."
        raise InputError(f"{path} is {next(iter(sides), 'not set')} at every point, so there is no old and new. {hint}")
    several_runs = len({row.directory.path for row in rows}) > 1
    old, *others = (_split(side, several_runs) for side in sides.values())
    pairs = [pair for new in others for pair in _nearest_pairs(old, new, same_layout=path not in _LAYOUT_PATHS)]
    return [(_with_setting(a, path), _with_setting(b, path)) if a.name == b.name else (a, b) for a, b in pairs]


def _with_setting(series: Series, path: str) -> Series:
    """Add the value of a setting to the series' name."""
    return Series(f"{series.name} {labels.words({path: columns.get_value(series.typical, path)})[0]}", series.rows)


def _original_of(series: Series, among: Sequence[Series]) -> Series | None:
    """Return the series of which `rerun --set` made this one, if there is one and they share a workload."""
    if not is_experiment(copy := series.typical):
        return None
    origin = copy.directory.path, planned_label(copy)
    original = next((each for each in among if (each.typical.directory.path, each.typical.label) == origin), None)
    if original is None:
        return None
    old, new = (
        {row.workload().without("model", "window", "fakes") for row in side.rows} for side in (original, series)
    )
    return original if old & new else None


def _pairs_within_run(rows: Sequence[Result]) -> list[SeriesPair]:
    """Pair each experiment with its original, and each other series with the first that shares a workload with it.

    The first series that fakes its output is paired with the first real one, which shows what the fake changes.
    """
    all_series = _split(rows)
    first_with: dict[Workload, Series] = {}
    pairs = []
    for series in all_series:
        exact = dict.fromkeys(row.workload().without("model", "window") for row in series.rows)
        workloads = [*exact, *(workload.without("fakes") for workload in exact)]
        first = next((first_with[workload] for workload in workloads if workload in first_with), None)
        if baseline := _original_of(series, all_series) or first:
            pairs.append((baseline, series))
        for workload in workloads:
            first_with.setdefault(workload, series)
    return pairs or [(all_series[0], other) for other in all_series[1:]]


def _pairs_across_runs(a: Sequence[Result], b: Sequence[Result]) -> list[SeriesPair]:
    """Pair each series with the one of the same name in the other run. If none has one, pair all with all."""
    olds, news = _split(a, with_run=True), _split(b, with_run=True)
    pairs = []
    for old in olds:
        related = [new for new in news if new.typical.series == old.typical.series]
        related = related or [new for new in news if new.typical.membership.series == old.typical.membership.series]
        same_label = [new for new in related or news if _labels(new)[-1] == _labels(old)[-1]]
        pairs += [(old, new) for new in same_label or related]
    return [(_with_engine(old, new), _with_engine(new, old)) for old, new in pairs or product(olds, news)]


def _with_engine(series: Series, other: Series) -> Series:
    """Add the engine to the series' name if `other` has another. A label distinguishes series only within one run."""
    engine = series.typical.engine
    if engine == other.typical.engine or engine in series.name:
        return series
    return Series(f"{series.name} {engine}", series.rows)
