"""The exact command of every process: workers, router and clients, inside their containers if any."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from slurm_bench.errors import FieldError
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.engines import Program
from slurm_bench.spec.load import Accuracy, Load
from slurm_bench.stack import fabric
from slurm_bench.stack.base import (
    API_KEY,
    KEY_FLAGS,
    KEY_VARIABLE,
    PYTHON,
    AnyDeployment,
    Launch,
    Member,
    Role,
    Tool,
    host,
    overlay,
    port,
    render,
)
from slurm_bench.stack.clients import CLIENTS, lm_eval
from slurm_bench.stack.clients.base import Target
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.moe import MOE_BACKENDS
from slurm_bench.stack.routers import ROUTERS
from slurm_bench.stack.routers.base import NAME as ROUTER
from slurm_bench.stack.runtimes import RUNTIMES
from slurm_bench.stack.runtimes.base import CACHE, Container
from slurm_bench.stack.transfers import TRANSFERS

_CLIENT_KEY = {"OPENAI_API_KEY": API_KEY}


@dataclass
class Process:
    name: str
    role: str
    node: int
    gpus: list[int]
    argv: list[str]
    env: dict[str, str]
    unset: list[str] = field(default_factory=list)
    ports: dict[str, int] = field(default_factory=dict)
    image: str | None = None
    launcher: list[str] = field(default_factory=list)
    """What runs `argv`: a container runtime, or the simulator."""
    cleanup: list[str] = field(default_factory=list)
    env_prefix: str = ""
    tool: dict[str, Any] | None = None
    url: str | None = None
    routes: dict[str, Any] = field(default_factory=dict)
    after_workers: bool = False
    files: dict[str, str] = field(default_factory=dict)
    """Texts that are written into a client's folder before it starts."""

    def to_dict(self) -> dict[str, Any]:
        always = ("name", "role", "node", "gpus", "argv", "env")
        return {name: value for name, value in vars(self).items() if value or name in always}


@dataclass(frozen=True)
class Site:
    """A cluster as one submission uses it."""

    cluster: ClusterSpec
    rehearse: bool
    pins: Mapping[str, str] = field(default_factory=dict)
    """Images, and the digests that an earlier attempt ran."""
    repeating: bool = False
    """Stored points are planned again as they are. An earlier release took them, so they are not refused now."""

    @property
    def runtime(self) -> str:
        return "none" if self.rehearse else self.cluster.runtime

    def model_path(self, model: str) -> str:
        return _at_home(self.cluster.models.get(model, model))

    def image(self, name: str | None) -> str | None:
        if name is None or self.runtime == "none":
            return None
        name = self.cluster.images.get(name, name)
        return _at_home(self.pins.get(name, name))

    def finish(
        self, process: Process, user_env: Mapping[str, str | None], vendor: str = "none", paths: Sequence[str] = ()
    ) -> Process:
        """Lay the cluster's and the user's variables over ours, and put the process in its container."""
        runtime = RUNTIMES[self.runtime]
        visible = runtime.gpu_env(vendor, tuple(process.gpus), bool(process.image)) if process.gpus else {}
        env = {**process.env, **self.cluster.env, **user_env, **visible}
        process.env = {name: value for name, value in env.items() if value is not None}
        process.unset = [name for name, value in env.items() if value is None]
        if not process.image:
            return process
        wanted = [*paths, *filter(None, (process.env.get("HF_HOME"), process.env.get("HF_HUB_CACHE")))]
        mounts = [*self.cluster.mounts, f"{CACHE}:{CACHE}"]
        for path in dict.fromkeys(wanted):
            covered = any(f"{path}/".startswith(mount.split(":")[1].rstrip("/") + "/") for mount in mounts)
            if path.startswith(("/", "<<path:")) and not covered:
                mounts.append(f"{path}:{path}")
        process.env.setdefault("HF_HOME", f"{CACHE}/huggingface")
        names = (*process.env, *self.cluster.secrets)
        gpus = tuple(process.gpus)
        wrapping = runtime.wrap(
            Container(process.name, process.image, vendor, gpus, names, tuple(mounts), self.cluster.runtime_args)
        )
        process.launcher, process.cleanup, process.env_prefix = wrapping.launcher, wrapping.cleanup, wrapping.env_prefix
        return process

    def tool(self, tool: Tool | None, image: str | None) -> dict[str, Any] | None:
        if tool is None or image:
            return None
        return {**asdict(tool), "path": self.cluster.programs.get(tool.name)}


def _at_home(path: str) -> str:
    """No shell sees these paths, so ~ is left for the node to fill in."""
    return "<<path:home>>" + path[1:] if path.startswith("~/") else path


