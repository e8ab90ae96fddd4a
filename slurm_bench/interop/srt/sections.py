"""The parts of srt-slurm's files."""

from __future__ import annotations

from typing import Any

from slurm_bench.spec.parsing.pasted import flag_name
from slurm_bench.spec.parsing.yamlio import Typed


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    value = config.get(name) or {}
    return {"type": value} if isinstance(value, str) else dict(value)


def flags_of(given: dict[str, Any] | None) -> dict[str, Any]:
    def typed(value: Any) -> Any:
        return value.value if isinstance(value, Typed) and isinstance(value.value, bool) else value

    return {flag_name(name): typed(value) for name, value in (given or {}).items()}


def time_of(limit: Any) -> Any:
    """Slurm reads a bare number as minutes."""
    return f"{limit}m" if str(limit).isdigit() else limit
