"""What the planner asks of an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.diagnostics import Diagnostics
from slurm_bench.contract.processes import Readiness
from slurm_bench.contract.profiling import Routes
from slurm_bench.spec.backends import MoE, Transfer
from slurm_bench.spec.engines import EngineBase
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.profile import Profile
from slurm_bench.stack import keys
from slurm_bench.stack.base import Launch, Member, Role, render, whole
from slurm_bench.stack.transfers import DEFAULT_TRANSFER

KEEP_ALIVE_S = 900
"""The engines close an idle connection after 5 s. aiperf keeps one for 300 s, and its next request then fails."""


class EngineStack(ABC):
    model: type[EngineBase]
    """What a recipe says of it."""
    diagnostics: Diagnostics | None = None
    """Its log signatures and metric names. With none, it gets every engine's."""
    simulated_as: str | None = None
    """The engine that the simulator plays in its place. With none, it cannot be rehearsed."""
    spells_flags = True
    """Its flags are known to be in lower case, with dashes."""
    takes_only_flags = True
    """All of its `args` go on the command line, and none into a file of options."""
    moe_flags: tuple[str, ...] = ()
    """The flags that choose a MoE backend. With none, it takes no `moe`."""
    owned: Mapping[str, str] = {}
    """Flags that the planner sets, and what to do instead of giving them."""
    default_router = "vllm-router"
    transfers: tuple[str, ...] = ()
    """The kinds of KV transfer that it has. With none, it has no prefill and decode."""
    vendor: str | None = None
    """Whose GPUs it needs."""
    spans_by_mpi = False
    """A worker across nodes is one Slurm step with a task for each GPU, and not a process on each node."""
    context_flag: str | None = None
    must_agree: tuple[str, ...] = ()
    """Flags that prefill and decode must have the same value for."""
    routes: Mapping[str, str] = {}
    """Its health, metrics, version, flush and flush_offloaded paths."""
    dialect = "openai"
    """The API that takes token ids: `openai` for /v1/completions, `generate` for /generate."""
    takes_key = True
    """It can ask for an API key."""
    key_variable: str | None = None
    """The variable from which it reads an API key."""
    cache_flags: tuple[str, ...] = ()
    """The starts of the flags with which an aggregated worker may share its KV cache with other nodes."""
    settings_check: str | None = None
    """Python for the engine's own environment. It defines `parse(argv)` and `configure(parsed)`."""
    parser_skips = 0
    """How many words of the engine's argv stand before what that parser reads."""
    packages: tuple[str, ...] = ()
    """The Python packages that hold its code. Outside a container, a result records a fingerprint of them."""
    profilers: tuple[str, ...] = ()
    """The kinds for which it can open a window."""

    @abstractmethod
    def program(self, member: Member, model_path: str) -> list[str]:
        """The command, before its flags."""

    def router_for(self, split: bool) -> str:
        """For prefill and decode, or for several workers of one role."""
        return self.default_router

    def launch(self, member: Member, model_path: str, startup_s: float) -> Launch:
        return Launch(ports={"http": 1})

    def with_given(self, launch: Launch, given: Mapping[str, Any], member: Member) -> Launch:
        """The user's args, laid over ours."""
        return launch | Launch(args=dict(given))

    def arguments(self, launch: Launch) -> tuple[list[str], dict[str, str]]:
        """The words after `program`, and the files that they name. `launch` holds our args and the user's."""
        return render(launch.args), {}

    def serves(self, member: Member) -> bool:
        """Whether it takes requests."""
        return member.rank == 0

    def readiness(self, member: Member) -> Readiness | None:
        """How a worker shows that it is ready, if not by its health route."""
        return None

    def default_transfer(self, prefill: Role) -> str:
        usual = DEFAULT_TRANSFER[prefill.hardware.vendor]
        return usual if usual in self.transfers or not self.transfers else self.transfers[0]

    def transfer(self, transfer: Transfer, member: Member) -> Launch:
        """For an engine that has `transfers`."""
        raise NotImplementedError

    def moe(self, moe: MoE, role: Role) -> Launch:
        """For an engine that has `moe_flags`."""
        raise NotImplementedError

    def ignores(self, backend: MoE | Transfer) -> Mapping[str, str]:
        """The fields of a MoE or transfer backend that do not reach this engine, with what to do instead."""
        return {"timeout": "Only SGLang has such a limit. Remove it."}

    def groups_tokens(self, role: Role) -> bool:
        """Whether a chunk of an answer may hold several tokens."""
        return bool(self.draft_tokens(role.args)) or (whole(role.args.get("stream-interval")) or 1) > 1

    def moe_tokens_per_rank(self, moe: MoE, role: Role, concurrency: int) -> int | None:
        """The dispatch buffer that the sweep's highest concurrency needs, unless the engine sizes its own."""
        return None

    def profile_launch(self, profile: Profile, role: Role) -> Launch:
        """For an engine that has `profilers`."""
        raise NotImplementedError

    def profile_routes(self, profile: Profile, role: Role) -> Routes:
        raise NotImplementedError

    def profile_access(self, role: Role) -> dict[str, Any]:
        """The key flags without which it would refuse those routes."""
        return {}

    def check_profile(self, profile: Profile, role: Role) -> None:
        """Raise `FieldError` for a profile that it would refuse."""
        return None

    def spelled(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """The user's flags that change the command. Ours stay where they say null, so equal points run alike."""
        return {flag: value for flag, value in args.items() if value is not None and value is not False}

    def takes_default_key(self, role: Role) -> bool:
        """Whether it is known to work with an API key, so that it gets one that the recipe did not ask for."""
        return False

    def protection(self, member: Member) -> Launch:
        """What makes the member ask for the API key, as far as `member.key` and the engine allow."""
        return keys.as_flags(member.role.key_flags)

    def peers_use_http_host(self, role: Role) -> bool:
        """Whether prefill and decode may reach each other at the address of this role's HTTP server."""
        return True

    def is_gated(self, role: Role) -> bool:
        """Whether its HTTP port serves only the supervisor, and so can stay on loopback behind our gate."""
        return False

    def validate(self, role: Role) -> list[str]:
        """Raise `FieldError` for what cannot work. Return warnings for what is only unusual."""
        return []

    def predict_rejection(self, role: Role) -> None:
        """Raise `FieldError` for the user's settings that the engine itself is certain to refuse."""
        return None

    def load_warnings(self, role: Role, load: PointLoad) -> list[str]:
        """Warnings about this load on this engine. They go into the plan, and into the result."""
        return []

    def predict_load_rejection(self, role: Role, load: PointLoad) -> None:
        """Raise `FieldError` for a load that cannot be measured on this engine."""
        return None

    def context_needed(self, role: Role, isl: int, osl: int) -> int:
        """The least that its context flag may be for such a request."""
        return isl + osl

    def capacity(self, args: Mapping[str, Any]) -> tuple[str, int] | None:
        """The flag that fixes the KV cache in tokens, and its value."""
        return None

    def routes_for(self, role: Role) -> Mapping[str, str | None]:
        return self.routes

    def unflushed(self, role: Role) -> str | None:
        """The cache that none of its routes empties, if it has one."""
        return None

    def repositories(self, role: Role) -> dict[str, str | None]:
        """What else it loads from Hugging Face, such as a draft model, with the revision of each."""
        return {}

    def given_revision(self, role: Role) -> str | None:
        """The revision of the deployment's model that the recipe gives."""
        return role.args.get("revision")

    def tokenizers(self, role: Role) -> dict[str, str | None]:
        """The folders or repositories from which it loads a tokenizer or a configuration, with the revision of each."""
        return {}

    def pins(self, role: Role, model_path: str, commits: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        """For each repository in `commits` that it can be held to, the flags that make it load that commit.

        A repository is left out if the recipe gives its revision, or if the flag would apply to another one too.
        """
        return {}

    def reads_model(self, role: Role) -> bool | None:
        """Whether it loads the weights of the deployment's model. None where that cannot be known."""
        return role.args.get("load-format") != "dummy"

    def draft_tokens(self, args: Mapping[str, Any]) -> int:
        """Speculated tokens per step; 0 without speculative decoding."""
        return 0

    def fakes(self, role: Role) -> list[str]:
        """The settings that make the output wrong on purpose."""
        return []
