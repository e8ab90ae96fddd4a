"""Recognise a submission that was interrupted, so that the same command finishes it and no other does."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slurm_bench.contract import wire
from slurm_bench.contract.ids import digest_of
from slurm_bench.errors import InputError
from slurm_bench.plan.planner import Plan
from slurm_bench.run.store import index
from slurm_bench.run.store.defaults import record_points
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.submitting.launching import Launching
from slurm_bench.spec.base import canonical
from slurm_bench.spec.benchmark import Benchmark

log = logging.getLogger("slurm_bench")


def fingerprint_of(plan: Plan, reused: Mapping[str, Path], launching: Launching) -> str:
    """Equal for two submissions only if either may stand in for the other."""
    bench, site = plan.benchmark, plan.site
    jobs = [
        {
            "script": job.script,
            "mode": job.mode,
            "limits": [job.time_s, job.idle_s],
            "points": [point.digest for point in job.points],
            "stages": [[canonical(stage.target.deployment), canonical(stage.timeouts)] for stage in job.stages],
            "checks": wire.encode([job.preflight, job.needs]),
        }
        for job in plan.jobs
    ]
    return digest_of(
        {
            "jobs": jobs,
            "points": record_points(plan.points, site.cluster),
            "benchmark": settings_of(bench),
            "cluster": canonical(site.cluster),
            "simulated": site.rehearse,
            "reused": {point: str(folder) for point, folder in reused.items()},
            "launching": launching.to_record(),
        }
    )


def settings_of(bench: Benchmark) -> dict[str, Any]:
    """The fields of a recipe that hold for the whole run, as the manifest has them."""
    return {
        "benchmark": bench.name,
        "retries": bench.retries,
        "max_parallel": bench.max_parallel,
        "fail_fast": bench.fail_fast,
        "pack": bench.pack,
    }


def _is_interrupted(run: RunDirectory) -> bool:
    """Whether the run's first submission never got all its jobs into the queue, and is still wanted."""
    return run.has_unsent_jobs(run.submissions[0]) and not run.is_cancelled(run.submissions[0])


def find_interrupted(fingerprint: str, name: str, out: Path | None) -> RunDirectory | None:
    """The interrupted run that this very submission began. One that began with other settings is left alone."""
    if out:
        paths = [out]
    else:
        entries = [entry for entry in index.entries() if entry["benchmark"] == name]
        paths = [Path(entry["path"]) for entry in entries if entry["fingerprint"] == fingerprint or entry is entries[0]]
    runs = []
    for path in paths:
        with contextlib.suppress(InputError):
            runs.append(RunDirectory(path))
    runs = list(filter(_is_interrupted, runs))
    same = next((run for run in runs if run.manifest["fingerprint"] == fingerprint), None)
    if same or not runs:
        return same
    left = (
        f"{runs[0].path} holds an interrupted submission with other settings, and some of its jobs may be queued. "
        f"`slurm-bench wait` finishes it as it was, and `slurm-bench cancel` ends it."
    )
    if out:
        raise InputError(f"{left} For the new settings, choose another --out.")
    log.warning("%s", left)
    return None
