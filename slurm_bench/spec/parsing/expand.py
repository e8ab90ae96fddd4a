"""Expand a benchmark's variants, sweep and concurrencies into cases, and evaluate all of their expressions."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from slurm_bench.contract.ids import default_counts_at_rate
from slurm_bench.errors import FieldError, FieldPath, InputError, UnknownField, dotted
from slurm_bench.spec import sizes
from slurm_bench.spec.base import as_override, to_plain, with_location
from slurm_bench.spec.benchmark import POINT_FIELDS, Benchmark, Timeouts
from slurm_bench.spec.deployment import Aggregated, Disaggregated, parse_deployment
from slurm_bench.spec.load import LENGTH_SETTINGS, Accuracy, PointLoad, default_concurrency_cap, default_window
from slurm_bench.spec.parsing import layouts, merge, overrides, quantities
from slurm_bench.spec.parsing.expressions import evaluate
from slurm_bench.spec.parsing.names import ExpressionValues
from slurm_bench.spec.parsing.pasted_flags import flag_name
from slurm_bench.spec.profile import Profile
from slurm_bench.spec.search import Search


@dataclass(frozen=True)
class Case:
    """One deployment under one load. The planner turns a case into a point or a search."""

    variant: str | None
    deployment: Aggregated | Disaggregated
    load: PointLoad
    accuracy: Accuracy | None
    timeouts: Timeouts
    swept: dict[str, Any] = field(default_factory=dict)
    """The value of each swept setting in this case, keyed by its dotted path."""
    search: Search | None = None
    """The search, if the case is one. `load` is then the load at the search's upper bound."""
    sizes: dict[str, str] = field(default_factory=dict)
    """For a search: the expressions for `requests` and `warmup`, which the job evaluates at each concurrency."""
    left_out: tuple[tuple[str | None, str], ...] = ()
    """In the first case only: the variant of each layout that cannot fill `search.gpus`, and a warning about it."""
    profile: Profile | None = None


def override(bench: Benchmark, settings: Mapping[str, Any]) -> Benchmark:
    """Apply the `--set` settings that concern the whole benchmark. `expand` applies those that concern a point."""
    general = {path: value for path, value in settings.items() if path.split(".")[0] not in POINT_FIELDS}
    if not general:
        return bench
    try:
        changed = bench.with_(general)
    except FieldError as error:
        raise InputError(f"--set: {error}") from None
    changed._source = replace(bench.source, named_later=changed.source.named_later)
    return changed


def with_origin(error: FieldError, bench: Benchmark, variant: str | None, settings: Mapping[str, Any]) -> InputError:
    """Return the error with the origin of the wrong value in front: a `--set` option, or a line of the recipe."""
    at = dotted(error.path).replace("_", "-") + "."
    axes = [path for path, values in settings.items() if path.startswith("sweep.") and values is not None]
    for path in [*(path for path in settings if not path.startswith("sweep")), *axes]:
        given = path.removeprefix("sweep.").replace("_", "-") + "."
        if at.startswith(given) or (given.startswith(at) and isinstance(error, UnknownField)):
            return InputError(f"--set {path}: {error}")
    return with_location(error, bench.source, variant)


def expand(bench: Benchmark, settings: Mapping[str, Any]) -> list[Case]:
    """Return the cases of a benchmark, with the `--set` settings that concern a point applied.

    All combinations are counted before any is parsed, so that an oversized benchmark is refused quickly. Raises
    `InputError`, which names the recipe's line or the `--set` option.
    """
    overridden = {path: as_override(value) for path, value in settings.items() if path.split(".")[0] in POINT_FIELDS}
    base = {name: to_plain(getattr(bench, name)) for name in POINT_FIELDS}
    combined: list[tuple[str | None, dict[str, Any], dict[str, Any], list[Any]]] = []
    variants: list[tuple[str | None, Mapping[str, Any]]] = [*bench.variants.items()] or [(None, {})]
    variant, total = None, 0  # `variant` is the one being expanded, which an error names.
    try:
        axes = overrides.override_sweep(bench.sweep, merge.apply(base, overridden), overridden)
        sweep = {path: _expand_ranges(values, ("sweep", path)) for path, values in axes.items()}
        combinations = math.prod(map(len, sweep.values()))
        sizes.check_points(combinations * len(variants))
        sizes.check_sweep(sweep)
        for variant, changes in variants:
            varied = merge.apply(base, changes)
            if not any(path.startswith("load") for path in sweep):
                sizes.check_points(total + combinations * len(_concurrencies(merge.apply(varied, overridden))))
            for combination in itertools.product(*sweep.values()):
                swept = dict(zip(sweep, combination, strict=True))
                data = merge.apply(merge.apply(varied, _outer_first(swept)), overridden)
                concurrencies = _concurrencies(data)
                total += len(concurrencies)
                sizes.check_points(total)
                shown = {path: _as_shown(path, value) for path, value in swept.items()}
                combined.append((variant, shown, data, concurrencies))
        cases: list[Case] = []
        parsed: dict[str, Any] = {}
        counter, points = _ServerCounter(), 0
        for variant, swept, data, concurrencies in combined:
            for case in _one_per_concurrency(variant, swept, data, concurrencies, parsed):
                sizes.check_load(case.load)
                points += counter.add(case)
                sizes.check_points(points)
                cases.append(case)
        per_start = []
        for case in cases:
            variant = case.variant
            per_start += _one_per_start(case)
        variant = None
        _refuse_ineffective_paths([*sweep, *overridden], cases)
        return _one_per_layout(per_start)
    except FieldError as error:
        raise with_origin(error, bench, variant, settings) from None


