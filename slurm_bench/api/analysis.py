"""`sb.compare`, `sb.history`, `sb.diff` and `sb.report`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slurm_bench import shipped
from slurm_bench.api.run import Run, log
from slurm_bench.common import files
from slurm_bench.contract.ids import concurrency_of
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
from slurm_bench.run.store.attempts import AttemptReader, best
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.submitting import api_key, secrets
from slurm_bench.spec.base import canonical
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.parsing.expand import expand
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.secrets import SecretCollector

AnyRun = Run | str | Path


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
    """Compare two runs, or the variants of one, at each load that both have.

    `by` holds each layout's first value of a setting against its others. `at` reads both at an equal interactivity or
    latency. With `fail_on`, a percentage, the comparison lists its `regressions`.

    Example:
        sb.compare(run, by="deployment.engine.image", at="interactivity_p90_tokens_per_s=50", fail_on="3%")
    """

    def rows(run: AnyRun | Results) -> Results:
        return run if isinstance(run, Results) else Run.open(run).results()

    first, second = rows(a), None if b is None else rows(b)
    earlier = earlier_runs(second or first)
    return comparing.compare(first, second, variants, metric, include_invalid, by, at, fail_on, earlier)


def _runs_of(name: str | Path) -> list[Run]:
    """A damaged run is left out, with a warning. Those of `doctor` and `prefetch` have no points."""
    runs: dict[str, Run] = {}
    for path in index.runs_of(name):
        try:
            if (run := Run.open(path)).directory.work:
                runs.setdefault(run.directory.manifest.uid, run)
        except InputError as error:
            log.warning("Left out: %s", error)
    if not runs:
        raise InputError(f"{name} has no run with points that can be read.")
    return list(runs.values())


def history(name: str | Path, metric: str | None = None) -> over_time.History:
    """A benchmark's runs over time, with the first run of each lasting change. `name` may be a folder of runs.

    Example:
        sb.history("nightly", metric="ttft_p90_ms").plot()
    """
    runs = _runs_of(name)
    return over_time.history(runs[0].directory.manifest.benchmark, [(r.directory, r.results()) for r in runs], metric)


def report(
    run: AnyRun,
    *more: AnyRun,
    out: str | Path | None = None,
    format: str | None = None,
    columns: Names | None = None,
    history: bool = False,
    where: str | None = None,
    at: At = (),
    price: float | None = None,
) -> Path:
    """Write a report, by default into the first run's directory, and return its path.

    `format` is html or md. By default it is md if `out` ends in .md. Markdown's charts are PNG files beside it.
    With `history` it is of all the runs of a benchmark, as `sb.history` finds them, and goes into the newest.
    `where` keeps the points that meet a condition, `at` ranks the series at an equal interactivity or latency, and
    `price` gives the costs at so many dollars per GPU-hour. One that can give nothing raises `InputError`.

    Example:
        sb.report(run, out="dsr1.md", where="ttft_p90_ms <= 2000", at="tpot_p90_ms=25", price=2.5)
    """
    from slurm_bench.results.report import build, render  # Only a report needs jinja2.

    if history and more:
        raise InputError("A history is of one benchmark. Give one name or folder.")
    name = run.path if isinstance(run, Run) else run
    runs = _runs_of(name) if history else [Run.open(each) for each in (run, *more)]
    path = Path(out).expanduser() if out else runs[0].path
    form = render.format_of(path, format)
    is_in_run = (path / MANIFEST).exists()
    if path.is_dir():
        path = outputs.report_path(path, form) if is_in_run else path / f"report.{form}"
    else:
        outputs.refuse_a_record(path)
    request = build.Request(columns, history, where, at, price)
    model = build.report_of([(each.directory, each.results()) for each in runs], request)
    contents = render.files_of(model, form, path)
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
    """The settings that differ between two recipes, runs or points, as {path: [in a, in b]}.

    A point is RUN:POINT or its folder, and one variant of a recipe is RECIPE:VARIANT. Between runs or points, the
    cluster's settings and the images' digests count too.

    Example:
        sb.diff("runs/monday:tp8-c64", "runs/monday:dep8-c64")
    """
    sides = [_variants(a), _variants(b)]
    everything = [[point for points in side.values() for point in points] for side in sides]
    if all(len(side) == 1 for side in sides):
        return _differing(everything)
    found: dict[str, list[Any]] = {}
    shared = [name for name in sides[0] if name in sides[1]]
    each = {name: _differing([side[name] for side in sides]) for name in shared}
    for name, changes in each.items():
        for path, values in changes.items():
            everywhere = all(other.get(path) == values for other in each.values())
            found[path if everywhere else f"variants.{name}.{path}"] = values
    if not shared:
        found = _differing(everything)
    if set(sides[0]) != set(sides[1]):
        found["variants"] = [list(side) for side in sides]
    return found


class _Point(NamedTuple):
    settings: dict[str, Any]
    surroundings: dict[str, Any] | None = None
    """A recipe has none."""


def _differing(sides: list[list[_Point]]) -> dict[str, list[Any]]:
    found = frames.differing([_summary([point.settings for point in side]) for side in sides])
    around = [[point.surroundings for point in side if point.surroundings is not None] for side in sides]
    return found | frames.differing(fingerprint.comparable(list(map(_summary, around)))) if all(around) else found


def _summary(points: list[dict[str, Any]]) -> dict[str, Any]:
    """Each setting's one value, or the list of the values that it takes."""
    varying = frames.differing(points)
    return {
        **points[0],
        **{path: list({str(value): value for value in column}.values()) for path, column in varying.items()},
    }


