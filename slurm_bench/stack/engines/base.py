"""What the planner asks of an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from slurm_bench.stack.base import Launch, Member, Role


class EngineStack(ABC):
    owned: Mapping[str, str] = {}
    """Flags that the planner sets, and what to do instead of giving them."""
    default_router = "vllm-router"
    disaggregates = True
    context_flag: str | None = None
    must_agree: tuple[str, ...] = ()
    """Flags that prefill and decode must have the same value for."""
    routes: Mapping[str, str] = {}
    """Its health, metrics, version and flush paths."""
    dialect = "openai"
    """The API that takes token ids: `openai` for /v1/completions, `generate` for /generate."""
    parser_check: tuple[str, ...] | None = None
    """A command that, given the engine's flags, exits 0 only if its parser takes them."""
    parser_skips = 0
    """How many words of the engine's argv stand before what that parser reads."""

    @abstractmethod
    def program(self, member: Member, model_path: str) -> list[str]:
        """The command, before its flags."""

    def launch(self, member: Member, model_path: str) -> Launch:
        return Launch(ports={"http": 1})

    def check(self, role: Role) -> list[str]:
        """Raise `FieldError` for what cannot work. Return warnings for what is only unusual."""
        return []

    def routes_for(self, role: Role) -> Mapping[str, Any]:
        return self.routes

    def draft_tokens(self, args: Mapping[str, Any]) -> int:
        """Speculated tokens per step; 0 without speculative decoding."""
        return 0

    def fakes(self, args: Mapping[str, Any], env: Mapping[str, str | None]) -> list[str]:
        """The settings that make the output wrong on purpose."""
        return []
