"""AMD's ATOM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.diagnostics import Diagnostics, MetricNames, PrometheusSeries, Signature
from slurm_bench.contract.placeholders import port
from slurm_bench.contract.profiling import Routes
from slurm_bench.errors import FieldError
from slurm_bench.spec.backends import Transfer
from slurm_bench.spec.engines import ATOM
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import (
    Launch,
    Member,
    Role,
    as_mapping,
    chosen_on_node,
    ports_as_numbers,
    render,
    use,
    whole,
)
from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.profiling import FOLDER

_CONFIG = "kv-transfer-config"
_NEGATABLE = ("enable-prefix-caching", "enable-chunked-prefill")
_UNDERSCORED = (*_NEGATABLE, "kv-cache-dtype", "load-dummy", "online-quant-config")
"""Older releases take these only with underscores."""
_FAKES = ("load-dummy", "fake-eplb", "spec-decode-acceptance-length", "spec-decode-acceptance-rate")
# It renews its counters every 5 s, so they are not held against a client's own count as `input_tokens` would be.
_METRICS = MetricNames(
    gauges=[
        PrometheusSeries("running", "atom:requests_running"),
        PrometheusSeries("queued", "atom:requests_waiting"),
        PrometheusSeries("kv_use", "atom:kv_cache_usage_ratio"),
    ],
    counters=[
        PrometheusSeries("preemptions", "atom:preemptions_total"),
        PrometheusSeries("prefix_hits", "atom:prefix_cache_cached_tokens_total"),
        PrometheusSeries("prefix_queries", "atom:prefix_cache_full_tokens_total"),
        PrometheusSeries("external_hits", "atom:lmcache_loaded_tokens_total"),
        PrometheusSeries("output_tokens", "atom:generation_tokens_total"),
        PrometheusSeries("requests", "atom:requests_finished_total"),
        PrometheusSeries("draft_accepted", "atom:mtp_accepted_tokens_total"),
        PrometheusSeries("draft_tokens", "atom:mtp_draft_tokens_total"),
    ],
    counters_lag=True,
)
DIAGNOSTICS = Diagnostics(
    signatures=[
        Signature("bad_argument", r"exceeds available GPUs"),
        Signature("server_crash", r"run_engine: exception: ", vague=True, ends=True),
        Signature("server_crash", r"Failed to initialize all EngineCores|proc died unexpectedly", echo=True, ends=True),
        Signature("server_crash", r"Received unexpected SHUTDOWN signal", echo=True),
    ],
    fatal=["run_engine: exception: ", "proc died unexpectedly"],
    metric_names=[_METRICS],
)


def _as_it_spells(flag: str) -> str:
    name = flag.removeprefix("no-")
    return flag.removesuffix(name) + name.replace("-", "_") if name in _UNDERSCORED else flag


class ATOMStack(EngineStack):
    model = ATOM
    diagnostics = DIAGNOSTICS
    packages = ("atom",)
    simulated_as = "atom"
    vendor = "amd"
    takes_key = False
    transfers = ("mooncake",)
    owned = {
        **use("model", "model", "served-model-name"),
        **use("tp", "tensor-parallel-size", "-tp", "tp"),
        **use("dp", "data-parallel-size", "-dp", "dp", "enable-dp-attention"),
        **use("pp", "pipeline-parallel-size", "-pp", "pp"),
        **use("ep", "enable-expert-parallel"),
        **chosen_on_node("host", "port", "server-port"),
    }
    default_router = "atomesh"
    context_flag = "max-model-len"
    must_agree = ("block-size", "kv-cache-dtype")
    routes = {"health": "/health", "metrics": "/metrics"}
    profilers = ("torch",)

    def program(self, member: Member, model_path: str) -> list[str]:
        return ["python3", "-m", "atom.entrypoints.openai_server"]

    def launch(self, member: Member, model_path: str, startup_s: float) -> Launch:
        workers, model = member.role.workers, member.role.deployment.model
        return Launch(
            args={
                "model": model_path,
                "served-model-name": model if model != model_path else None,
                "host": member.http_host,
                "server-port": port(member.name, "http"),
                "port": port(member.name, "ranks"),
                "-tp": workers.tp * workers.dp,
                "enable-dp-attention": workers.dp > 1,
                "-pp": workers.pp if workers.pp > 1 else None,
                "enable-expert-parallel": workers.ep > 1,
            },
            env={"ATOM_HOST_IP": member.address, "ATOM_DP_MASTER_PORT": port(member.name, "dp")},
            ports={"http": 1, "ranks": 1, "dp": 16},
        )

    def spelled(self, args: Mapping[str, Any]) -> dict[str, Any]:
        return super().spelled(args) | {f"no-{flag}": True for flag in _NEGATABLE if args.get(flag) is False}

    def with_given(self, launch: Launch, given: Mapping[str, Any], member: Member) -> Launch:
        """An offloaded cache stands beside the transfer, and not in its place."""
        ours, theirs = launch.args.get(_CONFIG), as_mapping(given.get(_CONFIG))
        whole_launch = super().with_given(launch, given, member)
        if ours and theirs.get("kv_connector", "mooncake") != "mooncake":
            parts = theirs.get("connectors") or [theirs]
            transfer: dict[str, Any] = next((part for part in parts if part.get("kv_connector") == "mooncake"), {})
            others = [part for part in parts if part is not transfer]
            whole_launch.args[_CONFIG] = {"kv_connector": "multi", "connectors": [transfer | ours, *others]}
        return whole_launch

    def arguments(self, launch: Launch) -> tuple[list[str], dict[str, str]]:
        words = render({_as_it_spells(flag): value for flag, value in launch.args.items()})
        return list(map(ports_as_numbers, words)), {}

    def transfer(self, transfer: Transfer, member: Member) -> Launch:
        config = {
            "kv_role": "kv_producer" if member.role.name == "prefill" else "kv_consumer",
            "kv_connector": "mooncake",
            "proxy_ip": member.address,
            "handshake_port": port(member.name, "handshake"),
        }
        return Launch(args={_CONFIG: config}, ports={"handshake": member.role.workers.gpus})

    def profile_launch(self, profile: Profile, role: Role) -> Launch:
        return Launch({"torch-profiler-dir": FOLDER})

    def profile_routes(self, profile: Profile, role: Role) -> Routes:
        return Routes("/start_profile", "/stop_profile", stops_twice=True, counts_requests=True)

    def validate(self, role: Role) -> list[str]:
        workers = role.workers
        if role.spans_nodes:
            limit = role.hardware.gpus_per_node
            raise FieldError(role.path("tp"), f"needs more than a node's {limit} GPUs, and ATOM cannot span nodes.")
        if workers.dp > 1 and workers.tp * workers.pp > 1:
            problem = "cannot stand beside tp or pp: with DP attention, each of ATOM's GPUs is a rank."
            raise FieldError(role.path("dp"), f"{problem} Write dp: {workers.gpus} alone.")
        if workers.ep not in (1, width := workers.tp * workers.dp):
            raise FieldError(role.path("ep"), f"must be 1 or {width}: ATOM spreads experts over all GPUs or none.")
        return []

    def unflushed(self, role: Role) -> str | None:
        return None if self.spelled(role.args).get("no-enable-prefix-caching") else "ATOM's prefix cache"

    def repositories(self, role: Role) -> dict[str, str | None]:
        return {draft: None} if (draft := role.args.get("draft-model")) else {}

    def reads_model(self, role: Role) -> bool | None:
        return not role.args.get("load-dummy")

    def draft_tokens(self, args: Mapping[str, Any]) -> int:
        return (whole(args.get("num-speculative-tokens")) or 1) if args.get("method") else 0

    def fakes(self, role: Role) -> list[str]:
        return [" ".join(render({flag: role.args[flag]})) for flag in _FAKES if role.args.get(flag)]
