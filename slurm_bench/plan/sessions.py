"""A server session is one start of a deployment's servers, together with all that is measured on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from slurm_bench.contract.identity import Dependencies
from slurm_bench.contract.ids import prompt_salt
from slurm_bench.contract.plan import AccuracyPlan, LoadPlan, PointPlan, SearchPlan, SessionPlan, Tolerances
from slurm_bench.contract.processes import Process
from slurm_bench.plan import profiling
from slurm_bench.plan.dependencies import list_dependencies
from slurm_bench.plan.fit.sources import memory_key
from slurm_bench.plan.points import PlannedSearch, Point, WorkItem
from slurm_bench.plan.processes import access
from slurm_bench.plan.processes.clients import accuracy_process, client_process
from slurm_bench.plan.processes.placement import first_worker_node
from slurm_bench.plan.processes.routing import routing_cycle
from slurm_bench.plan.processes.servers import ServerPlanner
from slurm_bench.plan.read_ahead import weights_by_node
from slurm_bench.plan.resolve import build_roles, for_route, route_of
from slurm_bench.plan.resources import Resources
from slurm_bench.plan.searches import parameters_for
from slurm_bench.plan.site import Site
from slurm_bench.plan.validation.checks import caveats, unflushed_caches
from slurm_bench.spec.base import canonical
from slurm_bench.spec.benchmark import Timeouts
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import Accuracy, BuiltinClient, PointLoad
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import AnyDeployment, KeyUse, Role
from slurm_bench.stack.clients import CLIENTS
from slurm_bench.stack.clients.base import Target
from slurm_bench.stack.engines import all_diagnostics
from slurm_bench.stack.moe import MOE_BACKENDS
from slurm_bench.stack.routers import ROUTERS, engine_stack, router_needs
from slurm_bench.stack.transfers import TRANSFERS


@dataclass
class ServerSession:
    site: Site
    roles: list[Role]
    timeouts: Timeouts
    servers: list[Process]
    target: Target
    """The URL, the model's name and the tokenizer that the clients use."""
    key: KeyUse
    profile: Profile | None = None
    work: list[WorkItem] = field(default_factory=list)
    point_plans: dict[str, PointPlan] = field(default_factory=dict)
    """The load and the client of each item of `work`, by id. A search has those of its upper bound."""
    accuracy: Accuracy | None = None
    accuracy_process: Process | None = None

    @property
    def deployment(self) -> AnyDeployment:
        return self.target.deployment

    @property
    def nodes(self) -> int:
        return 1 + max((max(process.nodes) for process in self.servers), default=0)

    @property
    def worker_nodes(self) -> int:
        return self.nodes - first_worker_node(self.deployment)

    @property
    def gpus_per_node(self) -> int:
        """The number of GPUs that the fullest node needs."""
        return max((process.gpus[-1] + 1 for process in self.servers if process.gpus), default=0)

    @property
    def resources(self) -> Resources:
        """The nodes and GPUs that the servers need."""
        return Resources(self.site.cluster, self.deployment.hardware, self.nodes, self.gpus_per_node)

    @property
    def processes(self) -> list[Process]:
        evaluation = [self.accuracy_process] if self.accuracy_process else []
        return [*self.servers, *evaluation, *(plan.process for plan in self.point_plans.values())]

    @property
    def needs_fabric(self) -> bool:
        """Whether the servers need RDMA between their nodes."""
        needs = [MOE_BACKENDS[role.workers.moe.kind].needs_fabric for role in self.roles if role.workers.moe]
        if isinstance(self.deployment, Disaggregated) and self.deployment.transfer:
            needs.append(TRANSFERS[self.deployment.transfer.kind].needs_fabric)
        return self.worker_nodes > 1 and any(needs)

    @property
    def fakes(self) -> list[str]:
        """The settings that make the servers' output wrong on purpose."""
        return sorted({fake for role in self.roles for fake in engine_stack(self.deployment).fakes(role)})

    def workers(self) -> Iterator[tuple[Role, Process]]:
        """Yield each role whose workers load weights, with the role's first process."""
        for role in self.roles:
            yield role, next(process for process in self.servers if process.role == role.name)

    def dependencies(self) -> list[Dependencies]:
        """Return what the servers load from the cluster's disks."""
        return list_dependencies(self.roles, self.servers, self.site)

    def for_node(self, attempts: Mapping[str, int]) -> SessionPlan:
        """Return the session as plan.json holds it. `attempts` has the attempt number of each item that is rerun."""
        deployment, engine = self.deployment, engine_stack(self.deployment)
        diagnostics = engine.diagnostics or all_diagnostics()
        if deployment.router:
            diagnostics += ROUTERS[deployment.router.kind].diagnostics
        plans = {name: replace(plan, attempt=attempts.get(name, 1)) for name, plan in self.point_plans.items()}
        points = [item for item in self.work if isinstance(item, Point)]
        return SessionPlan(
            model=self.target.model,
            dialect=engine.dialect,
            url=self.target.url,
            startup_s=self.timeouts.startup,
            startup_stall_s=self.timeouts.startup_stall,
            longest_startup_s=self.timeouts.longest_startup,
            stall_s=self.timeouts.stall,
            needs_fabric=self.needs_fabric,
            fakes=self.fakes,
            diagnostics=diagnostics,
            servers=self.servers,
            accuracy=self._accuracy_plan(),
            points=[plans[point.id] for point in points],
            searches=[
                SearchPlan(item.id, parameters_for(item, points, self.fakes), plans[item.id], plans[item.id].attempt)
                for item in self.work
                if isinstance(item, PlannedSearch)
            ],
            groups_tokens=any(engine.groups_tokens(role) for role in self.roles),
            dependencies=self.dependencies(),
            routing_cycle=routing_cycle(self.roles, self.servers),
            read_ahead=weights_by_node(self.roles, self.servers, self.site),
            memory_keys={role.name: memory_key(role, self.site) for role in self.roles},
        )

    def _accuracy_plan(self) -> AccuracyPlan | None:
        if not (accuracy := self.accuracy):
            return None
        override = canonical(accuracy.override) if accuracy.override else None
        return AccuracyPlan(accuracy.task, accuracy.min, accuracy.metric, override, self.accuracy_process)

    def plan_point(self, item: WorkItem, load: PointLoad) -> PointPlan:
        """Plan the client that sends `load` to these servers, for a point or for a search's trials."""
        # A warning that holds only at a search's upper bound must not be attached to every trial.
        notes = caveats(item.load.with_(concurrency=1) if isinstance(item, PlannedSearch) else item.load, self.roles)
        return PointPlan(
            id=item.id,
            gpus=sum(item.gpus.values()),
            load=_load_plan(load, self.deployment),
            process=client_process(load, self.target, self.site),
            needs_accuracy=item.accuracy is not None,
            notes=notes,
            needs_new_prompts=bool(unflushed_caches(self.roles)),
            gpus_held=self.resources.gpus_held,
        )


