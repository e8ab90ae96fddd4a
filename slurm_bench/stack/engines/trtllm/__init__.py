"""This package starts and checks TensorRT-LLM workers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from slurm_bench.contract.placeholders import JOB_ID, OUT, port
from slurm_bench.contract.profiling import ProfilerRoutes
from slurm_bench.errors import FieldError
from slurm_bench.spec.backends import Transfer
from slurm_bench.spec.engines import TRTLLM
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import KEY_FLAGS, Launch, Member, Role, as_file, as_int, owned_flags, render
from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.engines.trtllm import options
from slurm_bench.stack.engines.trtllm.diagnostics import DIAGNOSTICS, REPORT_EXIT
from slurm_bench.stack.memory.engine import EngineMemory
from slurm_bench.stack.model_limits import Config, ContextRule, largest_factor, number, rope_settings, rope_type
from slurm_bench.stack.profiling import FOLDER

MPIRUN = ("mpirun", "-n", "1", "--oversubscribe", "--allow-run-as-root")
"""The launcher of a one-node worker. TensorRT-LLM starts MPI on import, which fails under Slurm without a launcher."""
LOCAL_MPI_ENV = {
    **dict.fromkeys(("OMPI_MCA_ras", "OMPI_MCA_plm", "PRTE_MCA_ras", "PRTE_MCA_plm"), "^slurm"),
    **dict.fromkeys(("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"), "none"),
}
"""Without these variables, mpirun would start the worker on the job's first node and bind it to one core."""
_EXIT_SCRIPT = "report-exit.sh"
_REWRITING_ROUTERS = ("sglang-router", "vllm-router")
"""The routers that rebuild each request with fields of SGLang's, such as `no_stop_trim`."""
_TRANSCEIVER = "cache_transceiver_config"
_LAYERS = "TLLM_OVERRIDE_LAYER_NUM"
_HAS_61_LAYERS = re.compile(r"dsr1|deepseek.?(r1|v3)|kimi.?k2", re.IGNORECASE)
"""The models for which overriding the number of layers with 61 changes nothing."""
_FIRST_STEP = {"prefill": 10, "decode": 100, "worker": 100}
"""The engine step at which a profile starts by default, for each role."""


def _transceiver_backend(role: Role) -> str:
    return str(options.section(role.args, _TRANSCEIVER).get("backend", "")).lower()


def _unknown_option_warning(key: str) -> str:
    close = "".join(f' Did you mean "{name}"?' for name in get_close_matches(key, options.OPTIONS, n=1, cutoff=0.8))
    return f"{key} is not an option that TensorRT-LLM is known to have, and one that it lacks stops it.{close}"


