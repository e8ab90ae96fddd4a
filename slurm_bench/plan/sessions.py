"""A stage: one start of a deployment's servers, and what is measured on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from slurm_bench.contract.identity import Dependencies
from slurm_bench.contract.ids import salt_of
from slurm_bench.contract.placeholders import TOKENIZER
from slurm_bench.contract.plan import AccuracyPlan, LoadPlan, PointPlan, StagePlan, Tolerances
from slurm_bench.contract.processes import Process
from slurm_bench.plan import profiling, searches
from slurm_bench.plan.dependencies import dependencies_of
from slurm_bench.plan.points import Point
from slurm_bench.plan.processes import access
from slurm_bench.plan.processes.clients import accuracy_process, client_process
from slurm_bench.plan.processes.servers import ServerPlanner
from slurm_bench.plan.resolve import roles_of
from slurm_bench.plan.site import Site
from slurm_bench.plan.validation.checks import caveats, unflushed_caches
from slurm_bench.spec.base import canonical
from slurm_bench.spec.benchmark import Timeouts
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import Accuracy, BuiltinClient, CustomClient, PointLoad
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import AnyDeployment, KeyUse, Role
from slurm_bench.stack.clients import CLIENTS
from slurm_bench.stack.clients.base import Target
from slurm_bench.stack.engines import every_sign
from slurm_bench.stack.moe import MOE_BACKENDS
from slurm_bench.stack.routers import ROUTERS, engine_of
from slurm_bench.stack.transfers import TRANSFERS


@dataclass
class Stage:
    roles: list[Role]
    timeouts: Timeouts
    servers: list[Process]
    target: Target
    key: KeyUse
    points: list[tuple[Point, PointPlan]] = field(default_factory=list)
    accuracy: AccuracyPlan | None = None

    @property
    def nodes(self) -> int:
        return 1 + max((max(process.nodes) for process in self.servers), default=0)

    @property
    def gpus_per_node(self) -> int:
        return max((process.gpus[-1] + 1 for process in self.servers if process.gpus), default=0)

    def gpus_held(self, cluster: ClusterSpec) -> int:
        """A job asks on each node for what its fullest node needs, or with `exclusive` for the whole node."""
        hardware = self.roles[0].hardware
        if hardware.vendor == "none":
            return 0
        return self.nodes * (hardware.gpus_per_node if cluster.exclusive else self.gpus_per_node)

    @property
    def processes(self) -> list[Process]:
        evaluation = [self.accuracy.process] if self.accuracy and self.accuracy.process else []
        return [*self.servers, *evaluation, *(planned.process for _, planned in self.points)]

    @property
    def needs_fabric(self) -> bool:
        deployment = self.target.deployment
        needs = [MOE_BACKENDS[role.workers.moe.kind].needs_fabric for role in self.roles if role.workers.moe]
        if isinstance(deployment, Disaggregated) and deployment.transfer:
            needs.append(TRANSFERS[deployment.transfer.kind].needs_fabric)
        return self.nodes > 1 and any(needs)

    @property
    def fakes(self) -> list[str]:
        """The settings that make these servers' output wrong on purpose."""
        engine = engine_of(self.target.deployment)
        return sorted({fake for role in self.roles for fake in engine.fakes(role)})

    def dependencies(self, site: Site) -> list[Dependencies]:
        """What its servers load from the cluster's disks."""
        return dependencies_of(self.roles, self.servers, site)

    def for_node(self, dependencies: Sequence[Dependencies] = ()) -> StagePlan:
        deployment = self.target.deployment
        engine = engine_of(deployment)
        signs = engine.signs or every_sign()
        if deployment.router:
            signs += ROUTERS[deployment.router.kind].signs
        return StagePlan(
            model=deployment.model,
            dialect=engine.dialect,
            vendor=self.roles[0].hardware.vendor,
            url=self.target.url,
            startup_s=self.timeouts.startup,
            stall_s=self.timeouts.stall,
            needs_fabric=self.needs_fabric,
            fakes=self.fakes,
            signs=signs,
            servers=self.servers,
            accuracy=self.accuracy,
            points=[planned for _, planned in self.points],
            groups_tokens=any(engine.groups_tokens(role) for role in self.roles),
            dependencies=list(dependencies),
        )


