"""A stage: one start of a deployment's servers, and what is measured on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from slurm_bench.plan.checks import caveats
from slurm_bench.plan.placement import place
from slurm_bench.plan.points import Point, digest_of
from slurm_bench.plan.processes import (
    Process,
    Site,
    accuracy_process,
    asks_for_key,
    client_process,
    router_process,
    worker_process,
)
from slurm_bench.spec.benchmark import Timeouts
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import Accuracy, BuiltinClient, Load
from slurm_bench.stack.base import AnyDeployment, Role
from slurm_bench.stack.clients import CLIENTS
from slurm_bench.stack.clients.base import Target
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.hardware import find_hardware
from slurm_bench.stack.moe import MOE_BACKENDS
from slurm_bench.stack.transfers import TRANSFERS


@dataclass
class Stage:
    roles: list[Role]
    timeouts: Timeouts
    servers: list[Process]
    target: Target
    points: list[tuple[Point, dict[str, Any]]] = field(default_factory=list)
    """Each with what the node needs to measure it."""
    accuracy: dict[str, Any] | None = None

    @property
    def nodes(self) -> int:
        return 1 + max(process.node for process in self.servers)

    @property
    def gpus_per_node(self) -> int:
        return max((process.gpus[-1] + 1 for process in self.servers if process.gpus), default=0)

    @property
    def processes(self) -> list[dict[str, Any]]:
        clients = [task["process"] for task in (self.accuracy, *(task for _, task in self.points)) if task]
        return [process.to_dict() for process in self.servers] + [client for client in clients if client]

    def to_dict(self) -> dict[str, Any]:
        deployment = self.target.deployment
        engine = ENGINES[deployment.engine.kind]
        parts: list[Any] = [MOE_BACKENDS[role.workers.moe.kind] for role in self.roles if role.workers.moe]
        if isinstance(deployment, Disaggregated) and deployment.transfer:
            parts.append(TRANSFERS[deployment.transfer.kind])
        return {
            "model": deployment.model,
            "dialect": engine.dialect,
            "vendor": self.roles[0].hardware.vendor,
            "url": self.target.url,
            "startup_s": self.timeouts.startup,
            "stall_s": self.timeouts.stall,
            "needs_fabric": self.nodes > 1 and any(part.needs_fabric for part in parts),
            "fakes": sorted({fake for role in self.roles for fake in engine.fakes(role.args, role.env)}),
            "servers": [process.to_dict() for process in self.servers],
            "accuracy": self.accuracy,
            "points": [task for _, task in self.points],
        }


def start_servers(deployment: AnyDeployment, timeouts: Timeouts, site: Site) -> Stage:
    hardware = find_hardware(deployment.hardware or "", site.cluster)
    roles = [Role(deployment, key, hardware, site.cluster.images) for key in deployment.roles]
    members = place(roles)
    networked = any(member.node for member in members)
    servers = [worker_process(member, site, networked, timeouts.startup) for member in members]
    leaders = [member for member in members if member.rank == 0]
    if deployment.router:
        servers.append(router_process(deployment, leaders, site, timeouts.startup))
    url = servers[-1].url if deployment.router else leaders[0].url
    tokenizer = "<<path:tokenizer>>" if site.rehearse else site.model_path(deployment.model)
    target = Target(deployment, url or "", tokenizer, site.rehearse, site.cluster.images, asks_for_key(roles))
    return Stage(roles, timeouts, servers, target)


def stages_for(points: Sequence[Point], site: Site) -> list[Stage]:
    """The stages of points that share their servers: one, or two if accuracy overrides a setting."""
    first = points[0]
    longest = {
        name: max(getattr(point.timeouts, name) or 0 for point in points) or None for name in Timeouts.model_fields
    }
    stage = start_servers(first.deployment, Timeouts.parse(longest), site)
    stage.points = [(point, measurement(point, stage, site)) for point in points]
    accuracy = first.accuracy
    if not accuracy:
        return [stage]
    if not accuracy.override or not _evaluates(accuracy, site):
        stage.accuracy = _evaluation(accuracy, stage.target, site)
        return [stage]
    changes = {
        f"{role}.{name}": value
        for role in first.deployment.roles
        for name, value in accuracy.override.to_dict().items()
    }
    own = start_servers(first.deployment.with_(changes), stage.timeouts, site)
    own.accuracy = _evaluation(accuracy, own.target, site)
    return [own, stage]


def _evaluates(accuracy: Accuracy, site: Site) -> bool:
    """A simulator knows no answers, so a rehearsal runs only a task that the user brought."""
    return not site.rehearse or bool(accuracy.include_path)


def _evaluation(accuracy: Accuracy, target: Target, site: Site) -> dict[str, Any]:
    process = accuracy_process(accuracy, target, site).to_dict() if _evaluates(accuracy, site) else None
    override = accuracy.override.to_dict() if accuracy.override else None
    return {
        "task": accuracy.task,
        "min": accuracy.min,
        "metric": accuracy.metric,
        "override": override,
        "process": process,
    }


def measurement(point: Point, stage: Stage, site: Site) -> dict[str, Any]:
    """All that the node needs to know about a point, but for the number of its attempt."""
    load, notes = point.load, caveats(point.load, stage.roles)
    if site.rehearse and (stand_in := CLIENTS[load.client.kind].stand_in(load)):
        notes.append(f"In this rehearsal the built-in client stands in for {load.client.kind}.")
        load = stand_in
    return {
        "id": point.id,
        "gpus": sum(point.gpus.values()),
        "needs_accuracy": point.accuracy is not None,
        "load": _load(load),
        "process": client_process(load, stage.target, site).to_dict(),
        "notes": notes,
    }


_AS_GIVEN = (
    "isl", "osl", "duration", "rate", "arrival", "range_ratio", "shared_prefix", "turns", "session_header",
    "prompts_sha256", "api", "ignore_eos", "seed", "repeats",
)  # fmt: skip


def _load(load: Load) -> dict[str, Any]:
    sizes = {"concurrency": load.concurrency[0], "requests": load.request_limit, "warmup": load.warmup_requests}
    return {
        **{name: getattr(load, name) for name in _AS_GIVEN},
        **sizes,
        "client": load.client.kind,
        "processes": load.client.processes if isinstance(load.client, BuiltinClient) else None,
        "sets_lengths": CLIENTS[load.client.kind].sets_lengths(load),
        "extra_body": dict(load.extra_body),
        "goodput": load.goodput.to_dict() if load.goodput else None,
        "tolerance": vars(load.tolerance),
        # Equal loads get equal prompts on every deployment, and different loads on one deployment share none.
        "salt": digest_of([load.to_dict() | {"prompts": None}, sizes])[:12],
    }
