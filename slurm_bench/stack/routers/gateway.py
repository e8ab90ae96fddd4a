"""What sglang-router has in common with the routers that were forked from it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.placeholders import API_KEY, host, port
from slurm_bench.contract.processes import ROUTER, Roster, Tool
from slurm_bench.spec.deployment import Aggregated
from slurm_bench.stack.base import AnyDeployment, Launch, Member, chosen_on_node, overlay, render, use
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
                "host": host(0),
                "port": port(ROUTER, "http"),
                "prometheus-host": "127.0.0.1",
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
            env={"OPENAI_API_KEY": API_KEY, KEY_VARIABLE: API_KEY} if front.protected else {},
            ports={"http": 1, "metrics": 1},
        )

    def protected_program(self) -> Sequence[str]:
        """The command in front of workers that ask for an API key."""
        return self.program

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
        launch = self.launch(front)
        program = self.protected_program() if front.protected else self.program
        args = overlay(launch.args, {**front.router.args, "api-key": None})
        return Command([*program, *self._workers(front), *render(args)], launch)

    def roster(self, front: Front) -> Roster | None:
        return None if self.starts_first(front.deployment) else Roster(f"{URL}/workers", len(front.serving))

    def minimum(self, deployment: AnyDeployment) -> str:
        return "0"

    def tool(self, front: Front) -> Tool | None:
        router = front.router
        requirement = f"{router.kind}=={router.version or self.version}"
        return Tool(router.kind, requirement, self.minimum(front.deployment), pinned=bool(router.version))
