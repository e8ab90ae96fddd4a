"""This package starts and checks SGLang workers."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.placeholders import LOOPBACK, host, is_path, port
from slurm_bench.contract.profiling import ProfilerRoutes
from slurm_bench.errors import FieldError
from slurm_bench.spec.backends import MoE, Transfer
from slurm_bench.spec.engines import SGLang
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.profile import Profile
from slurm_bench.stack import keys
from slurm_bench.stack.base import KeyUse, Launch, Member, Role, Route, as_int, as_mapping, owned_flags
from slurm_bench.stack.engines.base import KEEP_ALIVE_S, EngineStack, longest_input
from slurm_bench.stack.engines.sglang import backends, flag_names
from slurm_bench.stack.engines.sglang.diagnostics import DIAGNOSTICS
from slurm_bench.stack.engines.sglang.memory import SGLangMemory
from slurm_bench.stack.engines.sglang.releases import (
    FAULTS,
    INCREMENTAL,
    INCREMENTAL_COMPLETIONS_SINCE,
    INCREMENTAL_SINCE,
    LATEST,
    STREAMING_FAULT,
    detect_release,
    has_several_tokenizers,
    release,
)
from slurm_bench.stack.model_limits import (
    Config,
    ContextRule,
    largest_factor,
    lengths,
    rope_settings,
    rope_type,
    routed_experts,
)
from slurm_bench.stack.profiling import FOLDER
from slurm_bench.stack.releases import KnownFault

__all__ = ["INCREMENTAL", "SGLangStack", "release"]

_SETTINGS_CHECK = """import argparse
from sglang.srt.server_args import ServerArgs
def parse(argv):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    parser.parse_args(argv)
    return argv
def configure(argv):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import prepare_server_args
    settings = prepare_server_args(argv)
    getattr(settings, "resolve_once", lambda: None)()
    settings.check_server_args()
    ModelConfig.from_server_args(settings)
"""
_DRAFT_REVISION_SINCE = (0, 5, 12)
_AFFINITY = "SGLANG_SET_CPU_AFFINITY"
_CLIPPED_TOKENS = 2
"""Before 1.0, SGLang ends an answer this many tokens short of the context length."""
_LONG_OUTPUT_TOKENS = 1024
"""The output length from which streaming that is not incremental gets a warning."""
_DP_PORTS = 16
"""The number of ports that are reserved for the sockets of DP attention."""
_DP_PORT_OFFSET = 233
"""How far above --port SGLang puts the sockets of DP attention if it has no --dist-init-addr."""
_DP_ATTENTION_FLAGS = ("enable-dp-attention", "attn-dp-size", "attention-data-parallel-size")
_GRPC_FLAGS = ("grpc-port", "grpc-mode", "smg-grpc-mode")
_CONTEXT_PARALLEL = re.compile(r"\bcp\b|(?<!decode-)context-parallel|dwdp")
"""The flags with which attention is split over fewer GPUs than `tp`."""
_LENGTH_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")
"""The keys of config.json that hold the context length, in SGLang's order of preference."""
_PROFILER_ACTIVITIES = {"torch": ["CPU", "GPU"], "nsys": ["CUDA_PROFILER"], "rocprof": ["ROCPROF"]}


def _dp_attention(role: Role) -> dict[str, Any]:
    if role.workers.dp == 1:
        return {}
    if detect_release(role) >= (1,):
        return {"attn-dp-size": role.workers.dp}
    return {"dp-size": role.workers.dp, "enable-dp-attention": True}


def _may_pin_cpus(role: Role) -> bool:
    """Return whether each of the role's processes has all the CPUs of its node to itself.

    The ROCm images pin a worker's ranks to equal slices of the machine's cores, whichever of those the job has. A rank
    whose slice is outside the job crashes, and the slices of two workers on one node overlap.
    """
    return role.cluster.exclusive and role.workers.gpus >= role.hardware.gpus_per_node


