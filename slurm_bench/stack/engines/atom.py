"""This module starts and checks workers of AMD's ATOM engine."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.diagnostics import (
    Diagnostics,
    LimitFlags,
    MetricNames,
    PrometheusSeries,
    Signature,
    StepTiming,
)
from slurm_bench.contract.placeholders import port
from slurm_bench.contract.profiling import ProfilerRoutes
from slurm_bench.errors import FieldError, FieldPath
from slurm_bench.spec.backends import Transfer
from slurm_bench.spec.engines import ATOM, VLLM
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import (
    Launch,
    Member,
    Role,
    as_int,
    as_mapping,
    owned_flags,
    ports_as_numbers,
    render,
    version_key,
)
from slurm_bench.stack.engines.base import KEEP_ALIVE_S, EngineStack
from slurm_bench.stack.memory.engine import EngineMemory
from slurm_bench.stack.model_limits import Config, ContextRule, number
from slurm_bench.stack.profiling import FOLDER
from slurm_bench.stack.releases import KnownFault, Product, Release, in_image_name

_SERVED_NAME_SINCE = (2026, 7, 28)
"""The first day on which every build has --served-model-name. Earlier ones answer only to the value of --model."""
_KEEP_ALIVE_SINCE = (2026, 8, 17)
_CONFIG = "kv-transfer-config"
_NEGATABLE = ("enable-prefix-caching", "enable-chunked-prefill")
"""The switches that have a `--no-` form."""
_UNDERSCORED = (*_NEGATABLE, "kv-cache-dtype", "load-dummy", "online-quant-config")
"""The flags that older releases accept only with underscores."""
_FLAG_NAMES = """
    all2all-backend attn-prefill-chunk-size block-size chat-template cudagraph-capture-sizes cudagraph-mode
    data-parallel-size dcp-config decode-context-parallel-size default-chat-template-kwargs disable-uvicorn-access-log
    disagg-constrained disagg-prefill-max-num-seqs dp-load-balance draft-model dspark-config enable-chunked-prefill
    enable-dp-attention enable-eplb enable-expert-parallel enable-prefix-caching enable-rapidserve enable-tbo
    enforce-eager eplb-config eplb-enable fake-eplb gpu-memory-utilization hf-overrides host index-cache-dtype
    kv-cache-dtype kv-transfer-config level load-dummy long-prefill-token-threshold mark-trace max-model-len
    max-num-batched-tokens max-num-seqs method model moe-backend num-speculative-tokens online-quant-config
    pipeline-parallel-size port prefill-context-parallel-size request-log scheduler-delay-factor served-model-name
    server-port spec-decode-acceptance-length spec-decode-acceptance-rate state-checkpoint-interval-tokens
    tensor-parallel-size timeout-keep-alive torch-profiler-dir trust-remote-code
"""
"""The flags in ATOM's source of 22 August 2026."""
_FAKES = ("load-dummy", "fake-eplb", "spec-decode-acceptance-length", "spec-decode-acceptance-rate")
# ATOM refreshes its counters only every 5 s. There is no `input_tokens`, which would be checked against the client's.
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
    flags=LimitFlags(
        batch_limit="max-num-seqs",
        token_budget="max-num-batched-tokens",
        memory_share="gpu-memory-utilization",
        kv_dtype="kv-cache-dtype",
        speculation="method",
    ),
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
    timings=[
        StepTiming("weights", r"weights loaded in (\d+\.\d+)s"),
        StepTiming("graph_capture", r"cudagraph capture.* cost: (\d+\.\d+)"),
    ],
)


def _build_day(role: Role) -> Release:
    """Return the day on which the image was built, which is how most of ATOM's tags tell its releases apart."""
    engine = role.deployment.engine
    if isinstance(engine, ATOM) and engine.version:
        return version_key(engine.version)
    return in_image_name(r"(?:atom|atomesh_|nightly_|\d_)(20\d\d)([01]\d)([0-3]\d)", role.image, role.aliases)


def _model_in_home(role: Role) -> FieldPath | None:
    """Find a model whose full path only the node knows, so that a client cannot give it as the model's name."""
    model = role.deployment.model
    return ("deployment", "model") if role.cluster.models.get(model, model).startswith("~/") else None


def _atom_spelling(flag: str) -> str:
    name = flag.removeprefix("no-")
    return flag.removesuffix(name) + name.replace("-", "_") if name in _UNDERSCORED else flag


