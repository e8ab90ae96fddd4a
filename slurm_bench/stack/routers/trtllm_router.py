"""This module starts `trtllm-serve disaggregated`, TensorRT-LLM's proxy for prefill and decode."""

import math
from typing import Any

from slurm_bench.contract.placeholders import LOOPBACK, OUT, port
from slurm_bench.contract.plan import RouterNeeds
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.parsing import merge
from slurm_bench.stack.base import AnyDeployment, Launch, as_file, owned_flags, render
from slurm_bench.stack.engines.trtllm import LOCAL_MPI_ENV, MPIRUN, options
from slurm_bench.stack.routers.base import RouterCommand, RouterContext, RouterStack

_FILE = "proxy.yaml"
_FLAGS = ("log-level", "schedule-style", "metadata-server-config-file")
"""The entries of `args` that are command-line flags. All others go into the proxy's configuration file."""


def _servers(context: RouterContext, role: str) -> dict[str, Any]:
    urls = [member.url.removeprefix("http://") for member in context.serving if member.role.name == role]
    policy = {"router": {"type": context.router.policy}} if context.router.policy else {}
    return {"num_instances": len(urls), "urls": urls, **policy}


class TRTLLMRouterStack(RouterStack):
    engine = "trtllm"
    policies = ("round_robin", "load_balancing", "kv_cache_aware", "conversation")
    stateful_policies = ("load_balancing", "kv_cache_aware")
    owned = owned_flags(request_timeout=["request-timeout"], on_node=["hostname", "port", "config", "config-file"])
    in_engine_image = True
    simulated_as = "trtllm-router"
    takes_key = False

    def command(self, context: RouterContext) -> RouterCommand:
        user_args = context.router.args
        config = {
            "context_servers": _servers(context, "prefill"),
            "generation_servers": _servers(context, "decode"),
            "hostname": LOOPBACK,
            "port": port(context.name, "http"),
        }
        user_config = options.nested(
            {name: value for name, value in user_args.items() if name not in (*_FLAGS, "api-key")}
        )
        if context.router.count > 1:
            # The id of each KV transfer includes this number, whose default is the same for all proxies of a node.
            user_config["node_id"] = context.index
        flags = {
            "config_file": f"{OUT}/{_FILE}",
            "request_timeout": math.ceil(context.router.request_timeout),  # Both timeouts are 180 s by default.
            "server_start_timeout": math.ceil(context.startup_s),
            **{name.replace("-", "_"): user_args.get(name) for name in _FLAGS},
        }
        files = {_FILE: as_file(merge.merge(config, user_config, free=True))}
        launch = Launch(env=dict(LOCAL_MPI_ENV), ports={"http": 1}, files=files)
        return RouterCommand([*MPIRUN, "trtllm-serve", "disaggregated", *render(flags)], launch)

    def needs(self, deployment: AnyDeployment, load: PointLoad) -> RouterNeeds:
        follows_sessions = deployment.router and deployment.router.policy == "conversation"
        return RouterNeeds(session_header="X-Session-ID" if follows_sessions else None)

    def supports(self, deployment: AnyDeployment) -> bool:
        return isinstance(deployment, Disaggregated) and super().supports(deployment)
