"""TensorRT-LLM's own proxy for prefill and decode."""

from __future__ import annotations

import math
from typing import Any

from slurm_bench.contract.placeholders import LOOPBACK, OUT, port
from slurm_bench.contract.processes import ROUTER
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.parsing import merge
from slurm_bench.stack.base import AnyDeployment, Launch, as_file, chosen_on_node, render, use
from slurm_bench.stack.engines.trtllm import MPIRUN, ON_THIS_NODE, options
from slurm_bench.stack.routers.base import Command, Front, RouterStack

_FILE = "proxy.yaml"
_FLAGS = ("log-level", "schedule-style", "metadata-server-config-file")
"""All else in `args` goes into its file."""


def _servers(front: Front, role: str) -> dict[str, Any]:
    urls = [member.url.removeprefix("http://") for member in front.serving if member.role.name == role]
    policy = {"router": {"type": front.router.policy}} if front.router.policy else {}
    return {"num_instances": len(urls), "urls": urls, **policy}


class TRTLLMRouterStack(RouterStack):
    engine = "trtllm"
    policies = ("round_robin", "load_balancing", "kv_cache_aware", "conversation")
    owned = {
        **use("request_timeout", "request-timeout"),
        **chosen_on_node("hostname", "port", "config", "config-file"),
    }
    in_engine_image = True
    simulated_as = "trtllm-router"
    takes_key = False

    def command(self, front: Front) -> Command:
        given = front.router.args
        ours = {
            "context_servers": _servers(front, "prefill"),
            "generation_servers": _servers(front, "decode"),
            "hostname": LOOPBACK,
            "port": port(ROUTER, "http"),
        }
        rest = options.nested({name: value for name, value in given.items() if name not in (*_FLAGS, "api-key")})
        flags = {
            "config_file": f"{OUT}/{_FILE}",
            "request_timeout": math.ceil(front.router.request_timeout),  # Both are 180 s by default.
            "server_start_timeout": math.ceil(front.startup_s),
            **{name.replace("-", "_"): given.get(name) for name in _FLAGS},
        }
        files = {_FILE: as_file(merge.merge(ours, rest, free=True))}
        launch = Launch(env=dict(ON_THIS_NODE), ports={"http": 1}, files=files)
        return Command([*MPIRUN, "trtllm-serve", "disaggregated", *render(flags)], launch)

    def fronts(self, deployment: AnyDeployment) -> bool:
        return isinstance(deployment, Disaggregated) and super().fronts(deployment)