def start_servers(
    deployment: AnyDeployment,
    timeouts: Timeouts,
    site: Site,
    profile: Profile | None = None,
    clients_send_key: bool = True,
) -> Stage:
    if profile:
        profile = profile.with_(kind="torch") if site.rehearse else profile
        deployment = profiling.prepared(deployment, profile, roles_of(deployment, site.cluster))
        timeouts = timeouts.with_(
            stall=max(timeouts.stall, profile.timeout)
        )  # No token comes while a trace is written.
    roles = roles_of(deployment, site.cluster)
    key = access.key_use(roles, clients_send_key)
    servers = ServerPlanner(roles, site, timeouts.startup, profile, key).processes()
    url = servers[-1 if deployment.router else 0].url
    tokenizer = TOKENIZER if site.rehearse else site.model_path(deployment.model)
    target = Target(deployment, url or "", tokenizer, site.rehearse, site.cluster.images, key is KeyUse.REQUIRED)
    return Stage(roles, timeouts, servers, target, key)


def stages_for(points: Sequence[Point], site: Site) -> list[Stage]:
    """The stages of points that share their servers: one, or two if accuracy overrides a setting."""
    first = points[0]
    longest = {
        name: max(getattr(point.timeouts, name) or 0 for point in points) or None for name in Timeouts.model_fields
    }
    clients_send_key = site.serving or all(access.sends_key(point.point_load) for point in points)
    stage = start_servers(first.deployment, Timeouts.parse(longest), site, first.profile, clients_send_key)
    stage.points = [(point, measurement(point, stage, site)) for point in points if not point.search]
    curves = searches.levels_by_curve(points) if len(stage.points) < len(points) else {}
    for point in points:  # A search comes last, and starts from what the others have shown.
        if point.search:
            search = searches.for_node(point, point.search, curves, stage.fakes)
            stage.points.append((point, replace(measurement(point, stage, site), search=search)))
    accuracy = first.accuracy
    if not accuracy:
        return [stage]
    if not accuracy.override or not _evaluates(accuracy, site):
        stage.accuracy = _evaluation(accuracy, stage.target, site)
        return [stage]
    changes = {
        f"{role}.{name}": value
        for role in first.deployment.roles
        for name, value in canonical(accuracy.override).items()
    }
    own = start_servers(first.deployment.with_(changes), stage.timeouts, site)
    own.accuracy = _evaluation(accuracy, own.target, site)
    return [own, stage]


def _evaluates(accuracy: Accuracy, site: Site) -> bool:
    """A simulator knows no answers, so a rehearsal runs only a task that the user brought."""
    return not site.rehearse or bool(accuracy.include_path)


def _evaluation(accuracy: Accuracy, target: Target, site: Site) -> AccuracyPlan:
    process = accuracy_process(accuracy, target, site) if _evaluates(accuracy, site) else None
    override = canonical(accuracy.override) if accuracy.override else None
    return AccuracyPlan(accuracy.task, accuracy.min, accuracy.metric, override, process)


def measurement(point: Point, stage: Stage, site: Site) -> PointPlan:
    load = point.point_load
    # What is only true of a search's upper bound is not said of every probe.
    notes = caveats(load.with_(concurrency=1) if point.search else load, stage.roles)
    if site.rehearse and (instead := CLIENTS[load.client.kind].stand_in(load)):
        notes.append(f"In this rehearsal the built-in client stands in for {load.client.kind}.")
        load = instead
    process = client_process(load, stage.target, site)
    stand_in = None
    if site.rehearse and process.tool and not isinstance(load.client, CustomClient):
        stand_in = client_process(load.with_(client="builtin"), stage.target, site)
    gpus = sum(point.gpus.values())
    planned = PointPlan(point.id, gpus, _for_node(load), process, point.accuracy is not None, notes, stand_in)
    return replace(
        planned, gpus_held=stage.gpus_held(site.cluster), needs_new_prompts=bool(unflushed_caches(stage.roles))
    )


def _for_node(load: PointLoad) -> LoadPlan:
    return LoadPlan(
        client=load.client.kind,
        concurrency=load.concurrency,
        requests=load.request_limit,
        warmup=load.warmup_requests,
        isl=load.isl,
        osl=load.osl,
        duration=load.duration,
        rate=load.rate,
        arrival=load.arrival,
        range_ratio=load.range_ratio,
        shared_prefix=load.shared_prefix,
        turns=load.turns,
        session_header=load.session_header,
        prompts_sha256=load.prompts_sha256,
        api=load.api,
        ignore_eos=load.ignore_eos,
        extra_body=dict(load.extra_body),
        seed=load.seed,
        repeats=load.repeats,
        goodput=canonical(load.goodput) if load.goodput else None,
        tolerance=Tolerances(**vars(load.tolerance)),
        processes=load.client.processes if isinstance(load.client, BuiltinClient) else None,
        sets_lengths=CLIENTS[load.client.kind].sets_lengths(load),
        salt=salt_of(canonical(load), load.request_limit, load.warmup_requests),
        precision=load.precision,
        trace_sha256=load.trace_sha256,
        speed=load.speed,
        block_size=load.block_size,
        window=load.window,
        burstiness=load.burstiness,
        content=load.content,
    )
