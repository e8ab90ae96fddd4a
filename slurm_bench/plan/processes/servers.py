"""This module builds the server processes of a deployment: its workers, services and router."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from slurm_bench.contract.placeholders import API_KEY, CODE, LOOPBACK, OUT, SCRATCH
from slurm_bench.contract.processes import RECIPE_FILES, AttachCommands, Process, Readiness, Wrapper
from slurm_bench.errors import FieldError
from slurm_bench.plan import profiling
from slurm_bench.plan.processes import access, template_variables, wrappers
from slurm_bench.plan.processes.placement import first_worker_node, place
from slurm_bench.plan.processes.services import service_processes
from slurm_bench.plan.site import Site
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.profile import Profile
from slurm_bench.stack import fabric, steps
from slurm_bench.stack.base import KeyUse, Launch, Member, Role, as_file
from slurm_bench.stack.moe import MOE_BACKENDS
from slurm_bench.stack.routers import ROUTERS, engine_stack
from slurm_bench.stack.routers.base import RouterContext, RouterStack
from slurm_bench.stack.transfers import TRANSFERS

_PYTHON_ENV_PREFIXES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "HF_", "PIP_")
"""Prefixes of the engine's variables that a router needs in order to run in the engine's Python."""
_STACKS_ON_ABORT = {"PYTHONFAULTHANDLER": "1"}
"""With this variable, a Python process logs its stacks when it crashes, or when the agent aborts it after a hang."""


def _health_check(process: Process) -> Readiness:
    paths = filter(None, (process.routes["health"], process.routes.get("fallback")))
    return Readiness(http=[f"{process.url}{path}" for path in paths])


class ServerPlanner:
    """Builds the processes of one deployment: its workers, its services and its router."""

    def __init__(
        self,
        roles: Sequence[Role],
        site: Site,
        startup_s: float,
        profile: Profile | None = None,
        key: KeyUse = KeyUse.OFF,
    ) -> None:
        self._roles = roles
        self._site = site
        self._startup_s = startup_s
        self._profile = profile
        self._deployment = deployment = roles[0].deployment
        self._engine = engine_stack(deployment)
        self._model_path = site.model_path(deployment.model)
        self._key = key
        placed = place(roles)
        self._is_multi_node = any(member.node for member in placed)
        self.one_host = not self._is_multi_node or site.cluster.is_local
        self.members = [access.with_access(member, key, self.one_host) for member in placed]
        self._context = self._router_context()
        self._router = ROUTERS[deployment.router.kind] if deployment.router else None
        self.router_services = self._router.services(self._context) if self._router and self._context else {}
        self.package = self._router.package(self._context) if self._router and self._context else None
        services = {**self.router_services, **deployment.services}
        self.variables = template_variables.TemplateVariables(
            services, bool(deployment.engine.files), self.one_host, first_worker_node(deployment)
        )

    def _router_context(self) -> RouterContext | None:
        if not self._deployment.router:
            return None
        return RouterContext(
            router=self._deployment.router,
            deployment=self._deployment,
            serving=list(filter(self._engine.serves, self.members)),
            image=self._site.image(self._roles[0].image),
            startup_s=self._startup_s,
            one_host=self.one_host,
            key=self._key,
        )

    def processes(self) -> list[Process]:
        """Return all the server processes. The first is a worker, and any routers come last."""
        started = [member for member in self.members if member.rank == 0 or not self._engine.spans_by_mpi]
        workers = [self._worker(member) for member in started]
        settings = self._router.service_settings(self._context) if self._router and self._context else {}
        services = service_processes(self.variables, settings, self._roles[0], workers, self._site)
        gates = access.gates(member for member in started if access.is_behind_gate(member, self.one_host))
        return [*workers, *services, *gates, *self._router_processes()]

    def _socket_env(self, member: Member) -> dict[str, str]:
        """Return the variables that select the network interface for the collectives of a worker's ranks."""
        if member.address == LOOPBACK and not self._site.cluster.is_local:
            return dict.fromkeys(fabric.SOCKETS, "lo")
        return dict(fabric.SOCKETS) if self._is_multi_node else {}

    def _launch(self, member: Member) -> Launch:
        """Combine a worker's settings from all sources, in the order that `EngineStack` describes."""
        role, engine, deployment = member.role, self._engine, self._deployment
        launch = Launch(env={**_STACKS_ON_ABORT, **self._socket_env(member)})
        launch |= engine.launch(member, self._model_path, self._startup_s)
        for flags in engine.revision_flags(role, self._model_path, self._site.revisions).values():
            launch |= Launch(args=flags)
        if isinstance(deployment, Disaggregated) and deployment.transfer:
            launch |= Launch(env=TRANSFERS[deployment.transfer.kind].env)
            launch |= engine.transfer_launch(deployment.transfer, member)
        if role.workers.moe:
            launch |= Launch(env=MOE_BACKENDS[role.workers.moe.kind].env) | engine.moe_launch(role.workers.moe, role)
        if self._router and self._context:
            launch |= self._router.worker_launch(self._context, member)
        if self._profile and profiling.plan_capture(member, self._profile):
            launch |= engine.profile_launch(self._profile, role)
        # The key's flags are applied twice: to come before the recipe's flags, and to replace its `api-key: true`.
        api_key = engine.api_key_launch(member)
        return engine.with_user_args(launch | api_key, engine.normalize_args(role.args), member) | api_key

    def _worker(self, member: Member) -> Process:
        role, engine, site = member.role, self._engine, self._site
        if site.runtime != "none" and not role.image:
            problem = f"is missing, and {site.cluster.name} runs {site.runtime}. Name one."
            raise FieldError("deployment.engine.image", problem)
        launch = self._launch(member)
        words, files = engine.render_args(launch)
        argv = [*engine.program(member, self._model_path), *words]
        process = Process(member.name, role.name, member.node, list(member.gpus), argv, launch.env, ports=launch.ports)
        process.image = site.image(role.image)
        process.graceful = True
        process.files = launch.files | files
        process.capture = profiling.plan_capture(member, self._profile)
        process.attach = AttachCommands()
        if engine.serves(member):
            process.url = access.gate_url(member) if access.is_behind_gate(member, self.one_host) else member.url
            process.routes = dict(engine.routes_for(role))
            process.ready = engine.readiness(member) or _health_check(process)
        env = role.env
        if engine.spans_by_mpi and member.spans_nodes:
            process.spans = list(member.nodes[1:])
            env = {**env, steps.TASKS_VARIABLE: "1", **dict.fromkeys(steps.PER_TASK_VARIABLES)}
        process = self._finalize(process, env, role)
        if process.spans:
            self._run_as_mpi_step(process, role)
        if role.wrapper:
            process.wrappers.append(Wrapper("user", role.wrapper))
        wrappers.add_profiler(process)
        wrappers.add_modules(process)
        return process

    def _recipe_files(self, node: int) -> dict[str, str]:
        """Return the recipe's `engine.files`, with their template variables filled in for this node."""
        files = {}
        for name, content in self._deployment.engine.files.items():
            if isinstance(content, str):
                files[RECIPE_FILES + name] = self.variables.fill_script(content, node)
            elif content is not None:
                files[RECIPE_FILES + name] = self.variables.fill(as_file(content), node)
        return files

    def _finalize(self, process: Process, env: Mapping[str, str | None], base_role: Role | None) -> Process:
        """Fill in the process's template variables, apply the recipe's `env`, and put it in its container.

        `base_role` is the role whose mounts, setup lines and Python the process uses. A standalone router has none.
        """

        def filled(text: str) -> str:
            return self.variables.fill(text, process.node)

        process.argv = list(map(filled, process.argv))
        process.env = {name: filled(value) for name, value in process.env.items()}
        process.files = {name: filled(text) for name, text in process.files.items()}
        process.needs += dict.fromkeys(
            self.variables.process_name(name, node) for name in self.variables.services for node in process.nodes
        )
        env = {name: value and filled(value) for name, value in env.items()}
        env |= {name: value for name, value in process.env.items() if value == API_KEY}  # No other key would work.
        if not base_role:
            return self._site.finish(process, env, paths=[OUT] if process.files else [])
        process.files |= self._recipe_files(process.node)
        process.mounted = [mount.partition(":")[0] for mount in base_role.mounts]
        paths = [self._model_path, OUT, *([CODE] if self.package else ())]
        if any(SCRATCH in value for value in process.env.values()):
            paths.append(SCRATCH)
        wrappers.add_setup(process, [self.variables.fill_script(line, process.node) for line in base_role.setup])
        vendor, by_hip = base_role.hardware.vendor, self._engine.selects_gpus_by_hip
        process = self._site.finish(process, env, vendor, paths, base_role.mounts, by_hip)
        if self.package:
            wrappers.add_package(process, self.package)
        return process

    def _run_as_mpi_step(self, process: Process, role: Role) -> None:
        if process.image and not self._site.runtime_stack.starts_tasks:
            problem = f"makes a worker across nodes, whose MPI tasks {self._site.runtime} cannot start."
            field = "dp" if role.workers.dp > 1 else "tp"
            raise FieldError(role.path(field), f"{problem} Use runtime: pyxis, or keep it within one node.")
        if not process.image:
            process.wrappers.append(steps.srun(process.name, process.nodes, len(process.gpus)))

    def _router_processes(self) -> list[Process]:
        """Return a process for each front end. A deployment without a router has none."""
        context, stack = self._context, self._router
        if not (context and stack):
            return []
        names = (f"router-{index}" for index in range(context.router.count))
        return [self._front_end(stack, replace(context, name=name)) for name in names]

    def _front_end(self, stack: RouterStack, context: RouterContext) -> Process:
        site, first = self._site, self._roles[0]
        router, command = context.router, stack.command(context)
        bundled = stack.in_engine_image and self._deployment.engine.kind == stack.engine and not router.version
        base_role = first if self.package and not router.image else None
        image = site.image(router.image or (first.image if bundled or base_role else None))
        process = Process(context.name, "router", 0, [], command.argv, command.launch.env, image=image)
        process.ports = command.launch.ports
        process.files = command.launch.files
        process.url = context.url
        process.routes = {"health": "/health"}
        process.ready = replace(_health_check(process), roster=stack.roster(context))
        if not stack.starts_first(self._deployment):
            process.needs = [member.name for member in context.serving]
        python_env = {name: value for name, value in first.env.items() if name.startswith(_PYTHON_ENV_PREFIXES)}
        process = self._finalize(process, {**python_env, **router.env} if base_role else router.env, base_role)
        process.tool = site.tool(stack.tool(context), image)
        wrappers.add_modules(process)
        return process
