"""What the planner asks of a router, and what the two routers have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from slurm_bench.contract.placeholders import host, port
from slurm_bench.contract.processes import Tool
from slurm_bench.contract.signs import Signs
from slurm_bench.errors import FieldError, suggest
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.engines import RouterBase
from slurm_bench.stack.base import ROUTER, AnyDeployment, Launch, Member, Role, chosen_on_node, use


class RouterStack(ABC):
    program: tuple[str, ...]
    engine: str
    """The engine whose prefill and decode it can front."""
    version: str
    """What is installed where the recipe pins nothing."""
    policies: tuple[str, ...]
    signs = Signs()
    in_engine_image = False
    owned = {
        **use("policy", "policy"),
        **use("prefill", "pd-disaggregation", "vllm-pd-disaggregation"),
        **use("transfer", "kv-connector"),
        **chosen_on_node("host", "port", "worker-urls", "prefill", "decode", "prometheus-port", "prometheus-host"),
        **chosen_on_node("vllm-discovery-address"),
    }

    @abstractmethod
    def workers(self, deployment: AnyDeployment, leaders: Sequence[Member]) -> list[str]:
        """The arguments that name the workers."""

    def launch(self, router: RouterBase, deployment: AnyDeployment, startup_s: float) -> Launch:
        return Launch(
            args={
                "host": host(0),
                "port": port(ROUTER, "http"),
                "prometheus-host": "127.0.0.1",
                "prometheus-port": port(ROUTER, "metrics"),
                "policy": router.policy or "round_robin",
                # By default they look at a starting worker every 30 s and end a request after 1800 s.
                "worker-startup-check-interval": 1,
                "worker-startup-timeout-secs": math.ceil(startup_s),
                "request-timeout-secs": math.ceil(router.request_timeout),
                # A silent retry, or a worker silently set aside, would change the figures and hide the fault.
                "disable-retries": True,
                "disable-circuit-breaker": True,
                "health-failure-threshold": 1_000_000,
                "log-level": "warn",
            },
            ports={"http": 1, "metrics": 1},
        )

    def protected_program(self) -> Sequence[str]:
        """The command in front of workers that ask for an API key."""
        return self.program

    def refuse(self, role: Role) -> None:
        """Raise `FieldError` for a setting of the workers that the router cannot serve."""
        return None

    def starts_first(self, deployment: AnyDeployment) -> bool:
        return False

    def minimum(self, deployment: AnyDeployment) -> str:
        return "0"

    def tool(self, router: RouterBase, deployment: AnyDeployment) -> Tool:
        requirement = f"{router.kind}=={router.version or self.version}"
        return Tool(router.kind, requirement, self.minimum(deployment), pinned=bool(router.version))

    def check(self, router: RouterBase, deployment: AnyDeployment) -> list[str]:
        if isinstance(deployment, Disaggregated) and deployment.engine.kind != self.engine:
            raise FieldError(
                "deployment.router",
                f"is {router.kind}, which cannot front the prefill and decode of {deployment.engine.kind}. "
                f"Use {deployment.engine.kind}-router.",
            )
        if not router.policy or router.policy in self.policies:
            return []
        problem = (
            f'"{router.policy}" is no policy of {router.kind} {self.version}. {suggest(router.policy, self.policies)}'
        )
        if router.image or router.version not in (None, self.version):
            return [problem]
        raise FieldError("deployment.router.policy", problem)
