"""Turn a planned job into a rehearsal, in which the simulator plays the engines and no GPU is requested.

The rest of the planner plans real jobs, and `rehearse` is the one place that changes them. The engines' command lines
stay as they were planned, because the simulator checks their flags.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from slurm_bench.contract.identity import Dependencies
from slurm_bench.contract.placeholders import CODE, TOKENIZER, TOOL, is_path, port
from slurm_bench.contract.plan import JobPlan, PointPlan
from slurm_bench.contract.processes import Process, Readiness, Tool, Wrapper
from slurm_bench.errors import FieldError
from slurm_bench.plan.jobs import BenchmarkTask, Job, ServeTask
from slurm_bench.plan.points import WorkItem
from slurm_bench.plan.processes.clients import accuracy_process, client_process
from slurm_bench.plan.processes.servers import ServerPlanner
from slurm_bench.plan.resolve import build_roles
from slurm_bench.plan.sessions import ServerSession
from slurm_bench.plan.site import expand_home
from slurm_bench.spec.load import AIPerf, BuiltinClient, CustomClient
from slurm_bench.stack.base import PYTHON, Member, Role
from slurm_bench.stack.clients import CLIENTS
from slurm_bench.stack.routers import ROUTERS, engine_stack


def rehearse(job: Job) -> Job:
    """Return the rehearsal of a job that runs benchmarks or `serve`."""
    assert isinstance(job.task, BenchmarkTask | ServeTask)
    sessions = [_simulated_session(session) for session in job.sessions]
    task = replace(job.task, sessions=_without_evaluations(sessions))
    return _RehearsedJob(job.name, job.title, job.resources.without_gpus(cpus_per_gpu=2), task, job.site)


class _RehearsedJob(Job):
    def for_node(self, attempts: Mapping[str, int] | None = None) -> JobPlan:
        plan = super().for_node(attempts)
        # `serve` does not know yet whether one of its clients will need a tokenizer.
        makes_tokenizer = plan.makes_tokenizer or isinstance(self.task, ServeTask)
        return replace(plan, simulated=True, makes_tokenizer=makes_tokenizer, fabric=replace(plan.fabric, check=False))


class _RehearsedSession(ServerSession):
    """The simulator loads no weights, so nothing is fetched or pinned, and a missing path is not an error."""

    def workers(self) -> Iterator[tuple[Role, Process]]:
        return iter(())

    def dependencies(self) -> list[Dependencies]:
        relaxed = []
        for entry in super().dependencies():
            on_disk = [location for location in entry.locations if is_path(expand_home(location.path))]
            locations = [replace(location, required=False) for location in on_disk]
            relaxed.append(replace(entry, locations=locations, named_paths=[], models=[]))
        return relaxed


def _simulated_session(real: ServerSession) -> ServerSession:
    session = _RehearsedSession(**vars(real))
    session.servers = _simulated_servers(real)
    session.target = replace(real.target, tokenizer=TOKENIZER)
    session.point_plans = dict(real.point_plans)
    for item in real.work:
        if not isinstance(item.load.client, BuiltinClient):
            session.point_plans[item.id] = _plan_external_client(item, session)
    if real.accuracy:
        session.accuracy_process = _optional_tool(accuracy_process(real.accuracy, session.target, real.site))
    return session


def _without_evaluations(sessions: list[ServerSession]) -> list[ServerSession]:
    """Skip every accuracy task except the user's own, because the simulator cannot solve a real task."""
    for session, following in zip_longest(sessions, sessions[1:]):
        if session.accuracy and not session.accuracy.include_path:
            session.accuracy_process = None
            if not session.work:  # These servers were only started for the evaluation.
                following.accuracy, session.accuracy = session.accuracy, None
    return [session for session in sessions if session.work or session.accuracy] or sessions


