"""Call the planner. Because the planner is pure, the job template and the data sets are read here."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_bench import shipped
from slurm_bench.contract import secret_rule
from slurm_bench.contract.paths import RunPaths
from slurm_bench.errors import InputError
from slurm_bench.plan.planner import Plan, make_plan
from slurm_bench.plan.points import matches
from slurm_bench.plan.sbatch_options import check_directives
from slurm_bench.plan.site import Site
from slurm_bench.plan.validation import model_config
from slurm_bench.run.datasets import checks, stored
from slurm_bench.run.submitting import api_key, fitting, pins, secrets
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.parsing import expand, yamlio
from slurm_bench.spec.secrets import SecretCollector

Inputs = dict[str, stored.DataSet]
"""The data sets of a plan, keyed by their hashes."""
_NO_HASHES = {"prompts_sha256": None, "trace_sha256": None}


def site_for(cluster: ClusterSpec, rehearse: bool) -> Site:
    """Return the site for a cluster, with its job template read and nothing pinned yet."""
    if cluster.is_local and not cluster.python:
        cluster = cluster.model_copy(update={"python": sys.executable})
    return Site(cluster, rehearse, _script_body(cluster))


def _script_body(cluster: ClusterSpec) -> str:
    """Return the job template. Raise `InputError` if the user's one cannot run a job, or holds a secret."""
    if not cluster.template:
        return shipped.template("job.sh")
    body = yamlio.read_text(cluster.template)
    if "{{supervisor}}" not in body.replace(" ", ""):
        raise InputError(
            f"{cluster.template}: a job template must hold {{{{ supervisor }}}}, the line that runs the job."
        )
    if leaks := secret_rule.find_in_text(body):
        line = body.count("\n", 0, leaks[0].start) + 1
        raise InputError(
            f"{cluster.template}:{line}: the template holds the secret {leaks[0].name}, and job scripts are stored. "
            "Move that line to the cluster file's `setup`, from which secrets are taken out."
        )
    check_directives(cluster.template, body)
    return body


def _with_data_set(
    load: PointLoad, bench: Benchmark, settings: Mapping[str, Any], run: RunPaths | None
) -> tuple[PointLoad, stored.DataSet]:
    """Read a load's prompts or trace, and return the load with the data set's hash filled in, and the data set.

    A rerun reads the copy in `run`, unless `settings` names a new file. Raises `InputError` if the file does not have
    the hash that the load records.
    """
    field, hash_field = ("trace", "trace_sha256") if load.trace else ("prompts", "prompts_sha256")
    name, is_set = getattr(load, field), f"load.{field}" in settings
    pinned = None if is_set else getattr(load, hash_field)
    original = Path(name).expanduser() if is_set else bench.source.find(name)
    path = run.data_set(pinned) if run and pinned else original
    if load.trace and "block_size" not in load.model_fields_set:
        load = load.with_(block_size=stored.detect_block_size(path))
    if load.trace and run and pinned:
        if load.time_unit:
            raise InputError("load.time_unit cannot change the run's copy of a trace. Also set load.trace to the file.")
        load = load.with_(time_unit="ms")
    data = stored.read(path, load)
    if pinned not in (None, data.digest):
        raise InputError(f"{name} has changed since load.{hash_field} was recorded. Restore it, or remove that field.")
    # The stored copy is in milliseconds, so its hash says all that the unit did.
    return load.model_copy(update={**_NO_HASHES, hash_field: data.digest, "time_unit": None}), data


def _expand(bench: Benchmark, settings: Mapping[str, Any], run: RunPaths | None) -> tuple[list[expand.Case], Inputs]:
    """Expand a benchmark's sweep into cases, and read the data sets that their loads name."""
    cases, inputs = expand.expand(bench, settings), {}
    for position, case in enumerate(cases):
        if case.load.prompts or case.load.trace:
            load, data = _with_data_set(case.load, bench, settings, run)
            cases[position], inputs[data.digest] = replace(case, load=load), data
        elif case.load.data_set_sha256:
            cases[position] = replace(case, load=case.load.model_copy(update=_NO_HASHES))
    return cases, inputs


def _despite_unchosen_variants(
    attempt: Callable[[Iterable[str], Sequence[str]], tuple[Plan, Inputs]], variants: list[str], only: Sequence[str]
) -> tuple[Plan, Inputs]:
    """Call `attempt` with the variants to expand, and the patterns to select by.

    All variants are expanded, because ids and labels depend on the whole recipe. If that fails, and `only` chooses by
    the variants' names, the variants that were not chosen and cannot be planned are left out.
    """
    try:
        return attempt(variants, only)
    except InputError:
        chosen = [[name for name in variants if matches(name, pattern)] for pattern in only]
        if not chosen or not all(chosen):
            raise
    usable = set().union(*chosen)
    for name in set(variants) - usable:
        with contextlib.suppress(InputError):
            attempt([name], ())
            usable.add(name)
    return attempt([name for name in variants if name in usable], only)


def plan_for(
    bench: Benchmark,
    site: Site,
    only: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    run: RunPaths | None = None,
) -> tuple[Plan, Inputs]:
    """Plan a benchmark without contacting the cluster, and return the plan and its data sets.

    The API key and all other secrets are taken out first. `only` and `settings` are those of `--only` and `--set`. A
    rerun gives `run`, which has its own copies of the data sets.
    """
    bench, settings, key = api_key.withdraw(bench, settings or {})
    collector = SecretCollector(secrets.look_up(site.cluster.secrets, {}) | dict(site.secrets))
    collector.learn([settings, bench.to_dict(), site.cluster.to_dict()])
    settings = collector.extract(settings)
    bench = secrets.spec_without_secrets(expand.override(bench, settings), collector)
    site = secrets.site_without_secrets(site, collector)

    def attempt(variants: Iterable[str], patterns: Sequence[str]) -> tuple[Plan, Inputs]:
        part = bench.model_copy(update={"variants": {name: bench.variants[name] for name in variants}})
        cases, inputs = _expand(part, settings, run)
        return make_plan(bench, cases, site, patterns, settings), inputs

    plan, inputs = _despite_unchosen_variants(attempt, list(bench.variants), only)
    warnings = [*plan.warnings, *checks.warnings(plan, inputs), *secrets.warnings(plan.jobs)]
    warnings += model_config.check(plan, fitting.configs_at_hand(plan), settings)
    return replace(plan, api_key=key, warnings=warnings), inputs


def plan_to_run(
    bench: Benchmark, site: Site, only: Sequence[str], settings: Mapping[str, Any] | None
) -> tuple[Plan, Inputs]:
    """Plan a benchmark for submission, with each image tag and model pinned to its current digest or commit."""
    plan, inputs = plan_for(bench, site, only, settings)
    pinned = pins.pin_for_submission(plan.site, plan.jobs)
    return (plan, inputs) if pinned == plan.site else plan_for(bench, pinned, only, settings)