def _settings(deployment: dict[str, Any], load: dict[str, Any], **more: Any) -> dict[str, Any]:
    return flatten(
        {
            "deployment": deployment,
            "load": {**load, "concurrency": concurrency_of(load)},
            **{k: v for k, v in more.items() if v},
        }
    )


def _variants(what: Benchmark | Result | AnyRun) -> dict[str | None, list[_Point]]:
    """The settings of each point, by variant."""
    part = None
    if isinstance(what, Result):
        part = what.id
        what = what.directory.path
    elif isinstance(what, str | Path):
        what, part = _split(str(what))
    grouped: dict[str | None, list[_Point]] = {}
    if isinstance(what, Benchmark):
        what = secrets.withdrawn(api_key.withdraw(what, {})[0], SecretCollector())
        for case in (case for case in expand(what, {}) if part in (None, case.variant)):
            specs: dict[str, Any] = {
                "accuracy": case.accuracy and canonical(case.accuracy),
                "timeouts": canonical(case.timeouts),
            }
            specs["search"] = case.search and canonical(case.search)
            specs["profile"] = case.profile and canonical(case.profile)
            grouped.setdefault(case.variant, []).append(
                _Point(_settings(canonical(case.deployment), canonical(case.load), **specs))
            )
    else:
        run = RunDirectory(Run.open(what).path)
        named = [name for name, point in run.work.items() if part in (None, point.variant)]
        named = [name for name in named if not run.search_of(name)]
        attempts = AttemptReader(run).read({})
        for point in map(run.work.__getitem__, named or (run.find_points(part) if part else ())):
            specs = {name: getattr(point, name, None) for name in ("accuracy", "timeouts", "search", "profile")}
            around = fingerprint.of_attempt(run, point.id, best(attempts[point.id]).number)
            grouped.setdefault(point.variant, []).append(
                _Point(_settings(run.deployments[point.deployment_digest], point.load, **specs), around)
            )
    if not grouped:
        raise InputError(f'There is no variant "{part}".' if part else "The run has no points.")
    return grouped


def _split(text: str) -> tuple[Benchmark | Path, str | None]:
    if (path := Path(text)).parent.name == "points" and path.is_dir():
        return path.parent.parent, path.name
    name, _, part = (text, "", "") if os.path.exists(text) or ":" not in text else text.rpartition(":")
    if os.path.isfile(name) or (
        not os.path.isdir(name) and (name in shipped.recipes() or name.endswith((".yaml", ".yml")))
    ):
        return Benchmark.from_yaml(name), part or None
    try:
        return index.locate(name), part or None
    except InputError:
        for entry in index.entries():  # A point's id alone, from the newest run that has it.
            if Path(entry.path, "points", text).is_dir():
                return Path(entry.path), text
        raise
