"""The interface through which the planner starts, configures and checks an inference engine.

To add an engine, subclass `EngineStack` and register an instance in `engines/__init__.py`. Only `model` and `program`
are required, and every other member has a default. `atom.py` is a complete engine in one file.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.diagnostics import Diagnostics
from slurm_bench.contract.processes import Readiness
from slurm_bench.contract.profiling import ProfilerRoutes
from slurm_bench.spec.backends import MoE, Transfer
from slurm_bench.spec.engines import EngineBase
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.profile import Profile
from slurm_bench.stack import keys
from slurm_bench.stack.base import Launch, Member, Role, Route, as_int, as_mapping, render
from slurm_bench.stack.memory.engine import EngineMemory
from slurm_bench.stack.model_limits import Config, ContextRule
from slurm_bench.stack.releases import KnownFault
from slurm_bench.stack.transfers import DEFAULT_TRANSFER

KEEP_ALIVE_S = 900
"""The HTTP keep-alive timeout that engines are given.

By default they close an idle connection after 5 s. aiperf keeps one for 300 s, and its next request would then fail.
"""
_MEMORY_SHARES = ("gpu-memory-utilization", "mem-fraction-static")
_BUFFERED_LOAD_FORMATS = ("auto", "hf", "safetensors")
"""The values of `load-format` with which engines read a checkpoint's usual files through the page cache."""
_OFFLOADING = re.compile(
    r"offload|hicache|hierarchical|hisparse|lmcache|host.cache|storeconnector|\bkt-", re.IGNORECASE
)
"""The words of the settings with which engines keep weights or KV caches in host memory."""


def longest_input(load: PointLoad) -> int:
    """Return the most tokens that a prompt of the load can have. That of a last turn holds all the turns before it."""
    isl, osl = load.isl or 0, load.osl or 0
    return isl + (isl + osl) * (load.turns - 1)


