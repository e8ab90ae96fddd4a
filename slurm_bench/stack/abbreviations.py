"""This module spells out the flags that a recipe abbreviates, as the engines' parsers do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from slurm_bench.stack.base import Role
from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.routers import engine_stack


def flag_name(flag: str) -> str:
    """Return a flag's name without the keys of a JSON value that may follow it."""
    return flag.removeprefix("--").partition(".")[0].replace("_", "-")


@cache
def spellings(engine: EngineStack) -> frozenset[str]:
    """Return the engine's flags, with their `no-` forms."""
    return engine.flag_names | {f"no-{name}" for name in engine.flag_names}


@cache
def _completions(engine: EngineStack, name: str) -> tuple[str, ...]:
    if not engine.takes_only_flags or name in spellings(engine) or engine.has_extra_flag(name):
        return ()
    return tuple(sorted(known for known in spellings(engine) if known.startswith(name)))


def abbreviated(role: Role) -> dict[str, tuple[str, ...]]:
    """Return each of the role's flags that is only the start of known flags, with the names of those."""
    engine = engine_stack(role.deployment)
    unchecked = set(map(flag_name, role.deployment.engine.unchecked_args))
    names = {flag: flag_name(flag) for flag, value in role.args.items() if value is not None}
    return {
        flag: full for flag, name in names.items() if name not in unchecked and (full := _completions(engine, name))
    }


def with_full_flags(role: Role) -> Role:
    """Return the role with the full name of each flag whose abbreviation has only one meaning."""
    full = {
        flag: names[0] + "".join(flag.partition(".")[1:]) for flag, names in abbreviated(role).items() if not names[1:]
    }
    if not full:
        return role
    given = {flag for flag, value in role.args.items() if value is not None}

    def renamed(args: Mapping[str, Any]) -> dict[str, Any]:
        return {"args": {full.get(flag, flag): value for flag, value in args.items() if flag in given}}

    engine, workers = (part.model_copy(update=renamed(part.args)) for part in (role.deployment.engine, role.workers))
    return replace(role, deployment=role.deployment.model_copy(update={"engine": engine, role.key: workers}))