def asks_for_key(roles: Sequence[Role]) -> bool:
    router = roles[0].deployment.router
    return any(role.key_flags for role in roles) or bool(router and router.args.get("api-key"))


def worker_process(member: Member, site: Site, networked: bool, startup_s: float) -> Process:
    role, deployment = member.role, member.role.deployment
    engine, model_path = ENGINES[deployment.engine.kind], site.model_path(deployment.model)
    launch = Launch(env=dict(fabric.SOCKETS) if networked else {}) | engine.launch(member, model_path, startup_s)
    if isinstance(deployment, Disaggregated) and deployment.transfer:
        launch |= TRANSFERS[deployment.transfer.kind].launch(deployment.transfer, member)
    if role.workers.moe:
        launch |= MOE_BACKENDS[role.workers.moe.kind].launch(role.workers.moe, role)
    if site.runtime != "none" and not role.image:
        raise FieldError(
            "deployment.engine.image", f"is missing, and {site.cluster.name} runs {site.runtime}. Name one."
        )
    given = engine.spelled(role.args)
    launch |= Launch(args=given)
    if role.key_flags:
        launch |= engine.protection(role)
    argv = [*engine.program(member, model_path), *render(engine.merged(launch.args))]
    process = Process(member.name, role.name, member.node, list(member.gpus), argv, launch.env, ports=launch.ports)
    process.image = site.image(role.image)
    if member.rank == 0:
        process.url, process.routes = member.url, dict(engine.routes_for(role))
    if site.rehearse:
        about = {"engine": deployment.engine.kind, "role": role.name, "gpus": role.workers.gpus,
                 "host": host(member.node), "port": port(member.name, "http"), "user_flags": list(given)}  # fmt: skip
        process.launcher = [*PYTHON, "simulate", json.dumps(about)]
    return site.finish(process, role.env, role.hardware.vendor, [model_path])


def router_process(deployment: AnyDeployment, leaders: Sequence[Member], site: Site, startup_s: float) -> Process:
    router = deployment.router
    assert router
    stack = ROUTERS[router.kind]
    launch = stack.launch(router, deployment, startup_s)
    program: Sequence[str] = stack.program
    if asks_for_key([leader.role for leader in leaders]):
        program = stack.protected_program()
        launch.env |= {**_CLIENT_KEY, KEY_VARIABLE: API_KEY}
    args = overlay(launch.args, {**router.args, "api-key": None})
    argv = [*program, *stack.workers(deployment, leaders), *render(args)]
    bundled = stack.in_engine_image and deployment.engine.kind == stack.engine and not router.version
    image = site.image(router.image or (leaders[0].role.image if bundled else None))
    process = Process(ROUTER, "router", 0, [], argv, launch.env, ports=launch.ports, image=image)
    process.tool = site.tool(stack.tool(router, deployment), image)
    process.url, process.routes = f"http://{host(0)}:{port(ROUTER, 'http')}", {"health": "/health"}
    process.after_workers = not stack.starts_first(deployment)
    return site.finish(process, router.env)


def client_process(load: Load, target: Target, site: Site) -> Process:
    stack, client = CLIENTS[load.client.kind], load.client
    launch = stack.launch(load, target)
    if not isinstance(client, Program):
        return site.finish(Process("client-0", "client", 0, [], stack.program(load, target), {}), {})
    image = site.image(client.image or (target.engine_image if stack.engine == target.deployment.engine.kind else None))
    if stack.engine and not image and site.runtime != "none":
        raise FieldError("load.client.image", f"is missing: {client.kind} comes with {stack.engine}. Name its image.")
    launch.env |= _CLIENT_KEY if target.protected else {}
    own_key = {flag: API_KEY for flag in KEY_FLAGS if client.args.get(flag)}
    argv = [*stack.program(load, target), *render(overlay(launch.args, {**client.args, **own_key}))]
    process = Process(
        "client-0", "client", 0, [], argv, launch.env, image=image, tool=site.tool(stack.tool(client), image)
    )
    env = {**dict.fromkeys(stack.unset(launch)), **client.env}
    return site.finish(process, env, paths=["<<path:out>>", target.tokenizer])


def accuracy_process(accuracy: Accuracy, target: Target, site: Site) -> Process:
    image = site.image(accuracy.image)
    env = dict(_CLIENT_KEY) if target.protected else {}
    process = Process("accuracy-0", "client", 0, [], lm_eval.command(accuracy, target), env, image=image)
    process.tool = site.tool(lm_eval.TOOL, image)
    process.files = lm_eval.files(accuracy)
    return site.finish(process, accuracy.env, paths=["<<path:out>>", accuracy.include_path or ""])
