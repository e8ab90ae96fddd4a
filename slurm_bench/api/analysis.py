"""This module defines `sb.compare`, `sb.history`, `sb.report` and `sb.diff`, which analyse one or several runs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slurm_bench import shipped
from slurm_bench.api.run import Run, log
from slurm_bench.common import files
from slurm_bench.contract.ids import stored_concurrency
from slurm_bench.contract.paths import MANIFEST
from slurm_bench.errors import InputError
from slurm_bench.results import frames
from slurm_bench.results.columns import Names
from slurm_bench.results.comparison import compare as comparing
from slurm_bench.results.comparison.iso import At
from slurm_bench.results.history import history as over_time
from slurm_bench.results.reading import earlier_runs
from slurm_bench.results.result import Result
from slurm_bench.results.table import Results
from slurm_bench.run.store import fingerprint, index, outputs
from slurm_bench.run.store.attempts import AttemptReader, best_attempt
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.submitting import api_key, secrets
from slurm_bench.spec.base import canonical
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.parsing.expand import expand
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.secrets import SecretCollector

AnyRun = Run | str | Path
"""A `Run`, a run directory, a run's name, or a benchmark's name for its newest run."""

_OPTIONAL_SPECS = ("accuracy", "timeouts", "search", "profile")


def compare(
    a: AnyRun | Results,
    b: AnyRun | Results | None = None,
    *,
    variants: Sequence[str] = (),
    metric: str | None = None,
    include_invalid: bool = False,
    by: str | None = None,
    at: At = (),
    fail_on: str | float | None = None,
) -> comparing.Comparison:
    """Compare two runs, or the series of one run, at each load that both sides have.

    Args:
        a: The baseline: a run, its directory or name, or its results.
        b: The run to compare with `a`. Without it, each series of `a` is compared with the first.
        variants: The names or labels of the two series to compare.
        metric: The metric to compare. The default is total throughput per GPU.
        include_invalid: Whether points that failed a validity check are compared too.
        by: The dotted path of a swept setting. Each layout's first value of it is compared with its other values.
        at: Also compare the sides at an equal interactivity or latency. It is `"METRIC=VALUE"`, a list of such texts,
            or a mapping from metric to value.
        fail_on: A percentage, such as `"3%"`. Larger losses are listed in the comparison's `regressions`.

    Returns:
        The comparison, with each change and its noise.

    Raises:
        InputError: A run or a metric is unknown, both `variants` and `by` are given, or only one side is a rehearsal.

    Example:
        sb.compare(run, by="deployment.engine.image", at="interactivity_p90_tokens_per_s=50", fail_on="3%")
    """

    def rows(run: AnyRun | Results) -> Results:
        return run if isinstance(run, Results) else Run.open(run).results()

    first, second = rows(a), None if b is None else rows(b)
    earlier = earlier_runs(second or first)
    return comparing.compare(first, second, variants, metric, include_invalid, by, at, fail_on, earlier)


def _open_runs(name: str | Path) -> list[Run]:
    """Open a benchmark's runs that have points, newest first. Runs of `doctor` and `prefetch` have none.

    A damaged run is left out with a warning. Raises `InputError` if no run is left.
    """
    runs: dict[str, Run] = {}
    for path in index.find_benchmark_runs(name):
        try:
            if (run := Run.open(path)).directory.work:
                runs.setdefault(run.directory.manifest.uid, run)
        except InputError as error:
            log.warning("Left out: %s", error)
    if not runs:
        raise InputError(f"{name} has no run with points that can be read.")
    return list(runs.values())


def history(name: str | Path, metric: str | None = None) -> over_time.History:
    """Return a benchmark's results over time, with the change points: the first run of each lasting change.

    Args:
        name: A benchmark's name, one of its runs, or a folder that holds its runs.
        metric: The metric to follow. The default is total throughput per GPU.

    Returns:
        The history. Rehearsals are included only if there is no real run.

    Raises:
        InputError: `name` leads to no readable run with points, or the metric is unknown or was not measured.

    Example:
        sb.history("nightly", metric="ttft_p90_ms").plot()
    """
    runs = _open_runs(name)
    return over_time.history(runs[0].directory.manifest.benchmark, [(r.directory, r.results()) for r in runs], metric)


def report(
    run: AnyRun | Sequence[AnyRun],
    *more: AnyRun,
    out: str | Path | None = None,
    format: str | None = None,
    columns: Names | None = None,
    history: bool = False,
    where: str | None = None,
    at: At = (),
    price: float | None = None,
) -> Path:
    """Write a report of one or more runs.

    Args:
        run: A run, its directory or name, or a list of runs such as `cluster.submit` returns for several benchmarks.
        *more: Further runs, which are compared with the first.
        out: The file or folder to write to. The default is the first run's directory.
        format: `html` or `md`. The default is `md` if `out` ends in .md, and otherwise `html`. The charts of a Markdown
            report are PNG files beside it. If `out` ends in .png, only the charts are written.
        columns: The columns of the results table, as a list or as text with commas.
        history: Whether to report on all runs of the benchmark that `run` names, as `sb.history` finds them. By default
            such a report goes into the newest run's directory.
        where: A condition, such as an SLO. Only the points that meet it are kept.
        at: Rank the series at an equal interactivity or latency, given as for `sb.compare`.
        price: The price in dollars per GPU-hour at which costs are computed, in place of the cluster's.

    Returns:
        The path of the report.

    Raises:
        InputError: A run is unknown, `where`, `at` or `price` can give nothing, `history` is given with several runs,
            or `out` cannot be written or is one of a run's own records.

    Example:
        sb.report(run, out="dsr1.md", where="ttft_p90_ms <= 2000", at="tpot_p90_ms=25", price=2.5)
    """
    from slurm_bench.results.report import build, render  # Only a report needs jinja2.

    given = [run, *more] if isinstance(run, str) or not isinstance(run, Sequence) else [*run, *more]
    if not given:
        raise InputError("The list of runs is empty. Give at least one run to report on.")
    if history and len(given) > 1:
        raise InputError("A history is of one benchmark. Give one name or folder.")
    name = given[0].path if isinstance(given[0], Run) else given[0]
    runs = _open_runs(name) if history else [Run.open(each) for each in given]
    path = Path(out).expanduser() if out else runs[0].path
    form = render.choose_format(path, format)
    is_in_run = (path / MANIFEST).exists()
    if path.is_dir():
        path = outputs.report_path(path, form) if is_in_run else path / f"report.{form}"
    else:
        outputs.refuse_to_overwrite_record(path)
    options = build.ReportOptions(columns, history, where, at, price)
    model = build.build_report([(each.directory, each.results()) for each in runs], options)
    contents = render.render_files(model, form, path)
    try:
        files.make_folder(path.parent)
        if is_in_run:
            outputs.record(path.parent, contents)
        for target, content in contents.items():
            files.write_bytes(target, content)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another file with -o.") from None
    return path


def diff(a: Benchmark | Result | AnyRun, b: Benchmark | Result | AnyRun) -> dict[str, list[Any]]:
    """Return the settings that differ between two recipes, runs or points.

    Between runs or points, the environment counts too: the cluster's settings, and the identities of the images,
    weights and programs.

    Args:
        a: A benchmark, a run or a row of results. As text it is `RECIPE`, `RECIPE:VARIANT`, `RUN`, `RUN:POINT`, a
            point's folder, or a point's id.
        b: The other side, in any of the same forms.

    Returns:
        `{dotted path: [value in a, value in b]}`. A setting that takes several values on one side has a list of them. A
            difference that only some variants have is under `variants.NAME.PATH`.

    Raises:
        InputError: A recipe, run, variant or point does not exist.

    Example:
        sb.diff("runs/monday:tp8-c64", "runs/monday:dep8-c64")
    """
    sides = [_points_by_variant(a), _points_by_variant(b)]
    shared = [name for name in sides[0] if name in sides[1]]
    is_one_variant_each = all(len(side) == 1 for side in sides)
    differences: dict[str, list[Any]] = {}
    if is_one_variant_each or not shared:
        differences = _differences([[point for points in side.values() for point in points] for side in sides])
    else:
        by_variant = {name: _differences([side[name] for side in sides]) for name in shared}
        for name, changes in by_variant.items():
            for path, values in changes.items():
                is_in_all = all(other.get(path) == values for other in by_variant.values())
                differences[path if is_in_all else f"variants.{name}.{path}"] = values
    if not is_one_variant_each and set(sides[0]) != set(sides[1]):
        differences["variants"] = [list(side) for side in sides]
    return differences


class _PointSettings(NamedTuple):
    """What `diff` compares of one point."""

    variant: str | None
    settings: dict[str, Any]
    environment: dict[str, Any] | None = None
    """The environment fingerprint. A point of a recipe has none."""


def _differences(sides: list[list[_PointSettings]]) -> dict[str, list[Any]]:
    """Return what differs between the sides. Their environments count only if every side has one."""
    differences = frames.differing([_summarise([point.settings for point in side]) for side in sides])
    environments = [[point.environment for point in side if point.environment is not None] for side in sides]
    if all(environments):
        differences |= frames.differing(fingerprint.comparable(list(map(_summarise, environments))))
    return differences


def _summarise(points: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge the settings of several points. A setting that varies gets the list of its distinct values."""
    varying = frames.differing(points)
    distinct = {path: list({str(value): value for value in column}.values()) for path, column in varying.items()}
    return points[0] | distinct