class ATOMStack(EngineStack):
    model = ATOM
    title = "ATOM"
    flag_names = frozenset(_FLAG_NAMES.split())
    diagnostics = DIAGNOSTICS
    memory = EngineMemory
    packages = ("atom",)
    simulated_as = "atom"
    vendor = "amd"
    takes_key = False
    transfers = ("mooncake",)
    owned = owned_flags(
        model=["model", "served-model-name"],
        tp=["tensor-parallel-size", "-tp", "tp"],
        dp=["data-parallel-size", "-dp", "dp", "enable-dp-attention"],
        pp=["pipeline-parallel-size", "-pp", "pp"],
        ep=["enable-expert-parallel"],
        on_node=["host", "port", "server-port"],
    )
    default_router = "atomesh"
    selects_gpus_by_hip = True  # A rank's RDMA device and NUMA node follow from its GPU's position.
    known_faults = (
        KnownFault(
            Product("ATOM", _build_day),
            _SERVED_NAME_SINCE,
            _model_in_home,
            combination="is in a folder that is given from ~",
            effect="answers only to the folder's full path",
            workaround="write that path in full",
        ),
    )
    context_flag = "max-model-len"
    must_agree = ("block-size", "kv-cache-dtype")
    routes = {"health": "/health", "metrics": "/metrics"}
    profilers = ("torch",)

    def program(self, member: Member, model_path: str) -> list[str]:
        return ["python3", "-m", "atom.entrypoints.openai_server"]

    def served_name(self, role: Role, model_path: str) -> str:
        takes_name = _build_day(role) >= _SERVED_NAME_SINCE or _model_in_home(role)
        return role.deployment.model if takes_name else model_path

    def launch(self, member: Member, model_path: str, startup_s: float) -> Launch:
        workers, model = member.role.workers, self.served_name(member.role, model_path)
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
                "timeout-keep-alive": KEEP_ALIVE_S if _build_day(member.role) >= _KEEP_ALIVE_SINCE else None,
            },
            env={"ATOM_HOST_IP": member.address, "ATOM_DP_MASTER_PORT": port(member.name, "dp")},
            ports={"http": 1, "ranks": 1, "dp": 16},
        )

    def normalize_args(self, args: Mapping[str, Any]) -> dict[str, Any]:
        return super().normalize_args(args) | {f"no-{flag}": True for flag in _NEGATABLE if args.get(flag) is False}

    def with_user_args(self, launch: Launch, user_args: Mapping[str, Any], member: Member) -> Launch:
        """Combine the recipe's offloading connector with the KV transfer, which it would otherwise replace."""
        transfer_config, user_config = launch.args.get(_CONFIG), as_mapping(user_args.get(_CONFIG))
        merged = super().with_user_args(launch, user_args, member)
        if transfer_config and user_config.get("kv_connector", "mooncake") != "mooncake":
            parts = user_config.get("connectors") or [user_config]
            mooncake: dict[str, Any] = next((part for part in parts if part.get("kv_connector") == "mooncake"), {})
            others = [part for part in parts if part is not mooncake]
            merged.args[_CONFIG] = {"kv_connector": "multi", "connectors": [mooncake | transfer_config, *others]}
        return merged

    def render_args(self, launch: Launch) -> tuple[list[str], dict[str, str]]:
        words = render({_atom_spelling(flag): value for flag, value in launch.args.items()})
        return list(map(ports_as_numbers, words)), {}

    def transfer_launch(self, transfer: Transfer, member: Member) -> Launch:
        config = {
            "kv_role": "kv_producer" if member.role.name == "prefill" else "kv_consumer",
            "kv_connector": "mooncake",
            "proxy_ip": member.address,
            "handshake_port": port(member.name, "handshake"),
        }
        return Launch(args={_CONFIG: config}, ports={"handshake": member.role.workers.gpus})

    def profile_launch(self, profile: Profile, role: Role) -> Launch:
        return Launch({"torch-profiler-dir": FOLDER})

    def profile_routes(self, profile: Profile, role: Role) -> ProfilerRoutes:
        return ProfilerRoutes("/start_profile", "/stop_profile", stops_twice=True, counts_requests=True)

    def may_have_adopted(self, role: Role, other: EngineStack) -> bool:
        return other.model is VLLM  # ATOM is built daily, and names its flags after vLLM's.

    def model_overrides(self, role: Role) -> Config | None:
        return as_mapping(role.args.get("hf-overrides"))

    def context_rule(self, role: Role, config: Config) -> ContextRule | None:
        length = number(config, "max_position_embeddings")
        return ContextRule(int(length)) if length else None

    def validate(self, role: Role) -> list[str]:
        workers, engine = role.workers, role.deployment.engine
        if isinstance(engine, ATOM) and engine.version and not re.fullmatch(r"20\d\d\.\d\d?\.\d\d?", engine.version):
            problem = f"is {engine.version}. For ATOM, give the day on which the image was built, such as 2026.8.20."
            raise FieldError("deployment.engine.version", problem)
        if role.spans_nodes:
            limit = role.hardware.gpus_per_node
            raise FieldError(role.path("tp"), f"needs more than a node's {limit} GPUs, and ATOM cannot span nodes.")
        if workers.dp > 1 and workers.tp * workers.pp > 1:
            problem = "cannot be combined with tp or pp: with DP attention, each of ATOM's GPUs is a rank."
            raise FieldError(role.path("dp"), f"{problem} Write dp: {workers.gpus} alone.")
        if workers.ep not in (1, width := workers.tp * workers.dp):
            raise FieldError(role.path("ep"), f"must be 1 or {width}: ATOM spreads experts over all GPUs or none.")
        gpus = sum(each.count * each.gpus for each in role.deployment.roles.values())
        names_device = role.has_variable("ATOM_MOONCAKE_IB_DEVICE") or _CONFIG in role.args
        holds_node = role.cluster.exclusive or gpus >= role.hardware.gpus_per_node
        if role.name != "worker" and not (holds_node or names_device):
            return [
                "ATOM chooses each rank's RDMA device by its GPU's number, which in a job with only part of a node "
                "may not be the GPU's place in the node. Set `exclusive: true` in the cluster file."
            ]
        return []

    def unflushed_cache(self, role: Role) -> str | None:
        return None if self.normalize_args(role.args).get("no-enable-prefix-caching") else "ATOM's prefix cache"

    def draft_models(self, role: Role) -> dict[str, str | None]:
        return {draft: None} if (draft := role.args.get("draft-model")) else {}

    def loads_weights(self, role: Role) -> bool | None:
        return not role.args.get("load-dummy")

    def draft_tokens(self, args: Mapping[str, Any]) -> int:
        return (as_int(args.get("num-speculative-tokens")) or 1) if args.get("method") else 0

    def fakes(self, role: Role) -> list[str]:
        return [" ".join(render({flag: role.args[flag]})) for flag in _FAKES if role.args.get(flag)]
