"""This module builds the `Plan`, which holds everything that will run and is known before anything is submitted."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.ids import slug
from slurm_bench.errors import FieldError, suggest
from slurm_bench.plan import cost, summary
from slurm_bench.plan.jobs import BenchmarkTask, Job, JobNames, ServeTask
from slurm_bench.plan.points import PlannedSearch, WorkItem, without_repeats
from slurm_bench.plan.rehearsal import rehearse
from slurm_bench.plan.resolve import resolve, route_of, settings_for_route
from slurm_bench.plan.sbatch_options import check_options
from slurm_bench.plan.sessions import ServerSession, plan_sessions
from slurm_bench.plan.site import Site
from slurm_bench.spec.base import canonical, with_location
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing.expand import Case, with_origin
from slurm_bench.stack.base import Route
from slurm_bench.stack.hardware import HARDWARE


@dataclass(frozen=True, repr=False)
class Plan:
    """The points of a benchmark, and the jobs that will measure them.

    Example:
        plan = sb.Cluster.load("mi355x").plan(bench)
        print(plan)  # its points, nodes, cost and warnings
        print(plan.jobs[0].script)
    """

    benchmark: Benchmark
    """The benchmark that was planned."""
    site: Site
    points: list[WorkItem]
    """The points and searches to measure, each with its `id`, `label`, `deployment` and `load`."""
    jobs: list[Job]
    """The Slurm jobs, each with its `name`, `nodes`, `gpus`, `points` and sbatch `script`."""
    warnings: list[str]
    """What looks like a mistake, but does not stop the benchmark from running."""
    api_key: str | None = field(default=None, compare=False)
    """The recipe's `api-key`. It is kept here because no point or job may hold it."""

    @property
    def gpu_hours_max(self) -> float | None:
        """The cost if every job and retry runs to its time limit, or None if a job has no limit."""
        return cost.gpu_hours_max(self.jobs, self.benchmark.retries)

    @property
    def cost_line(self) -> str:
        """`gpu_hours_max` as a sentence for the user. It is empty if the plan holds no GPU."""
        hours, price = self.gpu_hours_max, self.site.cluster.price_per_gpu_hour
        if hours is None:
            return "Its jobs have no time limit, so nothing bounds its cost."
        dollars = f", or ${hours * price:,.0f}" if price else ""
        jobs = "every job and retry" if self.benchmark.retries else "every job"
        bound = f"At most {hours:,.6g} GPU-hours{dollars}, if {jobs} runs to its time limit."
        rate = [f"A GPU-hour costs {markup.dollars(price)}."] if price else []
        return " ".join([bound, *rate, *cost.idle_gpus_note(self.jobs)]) if hours else ""

    def to_dict(self) -> dict[str, Any]:
        """Return the data that `slurm-bench plan --json` prints.

        Returns:
            Plain dicts, lists and scalars, which `json.dumps` accepts.
        """
        job_of = {point.id: job for job in self.jobs for point in job.points}
        return {
            "name": self.benchmark.name,
            "simulated": self.site.rehearse,
            "warnings": self.warnings,
            "gpu_hours_max": self.gpu_hours_max,
            "points": [
                {
                    "id": item.id,
                    "variant": item.variant,
                    "label": item.label,
                    "concurrency": item.concurrency,
                    "isl": item.load.isl,
                    "osl": item.load.osl,
                    "rate": item.load.rate,
                    "start": item.load.start or 1,
                    "window": item.load.window,
                    "gpus": sum(item.gpus.values()),
                    "gpus_held": job_of[item.id].gpus_held,
                    "swept": item.swept,
                    "job": job_of[item.id].name,
                    "search": canonical(item.search) if isinstance(item, PlannedSearch) else None,
                    "profile": item.profile and canonical(item.profile),
                }
                for item in self.points
            ],
            "jobs": [
                {
                    "name": job.name,
                    "nodes": job.nodes,
                    "gpus": job.gpus,
                    "gpus_held": job.gpus_held,
                    "script": job.script,
                    "processes": job.processes,
                }
                for job in self.jobs
            ],
        }

    def __repr__(self) -> str:
        searches = sum(isinstance(item, PlannedSearch) for item in self.points)
        points = len(self.points) - searches
        parts = [markup.count(points, "point")] if points or not searches else []
        if searches:
            parts.append(markup.count(searches, "search", "searches"))
        return f"{self.benchmark.name}: {' and '.join(parts)} in {markup.count(len(self.jobs), 'job')}"

    def __str__(self) -> str:
        return summary.as_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Have IPython's prompt show what `print` does."""
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return summary.as_html(self)


