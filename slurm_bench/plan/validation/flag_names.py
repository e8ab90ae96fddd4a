"""This check finds flags that belong to another engine, or that are one letter from a flag of the deployment's engine.

Any other flag passes, because the image may hold a release that is newer than our lists.
"""

from __future__ import annotations

import re
from functools import cache

from slurm_bench.errors import FieldError
from slurm_bench.stack.base import Role
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.routers import engine_stack

_FAMILY_WORDS = re.compile(r"\b[a-z]{1,2}p\b|\d+")
"""The words by which real flags differ from each other in one letter: dp and cp, or fp4 and fp8."""


def check(role: Role) -> list[str]:
    """Raise `FieldError` for a flag that the role's engine would not know. Return warnings where that is in doubt."""
    engine = engine_stack(role.deployment)
    unchecked = {_name(flag) for flag in role.deployment.engine.unchecked_args}
    sent = engine.normalize_args(role.args)
    warnings = []
    for flag in role.args:
        name = _name(flag)
        if not engine.flag_names or flag not in sent or flag.startswith("-") or name in unchecked:
            continue
        insist = f"If your image has this flag, add `unchecked_args: [{name}]` to the engine."
        if _is_known(engine, name):
            continue
        if owners := _owners(name):
            error = FieldError(
                role.arg_path(flag),
                f"is a flag of {' and '.join(other.title for other in owners)}, and the engine is {engine.title}. "
                f"Remove it, or set it to null in a variant that inherits it. {insist}",
            )
            if not any(engine.may_have_adopted(role, other) for other in owners):
                raise error
            warnings.append(str(error))
        elif close := _one_letter_from(engine, name):
            problem = f'is not a flag of {engine.title}. Did you mean "{close}"? {insist}'
            raise FieldError(role.arg_path(flag), problem)
    return warnings


def _name(flag: str) -> str:
    """Return a flag's name without the keys of a JSON value that may follow it."""
    return flag.removeprefix("--").partition(".")[0].replace("_", "-")


@cache
def _spellings(engine: EngineStack) -> frozenset[str]:
    return engine.flag_names | {f"no-{name}" for name in engine.flag_names}


@cache
def _is_known(engine: EngineStack, name: str) -> bool:
    """Return whether the name is one of the engine's flags, or the start of one where its parser accepts that."""
    if name in _spellings(engine) or engine.has_extra_flag(name):
        return True
    return engine.takes_only_flags and any(known.startswith(name) for known in _spellings(engine))


def _owners(name: str) -> list[EngineStack]:
    return [engine for engine in ENGINES.values() if name in _spellings(engine)]


@cache
def _one_letter_from(engine: EngineStack, name: str) -> str | None:
    """Return the known flag of which `name` is a misspelling, and not a sibling as attn-cp-size is of attn-dp-size."""
    close = [known for known in sorted(_spellings(engine)) if _is_one_edit(name, known)]
    return next((known for known in close if _FAMILY_WORDS.sub("", known) != _FAMILY_WORDS.sub("", name)), None)


def _is_one_edit(first: str, second: str) -> bool:
    """Return whether two different names are equal after adding, dropping or changing a letter, or swapping two."""
    while first and first[0] == second[:1]:
        first, second = first[1:], second[1:]
    is_swap = first[:2] == second[:2][::-1] and first[2:] == second[2:]
    return is_swap or first[1:] in (second, second[1:]) or first == second[1:]
