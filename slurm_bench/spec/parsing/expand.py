"""Turn a benchmark's variants, sweep and concurrencies into cases with no expression left."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from slurm_bench.contract.ids import whole_sizes_at
from slurm_bench.errors import FieldError, InputError, UnknownField, dotted
from slurm_bench.spec import sizes
from slurm_bench.spec.base import Spec, as_override, located, plain
from slurm_bench.spec.benchmark import POINT_FIELDS, Benchmark, Timeouts
from slurm_bench.spec.deployment import Aggregated, Disaggregated, parse_deployment
from slurm_bench.spec.load import Accuracy, PointLoad, streams_for_rate, with_window
from slurm_bench.spec.parsing import layouts, merge, overrides
from slurm_bench.spec.parsing.expressions import evaluate
from slurm_bench.spec.parsing.names import Names
from slurm_bench.spec.parsing.pasted import flag_name
from slurm_bench.spec.profile import Profile
from slurm_bench.spec.search import Search
from slurm_bench.spec.values import listed


@dataclass(frozen=True)
class Case:
    """One deployment under one concurrency."""

    variant: str | None
    deployment: Aggregated | Disaggregated
    load: PointLoad
    accuracy: Accuracy | None
    timeouts: Timeouts
    swept: dict[str, Any] = field(default_factory=dict)
    search: Search | None = None
    """With one, `load` is at its upper bound."""
    sizes: dict[str, str] = field(default_factory=dict)
    """For a search: the expressions of `requests` and `warmup`."""
    warnings: tuple[str, ...] = ()
    profile: Profile | None = None


def override(bench: Benchmark, settings: Mapping[str, Any]) -> Benchmark:
    """Apply the settings that concern the whole benchmark. `expand` applies those that concern a point."""
    general = {path: value for path, value in settings.items() if path.split(".")[0] not in POINT_FIELDS}
    if not general:
        return bench
    try:
        changed = bench.with_(general)
    except FieldError as error:
        raise InputError(f"--set: {error}") from None
    changed._source = replace(bench.source, named_later=changed.source.named_later)
    return changed


def explain(error: FieldError, bench: Benchmark, variant: str | None, settings: Mapping[str, Any]) -> InputError:
    """Point at whatever gave the wrong value: a `--set`, or a line of the recipe."""
    at = dotted(error.path).replace("_", "-") + "."
    for path in settings:
        given = path.replace("_", "-") + "."
        if at.startswith(given) or (given.startswith(at) and isinstance(error, UnknownField)):
            return InputError(f"--set {path}: {error}")
    return located(error, bench.source, variant)


def expand(bench: Benchmark, settings: Mapping[str, Any]) -> list[Case]:
    own = {path: as_override(value) for path, value in settings.items() if path.split(".")[0] in POINT_FIELDS}
    base = {name: plain(getattr(bench, name)) for name in POINT_FIELDS}
    outlines: list[tuple[str | None, dict[str, Any], dict[str, Any], list[Any]]] = []
    variants: list[tuple[str | None, Mapping[str, Any]]] = [*bench.variants.items()] or [(None, {})]
    variant, total = None, 0
    try:
        axes = overrides.sweep_under(bench.sweep, merge.apply(base, own), own)
        sweep = {path: _values(values, ("sweep", path)) for path, values in axes.items()}
        combinations = math.prod(map(len, sweep.values()))
        sizes.check_points(combinations * len(variants))
        sizes.check_sweep(sweep)
        for variant, changes in variants:
            varied = merge.apply(base, changes)
            if not any(path.startswith("load") for path in sweep):
                sizes.check_points(total + combinations * len(_concurrencies(merge.apply(varied, own))))
            for combination in itertools.product(*sweep.values()):
                swept = dict(zip(sweep, combination, strict=True))
                data = merge.apply(merge.apply(varied, _outer_first(swept)), own)
                concurrencies = _concurrencies(data)
                total += len(concurrencies)
                sizes.check_points(total)
                shown = {path: merge.without_marks(value, path.rpartition(".")[2]) for path, value in swept.items()}
                outlines.append((variant, shown, data, concurrencies))
        cases: list[Case] = []
        parsed: dict[str, Any] = {}
        servers, points = _Servers(), 0
        for variant, swept, data, concurrencies in outlines:
            for case in _cases(variant, swept, data, concurrencies, parsed):
                sizes.check_load(case.load)
                points += servers.points_of(case)
                sizes.check_points(points)
                cases.append(case)
        started = []
        for case in cases:
            variant = case.variant
            started += _on_each_start(case)
        variant = None
        _check_reach([*sweep, *own], cases)
        cases = _with_layouts(started)
    except FieldError as error:
        raise explain(error, bench, variant, own) from None
    return cases


class _Servers:
    """Counts the server starts that cases will become, without making them. Equal deployments are one object."""

    def __init__(self) -> None:
        self._tally = sizes.ServerTally()
        self._starts: dict[tuple[int, int | None], int] = {}
        self._layouts: dict[tuple[int, int | None], list[dict[str, int]]] = {}

    def points_of(self, case: Case) -> int:
        """The number of points that the case becomes. Raises if its servers bring the benchmark over a limit."""
        gpus = case.search.gpus if case.search else None
        key, starts = (id(case.deployment), gpus), 1 if case.load.start else case.load.starts
        if key not in self._layouts:
            self._layouts[key] = layouts.filling(case.deployment, gpus) if gpus else [{}]
        if (more := starts - self._starts.get(key, 0)) > 0:
            self._starts[key] = starts
            field = "load.starts" if starts > 1 else "sweep"
            for counts in self._layouts[key]:
                self._tally.add(case.deployment, counts, more, "search.gpus" if gpus else field)
        return starts * len(self._layouts[key])


def _on_each_start(case: Case) -> list[Case]:
    """Each server start of `load.starts` is planned as a point of its own, so that it can fail and be rerun alone."""
    load = case.load
    if load.start and (load.starts == 1 or load.start > load.starts):
        raise FieldError("load.start", "is filled in by the planner. For several server starts, write load.starts.")
    if load.starts == 1 or load.start:
        return [case]
    if case.search:
        fix = f"Remove it, and then rerun the search's answer with --set load.starts={load.starts}."
        raise FieldError("load.starts", f"cannot stand beside a search, which needs its servers to stay up. {fix}")
    if case.profile:
        raise FieldError("load.starts", "cannot stand beside a profile, which is taken once. Remove it.")
    first, *others = (replace(case, load=load.with_(start=start + 1)) for start in range(load.starts))
    return [first, *(replace(other, accuracy=None) for other in others)]


def _outer_first(swept: dict[str, Any]) -> dict[str, Any]:
    """A swept section must not replace a field of its own that is swept too."""
    return dict(sorted(swept.items(), key=lambda item: item[0].count(".")))


def _check_reach(paths: Iterable[str], cases: list[Case]) -> None:
    """A role's flag wins over the engine's, so setting the engine's may change nothing."""
    for path in paths:
        if found := re.fullmatch(r"deployment\.engine\.(args|env)\.([^.]+)", path):
            part, name = found[1], flag_name(found[2]) if found[1] == "args" else found[2]
            own = [getattr(role, part).get(name) for case in cases for role in case.deployment.roles.values()]
            if all(value is not None and not isinstance(value, Mapping) for value in own):
                instead = " and ".join(f"deployment.{role}.{part}.{name}" for role in cases[0].deployment.roles)
                raise FieldError(path, f"has no effect, as every role gives its own value. Set {instead}.")