class _ServerCounter:
    """Counts the server starts that cases will need, without creating them.

    Deployments are keyed by `id`, because equal deployments are parsed into one object.
    """

    def __init__(self) -> None:
        self._tally = sizes.ServerTally()
        self._starts: dict[tuple[int, int | None], int] = {}
        self._layouts: dict[tuple[int, int | None], list[dict[str, int]]] = {}

    def add(self, case: Case) -> int:
        """Count a case's servers, and return how many points the case becomes. Raises if a limit is exceeded."""
        gpus = case.search.gpus if case.search else None
        key, starts = (id(case.deployment), gpus), 1 if case.load.start else case.load.starts
        if key not in self._layouts:
            self._layouts[key] = layouts.worker_counts_filling(case.deployment, gpus) if gpus else [{}]
        if (new_starts := starts - self._starts.get(key, 0)) > 0:
            self._starts[key] = starts
            field = "load.starts" if starts > 1 else "sweep"
            for counts in self._layouts[key]:
                self._tally.add(case.deployment, counts, new_starts, "search.gpus" if gpus else field)
        return starts * len(self._layouts[key])


def _one_per_start(case: Case) -> list[Case]:
    """Return a case for each of `load.starts`, so that each start can fail and be rerun separately.

    Only the first start runs the accuracy check.
    """
    load = case.load
    if load.start and (load.starts == 1 or load.start > load.starts):
        raise FieldError("load.start", "is filled in by the planner. For several server starts, write load.starts.")
    if load.starts == 1 or load.start:
        return [case]
    if case.search:
        fix = f"Remove it, and then rerun the search's answer with --set load.starts={load.starts}."
        raise FieldError("load.starts", f"cannot be combined with a search, which needs its servers to stay up. {fix}")
    if case.profile:
        raise FieldError("load.starts", "cannot be combined with a profile, which is taken once. Remove it.")
    first, *others = (replace(case, load=load.with_(start=start + 1)) for start in range(load.starts))
    return [first, *(replace(other, accuracy=None) for other in others)]


def _as_shown(path: str, value: Any) -> Any:
    """Return a swept value as labels and results show it. A length is a number there, however it was written."""
    name = path.rpartition(".")[2]
    return quantities.tokens(value) if path in LENGTH_SETTINGS else merge.without_marks(value, name)


def _outer_first(swept: dict[str, Any]) -> dict[str, Any]:
    """Sort swept settings by depth, so that a swept section does not overwrite a swept field inside it."""
    return dict(sorted(swept.items(), key=lambda item: item[0].count(".")))


def _refuse_ineffective_paths(paths: Iterable[str], cases: list[Case]) -> None:
    """Refuse a swept or `--set` flag or variable of the engine if every role overrides it."""
    for path in paths:
        if match := re.fullmatch(r"deployment\.engine\.(args|env)\.([^.]+)", path):
            part = match[1]
            name = flag_name(match[2]) if part == "args" else match[2]
            role_values = [getattr(role, part).get(name) for case in cases for role in case.deployment.roles.values()]
            if all(value is not None and not isinstance(value, Mapping) for value in role_values):
                instead = " and ".join(f"deployment.{role}.{part}.{name}" for role in cases[0].deployment.roles)
                raise FieldError(path, f"has no effect, as every role gives its own value. Set {instead}.")


def _expand_ranges(given: list[Any], path: tuple[str, ...], names: Mapping[str, Any] | None = None) -> list[Any]:
    """Return a list of values in which each `${{ range(...) }}` is replaced by its members.

    Other expressions are evaluated only if `names` is given.
    """
    values: list[Any] = []
    for item in given:
        is_evaluated = isinstance(item, str) and (names is not None or "range(" in item)
        value = evaluate(item, names or {}, path) if is_evaluated else item
        values.extend(value if is_evaluated and isinstance(value, list) else [value])
        sizes.check_points(len(values))
    if not values:
        raise FieldError(path, "has no values.")
    return values