class TRTLLMStack(EngineStack):
    model = TRTLLM
    title = "TensorRT-LLM"
    flag_names = frozenset(name.replace("_", "-") for name in (*options.OPTIONS, *options.SHORTHANDS, *options.FLAGS))
    diagnostics = DIAGNOSTICS
    memory = EngineMemory
    packages = ("tensorrt_llm",)
    simulated_as = "trtllm"
    vendor = "nvidia"
    takes_key = False
    spans_by_mpi = True
    takes_only_flags = False
    transfers = ("nixl", "ucx", "mooncake")
    owned = owned_flags(
        model=["model", "model-path", "served-model-name"],
        tp=["tensor-parallel-size", "tp-size"],
        dp=["enable-attention-dp"],
        pp=["pipeline-parallel-size", "pp-size"],
        ep=["moe-expert-parallel-size", "ep-size", "expert-parallel-size"],
        prefill=["disaggregation-mode"],
        on_node=["host", "port"],
    ) | dict.fromkeys(("config", "extra-llm-api-options", "extra-engine-args"), "Put that file's keys in args.")
    context_flag = "max-seq-len"
    routes = {"health": "/health", "metrics": "/prometheus/metrics", "version": "/version"}
    profilers = ("torch", "nsys")

    def router_for(self, is_disaggregated: bool) -> str:
        return "trtllm-router" if is_disaggregated else "dynamo"

    def launcher(self, member: Member) -> list[str]:
        return ["trtllm-llmapi-launch", "/bin/sh", f"{OUT}/{_EXIT_SCRIPT}"] if member.spans_nodes else list(MPIRUN)

    def program(self, member: Member, model_path: str) -> list[str]:
        workers = member.role.workers
        flags = {
            "host": member.http_host,
            "port": port(member.name, "http"),
            "tp_size": workers.tp * workers.dp,
            "ep_size": workers.ep,
            "pp_size": workers.pp,
            "extra_llm_api_options": f"{OUT}/{options.FILE}",
        }
        return [*self.launcher(member), "trtllm-serve", model_path, *render(flags)]

    def launch(self, member: Member, model_path: str, startup_s: float) -> Launch:
        workers = member.role.workers
        return Launch(
            args={
                "tensor-parallel-size": workers.tp * workers.dp,
                "moe-expert-parallel-size": workers.ep,
                "pipeline-parallel-size": workers.pp,
                "enable-attention-dp": workers.dp > 1,
            },
            env={
                "TRTLLM_EPLB_SHM_NAME": f"moe_shared_{JOB_ID}_{port(member.name, 'http')}",
                **({} if member.spans_nodes else LOCAL_MPI_ENV),
            },
            ports={"http": 1},
            files={_EXIT_SCRIPT: REPORT_EXIT} if member.spans_nodes else {},
        )

    def flag_for(self, name: str) -> str | None:
        """Return the command-line spelling of an entry of `args`, or None if it belongs in the options file."""
        return options.FLAGS.get(name)

    def normalize_args(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Keep a null `cuda-graph-config` as false, because TensorRT-LLM's own files turn CUDA graphs off with null."""
        graphs = {options.GRAPHS: False} if args.get(options.GRAPHS, True) is None else {}
        given = {flag: value for flag, value in args.items() if value is not None and flag not in KEY_FLAGS}
        return given | graphs

    def render_args(self, launch: Launch) -> tuple[list[str], dict[str, str]]:
        flags = {flag: value for name, value in launch.args.items() if (flag := self.flag_for(name))}
        rest = {name: value for name, value in launch.args.items() if not self.flag_for(name)}
        return render(flags), {options.FILE: as_file(options.nested(rest))}

    def default_transfer(self, prefill: Role) -> str:
        backend = _transceiver_backend(prefill)
        return backend if backend in self.transfers else "nixl"

    def transfer_launch(self, transfer: Transfer, member: Member) -> Launch:
        return Launch(args={"cache-transceiver-config": {"backend": transfer.kind.upper()}})

    def profile_launch(self, profile: Profile, role: Role) -> Launch:
        first = self.profile_routes(profile, role).first_step or 0
        env = {"TLLM_PROFILE_START_STOP": f"{first}-{first + profile.steps}"}
        if profile.kind == "torch":
            env["TLLM_TORCH_PROFILE_TRACE"] = f"{FOLDER}/steps.trace.json"
        return Launch(env=env)

    def profile_routes(self, profile: Profile, role: Role) -> ProfilerRoutes:
        """Record from a fixed step. Only recent releases have profiling routes, and none has them behind Dynamo."""
        return ProfilerRoutes(first_step=profile.first_step or _FIRST_STEP[role.name])

    def memory_shares(self, role: Role) -> dict[str, Any]:
        caches = {flag: options.section({flag: value}, "kv_cache_config") for flag, value in role.args.items()}
        return {flag: cache.get("free_gpu_memory_fraction") for flag, cache in caches.items()}

    def model_overrides(self, role: Role) -> Config | None:
        return options.section(role.args, "model_kwargs")

    def context_rule(self, role: Role, config: Config) -> ContextRule | None:
        if not (length := number(config, "max_position_embeddings")):
            return None
        ropes = [rope for rope in rope_settings(config) if rope_type(rope) not in ("su", "longrope", "llama3", "yarn")]
        return ContextRule(int(length * largest_factor(ropes)), "TLLM_ALLOW_LONG_MAX_MODEL_LEN", shortens_output=True)

    def validate(self, role: Role) -> list[str]:
        workers, transfer = role.workers, getattr(role.deployment, "transfer", None)
        if workers.dp > 1 and workers.tp > 1:
            problem = "cannot be combined with tp: with attention DP, each of TensorRT-LLM's GPUs is a rank."
            raise FieldError(role.path("dp"), f"{problem} Write dp: {workers.tp * workers.dp} alone.")
        for flag in ("context-parallel-size", "cp-size"):
            if (as_int(role.args.get(flag)) or 1) > 1:
                raise FieldError(role.arg_path(flag), "adds GPUs that tp, dp and pp do not count. Remove it.")
        if transfer and (backend := _transceiver_backend(role)) in self.transfers and backend != transfer.kind:
            problem = f"is {transfer.kind}, and {role.name}'s {_TRANSCEIVER} has the backend {backend.upper()}."
            raise FieldError("deployment.transfer", f"{problem} Remove one of them.")
        paths = [options.option_path(flag) for flag in self.normalize_args(role.args) if not self.flag_for(flag)]
        keys = [path.partition(".")[0] for path in paths]
        return [_unknown_option_warning(key) for key in keys if key not in options.OPTIONS]

    def predict_rejection(self, role: Role) -> None:
        router = role.deployment.router
        if router and router.kind in _REWRITING_ROUTERS:
            problem = f"is {router.kind}, which adds fields to each request that TensorRT-LLM refuses. Use dynamo."
            raise FieldError("deployment.router", problem)

    def context_needed(self, role: Role, isl: int, osl: int) -> int:
        return isl + (1 if role.name == "prefill" else osl)

    def unflushed_cache(self, role: Role) -> str | None:
        reuses = options.section(role.args, "kv_cache_config").get("enable_block_reuse", True)
        return "TensorRT-LLM's prefix cache" if reuses else None

    def model_revision(self, role: Role) -> str | None:
        return options.nested(role.args).get("revision")

    def tokenizers(self, role: Role) -> dict[str, str | None]:
        settings = options.nested(role.args)
        return {str(settings["tokenizer"]): settings.get("tokenizer_revision")} if settings.get("tokenizer") else {}

    def draft_models(self, role: Role) -> dict[str, str | None]:
        config = options.section(role.args, "speculative_config")
        draft = config.get("speculative_model") or config.get("speculative_model_dir")
        return {draft: None} if draft else {}

    def draft_tokens(self, args: Mapping[str, Any]) -> int:
        config = options.section(args, "speculative_config")
        return as_int(config.get("max_draft_len") or config.get("num_nextn_predict_layers")) or (1 if config else 0)

    def fakes(self, role: Role) -> list[str]:
        fakes = ["load_format dummy"] if str(role.args.get("load-format")).lower() == "dummy" else []
        names = ["TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS"]
        if not (role.env.get(_LAYERS) == "61" and _HAS_61_LAYERS.search(role.deployment.model)):
            names.append(_LAYERS)
        return fakes + [f"{name}={role.env[name]}" for name in names if role.env.get(name) not in (None, "", "0")]