def _simulated_servers(session: ServerSession) -> list[Process]:
    """Plan the session's servers again, with the simulator in place of each program that cannot run for real."""
    deployment, site = session.deployment, session.site
    changes: dict[str, object] = {f"{part}.setup": None for part in ("engine", *deployment.roles)}
    router = ROUTERS[deployment.router.kind] if deployment.router else None
    if router and deployment.router:
        settings = {"image": None, **router.rehearsal_settings(deployment.router)}
        changes |= {f"router.{name}": value for name, value in settings.items()}
    roles = build_roles(deployment.with_(changes), site.cluster)
    profile = session.profile and session.profile.with_(kind="torch")
    planner = ServerPlanner(roles, site, session.timeouts.longest_startup, profile, session.key)
    # Dynamo's front end is real, and the simulator registers with it through the same package.
    package = planner.package and replace(planner.package, minimum=planner.package.version, program="python3")
    package = site.tool(package, None)
    members = {member.name: member for member in planner.members}
    servers = planner.processes()
    for process in servers:
        if process.is_worker:
            _simulate_worker(process, members[process.name], package)
        elif process.role == "service" and process.name.rpartition("-")[0] not in planner.router_services:
            _simulate_service(process, planner.variables.host(process.node))
        elif process.role == "router" and router and router.simulated_as:
            process.wrappers, process.tool = [_simulator({"proxy": router.simulated_as})], None
        elif process.role == "router" and package:
            process.wrappers = [wrapper for wrapper in process.wrappers if wrapper.kind != "package"]
            process.tool = package
        process.tool = process.tool and replace(process.tool, any_version=True)
    return servers


def _simulator(settings: Mapping[str, object], python: Sequence[str] = PYTHON) -> Wrapper:
    return Wrapper("simulator", [*python, "simulate", json.dumps(settings)])


def _simulate_worker(process: Process, member: Member, package: Tool | None) -> None:
    role, deployment = member.role, member.role.deployment
    engine = engine_stack(deployment)
    if not engine.simulated_as:
        problem = f"is {deployment.engine.kind}, which the simulator does not know. It cannot be rehearsed."
        raise FieldError("deployment.engine", problem)
    settings = {
        "engine": engine.simulated_as,
        "role": role.name,
        "worker": member.worker,
        "gpus": role.workers.gpus,
        "host": member.http_host,
        "address": member.address,
        "port": port(member.name, "http"),
        "user_flags": list(engine.normalize_args(role.args)),
    }
    process.wrappers, process.tool = [_simulator(settings)], package
    if package:
        settings["dynamo"] = {"model": deployment.model, "tokenizer": TOKENIZER}
        process.wrappers = [_simulator(settings, python=(TOOL, "-I", CODE))]


def _simulate_service(process: Process, host: str) -> None:
    """Replace one of the recipe's services by a program that only listens on the service's ports."""
    process.wrappers = [_simulator({"service": [port(process.name, name) for name in process.ports], "host": host})]
    process.env, process.unset, process.files, process.tool = {}, [], {}, None
    process.ready = Readiness(tcp=process.ready.tcp, http=process.ready.http)


def _plan_external_client(item: WorkItem, session: ServerSession) -> PointPlan:
    """Plan a point whose client is not the built-in one. The built-in client replaces a client that cannot run."""
    load, kind = item.load, item.load.client.kind
    if builtin_load := CLIENTS[kind].rehearsal_load(load):
        plan = session.plan_point(item, builtin_load)
        return replace(plan, notes=[*plan.notes, f"In this rehearsal the built-in client stands in for {kind}."])
    if isinstance(load.client, AIPerf):
        load = load.with_({"client.tokenizer": None})
    plan = session.plan_point(item, load)
    if plan.process.tool and not isinstance(load.client, CustomClient):
        plan = replace(plan, stand_in=client_process(load.with_(client="builtin"), session.target, session.site))
    return replace(plan, process=_optional_tool(plan.process))


def _optional_tool(client: Process) -> Process:
    """Return the client such that any installed version of its program will do, and a missing one is no error."""
    return replace(client, tool=client.tool and replace(client.tool, any_version=True, optional=True))