def plan_servers(
    deployment: AnyDeployment,
    timeouts: Timeouts,
    site: Site,
    profile: Profile | None = None,
    clients_send_key: bool = True,
) -> ServerSession:
    """Plan a session that starts the deployment's servers, and has no work yet."""
    if profile:
        deployment = profiling.with_key_flags(deployment, profile, build_roles(deployment, site.cluster))
        # No token arrives while a trace is written, and that must not count as a stall.
        timeouts = timeouts.with_(stall=max(timeouts.stall, profile.timeout))
    roles = build_roles(deployment, site.cluster)
    key = access.key_use(roles, clients_send_key)
    servers = ServerPlanner(roles, site, timeouts.longest_startup, profile, key).processes()
    front_ends = [process for process in servers if process.role == "router"] or servers[:1]
    urls = [process.url or "" for process in front_ends]
    tokenizer = site.model_path(deployment.model)
    model = engine_stack(deployment).served_name(roles[0], tokenizer)
    target = Target(deployment, urls[0], model, tokenizer, site.cluster.images, key is KeyUse.REQUIRED, urls)
    return ServerSession(site, roles, timeouts, servers, target, key, profile)


def plan_sessions(work: Sequence[WorkItem], site: Site) -> list[ServerSession]:
    """Plan the session of items that share a deployment.

    If `accuracy` overrides a setting of the servers, the evaluation gets a session of its own, which comes first.
    """
    first = work[0]
    longest = {name: max(getattr(item.timeouts, name) or 0 for item in work) or None for name in Timeouts.model_fields}
    clients_send_key = site.serving or all(access.sends_key(item.load) for item in work)
    deployment = for_route(first.deployment, route_of(first), site.cluster)
    session = plan_servers(deployment, Timeouts.parse(longest), site, first.profile, clients_send_key)
    session.work = sorted(work, key=lambda item: isinstance(item, PlannedSearch))
    session.point_plans = {item.id: session.plan_point(item, item.load) for item in session.work}
    sessions = [session]
    if first.accuracy:
        if first.accuracy.override:
            override = canonical(first.accuracy.override)
            changes = {f"{role}.{name}": value for role in first.deployment.roles for name, value in override.items()}
            sessions.insert(0, plan_servers(first.deployment.with_(changes), session.timeouts, site))
        sessions[0].accuracy = first.accuracy
        sessions[0].accuracy_process = accuracy_process(first.accuracy, sessions[0].target, site)
    return sessions


def _load_plan(load: PointLoad, deployment: AnyDeployment) -> LoadPlan:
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
        salt=prompt_salt(canonical(load), load.request_limit, load.warmup_requests),
        precision=load.precision,
        trace_sha256=load.trace_sha256,
        speed=load.speed,
        block_size=load.block_size,
        window=load.window,
        burstiness=load.burstiness,
        content=load.content,
        router_needs=router_needs(deployment, load),
    )