def _settings(deployment: dict[str, Any], load: dict[str, Any], optional: dict[str, Any]) -> dict[str, Any]:
    """Return a point's settings by dotted path. Of the `optional` specs, only those that the point has are included."""
    given = {name: spec for name, spec in optional.items() if spec}
    return flatten({"deployment": deployment, "load": {**load, "concurrency": stored_concurrency(load)}, **given})


def _recipe_points(bench: Benchmark, variant: str | None) -> Iterator[_PointSettings]:
    """Yield the points of a recipe or of one of its variants, without their secrets."""
    bench = secrets.spec_without_secrets(api_key.withdraw(bench, {})[0], SecretCollector())
    for case in expand(bench, {}):
        if variant in (None, case.variant):
            optional = {name: canonical(spec) for name in _OPTIONAL_SPECS if (spec := getattr(case, name))}
            yield _PointSettings(case.variant, _settings(canonical(case.deployment), canonical(case.load), optional))


def _run_points(run: RunDirectory, part: str | None) -> Iterator[_PointSettings]:
    """Yield the points of a run without its searches' trials, or those of the variant or pattern `part`."""
    names = [name for name, item in run.work.items() if part in (None, item.variant) and not run.search_of(name)]
    attempts = AttemptReader(run).read({})
    if part and not names:
        names = run.find_points(part)
    for item in (run.work[name] for name in names):
        optional = {name: getattr(item, name, None) for name in _OPTIONAL_SPECS}
        settings = _settings(run.deployments[item.deployment_digest], item.load, optional)
        environment = fingerprint.attempt_fingerprint(run, item.id, best_attempt(attempts[item.id]).number)
        yield _PointSettings(item.variant, settings, environment)


