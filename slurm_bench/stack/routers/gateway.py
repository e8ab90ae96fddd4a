"""This module has what sglang-router shares with its forks, vllm-router and atomesh."""

from __future__ import annotations

import math

from slurm_bench.contract.placeholders import LOOPBACK, port
from slurm_bench.contract.processes import Roster, Tool
from slurm_bench.spec.deployment import Aggregated
from slurm_bench.stack.base import AnyDeployment, KeyUse, Launch, Member, owned_flags, render
from slurm_bench.stack.routers.base import RouterCommand, RouterContext, RouterStack

_WORKER_FLAGS = ("worker-urls", "prefill", "decode")


class GatewayStack(RouterStack):
    program: tuple[str, ...]
    disaggregation_flag = "--pd-disaggregation"
    owned = owned_flags(
        policy=["policy"],
        prefill=["pd-disaggregation", "vllm-pd-disaggregation"],
        transfer=["kv-connector"],
        on_node=["host", "port", "prometheus-port", "prometheus-host", "vllm-discovery-address", *_WORKER_FLAGS],
    )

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