def _context_shortfall(role: Role, load: PointLoad) -> FieldError | None:
    """Return the error for a context length that holds the longest request, but not the tokens that SGLang adds."""
    context = as_int(role.args.get("context-length"))
    if not (context and load.isl and load.osl):
        return None
    reserved = max(backends.reserved_tokens(role.args), 0 if detect_release(role) >= (1,) else _CLIPPED_TOKENS)
    needed = longest_input(load) + load.osl + reserved
    if context >= needed:
        return None
    problem = f"is {context}, and SGLang keeps {reserved} of those for itself, so the longest request does not fit."
    return FieldError(role.arg_path("context-length"), f"{problem} Raise it to {needed}.")


def _is_shortfall_fatal(role: Role, load: PointLoad) -> bool:
    """Return whether the load's points are certain to fail with a context length that has a shortfall."""
    if load.range_ratio < 1:  # Few requests, and often none, are that long.
        return False
    osl = load.osl or 0
    spare = (as_int(role.args.get("context-length")) or 0) - longest_input(load) - osl
    is_refused = spare < backends.reserved_tokens(role.args)
    return is_refused or (load.ignore_eos and _CLIPPED_TOKENS - spare > load.tolerance.output_tokens * osl)


def _rendezvous(member: Member, port_purpose: str) -> Launch:
    """Return the settings through which a worker's ranks find each other.

    DP attention's sockets unpickle whatever arrives, so they are reachable from other nodes only if they must be.
    """
    if member.spans_nodes:
        # SGLang 1.0 refuses other hosts on these sockets. Earlier releases ignore both variables.
        peers = ",".join([LOOPBACK, *map(host, member.nodes)])
        env = {"SGLANG_ZMQ_ALLOWED_PEERS": peers, "SGLANG_ZMQ_SOURCE_IP": host(member.node)}
        leader = host(member.nodes[0])
    elif member.role.workers.dp == 1:
        return Launch()
    elif member.role.name == "prefill" and member.address != LOOPBACK:
        # Prefill also binds its bootstrap server to the host of --dist-init-addr, and other nodes must reach it.
        # Without the flag, the sockets are on loopback, at a fixed offset from --port.
        return Launch(ports={port_purpose: _DP_PORT_OFFSET + _DP_PORTS})
    else:
        env, leader = {}, LOOPBACK
    return Launch({"dist-init-addr": f"{leader}:{port(member.worker, 'dist')}"}, env, {"dist": _DP_PORTS})