class EngineStack(ABC):
    """Everything that the planner knows about one engine. The methods are pure, and one instance serves all recipes.

    A worker's command line is built in these steps, each of which can override the ones before:

    1. `launch` gives the flags that follow from the layout: the model, the ports and the parallelism.
    2. `revision_flags`, `transfer_launch`, `moe_launch` and `profile_launch` add to them where they apply.
    3. `with_user_args` applies the recipe's `args`, once `spelled` has normalized them.
    4. `api_key_launch` adds the API key.
    5. `render_args` turns the flags into words, which follow `program`.

    There are two kinds of check, and both raise `FieldError`. `validate` is for a deployment that cannot be planned,
    and what it raises is always an error. `predict_rejection` is for one that can be planned, but that the engine would
    reject. What it raises is an error for a new point, and only a warning when a stored point is rerun unchanged,
    because an earlier release of slurm-bench may have run that point. What only some of the engine's releases get wrong
    is listed in `known_faults`, and is treated like a predicted rejection.
    """

    model: type[EngineBase]
    """The pydantic model of the recipe's `engine` section. Its `kind` is the name that recipes use."""
    title = ""
    """The engine's name as messages spell it."""
    diagnostics: Diagnostics | None = None
    """The engine's log patterns and Prometheus metric names. With None, those of all known engines are tried."""
    memory: type[EngineMemory] | None = None
    """How the engine uses GPU memory, for `fit`. `EngineMemory` itself counts only the weights, and None nothing."""
    simulated_as: str | None = None
    """The engine that the simulator imitates in a rehearsal. With None, this engine cannot be rehearsed."""
    vendor: str | None = None
    """The GPU vendor that the engine requires, or None if it runs on any."""
    packages: tuple[str, ...] = ()
    """The Python packages that hold the engine's code. Outside a container, a result records a fingerprint of them."""

    # The command line
    owned: dict[str, str] = {}
    """The flags that only the planner may set, each with advice for a recipe that gives it. See `owned_flags`."""
    flag_names: frozenset[str] = frozenset()
    """The engine's long flags. Without them, `plan` looks neither for typos nor for other engines' flags."""
    has_kebab_case_flags = True
    """True if all flags are in lower case with dashes, so that a flag with a capital can be reported as a typo."""
    takes_only_flags = True
    """True if all of `args` goes on the command line, and nothing into a configuration file."""
    spans_by_mpi = False
    """True if a multi-node worker is one Slurm step with an MPI task per GPU, instead of one process per node."""
    selects_gpus_by_hip = False
    """True if the engine reads its AMD GPUs' positions in the node from HIP_VISIBLE_DEVICES, which must select them."""

    @abstractmethod
    def program(self, member: Member, model_path: str) -> list[str]:
        """Return the words of the command that come before the flags, such as `vllm serve MODEL`."""

    def launch(self, member: Member, model_path: str, startup_s: float) -> Launch:
        """Return the flags, variables and ports that follow from the layout. `startup_s` is the startup timeout."""
        return Launch(ports={"http": 1})

    def args_for_route(self, role: Role, route: Route) -> dict[str, Any]:
        """Return what is added to the role's `args` for the sake of the clients that use this route.

        Points share their servers only if these are equal.
        """
        return {}

    def normalize_args(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Normalize the recipe's `args` to those that change the command. The result is hashed into point ids.

        A null is dropped, and does not remove the planner's flag of that name. Points with equal ids thus run alike.
        """
        return {flag: value for flag, value in args.items() if value is not None and value is not False}

    def with_user_args(self, launch: Launch, user_args: Mapping[str, Any], member: Member) -> Launch:
        """Return the planner's launch with the recipe's normalized `args` applied on top."""
        return launch | Launch(args=dict(user_args))

    def render_args(self, launch: Launch) -> tuple[list[str], dict[str, str]]:
        """Return the words that follow `program`, and the contents of any files that they refer to, by name."""
        return render(launch.args), {}

    # The HTTP server
    routes: Mapping[str, str] = {}
    """The engine's URL paths, by purpose: health, fallback, metrics, loads, version, flush and flush_offloaded."""
    dialect = "openai"
    """The API to which token ids are sent: `openai` for /v1/completions, or `generate` for /generate."""
    default_router = "vllm-router"
    keeps_connections = False
    """True if every release keeps an idle connection for `KEEP_ALIVE_S`. Otherwise the client must close it first."""

    def routes_for(self, role: Role) -> Mapping[str, str | None]:
        """Return the role's `routes`. Override this where they depend on the recipe."""
        return self.routes

    def served_name(self, role: Role, model_path: str) -> str:
        """Return the name that requests must give as their `model`."""
        return role.deployment.model

    def router_for(self, is_disaggregated: bool) -> str:
        """Return the kind of router for a deployment that has several workers and names no router."""
        return self.default_router

    def serves(self, member: Member) -> bool:
        """Return whether this process of a worker accepts requests."""
        return member.rank == 0

    def readiness(self, member: Member) -> Readiness | None:
        """Return how to detect that the worker is ready, or None to poll its health route."""
        return None

    # The API key and network access, which docs/topics/network.md explains
    takes_key = True
    """True if the engine can require an API key."""
    key_variable: str | None = None
    """The environment variable from which the engine reads an API key. A recipe may not set it."""
    kv_sharing_flags: tuple[str, ...] = ()
    """Prefixes of the flags with which an aggregated worker may share its KV cache with other nodes."""

    def takes_default_key(self, role: Role) -> bool:
        """Return whether the role is known to work with an API key, and so gets one even if the recipe is silent."""
        return False

    def api_key_launch(self, member: Member) -> Launch:
        """Return the settings that make the process require the API key, as far as `member.key` asks for that."""
        return keys.as_flags(member.role.key_flags)

    def peers_use_http_host(self, role: Role) -> bool:
        """Return whether prefill and decode may contact each other at the address of this role's HTTP server."""
        return True

    def is_gated(self, role: Role) -> bool:
        """Return whether only the supervisor calls the HTTP port, which can then stay on loopback behind a gate."""
        return False

    # KV transfer and MoE backends
    transfers: tuple[str, ...] = ()
    """The kinds of KV transfer that the engine supports. An engine with none cannot be disaggregated."""
    must_agree: tuple[str, ...] = ()
    """The flags that must have the same value for prefill and decode."""
    moe_flags: tuple[str, ...] = ()
    """The flags that select a MoE backend. An engine with none does not accept the recipe's `moe`."""

    def default_transfer(self, prefill: Role) -> str:
        """Return the kind of KV transfer for a disaggregated deployment that names none."""
        usual = DEFAULT_TRANSFER[prefill.hardware.vendor]
        return usual if usual in self.transfers or not self.transfers else self.transfers[0]

    def transfer_launch(self, transfer: Transfer, member: Member) -> Launch:
        """Return the settings for a KV transfer. An engine that has `transfers` must implement this."""
        raise NotImplementedError

    def moe_launch(self, moe: MoE, role: Role) -> Launch:
        """Return the settings for a MoE backend. An engine that has `moe_flags` must implement this."""
        raise NotImplementedError

    def moe_tokens_per_rank(self, moe: MoE, role: Role, concurrency: int) -> int | None:
        """Return the dispatch buffer size for the sweep's highest concurrency, or None to leave it to the engine."""
        return None

    def ignored_fields(self, backend: MoE | Transfer) -> Mapping[str, str]:
        """Return the fields of a MoE or transfer backend that have no effect on this engine, each with advice."""
        return {"timeout": "Only SGLang has such a limit. Remove it."}

    # Profiling
    profilers: tuple[str, ...] = ()
    """The kinds of profiler that the engine can start and stop. With any, implement the next two methods."""

    def profile_launch(self, profile: Profile, role: Role) -> Launch:
        """Return the settings that prepare a worker to record a profile."""
        raise NotImplementedError

    def profile_routes(self, profile: Profile, role: Role) -> ProfilerRoutes:
        """Return how the supervisor starts and stops the recording."""
        raise NotImplementedError

    def profile_key_flags(self, role: Role) -> dict[str, Any]:
        """Return the API key flags without which the engine would refuse its profiling routes."""
        return {}

    # Checks
    context_flag: str | None = None
    """The flag that sets the context length. The planner checks its value against each load."""
    known_faults: tuple[KnownFault, ...] = ()
    """The combinations of settings that some releases get wrong."""
    settings_check: str | None = None
    """Python source that `doctor --deep` runs in the engine's environment, to try the flags without loading weights.

    It must define `parse(argv)` and `configure(parsed)`.
    """
    parser_skips = 0
    """The number of leading words of the command that `settings_check` is not given."""

    def has_extra_flag(self, name: str) -> bool:
        """Return whether the worker takes a flag that is not among `flag_names`, because a program around it does."""
        return False

    def predates_flag_names(self, role: Role) -> bool:
        """Return whether the role's release is older than those of `flag_names`, and so has flags that are now gone."""
        return False

    def may_have_adopted(self, role: Role, other: EngineStack) -> bool:
        """Return whether the role's release may have flags of the engine `other` that `flag_names` does not list."""
        return False

    def memory_shares(self, role: Role) -> dict[str, Any]:
        """Return the shares of the GPUs' memory that the role's `args` give, by flag. Each must be at most 1."""
        given = [flag for flag in role.args if flag.startswith(("gpu-m", "mem-f"))]  # Parsers accept abbreviations.
        return {flag: role.args[flag] for flag in given if any(name.startswith(flag) for name in _MEMORY_SHARES)}

    def model_overrides(self, role: Role) -> Config | None:
        """Return the role's changes to the model's config.json, or None if the engine may not go by that file."""
        return None

    def attention_tp(self, role: Role) -> int | None:
        """Return the number of GPUs that must share the attention heads evenly, or None if that is unknown."""
        return role.workers.tp

    def expert_problem(self, role: Role, config: Config) -> str:
        """Return why the engine certainly rejects the role's `ep` for this language model, or else an empty text."""
        return ""

    def context_rule(self, role: Role, config: Config) -> ContextRule | None:
        """Return the limit that the language model's settings put on a request, or None if none is known."""
        return None

    def validate(self, role: Role) -> list[str]:
        """Raise `FieldError` if the role cannot be planned, which is always an error. Return any warnings."""
        return []

    def validate_profile(self, profile: Profile, role: Role) -> None:
        """Raise `FieldError` if the role cannot record this profile, which is always an error."""
        return None

    def predict_rejection(self, role: Role) -> None:
        """Raise `FieldError` for `args` that the engine is certain to reject. An unchanged rerun only warns of it."""
        return None

    def predict_load_rejection(self, role: Role, load: PointLoad) -> None:
        """Raise `FieldError` for a load that the engine cannot serve. An unchanged rerun only warns of it."""
        return None

    def load_warnings(self, role: Role, load: PointLoad, route: Route) -> list[str]:
        """Return warnings about this load on this engine. They appear in the plan and in the result."""
        return []

    def context_needed(self, role: Role, isl: int, osl: int) -> int:
        """Return the smallest value of `context_flag` that admits a request of these lengths."""
        return isl + osl

    # The models that a worker loads
    def loads_weights(self, role: Role) -> bool | None:
        """Return whether the role loads the weights of the deployment's model, or None if that is unknown."""
        return role.args.get("load-format") != "dummy"

    def reads_through_page_cache(self, role: Role) -> bool:
        """Return whether the role is known to load its weights faster if they are in the node's page cache."""
        formats = [str(value).lower() for flag, value in role.args.items() if flag.endswith("load-format") and value]
        is_buffered = all(name in _BUFFERED_LOAD_FORMATS for name in formats) and not role.args.get("config")
        drops_cache = any("drop-cache" in flag for flag in self.normalize_args(role.args))
        return bool(self.loads_weights(role)) and is_buffered and not drops_cache

    def offloaded_gib_per_gpu(self, role: Role) -> float | None:
        """Return the host memory that offloading takes for each of the role's GPUs, or None if that is unknown."""
        sized = self.offloading_sizes(role)
        others = {flag: value for flag, value in self.normalize_args(role.args).items() if flag not in sized}
        if any(_OFFLOADING.search(f"{flag} {value if as_mapping(value) else ''}") for flag, value in others.items()):
            return None
        return sum(sized.values())

    def offloading_sizes(self, role: Role) -> dict[str, float]:
        """Return the role's offloading flags whose host memory is known, each with its GiB for one GPU."""
        size = as_int(role.args.get("cpu-offload-gb"))
        return {} if size is None else {"cpu-offload-gb": size}

    def model_revision(self, role: Role) -> str | None:
        """Return the revision that the recipe gives for the deployment's model."""
        return role.args.get("revision")

    def draft_models(self, role: Role) -> dict[str, str | None]:
        """Return the other models whose weights the role loads, each with the revision that the recipe gives."""
        return {}

    def tokenizers(self, role: Role) -> dict[str, str | None]:
        """Return the folders or repositories of a separate tokenizer or configuration, each with its revision."""
        return {}

    def revision_flags(self, role: Role, model_path: str, commits: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        """Return, by repository, the flags that make the engine load the commit that the run has pinned in `commits`.

        A repository is left out if the recipe gives its revision, or if the flag would apply to another one too.
        """
        return {}

    # Settings that affect how a measurement is taken or read
    def draft_tokens(self, args: Mapping[str, Any]) -> int:
        """Return the number of speculated tokens per step, which is 0 without speculative decoding."""
        return 0

    def groups_tokens(self, role: Role) -> bool:
        """Return whether a chunk of a streamed response may hold several tokens."""
        return bool(self.draft_tokens(role.args)) or (as_int(role.args.get("stream-interval")) or 1) > 1

    def unflushed_cache(self, role: Role) -> str | None:
        """Return the name, as a warning shows it, of a cache that no route can flush between points."""
        return None

    def fakes(self, role: Role) -> list[str]:
        """Return the role's settings that make the output wrong on purpose, such as dummy weights."""
        return []