def check_cluster(cluster: ClusterSpec) -> None:
    """Raise an error that points into the cluster file if its sbatch options or its GPU type are invalid."""
    known = [*HARDWARE, *cluster.hardware_types]
    try:
        check_options(cluster.options, "options")
        check_options(cluster.prefetch_options, "prefetch_options")
        if cluster.hardware not in (None, *known):
            hint = f"{suggest(cluster.hardware, known)} Or describe it under hardware_types."
            raise FieldError("hardware", f'cannot be "{cluster.hardware}". {hint}')
    except FieldError as error:
        raise with_location(error, cluster.source) from None


class _VariantError(FieldError):
    """A `FieldError` that knows its variant, so that `make_plan` can point at the right line of the recipe."""

    variant: str | None = None


def build_job(name: str, title: str, task: BenchmarkTask | ServeTask, avoid: Sequence[str] = ()) -> Job:
    """Build the job for a task whose sessions all need the same nodes and GPUs."""
    site = task.sessions[0].site
    timed = [session for session in task.sessions if session.work] or task.sessions
    limits = [session.timeouts.job for session in timed]
    # Packed deployments add up their limits. With none set, the cluster's limit holds for the whole job.
    time_s = sum(limit or site.cluster.time for limit in limits) if any(limits) else None
    job = Job(name, title, replace(task.sessions[0].resources, time_s=time_s, avoided_nodes=avoid), task, site)
    return rehearse(job) if site.rehearse else job


def build_jobs(
    work: Sequence[WorkItem],
    title: str,
    site: Site,
    pack: bool = False,
    taken: Iterable[str] = (),
    avoid: Sequence[str] = (),
) -> list[Job]:
    """Group points and searches into jobs: one for each server session, or with `pack` one for each size.

    `taken` are job names that the run has used already, and `avoid` are nodes that the jobs must not get.
    """
    by_session: dict[Hashable, list[WorkItem]] = {}
    for_client: dict[tuple[str, Route], str] = {}
    for item in work:
        use = (item.deployment_digest, route_of(item))
        if use not in for_client:
            for_client[use] = repr(settings_for_route(item.deployment, use[1], site.cluster))
        session_key = (item.deployment_digest, for_client[use], item.accuracy, item.profile, item.load.start or 1)
        by_session.setdefault(session_key, []).append(item)
    by_job: dict[Hashable, list[ServerSession]] = {}
    names, jobs = JobNames(taken), []
    try:
        for key, items in by_session.items():
            variant = items[0].variant
            sessions = plan_sessions(items, site)
            size = (sessions[0].nodes, sessions[0].gpus_per_node, sessions[0].deployment.hardware)
            by_job.setdefault(size if pack else key, []).extend(sessions)
        for sessions in by_job.values():
            variant = next(item.variant for session in sessions for item in session.work)
            jobs.append(build_job(names.new(slug(variant or title)), title, BenchmarkTask(sessions), avoid))
    except FieldError as error:
        variant_error = _VariantError(error.path, error.problem)
        variant_error.variant = variant
        raise variant_error from None
    return jobs


def make_plan(
    bench: Benchmark, cases: Sequence[Case], site: Site, only: Sequence[str], settings: Mapping[str, Any]
) -> Plan:
    """Plan a benchmark's expanded cases on a site.

    `only` has the patterns of `--only`. `settings` has the values of `--set`, which serve only to locate errors.
    """
    check_cluster(site.cluster)
    work, warnings = resolve(cases, bench, site, only, settings)
    work, repeats = without_repeats(work)
    try:
        jobs = build_jobs(work, bench.name, site, bench.pack)
    except _VariantError as error:
        raise with_origin(error, bench, error.variant, settings) from None
    return Plan(bench, site, work, jobs, warnings + repeats + cost.warnings(jobs, site.cluster))
