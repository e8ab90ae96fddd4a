"""What sglang-router has in common with the routers that were forked from it."""

from __future__ import annotations

import math

from slurm_bench.contract.placeholders import LOOPBACK, port
from slurm_bench.contract.processes import ROUTER, Roster, Tool
from slurm_bench.spec.deployment import Aggregated
from slurm_bench.stack.base import AnyDeployment, KeyUse, Launch, Member, chosen_on_node, render, use
from slurm_bench.stack.routers.base import URL, Command, Front, RouterStack


class GatewayStack(RouterStack):
    program: tuple[str, ...]
    split_flag = "--pd-disaggregation"
    owned = {
        **use("policy", "policy"),
        **use("prefill", "pd-disaggregation", "vllm-pd-disaggregation"),
        **use("transfer", "kv-connector"),
        **chosen_on_node("host", "port", "worker-urls", "prefill", "decode", "prometheus-port", "prometheus-host"),
        **chosen_on_node("vllm-discovery-address"),
    }

    def launch(self, front: Front) -> Launch:
        return Launch(
            args={
                "host": LOOPBACK,
                "port": port(ROUTER, "http"),
                "prometheus-host": LOOPBACK,
                "prometheus-port": port(ROUTER, "metrics"),
                "policy": front.router.policy or "round_robin",
                # By default they look at a starting worker every 30 s and end a request after 1800 s.
                "worker-startup-check-interval": 1,
                "worker-startup-timeout-secs": math.ceil(front.startup_s),
                "request-timeout-secs": math.ceil(front.router.request_timeout),
                # A silent retry, or a worker silently set aside, would change the figures and hide the fault.
                "disable-retries": True,
                "disable-circuit-breaker": True,
                "health-failure-threshold": 1_000_000,
                "log-level": "warn",
            },
            ports={"http": 1, "metrics": 1},
        )

    def protection(self, front: Front) -> Launch:
        """What makes it ask for the API key, and send it to the workers."""
        return Launch()

    def passes_key(self, deployment: AnyDeployment) -> bool:
        is_debugging_proxy = deployment.router and deployment.router.args.get("mini-lb")
        return self.takes_key and not is_debugging_proxy

    def bootstraps(self, prefill: Member) -> bool:
        """Whether it is told the port at which decode workers ask that worker for a cache."""
        return False

    def _workers(self, front: Front) -> list[str]:
        if isinstance(front.deployment, Aggregated):
            return ["--worker-urls", *(member.url for member in front.serving)]
        argv = [self.split_flag]
        for member in () if self.starts_first(front.deployment) else front.serving:
            argv += [f"--{member.role.name}", member.url]
            if member.role.name == "prefill" and self.bootstraps(member):
                argv.append(port(member.worker, "bootstrap"))
        return argv

    def command(self, front: Front) -> Command:
        launch = self.launch(front) | Launch(args={**front.router.args, "api-key": None})
        if front.key is KeyUse.REQUIRED:
            launch |= self.protection(front)
        return Command([*self.program, *self._workers(front), *render(launch.args)], launch)

    def roster(self, front: Front) -> Roster | None:
        return None if self.starts_first(front.deployment) else Roster(f"{URL}/workers", len(front.serving))

    def minimum(self, deployment: AnyDeployment) -> str:
        return "0"

    def tool(self, front: Front) -> Tool | None:
        router = front.router
        requirement = f"{router.kind}=={router.version or self.version}"
        return Tool(router.kind, requirement, self.minimum(front.deployment), pinned=bool(router.version))
