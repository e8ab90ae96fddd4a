"""`sb.Cluster`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from submitit import Executor

from slurm_bench.api import doctor, endpoint, executor
from slurm_bench.api.doctor import Check
from slurm_bench.api.run import Run, as_list
from slurm_bench.cluster import survey
from slurm_bench.plan.planner import Plan
from slurm_bench.run.submitting import new_run, planning, prefetch, reproduce, reuse as reusing, submit
from slurm_bench.run.submitting.launching import Launching
from slurm_bench.run.submitting.new_run import NewRun
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.stack.base import AnyDeployment

Recipe = Benchmark | str | Path


def _benchmark(recipe: Recipe) -> Benchmark:
    return recipe if isinstance(recipe, Benchmark) else Benchmark.from_yaml(recipe)


class Cluster(ClusterSpec):
    """Where jobs run. Its fields are those of a cluster file.

    Example:
        cluster = sb.Cluster.load("mi355x")
        run = cluster.submit(bench)
    """

    def plan(
        self,
        bench: Recipe,
        *,
        only: str | Sequence[str] = (),
        set: Mapping[str, Any] | None = None,
        rehearse: bool = False,
    ) -> Plan:
        """Everything that `submit` would run. The cluster is not contacted.

        Example:
            cluster.plan(bench, only="dep8*", set={"load.osl": 128})
        """
        return planning.plan_for(_benchmark(bench), planning.site_for(self, rehearse), as_list(only), set)[0]

    def submit(
        self,
        bench: Recipe,
        *,
        only: str | Sequence[str] = (),
        set: Mapping[str, Any] | None = None,
        out: str | Path | None = None,
        rehearse: bool = False,
        reuse: Run | str | Path | None = None,
        hold_on_failure: float | str | None = None,
        here: bool = False,
    ) -> Run:
        """Queue the benchmark's jobs, and return at once. `reuse` takes over the points that an earlier run measured.

        `hold_on_failure` keeps a job's nodes that long after its first fault. `here` runs the jobs one after another
        in the allocation that this process is in.

        Example:
            run = cluster.submit(bench, rehearse=True, out="runs/first-try")
        """
        launching, recipe = Launching.of(hold_on_failure, here), _benchmark(bench)
        plan, inputs = planning.plan_to_run(recipe, planning.site_for(self, rehearse), as_list(only), set)
        reused: dict[str, Path] = {}
        if reuse is not None:
            plan, reused = reusing.reuse(plan, Run.open(reuse).refreshed())
        for warning in plan.warnings:
            submit.log.warning("%s", warning)
        arguments = reproduce.arguments_of(recipe, self, as_list(only), set or {})
        new = replace(NewRun.from_plan(plan), inputs=inputs, reused=reused, launching=launching, arguments=arguments)
        return Run(new_run.create(new, Path(out) if out else None))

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
        """Bring a deployment up, and return once it answers. It ends when closed, or after `idle` without a request.

        Example:
            with cluster.serve(bench.deployment) as endpoint:
                print(endpoint.chat("Hello"))
        """
        what = deployment if isinstance(deployment, AnyDeployment) else _benchmark(deployment)
        site = planning.site_for(self, rehearse)
        return endpoint.serve(what, site, as_list(only), set or {}, idle, port, Path(out) if out else None, progress)

    def doctor(
        self,
        bench: Recipe | None = None,
        *,
        only: str | Sequence[str] = (),
        set: Mapping[str, Any] | None = None,
        deep: bool = False,
    ) -> list[Check]:
        """Check the cluster, and a benchmark against it. `deep` also runs one short job.

        Example:
            [check for check in cluster.doctor(bench) if check.ok is False]
        """
        if bench is None:
            return doctor.examine(self, None, deep, None)
        to_run = self._to_run(bench, only, set) if deep else None
        return doctor.examine(self, self.plan(bench, only=only, set=set), deep, to_run)

    def prefetch(
        self, bench: Recipe, *, only: str | Sequence[str] = (), set: Mapping[str, Any] | None = None
    ) -> list[Check]:
        """Fetch the images, weights and tools that the benchmark needs, without a GPU, and wait for them.

        Example:
            all(check.ok for check in cluster.prefetch(bench))
        """
        plan = self._to_run(bench, only, set)
        where = "login" if self.is_local or self.prefetch_on == "login" else "job"
        arranged = prefetch.arrange(plan.jobs, plan.site, where)
        in_jobs = doctor.findings_of(arranged.jobs, plan) if arranged.jobs else ()
        return [*map(doctor.as_check, arranged.findings), *in_jobs]

    def _to_run(self, bench: Recipe, only: str | Sequence[str], settings: Mapping[str, Any] | None) -> Plan:
        return planning.plan_to_run(_benchmark(bench), planning.site_for(self, False), as_list(only), settings)[0]

    def executor(self, *, gpus: int = 0) -> Executor:
        """A submitit executor for your own functions, with this cluster's partition, account, time and set-up.

        Each job gets one node and `gpus` of its GPUs, and runs the Python that made it, outside any container.

        Example:
            cluster.executor(gpus=1).submit(socket.gethostname).result()
        """
        return executor.for_cluster(self, gpus)

    def describe(self) -> str:
        """The text of a cluster file, completed from what the login node shows.

        Example:
            print(sb.Cluster(name="mi355x", ssh=sb.SSH(host="mi355x-login")).describe())
        """
        return survey.describe(self)
