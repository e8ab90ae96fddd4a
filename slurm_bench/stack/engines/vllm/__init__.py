"""This package starts and checks vLLM workers."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.placeholders import API_KEY, host, port
from slurm_bench.contract.profiling import ProfilerRoutes
from slurm_bench.errors import FieldError
from slurm_bench.spec.backends import NIXL, MoE, Transfer
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.engines import VLLM
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.profile import Profile
from slurm_bench.stack import keys
from slurm_bench.stack.base import KeyUse, Launch, Member, Role, as_int, owned_flags, render
from slurm_bench.stack.engines.base import KEEP_ALIVE_S, EngineStack
from slurm_bench.stack.engines.vllm import backends, context, flag_names, flags, offloading, releases
from slurm_bench.stack.engines.vllm.diagnostics import DIAGNOSTICS
from slurm_bench.stack.engines.vllm.memory import VLLMMemory
from slurm_bench.stack.model_limits import Config, ContextRule, is_dense
from slurm_bench.stack.profiling import FOLDER
from slurm_bench.stack.releases import KnownFault

_SETTINGS_CHECK = """import importlib, sys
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
def parse(argv):
    parser = find("FlexibleArgumentParser", "vllm.utils.argparse_utils", "vllm.utils")()
    add_flags = find("make_arg_parser", "vllm.entrypoints.openai.cli_args", "vllm.entrypoints.cli.serve")
    return add_flags(parser).parse_args(argv)
