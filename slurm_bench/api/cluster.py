"""This module defines `sb.Cluster`, through which benchmarks are planned, checked and submitted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from submitit import Executor

from slurm_bench.api import doctor, endpoint, executor, several
from slurm_bench.api.cache import list_cache
from slurm_bench.api.doctor import Check
from slurm_bench.api.run import Run, as_list, log
from slurm_bench.api.several import Recipe, as_benchmark
from slurm_bench.cluster import survey
from slurm_bench.contract.login.cache import CacheListing
from slurm_bench.plan.fit.report import Fit
from slurm_bench.plan.planner import Plan
from slurm_bench.run.submitting import fitting, new_run, planning, prefetch, reproduce, reuse as reusing
from slurm_bench.run.submitting.launching import LaunchOptions
from slurm_bench.run.submitting.new_run import NewRun
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.load import Load
from slurm_bench.stack.base import AnyDeployment


class Cluster(ClusterSpec, init=False):
    """A Slurm cluster, or this machine, on which jobs run. Its fields are those of a cluster file.

    Example:
        cluster = sb.Cluster.load("mi355x")
        run = cluster.submit(bench)
    """

    @overload
    def plan(  # type: ignore[overload-overlap]
        self,
        bench: Recipe,
        *,
        only: str | Sequence[str] = ...,
        set: Mapping[str, Any] | None = ...,
        rehearse: bool = ...,
    ) -> Plan: ...
    @overload
    def plan(
        self,
        bench: Sequence[Recipe],
        *,
        only: str | Sequence[str] = ...,
        set: Mapping[str, Any] | None = ...,
        rehearse: bool = ...,
    ) -> list[Plan]: ...
    def plan(
        self,
        bench: Recipe | Sequence[Recipe],
        *,
        only: str | Sequence[str] = (),
        set: Mapping[str, Any] | None = None,
        rehearse: bool = False,
    ) -> Plan | list[Plan]:
        """Return everything that `submit` would run, without contacting the cluster.

        Args:
            bench: A `Benchmark`, the path of a recipe file, or the name of a shipped recipe; or a list of them.
            only: One or more ids, variants, labels or globs. Only the points that match are planned.
            set: Settings that override the recipe's, keyed by dotted path.
            rehearse: Whether to plan a rehearsal, in which simulated servers replace the engines.

        Returns:
            The plan, with its points, jobs and warnings. For a list of benchmarks, a list with the plan of each.

        Raises:
            InputError: The recipe or an argument is wrong, or the recipe does not fit this cluster.

        Example:
            cluster.plan(bench, only="dep8*", set={"load.osl": 128})
        """

        def plan_one(recipe: Benchmark) -> Plan:
            return planning.plan_for(recipe, planning.site_for(self, rehearse), as_list(only), set)[0]

        return plan_one(as_benchmark(bench)) if isinstance(bench, Recipe) else several.for_each(bench, plan_one)

    def fit(self, bench: Recipe, *, only: str | Sequence[str] = (), set: Mapping[str, Any] | None = None) -> Fit:
        """Return whether each role fits its GPUs: its weights, its KV cache, and how many requests that cache holds.

        The login node reads each model's config.json and the size of its checkpoint, from a folder, the Hugging Face
        cache or the Hub. No weights are downloaded, and no job is queued.

        Args:
            bench: A `Benchmark`, the path of a recipe file, or the name of a shipped recipe.
            only: One or more ids, variants, labels or globs. Only the points that match are checked.
            set: Settings that override the recipe's, keyed by dotted path.

        Returns:
            The figures of each role. A role that does not fit, or whose model cannot be read, raises no error.

        Raises:
            InputError: The recipe or an argument is wrong, or the model's config.json rules out a layout or a load.
            ClusterError: The cluster cannot be reached.

        Example:
            [(role.role, role.kv_tokens, role.fits) for role in cluster.fit(bench).roles]
        """
        return fitting.checked_fit(self.plan(bench, only=only, set=set), set or {})

    @overload
    def submit(  # type: ignore[overload-overlap]
        self,
        bench: Recipe,
        *,
        only: str | Sequence[str] = ...,
        set: Mapping[str, Any] | None = ...,
        out: str | Path | None = ...,
        rehearse: bool = ...,
        reuse: Run | str | Path | None = ...,
        hold_on_failure: float | str | None = ...,
        here: bool = ...,
        check_fit: bool = ...,
    ) -> Run: ...
    @overload
    def submit(
        self,
        bench: Sequence[Recipe],
        *,
        only: str | Sequence[str] = ...,
        set: Mapping[str, Any] | None = ...,
        out: str | Path | None = ...,
        rehearse: bool = ...,
        reuse: Run | str | Path | None = ...,
        hold_on_failure: float | str | None = ...,
        here: bool = ...,
        check_fit: bool = ...,
    ) -> list[Run]: ...
    def submit(
        self,
        bench: Recipe | Sequence[Recipe],
        *,
        only: str | Sequence[str] = (),
        set: Mapping[str, Any] | None = None,
        out: str | Path | None = None,
        rehearse: bool = False,
        reuse: Run | str | Path | None = None,
        hold_on_failure: float | str | None = None,
        here: bool = False,
        check_fit: bool = True,
    ) -> Run | list[Run]:
        """Queue the benchmark's jobs, and return without waiting for them.

        If the same submission was interrupted earlier, this call finishes it, and submits no job twice.

        Each benchmark of a list becomes a run of its own, and the other arguments apply to each. Nothing is queued
        unless all of them plan.

        Args:
            bench: A `Benchmark`, the path of a recipe file, or the name of a shipped recipe; or a list of them.
            only: One or more ids, variants, labels or globs. Only the points that match are submitted.
            set: Settings that override the recipe's, keyed by dotted path.
            out: The run directory. The default is a new folder under `runs/`. For a list of benchmarks, it is the
                folder in which each gets a run directory with its name.
            rehearse: Whether to run simulated servers in place of the engines.
            reuse: An earlier run. Its successful points are copied and not measured again, if their environment is
                verified to be the same.
            hold_on_failure: How long a job keeps its nodes after its first fault, so that `Run.shell` can attach. It is
                a number of seconds, or a text such as `"30m"`.
            here: Whether to run the jobs one after another in the Slurm allocation that this process is in.
            check_fit: Whether to refuse a model that certainly does not fit its GPUs. See `Cluster.fit`.

        Returns:
            The new run. For a list of benchmarks, a list with the run of each.

        Raises:
            InputError: The recipe or an argument is wrong, a secret is not exported, or `out` is in use.
            ClusterError: The cluster cannot be reached, refuses a job, or cannot get an image, model or tool.

        Example:
            run = cluster.submit(bench, rehearse=True, out="runs/first-try")
        """
        launching = LaunchOptions.parse(hold_on_failure, here)

        def prepare(recipe: Benchmark) -> NewRun:
            plan, inputs = planning.plan_to_run(recipe, planning.site_for(self, rehearse), as_list(only), set)
            reused: dict[str, Path] = {}
            if reuse is not None:
                plan, reused = reusing.reuse(plan, Run.open(reuse).refreshed())
            for warning in plan.warnings:
                log.warning("%s", warning)
            if check_fit:
                fitting.check_submission(plan, set or {})
            words = reproduce.submit_arguments(recipe, self, as_list(only), set or {})
            return replace(NewRun.from_plan(plan), inputs=inputs, reused=reused, launching=launching, arguments=words)

        if isinstance(bench, Recipe):
            return Run(new_run.create(prepare(as_benchmark(bench)), Path(out) if out else None))
        return several.queue(several.for_each(bench, prepare), out)

    def serve(
        self,
        deployment: AnyDeployment | Recipe,
        *,
        only: str | Sequence[str] = (),
        set: Mapping[str, Any] | None = None,
        idle: float | str = "15m",
        port: int = 0,
        out: str | Path | None = None,
        rehearse: bool = False,
        progress: bool = True,
    ) -> endpoint.Endpoint:
        """Start a deployment's servers, and return once they respond to requests.

        Args:
            deployment: A deployment, or a `Benchmark`, the path of a recipe file, or the name of a shipped recipe.
            only: One or more ids, variants, labels or globs that choose one deployment of a recipe.
            set: Settings that override the recipe's, keyed by dotted path.
            idle: The time without a request after which the job ends, in seconds or as a text such as `"15m"`.
            port: The port on this machine's loopback that leads to the servers. With 0, a free one is chosen.
            out: The run directory. The default is a new folder under `runs/`.
            rehearse: Whether to run simulated servers in place of the engines.
            progress: Whether to show the job's progress while the servers start.

        Returns:
            The endpoint. Closing it, or leaving its `with` block, frees the GPUs.

        Raises:
            InputError: The recipe or an argument is wrong, several deployments match, or the port cannot be used.
            ClusterError: The cluster cannot be reached, or refuses the job.
            SlurmBenchError: The job ended before the servers were ready.

        Example:
            with cluster.serve(bench.deployment) as endpoint:
                print(endpoint.chat("Hello"))
        """
        if isinstance(deployment, AnyDeployment):
            # A bare deployment has no sweep to size its buffers for, so they are sized for 256 streams.
            deployment = Benchmark(name="serve", deployment=deployment, load=Load(isl=1, osl=1, concurrency=(256,)))
        bench = as_benchmark(deployment)
        plan, _ = planning.plan_to_run(bench, planning.site_for(self, rehearse), as_list(only), set)
        return endpoint.serve(bench.name, plan, idle, port, Path(out) if out else None, progress)

    def doctor(
        self,
        bench: Recipe | None = None,
        *,
        only: str | Sequence[str] = (),
        set: Mapping[str, Any] | None = None,
        deep: bool = False,
    ) -> list[Check]:
        """Check the cluster's settings and, if a benchmark is given, its images, models, tools and job sizes.

        Args:
            bench: A `Benchmark`, a recipe file, or a shipped recipe. Without it, only the cluster is checked.
            only: One or more ids, variants, labels or globs. Only the points that match are checked.
            set: Settings that override the recipe's, keyed by dotted path.
            deep: Whether to also run one short job, which checks a node and has the engine parse its flags.

        Returns:
            One `Check` for each finding. A failed check is returned, and raises no error.

        Raises:
            InputError: The cluster file or the recipe is wrong.
            ClusterError: The cluster cannot be reached.

        Example:
            [check for check in cluster.doctor(bench) if check.ok is False]
        """
        if bench is None:
            return doctor.examine(self, None, deep, None)
        pinned_plan = self._pinned_plan(bench, only, set) if deep else None
        return doctor.examine(self, self.plan(bench, only=only, set=set), deep, pinned_plan)

    def prefetch(
        self, bench: Recipe, *, only: str | Sequence[str] = (), set: Mapping[str, Any] | None = None
    ) -> list[Check]:
        """Download the images, weights and tools that a benchmark needs, without a GPU, and wait for them.

        Args:
            bench: A `Benchmark`, a recipe file, or a shipped recipe.
            only: One or more ids, variants, labels or globs. Only the points that match are prepared.
            set: Settings that override the recipe's, keyed by dotted path.

        Returns:
            A `Check` for each image, model and tool. A download that failed is returned, and raises no error.

        Raises:
            InputError: The recipe is wrong, or a secret is not exported.
            ClusterError: The cluster cannot be reached.

        Example:
            all(check.ok for check in cluster.prefetch(bench))
        """
        plan = self._pinned_plan(bench, only, set)
        where = "login" if self.is_local or self.prefetch_on == "login" else "job"
        arranged = prefetch.arrange(plan.jobs, plan.site, where)
        in_jobs = doctor.run_check_jobs(arranged.jobs, plan) if arranged.jobs else ()
        return [*map(doctor.as_check, arranged.findings), *in_jobs]

    def cache(self, *, prune: str | None = None) -> CacheListing:
        """List the weights, images, kernels, tools and data sets in the workdir's cache, and optionally prune them.

        Args:
            prune: An age with its unit, such as `"30d"`, or `"0"` for everything. Entries that have not been used for
                that long are deleted, unless an unfinished job may need them or they cannot be fetched again.

        Returns:
            The cache's entries, including those that this call has deleted.

        Raises:
            InputError: `prune` is not an age with a unit.
            ClusterError: The cluster cannot be reached.

        Example:
            [(entry.name, entry.bytes) for entry in cluster.cache().entries]
        """
        return list_cache(self, prune)

    def _pinned_plan(self, bench: Recipe, only: str | Sequence[str], settings: Mapping[str, Any] | None) -> Plan:
        """Return the plan for a real run, with its images and models pinned."""
        return planning.plan_to_run(as_benchmark(bench), planning.site_for(self, False), as_list(only), settings)[0]

    def executor(self, *, gpus: int = 0) -> Executor:
        """Return a submitit executor for your own functions, with this cluster's partition, account, time and setup.

        Each job gets one node, and runs the Python that submitted it, outside any container. The cluster's secrets are
        exported in this process, because submitit passes its environment to the jobs.

        Args:
            gpus: The number of GPUs that each job gets.

        Returns:
            The executor, whose `submit(function, *arguments)` queues one job.

        Raises:
            InputError: `gpus` is not a whole number of 0 or more, a secret is not exported, or the cluster is reached
                over SSH.
            ClusterError: This machine has no `srun`.

        Example:
            cluster.executor(gpus=1).submit(socket.gethostname).result()
        """
        return executor.for_cluster(self, gpus)

    def describe(self) -> str:
        """Return the text of a cluster file, completed with what Slurm and the login node report.

        Returns:
            YAML text, as `slurm-bench init` writes it.

        Raises:
            ClusterError: The cluster cannot be reached.

        Example:
            print(sb.Cluster(name="mi355x").describe())  # on the login node; from elsewhere, add `ssh`
        """
        return survey.render_cluster_file(self)