def _values(given: list[Any], path: tuple[str, ...], names: Mapping[str, Any] | None = None) -> list[Any]:
    """A list in which `${{ range(...) }}` stands for its members."""
    values: list[Any] = []
    known = {} if names is None else names
    for item in given:
        spreads = isinstance(item, str) and (names is not None or "range(" in item)
        value = evaluate(item, known, path) if spreads else item
        values.extend(value if spreads and isinstance(value, list) else [value])
        sizes.check_points(len(values))
    if not values:
        raise FieldError(path, "has no values.")
    return values


def _search_of(data: dict[str, Any]) -> Search | None:
    return None if data.get("search") is None else Search.parse(data["search"], ("search",))


def _load_of(data: dict[str, Any]) -> Any:
    search, load = _search_of(data), data.get("load")
    return with_window(layouts.at_upper_bound(search, load) if search else load)


def _with_layouts(cases: list[Case]) -> list[Case]:
    """A deployment that cannot fill `search.gpus` is left out, if another can."""
    found: list[Case] = []
    unfilled: list[tuple[Case, FieldError]] = []
    filled: dict[tuple[int, str], Aggregated | Disaggregated] = {}
    for case in cases:
        if not case.search or not case.search.gpus:
            found.append(case)
            continue
        fillings = layouts.filling(case.deployment, case.search.gpus)
        if not fillings:
            unfilled.append((case, layouts.unfilled(case.deployment, case.search.gpus)))
        search = case.search.with_(gpus=None)
        for counts in fillings:
            if (key := (id(case.deployment), repr(counts))) not in filled:
                changes = {path.removeprefix("deployment."): count for path, count in counts.items()}
                filled[key] = case.deployment.with_(changes)
            found.append(replace(case, deployment=filled[key], swept=case.swept | counts, search=search))
    if unfilled and len(unfilled) == sum(bool(case.search and case.search.gpus) for case in cases):
        raise unfilled[0][1]
    warnings = tuple(f"{case.variant or 'A layout'} is left out: {error}" for case, error in unfilled)
    return [replace(found[0], warnings=warnings), *found[1:]] if warnings else found