def configure(parsed):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    parsed.model = parsed.model_tag
    find("validate_parsed_serve_args", "vllm.entrypoints.openai.cli_args", "vllm.entrypoints.cli.serve")(parsed)
    settings = AsyncEngineArgs.from_cli_args(parsed)
    config = settings.create_engine_config(UsageContext.OPENAI_API_SERVER, parsed.headless)
    if config.model_config.hf_config.model_type == "gpt_oss":
        import openai_harmony
        try:
            openai_harmony.load_harmony_encoding(openai_harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
        except openai_harmony.HarmonyError as error:
            raise ValueError(
                "Chat with gpt-oss needs Harmony's vocabulary, which this node cannot get (%s). "
                "Set TIKTOKEN_ENCODINGS_BASE to a mounted folder that holds o200k_base.tiktoken." % error
            )
"""
_UPPER_BOUNDS = (
    ("max-num-seqs", "max-num-batched-tokens"),
    ("max-num-active-seqs", "max-num-seqs"),
    ("long-prefill-token-threshold", "max-model-len"),
)
"""Pairs of flags in which the first may not exceed the second."""
_PREREQUISITES = (("enable-auto-tool-choice", "tool-call-parser"), ("enable-log-outputs", "enable-log-requests"))
"""Pairs of flags in which the first needs the second."""


def _is_gpt_oss(role: Role) -> bool:
    return bool(re.search("gpt.?oss", f"{role.deployment.model} {role.args.get('reasoning-parser')}", re.IGNORECASE))


def _vocabulary_warnings(role: Role) -> list[str]:
    """Return a warning if gpt-oss must download its chat vocabulary on nodes that seem to lack the internet."""
    may_be_offline = role.cluster.prefetch_on == "login" or role.has_variable("HF_HUB_OFFLINE")
    has_copy = role.has_variable("TIKTOKEN_ENCODINGS_BASE") or role.has_variable("TIKTOKEN_RS_CACHE_DIR")
    if not (_is_gpt_oss(role) and may_be_offline) or has_copy:
        return []
    return [
        "vLLM downloads gpt-oss's chat vocabulary after the weights have loaded. If the nodes lack the internet, "
        "set TIKTOKEN_ENCODINGS_BASE to a mounted folder that holds o200k_base.tiktoken."
    ]


class VLLMStack(EngineStack):
    model = VLLM
    title = "vLLM"
    flag_names = flag_names.NAMES
    diagnostics = DIAGNOSTICS
    memory = VLLMMemory
    simulated_as = "vllm"
    transfers: tuple[str, ...] = ("mori", "nixl", "mooncake")
    moe_flags = ("moe-backend", "all2all-backend")
    owned = owned_flags(
        model=["model", "served-model-name"],
        tp=["tensor-parallel-size", "-tp", "tp"],
        dp=["data-parallel-size", "-dp", "dp"],
        pp=["pipeline-parallel-size", "-pp", "pp"],
        ep=["enable-expert-parallel", "-ep"],
        on_node=[
            *("host", "port", "nnodes", "node-rank", "master-addr", "master-port", "headless"),
            *(f"data-parallel-{suffix}" for suffix in ("size-local", "start-rank", "address", "rpc-port")),
        ],
    )
    keeps_connections = True
    known_faults: tuple[KnownFault, ...] = releases.FAULTS
    context_flag = "max-model-len"
    must_agree = ("block-size", "kv-cache-dtype")
    routes = {
        "health": "/health",
        "metrics": "/metrics",
        "version": "/version",
        "flush": "/reset_prefix_cache?reset_external=true",  # The parameter also empties an offloaded cache.
    }
    key_variable = "VLLM_API_KEY"
    kv_sharing_flags = (offloading.CONFIG,)
    settings_check = _SETTINGS_CHECK
    parser_skips = 2
    packages = ("vllm",)
    profilers = ("torch", "nsys")

    def program(self, member: Member, model_path: str) -> list[str]:
        return ["vllm", "serve", model_path]

    def normalize_args(self, args: Mapping[str, Any]) -> dict[str, Any]:
        return flags.normalize(args)

    def render_args(self, launch: Launch) -> tuple[list[str], dict[str, str]]:
        return render(flags.merge_dotted(launch.args)), {}

    def with_user_args(self, launch: Launch, user_args: Mapping[str, Any], member: Member) -> Launch:
        return offloading.with_user_args(launch, user_args, member.role)

    def takes_default_key(self, role: Role) -> bool:
        return self.takes_key

    def api_key_launch(self, member: Member) -> Launch:
        if member.key is KeyUse.OFF or not self.takes_key or not self.serves(member):
            return Launch(args={"api-key": None})
        launch = Launch(args={"api-key": None}, env={"VLLM_API_KEY": API_KEY} if member.key is KeyUse.REQUIRED else {})
        if member.role.has_variable("VLLM_USE_RUST_FRONTEND"):  # The Rust front end loads no middleware.
            return launch
        # vLLM accepts the flag twice. The dashes in this key keep it from replacing the recipe's `middleware`.
        return launch | keys.middleware(member.key) | Launch(args={"--middleware": keys.MIDDLEWARE})

    def peers_use_http_host(self, role: Role) -> bool:
        """Over NIXL, peers use the side channel's address and not the HTTP server's."""
        return not (isinstance(role.deployment, Disaggregated) and isinstance(role.deployment.transfer, NIXL))

    def launch(self, member: Member, model_path: str, startup_s: float) -> Launch:
        workers, model = member.role.workers, member.role.deployment.model
        launch = Launch(
            args={
                "served-model-name": model if model != model_path else None,
                "host": member.http_host,
                "port": port(member.name, "http"),
                "tensor-parallel-size": workers.tp,
                "data-parallel-size": workers.dp if workers.dp > 1 else None,
                "pipeline-parallel-size": workers.pp if workers.pp > 1 else None,
                "enable-expert-parallel": workers.ep > 1,
                "headless": member.rank > 0,
            },
            env={
                "VLLM_HOST_IP": member.address,
                "VLLM_SERVER_DEV_MODE": "1",  # /reset_prefix_cache exists only in development mode.
                "VLLM_ENGINE_READY_TIMEOUT_S": str(math.ceil(startup_s)),
                "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_S),
            },
            ports={"http": 1},
        )
        leader = host(member.nodes[0])
        if workers.dp > 1:
            launch.args["data-parallel-rpc-port"] = port(member.worker, "rpc")
            launch.ports["rpc"] = 1
        if not member.spans_nodes:
            return launch
        if len(member.gpus) % (workers.tp * workers.pp) == 0:
            local_ranks = len(member.gpus) // (workers.tp * workers.pp)
            launch.args |= {
                "data-parallel-size-local": local_ranks,
                # On the leader, a start rank would switch vLLM to its hybrid load balancing.
                "data-parallel-start-rank": member.rank * local_ranks or None,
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

    def transfer_launch(self, transfer: Transfer, member: Member) -> Launch:
        return backends.transfer(transfer, member)

    def moe_launch(self, moe: MoE, role: Role) -> Launch:
        return backends.moe(moe, role)

    def ignored_fields(self, backend: MoE | Transfer) -> Mapping[str, str]:
        buffer = "vLLM sizes that buffer from max-num-batched-tokens. Set that flag instead."
        return {**super().ignored_fields(backend), "max_tokens_per_rank": buffer}

    def profile_launch(self, profile: Profile, role: Role) -> Launch:
        """Set the profile's length at launch, because older releases ignore the body of /start_profile."""
        # vLLM writes the trace in the middle of a step.
        env = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(max(300, math.ceil(profile.timeout)))}
        window = {} if self.profile_routes(profile, role).counts_requests else {"max_iterations": profile.steps}
        if profile.kind == "nsys":
            env["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
            return Launch({"profiler-config": {"profiler": "cuda", **window}}, env)
        config = {
            "profiler": "torch",
            "torch_profiler_dir": FOLDER,
            **window,
            "ignore_frontend": True,
            "torch_profiler_with_stack": False,
            "torch_profiler_dump_cuda_time_total": False,
        }
        return Launch({"profiler-config": config}, env)

    def profile_routes(self, profile: Profile, role: Role) -> ProfilerRoutes:
        """Count prefill's window in requests. The empty steps while its KV caches are read would use the window up."""
        return ProfilerRoutes(
            "/start_profile", "/stop_profile", stops_twice=True, counts_requests=role.name == "prefill"
        )

    def predates_flag_names(self, role: Role) -> bool:
        return () < releases.detect_release(role) < flag_names.OLDEST

    def may_have_adopted(self, role: Role, other: EngineStack) -> bool:
        return releases.detect_release(role)[:2] > flag_names.NEWEST

    def model_overrides(self, role: Role) -> Config | None:
        if any(map(role.args.get, ("config", "hf-config-path", "config-format"))):
            return None
        rope = flags.json_value(role.args, "rope-scaling")  # Older releases have this flag.
        return ({"rope_scaling": rope} if rope else {}) | flags.json_value(role.args, "hf-overrides")

    def expert_problem(self, role: Role, config: Config) -> str:
        return "has no experts, so vLLM refuses expert parallelism. Remove ep." if is_dense(config) else ""

    def context_rule(self, role: Role, config: Config) -> ContextRule | None:
        longest = context.longest(config, releases.detect_release(role))
        return ContextRule(longest, "VLLM_ALLOW_LONG_MAX_MODEL_LEN", refuses_longer=True) if longest else None

    def validate(self, role: Role) -> list[str]:
        workers = role.workers
        if not re.fullmatch(r"\d+\.?\d*", str(role.args.get("kv-offloading-size") or 0)):
            raise FieldError(role.arg_path("kv-offloading-size"), "must be a number of GiB, without a unit.")
        if workers.ep not in (1, width := workers.tp * workers.dp):
            problem = f"must be 1 or {width}: vLLM spreads experts over all of tp × dp or not at all."
            raise FieldError(role.path("ep"), problem)
        rank_gpus, node_gpus = workers.tp * workers.pp, role.hardware.gpus_per_node
        if role.spans_nodes and node_gpus % rank_gpus != 0 and rank_gpus % node_gpus != 0:
            problem = f"makes DP ranks of {rank_gpus} GPUs, which do not fit nodes of {node_gpus}."
            raise FieldError(role.path("tp"), problem)
        unknown_switches = [
            f"{flag} is false, but is not known to have a --no- form, so it is left out. "
            f"Write `no-{flag}: true` if this vLLM has one, or else null."
            for flag, value in role.args.items()
            if value is False and flags.is_unknown_switch(flag) and flag != "api-key"
        ]
        return [*backends.warnings(role), *_vocabulary_warnings(role), *unknown_switches]

    def predict_rejection(self, role: Role) -> None:
        backends.predict_rejection(role)
        for flag, value in role.args.items():
            if flags.is_switch(flag) and value is not None and not isinstance(value, bool):
                problem = f"is {value!r}, and takes no value. Write true or false, unquoted."
                raise FieldError(role.arg_path(flag), problem)
        args = flags.normalize(role.args)
        for smaller, larger in _UPPER_BOUNDS:
            low, high = as_int(args.get(smaller)), as_int(args.get(larger))
            if low and high and low > high:
                problem = f"is {low}, above {larger} ({high}), which vLLM refuses. Lower it, or raise {larger}."
                raise FieldError(role.arg_path(smaller), problem)
        batch, length = as_int(args.get("max-num-batched-tokens")), as_int(args.get("max-model-len"))
        if flags.switch_state(args, "enable-chunked-prefill") is False and batch and length and batch < length:
            raise FieldError(
                role.arg_path("max-num-batched-tokens"),
                f"is {batch}, below max-model-len ({length}), which vLLM refuses when chunked prefill is off. "
                "Raise it, lower max-model-len, or leave chunked prefill on.",
            )
        for flag, needed in _PREREQUISITES:
            may_be_set = args.get(needed) or "config" in args  # A --config file may hold the flag.
            if flags.switch_state(args, flag) and not may_be_set:
                raise FieldError(role.arg_path(flag), f"needs {needed}, or vLLM refuses to start. Add it.")

    def predict_load_rejection(self, role: Role, load: PointLoad) -> None:
        if _is_gpt_oss(role) and load.api == "chat" and load.ignore_eos:
            raise FieldError(
                "load.ignore_eos",
                "makes vLLM fail or withhold gpt-oss's tokens past the end of its turn, on chat. "
                "Set ignore_eos: false and widen tolerance.output_tokens, or use api: completions.",
            )

    def unflushed_cache(self, role: Role) -> str | None:
        return "LMCacheConnectorV1's cache" if "LMCacheConnectorV1" in offloading.connectors(role) else None

    def offloading_sizes(self, role: Role) -> dict[str, float]:
        sizes = super().offloading_sizes(role)
        if size := as_int(role.args.get("kv-offloading-size")):  # The GPUs of a DP rank share this size.
            sizes |= {"kv-offloading-size": size / role.workers.tp, "kv-offloading-backend": 0}
        return sizes

    def draft_models(self, role: Role) -> dict[str, str | None]:
        config = flags.json_value(role.args, "speculative-config")
        draft = config.get("model") or role.args.get("spec-model")
        return {draft: config.get("revision")} if draft else {}

    def tokenizers(self, role: Role) -> dict[str, str | None]:
        revision = self.model_revision(role)
        revisions = {"tokenizer": role.args.get("tokenizer-revision") or revision, "hf-config-path": revision}
        return {str(role.args[flag]): commit for flag, commit in revisions.items() if role.args.get(flag)}

    def revision_flags(self, role: Role, model_path: str, commits: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        args = role.args
        if args.get("config"):  # A --config file may give revisions.
            return {}
        pinned: dict[str, dict[str, Any]] = {}
        speculation = flags.json_value(args, "speculative-config")
        if model_path in commits and not self.model_revision(role) and not args.get("hf-config-path"):
            pinned[model_path] = {"revision": commits[model_path]}
            if args.get("tokenizer") not in (None, model_path) and not args.get("tokenizer-revision"):
                pinned[model_path]["tokenizer-revision"] = "main"  # The default is the model's commit.
        # MTP loads its layers from the model's own repository, under the draft model's revision.
        is_mtp = "mtp" in str(speculation.get("method"))
        draft = str(speculation.get("model") or (model_path if is_mtp else ""))
        if draft in commits and not speculation.get("revision") and (draft != model_path or pinned):
            pinned.setdefault(draft, {})["speculative-config.revision"] = commits[draft]
        return pinned

    def draft_tokens(self, args: Mapping[str, Any]) -> int:
        config = flags.json_value(args, "speculative-config")
        count = as_int(config.get("num_speculative_tokens") or args.get("spec-tokens"))
        # Without a count, vLLM takes the draft model's default.
        return count or (1 if config or args.get("spec-method") or args.get("spec-model") else 0)

    def fakes(self, role: Role) -> list[str]:
        fakes = ["--load-format dummy"] if role.args.get("load-format") == "dummy" else []
        if flags.json_value(role.args, "speculative-config").get("rejection_sample_method") == "synthetic":
            fakes.append("rejection_sample_method synthetic")
        if strategy := role.env.get("VLLM_MOE_ROUTING_SIMULATION_STRATEGY"):
            fakes.append(f"VLLM_MOE_ROUTING_SIMULATION_STRATEGY={strategy}")
        return fakes
