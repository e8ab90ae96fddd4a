"""Plan or submit a list of benchmarks. Each becomes a run of its own, and none is queued unless all of them plan."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from slurm_bench.api.run import Run, log
from slurm_bench.contract.ids import slug
from slurm_bench.errors import InputError
from slurm_bench.run.store import folders
from slurm_bench.run.submitting import new_run, secrets
from slurm_bench.run.submitting.new_run import NewRun
from slurm_bench.spec.base import Spec
from slurm_bench.spec.benchmark import Benchmark

Recipe = Benchmark | str | Path
"""A `Benchmark`, the path of a recipe file, or the name of a shipped recipe."""
T = TypeVar("T")


def _not_a_benchmark(given: object) -> InputError:
    forms = "an sb.Benchmark, the path of a recipe file, or the name of a shipped recipe"
    return InputError(f"The benchmark must be {forms}, not this {type(given).__name__}.")


def as_benchmark(recipe: Recipe) -> Benchmark:
    """Return the benchmark that a recipe in any of its forms stands for."""
    if not isinstance(recipe, Recipe):
        raise _not_a_benchmark(recipe)
    return recipe if isinstance(recipe, Benchmark) else Benchmark.from_yaml(recipe)


def for_each(recipes: Iterable[Recipe], prepare: Callable[[Benchmark], T]) -> list[T]:
    """Return `prepare(benchmark)` for each recipe. An `InputError` says which benchmark of the list it is about."""
    if isinstance(recipes, Mapping | Spec) or not isinstance(recipes, Iterable):
        raise _not_a_benchmark(recipes)
    benchmarks = [as_benchmark(recipe) for recipe in recipes]
    if not benchmarks:
        raise InputError("The list of benchmarks is empty.")
    prepared = []
    for number, bench in enumerate(benchmarks, 1):
        try:
            prepared.append(prepare(bench))
        except InputError as error:
            raise InputError(f"Benchmark {number} of {len(benchmarks)} ({bench.name}): {error}") from None
    return prepared


def _directories(runs: Sequence[NewRun], out: Path) -> list[Path]:
    """Return a free run directory in `out` for each run, named after its benchmark."""
    paths: list[Path] = []
    for run in runs:
        name = slug(run.benchmark)
        candidates = (out / (f"{name}-{number}" if number > 1 else name) for number in range(1, len(runs) + 1))
        paths.append(next(path for path in candidates if path not in paths))
    for path in paths:
        folders.check_free(path)
    return paths


def queue(new_runs: Sequence[NewRun], out: str | Path | None) -> list[Run]:
    """Queue the runs in order. If one fails or is interrupted, a warning names those that are queued already."""
    if len(new_runs) > 1 and new_runs[0].launching.allocation:
        raise InputError("--here takes one recipe at a time, as several runs would share the allocation's GPUs.")
    for new in new_runs:
        secrets.require_for(new.jobs, new.site)
    directories = _directories(new_runs, Path(out).expanduser()) if out else [None] * len(new_runs)
    queued: list[Run] = []
    try:
        for new, directory in zip(new_runs, directories, strict=True):
            queued.append(Run(new_run.create(new, directory)))
    finally:
        if 0 < len(queued) < len(new_runs):
            paths = "".join(f"\n  {shlex.quote(str(run.path))}" for run in queued)
            log.warning("Only these runs are queued. Leave their benchmarks out when you submit the rest:%s", paths)
    return queued