def _default_concurrency(load: dict[str, Any], data: dict[str, Any]) -> int:
    """A load that is sent by the clock gets a cap that it should never reach."""
    if "concurrency" in load or not (load.get("rate") or load.get("trace")):
        return 1
    rate = evaluate(load.get("rate"), Names(data), ("load", "rate"))
    return streams_for_rate(PointLoad.parse({"rate": rate}, ("load",)).rate)


def _concurrencies(data: dict[str, Any]) -> list[Any]:
    load = _load_of(data)
    if not isinstance(load, dict):
        raise FieldError("load", "must be a mapping with isl, osl and concurrency.")
    given = listed(load.get("concurrency", _default_concurrency(load, data)))
    if not isinstance(given, list):
        raise FieldError("load.concurrency", "must be a number or a list of numbers.")
    return _values(given, ("load", "concurrency"), Names(data))


def _point_load(data: dict[str, Any], has_cap: bool) -> PointLoad:
    """The default length follows the concurrency, which says nothing of a whole load that gives only a rate."""
    load = PointLoad.parse(data, ("load",))
    if has_cap or not load.rate or load.window != "whole":
        return load
    lengths = whole_sizes_at(load.rate)
    if load.duration:
        del lengths["requests"]
    return PointLoad.parse({**lengths, **load.to_dict()}, ("load",))


def _cases(
    variant: str | None, swept: dict[str, Any], data: dict[str, Any], concurrencies: list[Any], parsed: dict[str, Any]
) -> Iterator[Case]:
    varies = {name: "${{" in repr(data.get(name)) for name in POINT_FIELDS}
    fixed: dict[str, Any] = {}
    search, load = _search_of(data), _load_of(data)

    def part(name: str, model: type[Spec] | None, names: Mapping[str, Any]) -> Any:
        """Equal parts are one object, which keeps a large sweep quick and small."""
        if name not in fixed or varies[name]:
            value = evaluate(data.get(name) or {}, names, (name,))
            key = name + json.dumps(value, default=repr)
            if key not in parsed:
                parsed[key] = model.parse(value, (name,)) if model else parse_deployment(value, (name,))
            fixed[name] = parsed[key]
        return fixed[name]

    for concurrency in concurrencies:
        given, names = {**load, "concurrency": [concurrency]}, Names(data, concurrency)
        if varies["load"]:
            given = evaluate(given, names, ("load",))
        yield Case(
            variant,
            part("deployment", None, names),
            _point_load(given, has_cap="concurrency" in load),
            None if data.get("accuracy") is None else part("accuracy", Accuracy, names),
            part("timeouts", Timeouts, names),
            swept,
            search,
            layouts.sizes(search, load, Names(data, search.bounds.min)) if search else {},
            profile=None if data.get("profile") is None else part("profile", Profile, names),
        )
