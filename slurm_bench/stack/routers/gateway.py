"""This module has what sglang-router shares with its forks, vllm-router and atomesh."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from slurm_bench.contract.placeholders import LOOPBACK, port
from slurm_bench.contract.processes import Roster, Tool
from slurm_bench.errors import FieldError
from slurm_bench.spec.deployment import Aggregated
from slurm_bench.spec.load import PointLoad
from slurm_bench.stack.base import AnyDeployment, KeyUse, Launch, Member, Role, owned_flags, render
from slurm_bench.stack.routers.base import RouterCommand, RouterContext, RouterStack

_WORKER_FLAGS = ("worker-urls", "prefill", "decode")


class PolicyFault(NamedTuple):
    """Why a policy cannot learn what it routes by, whatever the client sends."""

    reason: str
    is_certain: bool = True
    """False if that depends on a release that the recipe does not name."""
    remedy: str = ""
    """A sentence that names the release which mends it, if one does."""


class GatewayStack(RouterStack):
    program: tuple[str, ...]
    disaggregation_flag = "--pd-disaggregation"
    owned = owned_flags(
        policy=["policy"],
        prefill=["pd-disaggregation", "vllm-pd-disaggregation"],
        transfer=["kv-connector"],
        on_node=["host", "port", "prometheus-port", "prometheus-host", "vllm-discovery-address", *_WORKER_FLAGS],
    )
    generate_fields: frozenset[str] = frozenset()
    """The sampling parameters that the router passes on to SGLang's /generate. It drops all others silently."""

    def addresses_ranks(self, deployment: AnyDeployment) -> bool:
        """Return whether the policy chooses among DP ranks, and not only among workers."""
        return bool(deployment.router and deployment.router.args.get("dp-aware"))

    def deciding_policies(self, deployment: AnyDeployment) -> dict[str, str]:
        """Return the policy of each role in which the router has a choice, by the role's field."""
        assert deployment.router
        router, by_rank = deployment.router, self.addresses_ranks(deployment)
        return {
            name: str(router.args.get(f"{name}-policy") or router.policy or "round_robin")
            for name, workers in deployment.roles.items()
            if workers.count > 1 or (by_rank and workers.dp > 1)
        }

    def drops_extra_body(self, deployment: AnyDeployment, load: PointLoad) -> bool:
        """Return whether a request to /generate would lose part of the load's `extra_body`."""
        return deployment.engine.kind == "sglang" and not self.generate_fields.issuperset(load.extra_body)

    def broken_policies(self, deployment: AnyDeployment) -> Mapping[str, PolicyFault]:
        """Return the policies that do not work in this deployment."""
        return {}

    def _broken_choices(self, deployment: AnyDeployment) -> Iterator[tuple[FieldError, bool]]:
        """Yield an error for each policy in use that does not work, and whether that is certain."""
        assert deployment.router
        router, broken = deployment.router, self.broken_policies(deployment)
        others = ", ".join(name for name in self.policies if name not in broken)
        for role, policy in self.deciding_policies(deployment).items():
            if policy in broken:
                reason, is_certain, remedy = broken[policy]
                field = f"args.{role}-policy" if f"{role}-policy" in router.args else "policy"
                problem = f"is {policy}, but {reason}. Use one of {others}. {remedy}".strip()
                yield FieldError(f"deployment.router.{field}", problem), is_certain and not router.image

    def predict_rejection(self, role: Role) -> None:
        for error, is_certain in self._broken_choices(role.deployment):
            if is_certain:
                raise error

    def load_warnings(self, deployment: AnyDeployment, load: PointLoad) -> list[str]:
        doubts = (error for error, is_certain in self._broken_choices(deployment) if not is_certain)
        return list(dict.fromkeys(f"{error} The releases that will run may differ." for error in doubts))

    def launch(self, context: RouterContext) -> Launch:
        """Return the planner's flags, variables and ports, before the recipe's `args` are applied."""
        return Launch(
            args={
                "host": LOOPBACK,
                "port": port(context.name, "http"),
                "prometheus-host": LOOPBACK,
                "prometheus-port": port(context.name, "metrics"),
                "policy": context.router.policy or "round_robin",
                # By default these routers poll a starting worker every 30 s and end a request after 1800 s.
                "worker-startup-check-interval": 1,
                "worker-startup-timeout-secs": math.ceil(context.startup_s),
                "request-timeout-secs": math.ceil(context.router.request_timeout),
                # A silent retry, or a worker silently taken out, would change the metrics and hide the fault.
                "disable-retries": True,
                "disable-circuit-breaker": True,
                "health-failure-threshold": 1_000_000,
                "log-level": "warn",
            },
            ports={"http": 1, "metrics": 1},
        )

    def api_key_launch(self, context: RouterContext) -> Launch:
        """Return the settings that make the router require the API key and send it to the workers."""
        return Launch()

    def passes_key(self, deployment: AnyDeployment) -> bool:
        is_debugging_proxy = deployment.router and deployment.router.args.get("mini-lb")
        return self.takes_key and not is_debugging_proxy

    def needs_bootstrap_port(self, prefill: Member) -> bool:
        """Return whether the router is given the port at which decode asks this prefill worker for KV cache."""
        return False

    def _workers(self, context: RouterContext) -> list[str]:
        if isinstance(context.deployment, Aggregated):
            return ["--worker-urls", *(member.url for member in context.serving)]
        argv = [self.disaggregation_flag]
        if self.starts_first(context.deployment):
            return argv
        for member in context.serving:
            argv += [f"--{member.role.name}", member.url]
            if member.role.name == "prefill" and self.needs_bootstrap_port(member):
                argv.append(port(member.worker, "bootstrap"))
        return argv

    def command(self, context: RouterContext) -> RouterCommand:
        launch = self.launch(context) | Launch(args={**context.router.args, "api-key": None})
        if context.key is KeyUse.REQUIRED:
            launch |= self.api_key_launch(context)
        return RouterCommand([*self.program, *self._workers(context), *render(launch.args)], launch)

    def roster(self, context: RouterContext) -> Roster | None:
        if self.starts_first(context.deployment):
            return None
        return Roster(f"{context.url}/workers", len(context.serving))

    def minimum_version(self, deployment: AnyDeployment) -> str:
        """Return the oldest installed release that can route this deployment."""
        return "0"

    def tool(self, context: RouterContext) -> Tool | None:
        router = context.router
        requirement = f"{router.kind}=={router.version or self.version}"
        return Tool(router.kind, requirement, self.minimum_version(context.deployment), pinned=bool(router.version))
