"""vLLM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slurm_bench.errors import FieldError
from slurm_bench.stack.base import Launch, Member, Role, as_mapping, chosen_on_node, host, port, use, whole
from slurm_bench.stack.engines.base import EngineStack

_PARSE = """import importlib, sys
def find(name, *modules):
    for module in modules:
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError):
            pass
    sys.exit("cannot import " + name + " from vllm")
from vllm import platforms
if platforms.current_platform.is_unspecified():
    platforms.current_platform = find("CpuPlatform", "vllm.platforms.cpu")()
parser = find("FlexibleArgumentParser", "vllm.utils.argparse_utils", "vllm.utils")()
add_flags = find("make_arg_parser", "vllm.entrypoints.openai.cli_args", "vllm.entrypoints.cli.serve")
add_flags(parser).parse_args(sys.argv[1:])"""


class VLLMStack(EngineStack):
    owned = {
        **use("model", "model", "served-model-name"),
        **use("tp", "tensor-parallel-size", "-tp", "tp"),
        **use("dp", "data-parallel-size", "-dp", "dp"),
        **use("pp", "pipeline-parallel-size", "-pp", "pp"),
        **use("ep", "enable-expert-parallel", "-ep"),
        **chosen_on_node("host", "port", "nnodes", "node-rank", "master-addr", "master-port", "headless"),
        **chosen_on_node(*(f"data-parallel-{end}" for end in ("size-local", "start-rank", "address", "rpc-port"))),
    }
    context_flag = "max-model-len"
    must_agree = ("block-size", "kv-cache-dtype")
    routes = {"health": "/health", "metrics": "/metrics", "version": "/version", "flush": "/reset_prefix_cache"}
    parser_check = ("python3", "-c", _PARSE)
    parser_skips = 2

    def program(self, member: Member, model_path: str) -> list[str]:
        return ["vllm", "serve", model_path]

    def launch(self, member: Member, model_path: str) -> Launch:
        workers, model = member.role.workers, member.role.deployment.model
        launch = Launch(
            args={
                "served-model-name": model if model != model_path else None,
                "host": host(member.node),
                "port": port(member.name, "http"),
                "tensor-parallel-size": workers.tp,
                "data-parallel-size": workers.dp if workers.dp > 1 else None,
                "pipeline-parallel-size": workers.pp if workers.pp > 1 else None,
                "enable-expert-parallel": workers.ep > 1,
                "headless": member.rank > 0,
            },
            # /reset_prefix_cache exists only in development mode.
            env={"VLLM_HOST_IP": host(member.node), "VLLM_SERVER_DEV_MODE": "1"},
            ports={"http": 1},
        )
        leader = host(member.nodes[0])
        if workers.dp > 1:
            launch.args["data-parallel-rpc-port"] = port(member.worker, "rpc")
            launch.ports["rpc"] = 1
        if len(member.nodes) == 1:
            return launch
        if len(member.gpus) % (workers.tp * workers.pp) == 0:
            local = len(member.gpus) // (workers.tp * workers.pp)
            launch.args |= {
                "data-parallel-size-local": local,
                # On the leader, a start rank would switch vLLM to its hybrid load balancing.
                "data-parallel-start-rank": member.rank * local or None,
                "data-parallel-address": leader,
            }
        else:
            launch.args |= {
                "nnodes": len(member.nodes),
                "node-rank": member.rank,
                "master-addr": leader,
                "master-port": port(member.worker, "master"),
            }
            launch.ports["master"] = 1
        return launch

    def check(self, role: Role) -> list[str]:
        workers = role.workers
        if workers.ep not in (1, width := workers.tp * workers.dp):
            raise FieldError(
                role.path("ep"), f"must be 1 or {width}: vLLM spreads experts over all of tp × dp or not at all."
            )
        rank, node = workers.tp * workers.pp, role.hardware.gpus_per_node
        if node and workers.gpus > node and node % rank and rank % node:
            raise FieldError(role.path("tp"), f"makes DP ranks of {rank} GPUs, which do not fit nodes of {node}.")
        return []

    def draft_tokens(self, args: Mapping[str, Any]) -> int:
        return whole(as_mapping(args.get("speculative-config")).get("num_speculative_tokens")) or 0

    def fakes(self, args: Mapping[str, Any], env: Mapping[str, str | None]) -> list[str]:
        found = ["--load-format dummy"] if args.get("load-format") == "dummy" else []
        if as_mapping(args.get("speculative-config")).get("rejection_sample_method") == "synthetic":
            found.append("rejection_sample_method synthetic")
        if strategy := env.get("VLLM_MOE_ROUTING_SIMULATION_STRATEGY"):
            found.append(f"VLLM_MOE_ROUTING_SIMULATION_STRATEGY={strategy}")
        return found
