"""What the planner asks of a router."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from slurm_bench.contract.diagnostics import Diagnostics
from slurm_bench.contract.placeholders import LOOPBACK, host, port
from slurm_bench.contract.processes import ROUTER, Post, Roster, Tool
from slurm_bench.errors import FieldError, suggest
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.routers import Router, RouterBase
from slurm_bench.spec.services import Service
from slurm_bench.stack.base import AnyDeployment, KeyUse, Launch, Member, Role
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.engines.base import EngineStack

URL = f"http://{LOOPBACK}:{port(ROUTER, 'http')}"
"""Only the clients call a router, and they run on its node."""


@dataclass(frozen=True)
class Front:
    """A router, and what it stands in front of."""

    router: RouterBase
    deployment: AnyDeployment
    serving: Sequence[Member]
    """The workers' processes that take requests."""
    image: str | None
    """The first role's, as it runs."""
    startup_s: float
    one_host: bool
    key: KeyUse

    def address(self, node: int) -> str:
        """Where the deployment's other processes reach that node."""
        return LOOPBACK if self.one_host else host(node)


@dataclass(frozen=True)
class Credentials:
    """What makes one of a router's own services ask for the job's key."""

    launch: Launch = field(default_factory=Launch)
    posts: Sequence[Post] = ()
    """Requests to send once it is up. Their URLs are paths."""


@dataclass(frozen=True)
class Command:
    argv: list[str]
    launch: Launch = field(default_factory=Launch)
    """Its variables, ports and files."""


class RouterStack(ABC):
    engine: str | None = None
    """The engine whose prefill and decode it can front."""
    workers_of: Mapping[str, EngineStack] = {}
    """The engines that it starts in a way of its own. With any, it fronts no other."""
    version = ""
    """What is installed where the recipe pins nothing."""
    policies: tuple[str, ...]
    diagnostics = Diagnostics()
    owned: Mapping[str, str] = {}
    ignores: Mapping[str, str] = {}
    """The fields of its spec that do not reach it, with what to do instead."""
    in_engine_image = False
    simulated_as: str | None = None
    """Where a rehearsal cannot have the real one: what the simulator plays in its place."""
    takes_key = True

    @abstractmethod
    def command(self, front: Front) -> Command: ...

    def for_worker(self, front: Front, member: Member) -> Launch:
        """What a worker must be told of it."""
        return Launch()

    def services(self, front: Front) -> dict[str, Service]:
        """What it and the workers need. The recipe's own of the same name replaces each."""
        return {}

    def credentials(self, front: Front) -> dict[str, Credentials]:
        """For those of its `services` that the recipe has not replaced."""
        return {}

    def passes_key(self, deployment: AnyDeployment) -> bool:
        """Whether its requests reach the workers with the API key."""
        return self.takes_key

    def roster(self, front: Front) -> Roster | None:
        return None

    def tool(self, front: Front) -> Tool | None:
        """What it runs outside a container."""
        return None

    def package(self, front: Front) -> Tool | None:
        """What the engine's Python must have, for the workers and for the router, which then runs as they do."""
        return None

    def rehearsal_settings(self, router: Router) -> dict[str, object]:
        """Return the fields that must change for the router to work with simulated workers."""
        return {}

    def starts_first(self, deployment: AnyDeployment) -> bool:
        return False

    def predict_rejection(self, role: Role) -> None:
        """Raise `FieldError` for a setting of the workers that the router cannot serve."""
        return None

    def fronts(self, deployment: AnyDeployment) -> bool:
        if self.workers_of:
            return deployment.engine.kind in self.workers_of
        return not isinstance(deployment, Disaggregated) or deployment.engine.kind == self.engine

    def validate(self, router: RouterBase, deployment: AnyDeployment) -> list[str]:
        if not self.fronts(deployment):
            kind = deployment.engine.kind
            what = f"the prefill and decode of {kind}" if isinstance(deployment, Disaggregated) else f"{kind} workers"
            instead = ENGINES[kind].router_for(isinstance(deployment, Disaggregated))
            raise FieldError("deployment.router", f"is {router.kind}, which cannot front {what}. Use {instead}.")
        if not router.policy or router.policy in self.policies:
            return []
        title = f"{router.kind} {self.version}".strip()
        problem = f'"{router.policy}" is no policy of {title}. {suggest(router.policy, self.policies)}'
        if router.image or router.version not in (None, self.version):
            return [problem]
        raise FieldError("deployment.router.policy", problem)