def _search_and_load(data: dict[str, Any]) -> tuple[Search | None, dict[str, Any]]:
    """Return the search, if any, and the load as plain data with its window filled in."""
    search = None if data.get("search") is None else Search.parse(data["search"], ("search",))
    load = layouts.load_at_upper_bound(search, data.get("load")) if search else data.get("load")
    if not isinstance(load, dict):
        raise FieldError("load", "must be a mapping with isl, osl and concurrency.")
    return search, {"window": default_window(load), **load}


def _one_per_layout(cases: list[Case]) -> list[Case]:
    """Replace each case that has `search.gpus` with a case for each set of worker counts that fills those GPUs.

    A deployment that cannot fill them is dropped with a warning. If no deployment can, that is an error.
    """
    expanded: list[Case] = []
    unfilled: list[tuple[Case, FieldError]] = []
    filled: dict[tuple[int, str], Aggregated | Disaggregated] = {}
    for case in cases:
        if not case.search or not case.search.gpus:
            expanded.append(case)
            continue
        count_options = layouts.worker_counts_filling(case.deployment, case.search.gpus)
        if not count_options:
            unfilled.append((case, layouts.unfillable_error(case.deployment, case.search.gpus)))
        search = case.search.with_(gpus=None)
        for counts in count_options:
            if (key := (id(case.deployment), repr(counts))) not in filled:
                changes = {path.removeprefix("deployment."): count for path, count in counts.items()}
                filled[key] = case.deployment.with_(changes)
            expanded.append(replace(case, deployment=filled[key], swept=case.swept | counts, search=search))
    if unfilled and len(unfilled) == sum(bool(case.search and case.search.gpus) for case in cases):
        raise unfilled[0][1]
    left_out = tuple((case.variant, f"{case.variant or 'A layout'} is left out: {error}") for case, error in unfilled)
    return [replace(expanded[0], left_out=left_out), *expanded[1:]] if left_out else expanded


def _default_concurrency(load: dict[str, Any], data: dict[str, Any]) -> int:
    """Return 1 for a closed-loop load, and for an open-loop load a cap that it should never reach."""
    if "concurrency" in load or not (load.get("rate") or load.get("trace")):
        return 1
    rate = evaluate(load.get("rate"), ExpressionValues(data), ("load", "rate"))
    return default_concurrency_cap(PointLoad.parse({"rate": rate}, ("load",)).rate)


def _concurrencies(data: dict[str, Any]) -> list[Any]:
    _, load = _search_and_load(data)
    given = layouts.listed_concurrencies(load.get("concurrency", _default_concurrency(load, data)))
    return _expand_ranges(given, ("load", "concurrency"), ExpressionValues(data))


def _parse_point_load(data: dict[str, Any], has_cap: bool) -> PointLoad:
    """Parse the load of one point. `has_cap` says whether the user gave a concurrency.

    The default numbers of requests follow the concurrency. That is meaningless for a whole-window load with only a
    rate, so such a load gets numbers that follow its rate.
    """
    load = PointLoad.parse(data, ("load",))
    if has_cap or not load.rate or load.window != "whole":
        return load
    lengths = default_counts_at_rate(load.rate)
    if load.duration:
        del lengths["requests"]
    return PointLoad.parse({**lengths, **load.to_dict()}, ("load",))


def _one_per_concurrency(
    variant: str | None, swept: dict[str, Any], data: dict[str, Any], concurrencies: list[Any], parsed: dict[str, Any]
) -> Iterator[Case]:
    """Yield the cases of one combination of a variant and sweep values, whose merged recipe is `data`.

    `parsed` caches the parsed sections across all calls.
    """
    has_expression = {name: "${{" in repr(data.get(name)) for name in POINT_FIELDS}
    latest: dict[str, Any] = {}
    search, load = _search_and_load(data)

    def section(name: str, parse: Callable[[Any, FieldPath], Any], names: Mapping[str, Any]) -> Any:
        """Evaluate and parse a section. Equal sections share one object, which saves time and memory in a sweep."""
        if name not in latest or has_expression[name]:
            value = evaluate(data.get(name) or {}, names, (name,))
            key = name + json.dumps(value, default=repr)
            if key not in parsed:
                parsed[key] = parse(value, (name,))
            latest[name] = parsed[key]
        return latest[name]

    for concurrency in concurrencies:
        given, names = {**load, "concurrency": [concurrency]}, ExpressionValues(data, concurrency)
        if has_expression["load"]:
            given = evaluate(given, names, ("load",))
        yield Case(
            variant,
            section("deployment", parse_deployment, names),
            _parse_point_load(given, has_cap="concurrency" in load),
            None if data.get("accuracy") is None else section("accuracy", Accuracy.parse, names),
            section("timeouts", Timeouts.parse, names),
            swept,
            search,
            layouts.size_expressions(search, load, ExpressionValues(data, search.bounds.min)) if search else {},
            profile=None if data.get("profile") is None else section("profile", Profile.parse, names),
        )
