"""Group points into jobs: one for each start of a distinct deployment, or with `pack` one for each size."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from slurm_bench.contract import wire
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.ids import slug
from slurm_bench.contract.placeholders import API_KEY, OF_FABRIC, TOKENIZER, TRAFFIC_CLASS
from slurm_bench.contract.plan import FabricPlan, JobPlan, Mode, PreflightPlan
from slurm_bench.contract.prefetch import Needs
from slurm_bench.contract.processes import Image, Process
from slurm_bench.errors import FieldError
from slurm_bench.plan.images import image_on
from slurm_bench.plan.points import Point
from slurm_bench.plan.sbatch import job_script
from slurm_bench.plan.sessions import Stage, stages_for
from slurm_bench.plan.site import Site
from slurm_bench.spec.engines import Program
from slurm_bench.stack.base import KEY_FLAGS, KeyUse
from slurm_bench.stack.jit_cache import TELLING_VARIABLES
from slurm_bench.version import VERSION


class PointError(FieldError):
    """A `FieldError` that knows its variant."""

    variant: str | None = None


def _described(process: Process, workers: Container[str]) -> dict[str, Any]:
    """A process as `Plan` shows it, without the fields that are empty."""
    always = ("name", "role", "node", "gpus", "argv", "env")
    data = {
        **vars(process),
        "ready": {name: value for name, value in vars(process.ready).items() if value},
        "after_workers": process.role == "router" and any(name in workers for name in process.needs),
    }
    return {name: wire.encode(value) for name, value in data.items() if value or name in always}


@dataclass(frozen=True)
class Job:
    """One allocation.

    Example:
        print(cluster.plan(bench).jobs[0].script)
    """

    name: str
    nodes: int
    gpus: int
    """The GPUs that the deployment uses. A rehearsal asks Slurm for none of them."""
    script: str
    stages: list[Stage]
    time_s: float | None
    site: Site
    mode: Mode = "benchmark"
    idle_s: float | None = None
    preflight: PreflightPlan | None = None
    needs: Needs | None = None
    prepares: tuple[str, ...] = ()
    """The jobs that wait for this one to fetch its `needs`."""

    @property
    def points(self) -> list[Point]:
        """The points that it measures, in order."""
        return [point for stage in self.stages for point, _ in stage.points]

    @property
    def gpus_held(self) -> int:
        """The GPUs that the allocation holds, whether or not a worker uses them. Every cost counts these."""
        return self.stages[0].gpus_held(self.site.cluster)

    @property
    def processes(self) -> list[dict[str, Any]]:
        """Every process, with its role, node, gpus, argv and env."""
        workers = {process.name for process in self.every_process if process.is_worker}
        return [_described(process, workers) for process in self.every_process]

    @property
    def every_process(self) -> list[Process]:
        """The same, as the contract has them."""
        return [process for stage in self.stages for process in stage.processes]

    @property
    def protected(self) -> bool:
        """Whether it needs the run's API key."""
        clients = [point.point_load.client for point in self.points]
        programs = [client for client in clients if isinstance(client, Program)]
        own_key = any(program.args.get(flag) for program in programs for flag in KEY_FLAGS)
        if own_key or (self.mode == "serve" and self.stages[0].key is not KeyUse.OFF):  # Its relay asks for the key.
            return True
        servers = (process for stage in self.stages for process in stage.servers)
        return any(stage.target.protected for stage in self.stages) or any(API_KEY in p.placeholders for p in servers)

    def node_plan(self) -> dict[str, Any]:
        """What the supervisor reads as plan.json."""
        return dict(wire.encode(self.for_node()))

    def for_node(self) -> JobPlan:
        """The plan as the contract has it, for a first attempt at each point."""
        cluster, rehearse = self.site.cluster, self.site.rehearse
        given = cluster.fabric
        wanted = {name for stage in self.stages for process in stage.servers for name in process.placeholders}
        tokenized = (TOKENIZER in process.placeholders for process in self.every_process if not process.speaks)
        starts_servers = self.mode in ("benchmark", "serve")
        return JobPlan(
            version=VERSION,
            name=self.name,
            mode=self.mode,
            scheduler=cluster.scheduler,
            simulated=rehearse,
            nodes=self.nodes,
            time_s=self.time_s or (cluster.time if cluster.scheduler == "local" else None),
            secrets=[*cluster.secrets, KEY_VARIABLE] if self.protected else list(cluster.secrets),
            interface=cluster.interface,
            fabric=FabricPlan(
                devices=list(given.devices),
                traffic_class=given.traffic_class,
                service_level=given.service_level,
                check=given.check and not rehearse,
                needs_class=TRAFFIC_CLASS in wanted,
            ),
            discovers_fabric=self.nodes > 1 or self.mode == "preflight" or bool(wanted & OF_FABRIC),
            makes_tokenizer=rehearse and (self.mode == "serve" or any(tokenized)),
            price_per_gpu_hour=cluster.price_per_gpu_hour,
            images=self.images,
            stages=[stage.for_node(stage.dependencies(self.site) if starts_servers else ()) for stage in self.stages],
            hardware=self.stages[0].target.deployment.hardware or "",
            telling_variables=list(TELLING_VARIABLES),
            idle_s=self.idle_s,
            preflight=self.preflight,
            needs=self.needs,
        )

    @property
    def images(self) -> list[Image]:
        """Its images, and how the nodes get each."""
        nodes: dict[str, set[int]] = {}
        for process in self.every_process:
            if process.image:
                nodes.setdefault(process.image, set()).update(process.nodes)
        return [image_on(self.site, image, sorted(users)) for image, users in nodes.items()]


