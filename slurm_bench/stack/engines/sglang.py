"""SGLang."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from slurm_bench.spec.engines import Program, SGLang
from slurm_bench.stack.base import Launch, Member, Role, chosen_on_node, host, port, use, version_key, whole
from slurm_bench.stack.engines.base import EngineStack

_PARSE = """import argparse, sys
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
parser.parse_args(sys.argv[1:])"""


def major_release(image: str | None, engine: Program | None = None) -> int | None:
    """From the recipe's word for it, else from the image's name. None if neither tells."""
    if isinstance(engine, SGLang) and engine.version:
        return version_key(engine.version)[0]
    if (image or "").endswith("lmsysorg/sglang:latest"):
        return 1
    found = re.search(r"sglang[a-z-]*[:_+-]v?(\d+)\.\d+\.\d", image or "")
    return int(found[1]) if found else None


def _dp_attention(role: Role) -> dict[str, Any]:
    if role.workers.dp == 1:
        return {}
    if major_release(role.image, role.deployment.engine):
        return {"attn-dp-size": role.workers.dp}
    return {"dp-size": role.workers.dp, "enable-dp-attention": True}


class SGLangStack(EngineStack):
    owned = {
        **use("model", "model", "model-path", "served-model-name"),
        **use("tp", "tp", "tp-size", "tensor-parallel-size"),
        **use("dp", "dp", "dp-size", "data-parallel-size", "enable-dp-attention"),
        **use("dp", "attn-dp-size", "attention-data-parallel-size"),
        **use("pp", "pp", "pp-size", "pipeline-parallel-size"),
        **use("ep", "ep", "ep-size", "expert-parallel-size"),
        **use("prefill", "disaggregation-mode"),
        **use("transfer", "disaggregation-transfer-backend"),
        **chosen_on_node("host", "port", "nccl-port", "dist-init-addr", "nccl-init-addr", "nnodes", "node-rank"),
        **chosen_on_node("disaggregation-bootstrap-port", "base-gpu-id"),
    }
    default_router = "sglang-router"
    context_flag = "context-length"
    must_agree = ("page-size", "kv-cache-dtype")
    routes = {"health": "/health", "metrics": "/metrics", "version": "/get_server_info", "flush": "/flush_cache"}
    dialect = "generate"
    parser_check = ("python3", "-c", _PARSE)
    parser_skips = 3

    def program(self, member: Member, model_path: str) -> list[str]:
        return ["python3", "-m", "sglang.launch_server"]

    def launch(self, member: Member, model_path: str) -> Launch:
        workers, spans = member.role.workers, len(member.nodes) > 1
        launch = Launch(
            args={
                "model-path": model_path,
                "served-model-name": member.role.deployment.model,
                "host": host(member.node),
                "port": port(member.name, "http"),
                "tp-size": workers.tp * workers.dp,
                **_dp_attention(member.role),
                "ep-size": workers.ep if workers.ep > 1 else None,
                "pp-size": workers.pp if workers.pp > 1 else None,
                "nccl-port": port(member.name, "nccl"),
                "enable-metrics": True,
            },
            env={"SGLANG_HOST_IP": host(member.node)},
            ports={"http": 1, "nccl": 1},
        )
        if spans or workers.dp > 1:
            # DP attention takes the ports that follow this one. Left alone it would derive them from --port.
            launch.args["dist-init-addr"] = f"{host(member.nodes[0])}:{port(member.worker, 'dist')}"
            launch.ports["dist"] = 16
        if spans:
            launch.args |= {"nnodes": len(member.nodes), "node-rank": member.rank}
        if member.role.name != "worker":
            launch.args["disaggregation-mode"] = member.role.name
        if member.role.name == "prefill":
            launch.args["disaggregation-bootstrap-port"] = port(member.worker, "bootstrap")
            launch.ports["bootstrap"] = 1
        return launch

    def check(self, role: Role) -> list[str]:
        if role.workers.dp == 1 or major_release(role.image, role.deployment.engine) is not None:
            return []
        return ["No SGLang release is named, so dp is given as before 1.0. To say which runs, set engine.version."]

    def draft_tokens(self, args: Mapping[str, Any]) -> int:
        if not args.get("speculative-algorithm") and not args.get("speculative-algo"):
            return 0
        return whole(args.get("speculative-num-steps")) or 3

    def fakes(self, args: Mapping[str, Any], env: Mapping[str, str | None]) -> list[str]:
        flags = (("ep-dispatch-algorithm", "fake"), ("load-format", "dummy"))
        found = [f"--{flag} {value}" for flag, value in flags if args.get(flag) == value]
        names = ("SGLANG_SIMULATE_ACC_LEN", "SGLANG_SIMULATE_UNIFORM_EXPERTS")
        return found + [f"{name}={env[name]}" for name in names if env.get(name) not in (None, "", "0", "-1", "false")]