class SGLangStack(EngineStack):
    model = SGLang
    title = "SGLang"
    flag_names = flag_names.NAMES
    diagnostics = DIAGNOSTICS
    memory = SGLangMemory
    simulated_as = "sglang"
    transfers = ("mori", "nixl", "mooncake")
    moe_flags = ("moe-a2a-backend",)
    owned = owned_flags(
        model=["model", "model-path", "served-model-name"],
        tp=["tp", "tp-size", "tensor-parallel-size"],
        dp=["dp", "dp-size", "data-parallel-size", *_DP_ATTENTION_FLAGS],
        pp=["pp", "pp-size", "pipeline-parallel-size"],
        ep=["ep", "ep-size", "expert-parallel-size"],
        prefill=["disaggregation-mode"],
        transfer=["disaggregation-transfer-backend"],
        on_node=[
            *("host", "port", "nccl-port", "dist-init-addr", "nccl-init-addr", "nnodes", "node-rank"),
            *("disaggregation-bootstrap-port", "base-gpu-id"),
        ],
    )
    default_router = "sglang-router"
    keeps_connections = True
    known_faults: tuple[KnownFault, ...] = (*FAULTS, STREAMING_FAULT)
    context_flag = "context-length"
    must_agree = ("page-size", "kv-cache-dtype")
    routes = {
        "health": "/health",
        "metrics": "/metrics",
        "loads": "/v1/loads?include=core,disagg",
        "version": "/get_server_info",
        "flush": "/flush_cache",
    }
    storage_flush_route = "/hicache/storage-backend/clear"
    """The route that empties HiCache's storage backend."""
    dialect = "generate"
    kv_sharing_flags = ("hicache-storage-backend",)
    port_purpose = "http"
    """The name under which the value of --port is reserved in `Launch.ports`."""
    settings_check = _SETTINGS_CHECK
    parser_skips = 3
    packages = ("sglang",)
    profilers = tuple(_PROFILER_ACTIVITIES)

    def program(self, member: Member, model_path: str) -> list[str]:
        return ["python3", "-m", "sglang.launch_server"]

    def args_for_route(self, role: Role, route: Route) -> dict[str, Any]:
        if self.dialect != "generate" or route not in (Route.COMPLETIONS, Route.ANY) or INCREMENTAL in role.args:
            return {}
        garbles = INCREMENTAL_SINCE <= detect_release(role) < INCREMENTAL_COMPLETIONS_SINCE
        return {INCREMENTAL: False} if garbles else {}

    def normalize_args(self, args: Mapping[str, Any]) -> dict[str, Any]:
        turned_off = INCREMENTAL in args and not args[INCREMENTAL]
        return super().normalize_args(args) | ({INCREMENTAL: False} if turned_off else {})

    def takes_default_key(self, role: Role) -> bool:
        if not self.takes_key or any(map(role.args.get, _GRPC_FLAGS)) or role.has_variable("SGLANG_GRPC_PORT"):
            return False
        if role.name != "worker" and role.has_variable("SGLANG_RUST_SERVER"):
            return False  # The Rust server also holds the bootstrap routes, to which the ranks send no key.
        # A --config file may set the number of tokenizer workers.
        return detect_release(role) >= (1,) or not (has_several_tokenizers(role) or role.args.get("config"))

    def api_key_launch(self, member: Member) -> Launch:
        flags = [*(["api-key"] if member.key is KeyUse.REQUIRED else []), *member.role.key_flags]
        calls_prefill = flags and member.role.name == "decode"
        return keys.as_flags(flags) | (keys.patches() if calls_prefill else Launch())

    def peers_use_http_host(self, role: Role) -> bool:
        """Prefill's bootstrap server listens on the same address as its HTTP server."""
        return role.name == "prefill"

    def launch(self, member: Member, model_path: str, startup_s: float) -> Launch:
        workers = member.role.workers
        launch = Launch(
            args={
                "model-path": model_path,
                "served-model-name": member.role.deployment.model,
                "host": member.http_host,
                "port": port(member.name, self.port_purpose),
                "tp-size": workers.tp * workers.dp,
                **_dp_attention(member.role),
                "ep-size": workers.ep if workers.ep > 1 else None,
                "pp-size": workers.pp if workers.pp > 1 else None,
                "nccl-port": port(member.name, "nccl"),
                "enable-metrics": True,
            },
            env={"SGLANG_HOST_IP": member.address, "SGLANG_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_S)},
            ports={"http": 1, self.port_purpose: 1, "nccl": 1},
        )
        if detect_release(member.role) >= INCREMENTAL_SINCE:
            launch.args[INCREMENTAL] = True  # Otherwise each chunk of /generate repeats the whole response so far.
        if member.role.hardware.vendor == "amd" and not _may_pin_cpus(member.role):
            launch.env[_AFFINITY] = "0"
        launch |= _rendezvous(member, self.port_purpose)
        if member.spans_nodes:
            launch.args |= {"nnodes": len(member.nodes), "node-rank": member.rank}
        if member.role.name != "worker":
            launch.args["disaggregation-mode"] = member.role.name
        if member.role.name == "prefill":
            launch.args["disaggregation-bootstrap-port"] = port(member.worker, "bootstrap")
            launch.ports["bootstrap"] = 1
        return launch

    def transfer_launch(self, transfer: Transfer, member: Member) -> Launch:
        return backends.transfer(transfer)

    def moe_launch(self, moe: MoE, role: Role) -> Launch:
        return backends.moe(moe, role)

    def ignored_fields(self, backend: MoE | Transfer) -> Mapping[str, str]:
        return backends.ignored(backend)

    def moe_tokens_per_rank(self, moe: MoE, role: Role, concurrency: int) -> int | None:
        return backends.tokens_per_rank(moe, role, concurrency)

    def profile_launch(self, profile: Profile, role: Role) -> Launch:
        watchdog_s = max(300, math.ceil(profile.timeout))  # SGLang writes the trace in the middle of a step.
        return Launch({"watchdog-timeout": watchdog_s}, {"SGLANG_TORCH_PROFILER_DIR": FOLDER})

    def profile_routes(self, profile: Profile, role: Role) -> ProfilerRoutes:
        body = {"num_steps": profile.steps, "activities": _PROFILER_ACTIVITIES[profile.kind], "with_stack": False}
        return ProfilerRoutes("/start_profile", "/stop_profile", body, stops_twice=False)

    def profile_key_flags(self, role: Role) -> dict[str, Any]:
        return {"admin-api-key": True} if self.takes_key and (detect_release(role) or LATEST) >= (1,) else {}

    def validate_profile(self, profile: Profile, role: Role) -> None:
        if profile.kind == "rocprof" and (role.workers.pp > 1 or (detect_release(role) or LATEST) < (1,)):
            raise FieldError("profile.kind", "is rocprof, which needs SGLang 1.0 or newer, and pp: 1. Use torch.")

    def predates_flag_names(self, role: Role) -> bool:
        return () < detect_release(role) < flag_names.OLDEST

    def may_have_adopted(self, role: Role, other: EngineStack) -> bool:
        return detect_release(role)[:2] > flag_names.NEWEST

    def model_overrides(self, role: Role) -> Config | None:
        if role.args.get("config") or role.args.get("decrypted-config-file"):
            return None
        return as_mapping(role.args.get("json-model-override-args"))

    def attention_tp(self, role: Role) -> int | None:
        pads_heads = role.hardware.vendor == "none"  # SGLang does that on CPUs.
        has_cp = any(_CONTEXT_PARALLEL.search(flag) for flag in self.normalize_args(role.args))
        return None if pads_heads or has_cp else role.workers.tp

    def expert_problem(self, role: Role, config: Config) -> str:
        experts = routed_experts(config) + (as_int(role.args.get("ep-num-redundant-experts")) or 0)
        may_differ = self.predates_flag_names(role) or any("elastic" in flag for flag in role.args)
        if may_differ or not routed_experts(config) or experts % role.workers.ep == 0:
            return ""
        advice = f"Use an ep that divides {experts}, or add experts with ep-num-redundant-experts."
        return f"runs {experts} experts, which SGLang must split evenly. {advice}"

    def context_rule(self, role: Role, config: Config) -> ContextRule | None:
        # SGLang's ROCm images set the variable that allows any context-length.
        takes_any_length = role.hardware.vendor == "amd" and role.args.get("context-length")
        found = lengths(config, _LENGTH_KEYS)
        if not found or takes_any_length or role.args.get("allow-auto-truncate"):
            return None
        ropes = [rope for rope in rope_settings(config) if "original_max_position_embeddings" not in rope]
        factor = largest_factor(rope for rope in ropes if rope_type(rope) != "llama3")
        return ContextRule(int(found[0] * factor), "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", refuses_longer=True)

    def validate(self, role: Role) -> list[str]:
        warnings = []
        if role.workers.dp > 1 and not detect_release(role):
            warnings.append(
                "No SGLang release is named, so dp is given as before 1.0. To say which runs, set engine.version."
            )
        if role.has_variable(_AFFINITY) and not role.cluster.exclusive:
            warnings.append(
                f"With {_AFFINITY}, SGLang crashes if the job lacks some of a node's CPUs. "
                "Remove it, or set `exclusive: true` in the cluster file."
            )
        return warnings

    def predict_rejection(self, role: Role) -> None:
        router = role.deployment.router
        if role.args.get("grpc-port") and (role.args.get("api-key") or (router and router.args.get("api-key"))):
            raise FieldError(role.arg_path("grpc-port"), "makes SGLang refuse an API key. Remove it or api-key.")
        chunk, page = as_int(role.args.get("chunked-prefill-size")), as_int(role.args.get("page-size"))
        if chunk and page and chunk % page and role.name != "decode":
            problem = f"is {chunk}, not a multiple of page-size ({page}), which SGLang refuses. Make it one."
            raise FieldError(role.arg_path("chunked-prefill-size"), problem)

    def load_warnings(self, role: Role, load: PointLoad, route: Route) -> list[str]:
        warnings = []
        is_long = role.name != "prefill" and (load.osl or 0) >= _LONG_OUTPUT_TOKENS
        is_incremental = role.args.get(INCREMENTAL, detect_release(role) >= INCREMENTAL_SINCE)
        if is_long and route is Route.GENERATE and not is_incremental:
            warnings.append(
                "Each chunk of SGLang's /generate repeats the answer so far, which can slow long answers. "
                f"Set {INCREMENTAL}: true, which SGLang 0.5.12 has. Before 0.5.17 it garbles /v1/completions."
            )
        if (shortfall := _context_shortfall(role, load)) and not _is_shortfall_fatal(role, load):
            warnings.append(str(shortfall))
        return warnings

    def predict_load_rejection(self, role: Role, load: PointLoad) -> None:
        if (shortfall := _context_shortfall(role, load)) and _is_shortfall_fatal(role, load):
            raise shortfall
        tokens = as_int(role.args.get("max-total-tokens"))
        if tokens and load.isl and tokens <= load.isl:
            problem = f"is {tokens}, a KV cache that cannot hold one prompt of {load.isl} tokens. Raise it."
            raise FieldError(role.arg_path("max-total-tokens"), problem)

    def routes_for(self, role: Role) -> Mapping[str, str | None]:
        storage = role.args.get("hicache-storage-backend")
        return {**self.routes, "flush_offloaded": self.storage_flush_route} if storage else self.routes

    def offloading_sizes(self, role: Role) -> dict[str, float]:
        sizes = super().offloading_sizes(role)
        if size := as_int(role.args.get("hicache-size")):  # Without it, a ratio to the KV cache on the GPU applies.
            others = [flag for flag in role.args if flag.startswith("hicache-") or flag == "enable-hierarchical-cache"]
            sizes |= dict.fromkeys(others, 0.0) | {"hicache-size": size}
        return sizes

    def draft_models(self, role: Role) -> dict[str, str | None]:
        draft = role.args.get("speculative-draft-model-path") or role.args.get("speculative-draft-model")
        return {draft: role.args.get("speculative-draft-model-revision")} if draft else {}

    def tokenizers(self, role: Role) -> dict[str, str | None]:
        tokenizer = role.args.get("tokenizer-path")
        return {str(tokenizer): self.model_revision(role)} if tokenizer else {}

    def revision_flags(self, role: Role, model_path: str, commits: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        """`--revision` also applies to a tokenizer's repository and, in older releases, to the draft model's."""
        drafts = {name: revision for name, revision in self.draft_models(role).items() if not is_path(str(name))}
        if role.args.get("config") or (drafts and detect_release(role) < _DRAFT_REVISION_SINCE):
            return {}
        if role.args.get("speculative-draft-model-revision") and set(self.draft_models(role)) <= {model_path}:
            return {}  # A draft that comes with the model must have the model's revision.
        pinned: dict[str, dict[str, Any]] = {}
        shares_revision = any(name != model_path and not is_path(name) for name in self.tokenizers(role))
        if model_path in commits and not self.model_revision(role) and not shares_revision:
            pinned[model_path] = {"revision": commits[model_path]}
        for name, revision in drafts.items():
            if not revision and name in commits and (name != model_path or pinned):
                pinned.setdefault(name, {})["speculative-draft-model-revision"] = commits[name]
        return pinned

    def draft_tokens(self, args: Mapping[str, Any]) -> int:
        return backends.draft_tokens(args)

    def fakes(self, role: Role) -> list[str]:
        flags = (("ep-dispatch-algorithm", "fake"), ("load-format", "dummy"))
        fakes = [f"--{flag} {value}" for flag, value in flags if role.args.get(flag) == value]
        for name in ("SGLANG_SIMULATE_ACC_LEN", "SGLANG_SIMULATE_UNIFORM_EXPERTS"):
            if role.env.get(name) not in (None, "", "0", "-1", "false"):
                fakes.append(f"{name}={role.env[name]}")
        return fakes