def build_job(name: str, title: str, stages: list[Stage], site: Site, body: str, avoid: Sequence[str] = ()) -> Job:
    timed = [stage for stage in stages if stage.points] or stages
    limits = [stage.timeouts.job for stage in timed]
    # Packed deployments add up their limits. With none set, the cluster's limit holds for the whole job.
    time_s = sum(limit or site.cluster.time for limit in limits) if any(limits) else None
    nodes, hardware = stages[0].nodes, stages[0].roles[0].hardware
    per_node = hardware.gpus_per_node if site.cluster.exclusive else stages[0].gpus_per_node
    full_name = f"{slug(title)}.{name}" if slug(title) != name else name
    script = job_script(full_name, nodes, per_node, time_s, site, body, avoid)
    gpus = max(sum(len(process.held) for process in stage.servers) for stage in stages)
    return Job(name, nodes, gpus, script, stages, time_s, site)


def build_jobs(
    points: Sequence[Point],
    title: str,
    site: Site,
    body: str,
    pack: bool = False,
    taken: Iterable[str] = (),
    avoid: Sequence[str] = (),
) -> list[Job]:
    sharing: dict[Any, list[Point]] = {}
    for point in points:
        sharing.setdefault((point.servers, point.accuracy, point.profile, point.point_load.start or 1), []).append(
            point
        )
    groups: dict[Any, tuple[str, list[Stage]]] = {}
    for key, group in sharing.items():
        try:
            stages = stages_for(group, site)
        except FieldError as error:
            known = PointError(error.path, error.problem)
            known.variant = group[0].variant
            raise known from None
        size = (stages[0].nodes, stages[0].gpus_per_node, group[0].deployment.hardware)
        groups.setdefault(size if pack else key, (slug(group[0].variant or title), []))[1].extend(stages)
    names = JobNames(taken)
    return [build_job(names.new(label), title, stages, site, body, avoid) for label, stages in groups.values()]


class JobNames:
    """They differ in more than case, which macOS's file system does not see."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {name.lower() for name in taken}
        self._numbers: dict[str, int] = {}

    def new(self, label: str) -> str:
        name = label
        while name.lower() in self._taken:
            self._numbers[label] = self._numbers.get(label, 1) + 1
            name = f"{label}-{self._numbers[label]}"
        self._taken.add(name.lower())
        return name
