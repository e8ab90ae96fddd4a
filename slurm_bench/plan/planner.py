"""The plan: everything that will run, known before anything is submitted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from slurm_bench import markup
from slurm_bench.errors import FieldError, suggest
from slurm_bench.plan import cost, nodemap
from slurm_bench.plan.jobs import Job, PointError, build_jobs
from slurm_bench.plan.points import Point, select
from slurm_bench.plan.resolve import resolve
from slurm_bench.plan.sbatch import check_options
from slurm_bench.plan.site import Site
from slurm_bench.spec.base import canonical, located
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing.expand import Case, explain
from slurm_bench.stack.hardware import HARDWARE


@dataclass(frozen=True, repr=False)
class Plan:
    """The points of a benchmark, and the jobs that will measure them.

    Example:
        plan = sb.Cluster.load("mi355x").plan(bench)
        print(plan.jobs[0].script)
    """

    benchmark: Benchmark
    site: Site
    points: list[Point]
    jobs: list[Job]
    warnings: list[str]
    api_key: str | None = field(default=None, compare=False)
    """The recipe's `api-key`, which no point or job holds."""

    @property
    def gpu_hours_max(self) -> float | None:
        """The most that it can cost: every job to its time limit, with its retries. None if a job has no limit."""
        return cost.gpu_hours_max(self.jobs, self.benchmark.retries)

    @property
    def cost_line(self) -> str:
        """That in words, or nothing if it holds no GPU."""
        hours, price = self.gpu_hours_max, self.site.cluster.price_per_gpu_hour
        if hours is None:
            return "Its jobs have no time limit, so nothing bounds its cost."
        dollars = f", or ${hours * price:,.0f}" if price else ""
        bound = f"At most {hours:,.6g} GPU-hours{dollars}, if every job runs to its time limit."
        return " ".join([bound, *cost.idle_gpus(self.jobs)]) if hours else ""

    def to_dict(self) -> dict[str, Any]:
        """What `slurm-bench plan --json` prints."""
        job_of = {point.id: job for job in self.jobs for point in job.points}
        return {
            "name": self.benchmark.name,
            "simulated": self.site.rehearse,
            "warnings": self.warnings,
            "gpu_hours_max": self.gpu_hours_max,
            "points": [
                {
                    "id": p.id,
                    "variant": p.variant,
                    "label": p.label,
                    "concurrency": p.concurrency,
                    "isl": p.point_load.isl,
                    "osl": p.point_load.osl,
                    "rate": p.point_load.rate,
                    "start": p.point_load.start or 1,
                    "window": p.point_load.window,
                    "gpus": sum(p.gpus.values()),
                    "gpus_held": job_of[p.id].gpus_held,
                    "swept": p.swept,
                    "job": job_of[p.id].name,
                    "search": p.search and canonical(p.search),
                    "profile": p.profile and canonical(p.profile),
                }
                for p in self.points
            ],
            "jobs": [
                {
                    "name": j.name,
                    "nodes": j.nodes,
                    "gpus": j.gpus,
                    "gpus_held": j.gpus_held,
                    "script": j.script,
                    "processes": j.processes,
                }
                for j in self.jobs
            ],
        }

    def __repr__(self) -> str:
        searches = sum(bool(point.search) for point in self.points)
        points = len(self.points) - searches
        parts = [markup.count(points, "point")] if points or not searches else []
        parts += [markup.count(searches, "search", "searches")] if searches else []
        return f"{self.benchmark.name}: {' and '.join(parts)} in {markup.count(len(self.jobs), 'job')}"

    def _repr_html_(self) -> str:
        notes = [markup.html_text(line) for line in (self.cost_line, *(f"Warning: {w}" for w in self.warnings))]
        return markup.html_card(repr(self), *notes, *map(nodemap.as_html, self.jobs[:50]), simulated=self.site.rehearse)


def check_cluster(cluster: ClusterSpec) -> None:
    known = [*HARDWARE, *cluster.hardware_types]
    try:
        check_options(cluster.options, "options")
        check_options(cluster.prefetch_options, "prefetch_options")
        if cluster.hardware not in (None, *known):
            hint = f"{suggest(cluster.hardware, known)} Or describe it under hardware_types."
            raise FieldError("hardware", f'cannot be "{cluster.hardware}". {hint}')
    except FieldError as error:
        raise located(error, cluster.source) from None


def make_plan(
    bench: Benchmark, cases: Sequence[Case], site: Site, body: str, only: Sequence[str], settings: Mapping[str, Any]
) -> Plan:
    check_cluster(site.cluster)
    points, warnings = resolve(cases, bench, site, settings)
    points, repeats = select(points, only)
    try:
        jobs = build_jobs(points, bench.name, site, body, bench.pack)
    except PointError as error:
        raise explain(error, bench, error.variant, settings) from None
    return Plan(bench, site, points, jobs, warnings + repeats + cost.warnings(jobs, site.cluster))
