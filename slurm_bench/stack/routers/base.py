"""This module defines the interface through which the planner starts and checks a router."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from slurm_bench.contract.diagnostics import Diagnostics
from slurm_bench.contract.placeholders import LOOPBACK, host, port
from slurm_bench.contract.plan import RouterNeeds
from slurm_bench.contract.processes import ROUTER, Post, Roster, Tool
from slurm_bench.errors import FieldError, suggest
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.routers import Router, RouterBase
from slurm_bench.spec.services import Service
from slurm_bench.stack.base import AnyDeployment, KeyUse, Launch, Member, Role
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.engines.base import EngineStack


def transfer_kind(deployment: AnyDeployment) -> str | None:
    return deployment.transfer.kind if isinstance(deployment, Disaggregated) and deployment.transfer else None


@dataclass(frozen=True)
class RouterContext:
    """The recipe's router, and what its stack needs to know about the workers behind it."""

    router: RouterBase
    deployment: AnyDeployment
    serving: Sequence[Member]
    """The workers' processes that accept requests."""
    image: str | None
    """The image in which the first role runs, after aliases and pinning."""
    startup_s: float
    one_host: bool
    """True if all processes can reach each other on loopback."""
    key: KeyUse
    name: str = ROUTER
    """The name of the front end that is being planned."""

    @property
    def url(self) -> str:
        """The front end's URL. It is on loopback, because only the clients call it and they run on its node."""
        return f"http://{LOOPBACK}:{port(self.name, 'http')}"

    @property
    def index(self) -> int:
        """The front end's position among the deployment's front ends."""
        return int(self.name.rpartition("-")[2])

    def address(self, node: int) -> str:
        """Return the address at which the deployment's other processes reach a node."""
        return LOOPBACK if self.one_host else host(node)


@dataclass(frozen=True)
class ServiceSettings:
    """What one of a router's services, such as etcd, needs besides its command, for example to require the API key."""

    launch: Launch
    posts: Sequence[Post] = ()
    """The requests to send once the service is up. Their URLs are only paths."""


@dataclass(frozen=True)
class RouterCommand:
    argv: list[str]
    launch: Launch
    """The router's variables, ports and files. Its flags are already in `argv`."""


class RouterStack(ABC):
    engine: str | None = None
    """The engine whose prefill and decode workers this router can route between."""
    worker_stacks: Mapping[str, EngineStack] = {}
    """The engines whose workers this router starts in a special way. If there are any, it supports no others."""
    version = ""
    """The release that is installed if the recipe pins none."""
    policies: tuple[str, ...]
    stateful_policies: tuple[str, ...] = ()
    """The policies that choose by what a front end has routed before, and do not share that with other front ends."""
    diagnostics = Diagnostics()
    owned: Mapping[str, str] = {}
    """The flags that only the planner may set, each with advice for a recipe that gives it."""
    ignored_fields: Mapping[str, str] = {}
    """The fields of the recipe's `router` that have no effect on this router, each with advice."""
    in_engine_image = False
    """True if the images of `engine` contain this router."""
    simulated_as: str | None = None
    """The router that the simulator imitates in a rehearsal. With None, the real router runs."""
    takes_key = True
    """True if the router can work with an API key."""

    @abstractmethod
    def command(self, context: RouterContext) -> RouterCommand:
        """Return the router's whole command, including the recipe's `router.args`."""

    def worker_launch(self, context: RouterContext, member: Member) -> Launch:
        """Return the settings that a worker needs in order to work behind this router."""
        return Launch()

    def services(self, context: RouterContext) -> dict[str, Service]:
        """Return the services that the router and its workers need. A recipe's service of the same name wins."""
        return {}

    def service_settings(self, context: RouterContext) -> dict[str, ServiceSettings]:
        """Return the settings of each of the `services` that the recipe has not replaced."""
        return {}

    def passes_key(self, deployment: AnyDeployment) -> bool:
        """Return whether the router sends the API key with its requests to the workers."""
        return self.takes_key

    def roster(self, context: RouterContext) -> Roster | None:
        """Return the page that lists the router's workers, so that the load can wait until all have registered."""
        return None

    def tool(self, context: RouterContext) -> Tool | None:
        """Return the program that the node must find or install if the router runs outside a container."""
        return None

    def package(self, context: RouterContext) -> Tool | None:
        """Return a package that the engine's Python needs. The router then runs in the workers' environment."""
        return None

    def rehearsal_settings(self, router: Router) -> dict[str, object]:
        """Return the fields that must change for the router to work with simulated workers."""
        return {}

    def starts_first(self, deployment: AnyDeployment) -> bool:
        """Return whether the router starts without waiting for the workers, which then register with it."""
        return False

    def addresses_ranks(self, deployment: AnyDeployment) -> bool:
        """Return whether the policy chooses among DP ranks, and not only among workers."""
        return False

    def why_only_one(self, transfer: str | None) -> str | None:
        """Return why several of these routers cannot work together, with this kind of KV transfer. None if they can."""
        return None

    def needs(self, deployment: AnyDeployment, load: PointLoad) -> RouterNeeds:
        """Return what the load's requests must look like for the policy to get what it routes by."""
        return RouterNeeds()

    def load_warnings(self, deployment: AnyDeployment, load: PointLoad) -> list[str]:
        """Return what the router will overlook in this load, however the client sends it."""
        return []

    def predict_rejection(self, role: Role) -> None:
        """Raise `FieldError` for a worker setting that the router cannot serve. An unchanged rerun only warns."""
        return None

    def supports(self, deployment: AnyDeployment) -> bool:
        """Return whether this router can route to the deployment's workers."""
        if self.worker_stacks:
            return deployment.engine.kind in self.worker_stacks
        return not isinstance(deployment, Disaggregated) or deployment.engine.kind == self.engine

    def validate(self, router: RouterBase, deployment: AnyDeployment) -> list[str]:
        """Raise `FieldError` if the router cannot be planned, which is always an error. Return any warnings."""
        if not self.supports(deployment):
            kind, is_disaggregated = deployment.engine.kind, isinstance(deployment, Disaggregated)
            what = f"the prefill and decode of {kind}" if is_disaggregated else f"aggregated {kind} workers"
            instead = ENGINES[kind].router_for(is_disaggregated)
            raise FieldError("deployment.router", f"is {router.kind}, which cannot front {what}. Use {instead}.")
        return self._check_count(router, deployment) + self._check_policy(router)

    def _check_count(self, router: RouterBase, deployment: AnyDeployment) -> list[str]:
        if router.count == 1:
            return []
        if reason := self.why_only_one(transfer_kind(deployment)):
            raise FieldError("deployment.router.count", f"is {router.count}, but {reason}. Remove it.")
        if router.policy not in self.stateful_policies:
            return []
        return [
            f"Under the policy {router.policy}, each of the {router.count} front ends knows only the requests that it "
            "has routed itself, so they may choose workers less well than one would."
        ]

    def _check_policy(self, router: RouterBase) -> list[str]:
        if not router.policy or router.policy in self.policies:
            return []
        title = f"{router.kind} {self.version}".strip()
        problem = f'"{router.policy}" is no policy of {title}. {suggest(router.policy, self.policies)}'
        if router.image or router.version not in (None, self.version):
            return [problem]
        raise FieldError("deployment.router.policy", problem)