def _points_by_variant(target: Benchmark | Result | AnyRun) -> dict[str | None, list[_PointSettings]]:
    """Return the points of one side of a diff, grouped by variant."""
    part = None
    if isinstance(target, Result):
        part, target = target.id, target.directory.path
    elif isinstance(target, str | Path):
        target, part = _parse_target(str(target))
    if isinstance(target, Benchmark):
        points = _recipe_points(target, part)
    else:
        points = _run_points(RunDirectory(Run.open(target).path), part)
    grouped: dict[str | None, list[_PointSettings]] = {}
    for point in points:
        grouped.setdefault(point.variant, []).append(point)
    if not grouped:
        raise InputError(f'There is no variant "{part}".' if part else "The run has no points.")
    return grouped


def _parse_target(text: str) -> tuple[Benchmark | Path, str | None]:
    """Return the recipe or run directory that one side of a diff names, and the variant or point in it, if any."""
    if (path := Path(text)).parent.name == "points" and path.is_dir():
        return path.parent.parent, path.name
    name, _, part = (text, "", "") if os.path.exists(text) or ":" not in text else text.rpartition(":")
    has_recipe_name = name in shipped.recipes() or name.endswith((".yaml", ".yml"))
    if os.path.isfile(name) or (has_recipe_name and not os.path.isdir(name)):
        return Benchmark.from_yaml(name), part or None
    try:
        return index.locate(name), part or None
    except InputError:
        for entry in index.entries():  # A point's id alone, from the newest run that has it.
            if Path(entry.path, "points", text).is_dir():
                return Path(entry.path), text
        raise
